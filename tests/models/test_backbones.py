"""Pretrained weights for timm backbones: file formats, key layouts and the fallback download."""

from argparse import Namespace

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch.nn import functional
from torch.testing import assert_close

from reidzoo import ReidError
from reidzoo.models.backbones import timm_backbone

ORIGINAL_VIT = "vit_base_patch16_224.orig_in21k_ft_in1k"
EMBEDDING_DIM, HIDDEN_DIM, HEAD_COUNT, BLOCK_COUNT = 16, 64, 2, 2
TINY_VIT = {"embed_dim": EMBEDDING_DIM, "num_heads": HEAD_COUNT, "depth": BLOCK_COUNT, "img_size": 32}


def make_transformers_state_dict():
    """Random tensors under the names that google/vit-base-patch16-224 uses."""
    dim = EMBEDDING_DIM
    weight_shapes = {"embeddings.patch_embeddings.projection": (dim, 3, 16, 16), "layernorm": (dim,)}
    for index in range(BLOCK_COUNT):
        block = {f"attention.attention.{part}": (dim, dim) for part in ("query", "key", "value")}
        block |= {"attention.output.dense": (dim, dim), "layernorm_before": (dim,), "layernorm_after": (dim,)}
        block |= {"intermediate.dense": (HIDDEN_DIM, dim), "output.dense": (dim, HIDDEN_DIM)}
        weight_shapes |= {f"encoder.layer.{index}.{name}": shape for name, shape in block.items()}
    shapes = {"embeddings.cls_token": (1, 1, dim), "embeddings.position_embeddings": (1, 5, dim)}
    for name, shape in weight_shapes.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return {name: 0.5 * torch.randn(shape) for name, shape in shapes.items()}


def compute_reference_tokens(state_dict, images):
    """The ViT forward pass on the unconverted tensors, with separate query, key and value projections."""

    def apply_linear(name, x):
        return functional.linear(x, state_dict[f"{name}.weight"], state_dict[f"{name}.bias"])

    def apply_norm(name, x):
        return functional.layer_norm(x, x.shape[2:], state_dict[f"{name}.weight"], state_dict[f"{name}.bias"], 1e-6)

    projection = (state_dict[f"embeddings.patch_embeddings.projection.{part}"] for part in ("weight", "bias"))
    patches = functional.conv2d(images, *projection, stride=16).flatten(2).transpose(1, 2)
    x = torch.cat([state_dict["embeddings.cls_token"].expand(len(images), -1, -1), patches], dim=1)
    x = x + state_dict["embeddings.position_embeddings"]
    for prefix in (f"encoder.layer.{index}" for index in range(BLOCK_COUNT)):
        normalized = apply_norm(f"{prefix}.layernorm_before", x)
        query, key, value = (
            apply_linear(f"{prefix}.attention.attention.{part}", normalized).unflatten(2, (HEAD_COUNT, -1))
            for part in ("query", "key", "value")
        )
        attention = (torch.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[3] ** 0.5).softmax(3)
        attended = torch.einsum("bhqk,bkhd->bqhd", attention, value).flatten(2)
        x = x + apply_linear(f"{prefix}.attention.output.dense", attended)
        hidden = apply_linear(f"{prefix}.intermediate.dense", apply_norm(f"{prefix}.layernorm_after", x))
        x = x + apply_linear(f"{prefix}.output.dense", functional.gelu(hidden))
    return apply_norm("layernorm", x)


def assert_matches_reference(backbone, state_dict):
    images = torch.randn(2, 3, 32, 32)
    assert_close(backbone.forward_features(images), compute_reference_tokens(state_dict, images), atol=1e-4, rtol=1e-4)


def raise_download_error(*arguments, **keywords):
    raise OSError("403 Forbidden")


@pytest.fixture(autouse=True)
def failing_downloads(monkeypatch):
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", raise_download_error)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_download_error)


@pytest.mark.parametrize(("prefix", "head"), [("vit.", "classifier.weight"), ("", "pooler.dense.weight")])
def test_transformers_layout_file_matches_reference(prefix, head, caplog):
    state_dict = make_transformers_state_dict()
    save_file({prefix + name: value for name, value in state_dict.items()} | {head: torch.ones(3, 16)}, "weights")
    backbone = timm_backbone(ORIGINAL_VIT, "weights", **TINY_VIT)
    assert_matches_reference(backbone, state_dict)
    assert "state_dict" not in backbone.pretrained_cfg
    assert not caplog.records


def test_original_vit_falls_back_to_google_repository(monkeypatch):
    save_file(state_dict := make_transformers_state_dict(), "weights")
    files = {("google/vit-base-patch16-224", "model.safetensors"): "weights"}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *arguments: files[arguments])
    backbone = timm_backbone(ORIGINAL_VIT, True, **TINY_VIT)
    assert_matches_reference(backbone, state_dict)
    assert backbone.pretrained_cfg["mean"] == backbone.pretrained_cfg["std"] == (0.5, 0.5, 0.5)
    with pytest.raises(ReidError, match="cannot get"):
        timm_backbone("vit_base_patch16_224.augreg2_in21k_ft_in1k", True, **TINY_VIT)


def test_failed_fallback_reports_download_error():
    with pytest.raises(ReidError, match=r"403 Forbidden.*model\.pretrained=FILE"):
        timm_backbone(ORIGINAL_VIT, True, **TINY_VIT)


@pytest.mark.parametrize("removed", ["encoder.layer.1.attention.attention.key.bias", "layernorm.weight"])
def test_incomplete_transformers_file_raises_error(removed):
    save_file({name: value for name, value in make_transformers_state_dict().items() if name != removed}, "weights")
    with pytest.raises(ReidError, match="does not fit"):
        timm_backbone(ORIGINAL_VIT, "weights", **TINY_VIT)


@pytest.mark.parametrize("is_zip", [False, True])
def test_training_checkpoint_loads_in_both_torch_formats(is_zip):
    expected = timm.create_model("test_resnet", num_classes=0).state_dict()
    content = {
        "state_dict": timm.create_model("test_resnet").state_dict(),
        "state_dict_ema": {f"module.{name}": value for name, value in expected.items()},
        "args": Namespace(lr=0.1),
    }
    torch.save(content, "weights.pth", _use_new_zipfile_serialization=is_zip)
    assert_close(timm_backbone("test_resnet", "weights.pth").state_dict(), expected, atol=0, rtol=0)


def test_layout_that_timm_renames_is_accepted():
    expected = timm.create_model("test_vit", num_classes=0).state_dict()
    save_file({f"visual.trunk.{name}": value for name, value in expected.items()}, "open_clip")
    assert_close(timm_backbone("test_vit", "open_clip").state_dict(), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"encoder.weight": torch.ones(2, 2)}, "missing tensors: conv1"),
        ({"fc.weight": torch.ones(2), "bn1.weight": torch.ones(1)}, "size mismatch"),
        ({"epoch": 3}, "no state_dict"),
    ],
)
def test_file_of_another_model_raises_error(content, message):
    torch.save(content, "weights.pth")
    with pytest.raises(ReidError, match=f"does not fit test_resnet.*{message}"):
        timm_backbone("test_resnet", "weights.pth")
