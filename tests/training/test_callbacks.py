"""`train(callbacks=[...])`: the order of the hooks, their state, stopping, and errors."""

from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from reidzoo import Callback, ReidError, train
from reidzoo.training.callbacks.base import HOOK_NAMES

from .helpers import assert_equal_weights, call_after_steps, read_json, read_log, read_logged_values, read_state

FOUR_STEP_EPOCHS = {"sampler": "random"}


def define_all_hooks(function):
    return SimpleNamespace(**{name: partial(function, name) for name in HOOK_NAMES})


def test_hook_order_and_state(tiny_run):
    calls, losses, learning_rates = [], [], {}

    def record_call(name, state):
        calls.append((name.removeprefix("on_"), state.stage, state.epoch, state.step))
        if name == "on_train_batch_end":
            losses.append(state.losses | {"total": state.loss})
            learning_rates[state.step] = state.learning_rate
        elif name == "on_train_end":
            assert state.metrics.mAP == read_json(state.output_directory / "metrics.json")["mAP"]
            assert (state.split, state.rank, state.world_size, state.epoch_count) == ("test", 0, 1, 1)

    stages = {"main": {"epochs": 2}, "late": {"epochs": 1, "freeze": ["backbone"]}}
    overrides = {"train.epochs": None, "train.batch_size": 32, "train.evaluate_every": 2}
    train(tiny_run("bot", stages=stages, **FOUR_STEP_EPOCHS, **overrides), callbacks=[define_all_hooks(record_call)])

    def list_epoch_calls(stage, epoch, step):
        names = ["train_epoch_start", "train_batch_end", "train_batch_end", "log", "train_epoch_end"]
        return [(name, stage, epoch, step + offset) for name, offset in zip(names, [0, 1, 2, 2, 2], strict=True)]

    def list_evaluation_calls(*position):
        return [(name, *position) for name in ("evaluation_start", "log", "evaluation_end")]

    assert calls == [
        *[("train_start", "main", 0, 0), ("stage_start", "main", 0, 0)],
        *list_epoch_calls("main", 0, 0),
        *list_epoch_calls("main", 1, 2),
        *list_evaluation_calls("main", 1, 4),
        ("stage_start", "late", 0, 4),
        *list_epoch_calls("late", 0, 4),
        *list_evaluation_calls("late", 0, 6),
        ("train_end", "late", 0, 6),
    ]
    for entry in (entry for entry in read_log() if "loss" in entry):
        first, second = losses[entry["step"] - 2 : entry["step"]]
        assert entry["loss"] == pytest.approx((first["total"] + second["total"]) / 2)
        assert entry["losses/id"] == pytest.approx((first["id"] + second["id"]) / 2)
        assert entry["lr"] == learning_rates[entry["step"]]


def test_only_reading_the_losses_synchronizes(tiny_run):
    class ReadbackCounter(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            if getattr(function, "__name__", "") in ("item", "tolist", "cpu", "numpy", "__bool__", "__float__"):
                readback_counts[current.step] += 1
            return function(*arguments, **keywords or {})

    def read_state_fields(state):
        current.step, current.fields = state.step, (state.epoch, state.stage, state.learning_rate, state.metrics)
        if state.step == 4:
            current.loss = state.loss

    readback_counts, current = Counter(), SimpleNamespace(step=0)
    settings = tiny_run(sampler="random", **{"train.batch_size": 8, "train.max_steps": 6})
    with ReadbackCounter():
        train(settings, callbacks=[SimpleNamespace(on_train_batch_end=read_state_fields)])
    assert [readback_counts[step] for step in range(1, 6)] == [0, 0, 0, 1, 0]


class MisspelledHook(Callback):
    def on_train_epoch_end(self, state):
        pass

    def on_train_btach_end(self, state):
        pass


class LightningSignature:
    def on_train_end(self, trainer, module):
        pass


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        ([object()], "object defines no hook"),
        ([Callback()], "Callback defines no hook"),
        ([lambda state: None], "defines no hook"),
        ([MisspelledHook()], "unknown hook 'on_train_btach_end'. Did you mean 'on_train_batch_end'"),
        ([SimpleNamespace(on_train_end=repr, train_epoch_end=repr)], "Did you mean 'on_train_epoch_end'"),
        ([LightningSignature()], r"on_train_end\(self, state\)"),
        ([SimpleNamespace(on_train_end=None)], "must take one argument"),
        ([LightningSignature], "Pass an instance"),
        (LightningSignature(), "must be a list"),
    ],
)
def test_invalid_callback_is_rejected_before_anything_is_written(callbacks, message, tiny_run):
    with pytest.raises(ReidError, match=message):
        train(tiny_run(), callbacks=callbacks)
    assert not Path("run").exists()


