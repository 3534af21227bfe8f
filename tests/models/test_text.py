"""The text-to-image models: tokenization, GNA-RNN, Dual-Path and GALM."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import cosine_similarity, nn
from torch.nn.functional import normalize
from torch.testing import assert_close

from reidzoo import ReidError, build_model
from reidzoo.config.compose import compose
from reidzoo.core.batch import Batch
from reidzoo.core.samples import DatasetInfo
from reidzoo.core.text import split_words
from reidzoo.losses.objective import Objective
from reidzoo.models.dual_path import TextBlock, shift_tokens
from reidzoo.models.galm import compute_bi_local_scores, compute_uni_local_scores
from reidzoo.models.phrases import extract_noun_phrases
from reidzoo.models.pose_maps import render_confidence_maps
from reidzoo.training.optimization import build_optimizer

WORDS = "a man in red coat and blue cafe t shirt mans".split()  # noqa: SIM905
INFO = DatasetInfo("demo", 2, words=(*((word, 3) for word in WORDS), ("rare", 2)))
CAPTIONS = ["a man in a red coat", "blue", "a coat, a shirt and a blue hat in red", "red man", "man in blue and red"]
EACH_MODEL = pytest.mark.parametrize("name", ["gna_rnn", "dual_path", "galm"])


@pytest.fixture
def build_text_model(tiny_model):
    return lambda name, **options: build_model(name, dataset=INFO, **tiny_model(name) | options)


def make_batch_with_keypoints(count):
    return replace(Batch.from_images(torch.randn(count, 3, 64, 32)), extras={"keypoints14": torch.rand(count, 14, 3)})


def select_row(outputs, row):
    return {name: value[row : row + 1] for name, value in outputs.items()}


@EACH_MODEL
def test_tokenize_ignores_case_accents_and_punctuation(name, build_text_model):
    model = build_text_model(name)
    assert torch.equal(*model.tokenize(["a man's café T-shirt", "  A MAN\u2019S “Cafe\u0301” t_shirt!!"]))


@EACH_MODEL
@pytest.mark.parametrize("caption", ["zzz qqq", "红色外套", "a red coat and " * 300, "and"])
def test_unknown_words_and_long_captions_give_finite_outputs(name, caption, build_text_model):
    assert all(value.isfinite().all() for value in build_text_model(name)(caption).values())


@EACH_MODEL
@pytest.mark.parametrize("caption", ["", " \n", "?!"])
def test_empty_caption_raises_error(name, caption, build_text_model):
    with pytest.raises(ReidError, match="is empty"):
        build_text_model(name)(["a man", caption])


def test_split_words_handles_non_latin_scripts():
    assert split_words("红色 लाल \U0001d411ED") == ["红", "色", "लाल", "red"]


@EACH_MODEL
def test_incompatible_backbone_raises_error(name, build_text_model):
    with pytest.raises(ReidError, match="vit_tiny"):
        build_text_model(name, backbone="vit_tiny_patch16_224")


def test_rare_words_are_unknown_or_dropped(build_text_model):
    assert build_text_model("gna_rnn", min_count=3).tokenize(["rare man zzz"])[0, :4].tolist() == [1, 3, 1, 0]
    assert build_text_model("dual_path").tokenize(["zzz man qqq a"])[0, :3].tolist() == [3, 2, 0]


def test_adapt_to_dataset_keeps_embeddings_of_common_words(build_text_model):
    model = build_text_model("dual_path")
    red = model.words.weight[model.vocabulary["red"]].clone()
    model.adapt_to_dataset(DatasetInfo(words=(("green", 9), ("red", 2))))
    assert list(model.vocabulary) == ["green", "red"]
    assert torch.equal(model.words.weight[model.vocabulary["red"]], red)


@pytest.mark.parametrize("header", ["", "4 2\n"])
def test_word_vectors_load_from_a_text_file(header, build_text_model):
    Path("vectors.txt").write_text(f"{header}Red 1 2 \nred_coat 9 9\nred 3 4\nMAN\t-5\t6e-1\n")
    model = build_text_model("dual_path", word_width=2, word_vectors="vectors.txt")
    assert_close(model.words.weight[[model.vocabulary[w] for w in ("red", "man")]], torch.tensor([[3, 4], [-5, 0.6]]))
    assert model.lr_factors == {"words": 0.01}
    with pytest.raises(ReidError, match=r"vectors of 2 dimensions\. Set model\.word_width=2"):
        build_text_model("dual_path", word_vectors="vectors.txt")


@pytest.mark.parametrize(("word_vectors", "word_learning_rate"), [(None, 0.01), ("vectors.txt", 1e-4)])
def test_dual_path_learning_rates(word_vectors, word_learning_rate, build_text_model):
    Path("vectors.txt").write_text("red" + " 1" * 8)
    model, stage = (
        build_text_model("dual_path", word_vectors=word_vectors),
        compose({"model": {"name": "dual_path"}}).stages["main"],
    )
    objective = Objective(stage.losses, model.output_shapes, INFO)
    groups = build_optimizer(stage.optimizer, model, objective).param_groups
    learning_rates = {parameter: group["base_lr"] for group in groups for parameter in group["params"]}
    expected = {model.backbone: 2e-3, model.text_cnn: 0.01, model.image_head: 0.01, objective: 1e-3}
    for module, learning_rate in (expected | {model.words: word_learning_rate}).items():
        assert [*{learning_rates[parameter] for parameter in module.parameters()}] == pytest.approx([learning_rate])
    assert (objective.weights, stage.sampler["epoch"]) == ([1, 1], "images")


def compute_reference_states(model, caption, image):
    """Run `nn.LSTM` on each word's embedding concatenated with the image's context."""
    options = model.options
    lstm = nn.LSTM(options.word_width + options.hidden, options.hidden)
    order = torch.arange(4 * options.hidden).view(4, -1)[[0, 1, 3, 2]].flatten()
    lstm.weight_ih_l0.data = torch.cat([model.from_word.weight, model.from_image.weight], dim=1)[order]
    lstm.weight_hh_l0.data, lstm.bias_ih_l0.data = model.from_state.weight[order], model.from_word.bias[order]
    lstm.bias_hh_l0.data.zero_()
    words = model.words(caption["tokens"][0, : caption["length"][0]])
    return lstm(torch.cat([words, options.lstm_image * image["context"].expand(len(words), -1)], dim=1))[0]


def compute_reference_gna_rnn_score(model, caption, image):
    options, states = model.options, compute_reference_states(model, caption, image)
    attention = model.attention(states) if options.attention else torch.ones(len(states), 6) / 6
    assert_close(attention.sum(1), torch.ones(len(states)))
    return ((model.gate(states).sigmoid()[:, 0] if options.gates else 1) * (attention @ image["units"][0])).sum()


def compute_reference_galm_score(model, caption, image):
    options, total = model.options, cosine_similarity(caption["global"], image["global"])[0]
    if options.uni_local:
        cosines = cosine_similarity(caption["sentence"], image["regions"][0])
        weights = cosines.softmax(0)
        is_selected = (weights >= options.threshold) | (weights == weights.max())
        total = total + (cosines[is_selected].sum() / 24 if options.hard_attention else weights @ cosines)
    if options.bi_local:
        phrases = caption["phrases"][0, : caption["length"][0]]
        for part, regions in zip(image["pose"][0], image["part_regions"][0], strict=True):
            total = total + cosine_similarity(cosine_similarity(part, phrases).softmax(0) @ phrases, regions, dim=0) / 6
    return total


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        *(
            ("gna_rnn", overrides)
            for overrides in ({}, {"gates": False}, {"attention": False}, {"attn_layers": 1}, {"lstm_image": False})
        ),
        ("gna_rnn", {"gates": False, "attention": False}),
        *(("galm", overrides) for overrides in ({}, {"hard_attention": False}, {"threshold": 1}, {"pose": "template"})),
        ("galm", {"uni_local": False, "pose_input": False}),
        ("galm", {"uni_local": False, "bi_local": False}),
    ],
)
def test_blocked_scoring_equals_pair_by_pair_scoring(name, overrides, build_text_model, device):
    model, compute_reference = (
        build_text_model(name, **overrides),
        compute_reference_gna_rnn_score if name == "gna_rnn" else compute_reference_galm_score,
    )
    model.block, images = (2, 3), model(make_batch_with_keypoints(7))
    for weight in model.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    expected = torch.tensor(
        [
            [compute_reference(model, model(text), select_row(images, row)).item() for row in range(7)]
            for text in CAPTIONS
        ]
    )
    images, captions = {key: value.to(device) for key, value in images.items()}, model.to(device)(CAPTIONS)
    assert_close(model.scorer(captions, images).cpu(), expected, atol=1e-5 if device == "cpu" else 5e-3, rtol=1e-4)
    assert_close(model.scorer(images, captions), model.scorer(captions, images).T)


@pytest.mark.parametrize("name", ["gna_rnn", "galm"])
def test_training_scores_equal_the_scorer(name, build_text_model):
    model, batch = build_text_model(name), make_batch_with_keypoints(5)
    matrix, scores = (
        model.scorer(model(CAPTIONS), model(batch)),
        model(replace(batch, tokens=model.tokenize(CAPTIONS)))["scores"],
    )
    if name == "galm":
        assert_close(scores.sum(0), matrix)
    else:
        assert_close(scores, torch.stack([matrix.roll(-k, 1).diagonal() for k in range(4)], dim=1))


@pytest.mark.parametrize("gates", [True, False])
def test_gna_rnn_word_weights_are_its_gates(gates, build_text_model):
    model, batch = build_text_model("gna_rnn", gates=gates), make_batch_with_keypoints(1)
    states = compute_reference_states(model, model(CAPTIONS[0]), model(batch))
    expected = model.gate(states).sigmoid()[:, 0] if gates else torch.ones(6)
    assert_close(torch.tensor(model.compute_attention(CAPTIONS[0], batch).word_weights), expected)


def test_galm_region_maps_match_its_scores(build_text_model):
    model, batch = (
        build_text_model("galm", image_size=[192, 128]).train(),
        make_batch_with_keypoints(1),
    )  # batch statistics separate the regions
    batch = replace(batch, images=torch.randn(1, 3, 192, 128))
    caption, projected_regions = "a man in a red coat and blue shirt", []
    model.image_spaces["bi_local"].register_forward_hook(lambda layer, _, output: projected_regions.append(output[0]))
    image, text = model(batch), model(caption)
    (_, mask), *part_maps = model.compute_attention(caption, batch).region_maps.items()
    assert 0 < mask.sum() < 24
    assert torch.equal(mask.flatten(), cosine_similarity(text["sentence"], image["regions"][0]).softmax(0) >= 1 / 24)
    for part, attended, (title, weights) in zip(image["pose"][0], image["part_regions"][0], part_maps, strict=True):
        assert_close(weights.flatten(), cosine_similarity(part, projected_regions[0]).softmax(0))
        assert_close(normalize(weights.flatten() @ projected_regions[0], dim=0), attended)
        best = cosine_similarity(part, text["phrases"][0, :3]).argmax()
        assert title.partition(": ")[2] == ["a man", "a red coat", "blue shirt"][best]


def test_gna_rnn_ignores_padding(build_text_model):
    model = build_text_model("gna_rnn")
    tokens, context = model.tokenize(CAPTIONS), torch.randn(1, 3, 8)
    assert_close(model.compute_unit_weights(tokens[:, :10], context), model.compute_unit_weights(tokens, context))


def test_gna_rnn_without_lstm_image_scores_by_dot_product(build_text_model):
    model = build_text_model("gna_rnn", lstm_image=False)
    images, embedding = (
        model(make_batch_with_keypoints(4)),
        model.compute_unit_weights(model.tokenize(CAPTIONS), torch.randn(1, 1, 8))[:, 0],
    )
    assert_close(model.scorer(model(CAPTIONS), images), embedding @ images["units"].T)
    assert "not GNA-RNN" in model.variant


def test_text_cnn_shapes_match_the_paper():
    model, shapes = (
        build_model("dual_path", dataset=INFO, backbone="test_resnet", pretrained=False, shift_test=False),
        [],
    )
    for block in model.text_cnn:
        if isinstance(block, TextBlock):
            block.register_forward_hook(
                lambda block, _, x: shapes.append((block.residual[0].out_channels, x.shape[1], x.shape[3]))
            )
    assert model("a man")["embedding"].shape == (1, 2048)
    assert shapes == [
        (128, 256, 56),
        *[(64, 256, 56)] * 2,
        (512, 512, 28),
        *[(128, 512, 28)] * 3,
        (1024, 1024, 14),
        *[(256, 1024, 14)] * 5,
        (2048, 2048, 14),
    ]


def test_position_shift_keeps_word_order_and_reaches_every_offset(build_text_model):
    assert shift_tokens(torch.tensor([[5, 6, 0, 0], [7, 8, 9, 0]]), torch.tensor([2, 0])).tolist() == [
        [0, 0, 5, 6],
        [7, 8, 9, 0],
    ]
    model, token_rows = build_text_model("dual_path", max_words=4).train(), []
    model.words.register_forward_hook(lambda layer, inputs, _: token_rows.extend(inputs[0].tolist()))
    model(["a man"] * 50)
    assert set(map(tuple, token_rows)) == {(2, 3, 0, 0), (0, 2, 3, 0), (0, 0, 2, 3)}


def test_eval_caption_embedding_is_the_sum_over_offsets(build_text_model):
    model, unshifted_model = (
        build_text_model("dual_path", max_words=4),
        build_text_model("dual_path", max_words=4, shift_test=False),
    )
    unshifted_model.load_state_dict(model.state_dict())
    shifted_batch = Batch.from_captions(torch.tensor([[2, 3, 0, 0], [0, 2, 3, 0], [0, 0, 2, 3]]), torch.device("cpu"))
    assert_close(model(["red coat in", "a man"])["embedding"][1], unshifted_model(shifted_batch)["embedding"].sum(0))


def test_initial_pose_stem_equals_the_rgb_stem(build_text_model):
    torch.manual_seed(1)
    model, batch = build_text_model("galm", channels=96), make_batch_with_keypoints(2)
    torch.manual_seed(1)
    reference = build_model(
        "bot", backbone="test_resnet", pretrained=False, image_size=(64, 32), last_stride=2
    ).backbone
    assert_close(model._compute_feature_maps(batch), reference.forward_features(batch.images))


def test_threshold_zero_selects_every_region():
    sentences, regions = normalize(torch.randn(3, 8)), normalize(torch.randn(2, 24, 8), dim=2)
    assert_close(24 * compute_uni_local_scores(sentences, regions, 0), torch.einsum("qb,gjb->qg", sentences, regions))


def test_bi_local_score_ignores_phrase_order_and_padding():
    phrases, (parts, regions) = torch.randn(3, 4, 8), normalize(torch.randn(2, 5, 6, 8), dim=3)
    other = torch.cat([phrases.flip(1), torch.zeros(3, 2, 8)], dim=1)
    assert_close(compute_bi_local_scores(other, parts, regions), compute_bi_local_scores(phrases, parts, regions))


def test_confidence_map_is_an_isotropic_gaussian_scaled_by_confidence():
    y, x = torch.meshgrid(torch.arange(96.0), torch.arange(32.0), indexing="ij")
    maps = render_confidence_maps(torch.tensor([[[10.5 / 32, 30.5 / 96, 0.5]]]), (96, 32))
    assert_close(maps[0, 0], 0.5 * torch.exp(-((x - 10) ** 2 + (y - 30) ** 2) / (2 * 2**2)))


def test_extract_noun_phrases_splits_at_boundary_words():
    phrases = extract_noun_phrases(
        "The tall man is wearing a red T-shirt, blue jeans and carries a bag over his shoulder."
    )
    assert [" ".join(words) for words in phrases] == [
        "the tall man",
        "a red t shirt",
        "blue jeans",
        "a bag",
        "his shoulder",
    ]
    assert extract_noun_phrases("He is walking") == [["he", "is", "walking"]]
    assert extract_noun_phrases("a man in \u27e6black and white\u27e7") == [["black", "and", "white"]]
