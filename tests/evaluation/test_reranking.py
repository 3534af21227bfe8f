import json
from pathlib import Path

import numpy as np
import pytest
import torch
from pytest import approx
from torch.nn.functional import normalize
from torch.testing import assert_close

from reidzoo import KernelReranking, KReciprocal, QueryExpansion, ReidError, evaluate, evaluate_distances
from reidzoo.evaluation import k_reciprocal, neighbors

GOLDEN = Path(__file__).parent / "golden"


def compute_scores(reranker, queries, gallery, metric="euclidean"):
    rows, columns = (torch.arange(len(side), device=side.device) for side in (queries, gallery))
    return reranker.scorer(queries, gallery, metric)(rows)(columns).cpu()


def compute_dense_k_reciprocal(x, queries, k1, k2, weight, variant):
    """Reference implementation on the dense distance matrix."""
    n, e = len(x), ((x[:, None] - x) ** 2).sum(2) ** (2 if variant == "torchreid" else 1)
    d = e if variant == "fastreid" else e / np.maximum(e.max(1, keepdims=True), 1e-300)
    order = [sorted(range(n), key=lambda j: (j != i, e[i, j], j)) for i in range(n)]

    def find_reciprocal(i, size):
        return {j for j in order[i][:size] if i in order[j][:size]}

    v = np.zeros((n, n))
    for i in range(n):
        initial_members = find_reciprocal(i, k1 + (variant != "fastreid"))
        halves = (find_reciprocal(j, round(k1 / 2) + 1) for j in initial_members)
        members = list(
            initial_members.union(*(half for half in halves if 3 * len(half & initial_members) > 2 * len(half)))
        )
        v[i, members] = np.exp(-d[i, members]) / np.exp(-d[i, members]).sum()
    v = np.array([v[order[i][:k2]].mean(0) for i in range(n)])
    overlap = np.minimum(v[:queries, None], v[queries:]).sum(2)
    return (1 - weight) * (1 - overlap / (2 - overlap)) + weight * d[:queries, queries:] / (1 + (variant == "fastreid"))


@pytest.mark.parametrize("seed", range(36))
def test_k_reciprocal_matches_dense_reference(seed, device, monkeypatch):
    """Integer features make distances exact, and ties and duplicates common. Some sets are smaller than k1."""
    monkeypatch.setattr(neighbors, "BLOCK_SCORE_COUNT", {device: 64})
    monkeypatch.setattr(k_reciprocal, "WORKING_SET", 200)
    random, variant = np.random.default_rng(seed), ("original", "torchreid", "fastreid")[seed % 3]
    count, k1, k2 = random.choice([2, 5, 18, 70, 130]), int(random.choice([1, 5, 7, 20])), int(random.choice([1, 3, 6]))
    x = random.integers(random.choice([1, 2, 5, 30]), size=(count, 4)).astype(float)
    if variant == "fastreid":  # of unit length already, and still exact
        x = np.pad(random.choice([-0.25, 0.25], (count, 6)), ((0, 0), (0, 10)), constant_values=0.25)
    queries, weight = random.integers(1, count), random.random()
    reranker = KReciprocal(k1=k1, k2=k2, original_weight=weight, variant=variant)
    actual = -compute_scores(reranker, *torch.tensor(x, dtype=torch.float32, device=device).tensor_split([queries]))
    assert actual.numpy() == approx(compute_dense_k_reciprocal(x, queries, k1, k2, weight, variant), abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"original_weight": 0}, [0, 0.4028, 0.7244, 0.7244, 0.7352, 0.8060, 0.8060]),
        ({}, [0.0003, 0.2843, 0.5912, 0.6008, 0.6519, 0.8136, 0.8642]),
        ({"variant": "torchreid"}, [0, 0.3001, 0.5096, 0.5153, 0.5573, 0.7580, 0.8507]),
    ],
)
def test_k_reciprocal_matches_reference_values(settings, expected):
    points = torch.tensor([1.0, 0, 4, 19, 20, 24, 32, 35])[:, None]
    assert (-compute_scores(KReciprocal(k1=6, k2=2, **settings), points[:1], points[1:]))[0].tolist() == approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize(
    ("rerank", "entry"),
    [
        ("k_reciprocal", "k_reciprocal_squared_distance"),
        (KReciprocal(variant="torchreid"), "k_reciprocal_fourth_power"),
    ],
)
def test_reranked_and_baseline_metrics_match_golden_values(rerank, entry, device):
    metrics = evaluate(**np.load(GOLDEN / "cross_camera.npz"), rerank=rerank, device=device)
    expected = json.loads((GOLDEN / "expected.json").read_text())["cross_camera"]
    for actual, reference in ((metrics, expected[entry]), (metrics.plain, expected["cosine"])):
        assert {key: getattr(actual, key) for key in reference} == approx(reference, abs=1e-4)
    baseline, reranked, _ = str(metrics).splitlines()
    assert "mAP 38.22" in baseline
    assert reranked.endswith("re-ranked by k_reciprocal")


