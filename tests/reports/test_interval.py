import numpy as np
import pytest
from scipy.stats import ttest_1samp, ttest_ind

from reidzoo import evaluate
from reidzoo.reports.interval import compute_difference_interval


@pytest.mark.parametrize(
    ("seed_std", "identity_std", "noise_std"),
    [(0.01, 0, 0), (0, 0.1, 0.001), (0, 0, 0.1), (0.01, 0.1, 0.1), (0.002, 0.1, 0.1)],
)
def test_interval_has_its_nominal_coverage_without_a_true_difference(seed_std, identity_std, noise_std):
    generator, covers_zero = np.random.default_rng(0), []
    for _ in range(2000):
        query_counts, difficulty = generator.integers(1, 7, 150), generator.uniform(0.3, 0.9, 150)
        weights, deviations = query_counts / query_counts.sum(), ((seed_std, (3, 1)), (identity_std, 150))
        method, baseline = (
            weights * sum((generator.normal(0, *args) for args in (*deviations, (noise_std, (3, 150)))), difficulty)
            for _ in range(2)
        )
        covers_zero.append(compute_difference_interval(method, baseline, weights).verdict == "no measurable difference")
    assert 0.93 <= np.mean(covers_zero) <= 0.98


def test_interval_equals_the_t_interval_with_one_source_of_variance():
    generator, weights = np.random.default_rng(0), np.full(20, 1 / 20)
    method, baseline, identity_scores = generator.random(4), generator.random(3), generator.random(20)
    actual = compute_difference_interval(np.outer(method, weights), np.outer(baseline, weights), weights)
    assert actual == pytest.approx(ttest_ind(method, baseline, equal_var=False).confidence_interval())
    paired = compute_difference_interval(np.stack([identity_scores * weights] * 2), np.zeros((2, 20)), weights)
    assert paired == pytest.approx(ttest_1samp(identity_scores, 0).confidence_interval())
    assert paired.verdict == "better"


@pytest.mark.parametrize("unmatched", ["skip", "count_as_zero"])
def test_identity_contribution_equals_the_weighted_score_of_its_queries(unmatched):
    generator = np.random.default_rng(0)
    queries, gallery = generator.random((30, 4)), generator.random((40, 4))
    query_ids, gallery_ids = generator.integers(6, size=30), np.arange(40) % 5
    actual = evaluate(queries, gallery, query_ids, gallery_ids, unmatched=unmatched).summarize_by_identity()
    query_count = 30 if unmatched == "count_as_zero" else (query_ids < 5).sum()
    for identity in range(5):
        mask = query_ids == identity
        metrics = evaluate(queries[mask], gallery, query_ids[mask], gallery_ids)
        expected = np.array([1, metrics.rank1, metrics.mAP]) * metrics.queries / query_count
        assert actual[:, identity] == pytest.approx(expected)
    assert actual[0].sum() == pytest.approx(1)
