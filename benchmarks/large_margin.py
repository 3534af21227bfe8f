"""A step of the large-margin stage against one of the first stage, in one run of `reidzoo train` on the demo.

The large bank is the demo's, with random rows added until it has VERI-Wild's size. They are ranked as any others.
"""

import argparse
import sys
import time
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from harness import Targets, dispatch_contestant, run_isolated

VERI_WILD_ROWS = 277797
WARM_UP = 2


def time_steps(model: str, preset: str, count: int, bank_rows: int) -> dict[str, Any]:
    from reidzoo import train
    from reidzoo.loading.invaders import InvaderDefectorSampler as Sampler
    from reidzoo.training.trainer import Trainer

    starts: dict[str, list[float]] = {"main": [], "margin": []}
    step, fill, choose = Trainer.train_batch, Sampler.on_epoch_start, Sampler.select_batch

    def time_step(trainer: Trainer, *arguments: Any) -> torch.Tensor:
        starts[trainer.stage.name].append(time.perf_counter())
        return step(trainer, *arguments)

    def fill_large_bank(sampler: Sampler, state: Any) -> None:
        fill(sampler, state)
        added = torch.randn(max(0, bank_rows - len(sampler.bank)), sampler.bank.shape[1])
        sampler.bank = torch.cat([sampler.bank, torch.nn.functional.normalize(added)])

    def sample_real_rows(sampler: Sampler, identity: int) -> np.ndarray:
        return choose(sampler, identity) % sum(map(len, sampler.rows_by_identity))

    Trainer.train_batch, Sampler.on_epoch_start, Sampler.select_batch = time_step, fill_large_bank, sample_real_rows
    settings = {"model": model, "preset": preset, "model.pretrained": False, "dataset": "demo", "train.epochs": 2}
    with TemporaryDirectory() as output:
        train(
            settings | {"dataset.identities": 48, "train.max_steps": WARM_UP + count + 1}, output=output, device="cpu"
        )
    return {stage: median(np.diff(times[WARM_UP:])) for stage, times in starts.items()}


def main() -> int:
    dispatch_contestant(time_steps)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4, choices=range(1, 7))
    count, targets = parser.parse_args().steps, Targets()
    for model, preset in (("osnet_lml", "paper"), ("resnet50_lml", "paper"), ("resnet50_lml", "small")):
        for rows in (0, VERI_WILD_ROWS):
            seconds = run_isolated(time_steps, model, preset, count, rows)
            print(f"{model}, preset={preset}, {'large' if rows else 'small'} bank:", end=" ")
            print("{main:.3f} s, then {margin:.3f} s".format(**seconds))
            targets.check("times a first-stage step", seconds["margin"] / seconds["main"], at_most=1.15)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
