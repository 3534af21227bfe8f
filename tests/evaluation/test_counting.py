"""The operation counts and allocations of rank counting, which determine its time and memory."""

import numpy as np
import pytest
import torch

from reidzoo import evaluate
from reidzoo.evaluation import counting, evaluator
from reidzoo.evaluation.ranks import BlockSizes


@pytest.mark.parametrize("sorted_by_identity", [False, True])
@pytest.mark.parametrize("distinct_count", [1, 3])
def test_ties_add_no_binary_searches(distinct_count, sorted_by_identity, monkeypatch):
    random, key_counts = np.random.default_rng(0), []
    labels = [random.integers(100, size=size) for size in (200, 4000)]
    labels = list(map(np.sort, labels)) if sorted_by_identity else labels
    monkeypatch.setitem(evaluator.BLOCK_SIZES, "cpu", BlockSizes(query_count=64, tile_size=512))
    monkeypatch.setattr(counting, "PROBE_SIZE", 16)
    compute_keys = counting.RankCounter._compute_keys

    def record_keys(counter, row, column, score):
        key_counts.append(len(row))
        return compute_keys(counter, row, column, score)

    def count_searched_items(features):
        key_counts.clear()
        evaluate(features[:200], features[200:], *labels, device="cpu")
        return sum(key_counts)

    monkeypatch.setattr(counting.RankCounter, "_compute_keys", record_keys)
    features = random.standard_normal((4200, 7), np.float32)  # with 8 dimensions, equal rows count as copies
    assert count_searched_items(features[random.integers(distinct_count, size=4200)]) < 1.5 * count_searched_items(
        features
    )


def test_dense_comparisons_share_one_buffer(monkeypatch):
    monkeypatch.setitem(counting.WORKING_SET, "cpu", 40)
    scores, row, column = torch.rand(5, 10), torch.arange(50) // 10, torch.arange(50) % 10
    matches = counting._Matches(row, column, scores[row, column])
    masks = [mask for _, mask in counting._compare_with_matches(scores, torch.arange(10), matches)]
    assert len(masks) > 10
    assert len({mask.data_ptr() for mask in masks}) == 1
