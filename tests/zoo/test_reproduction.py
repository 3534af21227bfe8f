"""What `save_pretrained` publishes about a model's training."""

import hashlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image
from torch.testing import assert_close

import reidzoo
from reidzoo import ReidError, build_dataset, build_model, save_pretrained, train
from reidzoo.config.overrides import flatten_keys
from reidzoo.config.recipes import CONFIGS
from reidzoo.datasets.keypoints import write_keypoints

FAST = {"train.max_steps": 1, "train.loggers": []}


def publish_run(run="run", directory="alice published"):
    """Publish `run`, check that no file names the author or the machine, and return the recipe and `training.json`."""
    directory = save_pretrained(run, directory)
    for file in directory.iterdir():
        content = file.read_bytes()
        text = content[: 8 + int.from_bytes(content[:8], "little")] if file.suffix == ".safetensors" else content
        assert b"alice" not in text, file
        assert str(Path.cwd().parent).encode() not in text, file
        assert not re.search(rb'["\s]%s["\s]' % re.escape(socket.gethostname().encode()), text), file
    return yaml.safe_load((directory / "recipe.yaml").read_text()), json.loads(
        (directory / "training.json").read_text()
    )


def assert_equal_weights(actual, expected):
    assert_close(build_model(weights=actual).state_dict(), build_model(weights=expected).state_dict(), atol=0, rtol=0)


def assert_recipe_reproduces_run(paths_by_placeholder):
    recipe = Path("alice published/recipe.yaml").read_text()
    for placeholder, path in paths_by_placeholder.items():
        recipe = recipe.replace(f": {placeholder}\n", f": {path}\n")
    Path("recipe.yaml").write_text(recipe)
    train(model="recipe.yaml", output="again", train={"loggers": []})
    assert_equal_weights("again", "run")


def write_market_images(root):
    random = np.random.default_rng(0)
    for name, identities in {"bounding_box_train": (1, 2, 3, 4), "query": (5, 6), "bounding_box_test": (5, 6)}.items():
        (root / name).mkdir(parents=True)
        for identity in identities:
            for camera in (1, 2, 3, 4):
                pixels = random.integers(0, 256, (32, 16, 3), np.uint8)
                Image.fromarray(pixels).save(root / name / f"{identity:04}_c{camera}s1_{len(name):06}_00.jpg")