def test_exception_in_any_hook_saves_the_run_which_resumes_exactly(tiny_run):
    settings = tiny_run(**FOUR_STEP_EPOCHS, **{"train.epochs": 3, "train.checkpoint_every": 100})
    train(settings | {"output": "uninterrupted"})
    failures = [
        ("on_train_start", 0),
        ("on_train_batch_end", 2),
        ("on_stage_start", 2),
        ("on_train_epoch_start", 4),
        ("on_log", 8),
        ("on_train_epoch_end", 12),
        ("on_evaluation_end", 12),
        ("on_train_end", 12),
    ]
    for failure in failures:
        last_calls = []

        def raise_error(name, state, failure=failure):
            if (name, state.step) == failure:
                raise ZeroDivisionError(name)

        def record_call(name, state, last_calls=last_calls):
            last_calls[:] = name, type(state.exception)

        callbacks = [define_all_hooks(raise_error), define_all_hooks(record_call)]
        with pytest.raises(ZeroDivisionError, match=failure[0]):
            train(
                settings if failure[1] < 1 or failure[0] == "on_train_batch_end" else {"resume": "run"},
                callbacks=callbacks,
            )
        assert not failure[1] or read_state().position.step == failure[1]
        assert Path("run/metrics.json").exists() == (failure in failures[-2:])
        assert failure == failures[-1] or last_calls == ["on_exception", ZeroDivisionError]
    assert_equal_weights("run", "uninterrupted")


def test_request_stop_evaluates_and_the_run_resumes_exactly(tiny_run):
    settings = tiny_run("resnet50_lml", **{"train.epochs": 3, "train.checkpoint_every": 100})
    assert not any("stopped" in text for text in train(settings | {"output": "uninterrupted"}).departures)
    metrics = train(settings, callbacks=[call_after_steps({2: lambda state: state.request_stop()})])
    assert (read_state().position.step, read_state().position.stage) == (2, 0)
    assert "stopped by a callback at step 2" in metrics.departures
    assert read_json("run/metrics.json")["mAP"] == metrics.mAP
    train(resume="run")
    assert_equal_weights("run", "uninterrupted")


@pytest.mark.parametrize(("hook_name", "step"), [("on_train_start", 0), ("on_log", 2), ("on_train_epoch_end", 2)])
def test_request_stop_between_validations_validates_the_last_weights(hook_name, step, tiny_run):
    settings = tiny_run(**{"train.validation": 3, "train.evaluate_every": 5})
    train(settings, callbacks=[SimpleNamespace(**{hook_name: lambda state: state.request_stop()})])
    assert read_json("run/metrics.json")["chosen"]["step"] == read_state().position.step == step


def test_callback_that_runs_the_model_in_eval_mode_does_not_change_training(tiny_run):
    def run_in_eval_mode(state):
        with torch.no_grad():
            state.model.eval()(torch.zeros(2, 3, 64, 32))
        assert np.allclose(state.extract_features().norm(dim=1), 1)

    settings = tiny_run("bot", **{"train.epochs": 1})
    train(settings | {"output": "expected"})
    train(settings, callbacks=[call_after_steps({1: run_in_eval_mode})])
    assert_equal_weights("run", "expected")
    assert read_logged_values("run", "loss") == read_logged_values("expected", "loss")
