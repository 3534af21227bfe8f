"""SYSU-MM01's ten trials with DEEN at paper size, against its authors' test.py, on synthetic images in that layout."""

import argparse
import csv
import json
import os
import re
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from harness import Targets, dispatch_contestant, run_isolated
from peers import run_deen_script, set_up_deen
from workloads import SYSU, draw_sysu


def write_peer_checkpoint(code: str, temporary_directory: str) -> dict[str, Any]:
    """Random weights, with normalization statistics that fit the images."""
    set_up_deen(code, temporary_directory)
    from model import embed_net

    network = embed_net(395, "sysu")
    for layer in network.modules():
        layer.momentum = 1.0
    visible, infrared = (np.load(f"{SYSU}/train_{modality}_resized_img.npy")[::48] for modality in ("rgb", "ir"))
    with torch.no_grad():
        network(
            *(
                (torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255 - 0.45) / 0.225
                for pixels in (visible, infrared)
            )
        )
    torch.save({"net": network.state_dict(), "epoch": 0}, "deen.t")
    return {}


def evaluate_with_deen(code: str, temporary_directory: str, batch_size: int) -> dict[str, Any]:
    set_up_deen(code, temporary_directory)
    import eval_metrics

    def pad_cmc(*inputs: Any, score: Any = eval_metrics.eval_sysu) -> tuple[Any, ...]:
        """Their script prints rank 20, which fewer identities do not reach."""
        cmc, *others = score(*inputs)
        return np.pad(cmc, (0, 20 - len(cmc)), "edge"), *others

    eval_metrics.eval_sysu = pad_cmc
    output = run_deen_script(code, "test.py", "--model_path", "./", "--resume", "deen.t", "--test-batch", batch_size)
    rank1, mean_ap = re.findall(r"Rank-1: (\S+) .* mAP: (\S+%)", output.partition("All Average")[2])[0]
    return {"scores": f"rank-1 {rank1}  mAP {mean_ap}"}


def evaluate_with_reidzoo(temporary_directory: str, precision: str) -> dict[str, Any]:
    from reidzoo.cli.main import main as command

    with TemporaryDirectory() as output:
        settings = {
            "weights": f"{temporary_directory}/deen.t",
            "dataset": "sysu",
            "dataset.root": f"{temporary_directory}/{SYSU}",
        }
        settings |= {"dataset.mode": "all_search", "output": output, "precision": precision, "device": "cpu"}
        assert command(["evaluate", *(f"{key}={value}" for key, value in settings.items())]) == 0
        metrics = json.loads(Path(output, "metrics.json").read_text())
    return {"scores": f"rank-1 {metrics['rank1']:.2%}  mAP {metrics['mAP']:.2%}"}


def compare_evaluations(code: str, temporary_directory: str, batch_sizes: list[int], targets: Targets) -> None:
    run_isolated(write_peer_checkpoint, code, temporary_directory)
    jobs = {
        "deen": (evaluate_with_reidzoo, temporary_directory, "auto"),
        "deen, fp32": (evaluate_with_reidzoo, temporary_directory, "fp32"),
    }
    peer_jobs = {
        f"DEEN's code, batch {size}": (evaluate_with_deen, code, temporary_directory, size) for size in batch_sizes
    }
    seconds = {}
    for name, job in (jobs | peer_jobs).items():
        start_time = time.perf_counter()
        scores = run_isolated(*job)["scores"]
        seconds[name] = time.perf_counter() - start_time
        print(f"  {name:<24}{seconds[name]:7.1f} s  {scores}", flush=True)
    targets.check("ten trials, times as fast", min(seconds[name] for name in peer_jobs) / seconds["deen"], at_least=5)


def main() -> int:
    dispatch_contestant(write_peer_checkpoint, evaluate_with_deen, evaluate_with_reidzoo)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("code", type=os.path.abspath, help="the DEEN directory of its authors' repository")
    parser.add_argument("layout", type=Path, help="a CSV file of SYSU-MM01's test directories: camera,identity,images")
    parser.add_argument("--identities", type=int, default=96, help="use only the first of the test identities")
    parser.add_argument("--peer-batch", type=int, nargs="+", default=[32, 2], help="DEEN's default is 32")
    arguments, targets = parser.parse_args(), Targets()
    layout = [tuple(map(int, row)) for row in list(csv.reader(arguments.layout.read_text().splitlines()))[1:]]
    selected = sorted({identity for _, identity, _ in layout})[: arguments.identities]
    with TemporaryDirectory() as temporary_directory:
        draw_sysu(Path(temporary_directory, SYSU), [row for row in layout if row[1] in selected])
        compare_evaluations(arguments.code, temporary_directory, arguments.peer_batch, targets)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
