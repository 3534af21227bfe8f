"""A report over 100 runs, and one run's visualizations at MSMT17 size. The runs are copies of one tiny real run."""

import json
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness import Targets, time_call, time_process

LOG_LINES, IDENTITIES = 1000, 3060


def train_tiny_run(directory: Path) -> Path:
    from reidzoo import train

    settings = {"model": "osnet_x0_25", "preset": "small", "dataset": "demo", "train.max_steps": 1}
    train(settings, output=directory, pictures=True, device="cpu")
    return directory


def time_report(first: Path, root: Path, methods: int, seeds: int) -> dict[str, float]:
    """The copies get a paper-length log and MSMT17's number of test identities."""
    import numpy as np

    from reidzoo import report

    (first / "log.jsonl").write_text(
        "".join(json.dumps({"step": 20 * n, "loss": 9 / (n + 1)}) + "\n" for n in range(LOG_LINES))
    )
    config, random = (first / "config.yaml").read_text(), np.random.default_rng(0)
    for method, seed in np.ndindex(methods, seeds):
        directory = shutil.copytree(first, root / f"{method}-{seed}", ignore=shutil.ignore_patterns("*.safetensors"))
        edited = config.replace("\nseed: 0", f"\nseed: {seed}").replace("max_steps: 1", f"max_steps: {method + 1}")
        (directory / "config.yaml").write_text(edited)
        np.savez(directory / "identities.npz", cross_camera=random.random((3, IDENTITIES)) / IDENTITIES)
    command = time_process([sys.executable, "-m", "reidzoo", "report", f"runs={root}"])
    return command | {"python": time_call(report, str(root))["warm"]}


def time_reports() -> dict[str, Any]:
    """By the number of runs."""
    with TemporaryDirectory() as temporary_directory:
        first = train_tiny_run(Path(temporary_directory, "first"))
        return {str(m * s): time_report(first, Path(temporary_directory, str(m)), m, s) for m, s in ((2, 1), (20, 5))}


def time_visualizations(run_directory: Path) -> float:
    import numpy as np
    import torch
    from synthetic import generate_clustered_features

    from reidzoo import build_dataset, build_model, evaluate
    from reidzoo.core.samples import Protocol, SampleTable, Trial
    from reidzoo.evaluation.evaluator import EncodedRows
    from reidzoo.reports.visualizations import draw_visualizations
    from reidzoo.runtime.devices import Runtime

    arrays, demo = generate_clustered_features("msmt17"), build_dataset("demo")
    features, identity, camera = (np.concatenate(arrays[first : first + 2]) for first in (0, 2, 4))
    rows, metrics = np.arange(len(features)), evaluate(*arrays)
    test = SampleTable.from_images(zip(np.resize(demo.test.source, len(rows)), identity, camera, strict=True))
    dataset = replace(demo, test=test, protocols=[Protocol("cross_camera", [Trial(*np.split(rows, [len(arrays[0])]))])])
    model, encoded = build_model(weights=run_directory), [EncodedRows(rows, {"embedding": torch.from_numpy(features)})]
    start_time = time.perf_counter()
    draw_visualizations(run_directory / "large", model, dataset, encoded, "cosine", metrics, Runtime.choose("cpu"))
    return time.perf_counter() - start_time


def main() -> int:
    targets = Targets()
    with TemporaryDirectory() as temporary_directory:
        run_directory = train_tiny_run(Path(temporary_directory, "first"))
        seconds = time_report(run_directory, Path(temporary_directory, "runs"), methods=20, seeds=5)["command"]
        targets.check("seconds for `reidzoo report`", seconds, at_most=10)
        targets.check("seconds for the visualizations", time_visualizations(run_directory), at_most=10)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
