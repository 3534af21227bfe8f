"""Each loss against a slow loop over its formula and against pytorch-metric-learning, in value and gradient."""

import math
from functools import partial
from itertools import combinations, product

import pytest
import torch
from torch import dist
from torch.nn.functional import logsigmoid, normalize, relu, softplus
from torch.testing import assert_close

from reidzoo import losses

LABELS = [0, 0, 0, 2, 2, 3, 4, 4]  # identity 3 has no positive, and identity 1 is absent
PAIRED_LABELS = [4, 4, 0, 0, 2, 2] * 2  # visible, then infrared
CAPTION_LABELS = [0, 0, 1, 2, 0]
DIM, CLASS_COUNT = 6, 5


def make_features(*shape, scale=1):
    return (scale * torch.randn(*shape, dtype=torch.float64)).requires_grad_()


def randomize_parameters(loss):
    for parameter in loss.double().parameters():
        torch.nn.init.normal_(parameter)
    return loss


def assert_equal_with_gradients(actual, expected, *inputs):
    assert_close(actual, expected, atol=1e-5, rtol=1e-6)
    actual_gradients, expected_gradients = (torch.autograd.grad(value, inputs) for value in (actual, expected))
    assert all(gradient.any() for gradient in expected_gradients)
    assert_close(actual_gradients, expected_gradients, atol=1e-5, rtol=1e-6)


def compute_mean(values):
    values = list(values)
    return sum(values) / len(values)


def compute_cosine(first, second):
    return first @ second / (first.norm() * second.norm())


def iterate_anchors(features, labels):
    """Yield each anchor, its positives (without itself) and its negatives."""
    for index, label in enumerate(labels):
        positives = [features[other] for other in range(len(labels)) if other != index and labels[other] == label]
        yield features[index], positives, [features[other] for other in range(len(labels)) if labels[other] != label]


def compute_triplet(loss, features, labels):
    values = []
    for anchor, positives, negatives in iterate_anchors(features, labels):
        near = torch.stack([anchor.new_zeros(()), *(dist(anchor, positive) for positive in positives)])
        far = torch.stack([dist(anchor, negative) for negative in negatives])
        difference = near.max() - far.min()
        if loss.mining == "weighted":
            near_weights, far_weights = (near - near.max()).exp(), (-far).exp()
            difference = near @ near_weights / (near_weights.sum() + loss.positive_leak)
            difference = difference - far @ far_weights / (far_weights.sum() + loss.leak)
        values.append((1 + difference.exp()).log() if loss.margin is None else relu(difference + loss.margin))
    return compute_mean(values)


def compute_circle(loss, features, labels):
    values, margin = [], loss.margin
    for anchor, positives, negatives in iterate_anchors(features, labels):
        total = 0
        for positive, negative in product(positives, negatives):
            s_p, s_n = compute_cosine(anchor, positive), compute_cosine(anchor, negative)
            alpha_p, alpha_n = max(0, 1 + margin - s_p.item()), max(0, s_n.item() + margin)
            total = total + (loss.scale * (alpha_n * (s_n - margin) - alpha_p * (s_p - 1 + margin))).exp()
        values += [(1 + total).log()] if positives else []
    return compute_mean(values)


def compute_supervised_contrastive(loss, features, labels):
    values = []
    for anchor, positives, negatives in iterate_anchors(features, labels):
        weights = [(compute_cosine(anchor, other) / loss.temperature).exp() for other in (*positives, *negatives)]
        if positives:
            values.append(compute_mean(-(weight / sum(weights)).log() for weight in weights[: len(positives)]))
    return compute_mean(values)


def compute_margin_softmax(loss, features, labels):
    values, margin = [], loss.margin
    for feature, label in zip(features, labels, strict=True):
        cosines = [compute_cosine(feature, weight) for weight in loss.weight]
        if isinstance(loss, losses.CosFaceLoss):
            cosines[label] = cosines[label] - margin
        elif (angle := cosines[label].acos()) + margin <= math.pi:
            cosines[label] = (angle + margin).cos()
        else:
            cosines[label] = cosines[label] - margin * math.sin(margin)
        weights = [(loss.scale * cosine).exp() for cosine in cosines]
        values.append(-(weights[label] / sum(weights)).log())
    return compute_mean(values)


def compute_cross_entropy(loss, features, labels):
    values, smoothing = [], loss.label_smoothing
    for feature, label in zip(features, labels, strict=True):
        weights = (loss.weight[0] @ feature + (0 if loss.bias is None else loss.bias)).exp()
        log_probabilities = (weights / weights.sum()).log()
        values.append(-(1 - smoothing) * log_probabilities[label] - smoothing * log_probabilities.mean())
    return compute_mean(values)


