import numpy as np
import pytest
from scipy.stats import norm

from reidzoo.retrieval.false_matches import ImpostorScores
from reidzoo.zoo.calibration_file import Calibration


def fit_calibration(scores, rate, query_repeats=1, gallery_repeats=1, images_each=1, score_count=200):
    """`scores` is [queries, gallery]. Each identity has the stated number of consecutive rows or columns."""
    queries, gallery = np.arange(scores.shape[0]) // query_repeats, np.arange(scores.shape[1]) // gallery_repeats
    indices = np.argsort(-scores)[:, :score_count]
    best_scores = np.take_along_axis(scores, indices, axis=1)
    impostors = ImpostorScores(best_scores, indices, queries + len(gallery), gallery, images_each)
    return Calibration(rate, *impostors.fit_thresholds(rate))


@pytest.mark.parametrize("size", [1, 30, 400, 4000])
def test_false_match_rate_holds_at_each_gallery_size(size):
    """Each query's scores are a constant offset plus independent noise, so the true rate has a closed form."""
    rng, rates = np.random.default_rng(0), []
    offsets = 0.3 * norm.ppf(np.linspace(0.0005, 0.9995, 1000))
    for _ in range(8):
        scores = 0.3 * rng.standard_normal((1000, 1)) + rng.standard_normal((1000, 400))
        threshold = fit_calibration(scores, 0.1).threshold(size)
        assert threshold.rate == pytest.approx(0.1)
        rates.append(1 - (norm.cdf(threshold.score - offsets) ** size).mean())
    assert np.mean(rates) == pytest.approx(0.1, abs=0.025)


def test_default_images_each_holds_for_a_gallery_of_distinct_identities():
    """The labeled gallery has 20 near-duplicates of 30 identities. The searched one has 600 identities."""
    rng = np.random.default_rng(0)
    scores = np.repeat(rng.standard_normal((20000, 30)), 20, axis=1) + 0.01 * rng.standard_normal((20000, 600))
    calibrations = [fit_calibration(scores, 0.1, 1, 20, images_each, 100) for images_each in (1, 20)]
    rates = [1 - norm.cdf(calibration.threshold(600).score) ** 600 for calibration in calibrations]
    assert rates[0] == pytest.approx(0.1, abs=0.03)
    assert rates[1] > 0.5


@pytest.mark.parametrize("score_offset", [-5, 0])
def test_frequent_identity_does_not_change_the_false_match_rate(score_offset):
    rng, identities = np.random.default_rng(0), np.r_[np.arange(600), np.full(300, 600)]
    scores = rng.standard_normal((601, 601))
    scores[600] = scores[:, 600] = scores[600] + score_offset
    scores = np.where(identities[:, None] == identities, -np.inf, scores[np.ix_(identities, identities)])
    indices = np.argsort(-scores)[:, :400]
    impostors = ImpostorScores(np.take_along_axis(scores, indices, axis=1), indices, identities, identities)
    threshold = Calibration(0.2, *impostors.fit_thresholds(0.2)).threshold(100)
    assert 1 - norm.cdf(threshold.score) ** 100 == pytest.approx(0.2, abs=0.03)


def test_stated_rate_holds_when_each_identity_consists_of_near_duplicates():
    """Ten identities are too few to estimate a rate of 1%, however many frames each has."""
    rng, identities, stated_rates, actual_rates = np.random.default_rng(0), np.arange(100) // 10, [], []
    for _ in range(100):
        pair_scores = np.triu(rng.standard_normal((10, 10)), 1)
        scores = (pair_scores + pair_scores.T)[np.ix_(identities, identities)] + 1e-4 * rng.random((100, 100))
        scores[identities[:, None] == identities] = -np.inf
        indices = np.argsort(-scores)
        impostors = ImpostorScores(np.take_along_axis(scores, indices, axis=1), indices, identities, identities)
        threshold = Calibration(0.01, *impostors.fit_thresholds(0.01)).threshold(9)
        stated_rates.append(threshold.rate)
        actual_rates.append(1 - norm.cdf(threshold.score) ** 9)
    assert np.mean(stated_rates) == pytest.approx(np.mean(actual_rates), abs=0.04)


def test_too_few_queries_report_the_lowest_estimable_rate():
    scores = -np.sort(-np.random.default_rng(0).random((19, 50)))
    calibration = fit_calibration(scores, 0.01)
    assert calibration.threshold(50) == pytest.approx((scores.max(), 1 / 20))
    assert calibration.threshold(200).rate == pytest.approx(1 - 0.95**4)
