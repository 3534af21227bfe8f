"""Activation checkpointing against a normal step: gradients, buffers, random state and peak memory."""

from copy import deepcopy
from itertools import accumulate

import numpy as np
import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

from reidzoo import ReidError
from reidzoo.core.blocks import find_blocks
from reidzoo.inference.encoding import build_loader
from reidzoo.runtime.devices import Runtime
from reidzoo.runtime.distributed import SINGLE_PROCESS
from reidzoo.training.recomputation import recompute_blocks, select_recomputed_blocks
from reidzoo.training.stages import plan_stages
from reidzoo.training.step import ForwardPass

from .helpers import build_job_parts


def build_forward_pass(settings, precision="fp32"):
    config, dataset, model = build_job_parts(settings)
    runtime = Runtime.choose("cpu", precision)
    stage = plan_stages(config, model, dataset, runtime)[0]
    rows = stage.sampler.epoch(np.random.default_rng(0))[0]
    (batch,) = build_loader(model, dataset.train, "demo", runtime).iter_batches([rows])
    return ForwardPass(model, stage, runtime).train(), batch


def run_backward(module, inputs, is_recomputed):
    """Return the gradients, the buffers and the random state after one pass."""
    torch.manual_seed(1)
    with recompute_blocks(find_blocks(getattr(module, "model", module)) if is_recomputed else [], SINGLE_PROCESS):
        losses = module(inputs)[0]
    losses.sum().backward()
    gradients = {name: parameter.grad for name, parameter in module.named_parameters()}
    return gradients, dict(module.named_buffers()), torch.get_rng_state()


def measure_backward(module, inputs, is_recomputed):
    """Return the result of `run_backward` on a copy, and the allocator's peak in bytes, with the gradients."""
    module = deepcopy(module)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = run_backward(module, inputs, is_recomputed)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return result, max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def test_vit_has_the_same_gradients_in_under_half_the_memory(tiny_run):
    forward_pass, batch = build_forward_pass(tiny_run("vit", **{"model.image_size": [128, 64], "model.drop_path": 0.5}))
    (expected, full_peak), (actual, peak) = (measure_backward(forward_pass, batch, flag) for flag in (False, True))
    assert_close(actual, expected, atol=0, rtol=0)
    assert peak < 0.5 * full_peak


@pytest.mark.parametrize(
    ("name", "precision"),
    [("gltt", "bf16"), *((name, "fp32") for name in ("bot", "osnet_x0_25", "gle", "dual_path"))],
)
def test_model_has_the_same_gradients_buffers_and_random_state_in_less_memory(name, precision, tiny_run):
    forward_pass, batch = build_forward_pass(tiny_run(name), precision)
    (expected, full_peak), (actual, peak) = (measure_backward(forward_pass, batch, flag) for flag in (False, True))
    assert_close(actual, expected, atol=0, rtol=0)
    assert peak < full_peak


class StatefulBlock(nn.Module):
    """Its output depends on buffers that each call updates, and on random numbers."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4))
        self.register_buffer("scale", torch.ones(()))
        self.call_count = 0

    def forward(self, x, *, history):
        self.scale, self.call_count = self.scale + 1, self.call_count + 1
        return nn.functional.dropout(self.layers(x + sum(history))).tanh() * self.scale


class PluginNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = StatefulBlock(), StatefulBlock()

    def forward(self, x):
        history = [x]
        history.append(self.first(x, history=history))  # a list that changes after the call
        return self.second(self.second(x, history=tuple(history)), history=())


def test_blocks_with_state_and_repeated_calls_are_recomputed_exactly():
    network, inputs = PluginNetwork(), torch.randn(8, 4)
    expected = run_backward(deepcopy(network), inputs, False)
    assert_close(run_backward(network, inputs, True), expected, atol=0, rtol=0)
    assert (network.first.call_count, network.second.call_count) == (1, 4)
    assert network.second.layers[1].num_batches_tracked == 2
    assert "forward" not in vars(network.second)


def test_model_without_blocks_raises_error():
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 4))
    model.name = "flat"
    with pytest.raises(ReidError, match="finds no blocks in flat"):
        select_recomputed_blocks(model)


def test_block_that_modifies_its_input_raises_error():
    network = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.LeakyReLU(inplace=True), nn.Linear(4, 4)))
    with pytest.raises(ReidError, match="a Sequential block, which modifies its input"):
        run_backward(network, torch.randn(2, 4), True)
