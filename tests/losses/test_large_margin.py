"""The large-margin loss against scikit-learn's linear SVM."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.svm import SVC
from torch.nn.functional import normalize
from torch.testing import assert_close

from reidzoo.core.batch import Batch, OutputShape
from reidzoo.core.registry import LOSSES
from reidzoo.core.samples import DatasetInfo
from reidzoo.losses.large_margin import fit_linear_svm

LABELS = torch.cat([torch.zeros(32, dtype=int), torch.arange(32) // 3 + 1])  # one identity, then negatives
SIGNS = torch.where(LABELS == 0, 1.0, -1.0)


def compute_loss(features, identity=LABELS, **options):
    term = LOSSES.build(
        {"name": "large_margin", **options}, {"embedding": OutputShape(features.shape[1])}, DatasetInfo()
    )
    batch = replace(Batch.from_images(features), identity=identity.to(features.device))
    return term.to(features.device)({"embedding": features}, batch)


def make_clusters(separation):
    return torch.randn(64, 512) + separation * SIGNS[:, None] * torch.randn(512)


def fit_reference_svm(features, is_positive):
    svm = SVC(kernel="linear").fit(features.detach().numpy(), is_positive.numpy())
    norm = np.linalg.norm(svm.coef_)
    return torch.tensor(svm.coef_[0] / norm).float(), float(svm.intercept_[0] / norm)


@pytest.mark.parametrize("separation", [0, 0.2, 1])
def test_svm_direction_matches_scikit_learn(separation):
    features = normalize(make_clusters(separation))
    weight, _ = fit_linear_svm(features.double().numpy(), (LABELS == 0).numpy(), 1.0)
    assert (
        torch.cosine_similarity(torch.tensor(weight).float(), fit_reference_svm(features, LABELS == 0)[0], dim=0)
        > 0.9999
    )


def test_default_value_and_gradient_match_formula(device):
    unit_features = normalize(make_clusters(0.5))
    direction, _ = fit_reference_svm(unit_features, LABELS == 0)
    features = unit_features.to(device).requires_grad_()
    value = compute_loss(features)
    value.backward()
    unit_features, value = unit_features.detach(), value.detach().cpu()
    assert_close(
        value, torch.exp(-direction @ (unit_features[:32].mean(0) - unit_features[32:].mean(0)) / 4), atol=1e-4, rtol=0
    )
    gradient = -value * SIGNS[:, None] * direction / (2 * 64)
    tangent_gradient = gradient - unit_features * (gradient * unit_features).sum(1, keepdim=True)
    assert_close(features.grad.cpu(), tangent_gradient, atol=1e-5, rtol=0)


def test_literal_formula_has_no_gradient_on_separable_clusters():
    features = make_clusters(0.5).requires_grad_()
    compute_loss(features, literal=True).backward()
    assert features.grad.abs().max() < 1e-6

    small_features = 0.02 * torch.randn(64, 4)
    direction, offset = fit_reference_svm(small_features, LABELS == 0)
    assert_close(
        compute_loss(small_features, literal=True),
        torch.exp(-(SIGNS * (small_features @ direction + offset)).sum() / 2),
        atol=1e-3,
        rtol=0,
    )


def test_balanced_batch_fits_one_svm_per_identity():
    unit_features, identity, losses = normalize(torch.randn(12, 16)), torch.arange(12) // 4, []
    for is_positive in identity == torch.arange(3)[:, None]:
        direction, offset = fit_reference_svm(unit_features, is_positive)
        margins = unit_features @ direction + offset
        losses.append(torch.exp(-(margins[is_positive].mean() - margins[~is_positive].mean()) / 4))
    assert_close(compute_loss(unit_features, identity), sum(losses) / 3, atol=1e-3, rtol=0)


def test_degenerate_batches_give_zero_or_nan():
    assert compute_loss(torch.ones(64, 8)) == 0
    assert compute_loss(torch.randn(4, 8), torch.zeros(4, dtype=int)) == 0
    assert compute_loss(torch.full((64, 8), torch.nan)).isnan()
