"""Checkpoints, signals and validation: an interrupted run must end with the weights of an uninterrupted one."""

import io
import logging
import os
import resource
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from reidzoo import ReidError, build_model, evaluate_model, report, train
from reidzoo.config.schema import TrainOptions
from reidzoo.runtime.devices import Runtime
from reidzoo.training import evaluation
from reidzoo.training.checkpoints import CheckpointWriter
from reidzoo.training.evaluation import BestCheckpoint

from .helpers import (
    assert_equal_weights,
    call_after_steps,
    crash,
    read_json,
    read_log,
    read_logged_values,
    read_state,
    read_weights,
    send_signal,
)


@pytest.mark.parametrize(
    ("name", "precision", "preset"),
    [
        ("bot", "fp32", "paper"),
        ("gltt", "bf16", "paper"),
        ("vit", "fp16", "small"),
        ("vit", "fp16", "paper"),
        ("gle", "bf16", "paper"),
    ],
)
def test_run_stopped_by_max_steps_resumes_exactly(name, precision, preset, tiny_run):
    overrides = {"dataset.identities": 4, "train.max_steps": 3, "model.image_size": [32, 16]}
    settings = tiny_run(name, preset=preset, precision=precision, **overrides)
    train(settings | {"output": "uninterrupted"})
    train(settings | {"train.max_steps": 1})
    train(resume="run", train={"max_steps": 3})
    assert_equal_weights("run", "uninterrupted")


def test_run_that_crashes_in_every_epoch_resumes_exactly_across_stages(tiny_run):
    overrides = {"stages.classifier.only_if_pretrained": False, "stages.classifier.epochs": 19, "train.epochs": 4}
    settings = tiny_run("osnet_x0_25", **overrides, **{"dataset.identities": 4, "model.image_size": [32, 16]})
    train(settings | {"output": "uninterrupted"})
    assert read_logged_values("uninterrupted", "stage")[:4] == ["classifier"] * 2 + ["main"] * 2
    for step in (1, 3, 5, 7):
        with pytest.raises(KeyboardInterrupt):
            train(settings if step == 1 else {"resume": "run"}, callbacks=[call_after_steps({step: crash})])
    train(resume=shutil.move("run", "moved"))
    assert_equal_weights("moved", "uninterrupted")
    assert read_log("moved") == read_log("uninterrupted")


@pytest.mark.parametrize("signal_number", [signal.SIGHUP, signal.SIGUSR1])
def test_signal_saves_although_stderr_is_a_broken_pipe(signal_number, tiny_run, monkeypatch):
    read_end, write_end = os.pipe()
    os.close(read_end)

    def break_pipe_and_signal(state):
        monkeypatch.setattr(sys, "stderr", io.TextIOWrapper(io.FileIO(write_end, "w"), write_through=True))
        os.kill(os.getpid(), signal_number)

    monkeypatch.setattr(logging.getLogger("reidzoo"), "propagate", False)  # so that it prints, as in a command
    with pytest.raises(SystemExit, match=str(128 + signal_number)):
        train(tiny_run(), callbacks=[call_after_steps({2: break_pipe_and_signal})])
    assert read_state().position.step == 2


def test_signal_interrupts_validation_and_resume_repeats_it(tiny_run, monkeypatch):
    settings, score_model = tiny_run("bot", **{"train.validation": 3}), evaluation.score_model
    train(settings | {"output": "uninterrupted"})

    def signal_then_score(*arguments):
        os.kill(os.getpid(), signal.SIGTERM)
        score_model(*arguments)
        pytest.fail("the validation pass was not interrupted")

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(evaluation, "score_model", signal_then_score)
        train(settings)
    assert read_state().position.step == 2
    train(resume="run")
    assert_equal_weights("run", "uninterrupted")
    assert read_log("run") == read_log("uninterrupted")


def test_overdue_checkpoint_is_written_within_an_epoch(tiny_run):
    train(tiny_run(output="expected"))
    saved_steps = []
    callback = SimpleNamespace(
        on_train_batch_end=lambda state: state.step > 1 and saved_steps.append(read_state().position.step)
    )
    train(tiny_run(**{"train.checkpoint_minutes": 1e-9}), callbacks=[callback])
    assert saved_steps == list(range(1, read_state().position.step))
    assert_equal_weights("run", "expected")


@pytest.mark.parametrize(
    ("device_type", "interval", "elapsed_seconds", "expected"),
    [("cuda", None, 30, False), ("cuda", None, 41, True), ("cuda", 3, 0, True), ("cpu", None, 0, True)],
)
def test_checkpoint_spacing_after_a_one_second_write(device_type, interval, elapsed_seconds, expected):
    options, runtime = TrainOptions(checkpoint_every=interval), Runtime(torch.device(device_type), "fp32")
    writer = CheckpointWriter(Path("run"), options, None, None, runtime, 0)
    writer.save_seconds, writer.saved_time = 1, writer.saved_time - elapsed_seconds
    assert writer.is_due(6) == expected


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_full_disk_keeps_the_last_checkpoint(tiny_run):
    train(tiny_run(output="uninterrupted"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for max_file_bytes, settings in ((100, tiny_run()), (100_000, {"resume": "run"})):

        def limit_file_size(state, max_file_bytes=max_file_bytes):
            resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, limits[1]))

        try:
            with pytest.raises((ReidError, OSError), match="too large"):
                train(settings, callbacks=[call_after_steps({5: limit_file_size})])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert read_state().position.step == 3
    train(resume="run")
    assert_equal_weights("run", "uninterrupted")


def test_validation_selects_the_best_epoch_without_the_test_split(tiny_run, monkeypatch):
    settings, save_if_best = tiny_run("bot", **{"train.epochs": 3, "train.validation": 3}), BestCheckpoint.save_if_best

    def save_with_fixed_score(checkpoint, model, mean_ap, step, stage, epoch):
        save_if_best(checkpoint, model, {1: 0.2, 2: 0.9, 3: 0.5}[epoch], step, stage, epoch)

    monkeypatch.setattr(BestCheckpoint, "save_if_best", save_with_fixed_score)
    with pytest.raises(KeyboardInterrupt):
        train(settings, callbacks=[call_after_steps({4: send_signal(signal.SIGINT)})])
    second_epoch_state = read_state().tensors
    metrics, record = train(resume="run"), read_json("run/metrics.json")
    assert (record["checkpoint"], record["chosen"]["epoch"], record["chosen"]["step"]) == ("best on validation", 2, 4)
    for name, value in read_weights().items():
        assert_close(value, second_epoch_state[f"modules.0.{name}"])
    assert build_model(weights="run").trained_on.identities == 5
    evaluated = evaluate_model(weights="run", dataset=settings["dataset"], precision="fp32")
    assert evaluated.mAP == pytest.approx(metrics.mAP)
    assert [len(read_logged_values("run", key)) for key in ("validation/mAP", "cross_camera/mAP")] == [3, 1]
    assert "bot" in report("run").read_text()
    Path("run/best.safetensors").unlink()
    with pytest.raises(ReidError, match="would lose its best epoch"):
        train(resume="run")
