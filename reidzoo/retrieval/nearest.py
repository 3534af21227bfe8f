"""Exact nearest-neighbor search over unit-length features, with faiss."""

from functools import cache
from importlib.metadata import distributions
from typing import Any

import numpy as np

from reidzoo.core.errors import ReidError, import_optional_module
from reidzoo.runtime.hardware import is_forked

FAISS_DISTRIBUTIONS = ("faiss-cpu", "faiss-gpu", "faiss-gpu-cuvs", "faiss-gpu-cu11", "faiss-gpu-cu12")
MAX_GPU_TOP = 2048  # faiss's limit on the neighbor count of a GPU search


def import_faiss() -> Any:
    """Return the faiss module, or raise a `ReidError` that says how to install it."""
    faiss = _import_faiss_once()
    if is_forked():  # OpenMP would wait for the parent's threads
        faiss.omp_set_num_threads(1)
    return faiss


@cache
def _import_faiss_once() -> Any:
    if len(installed := [name for name in FAISS_DISTRIBUTIONS if any(distributions(name=name))]) > 1:
        raise ReidError(f"{' and '.join(installed)} overwrite each other's files. Uninstall both, then install one.")
    return import_optional_module("faiss", "cpu")


def search_exact(queries: np.ndarray, features: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray]:
    """Find the `top` rows of `features` that have the highest inner product with each query.

    Args:
        queries: `[query_count, dim]`.
        features: `[row_count, dim]`.
        top: Neighbors per query. It is capped at `row_count`.

    Returns:
        The scores and the row indices, each `[query_count, top]`, best first.
    """
    faiss = import_faiss()
    return faiss.knn(queries, features, min(top, len(features)), faiss.METRIC_INNER_PRODUCT)


def build_gpu_index(features: np.ndarray, gpu_index: int | None) -> Any:
    """Copy `features` into an exact faiss index on a GPU. Return None if `gpu_index` is None or faiss has no GPU."""
    faiss = import_faiss()
    if gpu_index is None or not faiss.get_num_gpus():
        return None
    index = faiss.index_cpu_to_gpus_list(faiss.IndexFlatIP(features.shape[1]), gpus=[gpu_index])
    index.add(features)
    return index
