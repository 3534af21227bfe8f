"""Clipping by norm, layer-wise decay, the moving average, deterministic mode and diagnostics, in whole runs."""

import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from pytest import approx
from timm.optim import param_groups_layer_decay
from torch import nn
from torch._inductor import config as compiler_config
from torch.testing import assert_close

from reidzoo import ReidError, build_model, train
from reidzoo.config.schema import OptimizerOptions
from reidzoo.core.model import ModelOptions, ReidModel
from reidzoo.core.samples import DatasetInfo
from reidzoo.runtime.devices import enforce_determinism
from reidzoo.training.monitoring import LossMonitor
from reidzoo.training.optimization import build_optimizer
from reidzoo.training.step import StepResult

from .helpers import assert_equal_weights, call_after_steps, read_log, read_weights, send_signal

FAST = {"train.loggers": [], "model.image_size": [32, 16], "schedule": "constant"}


def record_updates(settings):
    """Return the change of all trained parameters in each step."""
    vectors = []

    def record_parameters(state):
        parameters = (parameter for group in state.optimizer.param_groups for parameter in group["params"])
        vectors.append(torch.cat([parameter.detach().flatten() for parameter in parameters]))

    train(settings, callbacks=[SimpleNamespace(on_stage_start=record_parameters, on_train_batch_end=record_parameters)])
    return torch.stack(vectors).diff(dim=0)


def test_clip_norm_scales_the_whole_gradient(tiny_run):
    settings = tiny_run("bot", **FAST, optimizer={"name": "sgd", "lr": 1.0}, **{"train.max_steps": 1})
    (gradient,) = record_updates(settings)
    (clipped,) = record_updates(settings | {"output": "clipped", "optimizer.clip_norm": 0.1})
    assert gradient.norm() > 0.2
    assert_close(clipped, 0.1 * gradient / gradient.norm(), atol=1e-6, rtol=1e-4)


def test_clip_norm_applies_to_unscaled_fp16_gradients_with_a_timm_optimizer(tiny_run):
    optimizer = {"name": "momentum", "lr": 1.0, "momentum": 0, "clip_norm": 0.1}
    norms = record_updates(tiny_run("bot", **FAST, optimizer=optimizer, precision="fp16")).norm(dim=1).tolist()
    applied_norms = [norm for norm in norms if norm]  # the scaler skips a step that overflows
    assert applied_norms and applied_norms == approx([0.1] * len(applied_norms), rel=1e-3)


def get_layer_factors(model):
    groups = build_optimizer(OptimizerOptions(lr=1, layer_decay=0.5), model, nn.Module()).param_groups
    factors = {parameter: group["base_lr"] for group in groups for parameter in group["params"]}
    return {name: factors[parameter] for name, parameter in model.named_parameters() if parameter.requires_grad}


def get_timm_factors(network):
    groups = param_groups_layer_decay(network, layer_decay=0.5)
    factors = {parameter: group["lr_scale"] for group in groups for parameter in group["params"]}
    return {name: factors[parameter] for name, parameter in network.named_parameters()}


@pytest.mark.parametrize("backbone", ["test_resnet", "test_convnext", "test_efficientnet"])
def test_layer_decay_of_a_cnn_matches_timm(backbone, tiny_model):
    actual = get_layer_factors(build_model("bot", **tiny_model("bot") | {"backbone": backbone, "last_stride": 2}))
    assert actual.pop("neck.weight") == 1
    expected = get_timm_factors(timm.create_model(backbone))
    assert actual == {name: expected[name.removeprefix("backbone.")] for name in actual}


@pytest.mark.parametrize(
    ("name", "expected_depths"),
    [
        (
            "transreid",  # 6 blocks
            {"backbone.class_token": 7, "backbone.patches": 7, "backbone.blocks.0": 6, "backbone.blocks.4": 2}
            | {"backbone.head": 1, "local_head": 1, "neck": 0},
        ),
        ("agw", {"stems": 5, "stages.0": 4, "stages.3": 1, "non_local": 0, "neck": 0}),
        ("osnet_x0_25", {"backbone.0": 10, "backbone.1.0": 9, "backbone.1.1": 8, "backbone.3.2": 1, "head": 0}),
        ("galm", {"stem.0": 5, "backbone.bn1": 5, "backbone.layer4": 1, "lstm": 0}),
    ],
)
def test_layer_decay_compounds_toward_the_input(name, expected_depths, tiny_model):
    factors = get_layer_factors(build_model(name, dataset=DatasetInfo(words=(("red", 9),)), **tiny_model(name)))
    for prefix, depth in expected_depths.items():
        assert {factor for key, factor in factors.items() if key.startswith(prefix)} == {0.5**depth}, prefix


def test_layer_decay_without_layers_raises_error():
    model = ReidModel(ModelOptions(), DatasetInfo())
    model.name, model.projection = "linear", nn.Linear(3, 4)
    with pytest.raises(ReidError, match=r"finds 0 in linear\. Define the model's list_layers"):
        get_layer_factors(model)


