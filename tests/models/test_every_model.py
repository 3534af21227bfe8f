"""Checks that run on every registered model, so a new model needs no edit here."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from reidzoo import build_model, list_models
from reidzoo.config.compose import compose
from reidzoo.core.batch import Batch
from reidzoo.core.samples import DatasetInfo, Modality
from reidzoo.inference.encoding import copy_for_inference
from reidzoo.losses.objective import Objective
from reidzoo.zoo.checkpoint import save_model

INFO = DatasetInfo("demo", 4, ("a", "b"), words=(("red", 5), ("coat", 4), ("a", 1)))
CAPTIONS = ["a red coat", "Red!", "a coat, and a red hat", "coat red a"]
pytestmark = pytest.mark.parametrize("name", list_models())


@pytest.fixture
def model(name, tiny_model):
    return build_model(name, dataset=INFO, **tiny_model(name))


def make_labeled_batch(model, device="cpu"):
    """Two identities, twice each, in both halves. The second half is of the model's other modality, if it has one."""
    rows, modality = torch.arange(8, device=device), torch.arange(8) // 4 * max(model.modalities)
    tokens = model.tokenize(CAPTIONS) if Modality.TEXT in model.modalities else None
    images = torch.randn(8 if tokens is None else 4, 3, 64, 32).to(device)
    return Batch(
        images, rows, rows % 4 // 2, rows % 2, modality, tokens, {"keypoints14": torch.rand(8, 14, 3).to(device)}
    )


def build_objective(name, model, preset="paper"):
    """Combine the terms of all stages, or for a text model those of the stages that sample pairs."""
    stages = compose({"model": {"name": name}, "preset": preset}).stages.values()
    stages = [stage for stage in stages if stage.sampler["name"] == "pairs"] or stages
    terms = {key: node for stage in stages for key, node in stage.losses.items()}
    return Objective(terms, model.output_shapes, INFO)


@pytest.mark.parametrize("preset", ["paper", "small"])
def test_recipe_gives_every_parameter_a_finite_gradient(name, model, preset, device):
    batch = make_labeled_batch(model, device)
    outputs = model.to(device).train()(batch)
    assert model.scorer or outputs["embedding"].shape == (8, model.num_features)
    sum(build_objective(name, model, preset).to(device)(outputs, batch)).backward()
    for key, parameter in model.named_parameters():
        assert not parameter.requires_grad or parameter.grad.isfinite().all(), key


def test_checkpoint_under_any_name_rebuilds_the_model(model):
    batch = make_labeled_batch(model)
    model.train()(batch)  # updates the running statistics
    save_model(model.eval(), "anything.pt")
    loaded = build_model(weights="anything.pt")
    assert (loaded.preprocessing, loaded.trained_on) == (model.preprocessing, INFO)
    assert_close(loaded(batch), model(batch), atol=0, rtol=0)


def test_fusion_and_batching_preserve_retrieval_outputs(model, device):
    def encode_rows(network, images, rows):
        poses = {"keypoints14": torch.linspace(0, 1, 5 * 42).view(5, 14, 3)[rows].to(images.device)}
        outputs = network(replace(Batch.from_images(images[rows]), extras=poses))
        return torch.cat([outputs[name].flatten(1).cpu() for name in model.retrieval_outputs if name in outputs], dim=1)

    images = torch.randn(5, 3, 64, 32)
    model.train()(make_labeled_batch(model))
    expected = torch.cat([encode_rows(model.eval(), images, [row]) for row in range(5)])
    fused = encode_rows(copy_for_inference(model).to(device), images.to(device), slice(None))
    assert_close(fused, expected, atol=1e-4 if device == "cpu" else 2e-2, rtol=1e-3)
