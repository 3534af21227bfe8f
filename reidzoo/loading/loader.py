"""The batch loader of the trainer and the evaluator: from row indices of a sample table to a `Batch` on the device.

It has three phases, so that the last one can be captured in a CUDA graph:

1. `decode_batches` decodes the images in background threads.
2. `upload_batch` copies the row indices to the device, with any pixels that are not already there.
3. `assemble_batch` gathers, augments and normalizes, with tensor operations only.

`iter_batches` runs all three.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from reidzoo.core.batch import Batch, Preprocessing, convert_pixels_to_float
from reidzoo.core.errors import ReidError
from reidzoo.core.samples import Modality, SampleTable
from reidzoo.loading.augment import Augmentation
from reidzoo.loading.cache import DeviceImageCache, FileSignature, ImageCache, upload_array


@dataclass(frozen=True)
class DecodedBatch:
    """A batch on the host.

    Attributes:
        rows: This process's row indices, sorted by modality.
        global_rows: The row indices of all processes, or None if the batch is not sharded.
        pixels: `[image_count, height, width, 3]` uint8. With a device cache, only the images that it lacks.
        missing_images: With a device cache, the index and file signature of each image in `pixels`.
    """

    rows: np.ndarray
    global_rows: np.ndarray | None
    pixels: np.ndarray
    missing_images: dict[int, FileSignature]


@dataclass(frozen=True)
class BatchInputs:
    """The tensors that change from one batch to the next.

    Attributes:
        rows: `[row_count]` row indices, on the device.
        modality: `[row_count]`, on the host.
        image_count: The number of image rows, which precede the caption rows.
        pixels: `[image_count, height, width, 3]` uint8 on the device, or None if they are in the device cache.
        tokens: The tokenized captions on the host, or None if there are none or they are on the device.
        global_inputs: The same for the rows of all processes, without pixels, if the batch is sharded.
    """

    rows: Tensor
    modality: Tensor
    image_count: int
    pixels: Tensor | None
    tokens: Tensor | None
    global_inputs: "BatchInputs | None"


class Loader:
    """Loads batches of a table's rows. The label columns are copied to the device once.

    Args:
        table: The samples.
        camera: `[len(table)]`, each row's index among the model's training cameras.
        preprocessing: The model's image size and normalization.
        device: Where the batches are assembled.
        cache_bytes: The limit on the decoded images that are cached in host memory.
        tokenize: Maps captions to `Batch.tokens`.

    Example:
        ```python
        loader = Loader(table, camera, model.preprocessing, torch.device("cpu"))
        (batch,) = loader.iter_batches([np.arange(8)])
        ```
    """

    def __init__(
        self,
        table: SampleTable,
        camera: np.ndarray,
        preprocessing: Preprocessing,
        device: torch.device,
        cache_bytes: float = 0,
        tokenize: Callable[[Sequence[str]], Tensor] | None = None,
    ) -> None:
        self.preprocessing, self.device, self.tokenize = preprocessing, device, tokenize
        is_image = table.modality != Modality.TEXT
        self.cache = ImageCache(table.source[is_image], preprocessing, cache_bytes)
        self._device_cache: DeviceImageCache | None = None
        self._device_tokens: Tensor | None = None
        self._set_table(table, camera, np.where(is_image, is_image.cumsum(), (~is_image).cumsum()) - 1)

    def _set_table(self, table: SampleTable, camera: np.ndarray, source_indices: np.ndarray) -> None:
        """`source_indices` is each row's index in the image caches, or among the captions."""
        self.table, self.camera, self._source_indices = table, camera, source_indices
        identity = np.unique(table.identity, return_inverse=True)[1]
        self._device_identity, self._device_camera, self._device_source_indices = upload_array(
            np.stack([identity, camera, source_indices]).astype(np.int64), self.device
        )
        self._device_extras = {
            name: upload_array(column, self.device) for name, column in table.get_numeric_extras().items()
        }

    def select_rows(self, rows: np.ndarray, table: SampleTable) -> Self:
        """Return a loader of `table`, which holds this table's `rows` with any labels. It shares the caches."""
        loader = copy(self)
        loader._set_table(table, self.camera[rows], self._source_indices[rows])
        return loader

    def copy_to_device(self, max_image_bytes: float) -> Self:
        """Return a loader with the tokens on the device, and the images too if they fit in `max_image_bytes`."""
        loader = copy(self)
        if len(self.cache.paths) * np.prod(self.cache.image_shape) <= max_image_bytes:
            loader._device_cache = DeviceImageCache(self.cache, self.device)
        if (tokens := self._tokenize_rows(self.table.find_rows(Modality.TEXT))) is not None:
            loader._device_tokens = tokens.to(self.device)
        return loader

    def iter_batches(self, plan: Iterable[np.ndarray], augmentations: Sequence[Augmentation] = ()) -> Iterator[Batch]:
        """Yield a normalized `Batch` for each array of row indices in `plan`."""
        for decoded_batch in self.decode_batches(plan):
            yield self.assemble_batch(self.upload_batch(decoded_batch), augmentations)

    def read_pixels(self, row: int) -> np.ndarray:
        """Return the image in `row` as `[height, width, 3]` uint8 pixels."""
        return self.cache.read_image(int(self._source_indices[row]))

    def decode_batches(
        self,
        plan: Iterable[np.ndarray],
        prefetch: bool = True,
        select_shard: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> Iterator[DecodedBatch]:
        """Decode the images of each array of row indices in `plan`.

        Args:
            plan: The batches.
            prefetch: Whether to take and decode the next batch while the caller works on the current one.
            select_shard: Maps a batch's modality column to the indices within the batch that this process loads.
        """
        self.cache.invalidate_changed_files()
        if self._device_cache:
            self._device_cache.invalidate_changed_files()
        with ThreadPoolExecutor(torch.get_num_threads()) as decoder_pool, ThreadPoolExecutor(1) as prefetcher:
            pending: deque[Future[DecodedBatch]] = deque()
            for rows in map(np.asarray, plan):
                rows = rows[np.argsort(self.table.modality[rows], kind="stable")].astype(np.int64)
                local_rows = rows[select_shard(self.table.modality[rows])] if select_shard else rows
                global_rows = rows if select_shard else None
                pending.append(prefetcher.submit(self._decode_batch, local_rows, global_rows, decoder_pool))
                if len(pending) > prefetch:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)

    def _decode_batch(self, rows: np.ndarray, global_rows: np.ndarray | None, decoder_pool: Executor) -> DecodedBatch:
        indices, missing_images = self._source_indices[rows[self.table.modality[rows] != Modality.TEXT]], {}
        if self._device_cache:
            missing_images = self._device_cache.find_missing(indices)
            indices = np.fromiter(missing_images, np.int64)
        return DecodedBatch(rows, global_rows, self.cache.read_images(indices, decoder_pool), missing_images)

    def upload_batch(self, decoded_batch: DecodedBatch) -> BatchInputs:
        """Copy a batch to the device, without synchronizing it."""
        pixels = global_inputs = None
        if self._device_cache:
            self._device_cache.write_images(decoded_batch.missing_images, decoded_batch.pixels)
        else:
            pixels = upload_array(decoded_batch.pixels, self.device)
        if decoded_batch.global_rows is not None:
            global_inputs = self._upload_rows(decoded_batch.global_rows, None, None)
        return self._upload_rows(decoded_batch.rows, pixels, global_inputs)

    def _upload_rows(self, rows: np.ndarray, pixels: Tensor | None, global_inputs: BatchInputs | None) -> BatchInputs:
        modality = self.table.modality[rows]
        image_count = int((modality != Modality.TEXT).sum())
        tokens = self._tokenize_rows(rows[image_count:]) if self._device_tokens is None else None
        device_rows = upload_array(rows, self.device)
        return BatchInputs(device_rows, torch.from_numpy(modality), image_count, pixels, tokens, global_inputs)

    def _tokenize_rows(self, rows: np.ndarray) -> Tensor | None:
        return self.tokenize(self.table.source[rows].tolist()) if len(rows) and self.tokenize else None

    def assemble_batch(self, inputs: BatchInputs, augmentations: Sequence[Augmentation] = ()) -> Batch:
        """Gather the images and labels of `inputs.rows`, apply `augmentations` in order, and normalize."""
        pixels = inputs.pixels
        if pixels is None:
            assert self._device_cache
            image_indices = self._device_source_indices[inputs.rows[: inputs.image_count]]
            pixels = self._device_cache.pixels.index_select(0, image_indices)
        batch = self._gather_labels(inputs, convert_pixels_to_float(pixels))
        for augmentation in augmentations:
            if not isinstance(batch := augmentation(batch), Batch):
                name = getattr(augmentation, "__qualname__", type(augmentation).__name__)
                raise ReidError(
                    f"the augmentation {name} must return a Batch, got a {type(batch).__name__}. "
                    "Return dataclasses.replace(batch, images=images)."
                )
        images = self.preprocessing.normalize(batch.images.contiguous(memory_format=torch.channels_last))
        global_batch = None
        if global_inputs := inputs.global_inputs:
            global_batch = self._gather_labels(global_inputs, images.new_empty(global_inputs.image_count, 3, 0, 0))
        return replace(batch, images=images, global_batch=global_batch)

    def _gather_labels(self, inputs: BatchInputs, images: Tensor) -> Batch:
        rows, tokens = inputs.rows, inputs.tokens
        if self._device_tokens is not None and inputs.image_count < len(rows):
            tokens = self._device_tokens[self._device_source_indices[rows[inputs.image_count :]]]
        identity, camera = self._device_identity[rows], self._device_camera[rows]
        extras = {name: column[rows] for name, column in self._device_extras.items()}
        return Batch(images, rows, identity, camera, inputs.modality, tokens, extras)
