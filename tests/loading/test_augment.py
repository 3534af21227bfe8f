"""The augmentations, registered and as tensor modules."""

import numpy as np
import pytest
import torch
from torch.nn.functional import pad
from torch.testing import assert_close
from torchvision.transforms.functional import rgb_to_grayscale

from reidzoo import RandomCrop, RandomErasing, RandomFlip, RandomGrayscale, RandomZoom, ReidError
from reidzoo.core.batch import Batch, Preprocessing
from reidzoo.core.registry import AUGMENTATIONS

PREPROCESSING = Preprocessing((32, 16), "bilinear", (0.4, 0.5, 0.6), (0.1, 0.2, 0.3))


def apply_augmentation(name, device, **options):
    images = torch.rand(400, 3, 32, 16) + 5  # outside the range of any fill value
    result = AUGMENTATIONS.build({"name": name, **options}, PREPROCESSING)(Batch.from_images(images.to(device)))
    return images, result.images.cpu()


@pytest.mark.parametrize(("name", "transform"), [("flip", lambda x: x.flip(3)), ("greyscale", rgb_to_grayscale)])
def test_each_image_is_selected_independently(name, transform, device):
    before, after = apply_augmentation(name, device, probability=0.3)
    changed, unchanged = ((after - other).abs().amax((1, 2, 3)) < 2e-3 for other in (transform(before), before))
    assert (changed ^ unchanged).all()
    assert 0.22 < changed.float().mean() < 0.38


def test_grayscale_with_area_converts_one_rectangle(device):
    before, after = apply_augmentation("greyscale", device, probability=1, area=[0.1, 0.3])
    mask = (before != after).any(1)
    assert (after - rgb_to_grayscale(before)).abs().amax(1)[mask].max() < 2e-3
    for image_mask in mask:
        indices = image_mask.nonzero()
        assert len(indices) == (indices.amax(0) - indices.amin(0) + 1).prod()
        assert 0.08 < image_mask.float().mean() < 0.34


def test_crop_takes_every_window_of_the_padded_image(device):
    before, after = apply_augmentation("crop", device, padding=2)
    padded = pad(before, [2] * 4)
    matches = torch.stack(
        [(padded[..., y : y + 32, x : x + 16] == after).flatten(1).all(1) for y, x in np.ndindex(5, 5)]
    )
    assert (matches.sum(0) == 1).all()
    assert matches.any(1).all()


@pytest.mark.parametrize("fill", ["constant", "noise"])
def test_erase_fills_one_rectangle(fill, device):
    before, after = apply_augmentation("erase", device, fill=fill, area=[0.1, 0.3])
    mask = (before != after).all(1)
    erased = mask.flatten(1).any(1)
    assert 0.4 < erased.float().mean() < 0.6
    for image_mask in mask[erased]:
        indices = image_mask.nonzero()
        assert len(indices) == (indices.amax(0) - indices.amin(0) + 1).prod()
        assert 0.08 < image_mask.float().mean() < 0.34
    normalized = (after.permute(0, 2, 3, 1)[mask] - torch.tensor(PREPROCESSING.mean)) / torch.tensor(PREPROCESSING.std)
    mean, std = (PREPROCESSING.mean, 0) if fill == "constant" else (0, 1)
    assert np.allclose(normalized.mean(0), mean, atol=0.03)
    assert np.allclose(normalized.std(0), std, atol=0.03)


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("flip", RandomFlip()),
        ("greyscale", RandomGrayscale()),
        ("crop", RandomCrop()),
        ("zoom", RandomZoom()),
        ("erase", RandomErasing(mean=PREPROCESSING.mean, std=PREPROCESSING.std)),
    ],
)
def test_module_equals_registered_augmentation_in_any_dtype_and_under_autocast(name, module):
    def apply_seeded(function, value):
        torch.manual_seed(1)
        return function(value)

    pixels = torch.randint(256, (8, 3, 32, 16), dtype=torch.uint8)
    original = pixels.clone()
    expected = apply_seeded(AUGMENTATIONS.build({"name": name}, PREPROCESSING), Batch.from_images(pixels / 255)).images
    with torch.autocast("cpu"):
        assert_close(apply_seeded(module, pixels / 255), expected)
        assert_close(apply_seeded(module, pixels), (255 * expected).round().byte())
    assert_close(apply_seeded(module, pixels[0]), apply_seeded(module, pixels[:1])[0])
    assert torch.equal(pixels, original)


def test_erasing_noise_saturates_in_uint8():
    erased = RandomErasing(probability=1, fill="noise", mean=(3, 3, 3))(torch.zeros(8, 3, 32, 16, dtype=torch.uint8))
    assert erased.unique().tolist() == [0, 255]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RandomFlip()(torch.zeros(32, 16, 3)), r"got \[32, 16, 3\]"),
        (lambda: RandomFlip()(np.zeros((3, 32, 16))), "got ndarray"),
        (lambda: RandomFlip(50), r"probability must be in \[0, 1\], got 50"),
        (lambda: RandomCrop((256, 128)), "padding must be"),
        (lambda: RandomErasing(fill="random"), "'constant' or 'noise'"),
    ],
)
def test_invalid_argument_raises_error(call, message):
    with pytest.raises(ReidError, match=message):
        call()
