"""The on-disk cache of compiled networks is never stale, and lets a process start without torch."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch

import reidzoo
from reidzoo import Extractor, Gallery, build_model
from reidzoo.core.registry import MODELS
from reidzoo.inference.backends import network_cache
from reidzoo.inference.backends.compilation import MIN_SIMILARITY
from reidzoo.models.bot import BagOfTricks, BotOptions
from reidzoo.models.necks import BNNeck
from reidzoo.runtime.hardware import has_gpu_driver
from reidzoo.zoo.checkpoint import ModelFingerprint, save_model

pytest.importorskip("openvino")
CPU = {"device": "cpu", "precision": "fp32"}


@pytest.fixture(autouse=True)
def list_cache_files(tmp_path, monkeypatch):
    """Gives each test an empty cache."""
    monkeypatch.setenv("REIDZOO_CACHE", str(tmp_path / "cache"))
    return lambda: sorted(tmp_path.glob("cache/engines/*.engine"))


def compute_torch_features(source, crops, **keywords):
    """Return the uncompiled model's features, wrapped for approximate comparison."""
    return pytest.approx(Extractor(source, compile=False, **CPU)(crops, **keywords), abs=2e-4)


def run_command(*arguments, **environment):
    """Return the standard output, and whether the process imported torch."""
    code = "import sys; from reidzoo.cli.main import main; assert not main(sys.argv[1:]); print('torch' in sys.modules)"
    arguments = [
        sys.executable,
        "-c",
        code,
        *arguments,
        "precision=fp32",
        "device=" + ("cpu" if has_gpu_driver() else "auto"),
    ]
    process = subprocess.run(arguments, capture_output=True, text=True, check=True, env=os.environ | environment)
    *lines, last_line = process.stdout.splitlines()
    return "".join(lines), last_line == "True"


@pytest.mark.usefixtures("two_threads")
def test_cached_commands_skip_torch_until_the_source_changes(run, crops):
    pytest.importorskip("faiss")
    assert run_command("embed", "weights=run", "images=crops", "output=first.npz")[1]
    assert not run_command("embed", "weights=run", "images=crops", "output=later.npz")[1]
    first, later = np.load("first.npz"), np.load("later.npz")
    assert all(np.array_equal(first[name], later[name]) for name in first)
    assert later["features"] == compute_torch_features(run, crops)

    shutil.copytree(Path(reidzoo.__file__).parent, "edited/reidzoo")
    shutil.copytree(Path(reidzoo.__file__).parents[1] / "configs", "edited/configs")
    file = Path("edited/reidzoo/models/bot.py")
    file.write_text(file.read_text().replace('"embedding": neck', '"embedding": -neck'))
    run_command("embed", "weights=run", "images=crops", "output=edited.npz", PYTHONPATH="edited")
    assert -np.load("edited.npz")["features"] == compute_torch_features(run, crops)

    assert not run_command("index", "weights=run", "images=crops", "output=g")[1]
    expected = Gallery.open("g", run, compile=False, **CPU).search(crops[1])
    shutil.rmtree("run")
    output, has_loaded_torch = run_command("search", "gallery=g", f"image={crops[1]}", "format=json")
    assert not has_loaded_torch
    assert [tuple(match.values()) for match in json.loads(output)] == [
        (path, pytest.approx(score, abs=1e-4)) for path, score in expected
    ]


