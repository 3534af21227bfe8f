"""The loader, its caches, and image decoding."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from reidzoo import ReidError
from reidzoo.core.batch import Preprocessing
from reidzoo.core.samples import SampleTable
from reidzoo.loading import cache
from reidzoo.loading.decode import open_image
from reidzoo.loading.loader import Loader

PREPROCESSING = Preprocessing((16, 8), "bilinear", (0.4, 0.5, 0.6), (0.1, 0.2, 0.3))
IMAGE_BYTES = 16 * 8 * 3
PLAN = [np.array([4, 0, 0]), np.array([1, 5]), np.array([2, 3])]
REFERENCE_TRANSFORM = transforms.Compose(
    [transforms.Resize((16, 8)), transforms.ToTensor(), transforms.Normalize(PREPROCESSING.mean, PREPROCESSING.std)]
)


@pytest.fixture
def table():
    for n in range(6):
        Image.fromarray(np.random.default_rng(n).integers(256, size=(20 + n, 11, 3), dtype=np.uint8)).save(f"{n}.png")
    images = SampleTable.from_images((f"{n}.png", n // 2, None) for n in range(6))
    return replace(images, extras={"height": np.arange(20, 26), "note": np.array(list("abcdef"), object)})


def build_loader(table, cached_image_count, device="cpu"):
    return Loader(table, np.zeros(6), PREPROCESSING, torch.device(device), cached_image_count * IMAGE_BYTES)


def assert_matches_files(loader):
    for rows, batch in zip(PLAN, loader.iter_batches(PLAN), strict=True):
        torch.testing.assert_close(
            batch.images.cpu(), torch.stack([REFERENCE_TRANSFORM(Image.open(f"{n}.png")) for n in rows])
        )
        assert (batch.identity.tolist(), batch.extras["height"].tolist()) == (
            (rows // 2).tolist(),
            (rows + 20).tolist(),
        )


@pytest.mark.parametrize(("cached_image_count", "expected_decode_count"), [(0, 7), (4, 2), (100, 0)])
def test_only_uncached_images_are_decoded_again(table, cached_image_count, expected_decode_count, device, monkeypatch):
    loader = build_loader(table, cached_image_count, device)
    assert_matches_files(loader)
    calls, read_image = [], cache.read_image
    monkeypatch.setattr(cache, "read_image", lambda *arguments: calls.append(1) or read_image(*arguments))
    assert_matches_files(loader)
    assert len(calls) == expected_decode_count


@pytest.mark.parametrize(("max_image_count", "expected_upload_count"), [(5, 7), (6, 0)])
def test_device_cache_fills_on_first_use_if_all_images_fit(table, max_image_count, expected_upload_count, device):
    loader = build_loader(table, 0, device).copy_to_device(max_image_count * IMAGE_BYTES)
    assert [len(batch.pixels) for batch in loader.decode_batches(PLAN[1:])] == [2, 2]
    assert_matches_files(loader)
    assert sum(len(batch.pixels) for batch in loader.decode_batches(PLAN)) == expected_upload_count
    assert_matches_files(loader)


@pytest.mark.parametrize("max_device_bytes", [0, 2**20])
def test_changed_file_is_decoded_again(table, max_device_bytes):
    loader = build_loader(table, 100).copy_to_device(max_device_bytes)
    assert_matches_files(loader)
    Image.new("RGB", (9, 9), "red").save("1.png")
    assert_matches_files(loader)


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: b"<html>"])
def test_corrupt_image_raises_error_with_its_path(table, damage):
    Path("5.png").write_bytes(damage(Path("5.png").read_bytes()))
    with pytest.raises(ReidError, match=r"cannot read 5\.png"):
        list(build_loader(table, 100).iter_batches(PLAN))


@pytest.mark.parametrize(("mode", "suffix"), [("L", "png"), ("P", "png"), ("RGBA", "png"), ("CMYK", "tiff")])
def test_open_image_converts_to_rgb(mode, suffix):
    Image.new("RGB", (4, 4), (102, 102, 102)).convert(mode).save(f"image.{suffix}")
    assert np.array_equal(open_image(f"image.{suffix}"), np.full((4, 4, 3), 102))


def test_open_image_rescales_16_bit_values():
    Image.fromarray(np.array([[7000, 7100, 7500]], dtype=np.uint16)).save("thermal.png")
    assert np.asarray(open_image("thermal.png"))[0, :, 0].tolist() == [0, 51, 255]


def test_open_image_applies_exif_orientation():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save("phone.jpg", exif=exif)
    assert open_image("phone.jpg").size == (4, 8)
