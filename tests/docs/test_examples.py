"""The manual's commands and Python examples run as written."""

import csv
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from reidzoo import Gallery, ReidError, build_dataset, build_model, train
from reidzoo.cli.main import main
from reidzoo.core.registry import AUGMENTATIONS, DATASETS, SAMPLERS
from reidzoo.inference.backends import torch_backend
from reidzoo.zoo.checkpoint import save_model

DOCS = Path(__file__).parents[2] / "docs"
SEPARATELY_TESTED_PAGES = {"custom-loop.md", "deploying.md", "extending.md", "paper.md", "tutorial.md"}
UNTESTED_PAGES = {"results.md"}  # its commands take hours and need Market-1501
PAGES_WITH_EXAMPLES = sorted(
    path.name
    for path in DOCS.glob("*.md")
    if re.search(r"^```(sh\nreidzoo |python)", path.read_text(encoding="utf-8"), re.M)
    and path.name not in SEPARATELY_TESTED_PAGES | UNTESTED_PAGES
)
EXISTING_RUNS = {"runs/gltt": "gltt", "runs/a": "bot", "runs/b": "bot"}
EXISTING_CHECKPOINTS = {"osnet_x0_25_market1501.pth": "osnet_x0_25", "sysu_deen_best.t": "deen"}


def list_commands(shell_code):
    """Return the arguments of each line that starts with `reidzoo`."""
    lines = shell_code.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("reidzoo ")]


def create_weights(page_text):
    """Create the runs and checkpoints that a page uses without creating them."""
    for path, name in EXISTING_RUNS.items():
        if path in page_text and f"output={path}" not in page_text:
            train(model=name, dataset="demo", output=path)
    for path, name in EXISTING_CHECKPOINTS.items():
        if path in page_text:
            save_model(build_model(name), path)


def make_variables():
    """Return the variables that the examples take as given."""
    variables = {"model": build_model("gna_rnn"), "images": torch.rand(2, 3, 64, 32), "distances": torch.rand(30, 30)}
    for camera, split in enumerate(("query", "gallery")):
        variables[f"{split}_features"] = torch.randn(30, 8)
        variables[f"{split}_ids"] = torch.arange(30) % 5
        variables[f"{split}_cameras"] = torch.full((30,), camera)
    return variables


def run_command(arguments):
    if arguments[0] == "benchmark":
        arguments = [*arguments, "--plan"]  # which validates every run; tests/jobs executes sweeps
    assert main(arguments) == 0, arguments


@pytest.fixture
def run_page(read_code_blocks, tiny_recipes, tiny_datasets, my_crops, monkeypatch):
    """Return a function that runs a page's blocks in order."""
    monkeypatch.setenv("WANDB_MODE", "disabled")

    def run_blocks(page):
        if page != "deploying.md":  # compiling takes seconds for each model
            monkeypatch.setattr(torch_backend, "can_compile", lambda model, runtime: False)
        create_weights((DOCS / page).read_text(encoding="utf-8"))
        variables = make_variables()
        for language, code in read_code_blocks(page):
            if language == "sh":
                for arguments in list_commands(code):
                    run_command(arguments)
            elif language == "python":
                exec(code, variables)
            elif code.startswith("# sweep.yaml"):
                Path("sweep.yaml").write_text(code)
            elif language == "yaml":
                Path("recipe.yaml").write_text(code)
                run_command(["train", "model=recipe.yaml", "--cfg", "job"])
            elif language == "csv":
                Path("crops").mkdir()
                Path("crops.csv").write_text(code)
                for row, source_path in zip(csv.DictReader(code.splitlines()), my_crops, strict=False):
                    if row["path"]:
                        shutil.copy(source_path, row["path"])

    return run_blocks


@pytest.mark.parametrize("page", ["../README.md", *PAGES_WITH_EXAMPLES])
def test_page_examples_run(page, run_page):
    run_page(page)


def test_tutorial_indexes_every_image_but_the_query(run_page, capsys):
    run_page("tutorial.md")
    assert len(Gallery.open("crops.gallery")) == len(list(Path("crops").iterdir())) == 63
    assert len(re.findall(r"^ +\d +-?[01]\.\d{3} .*\.jpg$", capsys.readouterr().out, re.M)) == 5


