"""Small cases with hand-computed metrics, and golden values from other projects' evaluators."""

import json
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from reidzoo import evaluate, evaluate_distances

# Synthetic features. Their metrics come from torchreid f8cd150 (cross_camera) and AGW e817a26 (the others).
GOLDEN = Path(__file__).parent / "golden"
SIX_DISTANCES = [[0.1, 0.2, 0.3, 0.4, 0.5, 0.6]]


def evaluate_pairs(distances, queries, gallery, **settings):
    (query_ids, query_cameras), (gallery_ids, gallery_cameras) = np.transpose(queries), np.transpose(gallery)
    return evaluate_distances(distances, query_ids, gallery_ids, query_cameras, gallery_cameras, **settings)


def test_junk_and_distractor():
    # Market-1501's reader has already removed (-1, 2), at 0.2.
    case = [[0.1, 0.3, 0.4, 0.5, 0.6]], [(1, 1)], [(1, 1), (0, 2), (1, 2), (2, 1), (1, 3)]
    metrics = evaluate_pairs(*case)
    assert (metrics.cmc[0], metrics.cmc[1], metrics.mAP, metrics.mINP) == approx((0, 1, 1 / 2, 1 / 2))
    assert evaluate_pairs(*case, ap="trapezoid").mAP == approx(1 / 3)


def test_ties_and_invalid_queries():
    distances = [[0.5, 0.5, 0.5, 0.9], [0.3, 0.3, 0.7, 0.8], [0.4, 0.3, 0.2, 0.1], [0.1, 0.2, 0.3, 0.4]]
    case = distances, [(1, 1), (2, 1), (3, 1), (4, 1)], [(2, 2), (1, 2), (1, 3), (3, 1)]
    metrics = evaluate_pairs(*case)
    assert (metrics.queries, metrics.skipped_queries) == (4, 2)
    assert (metrics.cmc[0], metrics.cmc[1], metrics.mAP, metrics.mINP) == approx((1 / 2, 1, 19 / 24, 5 / 6))
    assert metrics.rank20 == 1
    assert evaluate_pairs(*case, ap="trapezoid").mAP == approx(17 / 24)
    zeros = evaluate_pairs(*case, unmatched="count_as_zero")
    assert (zeros.rank1, zeros.mAP) == approx((1 / 4, 19 / 48))


@pytest.mark.parametrize(
    ("query", "protocol", "identity_rank", "ap", "inp"),
    [((7, 3), "sysu", 2, 5 / 12, 1 / 2), ((7, 6), "sysu", 2, 7 / 15, 1 / 2), ((7, 2), "llcm", 3, 13 / 40, 2 / 5)],
)
def test_camera_rule_and_identity_cmc(query, protocol, identity_rank, ap, inp):
    metrics = evaluate_pairs(
        SIX_DISTANCES, [query], [(8, 2), (7, 2), (9, 1), (9, 4), (7, 1), (7, 5)], protocol=protocol
    )
    assert metrics.cmc.tolist().index(1) + 1 == identity_rank
    assert (metrics.mAP, metrics.mINP) == approx((ap, inp))


def test_transposed_distances_score_both_directions():
    distances, captions, images = np.array([[0.1, 0.2], [0.4, 0.3], [0.5, 0.6], [0.8, 0.7]]), [1, 2, 2, 1], [1, 2]
    to_image, to_text = (
        evaluate_distances(distances, captions, images),
        evaluate_distances(distances.T, images, captions),
    )
    assert (to_image.rank1, to_image.mAP, to_image.mINP) == approx((1 / 2, 3 / 4, 3 / 4))
    assert (to_text.rank1, to_text.mAP, to_text.mINP) == approx((1 / 2, 2 / 3, 7 / 12))


@pytest.mark.parametrize(
    ("name", "metric", "skipped"),
    [
        ("cross_camera", "cosine", 4),
        ("cross_camera", "euclidean", 4),
        ("sysu", "cosine", 0),
        ("no_cameras", "cosine", 0),
    ],
)
def test_golden_values(name, metric, skipped, device):
    protocol = "sysu" if name == "sysu" else "cross_camera"
    metrics = evaluate(**np.load(GOLDEN / f"{name}.npz"), metric=metric, protocol=protocol, device=device)
    expected = json.loads((GOLDEN / "expected.json").read_text())[name][metric]
    assert {key: getattr(metrics, key) for key in expected} == approx(expected, abs=1e-4)
    assert metrics.skipped_queries == skipped