def test_weights_options_precision_and_modality_are_in_the_cache_key(made, crops, list_cache_files):
    model = made("agw")
    for change in range(4):
        if change == 1:
            model.neck.weight.data.uniform_()
        save_model(model, "m")
        if change == 2:
            save_model(build_model(weights="m", mean=[0.1, 0.2, 0.3]), "m")
        modality = "infrared" if change == 3 else "visible"
        expected = compute_torch_features("m", crops, modality=modality)
        for _ in range(2):  # a miss, then a hit
            assert Extractor("m", **CPU)(crops, modality=modality) == expected
        assert len(list_cache_files()) == 1 + change
    Extractor("m", device="cpu", precision="bf16")(crops)
    assert len(list_cache_files()) == 5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_cached_extractor_is_unaffected_by_overwriting_its_checkpoint(dtype, made, crops, monkeypatch):
    pytest.importorskip("faiss")
    save_model(made("dual_path").to(dtype), "m")
    save_model(made("dual_path"), "other")
    first, fingerprint = Extractor("m", **CPU), ModelFingerprint.from_model(build_model(weights="m"))
    first(crops)
    with monkeypatch.context() as patch:
        patch.delattr("reidzoo.inference.backends.torch_backend.TorchBackend")
        gallery = Gallery("m", **CPU)
        shutil.copyfile("other", "m")
        gallery.add(crops)
        gallery.save("g")
    assert gallery.extractor.fingerprint == fingerprint
    assert np.array_equal(gallery.extractor(text="a red shirt"), first(text="a red shirt"))
    assert Gallery.open("g", compile=False, **CPU).extractor.fingerprint == fingerprint


def test_plugin_code_and_models_in_memory_are_never_cached(run, crops, list_cache_files, monkeypatch):
    Extractor(run, **CPU)(crops)
    before, model = list_cache_files(), build_model(weights=run)
    model.neck.register_forward_hook(lambda _, inputs, output: -output)
    assert -Extractor(model, **CPU)(crops) == compute_torch_features(run, crops)
    for definition in (BNNeck, timm.model_entrypoint("test_resnet")):
        with monkeypatch.context() as patch:
            patch.setattr(definition, "__module__", "a_plugin")
            Extractor(run, device="cpu", precision="bf16")(crops)
    monkeypatch.setitem(MODELS._entries, "bot", (lambda *arguments: BagOfTricks(*arguments), BotOptions))
    Extractor(run, device="cpu", precision="bf16")(crops)
    assert list_cache_files() == before


def test_failed_compilation_is_cached(run, crops, monkeypatch, caplog):
    monkeypatch.setitem(MIN_SIMILARITY, "fp32", 2)
    for _ in range(2):
        assert Extractor(run, **CPU)(crops) == compute_torch_features(run, crops)
    assert caplog.text.count("cannot be compiled") == 1


def test_gallery_can_be_pickled_with_or_without_a_cache_hit(run, crops):
    pytest.importorskip("faiss")
    for _ in range(2):  # without the cache, and from it
        gallery = pickle.loads(pickle.dumps(Gallery(run, **CPU)))
        gallery.add(crops)
        assert gallery.search(crops[2])[0].path == crops[2]


def test_damaged_entry_is_replaced_and_unusable_directory_is_ignored(run, crops, list_cache_files, monkeypatch):
    Extractor(run, **CPU)(crops)
    expected = compute_torch_features(run, crops)
    (file,) = list_cache_files()
    full_size = file.stat().st_size
    os.truncate(file, full_size // 2)
    assert Extractor(run, **CPU)(crops) == expected
    assert file.stat().st_size == pytest.approx(full_size, rel=0.01)  # OpenVINO numbers its nodes per process
    with file.open("rb+") as damaged:
        damaged.seek(full_size // 2)
        damaged.write(bytes(4096))
    assert Extractor(run, **CPU)(crops) == expected
    assert file.parent.stat().st_mode & 0o077 == 0
    for unusable in (crops[0], "~no_such_user/cache", "too long" * 99):
        monkeypatch.setenv("REIDZOO_CACHE", unusable)
        assert Extractor(run, **CPU)(crops) == expected


def test_least_recently_used_entries_are_evicted(made, crops, list_cache_files, monkeypatch):
    for name in "abc":
        save_model(made(), name)
    for name in "abac":
        Extractor(name, **CPU)(crops)
        monkeypatch.setattr(network_cache, "MAX_CACHE_BYTES", 2.5 * list_cache_files()[0].stat().st_size)
    digests = {ModelFingerprint.from_model(build_model(weights=name)).digest for name in "ac"}
    assert {file.name.split("-")[2] for file in list_cache_files()} == digests
