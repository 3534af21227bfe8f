"""Sweeps and reports identify data, weights and code by content."""

import csv
import hashlib
import json
import os
import shutil
import sys
import time
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import yaml
from PIL import Image

from reidzoo import ReidError, benchmark, build_dataset, report, train
from reidzoo.core.registry import LOSSES
from reidzoo.jobs import provenance
from reidzoo.jobs.provenance import BUILTIN_CODE_KEY, compute_code_digests
from reidzoo.training.trainer import Trainer
from reidzoo.zoo.build import configure

SETTINGS = {
    "model": {"name": "bot", "backbone": "test_resnet", "pretrained": False, "image_size": [32, 16]},
    "dataset": {"name": "folder", "root": "crops", "test_share": 0.5},
    "train.batch_size": 8,
    "train.epochs": 1,
    "precision": "fp32",
    "pictures": False,
    "train.loggers": [],
}
RELEASED_TRAIN_KEYS = ("epochs", "max_steps", "batch_size", "evaluate_every", "validation", "datasets")
LOSS_SOURCE = """
from reidzoo.core.registry import LOSSES
from reidzoo.core.term import LossTerm, TermOptions
SCALE, SEEDS = 1.0, (0, 1)

def compute_penalty(values):
    return SCALE * values.mean()

@LOSSES.register("penalty", TermOptions)
class Penalty(LossTerm):
    def forward(self, outputs, batch):
        return compute_penalty(outputs[self.input])
"""


def write_crops(seed, sizes=(4,) * 6):
    generator = np.random.default_rng(seed)
    for identity, size in enumerate(sizes):
        (directory := Path("crops", f"p{identity}")).mkdir(parents=True, exist_ok=True)
        for index in range(size):
            pixels = generator.integers(0, 256, (32, 16, 3), np.uint8)
            Image.fromarray(pixels).save(directory / f"{identity}_{index}.png")


def read_rows(directory="runs"):
    report(directory, pictures=False)
    return list(csv.DictReader(Path(directory, "results.csv").read_text().splitlines()))


def count_replaced_runs():
    return len(list(Path("runs/replaced").rglob("metrics.json")))


def convert_to_release_0_5_0(directory):
    """Rewrite a sweep's run as that release stored it, without the digests and the settings that it lacked."""
    record, sweep = (json.loads((directory / name).read_text()) for name in ("run.json", "sweep.json"))
    stored, planned = yaml.safe_load((directory / "config.yaml").read_text()), sweep["config"]
    for config in (stored, planned):
        config["train"] = {key: value for key, value in config["train"].items() if key in RELEASED_TRAIN_KEYS}
        del config["dataset"]["closed_set"]
        del config["stages"]["main"]["optimizer"]["keep_state"]
    (directory / "config.yaml").write_text(yaml.safe_dump(stored, sort_keys=False))
    (directory / "run.json").write_text(json.dumps({key: record[key] for key in record.keys() - {"content", "code"}}))

    scoring = {"test": planned.pop("test"), "rerank": planned.pop("rerank")}
    del planned["output"], planned["pictures"], planned["device"]
    del planned["dataset"]["root"], planned["dataset"]["split_seed"]
    planned["train"] = {key: planned["train"][key] for key in ("epochs", "max_steps", "batch_size")}
    dataset = build_dataset(**SETTINGS["dataset"])
    fingerprints = [table.compute_fingerprint(with_poses=True) for table in (dataset.train, dataset.test)]
    digest = hashlib.sha256(json.dumps([planned, fingerprints, True]).encode()).hexdigest()[:16]
    old_sweep = {"format": 1, "label": "bot", "place": 0, "digest": digest, "scoring": scoring}
    (directory / "sweep.json").write_text(json.dumps(old_sweep))


@pytest.fixture(autouse=True)
def skip_slow_steps(monkeypatch):
    """Charts and the garbage collection before each run take longer than a tiny run."""
    monkeypatch.setattr("reidzoo.runtime.devices.Runtime.reset_peak_memory", lambda _: None)
    monkeypatch.setattr("reidzoo.jobs.reporting.build_charts", lambda *_: [])


