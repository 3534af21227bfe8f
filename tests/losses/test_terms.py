"""The registered terms: their options, head weights, stored keys and use in recipes."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy, relu
from torch.testing import assert_close

from reidzoo import ReidError, build_model, losses
from reidzoo.config.compose import compose
from reidzoo.core.batch import Batch, EpochState, OutputShape
from reidzoo.core.registry import LOSSES
from reidzoo.core.samples import DatasetInfo
from reidzoo.losses.objective import Objective

LABELS = torch.tensor([4, 4, 0, 0, 2, 2] * 2)
BATCH = replace(Batch.from_images(torch.randn(12, 3, 64, 32)), identity=LABELS, modality=torch.arange(12) // 6)
TEXT_BATCH = replace(Batch.from_images(BATCH.images[:6]), identity=LABELS)
HEAD_WEIGHTS, INFO = (0.5, 0.3, 0.2), DatasetInfo(identities=5, words=(("red", 1),))
SHAPES = {"x": OutputShape(6, HEAD_WEIGHTS)}


def build_term(name, **options):
    return LOSSES.build({"name": name, "input": "x", **options}, SHAPES, INFO)


@pytest.mark.parametrize(
    ("name", "options", "loss"),
    [
        ("arcface", {"margin": 0.2, "scale": 9}, losses.ArcFaceLoss(6, 5, margin=0.2, scale=9)),
        ("cosface", {"margin": 0.2, "scale": 9}, losses.CosFaceLoss(6, 5, margin=0.2, scale=9)),
        ("center", {}, losses.CenterLoss(6, 5)),
        ("circle", {"margin": 0.2, "scale": 9}, losses.CircleLoss(margin=0.2, scale=9)),
        ("cross_entropy", {"smoothing": 0.1, "bias": True}, losses.CrossEntropyLoss(6, 5, 0.1, bias=True)),
        ("instance", {"caption_weight": 0.5}, losses.InstanceLoss(6, 5, caption_weight=0.5)),
        ("supervised_contrastive", {"temperature": 0.3}, losses.SupervisedContrastiveLoss(temperature=0.3)),
        ("triplet", {"margin": 0.7}, losses.TripletLoss(margin=0.7)),
        ("triplet", {"mining": "weighted", "leak": 0.1}, losses.TripletLoss(mining="weighted", leak=0.1)),
    ],
)
def test_term_is_the_weighted_sum_of_its_loss_over_heads(name, options, loss, device):
    term, features, expected = build_term(name, **options), torch.randn(12, 3, 6), 0
    state_dict = {key: value.normal_() for key, value in term.state_dict().items()}
    for head, weight in enumerate(HEAD_WEIGHTS):
        loss.load_state_dict({key: value.chunk(3)[head] for key, value in state_dict.items()})
        expected = expected + weight * loss(features[:, head], LABELS)
    result = term.to(device)({"x": features.to(device)}, replace(BATCH, identity=LABELS.to(device)))
    actual = result[0] if name in ("cross_entropy", "triplet") else result
    assert_close(actual.cpu(), expected)


@pytest.mark.parametrize(
    ("name", "options", "compute_loss"),
    [
        ("ctr", {}, losses.ClassTokenRegularizationLoss()),
        ("orthogonal", {}, losses.OrthogonalLoss()),
        ("gfl", {"sign": -1, "normalize": False}, losses.GlobalFeatureLearningLoss(sign=-1, normalize=False)),
        ("cpm", {"margin": 0.5}, lambda features: losses.CenterGuidedPairMiningLoss(margin=0.5)(features, LABELS)),
    ],
)
def test_term_across_heads_equals_its_loss(name, options, compute_loss, device):
    term, features = build_term(name, **options).to(device), torch.randn(12, 3, 6)
    actual = term({"x": features.to(device)}, replace(BATCH, identity=LABELS.to(device)))
    assert_close(actual.cpu(), compute_loss(features))


def test_match_and_part_identity_terms_equal_their_losses():
    logits, features, part_term = torch.randn(6, 4), torch.randn(12, 3, 6), build_term("part_identity")
    assert_close(build_term("match")({"x": logits}, TEXT_BATCH), losses.MatchLoss()(logits, LABELS[:6]))
    assert_close(part_term({"x": features}, BATCH), part_term.loss(features))


def test_ranking_term_averages_negatives_during_ease_in():
    scores, term = torch.rand(3, 6, 6), build_term("ranking", margin=0.2, negatives="hardest", ease_in=1)
    for epoch, negatives in enumerate(["all", "hardest"]):
        term.on_epoch_start(EpochState("", epoch, None, None))
        head_losses = torch.stack([losses.RankingLoss(0.2, negatives)(head, LABELS[:6]) for head in scores])
        assert_close(term({"x": scores}, TEXT_BATCH), head_losses @ torch.tensor(HEAD_WEIGHTS))


def compute_diagnostics(objective, features):
    objective({"x": features}, BATCH, diagnostics := {})
    return {name: float(value) for name, value in diagnostics.items()}


def test_identity_term_reports_its_accuracy():
    objective = Objective({"id": {"name": "cross_entropy", "input": "x", "weight": 3}}, SHAPES, INFO)
    objective.terms[0].loss.weight.data = torch.eye(5, 6).repeat(3, 1, 1)
    predictions = LABELS[:, None].repeat(1, 3)
    predictions[:4, 0] = predictions[7, 2] = 1
    assert compute_diagnostics(objective, torch.eye(6)[predictions]) == {"id/accuracy": pytest.approx(31 / 36)}


@pytest.mark.parametrize("margin", [1.0, None])
def test_triplet_term_reports_its_active_fraction(margin):
    objective = Objective({"triplet": {"name": "triplet", "input": "x", "margin": margin}}, SHAPES, INFO)
    features, active_count = torch.randn(12, 3, 6) + 3 * torch.eye(6)[LABELS, None], 0
    for head in features.unbind(1):
        for anchor, label in zip(head, LABELS, strict=True):
            distances = (head - anchor).norm(dim=1)
            active_count += int(distances[label == LABELS].max() + (margin or 0) > distances[label != LABELS].min())
    assert 0 < active_count < 36
    assert compute_diagnostics(objective, features) == {"triplet/active_fraction": pytest.approx(active_count / 36)}


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({"loss": torch.ones(())}, "'extra' returned a dict"),
        ((torch.ones(()), {"spread": 0.5}), "'spread' of the loss term 'extra' must be a scalar tensor, got a float"),
        ((torch.ones(()), {"spread": torch.ones(2)}), r"got shape \[2\]"),
    ],
)
def test_invalid_term_result_raises_error(result, message):
    objective = Objective({"extra": {"name": "triplet", "input": "x"}}, SHAPES, INFO)
    objective.terms[0].forward = lambda outputs, batch: result
    with pytest.raises(ReidError, match=message):
        objective({}, BATCH)


def test_objective_keeps_the_keys_that_runs_store():
    nodes = [{"name": "cross_entropy", "bias": True}, {"name": "center"}, {"name": "part_identity"}]
    nodes = {str(index): node | {"input": "x"} for index, node in enumerate([*nodes, {"name": "instance"}])}
    shapes = {  # as release 0.5.0 wrote them
        "terms.0.weight": (3, 5, 6),
        "terms.0.bias": (15,),
        "terms.1.centres": (3, 5, 6),
        "terms.2.classifier.weight": (3, 6),
        "terms.2.classifier.bias": (3,),
        "terms.3.weight": (3, 5, 6),
    }
    stored, objective = {key: torch.randn(shape) for key, shape in shapes.items()}, Objective(nodes, SHAPES, INFO)
    objective.load_state_dict(stored)
    assert_close(dict(objective.state_dict()), stored)

    (later_objective := Objective(nodes, SHAPES, INFO)).copy_shared_weights(objective)
    assert list(map(id, later_objective.parameters())) == list(map(id, objective.parameters()))
    assert later_objective.terms[1].loss.centres is objective.terms[1].loss.centres


def test_gfl_term_without_fde_raises_error():
    with pytest.raises(ReidError, match=r"losses\.gfl=false"):
        LOSSES.build({"name": "gfl"}, {"embedding": OutputShape(6)}, INFO)


@pytest.mark.parametrize("preset", ["paper", "small"])
def test_gle_recipe_gives_gfl_a_gradient_comparable_to_the_triplet_loss(preset):
    nodes = compose({"model": {"name": "gle"}, "preset": preset}).stages["main"].losses
    shape = OutputShape(512, (0.2, 0.2, 0.2, 0.4), sets=(3, 1))
    objective = Objective({name: nodes[name] for name in ("triplet", "gfl")}, {"features": shape}, INFO)
    features = (1 + 0.5 * torch.randn(12, 4, 512)).requires_grad_()  # norm 25, as a pretrained ResNet's
    triplet_norm, gfl_norm = (
        torch.autograd.grad(loss, features)[0].norm() for loss in objective({"features": features}, BATCH)
    )
    assert 0.03 < gfl_norm / triplet_norm < 1


def test_gle_lambdas_weight_the_convolutional_branches_against_the_transformer(tiny_model):
    model = build_model("gle", id_share=0.7, **tiny_model("gle")).train()
    objective = Objective(compose({"model": {"name": "gle"}}).stages["main"].losses, model.output_shapes, INFO)
    classifier = torch.nn.init.normal_(objective.terms[0].loss.weight)[0]
    outputs = model(BATCH)

    def compute_losses(branches):
        labels = LABELS.repeat_interleave(len(branches))
        features, neck = (outputs[name][:, branches].flatten(0, 1) for name in ("features", "neck"))
        rows = [((features - row).norm(dim=1), labels == label) for row, label in zip(features, labels, strict=True)]
        triplet = sum(relu(distances[mask].max() - distances[~mask].min() + 0.3) for distances, mask in rows)
        return torch.stack([cross_entropy(neck @ classifier.T, labels), triplet / len(labels)])

    lambdas = torch.tensor([0.7, 0.6])
    expected = lambdas * compute_losses([0, 1, 2]) + (1 - lambdas) * compute_losses([3])
    assert_close(torch.stack(objective(outputs, BATCH)[:2]), expected, atol=1e-3, rtol=1e-4)


def test_dual_path_recipe_has_one_classifier_for_images_and_captions(tiny_model):
    model = build_model("dual_path", dataset=INFO, **tiny_model("dual_path"))
    objective = Objective(compose({"model": {"name": "dual_path"}}).stages["frozen"].losses, model.output_shapes, INFO)
    (classifier,) = (torch.nn.init.normal_(weight, std=9) for weight in objective.parameters())
    outputs = model(replace(TEXT_BATCH, tokens=model.tokenize(["red"] * 6)))
    expected = sum(cross_entropy(half @ classifier[0].T, LABELS[:6]) for half in outputs["dropped"].chunk(2))
    assert_close(objective(outputs, TEXT_BATCH)[0], expected)


@pytest.mark.parametrize("name", ["arcface", "circle", "cosface", "supervised_contrastive"])
def test_term_in_no_recipe_runs_without_reading_a_value(name):
    """A meta tensor has no values, so a synchronization or a data-dependent shape raises an error."""
    term, features = build_term(name).to("meta"), torch.empty(12, 3, 6, device="meta", requires_grad=True)
    term({"x": features}, replace(BATCH, identity=LABELS.to("meta"))).backward()
    assert term.supports_cuda_graph
    assert features.grad.shape == features.shape
