"""The `pairs` sampler."""

from collections import Counter

import numpy as np
import pytest

from reidzoo import ReidError
from reidzoo.core.registry import SAMPLERS
from reidzoo.datasets.captions import build_caption_table

TABLE = build_caption_table(
    [
        ("a1", 1, ["one", "two"]),
        ("b1", 0, ["three", "four"]),
        ("a2", 1, ["five", "six"]),
        ("b2", 0, []),
        ("c1", 2, []),
    ]
)


def sample_pairs(epoch, seed):
    batches = SAMPLERS.build({"name": "pairs", "epoch": epoch}, TABLE, 4).epoch(np.random.default_rng(seed))
    return [pair for rows in batches for pair in zip(*np.split(TABLE.source[rows], 2), strict=True)]


def test_caption_epoch_has_each_caption_with_its_image():
    expected = {"one": "a1", "two": "a1", "three": "b1", "four": "b1", "five": "a2", "six": "a2"}
    assert sorted(sample_pairs("captions", 0)) == sorted((image, caption) for caption, image in expected.items())


def test_image_epoch_has_each_image_with_a_uniform_caption_of_its_identity():
    epochs = [sample_pairs("images", seed) for seed in range(800)]
    assert all(sorted(image for image, _ in pairs) == ["a1", "a2", "b1", "b2"] for pairs in epochs)
    expected = {(image, caption): 200 for image in ("a1", "a2") for caption in ("one", "two", "five", "six")}
    expected |= {(image, caption): 400 for image in ("b1", "b2") for caption in ("three", "four")}
    assert Counter(pair for pairs in epochs for pair in pairs) == pytest.approx(expected, abs=50)


def test_batch_larger_than_an_image_epoch_raises_error():
    with pytest.raises(ReidError, match=r"has 4 images.*from 4 to 8"):
        SAMPLERS.build({"name": "pairs", "epoch": "images"}, TABLE, 10)
