"""Fixtures that let the manual's examples run as written, on tiny models and stand-in data."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from reidzoo.config import compose
from reidzoo.core.registry import DATASETS
from reidzoo.datasets.synthetic.demo import DemoOptions, build_demo
from reidzoo.inference import pose_detector

DOCS = Path(__file__).parents[2] / "docs"
DATASETS_BY_TASK = {
    None: ["demo"],
    "person": ["market1501", "msmt17", "cuhk03"],
    "infrared": ["sysu"],
    "vehicle": ["veri_wild"],
    "text": ["cuhk_pedes"],
}


@pytest.fixture
def read_code_blocks():
    """Return a function that lists a page's fenced blocks as (language, code)."""
    return lambda page: re.findall(r"^```(\w+)\n(.*?)^```", (DOCS / page).read_text(encoding="utf-8"), re.M | re.S)


@pytest.fixture
def tiny_recipes(monkeypatch, tiny_model):
    """Give every named recipe a tiny model and one step per stage."""
    read_recipe = compose.read_recipe

    def read_tiny_recipe(name):
        recipe = read_recipe(name)
        if name.endswith(".yaml"):
            return recipe
        layer = {"model": tiny_model(name), "train": {"batch_size": 16, "max_steps": 1}}
        presets = {preset: [*recipe.presets.get(preset, ()), layer] for preset in ("paper", "small")}
        return replace(recipe, presets=presets)

    monkeypatch.setattr(compose, "read_recipe", read_tiny_recipe)
    monkeypatch.setattr(pose_detector, "load_keypoint_detector", lambda weights, device: None)
    monkeypatch.setattr(pose_detector, "predict_keypoints", lambda detector, images: torch.rand(len(images), 17, 3))


@pytest.fixture
def tiny_datasets(monkeypatch):
    """Replace the demo and the public datasets with a demo of eight identities."""

    def register_stand_in(name, task):
        def read_dataset(options):
            dataset = build_demo(DemoOptions(identities=8, shots=2, task=task or options.task))
            return replace(dataset, name=name, root=Path.cwd().anchor if task == "text" else None)

        options_class = DATASETS.get_options_class(name)
        monkeypatch.setitem(DATASETS._entries, name, (read_dataset, options_class))

    for task, names in DATASETS_BY_TASK.items():
        for name in names:
            register_stand_in(name, task)


@pytest.fixture
def my_crops():
    """Write the manual's `my_crops` and query images. No stand-in run is trained on these identities."""
    table = build_demo(DemoOptions(identities=12, shots=2, seed=1)).train
    for path, identity in zip(table.source, table.identity, strict=True):
        (directory := Path("my_crops", f"person {identity}")).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, directory)
    paths = sorted(Path("my_crops").rglob("*.jpg"))
    for name in ("query.jpg", "a.jpg", "b.jpg"):
        shutil.copy(paths[0], name)
    return paths
