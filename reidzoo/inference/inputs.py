"""Validate an extractor's inputs (paths, PIL images, arrays, boxes), decode them on threads, and batch live streams."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from reidzoo.core.arrays import convert_to_array, is_tensor
from reidzoo.core.errors import ReidError, make_unknown_name_error
from reidzoo.loading.decode import UnreadableImage, convert_to_rgb, open_image
from reidzoo.runtime.console import create_progress_bar
from reidzoo.runtime.files import is_generated_figure
from reidzoo.runtime.threads import map_with_prefetch

MAX_BATCH_DELAY_SECONDS = 0.1
STALL_SECONDS = 0.025  # less than a camera's frame interval
UNBATCHED_ITEM_COUNT = 12  # more than a sparse scene's crops in one frame


class FileSnapshot(io.BytesIO):
    """A file's content when its path was yielded, since a generator may write its next image to the same path."""

    def __init__(self, path: str) -> None:
        super().__init__(Path(path).read_bytes())
        self.path = path


ImageSource = str | FileSnapshot | Image.Image  # files are decoded later, on worker threads
IndexedSource = tuple[int, ImageSource]  # with its index in the user's input
UnreadableHandler = Callable[[int, UnreadableImage], None]


class ProgressList(list[str]):
    """A list that shows a progress bar while it is iterated."""

    def __iter__(self) -> Iterator[str]:
        with create_progress_bar("encoding", len(self), "row") as progress:
            for item in super().__iter__():
                progress.update()
                yield item


def is_one_image(images: Any) -> bool:
    """Return whether `images` is a single image, as opposed to an iterable of images."""
    if isinstance(images, np.ndarray) or is_tensor(images):
        return images.ndim in (2, 3)
    return isinstance(images, str | bytes | os.PathLike) or not isinstance(images, Iterable)


def iter_image_sources(images: Any, boxes: Any, channels: str, allow_empty: bool) -> Iterator[ImageSource]:
    """Convert the arguments of `Extractor.__call__` lazily, to one source per image or box."""
    if channels.lower() not in ("rgb", "bgr"):
        raise make_unknown_name_error("channel order", channels, ["rgb", "bgr"])
    is_bgr = channels.lower() == "bgr"
    if boxes is not None:
        return _iter_crops(images, boxes, is_bgr, allow_empty)
    images = [images] if is_one_image(images) else images
    sources = (_convert_to_source(image, is_bgr, allow_empty) for image in images)
    return sources if isinstance(images, Sized) else map(_read_snapshot, sources)


def map_images[Result](
    function: Callable[[Image.Image, bool], Result],
    sources: Iterable[IndexedSource],
    chunk_size: int,
    unreadable: UnreadableHandler | None,
) -> Iterator[list[Result]]:
    """Decode images and apply `function` to them on worker threads. Yield non-empty chunks of results, in order.

    Args:
        function: Called with an RGB image, and with whether it is the only image pending.
        sources: From `enumerate(iter_image_sources(...))`.
        chunk_size: The number of sources per chunk.
        unreadable: Called on the caller's thread for each file that cannot be decoded. If None, the error is raised.
    """

    def process_source(item: IndexedSource, is_only_image: bool) -> tuple[int, Result | UnreadableImage]:
        index, source = item
        try:
            image = _decode_source(source)
        except UnreadableImage as error:
            return index, error
        return index, function(image, is_only_image)

    for chunk in map_with_prefetch(process_source, sources, chunk_size):
        results = []
        for index, result in chunk:
            if not isinstance(result, UnreadableImage):
                results.append(result)
            elif unreadable is None:
                raise result
            else:
                unreadable(index, result)
        if results:
            yield results


def batch_promptly[Item](items: Iterable[Item], max_batch_size: int) -> Iterator[list[Item]]:
    """Batch the items of a source that may block, on the caller's thread, since many sources are bound to one thread.

    A blocked `next` cannot be interrupted. Items are therefore batched only while the source keeps delivering:
    at the start and after each stall, the next `UNBATCHED_ITEM_COUNT` are yielded singly.
    """
    batch, count_since_stall = [], 0
    batch_start = wait_start = monotonic()
    for item in items:
        batch.append(item)
        now = monotonic()
        count_since_stall = 1 if now - wait_start > STALL_SECONDS else count_since_stall + 1
        is_due = count_since_stall <= UNBATCHED_ITEM_COUNT or now - batch_start > MAX_BATCH_DELAY_SECONDS
        if is_due or len(batch) == max_batch_size:
            yield batch
            batch, batch_start = [], monotonic()
        wait_start = monotonic()
    if batch:
        yield batch


def _read_snapshot(source: ImageSource) -> ImageSource:
    with suppress(OSError):  # the decoder reports it
        if isinstance(source, str) and not is_generated_figure(source):
            return FileSnapshot(source)
    return source


