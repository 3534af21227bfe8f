import math
from pathlib import Path

import pytest
from pytest import approx

from reidzoo import build_model, train
from reidzoo.config.compose import compose
from reidzoo.core.samples import DatasetInfo
from reidzoo.losses.objective import Objective
from reidzoo.runtime.run_files import STATE
from reidzoo.training.optimization import build_optimizer, compute_lr_factor, set_learning_rates
from reidzoo.training.stages import scale_epochs
from reidzoo.training.state import TrainingState


def compose_main_stage(name, **settings):
    return compose({"model": {"name": name}, **settings}).stages["main"]


def list_lr_factors(name):
    schedule = compose_main_stage(name).schedule
    return [compute_lr_factor(schedule, (epoch + fraction) / 120, 120) for epoch in range(120) for fraction in (0, 0.9)]


def test_bag_of_tricks_schedule():
    expected = [0.01 + 0.99 * e / 10 if e < 10 else 1 if e < 40 else 0.1 if e < 70 else 0.01 for e in range(120)]
    assert list_lr_factors("bot")[::2] == list_lr_factors("bot")[1::2] == approx(expected)


def test_transreid_schedule():
    expected = [
        0.01 + 0.99 * t / 5 if t < 5 else 0.002 + 0.998 * (1 + math.cos(math.pi * t / 120)) / 2 for t in range(1, 121)
    ]
    assert list_lr_factors("vit")[::2] == approx(expected)


@pytest.mark.parametrize(
    ("epoch_counts", "total", "expected"),
    [
        ([10, 240], 250, [10, 240]),
        ([10, 240], 50, [2, 48]),
        ([10, 240], 2, [1, 1]),
        ([100, 10], 3, [2, 1]),
        ([5, 5], 1, [0, 1]),
        ([100, 10], 1, [1, 0]),
    ],
)
def test_stage_lengths_scale_to_the_total(epoch_counts, total, expected):
    assert scale_epochs(epoch_counts, total) == expected


def test_parameter_groups(tiny_model):
    stage = compose_main_stage("vit", optimizer={"lr": 1, "decay_vectors": False, "lr_factors": {"losses": 10}})
    model = build_model("vit", **tiny_model("vit"))
    objective = Objective(stage.losses, model.output_shapes, DatasetInfo("", 3))
    groups = build_optimizer(stage.optimizer, model, objective).param_groups
    options = {
        parameter: (group["base_lr"], group["weight_decay"]) for group in groups for parameter in group["params"]
    }
    patches = model.backbone.patches
    assert [options[parameter] for parameter in (patches.weight, patches.bias, objective.terms[0].loss.weight)] == [
        (1, 1e-4),
        (2, 0),
        (10, 1e-4),
    ]
    assert model.neck.bias not in options


@pytest.mark.parametrize(("shared_minimum", "expected"), [(True, [0.208, 0.408]), (False, [0.208, 0.416])])
def test_shared_minimum_starts_all_groups_at_one_rate(shared_minimum, expected, tiny_model):
    stage = compose_main_stage("vit", optimizer={"lr": 1}, schedule={"shared_minimum": shared_minimum})
    model = build_model("vit", **tiny_model("vit"))
    objective = Objective(stage.losses, model.output_shapes, DatasetInfo("", 3))
    optimizer = build_optimizer(stage.optimizer, model, objective)
    assert set_learning_rates(optimizer, stage.schedule, 0, 120) == approx(expected[0])
    assert sorted(group["lr"] for group in optimizer.param_groups) == approx(expected)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [({}, {1, 2}), ({"optimizer.keep_state": False}, {1}), ({"stages.classifier.optimizer.name": "adam"}, {1})],
)
def test_keep_state_continues_the_classifiers_moments(overrides, expected, tiny_run):
    settings = {"preset": "paper", "stages.classifier.only_if_pretrained": False, "train.max_steps": 1}
    train(tiny_run("osnet_x0_25", **settings, **overrides))
    tensors = TrainingState.read(Path("run", STATE)).tensors
    assert {int(tensor) for name, tensor in tensors.items() if name.endswith(".step")} == expected


def test_gradient_values_are_clipped(tiny_run):
    overrides = {"optimizer": {"name": "sgd", "lr": 1.0, "momentum": 0.5, "clip": 1e-4}, "schedule": "constant"}
    train(tiny_run("bot", **overrides, **{"train.max_steps": 1}))
    tensors = TrainingState.read(Path("run", STATE)).tensors
    assert max(tensor.abs().max() for name, tensor in tensors.items() if "momentum" in name) == approx(1e-4)