def test_junk_rules_apply_after_reranking():
    queries, gallery, *labels = (
        np.load(GOLDEN / "sysu.npz")[f"{side}_{column}"][:: 6 if side == "query" else 2]
        for column in ("features", "ids", "cameras")
        for side in ("query", "gallery")
    )
    features = normalize(torch.tensor(np.concatenate([queries, gallery])).double()[:, :16]).numpy()
    expected = evaluate_distances(
        compute_dense_k_reciprocal(features, len(queries), 20, 6, 0.3, "original"), *labels, "sysu"
    )
    actual = evaluate(queries[:, :16], gallery[:, :16], *labels, protocol="sysu", rerank="k_reciprocal")
    assert (actual.mAP, actual.rank5) == approx((expected.mAP, expected.rank5), abs=1e-4)


def test_query_expansion_matches_reference_values():
    expanded = QueryExpansion(k=2).expand_features(torch.tensor([[1, 0], [0.8, 0.6], [0, 1]]))
    assert_close(expanded, torch.tensor([[0.7048, 0.1536], [0.656, 0.3], [0.0864, 0.5648]]))


@pytest.mark.parametrize(("count", "alpha"), [(3, 3), (60, 3), (60, 0)])
def test_query_expansion_matches_loop(count, alpha, device):
    features = torch.randn(count, 8)
    nearest = [torch.cosine_similarity(row, features).topk(min(5, count)) for row in features]
    expected = torch.stack([(cos.clamp(min=0)[:, None] ** alpha * features[rows]).mean(0) for cos, rows in nearest])
    assert_close(QueryExpansion(alpha=alpha).expand_features(features.to(device)).cpu(), expected, atol=1e-4, rtol=1e-4)


def test_expand_first_equals_expanding_features():
    features = torch.randn(40, 8)
    both = compute_scores(KReciprocal(expand_first=QueryExpansion()), *features.split(20), "cosine")
    assert_close(both, compute_scores(KReciprocal(), *QueryExpansion().expand_features(features).split(20), "cosine"))


@pytest.mark.parametrize("squared", [False, True])
def test_kernel_reranking_ranks_by_distance_between_kernel_vectors(squared, device):
    queries, gallery, centers = normalize(torch.randn(3, 30, 8), dim=2)
    mapped = [(-(torch.cdist(x.double(), centers.double()) ** (1 + squared)) / 2).exp() for x in (queries, gallery)]
    reranker = KernelReranking(centres=centers.numpy(), squared=squared)
    actual = compute_scores(reranker, 3 * queries.to(device), gallery.to(device))
    assert torch.equal(actual.argsort(descending=True), torch.cdist(*mapped).argsort())
    assert_close(compute_scores(reranker, queries[:2], gallery[:5]), actual[:2, :5])  # other test images change nothing


@pytest.mark.parametrize("eta", [0.07, 1, 10])
def test_kernel_reranking_with_cosine_matches_float64_reference(eta, device):
    queries, gallery, centers = normalize(torch.randn(3, 30, 8), dim=2)
    mapped = [
        normalize((torch.cdist(x.double(), centers.double()) / (-2 * eta**2)).exp(), eps=0) for x in (queries, gallery)
    ]
    actual = compute_scores(
        KernelReranking(centres=centers, eta=eta, metric="cosine"), queries.to(device), gallery.to(device)
    )
    expected = mapped[0] @ mapped[1].T
    assert_close(
        expected.gather(1, actual.argsort()), expected.sort().values, atol=1e-5 * float(expected.std()), rtol=0
    )


def test_invalid_reranker_raises_error():
    case = np.eye(2), np.eye(2), [0, 1], [0, 1]
    with pytest.raises(ReidError, match="Did you mean 'k_reciprocal'"):
        evaluate(*case, rerank="k-reciprocal")
    with pytest.raises(ReidError, match="centres="):
        evaluate(*case, rerank="ker")
