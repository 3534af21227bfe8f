"""Training images per second at the papers' batch over many steps, beside torchreid, fast-reid, TransReID and DEEN.

All use the same network and input. The clock is read as each step starts, so an interval holds a whole step and
its loading. DEEN trains on synthetic images in SYSU-MM01's layout.
"""

import argparse
import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness import Targets, dispatch_contestant, measure_hardware_rates, run_in_turn, run_isolated
from peers import Job, list_training_peers, time_peer_training
from reidzoo_jobs import time_reidzoo_training
from workloads import SYSU, draw_sysu

from reidzoo.config.compose import compose

MODELS = ("bot", "osnet_x1_0", "vit", "deen")
GPU_WARMUP_STEPS = 240  # the first epoch is bound by decoding, which later ones do without
GPU_STEPS = 370  # two of Market-1501's epochs, so that the work between epochs is timed too
ACCELERATION = {"train.compile": "auto", "train.cuda_graph": "auto"}
# Each one's settings and torch flags, on a GPU.
VARIANTS: dict[str, tuple[dict[str, bool], list[str]]] = {
    "eager": ({"train.compile": False, "train.cuda_graph": False}, []),
    "graph": ({"train.compile": False}, []),
    "graph_tf32": ({"train.compile": False}, ["tf32"]),
    "graph_no_cudnn_benchmark": ({"train.compile": False}, ["no_cudnn_benchmark"]),
}
Calls = dict[str, tuple[Any, ...]]


def list_contestants(model: str, arguments: argparse.Namespace, temporary_directory: str) -> Calls:
    on_cpu, market, steps = arguments.device == "cpu", arguments.market, arguments.steps
    settings = {"model": model, "model.pretrained": False, "dataset": "market1501", "dataset.root": market}
    settings |= ACCELERATION
    if model == "deen":
        draw_sysu(root := Path(temporary_directory, SYSU), images_per_identity=24 if on_cpu else 200)
        settings, market = settings | {"dataset": "sysu", "dataset.root": str(root)}, f"{temporary_directory}/market"
        steps = min(steps, 40)  # its script tests after an epoch, which is 100 steps
    batch_size = arguments.batch_size or compose({"model": {"name": model}}).train.batch_size
    job = Job(market, settings, batch_size, steps, device=arguments.device)
    reidzoo_job, warmup_steps = (job, 2) if on_cpu else (job._replace(steps=GPU_STEPS), GPU_WARMUP_STEPS)
    calls: Calls = {
        f"reidzoo, {precision}": (time_reidzoo_training, reidzoo_job, precision, warmup_steps)
        for precision in ["auto", *["fp32"] * on_cpu]
    }
    for name in arguments.variants:
        overrides, torch_flags = VARIANTS[name]
        variant_job = reidzoo_job._replace(settings=settings | overrides)
        calls[f"reidzoo, {name}"] = (time_reidzoo_training, variant_job, "auto", warmup_steps, torch_flags)
    for peer, workers in product(list_training_peers(model), arguments.workers or ([0, 4] if on_cpu else [12])):
        calls[f"{peer}, {workers} workers"] = (time_peer_training, peer, job._replace(workers=workers))
    return {f"{model}: {name}": call for name, call in calls.items()}


def print_comparison(model: str, results: dict[str, Any], gigaflop_rate: float, targets: Targets) -> None:
    from reidzoo.reports.flops import count_gigaflops

    rows = {name.partition(": ")[2]: row for name, row in results.items() if name.startswith(f"{model}: ")}
    if failed := [name for name, row in rows.items() if "error" in row]:
        targets.check(f"contestants of {model} that failed {failed}", len(failed), at_most=0)
        return
    peers = [row for name, row in rows.items() if not name.startswith("reidzoo")]
    best, default = max(row["speed"] for row in peers), rows["reidzoo, auto"]
    training_gigaflops = 3 * count_gigaflops(compose({"model": {"name": model}}).model)
    print(f"{model}; a large product runs at {gigaflop_rate / 1e3:.2f} TFLOP/s")
    for name, row in rows.items():
        fraction = f"  {training_gigaflops * row['speed'] / gigaflop_rate:.0%} of that rate" * (row not in peers)
        print(f"  {name:<36}{row['speed']:8.1f} images/s {row['speed'] / best:5.2f}x {row['gb']:6.1f} GB{fraction}")
    targets.check("times the fastest peer", default["speed"] / best, at_least=2)
    targets.check("percent of the time waiting for data", 100 * default["waiting"], at_most=5)
    if model == "deen":
        targets.check("fraction of the peer's memory", default["gb"] / min(row["gb"] for row in peers), at_most=1)


def main() -> int:
    dispatch_contestant(time_reidzoo_training, time_peer_training, measure_hardware_rates)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("market", help="the directory that holds bounding_box_train")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--batch-size", type=int, help="in place of the recipe's")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--workers", nargs="+", type=int, help="for the peers' loaders")
    parser.add_argument("--variants", nargs="*", choices=VARIANTS, default=[], help="to time beside ACCELERATION")
    arguments, targets = parser.parse_args(), Targets()
    with TemporaryDirectory() as temporary_directory:
        calls: Calls = {"matrix": (measure_hardware_rates, arguments.device)}
        for model in arguments.models:
            calls |= list_contestants(model, arguments, temporary_directory)
        on_cpu = arguments.device == "cpu"  # where all the networks together would not fit in memory
        results = {name: run_isolated(*call) for name, call in calls.items()} if on_cpu else run_in_turn(calls)
    for model in arguments.models:
        print_comparison(model, results, results["matrix"]["gflops"], targets)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
