"""Decodes image files to RGB arrays at a model's input size."""

import hashlib
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from reidzoo.core.errors import ReidError
from reidzoo.core.resizing import Resizing
from reidzoo.runtime.console import create_progress_bar
from reidzoo.runtime.threads import map_with_prefetch

MAX_PIXELS = 80_000_000  # over twice an 8K frame


class UnreadableImage(ReidError):
    """The file at `path` cannot be decoded, for the given `reason`."""

    def __init__(self, path: str, reason: object = None) -> None:
        # A DataLoader rebuilds a worker's exception from its message alone.
        message = f"cannot read {path}: {reason}. Replace or remove it; `reidzoo inspect` lists all such files."
        super().__init__(path if reason is None else message)
        self.path, self.reason = path, str(reason)


def open_image(path: str) -> Image.Image:
    """Decode the file at `path` to RGB, with its EXIF orientation applied, or raise `UnreadableImage`."""
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has {image.width} x {image.height} pixels, and the limit is {MAX_PIXELS:,}")
            ImageOps.exif_transpose(image, in_place=True)
            return convert_to_rgb(image)
    except UnidentifiedImageError:
        raise UnreadableImage(path, "it is not an image") from None
    except (OSError, ValueError, SyntaxError, RuntimeError, Image.DecompressionBombError) as error:
        raise UnreadableImage(path, getattr(error, "strerror", None) or error) from None


def resize_image(image: Image.Image, resizing: Resizing) -> np.ndarray:
    """Resize an RGB `image` to a uint8 array, `[height, width, 3]`."""
    return np.asarray(image.resize(resizing.size[::-1], Image.Resampling[resizing.interpolation.upper()]))


def read_image(path: str, resizing: Resizing) -> np.ndarray:
    """Decode and resize the file at `path` to a uint8 array, `[height, width, 3]`."""
    return resize_image(open_image(path), resizing)


def inspect_images(paths: Sequence[str]) -> dict[str, bytes | UnreadableImage]:
    """Decode every file in `paths`, and return the digest of its pixels or its error, by path."""

    def compute_pixel_digest(path: str, *_: object) -> bytes | UnreadableImage:
        try:
            return hashlib.sha256(open_image(path).tobytes()).digest()
        except UnreadableImage as error:
            return error.with_traceback(None)

    results: list[bytes | UnreadableImage] = []
    with create_progress_bar("reading", len(paths), "image") as progress:
        for chunk in map_with_prefetch(compute_pixel_digest, paths, 256):
            results += chunk
            progress.update(len(chunk))
    return dict(zip(paths, results, strict=True))


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Convert `image` to 8-bit RGB. A 16-bit or floating-point image is scaled to its own range of values."""
    if image.mode[0] in "IF":
        # Pillow would clip these to white, and thermal sensors use only a small part of 16 bits.
        values = np.asarray(image, dtype=np.float32)
        values = np.where(is_finite := np.isfinite(values), values, values[is_finite].min() if is_finite.any() else 0)
        image = Image.fromarray(((values - values.min()) * (255 / (np.ptp(values) or 1))).round().astype(np.uint8))
    return image if image.mode == "RGB" else image.convert("RGB")
