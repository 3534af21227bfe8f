"""The interface through which the extractor and evaluation run a model. It assumes neither torch nor a weights format.

To add a backend, subclass `Backend` or `PerImageBackend`, and add a branch to `selection.select_backend`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from reidzoo.core.arrays import Arrays
from reidzoo.core.resizing import Resizing
from reidzoo.core.samples import UNKNOWN, Modality
from reidzoo.inference.inputs import IndexedSource, UnreadableHandler, map_images
from reidzoo.loading.decode import resize_image
from reidzoo.runtime.threads import map_with_prefetch
from reidzoo.zoo.checkpoint import ModelFingerprint
from reidzoo.zoo.weights import Weights

if TYPE_CHECKING:
    from reidzoo.loading.loader import Loader

TableChunk = tuple[Any, Mapping[str, Any]]  # row indices and their outputs by name, as arrays or tensors
PER_IMAGE_CHUNK_SIZE = 256


@dataclass(frozen=True)
class BackendOptions:
    """How to run a model. `Extractor` documents the fields."""

    device: str = "auto"
    precision: str = "auto"
    compile: bool = True
    expected_images: int | None = None
    keypoints: str = "coco"
    cuda_graph: bool = False


@dataclass(frozen=True)
class ModelMetadata(Resizing):
    """A model's input size, interpolation and capabilities.

    Attributes:
        embedding_dim: The length of an embedding, or 0 if the model has none.
        modalities: The values of `Modality` that the model reads.
        scores_pairs: Whether the model scores query-gallery pairs itself, instead of by cosine similarity.
        is_faster_compiled: Whether a compiled network beats torch's batches on many images.
    """

    embedding_dim: int
    modalities: Sequence[int] = (Modality.VISIBLE,)
    scores_pairs: bool = False
    is_faster_compiled: bool = True


class Backend(ABC):
    """One model, ready to run. Outputs are float32 and not normalized.

    Args:
        weights: What a gallery stores to recreate the backend: a description, and named arrays of any meaning.
        metadata: The model's input size and capabilities.
    """

    gpu_index: int | None = None

    def __init__(self, weights: Weights, metadata: ModelMetadata) -> None:
        self.weights, self.metadata = weights, metadata

    @cached_property
    def fingerprint(self) -> ModelFingerprint:
        """Identifies the models whose features are comparable with this one's."""
        return ModelFingerprint.from_model(self.weights)

    @abstractmethod
    def encode_images(
        self, sources: Iterable[IndexedSource], modality: Modality, unreadable: UnreadableHandler | None
    ) -> Iterator[Arrays]:
        """Yield the outputs of unlabeled images in chunks, in order. `inputs.map_images` describes the arguments."""

    @abstractmethod
    def encode_table(self, loader: "Loader", batches: Sequence[np.ndarray], flip: bool) -> Iterator[TableChunk]:
        """Yield the outputs of the rows of `loader.table` in `batches`, averaged with the mirror images' if `flip`."""

    def encode_text(self, sentences: Sequence[str]) -> Arrays:
        """Return the outputs of `sentences`. Required only if `metadata.modalities` includes text."""
        raise NotImplementedError

    def has_word(self, word: str) -> bool:
        """Return whether `word` is in the model's vocabulary."""
        return False

    def compute_scores(self, queries: Arrays, gallery: Arrays) -> np.ndarray:
        """Return the `[query_count, gallery_count]` similarities of two sets of outputs."""
        return queries["embedding"] @ gallery["embedding"].T


class PerImageBackend(Backend):
    """A backend whose worker threads each decode and embed one image at a time. Subclasses define `embed_image`."""

    @abstractmethod
    def embed_image(self, pixels: np.ndarray, modality: Modality, camera: int, is_only_image: bool) -> np.ndarray:
        """Return the `[embedding_dim]` embedding of one image. Several threads call this at once.

        Args:
            pixels: `[height, width, 3]` uint8 RGB, of `metadata.size`.
            modality: Visible or infrared.
            camera: An index into the model's training cameras, or `UNKNOWN`.
            is_only_image: True if no other image is pending, so that this call may use every core.
        """

    def encode_images(
        self, sources: Iterable[IndexedSource], modality: Modality, unreadable: UnreadableHandler | None
    ) -> Iterator[Arrays]:
        def embed_decoded(image: Image.Image, is_only_image: bool) -> np.ndarray:
            return self.embed_image(resize_image(image, self.metadata), modality, UNKNOWN, is_only_image)

        for embeddings in map_images(embed_decoded, sources, PER_IMAGE_CHUNK_SIZE, unreadable):
            yield {"embedding": np.stack(embeddings)}

    def encode_table(self, loader: "Loader", batches: Sequence[np.ndarray], flip: bool) -> Iterator[TableChunk]:
        def embed_row(row: int, _is_only_image: bool) -> np.ndarray:
            pixels, arguments = loader.read_pixels(row), (loader.table.modality[row], loader.camera[row], False)
            embedding = self.embed_image(pixels, *arguments)
            return (embedding + self.embed_image(pixels[:, ::-1].copy(), *arguments)) / 2 if flip else embedding

        rows, start = np.concatenate(batches), 0
        for embeddings in map_with_prefetch(embed_row, rows.tolist(), PER_IMAGE_CHUNK_SIZE):
            yield rows[start : start + len(embeddings)], {"embedding": np.stack(embeddings)}
            start += len(embeddings)
