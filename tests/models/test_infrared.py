"""The visible-infrared models: AGW, DEEN and GLE."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import conv1d, normalize
from torch.testing import assert_close

from reidzoo import ReidError, build_model
from reidzoo.config.compose import compose
from reidzoo.core.batch import Batch
from reidzoo.core.samples import DatasetInfo
from reidzoo.models.agw import compute_generalized_mean
from reidzoo.models.deen import MultistageAggregation
from reidzoo.models.gle import CircularConv, GlobalAggregation, TransformerBranch
from reidzoo.models.non_local import PositionAttention, compute_linear_attention
from reidzoo.training.optimization import compute_lr_factor
from reidzoo.zoo.build import create_model

EACH_MODEL = pytest.mark.parametrize("name", ["agw", "deen", "gle"])


def test_residual_modules_start_as_the_identity():
    x, source = torch.randn(2, 16, 6, 3), torch.randn(2, 8, 12, 6)
    assert torch.equal(PositionAttention(16, 16, 1)(x), x)
    assert torch.equal(MultistageAggregation(x.shape[1:], source.shape[1:])(x, source), x)
    assert torch.equal(GlobalAggregation(x.shape[1:])(x), x)
    branch = TransformerBranch(x.shape[1:])
    assert_close(branch(x)[0], x + branch.positions.T.view(x.shape[1:]))


def test_generalized_mean_of_a_constant_is_that_constant():
    assert_close(compute_generalized_mean(torch.full((1, 2, 4, 3), 2.5)), torch.full((1, 2), 2.5))


@pytest.mark.parametrize(("row_count", "dim"), [(3, 20), (20, 3)])
def test_linear_attention_is_equal_in_both_multiplication_orders(row_count, dim):
    queries, keys, values = torch.randn(3, 2, row_count, dim)
    assert_close(compute_linear_attention(queries, keys, values), queries @ keys.mT @ values / row_count)


def test_attention_does_not_overflow_half_precision():
    large = torch.full((1, 4000, 2), 10.0, dtype=torch.float16)
    assert_close(compute_linear_attention(large, large, large), torch.full((1, 4000, 2), 2000.0))


@EACH_MODEL
def test_visible_batch_gives_the_infrared_stem_no_gradient(name, tiny_model):
    model = build_model(name, **tiny_model(name)).train()
    model(torch.randn(4, 3, 64, 32))["features"].sum().backward()
    assert [any(weight.grad is not None for weight in stem.parameters()) for stem in model.stems] == [True, False]


@EACH_MODEL
def test_modality_selects_the_stem_at_any_index(name, tiny_model):
    model, images = build_model(name, **tiny_model(name)), torch.randn(5, 3, 64, 32)
    for weight in model.stems[1].parameters():
        weight.data += torch.randn_like(weight)
    modality = torch.tensor([1, 0, 0, 1, 0])
    visible, infrared = (model(images, word)["embedding"] for word in ("visible", "infrared"))
    mixed = model(replace(Batch.from_images(images), modality=modality))["embedding"]
    assert_close(mixed, torch.where(modality[:, None] == 1, infrared, visible), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(visible, infrared, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "parameter_count", "embedding_dim"), [("deen", 41_228_832, 12288), ("gle", 66_747_424, 16384)]
)
def test_paper_parameter_count_and_shapes(name, parameter_count, embedding_dim):
    with torch.device("meta"):
        model = build_model(name, pretrained=False)
    assert (sum(weight.numel() for weight in model.parameters()), model.num_features) == (
        parameter_count,
        embedding_dim,
    )
    assert model.map_shapes == [(64, 96, 36), (256, 96, 36), (512, 48, 18), (1024, 24, 9), (2048, 24, 9)]


@pytest.mark.parametrize(("neck_weight", "weights"), [(0.5, (1, 1)), (0.9, (0.2, 1.8))])
def test_embedding_dot_product_is_the_sum_over_branches(neck_weight, weights, tiny_model):
    outputs = build_model("deen", neck_share=neck_weight, **tiny_model("deen"))(torch.randn(2, 3, 64, 32))
    expected = sum(
        weight * torch.dot(*normalize(outputs[name][:, branch]))
        for name, weight in zip(("features", "neck"), weights, strict=True)
        for branch in range(3)
    )
    assert_close(torch.dot(*outputs["embedding"]), expected)


@pytest.mark.parametrize("length", [8, 9])
def test_circular_conv_matches_conv1d_and_fft(length):
    conv, lines = CircularConv(4, length), torch.randn(4, 5, length)
    coded = (lines + conv.code[:, None]).transpose(0, 1)
    extended = conv1d(torch.cat([coded, coded[..., :-1]], dim=2), conv.kernel[:, None], groups=4)
    fourier = torch.fft.irfft(torch.fft.rfft(coded) * torch.fft.rfft(conv.kernel).conj(), n=length)
    assert_close(conv(lines).transpose(0, 1), extended)
    assert_close(conv(lines).transpose(0, 1), fourier)


def test_gfa_convolves_half_its_channels_along_rows_and_half_along_columns():
    gfa, x = GlobalAggregation((6, 4, 3), residual=False), torch.randn(2, 6, 4, 3)
    rows, columns = gfa.rows, gfa.columns
    horizontal = sum(rows.kernel[:, j, None, None] * (x[:, :3] + rows.code[:, None]).roll(-j, 3) for j in range(3))
    vertical = sum(
        columns.kernel[:, j, None, None] * (x[:, 3:] + columns.code[..., None]).roll(-j, 2) for j in range(4)
    )
    assert_close(gfa(x), torch.cat([horizontal, vertical], dim=1))

    rows.code.data.zero_()
    columns.code.data.zero_()
    assert_close(gfa(x.roll((1, 2), (2, 3))), gfa(x).roll((1, 2), (2, 3)))
    with pytest.raises(ReidError, match="image_size"):
        gfa(x.mT)


@pytest.mark.parametrize(
    ("name", "options", "branch_count"),
    [
        ("deen", {"dee": False}, 1),
        ("deen", {"mfa": False, "short_trunk": True}, 3),
        ("gle", {"fde": False}, 1),
        ("gle", {"gfa": False, "mfa": False}, 4),
        ("gle", {"gfa_residual": False, "short_trunk": True}, 4),
    ],
)
def test_options_set_the_branch_count(name, options, branch_count, tiny_model):
    model = build_model(name, **options, **tiny_model(name))
    outputs = model(torch.randn(2, 3, 64, 32))
    assert outputs["features"].shape == (2, branch_count, model.feature_dim)
    assert outputs["embedding"].shape == (2, model.num_features)


@pytest.mark.parametrize(
    ("name", "learning_rates"),
    [
        ("agw", {0: 0.01, 4: 0.05, 9: 0.1, 19: 0.1, 20: 0.01, 50: 0.001}),
        ("deen", {0: 0.01, 20: 0.01, 79: 0.01, 80: 0.001, 149: 0.001}),
        ("gle", {0: 0.01, 10: 0.1, 20: 0.01, 80: 0.001, 120: 0.0005}),
    ],
)
def test_learning_rates_match_the_papers(name, learning_rates):
    stage = compose({"model": {"name": name}}).stages["main"]
    head_learning_rate = stage.optimizer.lr * stage.optimizer.lr_factors["losses"]
    assert {
        epoch: head_learning_rate * compute_lr_factor(stage.schedule, epoch / stage.epochs, stage.epochs)
        for epoch in learning_rates
    } == pytest.approx(learning_rates)


def test_recipes_depend_on_the_dataset():
    def compose_config(name, dataset, **model):
        return compose({"model": {"name": name, **model}, "dataset": {"name": dataset}})

    assert [compose_config("gle", name).augment["erase"]["area"] for name in ("sysu", "llcm")] == [
        [0.2, 0.8],
        [0.02, 0.4],
    ]
    assert [compose_config(name, "regdb").model["short_trunk"] for name in ("deen", "gle")] == [True, True]
    assert not compose_config("deen", "regdb", short_trunk=False).model["short_trunk"]


def test_gle_on_regdb_has_two_mfa_and_gfa_blocks(tiny_model):
    node = compose({"model": {"name": "gle", **tiny_model("gle")}, "dataset": {"name": "regdb"}}).model
    model = create_model(node, DatasetInfo())
    assert (len(model.stages), len(model.mfa), len(model.gfa)) == (3, 2, 2)
