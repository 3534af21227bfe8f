"""`resume=auto` starts, resumes or skips a run."""

import shutil
import signal
from pathlib import Path

import pytest

from reidzoo import ReidError, train
from reidzoo.cli.main import main
from reidzoo.training.checkpoints import CheckpointWriter
from reidzoo.training.evaluation import RunEvaluator
from reidzoo.training.trainer import Trainer

from ..training.helpers import assert_equal_weights, read_json, read_state
from ..training.test_distributed import run_on_two_nodes


@pytest.fixture
def settings(tiny_run):
    overrides = {"model.image_size": [32, 16], "train.loggers": [], "train.max_steps": 2}
    return tiny_run("bot", resume="auto", **overrides)


def read_files(directory="run"):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in Path(directory).rglob("*")
    }


def interrupt(*_):
    raise KeyboardInterrupt


def test_repeated_command_survives_each_interruption_and_then_changes_nothing(settings, monkeypatch):
    settings |= {"train.validation": 2, "train.max_steps": 5, "rerank": "aqe"}
    expected = train(settings | {"output": "expected", "resume": None})
    for owner, name in ((Trainer, "train_batch"), (CheckpointWriter, "save_model"), (RunEvaluator, "finalize_model")):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(owner, name, interrupt)
            train(settings)
        with pytest.raises(ReidError, match=r"seed=0 \(the command has 1\)"):
            train(settings, seed=1)
    assert read_state().position.step == 5
    assert train(settings).to_dict() == expected.to_dict()
    assert_equal_weights("run", "expected")

    Path("run/state.safetensors").unlink()
    files = read_files()
    stored = train(settings | {"train.cache_gb": 1, "output": Path("run").absolute()})
    assert (stored.to_dict(), str(stored), read_files()) == (expected.to_dict(), str(expected), files)


def test_stored_metrics_include_other_protocols(tiny_run):
    settings = tiny_run("agw", resume="auto", **{"dataset.task": "infrared", "train.max_steps": 1, "train.loggers": []})
    settings["test.datasets"] = [settings["dataset"] | {"task": "infrared", "seed": 1}]
    expected, stored = ({name: scores.to_dict() for name, scores in train(settings).others.items()} for _ in range(2))
    assert len(expected) > 1
    assert stored == expected


def test_changed_added_or_removed_setting_is_named(settings):
    train(settings | {"optimizer.lr": 0.01})
    files = read_files()
    for overrides, message in (
        ({}, "optimizer.lr=0.01"),
        ({"optimizer.lr": 0.01, "train.epochs": 3, "test.flip": True}, "train.epochs=2 .*test.flip=False"),
        ({"optimizer.lr": 0.01, "model.mean": [0, 0, 0]}, "model.mean="),
    ):
        with pytest.raises(ReidError, match=f"other settings: .*{message}"):
            train(settings | overrides)
    assert read_files() == files


def test_starting_weights_are_compared_by_content(settings):
    train(settings, output="first")
    settings |= {"weights": "start.safetensors", "dataset.seed": 1}
    shutil.copy("first/model.safetensors", "start.safetensors")
    assert train(settings).mAP == train(settings, weights="first").mAP
    shutil.copy("run/model.safetensors", "start.safetensors")
    with pytest.raises(ReidError, match=r"weights \(its file has changed\)"):
        train(settings)


def test_run_without_test_split_finishes_and_is_identified_by_its_images(settings, crops):
    Path("table.csv").write_text("path,identity\n" + "".join(f"{path},{n % 4}\n" for n, path in enumerate(crops)))
    settings |= {"dataset": {"name": "table", "root": "table.csv", "test_share": 0}}
    settings |= {"train.batch_size": 4, "sampler.instances": 2}
    train(settings)
    files = read_files()
    assert (train(settings), read_files()) == (None, files)
    shutil.copy(crops[4], crops[0])
    with pytest.raises(ReidError, match="other train images"):
        train(settings)


def test_output_is_required_and_config_can_be_printed(capsys):
    command = ["train", "model=bot", "dataset=demo", "resume=auto"]
    assert (main(command), main([*command, "--cfg", "job"])) == (2, 0)
    assert "resume=auto needs output=" in capsys.readouterr().err


def test_two_processes_start_resume_and_skip_a_run(settings):
    settings |= {"relabel": True, "train.batch_size": 8}
    jobs = [settings | {"failure": (1, signal.SIGTERM)}, settings | {}, settings | {}, settings | {"seed": 1}]
    exit_codes, errors = run_on_two_nodes(jobs)
    assert (exit_codes, errors[0]) == ([0, 0], errors[1])
    assert [error.partition(":")[0] for error in errors[0]] == [
        "SystemExit(143)",
        "ReidError('run holds a run with other settings",
    ]
    assert (read_state().position.step, len(read_json("run/run.json")["resumed"])) == (2, 1)