def test_published_command_gives_the_same_weights_in_a_new_environment(plugin, tmp_path):
    write_market_images(Path("alice/data"))
    plugin.write_files("alice/code")
    Path("alice/recipe.yaml").write_text("extends: pooled\noptimizer: {lr: 0.01}\naugment: {crop: {padding: 2}}")
    settings = {"model": "alice/recipe.yaml", "dataset": "market1501", "dataset.root": "alice/data", "seed": 7}
    train(settings, plugins="alice/code/my_module.py", device="cpu", train={"epochs": 2}, output="alice/run")
    _, training = publish_run("alice/run")
    assert (training["seed"], training["plugins"][0]["version"]) == (7, "1.2")
    assert training["versions"]["reidzoo"] == reidzoo.__version__
    (caveat,) = training["caveats"]
    assert "the plugin my_module" in caveat

    home = tmp_path / "bob"
    shutil.copytree(Path(reidzoo.__file__).parent, home / "library/reidzoo")
    shutil.copytree(CONFIGS, home / "library/reidzoo/configs", dirs_exist_ok=True)
    shutil.copytree("alice/data", home / "datasets/Market-1501-v15.09.15")
    shutil.copytree("alice published", home / "model")
    shutil.copy("alice/code/my_module.py", home / "model")
    shutil.rmtree("alice")
    (home / "reidzoo").write_text(f'#!/bin/sh\nexec "{sys.executable}" -P -m reidzoo "$@"\n')
    (home / "reidzoo").chmod(0o755)
    environment = {"HOME": home, "PATH": home, "PYTHONPATH": home / "library", "REIDZOO_DATA": home / "datasets"}
    environment |= {"HF_HUB_OFFLINE": "1", "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}
    (command,) = re.findall(r"```sh\n(.*)\n```", (home / "model/README.md").read_text())
    subprocess.run(command, shell=True, cwd=home / "model", env=environment, check=True)
    (run,) = (home / "model/runs").iterdir()
    assert_equal_weights(run, "alice published")
    assert json.loads((run / "run.json").read_text())["content"] == training["content"]


def test_private_data_and_files_become_placeholders(tiny_run, local_hub):
    dataset = build_dataset("demo", identities=8, shots=2)
    paths = dataset.train.source[:16]
    Path("alice").mkdir()
    names = [Path(shutil.copy(path, "alice")).name for path in paths]
    rows = (f"{name},{index // 2},a red coat {index}" for index, name in enumerate(names))
    Path("alice/Smith, alice.csv").write_text("\n".join(["path,identity,caption", *rows]))
    keypoints, root = np.full((len(names), 14, 3), 0.5), Path("alice").absolute()
    write_keypoints(root / "poses.npz", root, [str(root / name) for name in names], keypoints, "/home/alice/detector")
    Path("alice.vectors").write_text(f"red {'0.5 ' * 8}")
    backbone = shutil.copy(local_hub.add_backbone("test_resnet"), "alice.weights")
    inputs = {
        "model.pretrained": backbone,
        "model.word_vectors": "alice.vectors",
        "dataset.root": "alice/Smith, alice.csv",
        "dataset.keypoints": "alice/poses.npz",
    }
    train(tiny_run("galm", dataset={"name": "table"}, **FAST | inputs | {"train.batch_size": 4}))

    recipe, training = publish_run()
    assert recipe["dataset"]["root"] == "inputs/dataset.root.csv"
    assert recipe["dataset"]["keypoints"] == "inputs/dataset.keypoints.npz"
    assert recipe["model"]["word_vectors"] == "inputs/model.word_vectors"
    assert sorted(re.search(r"\((.*?)\)", caveat)[1] for caveat in training["caveats"]) == sorted(inputs)
    assert hashlib.sha256(Path(backbone).read_bytes()).hexdigest() in Path("alice published/README.md").read_text()
    with pytest.raises(ReidError, match="inputs/"):
        train(model="alice published/recipe.yaml")
    settings = dict(flatten_keys(recipe))
    assert_recipe_reproduces_run({settings[key]: path for key, path in inputs.items()})


def test_public_starting_weights_are_published_by_name(tiny_run, local_hub):
    file = shutil.copy(local_hub.add_backbone("test_resnet"), "alice.weights")
    reidzoo.download_weights(model={"name": "bot", "backbone": "test_resnet"})
    train(tiny_run("bot", **FAST | {"model.pretrained": file}))
    recipe, training = publish_run()
    assert (recipe["model"]["pretrained"], training["caveats"]) == (True, [])
    assert_recipe_reproduces_run({})
    assert publish_run("alice published", "republished") == (recipe, training)

    local_hub.files["lab/model"] = Path("run/model.safetensors")
    train(tiny_run("bot", weights="hf:lab/model", output="tuned", **FAST))
    recipe, training = publish_run("tuned", "tuned published")
    assert (recipe["weights"], training["caveats"]) == (f"hf:lab/model@{local_hub.commit}", [])


def test_private_starting_weights_are_stated(tiny_run, run):
    shutil.move(run, "alice")
    train(tiny_run("bot", weights="alice", **FAST | {"model.image_size": [32, 32]}))
    recipe, training = publish_run()
    assert training["caveats"][0].startswith("It started from private weights (weights).")
    assert_recipe_reproduces_run({recipe["weights"]: "alice/model.safetensors"})


def test_path_in_a_plugin_option_is_removed_from_the_header(plugin):
    model = build_model("pooled", notes="/home/alice/notes.txt", plugins="my_module")
    directory = model.save_pretrained("published")
    assert not any(b"alice" in file.read_bytes() for file in directory.iterdir())
    assert build_model(weights=directory).options.notes == "inputs/model.notes.txt"


def test_history_that_the_command_does_not_repeat_is_stated(tiny_run):
    class Relabeler:
        def on_train_epoch_start(self, state):
            state.relabel(np.arange(len(state.table)) % 4)

    train(tiny_run("bot", **FAST), callbacks=[Relabeler()])
    train(resume="run", train={"max_steps": 2}, callbacks=[Relabeler()])
    record = json.loads(Path("run/run.json").read_text())
    record["resumed"][0]["threads"] = 64
    Path("run/run.json").write_text(json.dumps(record | {"is_complete": False}))
    publish_run()
    for name in ("README.md", "recipe.yaml"):
        text = Path("alice published", name).read_text()
        for expected in ("stopped before its end", "extended", "a change in: threads", "relabeled"):
            assert expected in text

    model = build_model(weights="run")
    model.neck.weight.data += 1
    assert "no command is known" in (model.save_pretrained("changed") / "README.md").read_text()
    assert not Path("changed/recipe.yaml").exists()
