"""Time to the first training step for tables of 300,000 and 3,000,000 rows, which link to a few synthetic images."""

import argparse
import os
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness import StopBenchmark, Targets, dispatch_contestant, read_memory_gb, run_isolated

IMAGES_PER_IDENTITY, FILE_COUNT = 20, 1000


def write_table(directory: Path, rows: int) -> Path:
    """Every row has a path of its own, through directories that are links to one."""
    from PIL import Image

    (directory / "images").mkdir()
    for number in range(FILE_COUNT):
        Image.effect_noise((64, 128), 40).convert("RGB").save(directory / f"images/{number:04}.jpg")
    for day in range(rows // FILE_COUNT):
        (directory / f"day{day}").symlink_to("images")
    lines = (
        f"day{n // FILE_COUNT}/{n % FILE_COUNT:04}.jpg,person {n // IMAGES_PER_IDENTITY},gate {n % 6}\n"
        for n in range(rows)
    )
    with (table := directory / "table.csv").open("w") as file:
        file.writelines(["path,identity,camera\n", *lines])
    return table


def time_to_first_step(table: str, start_time: float) -> dict[str, Any]:
    from reidzoo import train
    from reidzoo.jobs import training as jobs
    from reidzoo.loading.samplers import IdentityTableSampler
    from reidzoo.training import trainer

    seconds, before = {}, read_memory_gb("VmRSS")

    def wrap_with_timer(name: str, function: Any) -> Any:
        def run_timed(*arguments: Any) -> Any:
            start_time, result = time.perf_counter(), function(*arguments)
            seconds[name] = time.perf_counter() - start_time
            return result

        return run_timed

    def stop_training(*_: Any) -> None:
        raise StopBenchmark

    jobs.read_job_dataset, IdentityTableSampler.epoch = (
        wrap_with_timer("reading", jobs.read_job_dataset),
        wrap_with_timer("sampling", IdentityTableSampler.epoch),
    )
    trainer.Trainer.train_batch = stop_training
    try:
        train(
            model="osnet_x0_25",
            preset="small",
            dataset={"name": "table", "root": table, "test_share": 0},  # test rows would be copies of training images
            output=f"{table}.run",
            sampler={"name": "identity", "spread": True},
        )
    except StopBenchmark:
        return seconds | {"first step": time.time() - start_time, "GB": read_memory_gb("VmHWM") - before}
    raise AssertionError


def main() -> int:
    dispatch_contestant(time_to_first_step)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=3_000_000)
    rows, results, targets = parser.parse_args().rows, [], Targets()
    for count in (rows // 10, rows):
        with TemporaryDirectory() as directory:
            results.append(
                run_isolated(time_to_first_step, os.fspath(write_table(Path(directory), count)), time.time())
            )
        print(f"  {count:,} rows:", {name: round(value, 2) for name, value in results[-1].items()}, flush=True)
    for name in ("reading", "sampling", "GB"):
        targets.check(f"growth of {name} for ten times the rows", results[1][name] / results[0][name], at_most=13)
    targets.check("seconds from the command to the first step", results[1]["first step"], at_most=60)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
