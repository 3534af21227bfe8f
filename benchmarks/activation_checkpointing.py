"""One forward and backward pass of a recipe in float32 on the CPU, with and without activation checkpointing.

Memory is the peak of torch's allocator, without the weights, their gradients and the input. Time is process CPU time.
"""

import argparse
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from harness import Targets
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

from reidzoo import build_model
from reidzoo.config.compose import compose
from reidzoo.core.batch import Batch
from reidzoo.core.samples import DatasetInfo
from reidzoo.losses.objective import Objective
from reidzoo.runtime.allocator import reuse_memory
from reidzoo.runtime.distributed import SINGLE_PROCESS
from reidzoo.training.recomputation import recompute_blocks, select_recomputed_blocks

INFO = DatasetInfo(identities=751)  # as in Market-1501


def measure_pass(
    model: nn.Module, objective: Objective, batch: Batch, blocks: Sequence[nn.Module]
) -> tuple[list[Tensor], float, float]:
    """Return the gradients, the peak in megabytes, and the seconds."""
    gradients = []
    for parameter in (*model.parameters(), *objective.parameters()):
        parameter.grad = torch.zeros_like(parameter)
        gradients.append(parameter.grad)
    torch.manual_seed(0)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        start_time = time.process_time()
        with recompute_blocks(blocks, SINGLE_PROCESS):
            losses = objective(model(batch), batch)
        torch.stack(losses).sum().backward()
        seconds = time.process_time() - start_time
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak_bytes = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    return gradients, peak_bytes / 1e6, seconds


@reuse_memory()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="vit")
    parser.add_argument("--batch-size", type=int, default=16)
    arguments, targets = parser.parse_args(), Targets()
    model = build_model(arguments.model, pretrained=False).train()
    terms = compose({"model": {"name": arguments.model}}).stages["main"].losses
    objective = Objective(terms, model.output_shapes, INFO)
    images = torch.randn(arguments.batch_size, 3, *model.preprocessing.size)
    batch = replace(Batch.from_images(images), identity=torch.arange(len(images)) // 4)

    expected, full_peak, full_seconds = measure_pass(model, objective, batch, [])
    actual, peak, seconds = measure_pass(model, objective, batch, select_recomputed_blocks(model))
    print(f"normal: {full_peak:.0f} MB, {full_seconds:.1f} s; checkpointed: {peak:.0f} MB, {seconds:.1f} s")
    difference = max(float((first - second).abs().max()) for first, second in zip(actual, expected, strict=True))
    targets.check("largest gradient difference, in millionths", 1e6 * difference, at_most=10)
    targets.check("times the peak activation memory", peak / full_peak, at_most=0.5)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
