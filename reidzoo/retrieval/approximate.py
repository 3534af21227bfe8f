"""Approximate search: select candidates by the Hamming distance of binary codes, then score them exactly.

This is what faiss's `IndexLSH` inside an `IndexRefineFlat` does, at the same speed. It is built from faiss's functions
on arrays instead, because those indexes hold a second copy of the features and cannot search a memory-mapped file.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from reidzoo.retrieval.nearest import import_faiss, search_exact

CODE_BITS = 512
RECALL_TOP = 10  # recall is measured on this many nearest neighbors
PROBE_COUNT = 200  # rows that serve as queries for tuning, and as many again for measuring
MIN_SHORTLIST_LENGTH = 64
_CHUNK_SIZE = 16384


class Hasher(NamedTuple):
    """Random-hyperplane hashing. It needs no training, so rows can be added and removed freely.

    Attributes:
        planes: Normals of the hyperplanes, `[CODE_BITS, dim]`.
        offsets: `[CODE_BITS]`, such that each hyperplane passes through the mean feature.
    """

    planes: np.ndarray
    offsets: np.ndarray

    @classmethod
    def fit(cls, features: np.ndarray) -> Self:
        """Draw hyperplanes through the mean of `features`, `[row_count, dim]`, with a fixed seed."""
        dim = features.shape[1]
        basis = np.linalg.qr(np.random.default_rng(0).standard_normal((max(CODE_BITS, dim), min(CODE_BITS, dim))))[0]
        planes = np.ascontiguousarray(basis.T if dim > CODE_BITS else basis, np.float32)
        return cls(planes, -planes @ features[:: max(1, len(features) // _CHUNK_SIZE)].mean(0))

    def encode(self, features: np.ndarray) -> np.ndarray:
        """Return the packed codes of `features`, `[row_count, CODE_BITS / 8]` uint8."""
        chunks = np.split(features, range(_CHUNK_SIZE, len(features), _CHUNK_SIZE))
        return np.concatenate([np.packbits(chunk @ self.planes.T > -self.offsets, axis=1) for chunk in chunks])


def search_approximate(
    queries: np.ndarray,
    read_features: Callable[[np.ndarray], np.ndarray],
    top: int,
    hasher: Hasher,
    codes: np.ndarray,
    shortlist_length: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Search as `search_exact` does, among a shortlist. A neighbor can be missed, but every score is exact.

    Args:
        queries: `[query_count, dim]`.
        read_features: Maps row indices to those rows' features.
        top: Neighbors per query.
        hasher: The hasher that produced `codes`.
        codes: `[row_count, CODE_BITS / 8]`.
        shortlist_length: Candidates per `RECALL_TOP` neighbors.

    Returns:
        The scores and the row indices, each `[query_count, top]`, best first.
    """
    all_scores, all_indices = [], []
    for query, code in zip(queries[:, None], hasher.encode(queries)[:, None], strict=True):
        candidates = np.sort(_select_shortlist(code, codes, shortlist_length * max(1, top // RECALL_TOP)))
        scores, indices = search_exact(query, read_features(candidates), top)
        all_scores.append(scores[0])
        all_indices.append(candidates[indices[0]])
    return np.stack(all_scores), np.stack(all_indices)


def tune_shortlist(features: np.ndarray, codes: np.ndarray, target_recall: float) -> tuple[int, float]:
    """Find the shortlist length that reaches `target_recall`, with a sample of the rows as queries.

    Args:
        features: `[row_count, dim]`.
        codes: Their codes.
        target_recall: Fraction of the `RECALL_TOP` nearest neighbors to find. A row is not its own neighbor.

    Returns:
        The length, and its recall on a second, disjoint sample.
    """
    length = MIN_SHORTLIST_LENGTH
    if len(features) <= length:
        return length, 1.0
    probes = np.random.default_rng(0).permutation(len(features))[: 2 * PROBE_COUNT]
    nearest = search_exact(features[probes], features, RECALL_TOP + 1)[1]
    samples = [(probe, rows[rows != probe][:RECALL_TOP]) for probe, rows in zip(probes, nearest, strict=True)]

    def measure_recalls(sample: list[tuple[int, np.ndarray]], length: int) -> np.ndarray:
        return np.array(
            [np.isin(rows, _select_shortlist(codes[[probe]], codes, length)).mean() for probe, rows in sample]
        )

    while length < len(features):
        recalls = measure_recalls(samples[::2], length)
        if recalls.mean() - 3 * recalls.std() / len(recalls) ** 0.5 >= target_recall:  # three standard errors
            break
        length = round(length * 2**0.5)
    return length, float(measure_recalls(samples[1::2], length).mean())


def _select_shortlist(code: np.ndarray, codes: np.ndarray, length: int) -> np.ndarray:
    variant = "mc" if length <= _CHUNK_SIZE else "hc"  # counting sort is faster, but allocates CODE_BITS * length
    return import_faiss().knn_hamming(code, codes, min(length, len(codes)), variant)[1][0]