def copy_weights(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def compute_average(history, decay):
    factors = [decay**age for age in reversed(range(len(history)))]
    return {
        name: sum(factor * weights[name] for factor, weights in zip(factors, history, strict=True)) / sum(factors)
        if tensor.is_floating_point()
        else tensor
        for name, tensor in history[-1].items()
    }


@pytest.mark.parametrize("overrides", [{"train.evaluate_every": 1}, {"train.validation": 2, "train.batch_size": 8}])
def test_moving_average_is_evaluated_and_saved_without_changing_training(overrides, tiny_run):
    history, evaluated, unaveraged = [], {}, []
    settings = tiny_run("bot", **FAST, **overrides, **{"optimizer.lr": 0.01})
    recorder = SimpleNamespace(
        on_train_batch_end=lambda state: history.append(copy_weights(state.model)),
        on_evaluation_start=lambda state: evaluated.setdefault(state.step, copy_weights(state.model)),
    )
    metrics = train(settings | {"train.ema_decay": 0.7}, callbacks=[recorder])
    assert len(evaluated) == 2
    for step, weights in evaluated.items():
        assert_close(weights, compute_average(history[:step], 0.7))
    if "train.validation" in overrides:
        scores = {entry["step"]: entry["validation/mAP"] for entry in read_log() if "validation/mAP" in entry}
        assert_close(read_weights(), evaluated[max(scores, key=scores.get)], atol=0, rtol=0, check_stride=False)
        return
    assert_close(read_weights(), evaluated[len(history)], atol=0, rtol=0)
    recorder = SimpleNamespace(on_train_batch_end=lambda state: unaveraged.append(copy_weights(state.model)))
    train(settings | {"output": "unaveraged"}, callbacks=[recorder])
    assert_close(history, unaveraged, atol=0, rtol=0)
    assert train(resume="run").mAP == metrics.mAP  # which evaluates the finished run again
    assert_close(read_weights(), evaluated[len(history)], atol=0, rtol=0)


def test_all_options_resume_exactly_across_stages_and_relabeling(tiny_run):
    def relabel_rows(state):
        state.relabel(np.where(state.table.identity < 6 + state.epoch, state.table.identity, -1))

    optimizer = {"name": "adan", "clip_norm": 1, "layer_decay": 0.8, "keep_state": True}
    stages = {"main": {"epochs": 1, "freeze": ["neck"]}, "late": {"epochs": 2, "freeze_statistics": False}}
    options = {"ema_decay": 0.9, "deterministic": True, "activation_checkpointing": True, "loggers": []}
    settings = tiny_run("transreid", optimizer=optimizer, stages=stages, train=options, **{"train.epochs": 3})
    settings["model"]["image_size"] = [32, 32]
    relabeler = SimpleNamespace(on_train_epoch_start=relabel_rows)
    train(settings | {"output": "uninterrupted"}, callbacks=[relabeler])
    interrupter = call_after_steps(dict.fromkeys((2, 5), send_signal(signal.SIGINT)))
    for arguments in (settings, {"resume": "run"}):
        with pytest.raises(KeyboardInterrupt):
            train(arguments, callbacks=[relabeler, interrupter])
    train(resume="run", callbacks=[relabeler])
    assert_equal_weights("run", "uninterrupted")
    assert_equal_weights("run", "uninterrupted", "state.safetensors")


def get_determinism_flags():
    is_enabled, is_warn_only = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    return is_enabled, is_warn_only, torch.backends.cudnn.benchmark, compiler_config.deterministic


def test_deterministic_mode_applies_during_the_run_only(tiny_run, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    flags = set()

    def record_flags(state):
        flags.add(get_determinism_flags())

    settings = tiny_run("bot", **FAST, **{"train.deterministic": True, "train.max_steps": 1})
    train(settings, callbacks=[SimpleNamespace(on_train_batch_end=record_flags, on_evaluation_start=record_flags)])
    assert flags == {(True, False, False, True)}
    assert get_determinism_flags() == (False, False, True, False)


def test_nondeterministic_operator_raises_error_and_restores_the_programs_mode():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with pytest.raises(ReidError, match=r"of put_ on this device.*deterministic=false"), enforce_determinism():
            torch.zeros(3).put_(torch.tensor([0, 0]), torch.ones(2))
        assert get_determinism_flags() == (True, True, False, True)
    finally:
        torch.use_deterministic_algorithms(False)


def test_diagnostics_reach_the_log_tensorboard_and_callbacks(tiny_run):
    scalars = []
    settings = tiny_run("bot", **{"train.max_steps": 2})
    train(settings, callbacks=[SimpleNamespace(on_log=lambda state: scalars.append(state.scalars))])
    (events,) = Path("run/tensorboard").iterdir()
    for name in ("diagnostics/id/accuracy", "diagnostics/triplet/active_fraction"):
        assert 0 < read_log()[0][name] == scalars[0][name] <= 1
        assert name.encode() in events.read_bytes()


def test_diagnostic_is_the_mean_of_its_finite_values():
    monitor = LossMonitor(["term"], 1, ReidError)
    for values in ({"a": 1.0, "b": np.nan}, {"a": np.inf}, {}, {"a": 4.0, "c": 2.0}):
        monitor.add_step(StepResult(torch.ones(1), {name: torch.tensor(value) for name, value in values.items()}))
    assert monitor.flush_diagnostics() == {"a": 2.5, "c": 2.0}
    assert monitor.flush_diagnostics() == {}