@pytest.fixture
def define_loss(monkeypatch):
    def define(source, module_name):
        monkeypatch.setattr(LOSSES, "_entries", {k: v for k, v in LOSSES._entries.items() if k != "penalty"})
        module = ModuleType(module_name)
        if module_name != "__main__":
            module.__file__ = str(Path(f"{module_name}.py").absolute())
            Path(module.__file__).write_text(source)
            monkeypatch.setitem(sys.modules, module_name, module)
        exec(source, vars(module))

    LOSSES.list_summaries()
    return define


def test_overwritten_images_are_retrained_and_moved_images_are_not():
    write_crops(0)
    benchmark(SETTINGS, output="runs")
    shutil.move("crops", "moved")
    benchmark(SETTINGS | {"dataset": SETTINGS["dataset"] | {"root": "moved"}}, output="runs")
    assert count_replaced_runs() == 0
    write_crops(1)
    benchmark(SETTINGS, output="runs")
    assert count_replaced_runs() == 1


def test_run_of_release_0_5_0_is_reused_until_a_setting_or_an_image_changes(caplog):
    def plan_status(**overrides):
        caplog.clear()
        benchmark(SETTINGS, output="runs", plan_only=True, **overrides)
        return caplog.messages[-1].splitlines()[1].split()[0]

    caplog.set_level("INFO")
    write_crops(0)
    benchmark(SETTINGS, output="runs")
    convert_to_release_0_5_0(Path("runs/bot/folder-seed0"))
    assert (plan_status(), plan_status(rerank="aqe")) == ("done", "rescore")
    assert plan_status(optimizer={"lr": 0.1}) == plan_status(optimizer={"keep_state": True}) == "changed"
    os.utime("crops/p0/0_0.png", (time.time() + 100,) * 2)
    assert plan_status() == "changed"
    os.utime("crops/p0/0_0.png", (0, 0))
    benchmark(SETTINGS, grid={"seed": [0, 1]}, output="runs")
    assert (count_replaced_runs(), [row["seeds"] for row in read_rows()]) == (0, ["2"])

    convert_to_release_0_5_0(Path("runs/bot/folder-seed1"))
    train(resume="runs/bot/folder-seed1")  # which rewrites its config.yaml with every setting
    assert plan_status(seed=1) == "done"


@pytest.mark.parametrize(
    ("edit", "is_changed"),
    [
        (lambda source: source + b"\nMARGIN = 1\n", True),
        (lambda source: source.replace(b'"""', b'"""Reworded. ', 1) + b"\n# a comment\n", False),
    ],
    ids=["code", "comments"],
)
def test_builtin_code_digest_ignores_comments_and_docstrings(edit, is_changed, monkeypatch):
    config, _ = configure({"model": {"name": "bot"}, "dataset": {"name": "demo"}})
    original = compute_code_digests(config, training=False)[BUILTIN_CODE_KEY]
    module = sys.modules["reidzoo.models.bot"]
    Path("edited.py").write_bytes(edit(Path(module.__file__).read_bytes()))
    monkeypatch.setattr(module, "__file__", "edited.py")
    assert (compute_code_digests(config, training=False)[BUILTIN_CODE_KEY] != original) == is_changed


def test_builtin_code_is_compared_only_within_one_release(monkeypatch):
    write_crops(0)
    benchmark(SETTINGS, output="runs")
    monkeypatch.setattr(provenance, "BUILTIN_CODE_KEY", "reidzoo==99")
    monkeypatch.setattr(provenance, "_normalize_source", lambda _: b"rewritten")
    benchmark(SETTINGS, grid={"seed": [0, 1]}, output="runs")
    assert (count_replaced_runs(), [row["seeds"] for row in read_rows()]) == (0, ["2"])
    monkeypatch.setattr(provenance, "_normalize_source", lambda _: b"edited")
    benchmark(SETTINGS, output="runs")
    assert count_replaced_runs() == 1


