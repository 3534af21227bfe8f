"""Oversized input, and untrusted files."""

import os
import struct
import zlib
from pathlib import Path

import pytest
import torch

from reidzoo import ReidError, build_dataset, build_model
from reidzoo.cli.main import main
from reidzoo.config.overrides import parse_yaml
from reidzoo.config.recipes import read_recipe
from reidzoo.loading.decode import open_image
from reidzoo.runtime.tensor_files import write_tensors

ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    "text",
    [ALIASES, "a: " + "[" * 9999 + "]" * 9999, "a" + ".a" * 99 + ": 1", "#" * 2_000_000],
    ids=lambda text: text[:5],
)
def test_oversized_config_is_rejected(text):
    Path("mine.yaml").write_text(text)
    with pytest.raises(ReidError, match=r"limit|nesting depth"):
        read_recipe("mine.yaml")


@pytest.mark.parametrize(("row_count", "column_count"), [(0, 11_000), (220, 220)])
def test_yaml_below_documented_limit_is_accepted(row_count, column_count):
    row = list(range(column_count))
    text = f"row: &row {row}\nrows: [{', '.join(['*row'] * row_count)}]"
    assert parse_yaml(text, "large.yaml") == {"row": row, "rows": [row] * row_count}


@pytest.mark.parametrize("text", ["a: &a [*a]", "a: &a {b: *a}", "a: &a {<<: *a}"])
def test_recursive_yaml_alias_raises_error(text):
    with pytest.raises(ReidError, match="not valid YAML"):
        parse_yaml(text, "recursive.yaml")


@pytest.mark.parametrize(
    "text", ["\ufeffextends: bot\r\nseed: 3\r\n", "---\n# mine\n\nextends: 'bot'  \nseed: 3\n...\n"]
)
def test_recipe_with_byte_order_mark_or_document_markers_is_read(text):
    Path("mine.yaml").write_bytes(text.encode())
    assert read_recipe("mine.yaml").layers[-1] == {"seed": 3}


def test_oversized_image_is_rejected_from_its_header():
    header = b"IHDR" + struct.pack(">IIBBBBB", 9000, 9000, 8, 2, 0, 0, 0)
    Path("huge.png").write_bytes(
        b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"
    )
    with pytest.raises(ReidError, match="limit is 80,000,000"):
        open_image("huge.png")


def test_oversized_caption_is_rejected():
    Path("a.jpg").touch()
    Path("t.csv").write_text(f"path,identity,caption\na.jpg,1,{'red ' * 3000}\n")
    with pytest.raises(ReidError, match=r"line 2.*limit of 10,000"):
        build_dataset("table", "t.csv", task="text")


def test_config_cannot_read_the_environment_or_build_objects(monkeypatch, capsys):
    monkeypatch.setenv("SECRET", "hunter2")
    Path("env.yaml").write_text("extends: bot\noutput: ${oc.env:SECRET}\n")
    Path("code.yaml").write_text("extends: bot\noutput: !!python/object/apply:os.mkdir [ran]\n")
    assert [main(["train", f"model={name}.yaml", "--cfg", "job"]) for name in ("env", "code")] == [0, 2]
    assert "hunter2" not in "".join(capsys.readouterr())
    assert not Path("ran").exists()


class DirectoryCreator:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_pretraining_file_cannot_run_code():
    torch.save({"state_dict": DirectoryCreator()}, "start.pth")
    with pytest.raises(ReidError):
        build_model("bot", backbone="test_resnet", pretrained="start.pth")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"name": "secrets.yaml"}, "unknown model"),
        ({"name": "bot", "backbone": "hf-hub:someone/else"}, "plain timm name"),
        (["bot"], "damaged description"),
    ],
)
def test_checkpoint_cannot_choose_files_or_downloads(model, message):
    write_tensors(Path("untrusted"), {}, 1, {"model": model, "trained_on": {"cameras": []}})
    with pytest.raises(ReidError, match=message):
        build_model(weights="untrusted")
