"""Caches of decoded uint8 images: a bounded one in host memory, and a complete one on the device.

Both fill on first use, so a short run decodes only the images that it reads.
"""

import os
from collections.abc import Sequence
from concurrent.futures import Executor

import numpy as np
import torch
from torch import Tensor

from reidzoo.core.batch import Preprocessing
from reidzoo.loading.decode import read_image

FileSignature = tuple[int, int] | None  # modification time and size; None if the file cannot be read


class ImageCache:
    """Stores as many of the first images as fit in `max_bytes`, and decodes the others on every read.

    It never evicts: training visits each image about once per epoch, so eviction would not raise the hit rate.

    Args:
        paths: The image files. An image's index is its position here.
        preprocessing: The size and interpolation to decode to.
        max_bytes: The limit on the stored pixels.
    """

    def __init__(self, paths: Sequence[str] | np.ndarray, preprocessing: Preprocessing, max_bytes: float) -> None:
        self.paths, self.preprocessing = paths, preprocessing
        self.image_shape = (*preprocessing.size, 3)
        self.capacity = min(len(paths), int(max_bytes // np.prod(self.image_shape)))
        self._pixels = np.empty((self.capacity, *self.image_shape), np.uint8)  # pages are committed when written
        self._signatures: dict[int, FileSignature] = {}

    def read_images(self, indices: np.ndarray, decoder_pool: Executor) -> np.ndarray:
        """Return `[len(indices), height, width, 3]` uint8 pixels, decoding the cache misses in `decoder_pool`."""
        pixels = np.empty((len(indices), *self.image_shape), np.uint8)

        def decode_image(position: int) -> None:
            pixels[position] = self.read_image(int(indices[position]))

        is_cached = np.array([index in self._signatures for index in indices.tolist()], dtype=bool)
        pixels[is_cached] = self._pixels[indices[is_cached]]
        list(decoder_pool.map(decode_image, np.flatnonzero(~is_cached)))
        return pixels

    def read_image(self, index: int) -> np.ndarray:
        """Return one image as `[height, width, 3]` uint8 pixels."""
        if index in self._signatures:
            return self._pixels[index]
        signature = _read_file_signature(self.paths[index]) if index < self.capacity else None
        pixels = read_image(self.paths[index], self.preprocessing)
        if signature:
            self._pixels[index], self._signatures[index] = pixels, signature
        return pixels

    def invalidate_changed_files(self) -> None:
        """Drop the images whose files have changed since they were decoded."""
        self._signatures = _select_unchanged(self._signatures, self.paths)


class DeviceImageCache:
    """Stores every image in one device tensor, whose address is constant, so that a CUDA graph can gather from it.

    Args:
        host_cache: The cache that decodes the images.
        device: Where to allocate `pixels`, which is `[image_count, height, width, 3]` uint8.
    """

    def __init__(self, host_cache: ImageCache, device: torch.device) -> None:
        self.paths = host_cache.paths
        self.pixels = torch.empty(len(self.paths), *host_cache.image_shape, dtype=torch.uint8, device=device)
        self._signatures: dict[int, FileSignature] = {}

    def find_missing(self, indices: np.ndarray) -> dict[int, FileSignature]:
        """Return the current file signature of each of `indices` that is not stored."""
        missing = (index for index in indices.tolist() if index not in self._signatures)
        return {index: _read_file_signature(self.paths[index]) for index in missing}

    def write_images(self, signatures: dict[int, FileSignature], pixels: np.ndarray) -> None:
        """Store `pixels`, which has one image for each item of the `signatures` that `find_missing` returned."""
        if signatures:
            indices = upload_array(np.fromiter(signatures, np.int64), self.pixels.device)
            self.pixels.index_copy_(0, indices, upload_array(pixels, self.pixels.device))
            self._signatures |= signatures

    def invalidate_changed_files(self) -> None:
        """Drop the images whose files have changed since they were decoded."""
        self._signatures = _select_unchanged(self._signatures, self.paths)


def upload_array(values: np.ndarray, device: torch.device) -> Tensor:
    """Copy `values` to `device` without synchronizing it. On a CPU the result may share their memory."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def _select_unchanged(
    signatures: dict[int, FileSignature], paths: Sequence[str] | np.ndarray
) -> dict[int, FileSignature]:
    items = signatures.copy().items()  # a decoder thread may be adding to it
    return {index: signature for index, signature in items if signature == _read_file_signature(paths[index])}


def _read_file_signature(path: str) -> FileSignature:
    try:
        status = os.stat(path)  # noqa: PTH116  (a Path per image is slow)
    except OSError:
        return None  # the decoder reports the cause
    return status.st_mtime_ns, status.st_size
