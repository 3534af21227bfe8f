"""Rank counting agrees with a reference evaluator that sorts every row."""

import numpy as np
import pytest
import torch
from pytest import approx

from reidzoo import ReidError, evaluate, evaluate_distances
from reidzoo.core.samples import Protocol, SampleTable, Trial
from reidzoo.evaluation import counting, evaluator
from reidzoo.evaluation.metrics import Averaging
from reidzoo.evaluation.ranks import BlockSizes
from reidzoo.evaluation.scorers import compute_cosine_scores


def evaluate_by_sorting(distances, query_ids, gallery_ids, query_cameras, gallery_cameras, protocol="cross_camera"):
    rows = []
    for row, identity, camera in zip(distances, query_ids, query_cameras, strict=True):
        if protocol == "sysu":
            junk = (camera == 3) & (gallery_cameras == 2)
        else:
            junk = (gallery_ids == identity) & (gallery_cameras == camera)
        ranked = [gallery_ids[item] for item in np.argsort(row, kind="stable") if not junk[item]]
        ranks = [rank for rank, label in enumerate(ranked, start=1) if label == identity]
        if ranks:
            first = ranks[0] if protocol == "cross_camera" else len(set(ranked[: ranks[0]]))
            precision = np.mean([count / rank for count, rank in enumerate(ranks, start=1)])
            rows.append([precision, len(ranks) / ranks[-1], *(first <= k for k in range(1, 51))])
    return (np.mean(rows, axis=0), len(query_ids) - len(rows)) if rows else None


def assert_metrics_equal(metrics, expected):
    assert [metrics.mAP, metrics.mINP, *metrics.cmc] == approx(expected[0], abs=1e-9)
    assert metrics.skipped_queries == expected[1]


@pytest.mark.parametrize("protocol", ["cross_camera", "sysu", "llcm"])
def test_random_cases_match_sorting_for_any_block_sizes(protocol, device, monkeypatch):
    random = np.random.default_rng(list(protocol.encode()))
    for _ in range(50):
        queries, gallery = random.integers(1, 20), random.choice([1, 2, 3, 10, 70])
        block_sizes = BlockSizes(*random.choice([1, 3, 8, 100], 2).tolist(), *random.choice([5, 10**6], 2).tolist())
        monkeypatch.setitem(evaluator.BLOCK_SIZES, device, block_sizes)
        # From no match using the dense method to nearly all.
        monkeypatch.setattr(counting, "SEARCH_COST", int(random.choice([0, 2, 5, 600])))
        monkeypatch.setattr(counting, "PROBE_SIZE", int(random.choice([1, 4])))
        monkeypatch.setitem(counting.WORKING_SET, device, int(random.choice([4, 2**20])))
        identities, levels = random.integers(1, 12), random.choice([1, 2, 1000])
        labels = (
            *(random.integers(identities, size=count) for count in (queries, gallery)),
            *(random.integers(1, 4, size=count) for count in (queries, gallery)),
        )
        # Small integers are exact in float32, so their ties are real. Both signs of zero occur.
        features = [random.integers(-2, 3, (count, 3)).astype(np.float32) for count in (queries, gallery)]
        euclidean = ((features[0][:, None] - features[1]) ** 2).sum(2)
        distances = random.integers(levels, size=(queries, gallery)) * random.choice([-1.0, 1.0], (queries, gallery))

        if len(set(labels[1])) == 1 or evaluate_by_sorting(distances, *labels, protocol) is None:
            with pytest.raises(ReidError, match=r"has a match in the gallery|gallery has one identity"):
                evaluate_distances(distances, *labels, protocol, device=device)
            continue
        assert_metrics_equal(
            evaluate_distances(distances, *labels, protocol, device=device),
            evaluate_by_sorting(distances, *labels, protocol),
        )
        metrics = evaluate(*features, *labels, "euclidean", protocol, device=device)
        assert_metrics_equal(metrics, evaluate_by_sorting(euclidean, *labels, protocol))


def test_repeated_gallery_rows_tie_across_tiles():
    random = np.random.default_rng(1)
    distinct, indices = random.standard_normal((40, 96), np.float32), random.integers(40, size=1100)
    queries = random.standard_normal((60, 96), np.float32)
    distances = -(queries.astype(float) @ (distinct / np.linalg.norm(distinct, axis=1, keepdims=True)).T)[:, indices]
    labels = [random.integers(limit, size=count) for limit in (30, 3) for count in (60, 1100)]
    assert_metrics_equal(evaluate(queries, distinct[indices], *labels), evaluate_by_sorting(distances, *labels))


def score_protocol(outputs, scorer, table, *arguments):
    return evaluator.score_protocol([evaluator.EncodedRows(np.arange(len(table)), outputs)], scorer, table, *arguments)


def build_table(identities, cameras):
    return SampleTable.from_images(
        (f"{n}.jpg", *labels) for n, labels in enumerate(zip(identities, cameras, strict=True))
    )


def test_trials_are_averaged_under_a_pairwise_scorer():
    random = np.random.default_rng(2)
    identities, cameras, features = np.arange(60) % 6, random.integers(3, size=60), torch.randn(60, 4)
    trials = [Trial(order[:size], order[size:]) for size in (5, 30) for order in [random.permutation(60)]]

    def compute_manhattan_scores(queries, gallery):
        return -torch.cdist(queries["parts"], gallery["parts"], p=1)

    table = build_table(identities, cameras)
    metrics = score_protocol({"parts": features}, compute_manhattan_scores, table, Protocol("two", trials), Averaging())
    trial_maps = [
        evaluate_by_sorting(
            (features[t.query, None] - features[t.gallery]).abs().sum(2).numpy(),
            *(column[rows] for column in (identities, cameras) for rows in (t.query, t.gallery)),
        )[0][0]
        for t in trials
    ]
    assert (metrics.mAP, metrics.to_dict()["std"]["mAP"]) == approx((np.mean(trial_maps), np.std(trial_maps)))
    with pytest.raises(ReidError, match="scores contain NaN"):
        score_protocol(
            {"parts": features * torch.nan}, compute_manhattan_scores, table, Protocol("two", trials), Averaging()
        )


def test_pooled_queries_are_the_mean_of_an_identity_in_a_camera():
    features = torch.tensor([[1.0, 1], [1, -1], [1, 0], [1, 0.9], [1, -0.9]])
    table, trial = build_table([1, 1, 1, 2, 3], [1, 1, 2, 2, 2]), Trial(np.arange(2), np.arange(2, 5))
    single, pooled = (
        score_protocol(
            {"embedding": features}, compute_cosine_scores, table, Protocol("", [trial], pool_queries=pool), Averaging()
        )
        for pool in (False, True)
    )
    assert (single.queries, single.rank1, pooled.queries, pooled.rank1) == (2, 0, 1, 1)


def test_without_cameras_an_image_does_not_match_itself():
    outputs, table = {"embedding": torch.tensor([[1.0, 0], [1, 0.1], [0, 1]])}, build_table([1, 2, 1], [None] * 3)
    protocol = Protocol("no_cameras", [Trial(np.arange(1), np.arange(3))])
    assert score_protocol(outputs, compute_cosine_scores, table, protocol, Averaging()).mAP == 1 / 2