def compute_instance(loss, features, labels):
    image_loss = compute_cross_entropy(loss, features[:4], labels[:4])
    return image_loss + loss.caption_weight * compute_cross_entropy(loss, features[4:], labels[4:])


@pytest.mark.parametrize(
    ("build_loss", "compute_reference"),
    [
        (losses.TripletLoss, compute_triplet),
        (partial(losses.TripletLoss, margin=None), compute_triplet),
        (partial(losses.TripletLoss, None, "weighted"), compute_triplet),
        (partial(losses.TripletLoss, None, "weighted", leak=0.05, positive_leak=0.1), compute_triplet),
        (losses.CircleLoss, compute_circle),
        (partial(losses.CircleLoss, margin=0.25, scale=2), compute_circle),
        (losses.SupervisedContrastiveLoss, compute_supervised_contrastive),
        (partial(losses.ArcFaceLoss, DIM, CLASS_COUNT), compute_margin_softmax),
        (partial(losses.ArcFaceLoss, DIM, CLASS_COUNT, margin=1.5, scale=4), compute_margin_softmax),  # exceeds pi
        (partial(losses.CosFaceLoss, DIM, CLASS_COUNT), compute_margin_softmax),
        (partial(losses.CrossEntropyLoss, DIM, CLASS_COUNT), compute_cross_entropy),
        (partial(losses.CrossEntropyLoss, DIM, CLASS_COUNT, label_smoothing=0.1, bias=True), compute_cross_entropy),
        (partial(losses.InstanceLoss, DIM, CLASS_COUNT, caption_weight=0.5), compute_instance),
    ],
)
def test_embedding_loss_matches_loop(build_loss, compute_reference):
    loss, features = randomize_parameters(build_loss()), make_features(8, DIM)
    actual, expected = loss(features, torch.tensor(LABELS)), compute_reference(loss, features, LABELS)
    assert_equal_with_gradients(actual, expected, features, *loss.parameters())


@pytest.mark.parametrize("name", ["triplet", "circle", "supervised_contrastive", "arcface", "cosface"])
def test_loss_matches_pytorch_metric_learning(name):
    pytest.importorskip("pytorch_metric_learning")
    from pytorch_metric_learning import distances, miners, reducers
    from pytorch_metric_learning import losses as reference_losses

    features, labels, mined = make_features(8, DIM), torch.tensor(LABELS), None
    distance = distances.LpDistance(normalize_embeddings=False)
    loss, reference = {
        "triplet": (
            losses.TripletLoss(0.3),
            reference_losses.TripletMarginLoss(0.3, distance=distance, reducer=reducers.MeanReducer()),
        ),
        "circle": (losses.CircleLoss(), reference_losses.CircleLoss()),
        "supervised_contrastive": (losses.SupervisedContrastiveLoss(), reference_losses.SupConLoss()),
        "arcface": (losses.ArcFaceLoss(DIM, CLASS_COUNT), reference_losses.ArcFaceLoss(CLASS_COUNT, DIM)),
        "cosface": (losses.CosFaceLoss(DIM, CLASS_COUNT), reference_losses.CosFaceLoss(CLASS_COUNT, DIM)),
    }[name]
    for parameter, reference_parameter in zip(loss.double().parameters(), reference.double().parameters(), strict=True):
        parameter.data = reference_parameter.data if reference_parameter.shape[1] == DIM else reference_parameter.data.T
    if name == "triplet":
        labels = torch.arange(8) // 2  # its miner drops an anchor without a positive, and TripletLoss does not
        mined = miners.BatchHardMiner(distance=distance)(features, labels)
    assert_equal_with_gradients(loss(features, labels), reference(features, labels, mined), features)


def test_weighted_triplet_keeps_its_weights_at_large_distances():
    features, labels = make_features(8, DIM, scale=1e5), torch.tensor(LABELS)
    assert_close(losses.TripletLoss(mining="weighted")(features, labels), losses.TripletLoss()(features, labels))


def test_center_loss_matches_loop_and_takes_one_sgd_step():
    loss, features = losses.CenterLoss(DIM, CLASS_COUNT, learning_rate=0.3).double(), make_features(8, DIM)
    centers = loss.centres[0].clone().requires_grad_()
    expected = compute_mean(dist(features[row], centers[label]) ** 2 for row, label in enumerate(LABELS))
    updated_centers = centers - 0.3 * torch.autograd.grad(expected, centers, retain_graph=True)[0]
    assert_equal_with_gradients(loss(features, torch.tensor(LABELS)), expected, features)
    loss.eval()(features, torch.tensor(LABELS))
    assert_close(loss.centres[0], updated_centers)


