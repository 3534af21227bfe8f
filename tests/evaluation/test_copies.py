import numpy as np
import pytest
from scipy.spatial.distance import cdist

from reidzoo import ReidError, evaluate, evaluate_distances

IDENTITIES = np.arange(120) // 6


def sample_features(dimension_count):
    random = np.random.default_rng(0)
    centers = random.standard_normal((20, dimension_count))
    return (centers[IDENTITIES] + 3 * random.standard_normal((120, dimension_count))).astype(np.float32)


def compute_leave_one_out_map(features, query_rows):
    precisions = []
    for row in query_rows:
        order = np.argsort(cdist(features[[row]], features, "cosine")[0])
        ranks = 1 + np.flatnonzero(IDENTITIES[order[order != row]] == IDENTITIES[row])
        precisions.append(np.mean(np.arange(1, len(ranks) + 1) / ranks))
    return np.mean(precisions)


@pytest.mark.parametrize("dimension_count", [4, 300])
def test_self_comparison_is_leave_one_out(dimension_count, device):
    features = sample_features(dimension_count)
    expected = pytest.approx(compute_leave_one_out_map(features, range(120)), abs=1e-4)
    assert evaluate(features, features.copy(), IDENTITIES, IDENTITIES, device=device).mAP == expected
    assert (
        evaluate_distances(cdist(features, features, "cosine"), IDENTITIES, IDENTITIES, device=device).mAP == expected
    )


@pytest.mark.parametrize("cameras", [(), (np.zeros(18), np.ones(120))], ids=["no_cameras", "one_camera_per_side"])
def test_queries_taken_from_the_gallery_are_hidden_despite_rounding(cameras, device):
    features, rows = sample_features(300), np.arange(0, 120, 7)
    queries = np.nextafter(features[rows], np.float32(np.inf))
    metrics = evaluate(queries, features, IDENTITIES[rows], IDENTITIES, *cameras, device=device)
    assert metrics.mAP == pytest.approx(compute_leave_one_out_map(features, rows), abs=1e-4)


def test_equal_binary_codes_match():
    codes = np.random.default_rng(0).choice([-1.0, 1.0], (20, 64))
    assert evaluate(codes, codes[IDENTITIES], np.arange(20), IDENTITIES).mAP == 1


def test_paired_rows_with_equal_labels_match_on_the_diagonal():
    features = sample_features(300)
    gallery = features + 0.01 * np.random.default_rng(1).standard_normal(features.shape)
    assert evaluate(features, gallery, IDENTITIES, IDENTITIES).rank1 == 1
    assert evaluate_distances(cdist(features, gallery), IDENTITIES, IDENTITIES).rank1 == 1


def test_single_identity_gallery_is_rejected():
    with pytest.raises(ReidError, match="gallery has one identity"):
        evaluate_distances([[0.3, 0.9]], ["anna"], ["anna", "anna"])


@pytest.mark.parametrize(
    "convert", [lambda rows: rows / np.linalg.norm(rows, axis=1, keepdims=True), lambda rows: rows.astype(np.float16)]
)
def test_normalized_or_rounded_queries_are_hidden_in_the_gallery(convert):
    features, rows = sample_features(300), np.arange(0, 120, 7)
    metrics = evaluate(convert(features[rows]), features, IDENTITIES[rows], IDENTITIES)
    assert metrics.mAP == pytest.approx(compute_leave_one_out_map(features, rows), abs=1e-3)


@pytest.mark.parametrize("rows", [np.arange(0, 120, 7), np.arange(120)[::-1]], ids=["subset", "reversed"])
def test_distances_hide_queries_taken_from_the_gallery(rows, device):
    features = sample_features(300)
    metrics = evaluate_distances(cdist(features[rows], features, "cosine"), IDENTITIES[rows], IDENTITIES, device=device)
    assert metrics.mAP == pytest.approx(compute_leave_one_out_map(features, rows), abs=1e-4)


def test_row_normalized_distances_keep_their_nearest_match():
    features = sample_features(300)
    distances = cdist(features[::2], features[1::2])
    labels = IDENTITIES[::2], IDENTITIES[1::2]
    shifted = distances - distances.min(axis=1, keepdims=True)
    assert evaluate_distances(shifted, *labels).mAP == evaluate_distances(distances, *labels).mAP


def test_symmetric_mask_does_not_make_distances_a_self_comparison():
    features, labels = sample_features(300), IDENTITIES[::2]
    distances = cdist(features[::2], features[::2] + features[1::2])
    is_masked = np.add.outer(labels, labels) % 2 == 1
    assert evaluate_distances(np.where(is_masked, 1e30, distances), labels, labels).rank1 == 1
    assert evaluate_distances(np.where(is_masked, 1e30, distances), labels, labels).mAP == pytest.approx(
        evaluate_distances(np.where(is_masked, 200, distances), labels, labels).mAP
    )
