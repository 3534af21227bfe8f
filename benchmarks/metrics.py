"""Metrics from features: reidzoo, torchreid's Cython evaluator, and the bare matrix product.

At MSMT17 size torchreid needs about 20 GB of memory. With `--sizes` and no value, only the worst cases run.
"""

import argparse
import sys
from typing import Any

import numpy as np
import torch
from harness import Targets, dispatch_contestant, measure_call, run_isolated
from synthetic import SIZES, generate_clustered_features

SPEED_UP = {"market1501": 3, "msmt17": 8}
WORST_CASES = {  # identities, distinct features, scale
    "random": (500, 17_000, 1),
    "equal": (500, 1, 1),
    "zero": (500, 1, 0),
    "3 distinct": (500, 3, 1),
    "duplicates": (500, 1000, 1),
    "500 poor matches": (32, 17_000, 1),
}


def time_reidzoo(size: str) -> dict[str, Any]:
    from reidzoo import evaluate

    arrays = generate_clustered_features(size)

    def run_once() -> tuple[float, float]:
        metrics = evaluate(*arrays, device="cpu")
        return metrics.rank1, metrics.mAP

    return measure_call(run_once, 1 if size == "million" else 5)


def time_torchreid(size: str) -> dict[str, Any]:
    from torchreid.metrics import compute_distance_matrix, rank

    assert rank.IS_CYTHON_AVAI, "build torchreid's Cython evaluator first"
    queries, gallery, *labels = generate_clustered_features(size)

    def run_once() -> tuple[float, float]:
        distances = compute_distance_matrix(torch.from_numpy(queries), torch.from_numpy(gallery), "cosine")
        cmc, mean_ap = rank.evaluate_rank(distances.numpy(), *labels)
        return float(cmc[0]), float(mean_ap)

    return measure_call(run_once, 1 if size == "msmt17" else 5)


def time_product(size: str, form: str) -> dict[str, Any]:
    queries, gallery, *_ = generate_clustered_features(size)
    reused = np.ones((1024, len(gallery)), np.float32)

    def run_once() -> None:
        if form == "torch":
            torch.from_numpy(queries) @ torch.from_numpy(gallery).T
        elif form == "NumPy":
            queries @ gallery.T
        else:
            for block in np.split(queries, range(1024, len(queries), 1024)):
                np.matmul(block, gallery.T, out=reused[: len(block)])

    return measure_call(run_once, 1 if size == "million" else 3)


def evaluate_worst_case(case: str) -> dict[str, Any]:
    """1,000 x 16,000 scores, which are 64 MB. Labels are random, so nearly every match is a poor one."""
    from reidzoo import evaluate

    identity_count, distinct_count, scale = WORST_CASES[case]
    random = np.random.default_rng(0)
    features = scale * random.standard_normal((distinct_count, 64), np.float32)[np.arange(17_000) % distinct_count]
    labels = random.integers(identity_count, size=17_000)
    arrays = *np.split(features, [1000]), *np.split(labels, [1000])
    return measure_call(lambda: evaluate(*arrays, device="cpu").mAP, 3)


def check_worst_cases(targets: Targets) -> None:
    print("worst cases: 1,000 x 16,000 x 64")
    rows = {case: run_isolated(evaluate_worst_case, case) for case in WORST_CASES}
    for case, row in rows.items():
        print(f"  {case:<26}{row['seconds']:8.2f} s {row['gb']:6.2f} GB")
    slowest_tied = max(rows[case]["seconds"] for case in ("equal", "zero", "3 distinct", "duplicates"))
    # The margin over 1 is for timing noise.
    targets.check("tied features, times random ones", slowest_tied / rows["random"]["seconds"], at_most=1.2)
    targets.check("GB beyond the features", max(row["gb"] for row in rows.values()), at_most=0.3)


def main() -> int:
    dispatch_contestant(time_reidzoo, time_torchreid, time_product, evaluate_worst_case)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="*", default=list(SIZES), choices=list(SIZES))
    sizes, targets = parser.parse_args().sizes, Targets()
    check_worst_cases(targets)
    for size in sizes:
        print(size, "size: {:,} x {:,} x {}".format(*SIZES[size]))
        has_peer = size in SPEED_UP  # at a million the whole matrix alone is 40 GB
        rows = {"reidzoo": run_isolated(time_reidzoo, size)} | (
            {"torchreid": run_isolated(time_torchreid, size)} if has_peer else {}
        )
        forms = ("torch", "NumPy", "NumPy in blocks") if has_peer else ("NumPy in blocks",)
        products = {f"product, {form}": run_isolated(time_product, size, form) for form in forms}
        for name, row in (rows | products).items():
            scores = "rank-1 {:.4%}  mAP {:.4%}".format(*row["result"]) if row["result"] else ""
            print(f"  {name:<26}{row['seconds']:8.2f} s {row['gb']:6.2f} GB  {scores}")
        actual = rows["reidzoo"]
        if peer := rows.get("torchreid"):
            difference = 100 * np.abs(np.subtract(actual["result"], peer["result"])).max()
            targets.check("points from torchreid", difference, at_most=0.01)
            targets.check("times as fast as torchreid", peer["seconds"] / actual["seconds"], at_least=SPEED_UP[size])
        if size != "market1501":
            lower_bound = min(row["seconds"] for row in products.values())
            targets.check("times the fastest bare product", actual["seconds"] / lower_bound, at_most=1.3)
            targets.check("GB beyond the features", actual["gb"], at_most=1)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
