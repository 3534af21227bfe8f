"""The losses on half precision, degenerate batches, several heads and invalid arguments."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from reidzoo import ReidError, losses

LABELS = torch.tensor([0, 0, 1, 1] * 2)
CONSTRUCTOR_ARGUMENTS = dict.fromkeys(("ArcFaceLoss", "CosFaceLoss", "CrossEntropyLoss", "InstanceLoss"), (8, 8)) | {
    "CenterLoss": (8, 8, 0.5, 3),
    "PartIdentityLoss": (8, 3),
    "RankingLoss": (1.0, "hardest"),
}
UNLABELED = ("ClassTokenRegularizationLoss", "GlobalFeatureLearningLoss", "OrthogonalLoss", "PartIdentityLoss")
METRIC_LOSSES = [
    losses.TripletLoss(),
    losses.TripletLoss(None, "weighted"),
    losses.CircleLoss(),
    losses.SupervisedContrastiveLoss(),
]


@pytest.mark.parametrize("name", losses.__all__)
def test_loss_computes_in_float32_under_autocast(name, device):
    loss = getattr(losses, name)(*CONSTRUCTOR_ARGUMENTS.get(name, ())).to(device).eval()
    shape = (8, 8) if name in ("RankingLoss", "MatchLoss") else (8, 3, 8)
    features, labels = (30 * torch.randn(shape)).to(device, torch.bfloat16), LABELS.to(device)
    arguments = () if name in UNLABELED else (labels,)
    expected = loss(features.float(), *arguments)
    with torch.autocast(device, torch.bfloat16):
        assert_close(loss(features, *arguments), expected, atol=0, rtol=0)
    assert loss.train().bfloat16()(features, *arguments).dtype == torch.float32


@pytest.mark.parametrize("loss", METRIC_LOSSES)
@pytest.mark.parametrize("labels", [[0], [0] * 4, [0, 1, 2, 3], [0, 0, 1, 1]])
@pytest.mark.parametrize("fill", [torch.randn, torch.ones])
def test_metric_loss_is_finite_on_degenerate_batches(loss, labels, fill):
    features = fill(len(labels), 8).requires_grad_()
    (value := loss(features, torch.tensor(labels))).backward()
    assert value.isfinite()
    assert features.grad.isfinite().all()


def test_metric_loss_is_zero_without_the_pairs_that_it_needs():
    features, one_identity, no_positives = torch.randn(4, 8), torch.zeros(4, dtype=int), torch.arange(4)
    assert [float(loss(features, one_identity)) for loss in METRIC_LOSSES[:3]] == [0, 0, 0]
    assert [float(loss(features, no_positives)) for loss in METRIC_LOSSES[2:]] == [0, 0]


@pytest.mark.parametrize("sign", [1, -1])
def test_arcface_gradient_is_finite_at_angles_zero_and_pi(sign):
    loss = losses.ArcFaceLoss(4, 4)
    loss.weight.data, features = torch.eye(4), (sign * torch.eye(4)).requires_grad_()
    loss(features, torch.arange(4)).backward()
    assert features.grad.isfinite().all()
    assert loss.weight.grad.isfinite().all()


@pytest.mark.parametrize("loss_class", [losses.ArcFaceLoss, partial(losses.CrossEntropyLoss, init_std=1)])
@pytest.mark.parametrize("head_count", [1, 3])
def test_several_heads_give_the_mean_of_their_losses(loss_class, head_count):
    loss, single_head_loss, features = loss_class(8, 2, head_count=head_count), loss_class(8, 2), torch.randn(8, 3, 8)
    head_losses = []
    for head, weight in enumerate(deepcopy(loss.weight).data.view(-1, 2, 8).expand(3, 2, 8)):
        single_head_loss.weight.data.copy_(weight)
        head_losses.append(single_head_loss(features[:, head], LABELS))
    assert_close(loss(features, LABELS.int()), sum(head_losses) / 3)


FEATURES = torch.ones(8, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: losses.TripletLoss()({"embedding": FEATURES}, LABELS), r'got dict.*outputs\["embedding"\]'),
        (lambda: losses.TripletLoss()(FEATURES[0], LABELS), r"\[batch, dim\] or \[batch, heads, dim\], got \[4\]"),
        (lambda: losses.TripletLoss()(FEATURES[:0], LABELS[:0]), "non-empty"),
        (lambda: losses.TripletLoss()(FEATURES, LABELS[:, None]), r"shape \[8\] on cpu, got \[8, 1\]"),
        (lambda: losses.CircleLoss()(FEATURES, LABELS.float()), "integer tensor.*float32"),
        (lambda: losses.CircleLoss()(FEATURES, LABELS.tolist()), "got list"),
        (lambda: losses.ArcFaceLoss(2, 4)(FEATURES, LABELS), "has embedding_dim=2.*need embedding_dim=4"),
        (lambda: losses.CosFaceLoss(4, 2)(FEATURES, LABELS + 1), "from 0 to 1, got 1 to 2"),
        (lambda: losses.CenterLoss(4, 2)(FEATURES, LABELS - 1), "from 0 to 1, got -1 to 0"),
        (lambda: losses.CenterLoss(2, 2)(FEATURES.view(8, 2, 2), LABELS), "head_count=1.*2 heads"),
        (lambda: losses.InstanceLoss(4, 2)(FEATURES[:7], LABELS[:7]), "even number of rows"),
        (lambda: losses.CenterGuidedPairMiningLoss()(FEATURES, torch.arange(8)), "CrossModalSampler"),
        (lambda: losses.GlobalFeatureLearningLoss()(FEATURES), "2 or more branches"),
        (lambda: losses.RankingLoss()(FEATURES, LABELS), "as many captions as images"),
        (lambda: losses.PartIdentityLoss(4, 6)(FEATURES), r"\[batch, 6, 4\], got \[8, 4\]"),
        (lambda: losses.ArcFaceLoss(4, 2, margin=28.6), "radians"),
        (lambda: losses.ArcFaceLoss(4, 0), "class_count must be greater than 0"),
        (lambda: losses.SupervisedContrastiveLoss(0), "temperature must be greater than 0"),
        (lambda: losses.TripletLoss(mining="hard"), "'hardest' or 'weighted', got 'hard'"),
    ],
)
def test_invalid_input_raises_error(call, message):
    with pytest.raises(ReidError, match=message):
        call()
