"""Every user of the junk rule agrees with a double loop over queries and gallery items."""

import numpy as np
import pytest
from pytest import approx

from reidzoo import ReidError, evaluate, evaluate_distances
from reidzoo.core.samples import Junk, Protocol, SampleTable, Trial
from reidzoo.datasets.summary import find_unmatched_queries
from reidzoo.evaluation import blocks, evaluator
from reidzoo.evaluation.ranks import BlockSizes

QUERY_COUNT, ROW_COUNT = 12, 52
RULES = {
    "none": (Junk(), lambda query, item: False),
    "same_camera": (Junk(True), lambda query, item: is_equal(query, item, "identity", "camera")),
    "hidden_cameras": (
        Junk(hidden_cameras=((3, 2), (1, 1))),
        lambda query, item: (query["camera"], item["camera"]) in ((3, 2), (1, 1)),
    ),
    "same_camera_or_clothes": (
        Junk(True).add_rule("identity", "clothes_id"),
        lambda query, item: (
            is_equal(query, item, "identity", "camera") or is_equal(query, item, "identity", "clothes_id")
        ),
    ),
    "any_identity": (
        Junk().add_rule("camera", "track_id", "clothes_id"),
        lambda query, item: is_equal(query, item, "camera", "track_id", "clothes_id"),
    ),
}


def is_equal(query, item, *names):
    return all(query[name] == item[name] != "" for name in names)


def sample_columns(seed, has_missing_values=False):
    random = np.random.default_rng(seed)
    return {
        "identity": random.integers(8, size=ROW_COUNT),
        "camera": random.integers(1, 4, ROW_COUNT),
        "clothes_id": random.choice(["red", "blue", *[""] * has_missing_values], ROW_COUNT).astype(object),
        "track_id": random.choice([1.0, 2.0, *[np.nan] * has_missing_values], ROW_COUNT),
    }


def compute_reference_mask(columns, is_junk):
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    return np.array([[is_junk(query, item) for item in rows[QUERY_COUNT:]] for query in rows[:QUERY_COUNT]])


def compute_reference_map(distances, identities, mask):
    precisions = []
    for query, row in enumerate(distances):
        ranking = [item for item in np.argsort(row, kind="stable") if not mask[query, item]]
        ranks = [rank for rank, item in enumerate(ranking, 1) if identities[QUERY_COUNT + item] == identities[query]]
        precisions += [np.mean([count / rank for count, rank in enumerate(ranks, 1)])] if ranks else []
    return np.mean(precisions)


@pytest.mark.parametrize("rule", RULES)
def test_mask_and_unmatched_queries_match_double_loop(rule):
    junk, is_junk = RULES[rule]
    trial = Trial(np.arange(QUERY_COUNT), np.arange(QUERY_COUNT, ROW_COUNT))
    for seed in range(20):
        columns = sample_columns(seed, has_missing_values=True)
        extras = {name: columns[name] for name in ("clothes_id", "track_id")}
        table = SampleTable(np.full(ROW_COUNT, ""), columns["identity"], columns["camera"], np.zeros(ROW_COUNT), extras)
        expected = compute_reference_mask(columns, is_junk)
        assert np.array_equal(junk.between(table.take(trial.query), table.take(trial.gallery)), expected)
        is_match = (table.identity[trial.query, None] == table.identity[trial.gallery]) & ~expected
        unmatched_rows = find_unmatched_queries(table, Protocol(rule, [trial], junk))
        assert unmatched_rows.tolist() == np.flatnonzero(~is_match.any(1)).tolist()


@pytest.mark.parametrize("max_sparse_fraction", [0, 1], ids=["mask", "indices"])
@pytest.mark.parametrize("rule", RULES)
def test_evaluator_matches_double_loop(rule, max_sparse_fraction, device, monkeypatch):
    monkeypatch.setitem(evaluator.BLOCK_SIZES, device, BlockSizes(query_count=5, tile_size=16))
    monkeypatch.setattr(blocks, "_MAX_SPARSE_FRACTION", max_sparse_fraction)
    junk, is_junk = RULES[rule]
    for seed in range(3):
        columns = sample_columns(seed)
        distances = np.random.default_rng(seed).integers(6, size=(QUERY_COUNT, ROW_COUNT - QUERY_COUNT))
        names = {"clothes_id", "track_id"}.intersection(junk.list_column_names())
        metrics = evaluate_distances(
            distances,
            *np.split(columns["identity"], [QUERY_COUNT]),
            *np.split(columns["camera"], [QUERY_COUNT]),
            junk,
            query_columns={name: columns[name][:QUERY_COUNT] for name in names},
            gallery_columns={name: columns[name][QUERY_COUNT:] for name in names},
            device=device,
        )
        mask = compute_reference_mask(columns, is_junk)
        assert metrics.mAP == approx(compute_reference_map(distances, columns["identity"], mask))


def test_hidden_camera_numbers_match_text_labels():
    table = SampleTable.from_images([("a", 1, "03"), ("b", 2, "2"), ("c", 2, "gate")])
    assert Junk(hidden_cameras=((3, 2),)).between(table.take([0]), table).tolist() == [[False, True, False]]


CLOTHES_CASE = {
    "query_features": [[1.0, 0]],
    "gallery_features": [[1.0, 0.1], [1, 0.2], [1, 0.3]],
    "query_ids": ["anna"],
    "gallery_ids": ["anna", "ben", "anna"],
    "protocol": "clothes_changing",
    "query_columns": {"clothes_id": [1]},
    "gallery_columns": {"clothes_id": ["1.0", "1", "2"]},
}


def test_clothes_changing_hides_same_clothes_of_same_identity_only():
    assert evaluate(**CLOTHES_CASE).mAP == 1 / 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"query_columns": None, "gallery_columns": None}, "reads the column 'clothes_id'"),
        ({"protocol": "cross_camera"}, "does not read the column 'clothes_id'"),
        ({"query_columns": None}, "same columns in both"),
        ({"query_columns": {"clothes_id": [1, 2]}}, r"query_columns\['clothes_id'\] must have 1 labels"),
        ({"query_columns": {"clothes_id": [np.nan]}}, "missing values"),
        ({"query_columns": {"camera": [1]}, "gallery_columns": {"camera": [1, 2, 3]}}, "reserved"),
    ],
)
def test_invalid_columns_raise_error(arguments, message):
    with pytest.raises(ReidError, match=message):
        evaluate(**CLOTHES_CASE | arguments)