def test_report_titles_distinguish_test_sets_with_equal_file_names():
    for seed in (0, 1):
        write_crops(seed)
        train(SETTINGS, seed=seed, output=f"runs/{seed}")
    assert [row["seeds"] for row in read_rows()] == ["1", "1"]
    assert len({line for line in Path("runs/results.md").read_text().splitlines() if line.startswith("## ")}) == 2


def test_report_separates_seeds_of_different_loss_code(define_loss):
    write_crops(0)
    for seed, source in enumerate([LOSS_SOURCE, LOSS_SOURCE, LOSS_SOURCE.replace("1.0", "2.0")]):
        define_loss(source, "penalty_plugin")
        train(SETTINGS | {"losses.penalty.name": "penalty"}, seed=seed, output=f"runs/{seed}")
    assert sorted(row["seeds"] for row in read_rows()) == ["1", "2"]


@pytest.mark.parametrize(
    ("old", "new", "is_changed"),
    [("1.0", "2.0", True), ("mean", "sum", True), ("(0, 1)", "(0, 1, 2)", False), ("\n@", "\n\n# note\n@", False)],
)
def test_script_digest_covers_only_what_the_component_uses(old, new, is_changed, define_loss):
    digests = []
    for source in (LOSS_SOURCE, LOSS_SOURCE.replace(old, new)):
        define_loss(source, "__main__")
        settings = {"model": {"name": "bot"}, "dataset": {"name": "demo"}, "losses": {"penalty": {"name": "penalty"}}}
        digests.append(compute_code_digests(configure(settings)[0], training=True)["__main__"])
    assert (digests[0] != digests[1]) == is_changed


def test_extended_run_is_not_averaged_with_an_uninterrupted_one():
    write_crops(0)
    train(SETTINGS, output="runs/extended")
    train({"resume": "runs/extended", "train.epochs": 2})
    train(SETTINGS | {"train.epochs": 2}, seed=1, output="runs/uninterrupted")
    assert {row["runs"]: row["method"] for row in read_rows()} == {
        "extended": "bot train.epochs=2 (changed on resume)",
        "uninterrupted": "bot train.epochs=2",
    }


def test_interrupted_sweep_reports_missing_runs_and_no_outdated_result(monkeypatch):
    write_crops(0)
    benchmark(SETTINGS, grid={"seed": [0, 1, 2]}, output="runs")
    train_batch = Trainer.train_batch

    def interrupt_second_run(trainer, *arguments):
        if trainer.config.seed == 1:
            raise KeyboardInterrupt
        return train_batch(trainer, *arguments)

    monkeypatch.setattr(Trainer, "train_batch", interrupt_second_run)
    with pytest.raises(KeyboardInterrupt):
        benchmark(SETTINGS | {"optimizer.lr": 0.01}, grid={"seed": [0, 1, 2]}, output="runs")
    assert [row["runs"] for row in read_rows()] == ["bot/folder-seed0"]
    for name in ("results.md", "results.tex", "report.html"):
        text = Path("runs", name).read_text()
        assert "bot/folder-seed1 has not finished" in text
        assert "bot/folder-seed2 has not started" in text


@pytest.mark.parametrize(
    "grid",
    [{"rerank": ["none", "aqee"]}, {"preset": ["paper", "smal"]}, {"model.backbone": ["test_resnet", "test_resnett"]}],
)
def test_value_that_no_run_can_use_is_an_error(grid):
    write_crops(0)
    settings = SETTINGS | {"model": {key: value for key, value in SETTINGS["model"].items() if key != "backbone"}}
    with pytest.raises(ReidError, match=f"no run can use {next(iter(grid))}="):
        benchmark(settings, grid=grid, plan_only=True)


def test_custom_dataset_refills_its_epochs_by_default():
    write_crops(0, [4, 4, 4, 80] * 2)
    settings = SETTINGS | {"dataset": SETTINGS["dataset"] | {"test_share": 0.3}, "train.batch_size": 16}
    step_counts = []
    for name, overrides in (("default", {}), ("paper", {"sampler.refill": False})):
        train(settings | overrides, output=name)
        step_counts.append(json.loads(Path(name, "log.jsonl").read_text().splitlines()[-1])["step"])
    assert step_counts[0] >= 5 > step_counts[1]