def test_deployment_guide_finds_query_and_writes_its_files(run_page, my_crops, capsys):
    run_page("deploying.md")
    assert re.search(rf"1 +1\.000  .*{my_crops[0].name}", capsys.readouterr().out)
    assert len(Gallery.open("crops.gallery")) == len(my_crops) + 1
    assert {"matches.png", "features.npz", "for_boxmot.onnx"} <= {path.name for path in Path().iterdir()}


@pytest.mark.parametrize("block_index", [0, 2], ids=["torch", "lightning"])
@pytest.mark.filterwarnings("ignore:The `srun` command", "ignore:.*LeafSpec")  # both from Lightning itself
def test_custom_loop_learns(block_index, read_code_blocks, capsys):
    blocks = [code for language, code in read_code_blocks("custom-loop.md") if language == "python"]
    assert len(blocks[0].splitlines()) < 30
    variables = {}
    exec(blocks[block_index], variables)
    exec(blocks[1], variables)
    assert float(re.search(r"mAP (\S+)", capsys.readouterr().out)[1]) > 25  # about 8 before training


def test_custom_loop_loss_works_in_recipe(read_code_blocks, tiny_recipes, tiny_datasets):
    (code,) = (code for language, code in read_code_blocks("custom-loop.md") if language == "sh")
    run_command([*list_commands(code)[0], "output=run"])
    assert "name: arcface" in Path("run/config.yaml").read_text()


def test_plugin_installs_and_trains(read_code_blocks):
    blocks = read_code_blocks("extending.md")
    for _, code in blocks:
        if match := re.match(r"# (\S+)\n", code):
            (path := Path("source", match[1])).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(code)
    install = "-m pip install --quiet --no-index --no-deps --no-build-isolation --target installed ./source"
    subprocess.run([sys.executable, *install.split()], check=True)

    (arguments,) = (command for language, code in blocks if language == "sh" for command in list_commands(code))
    tiny_data = "dataset.identities=8 dataset.shots=2 train.batch_size=16 train.max_steps=1"
    tiny_model = "model.backbone=test_resnet model.pretrained=false"
    python_path = os.pathsep.join(filter(None, ["installed", os.environ.get("PYTHONPATH")]))
    subprocess.run(
        [sys.executable, "-m", "reidzoo", *arguments, *tiny_data.split(), *tiny_model.split(), "output=run"],
        env=os.environ | {"PYTHONPATH": python_path},
        check=True,
    )
    assert "losses/proxy" in Path("run/log.jsonl").read_text()
    with pytest.raises(ReidError, match="install that plugin"):
        build_model(weights="run")


def test_dataset_sampler_and_augmentation_examples_train(read_code_blocks, tiny_run, monkeypatch):
    for registry in (AUGMENTATIONS, DATASETS, SAMPLERS):
        registry.list_summaries()  # imports the built-in components before the copy
        monkeypatch.setattr(registry, "_entries", dict(registry._entries))
    (code,) = (code for _, code in read_code_blocks("extending.md") if code.startswith("# mypaper/components.py"))
    exec(code, {"__name__": "__main__"})
    demo = build_dataset("demo", identities=8, shots=2)
    trial = demo.protocols[0].trials[0]
    splits = {"train": demo.train, "query": demo.test.take(trial.query), "gallery": demo.test.take(trial.gallery)}
    for split, table in splits.items():
        Path("campus", split).mkdir(parents=True)
        for index, (path, identity, camera) in enumerate(zip(table.source, table.identity, table.camera, strict=True)):
            shutil.copy(path, f"campus/{split}/{identity + 100 * (split != 'train')}_{camera}_{index}.jpg")
    settings = {"dataset": {"name": "campus", "root": "campus"}, "sampler": "shuffled", "augment.brightness": {}}
    assert 0 < train(tiny_run("osnet_x0_25", **settings | {"train.max_steps": 2})).mAP <= 1
    assert "brightness" in Path("run/config.yaml").read_text()
