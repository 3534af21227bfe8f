"""Opening and searching a gallery of clustered synthetic features, by default 1,000,000 x 512."""

import argparse
import sys
import time
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from harness import Targets, dispatch_contestant, read_memory_gb, run_isolated
from synthetic import SIZES, generate_clustered_features

QUERY_COUNT = 200


def build_galleries(size: str, directory: str) -> dict[str, Any]:
    import torch

    from reidzoo import Gallery, build_model

    queries, features, *_ = generate_clustered_features(size)
    np.save(Path(directory, "queries.npy"), queries[:QUERY_COUNT])
    best = (
        torch.from_numpy(queries[:QUERY_COUNT]) @ torch.from_numpy(features).T / np.linalg.norm(features, axis=1)
    ).topk(10)
    np.save(Path(directory, "best.npy"), best.indices)
    model = build_model("osnet_lml", backbone="osnet_x0_25", pretrained=False, width=features.shape[1])
    gallery, seconds = Gallery(model), {}
    for step, function in {
        "add": lambda: gallery.add_features(features, range(len(features)), gallery.extractor),
        "save": lambda: gallery.save(Path(directory, "exact")),
        "approximate": gallery.approximate,
        "save again": lambda: gallery.save(Path(directory, "approximate")),
    }.items():
        start_time = time.perf_counter()
        function()
        seconds[step] = round(time.perf_counter() - start_time, 1)
    return seconds | {"estimated recall": round(gallery.recall, 3)}


def search(directory: str, index_type: str, read_only: bool) -> dict[str, Any]:
    from reidzoo import Gallery

    start_time = time.perf_counter()
    gallery = Gallery.open(Path(directory, index_type), read_only=read_only)
    opened, seconds, recalls = time.perf_counter() - start_time, [], []
    for query, best in zip(*(np.load(Path(directory, f"{name}.npy")) for name in ("queries", "best")), strict=True):
        start_time = time.perf_counter()
        (matches,) = gallery.search_features(query, gallery.extractor)
        seconds.append(time.perf_counter() - start_time)
        recalls.append(np.isin(best, [int(match.path) for match in matches]).mean())
    times = {
        "first ms": seconds[0],
        "slowest ms": max(seconds),
        "median ms": median(seconds),
        "95th percentile ms": np.quantile(seconds, 0.95),
    }
    result = {"open s": opened, "recall": np.mean(recalls), "anonymous GB": read_memory_gb("RssAnon")}
    return {name: round(float(value), 3) for name, value in (result | {k: 1e3 * v for k, v in times.items()}).items()}


def main() -> int:
    dispatch_contestant(build_galleries, search)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="million")
    with TemporaryDirectory() as directory:
        print("  building, in seconds:", run_isolated(build_galleries, parser.parse_args().size, directory), flush=True)
        for index_type, read_only in product(("exact", "approximate"), (True, False)):
            print(
                f"  {index_type}, {read_only=}:",
                result := run_isolated(search, directory, index_type, read_only),
                flush=True,
            )
    targets = Targets()
    targets.check("seconds to open", result["open s"], at_most=5)
    targets.check("milliseconds to search", result["median ms"], at_most=10)
    targets.check("recall of the ten best", result["recall"], at_least=0.95)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
