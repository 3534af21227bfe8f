"""The transformer models: ViT, TransReID, GLTT and DC-Former."""

from dataclasses import replace
from functools import partial

import pytest
import timm
import torch
from timm.models.vision_transformer import Block
from torch.testing import assert_close

from reidzoo import ReidError, build_model
from reidzoo.config.compose import compose
from reidzoo.core.batch import Batch
from reidzoo.core.samples import DatasetInfo
from reidzoo.models.gltt import compute_patch_scores
from reidzoo.models.transreid import compute_jigsaw_groups
from reidzoo.zoo.build import create_model

INFO = DatasetInfo("demo", 4, ("a", "b", "c"))


def build_tiny_model(name, **options):
    torch.manual_seed(0)
    return build_model(
        name, dataset=INFO, **{"backbone": "test_vit", "pretrained": False, "image_size": [64, 32], **options}
    )


def make_camera_batch(*cameras):
    images = torch.randn(1, 3, 64, 32, generator=torch.Generator().manual_seed(0)).expand(len(cameras), -1, -1, -1)
    return replace(Batch.from_images(images), camera=torch.tensor(cameras))


@pytest.mark.parametrize(("stride", "patch_count"), [(16, 128), (12, 210)])
def test_patch_count(stride, patch_count):
    assert build_tiny_model("vit", image_size=[256, 128], stride=stride).backbone.positions.shape[1] == 1 + patch_count


@pytest.mark.parametrize("backbone", ["vit_tiny_patch16_224", "deit3_small_patch16_224"])
def test_class_token_matches_timm_at_the_pretrained_size(backbone, monkeypatch):
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, depth=2))
    model = build_tiny_model("vit", backbone=backbone, image_size=[224, 224])
    torch.manual_seed(0)
    reference, images = timm.create_model(backbone, num_classes=0).eval(), torch.randn(2, 3, 224, 224)
    assert_close(model(images)["embedding"], reference.forward_features(images)[:, 0], atol=1e-4, rtol=1e-4)


def test_camera_changes_the_embedding_unless_sie_weight_is_zero():
    by_camera = build_tiny_model("transreid")(make_camera_batch(0, 1))["embedding"]
    assert not torch.allclose(*by_camera, atol=1e-3)
    assert_close(*build_tiny_model("transreid", sie_weight=0)(make_camera_batch(0, 1))["embedding"])


def test_unknown_camera_gets_the_mean_embedding():
    model = build_tiny_model("transreid")
    model.backbone.cameras.data[0] = model.backbone.cameras[1:].mean(0)
    assert_close(*model(make_camera_batch(0, -1))["embedding"])


@pytest.mark.parametrize(
    ("target", "new_indices", "old_indices"),
    [
        (DatasetInfo("demo", 9, ("b", "z")), (0, 1), (1, -1)),
        (DatasetInfo("other", 9, ("a",)), (0,), (-1,)),
        (DatasetInfo("other", 9), (-1,), (-1,)),
    ],
)
def test_adapt_to_dataset_preserves_features(target, new_indices, old_indices):
    model = build_tiny_model("gltt")
    expected = model(make_camera_batch(*old_indices))["embedding"]
    model.adapt_to_dataset(target)
    assert_close(model(make_camera_batch(*new_indices))["embedding"], expected, atol=1e-4, rtol=1e-4)


def test_jigsaw_groups():
    assert compute_jigsaw_groups(8, 5).tolist() == [[4, 0], [5, 1], [6, 2], [7, 3]]
    groups = compute_jigsaw_groups(210, 5)
    assert groups.shape == (4, 52)
    assert set(range(210)) - set(groups.flatten().tolist()) == {3, 108}


@pytest.mark.parametrize("name", ["transreid", "gltt"])
def test_local_head_starts_as_an_independent_copy(name):
    model = build_tiny_model(name)
    for copy, original in zip(model.local_head.parameters(), model.backbone.head.parameters(), strict=True):
        assert torch.equal(copy, original)
        assert copy.data_ptr() != original.data_ptr()


def test_gltt_with_one_token_and_no_local_branch_is_the_baseline():
    gltt, baseline = build_tiny_model("gltt", tokens=1, ltt=False), build_tiny_model("vit", sie=True, stride=12)
    assert_close(gltt(make_camera_batch(0, 2))["embedding"], baseline(make_camera_batch(0, 2))["embedding"])


def test_dcformer_starts_equal_tokens_at_new_positions():
    backbone, baseline = build_tiny_model("dcformer").backbone, build_tiny_model("vit", stride=12).backbone
    assert torch.equal(backbone.class_token, baseline.class_token.expand(1, 2, -1))
    assert torch.equal(backbone.positions[:, 2:], baseline.positions[:, 1:])
    first, second = backbone.positions[0, :2].detach()
    assert (first - second).std() == pytest.approx(0.02 * 2**0.5, rel=0.3)
    assert build_tiny_model("dcformer").num_features == 2 * backbone.embedding_dim