def test_class_token_regularization_matches_loop():
    loss, tokens = losses.ClassTokenRegularizationLoss(), make_features(4, 2, 3, DIM)
    pairs = (pair for group in tokens.flatten(0, 1) for pair in combinations(group, 2))
    assert_equal_with_gradients(loss(tokens), compute_mean(compute_cosine(*pair).abs() for pair in pairs), tokens)
    assert loss(tokens[:, :, :1]) == 0


def test_center_guided_pair_mining_matches_loop():
    features, expected = make_features(12, 3, DIM), 0
    centers = features.view(2, 3, 2, 3, DIM).mean(2)  # [modality, identity, branch, dim]
    for branch, modality, i in product((1, 2), (0, 1), range(3)):
        original, generated = centers[modality, :, 0], centers[modality, :, branch]
        target = dist(centers[1 - modality, i, 0], generated[i]) + 0.2
        value = relu(target - dist(original[i], generated[i]).detach())
        for points in (generated, original):
            value = value + relu(target - min(dist(points[i], points[j]) for j in range(3) if j != i)) / 2
        expected = expected + value / 6
    loss, labels = losses.CenterGuidedPairMiningLoss(margin=0.2), torch.tensor(PAIRED_LABELS)
    assert_equal_with_gradients(loss(features, labels), expected, features)
    assert loss(features[:, :1], labels) == 0


def test_orthogonal_loss_matches_loop():
    loss, features = losses.OrthogonalLoss(), make_features(12, 3, DIM)
    assert_equal_with_gradients(loss(features), compute_mean(row[1] @ row[2] / 3 for row in features), features)
    assert loss(features[:, :1]) == 0


@pytest.mark.parametrize("options", [{}, {"normalize": False}, {"sign": -1}, {"reduction": "mean"}, {"detach": False}])
def test_global_feature_learning_matches_loop(options):
    loss, features = losses.GlobalFeatureLearningLoss(**options), make_features(12, 4, DIM)
    points = normalize(features, dim=2) if loss.normalize else features

    def compute_divergence(*pair):
        rows = [[(loss.sign * (x - x[i]).norm(dim=1)).softmax(0) for x in pair] for i in range(6)]
        return sum((p * (p / q).log()).sum() for p, q in rows) / (6 if loss.reduction == "mean" else 1)

    visible, infrared = points[:, 0].chunk(2)
    guides = (points[:, 3].detach() if loss.detach else points[:, 3]).chunk(2)
    pairs = (visible, guides[0]), (infrared, guides[1]), (visible, infrared)
    assert_equal_with_gradients(loss(features), sum(compute_divergence(*pair) for pair in pairs), features)


def compute_ranking(scores, reduce_negatives):
    return sum(
        reduce_negatives([relu(0.2 - s[i, i] + s[i, j]) for j in range(5) if CAPTION_LABELS[j] != CAPTION_LABELS[i]])
        / 5
        for s in (scores, scores.T)
        for i in range(5)
    )


@pytest.mark.parametrize(("negatives", "reduce_negatives"), [("all", compute_mean), ("hardest", max)])
def test_ranking_matches_loop(negatives, reduce_negatives):
    scores = make_features(5, 5)
    actual = losses.RankingLoss(0.2, negatives)(scores, torch.tensor(CAPTION_LABELS))
    assert_equal_with_gradients(actual, compute_ranking(scores, reduce_negatives), scores)


def test_ranking_samples_random_negatives_uniformly():
    scores, labels = torch.rand(5, 5), torch.tensor(CAPTION_LABELS)
    samples = losses.RankingLoss(0.2).compute_head_losses(scores.expand(4000, 5, 5), labels)
    standard_error = float(samples.std()) / len(samples) ** 0.5
    assert 0 < standard_error < 0.01
    assert float(samples.mean()) == pytest.approx(float(compute_ranking(scores, compute_mean)), abs=4 * standard_error)


def test_match_loss_excludes_other_images_of_the_same_identity():
    logits, labels = make_features(5, 4), CAPTION_LABELS
    negatives = [-logits[i, k] for i in range(5) for k in (1, 2, 3) if labels[(i + k) % 5] != labels[i]]
    expected = -logsigmoid(torch.stack([*logits[:, 0], *negatives])).mean()
    assert_equal_with_gradients(losses.MatchLoss()(logits, torch.tensor(labels)), expected, logits)


def test_part_identity_matches_loop():
    loss, features = losses.PartIdentityLoss(DIM, part_count=3).double(), make_features(5, 3, DIM)
    expected = compute_mean(-loss.classifier(row[part]).softmax(0)[part].log() for row in features for part in range(3))
    assert_equal_with_gradients(loss(features), expected, features, *loss.parameters())


def test_soft_margin_triplet_without_positives_uses_distance_zero():
    features = torch.tensor([[0.0, 0.0], [3.0, 4.0]])
    assert_close(losses.TripletLoss(margin=None)(features, torch.arange(2)), softplus(torch.tensor(-5.0)))
