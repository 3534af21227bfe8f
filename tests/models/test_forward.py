"""A model called on tensors, with `camera=` and `modality=`."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from reidzoo import ReidError, build_model
from reidzoo.core.batch import Batch
from reidzoo.core.samples import DatasetInfo

IMAGES = torch.randn(3, 3, 64, 32, generator=torch.Generator().manual_seed(0))
OPTIONS = {"pretrained": False, "image_size": [64, 32]}


@pytest.fixture(scope="module")
def model():
    return build_model("transreid", dataset=DatasetInfo("demo", 4, ("a", "b")), backbone="test_vit", **OPTIONS)


@pytest.mark.parametrize(
    ("camera", "indices"),
    [(None, [-1] * 3), (1, [1] * 3), ([1, -1, 0], [1, -1, 0]), (torch.tensor([0, 1, 1], dtype=torch.uint8), [0, 1, 1])],
)
def test_camera_argument_equals_the_batch_field(model, camera, indices):
    assert_close(model(IMAGES, camera=camera), model(replace(Batch.from_images(IMAGES), camera=torch.tensor(indices))))


def test_model_built_without_cameras_warns_once_and_ignores_them(caplog):
    model = build_model("vit", sie=True, backbone="test_vit", **OPTIONS)
    for _ in range(2):
        assert_close(model(IMAGES, camera=[0, 5, 2]), model(IMAGES))
    assert caplog.text.count("ignores camera=") == 1


@pytest.mark.parametrize("modality", [["ir", "visible", "infrared", "rgb", "ir"], torch.tensor([1, 0, 1, 0, 1])])
def test_interleaved_modalities_train_as_a_sorted_batch(modality):
    model, images = build_model("agw", backbone="test_resnet", **OPTIONS).train(), torch.randn(5, 3, 64, 32)
    order = [1, 3, 0, 2, 4]
    expected = model(replace(Batch.from_images(images[order]), modality=torch.tensor([0, 0, 1, 1, 1])))
    assert_close({name: value[order] for name, value in model(images, modality=modality).items()}, expected)


@pytest.mark.parametrize(
    ("images", "keywords", "message"),
    [
        (IMAGES, {"camera": [0, 1, 2]}, "from 0 to 1, or -1 for an unknown camera, got 0 to 2"),
        (IMAGES, {"camera": -2}, "got -2 to -2"),
        (IMAGES, {"camera": [0, 1]}, r"3 of them.*got \[2\]"),
        (IMAGES, {"camera": ["a", "b", "a"]}, "integer index"),
        (IMAGES, {"modality": ["visible"]}, "each of 3 images, got 1"),
        (IMAGES, {"modality": "infared"}, "Did you mean 'infrared'"),
        (Batch.from_images(IMAGES), {"camera": 0}, "has its own camera"),
        ({"image": IMAGES}, {}, r'Pass batch\["image"\]'),
        (IMAGES.permute(0, 2, 3, 1), {}, r"\[batch, 3, height, width\].*got \[3, 64, 32, 3\]"),
        (IMAGES.mT, {}, r"images of \[64, 32\], got \[32, 64\]"),
    ],
)
def test_invalid_input_raises_error(model, images, keywords, message):
    with pytest.raises(ReidError, match=message):
        model(images, **keywords)