@pytest.mark.parametrize(
    ("name", "dataset", "learning_rate", "batch_size"),
    [
        ("vit", "veri776", 0.008, 64),
        ("vit", "vehicleid", 0.04, 224),
        ("transreid", "veri776", 0.01, 64),
        ("transreid", "vehicleid", 0.045, 256),
    ],
)
def test_vehicle_recipes_match_the_authors_configs(name, dataset, learning_rate, batch_size):
    config = compose({"model": {"name": name}, "dataset": {"name": dataset}})
    assert (config.stages["main"].optimizer.lr, config.train.batch_size) == (learning_rate, batch_size)


def test_gltt_keeping_every_patch_repeats_its_global_feature():
    features = build_tiny_model("gltt", tokens=1, keep=1)(make_camera_batch(0))["features"]
    assert_close(features[:, 0], features[:, 1])


def test_log_sum_ranks_patches_as_the_product_does():
    attention = torch.randn(11, 4, 3, 213).softmax(-1)[..., 3:]
    assert torch.equal(
        compute_patch_scores(attention, "mul").topk(52).indices, attention.double().prod(0).topk(52).indices
    )


@pytest.mark.parametrize(
    ("layers", "blocks"), [("all", [0, 1, 2, 3, 4]), ("last", [4]), ("all_but_last", [0, 1, 2, 3])]
)
@pytest.mark.parametrize(("fuse", "combine"), [("mul", torch.prod), ("avg", torch.mean), ("max", torch.amax)])
def test_gltt_matches_a_loop_over_timm_blocks(fuse, combine, layers, blocks):
    model, image = build_tiny_model("gltt", fuse=fuse, layers=layers, sie=False, keep=0.4), torch.randn(1, 3, 64, 32)
    backbone, maps = model.backbone, []
    for parameter in (*model.local_head.parameters(), *(block.attn.qkv.weight for block in backbone.blocks)):
        parameter.data += 0.1 * torch.randn_like(parameter)
    x = torch.cat([backbone.class_token, backbone.patches(image).flatten(2).mT], dim=1) + backbone.positions
    for block in backbone.blocks:
        block.attn.fused_attn = False
        block.attn.attn_drop.register_forward_hook(lambda _, __, weights: maps.append(weights[0].mean(0)[:3, 3:]))
        x = Block.forward(block, x)  # timm's own formula, on the same layers
    scores = combine(torch.stack(maps).double()[blocks], 0)

    expected = list(backbone.head.norm(backbone.head.block(x))[0, :3])
    for token in range(3):
        sequence = x[:, [token, *(3 + scores[token].argsort(descending=True)[:4]).tolist()]]
        expected.append(model.local_head.norm(model.local_head.block(sequence))[0, 0])
    assert_close(model(image)["embedding"][0], torch.cat(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["vit", "transreid", "gltt"])
def test_checkpoint_positions_are_resampled_to_a_transposed_grid(name):
    model = build_tiny_model(name, stride=16)
    token_count = model.backbone.class_token_count
    model.backbone.positions.data[0, token_count:] = torch.arange(4.0).repeat_interleave(2)[:, None]  # the row's index
    positions = build_model(weights=model.save_pretrained("saved"), image_size=[32, 64]).backbone.positions.detach()
    assert_close(positions[0, :token_count], model.backbone.positions.detach()[0, :token_count])
    assert positions[0, token_count:, 0].tolist() == [0.5] * 4 + [2.5] * 4


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("vit", {"image_size": [72, 32]}, r"Use model.image_size=\[64,32\]"),
        ("vit", {"stride": 20}, "skips pixels"),
        ("bot", {"backbone": "test_convnext", "image_size": [66, 32]}, "patches of 4"),
    ],
)
def test_patches_that_lose_pixels_are_rejected(name, options, message):
    with pytest.raises(ReidError, match=message):
        build_tiny_model(name, **options)


def test_checkpoint_with_untiled_patches_opens_only_at_its_stored_size():
    node = build_tiny_model("vit").options.model_dump() | {"name": "vit", "image_size": [72, 32]}
    directory = create_model(node, INFO).save_pretrained("saved")
    assert build_model(weights=directory).preprocessing.size == (72, 32)
    with pytest.raises(ReidError, match="do not tile"):
        build_model(weights=directory, image_size=[88, 32])


def test_gle_rejects_a_transposed_input_size():
    directory = build_tiny_model("gle", backbone="test_resnet", gfa=False).save_pretrained("saved")
    with pytest.raises(ReidError, match=r"sized for model.image_size=\[64, 32\]"):
        build_model(weights=directory, image_size=[32, 64])
