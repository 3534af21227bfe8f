"""Every model through every interface, small and large, against the fastest peer and the hardware lower bound.

torchreid, fast-reid and boxmot are on PYTHONPATH, and TRANSREID_CODE and DEEN_CODE name those checkouts. The figures
go into FILE as each model ends, and a second call does the models that are missing. results/README.md has the method.
"""

import argparse
import json
import os
import sys
import time
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import peers
import report
from everything_table import check_targets, print_table
from harness import dispatch_contestant, measure_hardware_rates, run_isolated, time_process
from peer_jobs import set_up_peer, time_peer_jobs
from reidzoo_jobs import time_calls, time_commands, time_reidzoo_training
from workloads import prepare_workload

MAX_STEPS, STEP_SECONDS = 5, 4  # of training, after its first step
Rows = dict[str, dict[str, dict[str, float]]]  # by job and size, then by contestant


def list_inference_peers(name: str) -> list[str]:
    if name in peers.BACKBONES:
        return ["torchreid", "boxmot"]
    return [{"vit": "transreid", "transreid": "transreid", "deen": "deen"}.get(name, "plain")]


def time_inference(workload: dict[str, Any], rows: Rows) -> None:
    results = time_commands(workload)
    first_use = results.pop("index first")["command"]
    for row, figures in results.items():
        rows[row]["auto"] = figures
    rows["index small"]["auto"]["first_use"] = first_use
    for precision in ("auto", "fp32"):
        for row, figures in run_isolated(time_calls, workload, precision).items():
            rows[row][precision] = rows[row].get(precision, {}) | figures
    for peer in list_inference_peers(workload["name"]):
        if peer != "plain":
            run_isolated(set_up_peer, peer, workload)
        results = run_isolated(time_peer_jobs, peer, workload, time.time())
        exit_seconds = time.time() - results.pop("ended")
        for row, figures in results.items():
            rows[row][peer] = figures | {"command": figures["command"] + exit_seconds}
    for row in rows:
        job, size = row.split(" ", 1)
        count = workload["stored" if job == "search" else "images"].get(size, 0)
        images = {"search": 1, "evaluate": count * (1 + workload["flip"])}.get(job, count)
        is_counted = workload["task"] != "text" or job in (
            "embed",
            "index",
        )  # the operations of text encoding are not counted
        lower_bound = {
            "gigaflops": images * workload["gigaflops"],
            "gb_read": (job == "search") * count * workload["row_bytes"] / 1e9,
        }
        rows[row]["work"] = {"size": count, **(lower_bound if is_counted else {})}


def time_training(workload: dict[str, Any], rows: Rows) -> None:
    for size, batch in workload["batch"].items():
        job = peers.Job(f"{workload['directory']}/market", workload["settings"], batch, MAX_STEPS, seconds=STEP_SECONDS)
        entries = {precision: (time_reidzoo_training, job, precision) for precision in ("auto", "fp32")}
        entries |= {peer: (peers.time_peer_training, peer, job) for peer in peers.list_training_peers(workload["name"])}
        for name, entry in entries.items():
            launched, results = time.time(), run_isolated(*entry)
            figures = {"command": results["second_ended"] - launched, "python": results["fastest"]}
            rows[f"train {size}"][name] = figures | {key: results[key] for key in ("gb", "waiting") if key in results}
        lower_bound = {"gigaflops": 3 * batch * workload["gigaflops"]} if workload["task"] != "text" else {}
        rows[f"train {size}"]["work"] = {"size": batch, **lower_bound}


def time_startup() -> dict[str, Any]:
    def time_fastest_run(*arguments: str) -> float:
        return min(time_process([sys.executable, *arguments])["command"] for _ in range(5))

    time_process([sys.executable, "-c", "import sys, reidzoo; assert 'torch' not in sys.modules"])
    return {
        "--help": time_fastest_run("-m", "reidzoo", "--help"),
        "list": time_fastest_run("-m", "reidzoo", "list"),
        "torch": time_fastest_run("-c", "import gc, os; gc.disable(); import torch; os._exit(0)"),
        **run_isolated(measure_hardware_rates, "cpu"),
    }


def main() -> int:
    dispatch_contestant(
        prepare_workload,
        time_calls,
        time_reidzoo_training,
        set_up_peer,
        time_peer_jobs,
        peers.time_peer_training,
        measure_hardware_rates,
        report.time_reports,
    )
    from reidzoo import list_models

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("crops", help="a directory with JPEG files, at any depth")
    parser.add_argument("file", type=Path)
    parser.add_argument("--models", nargs="*", choices=list_models(), help="do only these, even if they are done")
    parser.add_argument("--parts", nargs="+", choices=["inference", "training"], default=["inference", "training"])
    parser.add_argument("--teraflops", type=float, default=2, help="the operation count of a large job's images")
    arguments = parser.parse_args()
    figures = (
        json.loads(arguments.file.read_text()) if arguments.file.exists() else {"start": time_startup(), "models": {}}
    )
    for name in (
        [name for name in list_models() if name not in figures["models"]]
        if arguments.models is None
        else arguments.models
    ):
        start_time = time.perf_counter()
        with TemporaryDirectory() as temporary_directory:
            os.environ["REIDZOO_CACHE"] = f"{temporary_directory}/cache"
            workload = run_isolated(prepare_workload, name, arguments.crops, temporary_directory, arguments.teraflops)
            for part in arguments.parts:
                {"inference": time_inference, "training": time_training}[part](workload, rows := defaultdict(dict))
                figures["models"].setdefault(name, {}).update(rows)
        arguments.file.write_text(json.dumps(figures, indent=1))
        print(f"{name} took {time.perf_counter() - start_time:.0f} s", flush=True)
    if arguments.models is None and "report" not in figures:
        figures["report"] = run_isolated(report.time_reports)
        arguments.file.write_text(json.dumps(figures, indent=1))
    print_table(figures)
    return check_targets(figures)


if __name__ == "__main__":
    sys.exit(main())
