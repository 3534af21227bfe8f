"""Optimizers by name, against timm's own factory and against their formulas, and the conversion of their state."""

from pathlib import Path

import pytest
import torch
from timm.optim import create_optimizer_v2, list_optimizers
from torch import nn
from torch.testing import assert_close

from reidzoo import ReidError, train
from reidzoo.config.schema import FUSED_OPTIMIZERS, OptimizerOptions
from reidzoo.runtime.tensor_files import read_tensors, write_tensors
from reidzoo.training.optimizer_state import copy_optimizer_state, flatten_optimizer_state, load_optimizer_state
from reidzoo.training.optimizers import create_optimizer

UNSUPPORTED_PATTERNS = ["adahessian", "kron*", "fused*", "bnb*"]
TIMM_NAMES = sorted(set(list_optimizers(exclude_filters=UNSUPPORTED_PATTERNS)) - set(FUSED_OPTIMIZERS))


def create_groups():
    generator = torch.Generator().manual_seed(0)
    kernel = torch.randn(16, 16, 3, 2, generator=generator).contiguous(memory_format=torch.channels_last)
    tensors = [kernel, torch.randn(32, 32, generator=generator)], [torch.randn(5, generator=generator)]
    return [{"params": list(map(nn.Parameter, group)), "weight_decay": 0.1} for group in tensors]


def list_parameters(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def run_steps(optimizer, steps):
    for step in steps:
        for group in optimizer.param_groups:
            group["lr"] = 0.01 / (1 + step)
        for parameter in list_parameters(optimizer):
            parameter.grad = (parameter.detach() * (3 + step)).sin()
        optimizer.step()
    return list_parameters(optimizer)


def test_every_supported_optimizer_matches_timm_after_resuming_and_after_copying_its_state():
    for name in TIMM_NAMES:
        options = OptimizerOptions(name=name, lr=0.01, weight_decay=0.1)
        expected = run_steps(create_optimizer_v2(create_groups(), name, lr=0.01, weight_decay=0.1), range(7))
        run_steps(first := create_optimizer(options, create_groups()), range(2))

        def create_successor(options=options, first=first):
            return create_optimizer(options, [{"params": group["params"]} for group in first.param_groups])

        write_tensors(Path("state"), flatten_optimizer_state(first), 1, {})
        load_optimizer_state(resumed := create_successor(), read_tensors(Path("state"), 1)[0])
        run_steps(resumed, range(2, 4))
        copy_optimizer_state(resumed, copied := create_successor())
        assert_close(run_steps(copied, range(4, 7)), expected, atol=0, rtol=0, msg=name)


def test_lion_with_options_matches_its_formula():
    options = OptimizerOptions.parse({"name": "lion", "options": {"betas": [0.2, 0.5]}})
    expected, momentum = create_groups()[1]["params"][0].detach(), 0
    for step in range(6):
        gradient, learning_rate = (expected * (3 + step)).sin(), 0.01 / (1 + step)
        expected = expected * (1 - 0.1 * learning_rate) - learning_rate * (0.2 * momentum + 0.8 * gradient).sign()
        momentum = 0.5 * momentum + 0.5 * gradient
    assert_close(run_steps(create_optimizer(options, create_groups()), range(6))[-1].detach(), expected)


def test_adamw_with_options_matches_torch():
    arguments = {"betas": (0.5, 0.6), "eps": 0.1}
    optimizer = create_optimizer(OptimizerOptions(name="adamw", options=arguments), create_groups())
    assert_close(run_steps(optimizer, range(3)), run_steps(torch.optim.AdamW(create_groups(), **arguments), range(3)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "lionn"}, "unknown optimizer 'lionn'. Did you mean 'lion"),
        ({"name": "lookahead_adam"}, "Lookahead is not supported. Use optimizer=adam"),
        ({"name": "adahessian"}, "needs second derivatives"),
        ({"name": "kron"}, "has state that a checkpoint does not store"),
        ({"name": "bnbadam8bit"}, "implemented by bitsandbytes"),
        ({"name": "lion", "options": {"beta": [0.9, 0.99]}}, "Did you mean 'betas'"),
        ({"name": "lion", "options": {"lr": 1}}, "Use optimizer.lr"),
        ({"name": "lion", "momentum": 0.5}, "Use optimizer.options.betas"),
        ({"name": "adan", "options": {"betas": [0.9, 0.99]}}, "optimizer=adan fails with"),
        ({"name": "adam", "options": {"eps": "small"}}, "optimizer=adam fails with"),
        ({"name": "adam", "momentum": 0.5, "options": {"betas": [0.9, 0.99]}}, "both set the first beta"),
        ({"name": "sgd", "options": {"eps": 1}}, "sgd takes no options"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*opt_einsum")  # from timm's kron
def test_invalid_optimizer_raises_error(settings, message):
    with pytest.raises(ReidError, match=message):
        create_optimizer(OptimizerOptions.parse(settings), create_groups())


def test_unsupported_optimizer_of_a_later_stage_raises_error_before_training(tiny_run):
    with pytest.raises(ReidError, match="second derivatives"):
        train(tiny_run("bot", **{"stages.late": {"epochs": 60, "optimizer": {"name": "adahessian"}}}))
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"lr": 1}, True),
        ({"name": "rmsproptf"}, False),
        ({"options": {"centered": True}}, False),
        ({"momentum": 0}, False),
    ],
)
def test_state_is_kept_only_if_it_has_the_same_tensors(changes, expected):
    assert (
        OptimizerOptions(name="rmsprop").has_same_algorithm(OptimizerOptions(**{"name": "rmsprop"} | changes))
        is expected
    )
