"""Re-ranking from features to metrics, beside torchreid's. torchreid needs about 10 GB at Market-1501 size."""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from harness import Targets, dispatch_contestant, measure_call, read_memory_gb, run_isolated
from synthetic import SIZES, generate_clustered_features

VERI_WILD_IDENTITY_COUNT = 30671


def load_arrays(source: str) -> tuple[np.ndarray, ...]:
    return generate_clustered_features(source) if source in SIZES else tuple(np.load(source).values())


def save_real_features(market: str, weights: str, file: str) -> dict[str, Any]:
    from reidzoo import build_dataset, build_model
    from reidzoo.inference.encoding import build_loader, encode_rows
    from reidzoo.runtime.devices import Runtime

    dataset, model, runtime = (
        build_dataset("market1501", market),
        build_model(weights=weights),
        Runtime.choose("cpu", "fp32"),
    )
    features = encode_rows(model, build_loader(model, dataset.test, dataset.name, runtime), runtime)[
        "embedding"
    ].numpy()
    trial, columns = dataset.protocols[0].trials[0], (features, dataset.test.identity, dataset.test.camera)
    np.savez(file, *(column[rows] for column in columns for rows in (trial.query, trial.gallery)))
    return {}


def time_reidzoo(source: str, method: str, repeats: int) -> dict[str, Any]:
    from reidzoo import KernelReranking, KReciprocal, evaluate

    arrays = load_arrays(source)
    centers = torch.randn(VERI_WILD_IDENTITY_COUNT * (method == "ker"), arrays[0].shape[1])
    rerank = {"ker": KernelReranking(centres=centers), "torchreid": KReciprocal(variant="torchreid")}.get(
        method, method
    )

    def run_once() -> tuple[float, float]:
        metrics = evaluate(*arrays, rerank=rerank, device="cpu")
        return metrics.rank1, metrics.mAP

    return measure_call(run_once, repeats) | {"gb": read_memory_gb("VmHWM")}


def time_torchreid(source: str) -> dict[str, Any]:
    from torchreid.metrics import compute_distance_matrix, rank
    from torchreid.utils import re_ranking

    assert rank.IS_CYTHON_AVAI, "build torchreid's Cython evaluator first"
    queries, gallery, *labels = load_arrays(source)

    def run_once() -> tuple[float, float]:
        q, g = (torch.nn.functional.normalize(torch.from_numpy(side)) for side in (queries, gallery))
        matrices = (compute_distance_matrix(*pair).numpy() for pair in ((q, g), (q, q), (g, g)))
        cmc, mean_ap = rank.evaluate_rank(re_ranking(*matrices), *labels)
        return float(cmc[0]), float(mean_ap)

    return measure_call(run_once, 1) | {"gb": read_memory_gb("VmHWM")}


def main() -> int:
    dispatch_contestant(save_real_features, time_reidzoo, time_torchreid)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("market", help="the directory that holds bounding_box_train")
    parser.add_argument("weights", help="a checkpoint trained on Market-1501")
    arguments, targets = parser.parse_args(), Targets()
    with TemporaryDirectory() as temporary_directory:
        run_isolated(
            save_real_features,
            arguments.market,
            arguments.weights,
            real := str(Path(temporary_directory, "features.npz")),
        )
        rows = {
            "torchreid": run_isolated(time_torchreid, real),
            "k_reciprocal, torchreid's variant": run_isolated(time_reidzoo, real, "torchreid", 3),
            "k_reciprocal": run_isolated(time_reidzoo, real, "k_reciprocal", 3),
            "aqe": run_isolated(time_reidzoo, real, "aqe", 1),
            "ker, 30,671 random centers": run_isolated(time_reidzoo, real, "ker", 1),
            "k_reciprocal, synthetic, MSMT17 size": run_isolated(time_reidzoo, "msmt17", "k_reciprocal", 1),
        }
    for name, row in rows.items():
        print(
            "  {:<38}{:7.2f} s {:6.2f} GB  rank-1 {:.4%}  mAP {:.4%}".format(
                name, row["seconds"], row["gb"], *row["result"]
            )
        )
    peer, same_variant, *_, kernel, large = rows.values()
    targets.check(
        "points from torchreid", 100 * np.abs(np.subtract(same_variant["result"], peer["result"])).max(), at_most=0.01
    )
    targets.check("times as fast as torchreid", peer["seconds"] / same_variant["seconds"], at_least=12)
    targets.check("GB for the whole process", same_variant["gb"], at_most=1.5)
    targets.check("GB with VERI-Wild's centers", kernel["gb"], at_most=3)
    targets.check("GB at MSMT17 size", large["gb"], at_most=3)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
