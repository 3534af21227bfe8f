"""Estimating false-match rates, and thresholds for them, from impostor scores.

An impostor score compares images of different identities. Every identity has equal weight, whatever its image count.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

MAX_GALLERY_SIZE = 10**9
_LOOKALIKE_PAIR_COUNT = 10


def count_identity_images(identities: np.ndarray) -> np.ndarray:
    """Return, for each element of `identities`, how many elements have the same identity."""
    _, inverse, counts = np.unique(identities, return_inverse=True, return_counts=True)
    return counts[inverse]


@dataclass(frozen=True)
class ImpostorScores:
    """Each query's highest scores against gallery images of other identities.

    A gallery of any size is modeled as a random sample of the labeled one, with at most `images_each` images of each
    identity. A gallery larger than the labeled one is modeled as several independent galleries.

    Attributes:
        scores: `[query_count, k]`, descending, padded with `-inf` where a query has fewer than `k` impostors.
        gallery_indices: `[query_count, k]`, the gallery image of each score.
        query_identities: `[query_count]`, non-negative integers.
        gallery_identities: `[gallery_size]`, numbered as the queries are.
        images_each: Images per identity in the galleries that the thresholds are for.
    """

    scores: np.ndarray
    gallery_indices: np.ndarray
    query_identities: np.ndarray
    gallery_identities: np.ndarray
    images_each: float = 1

    def fit_thresholds(self, rate: float) -> tuple[list[float], list[float], list[float]]:
        """Find, for a range of gallery sizes, the lowest threshold whose false-match rate is at most `rate`.

        Returns:
            The sizes, the threshold at each, and its false-match rate, which exceeds `rate` where the sample is too
            small to estimate so low a rate.
        """
        identity_weights = np.bincount(self.gallery_identities, self._gallery_weights, self.query_identities.max() + 1)
        full_size = identity_weights.sum() - np.average(
            identity_weights[self.query_identities], weights=self._query_weights
        )
        steps = np.arange(-np.ceil(2 * np.log2(max(1, full_size))), 2 * np.log2(MAX_GALLERY_SIZE / full_size))
        thresholds, rates = [], []
        full_rates = self._estimate_rates(1)
        for scale in 2 ** (steps / 2):
            base_rates, gallery_count = (full_rates, scale) if scale >= 1 else (self._estimate_rates(scale), 1)
            max_base_rate = (1 - (1 - rate) ** (1 / gallery_count)) * (1 + 1e-9)
            index = max(0, int(np.searchsorted(base_rates, max_base_rate, side="right")) - 1)
            thresholds.append(float(self.scores.flat[self._order[index]]))
            rates.append(max(rate, float(1 - (1 - base_rates[index]) ** gallery_count)))
        return (full_size * 2 ** (steps / 2)).tolist(), thresholds, rates

    def _estimate_rates(self, fraction: float) -> np.ndarray:
        """Estimate the rate with each score in `_order` as the threshold, for a gallery of `fraction` of the size."""
        # A union bound on the probability that the gallery has one of a query's first j impostors.
        probabilities = (fraction * self._cumulative_weights).clip(max=1)
        probabilities[:, -1] = 1  # the last score represents all lower ones
        increments = np.diff(probabilities, axis=1, prepend=0) * self._query_weights[:, None]
        match_counts = np.concatenate([[0], increments.ravel()[self._order[:-1]].cumsum()])
        # A pseudo-count, since an identity outside the sample may have a closer look-alike than any inside it.
        pseudo_count = min(2, fraction * self._lookalike_weight)
        total_weight = self._query_weights.sum() + min(2, self._lookalike_weight)
        return ((match_counts + pseudo_count) / total_weight).clip(max=1)

    @cached_property
    def _order(self) -> np.ndarray:
        """Flat indices of the finite scores, highest first."""
        return np.argsort(-self.scores, axis=None, kind="stable")[: np.isfinite(self.scores).sum()]

    @cached_property
    def _query_weights(self) -> np.ndarray:
        return 1 / count_identity_images(self.query_identities)

    @cached_property
    def _gallery_weights(self) -> np.ndarray:
        """Each image's probability of being among its identity's `images_each`."""
        return (self.images_each / count_identity_images(self.gallery_identities)).clip(max=1)

    @cached_property
    def _cumulative_weights(self) -> np.ndarray:
        return self._gallery_weights[self.gallery_indices].cumsum(axis=1)

    @cached_property
    def _lookalike_weight(self) -> float:
        """The weight of one observation: sum(w**2) / sum(w), for each identity pair's total w in the top scores.

        Near-duplicate frames pass a threshold together, so they are one observation however many they are.
        """
        queries, gallery = self._order // self.scores.shape[1], self.gallery_indices.flat[self._order]
        first, second = self.query_identities[queries], self.gallery_identities[gallery]
        pair_ids = np.minimum(first, second).astype(np.int64) << 32 | np.maximum(first, second)
        _, first_ranks, pair_indices = np.unique(pair_ids, return_index=True, return_inverse=True)
        end = np.sort(first_ranks)[_LOOKALIKE_PAIR_COUNT] if len(first_ranks) > _LOOKALIKE_PAIR_COUNT else None
        score_weights = self._query_weights[queries[:end]] * self._gallery_weights[gallery[:end]]
        pair_weights = np.bincount(pair_indices[:end], score_weights)
        return float((pair_weights**2).sum() / pair_weights.sum())