def _decode_source(source: ImageSource) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, FileSnapshot):
        try:
            return open_image(source)  # type: ignore[arg-type]  # Pillow also opens file objects
        except UnreadableImage as error:
            raise UnreadableImage(source.path, error.reason) from None
    if is_generated_figure(source):
        raise UnreadableImage(source, "it is a figure that reidzoo drew, not a crop")
    return open_image(source)


def _convert_to_source(image: Any, is_bgr: bool, allow_empty: bool = False) -> ImageSource:
    """Pixels are copied immediately, since a video reader may reuse the array for its next frame."""
    if isinstance(image, str | os.PathLike):
        return os.path.expanduser(image)  # noqa: PTH111  (a Path per image is slow)
    if isinstance(image, Image.Image):
        if all(image.size):
            return convert_to_rgb(ImageOps.exif_transpose(image))
    elif (pixels := _validate_pixels(image)).size:
        return _convert_to_image(pixels, is_bgr)
    if not allow_empty:
        raise ReidError("an image has a height or width of 0. Remove it, or check the box that it was cropped with.")
    return _make_black_image()


def _validate_pixels(image: Any) -> np.ndarray:
    """Return `[height, width, channels]` pixels with 1, 3 or 4 channels."""
    if not (isinstance(image, np.ndarray) or is_tensor(image)):
        hint = " OpenCV returns None for a file that it cannot read." if image is None else ""
        raise ReidError(f"an image must be a path, a PIL image or an array, got {type(image).__name__}.{hint}")
    pixels = convert_to_array(image)
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4):
        raise ReidError(
            f"an image array must have shape [height, width] or [height, width, channels], got {list(pixels.shape)}."
        )
    if not (pixels.dtype == np.uint8 or (pixels.dtype.type is np.uint16 and pixels.shape[2] == 1)):
        raise ReidError(
            f"an image array must be uint8 from 0 to 255, or one channel of uint16, got {pixels.dtype} with shape "
            f"{list(pixels.shape)}. Pass the raw pixels: the extractor scales and normalizes them."
        )
    return pixels


def _convert_to_image(pixels: np.ndarray, is_bgr: bool) -> Image.Image:
    height, width, channel_count = pixels.shape
    if not pixels.size:
        return _make_black_image()
    if channel_count == 1:
        return convert_to_rgb(Image.fromarray(pixels[..., 0]))
    layout = ("BGR" if is_bgr else "RGB") + "X" * (channel_count == 4)
    return Image.frombytes("RGB", (width, height), np.ascontiguousarray(pixels).data, "raw", layout)


def _make_black_image() -> Image.Image:
    return Image.new("RGB", (1, 1))


def _read_frame(frame: Any, is_bgr: bool) -> tuple[np.ndarray, bool]:
    """Return the frame's uint8 pixels, and whether they are BGR."""
    if isinstance(frame, str | os.PathLike):
        return np.asarray(open_image(str(Path(frame).expanduser()))), False
    if isinstance(frame, Image.Image):
        return np.asarray(_convert_to_source(frame, False)), False
    pixels = _validate_pixels(frame)
    if pixels.dtype == np.uint8:
        return pixels, is_bgr
    return np.asarray(_convert_to_image(pixels, is_bgr)), False  # uint16 is rescaled before cropping, as its file is


def _iter_crops(frame: Any, boxes: Any, is_bgr: bool, allow_empty: bool) -> Iterator[Image.Image]:
    """Boxes are rounded and clipped to the frame. A box with a NaN counts as empty."""
    pixels, is_bgr = _read_frame(frame, is_bgr)
    corners = np.atleast_2d(convert_to_array(boxes).astype(np.float64))
    if not corners.size:
        return
    if corners.shape[1:] != (4,):
        raise ReidError(f"boxes must have shape [n, 4] (left, top, right, bottom), got {list(corners.shape)}.")
    if (corners % 1).any() and corners.min() > -0.5 and corners.max() < 1.5:
        raise ReidError(
            "boxes all lie within one pixel. If they are fractions of the frame, multiply them by its size."
        )
    corners[np.isnan(corners).any(1)] = 0
    corners = corners.round().clip(0, pixels.shape[1::-1] * 2).astype(int)
    if not allow_empty and len(empty_indices := np.flatnonzero((corners[:, 2:] <= corners[:, :2]).any(1))):
        raise ReidError(
            f"boxes[{empty_indices[0]}] holds no pixels of the {pixels.shape[1]} x {pixels.shape[0]} frame. Remove it, "
            "or check that each box is left, top, right and bottom, and not left, top, width and height. "
            "Extractor(...)(frame, boxes, allow_empty=True) embeds it as a black image, as trackers need."
        )
    for left, top, right, bottom in corners.tolist():
        yield _convert_to_image(pixels[top:bottom, left:right], is_bgr)
