"""The confidence interval of a difference between two methods, over both training seeds and test identities."""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

CONFIDENCE = 0.95


class Interval(NamedTuple):
    """A confidence interval of a method's score minus the baseline's."""

    low: float
    high: float

    @property
    def verdict(self) -> str:
        """How the method compares with the baseline, in words."""
        return "better" if self.low > 0 else "worse" if self.high < 0 else "no measurable difference"


def compute_difference_interval(method: np.ndarray, baseline: np.ndarray, weights: np.ndarray) -> Interval:
    """Compute Student's t interval, with Satterthwaite's degrees of freedom.

    The variance has one term for each side's seeds, and one for the identities, which both sides share. The noise of
    one run on one identity appears in both, so it is subtracted from the identities' term.

    Args:
        method: What each identity contributes to each run's score, as `[seeds, identities]`.
        baseline: The same for the baseline. Its number of seeds may differ.
        weights: Each identity's fraction of the queries, as `[identities]`.
    """
    identity_count = len(weights)
    seed_variances, mean_deviations, noise_variance = [], [], 0.0
    for contributions in (method, baseline):
        scores = contributions.sum(1)
        deviations = contributions - scores[:, None] * weights
        seed_variances.append(scores.var(ddof=1) / len(scores))
        mean_deviations.append(deviations.mean(0))
        noise_variance += deviations.var(0, ddof=1).sum() / len(scores)
    squared_sum = np.square(mean_deviations[0] - mean_deviations[1]).sum() - noise_variance
    identity_variance = max(0.0, squared_sum * identity_count / max(1, identity_count - 1))

    variances, half_width = np.array([*seed_variances, identity_variance]), 0.0
    if variances.any():
        sample_counts = np.array([len(method), len(baseline), max(2, identity_count)])
        degrees_of_freedom = variances.sum() ** 2 / (variances**2 / (sample_counts - 1)).sum()
        half_width = stdtrit(degrees_of_freedom, (1 + CONFIDENCE) / 2) * np.sqrt(variances.sum())
    difference = method.sum(1).mean() - baseline.sum(1).mean()
    return Interval(float(difference - half_width), float(difference + half_width))
