"""From Market-1501's image files to metrics with torchreid's OSNet x0.25: whole processes, start to finish."""

import argparse
import contextlib
import io
import json
import re
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness import Targets, dispatch_contestant, run_isolated
from peers import build_torchreid_data


def evaluate_with_reidzoo(market: str, weights: str, precision: str) -> dict[str, Any]:
    from reidzoo.cli.main import main as command

    with TemporaryDirectory() as output:
        settings = {"weights": weights, "dataset": "market1501", "dataset.root": market, "output": output}
        settings |= {"precision": precision, "device": "cpu"}
        assert command(["evaluate", *(f"{key}={value}" for key, value in settings.items())]) == 0
        metrics = json.loads(Path(output, "metrics.json").read_text())
    return {"scores": f"rank-1 {metrics['rank1']:.2%}  mAP {metrics['mAP']:.2%}"}


def evaluate_with_torchreid(market: str, weights: str, batch_size: int, workers: int) -> dict[str, Any]:
    import torchreid

    assert torchreid.metrics.rank.IS_CYTHON_AVAI, "build torchreid's Cython evaluator first"
    with TemporaryDirectory() as temporary_directory, contextlib.redirect_stdout(io.StringIO()) as output:
        data = build_torchreid_data(market, temporary_directory, batch_size_test=batch_size, workers=workers)
        model = torchreid.models.build_model("osnet_x0_25", data.num_train_pids, pretrained=False, use_gpu=False)
        torchreid.utils.load_pretrained_weights(model, weights)
        engine = torchreid.engine.ImageSoftmaxEngine(data, model, None, use_gpu=False)
        engine.run(save_dir=temporary_directory, test_only=True, dist_metric="cosine")
    rank1, mean_ap = (re.findall(pattern, output.getvalue())[0] for pattern in (r"Rank-1 +: (\S+)", r"mAP: (\S+)"))
    return {"scores": f"rank-1 {rank1}  mAP {mean_ap}"}


def main() -> int:
    dispatch_contestant(evaluate_with_reidzoo, evaluate_with_torchreid)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("market", help="the directory that holds bounding_box_train")
    parser.add_argument("weights", help="torchreid's osnet_x0_25 trained on Market-1501")
    arguments = parser.parse_args()
    seconds = {}
    for name, (function, *settings) in {
        "reidzoo": (evaluate_with_reidzoo, "auto"),
        "reidzoo, fp32": (evaluate_with_reidzoo, "fp32"),
        "torchreid as it ships": (evaluate_with_torchreid, 100, 4),
        "torchreid, batch 16": (evaluate_with_torchreid, 16, 1),
    }.items():
        start_time = time.perf_counter()
        scores = run_isolated(function, arguments.market, arguments.weights, *settings)["scores"]
        seconds[name] = time.perf_counter() - start_time
        print(f"  {name:<24}{seconds[name]:7.1f} s  {scores}", flush=True)
    targets = Targets()
    targets.check("times as fast as it ships", seconds["torchreid as it ships"] / seconds["reidzoo"], at_least=3)
    targets.check("times as fast as at batch 16", seconds["torchreid, batch 16"] / seconds["reidzoo"], at_least=2)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
