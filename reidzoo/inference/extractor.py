"""`Extractor`: embeddings of images, boxes in a frame, or sentences."""

import logging
from collections.abc import Iterable, Iterator, Sized
from functools import cached_property
from itertools import batched
from typing import TYPE_CHECKING, Any

import numpy as np

from reidzoo.core.arrays import Arrays, normalize_rows
from reidzoo.core.errors import ReidError
from reidzoo.core.samples import Modality, parse_image_modality
from reidzoo.inference.backends.base import BackendOptions
from reidzoo.inference.backends.selection import select_backend
from reidzoo.inference.inputs import UnreadableHandler as UnreadableHandler
from reidzoo.inference.inputs import batch_promptly, is_one_image, iter_image_sources
from reidzoo.zoo.checkpoint import ModelFingerprint
from reidzoo.zoo.weights import Weights

if TYPE_CHECKING:
    from reidzoo.core.model import ReidModel
    from reidzoo.zoo.build import ModelSource

log = logging.getLogger(__name__)

TEXT_BATCH_SIZE = 64
MAX_LIVE_BATCH_SIZE = 512


class Extractor:
    """Computes unit-length embeddings, whose dot product is the cosine similarity.

    Images get the same preprocessing as in evaluation, with no flip and an unknown camera. An extractor can be shared
    between threads, and pickled.

    Args:
        model: A model from `build_model`, or anything that its `weights` argument takes. A model is copied, so later
            changes to it do not affect the extractor.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"cuda:N"`.
        precision: `"auto"`, `"fp32"`, `"bf16"` or `"fp16"`. `"auto"` is the device's fastest.
        compile: On a CPU, compile the model with OpenVINO at the first call, which takes a few seconds. A checkpoint's
            compiled network is cached on disk, so that later processes start without importing torch.
        expected_images: The total number of images, if known. The model is then compiled only if that saves time,
            in this process or through the cache.
        keypoints: The keypoint detector's weights, for a model that reads poses: `"coco"`, or the path of their file.
        cuda_graph: On a GPU, replay batches of up to 64 images as CUDA graphs, if the model declares
            `supports_cuda_graph`. A graph is captured at the fourth call with each batch size, during which no other
            thread may synchronize the device.

    Example:
        ```python
        extractor = Extractor("runs/my_run")
        features = extractor(["a.jpg", "b.jpg"])  # [2, embedding_dim]
        similarity = features[0] @ features[1]
        ```
    """

    def __init__(
        self,
        model: "ModelSource | Weights",
        *,
        device: str = "auto",
        precision: str = "auto",
        compile: bool = True,
        expected_images: int | None = None,
        keypoints: str = "coco",
        cuda_graph: bool = False,
    ) -> None:
        options = BackendOptions(str(device), precision, compile, expected_images, keypoints, cuda_graph)
        self._backend = select_backend(model, options)
        if not (self.weights.file or self.weights.trained_on.name):
            log.warning("This %s has no weights trained for re-identification, so it matches poorly.", self.name)

    @property
    def name(self) -> str:
        """The model's registered name."""
        return self.weights.model["name"]

    @property
    def embedding_dim(self) -> int:
        """The length of an embedding."""
        if not self._backend.metadata.embedding_dim:
            raise ReidError(f"{self.name} has no embedding, since it only scores pairs. Search it with a Gallery.")
        return self._backend.metadata.embedding_dim

    @property
    def image_size(self) -> tuple[int, int]:
        """The height and width to which images are resized."""
        return self._backend.metadata.size

    @property
    def scores_pairs(self) -> bool:
        """Whether the model scores each query-gallery pair itself, instead of comparing embeddings."""
        return self._backend.metadata.scores_pairs

    @property
    def gpu_index(self) -> int | None:
        """The index of the CUDA device, or None on a CPU."""
        return self._backend.gpu_index

    @property
    def weights(self) -> Weights:
        """The model's tensors and description, from which an equal extractor can be created."""
        return self._backend.weights

    @property
    def fingerprint(self) -> ModelFingerprint:
        """Identifies the model. Features are comparable only if their fingerprints match."""
        return self._backend.fingerprint

    @cached_property
    def model(self) -> "ReidModel":
        """A copy of the model in torch. Changes to it do not affect the extractor."""
        from reidzoo.zoo.build import resolve_model

        return resolve_model(self.weights)

    def __call__(
        self,
        images: Any = None,
        boxes: Any = None,
        *,
        text: str | Iterable[str] | None = None,
        modality: str = "visible",
        channels: str = "rgb",
        allow_empty: bool = False,
    ) -> np.ndarray:
        """Embed images, the boxes of one frame, or sentences.

        Args:
            images: One image or any iterable of them: paths, PIL images, or `[height, width, channels]` uint8 arrays.
            boxes: `[n, 4]` as left, top, right and bottom in pixels, clipped to the frame. `images` is then one frame.
            text: One sentence or an iterable of them, instead of `images`.
            modality: `"visible"` or `"infrared"`.
            channels: The channel order of arrays: `"rgb"`, or `"bgr"` for OpenCV's.
            allow_empty: Embed a box or an image without pixels as a black image, instead of raising `ReidError`.

        Returns:
            A float32 array of shape `[n, embedding_dim]`, with a unit-length row per image, box or sentence.

        Example:
            ```python
            features = extractor(frame, [[10, 20, 90, 200]], channels="bgr")
            ```
        """
        options: dict[str, Any] = {"modality": modality, "channels": channels, "allow_empty": allow_empty}
        chunks = self.stream(images, boxes, text=text, is_live=False, **options)
        return np.concatenate([np.empty((0, self.embedding_dim), np.float32), *chunks])

    def stream(
        self, images: Any = None, boxes: Any = None, *, is_live: bool = True, **keywords: Any
    ) -> Iterator[np.ndarray]:
        """Yield the rows that calling the extractor would return, in chunks and in bounded memory.

        Args:
            images: One image or any iterable of them, which may be infinite.
            boxes: `[n, 4]` boxes in the one frame that `images` is.
            is_live: True yields an iterator's rows as they arrive, since it may block. False waits for full batches.
            **keywords: `text`, `modality`, `channels`, `allow_empty` and `unreadable`, as for `iter_outputs`.

        Returns:
            An iterator of `[chunk_size, embedding_dim]` arrays.

        Example:
            ```python
            for features in extractor.stream(Path("crops").glob("*.jpg")):
                print(features.shape)
            ```
        """
        if self.scores_pairs:
            raise ReidError(f"{self.name} only scores pairs, and has no features. Search it with a Gallery.")
        return (chunk["embedding"] for chunk in self.iter_outputs(images, boxes, is_live=is_live, **keywords))

    def iter_outputs(
        self,
        images: Any = None,
        boxes: Any = None,
        *,
        text: str | Iterable[str] | None = None,
        modality: str = "visible",
        channels: str = "rgb",
        unreadable: UnreadableHandler | None = None,
        allow_empty: bool = False,
        is_live: bool = False,
    ) -> Iterator[Arrays]:
        """Yield all of the model's retrieval outputs in chunks. Unlike `stream`, this serves models that score pairs.

        Args:
            images: One image or any iterable of them.
            boxes: `[n, 4]` boxes in the one frame that `images` is.
            text: One sentence or an iterable of them, instead of `images`.
            modality: `"visible"` or `"infrared"`.
            channels: `"rgb"` or `"bgr"`.
            unreadable: Called as `unreadable(index, error)` for each file that cannot be decoded, which then gets no
                row. By default such a file raises `ReidError`.
            allow_empty: Embed a box or an image without pixels as a black image.
            is_live: As for `stream`.

        Returns:
            An iterator of dicts from output names to `[chunk_size, ...]` arrays.
        """
        if (images is None) == (text is None):
            raise ReidError("pass either images or text=. OpenCV returns None for a file that it cannot read.")
        inputs, modalities = images if text is None else text, self._backend.metadata.modalities
        may_block = is_live and not (isinstance(inputs, Sized) or is_one_image(inputs))
        if text is not None:
            if Modality.TEXT not in modalities:
                raise ReidError(f"{self.name} cannot read text. Use a model that was trained on captions.")
            sentences = [text] if isinstance(text, str) else text
            sentence_batches = (batch_promptly if may_block else batched)(sentences, TEXT_BATCH_SIZE)
            return (_normalize_outputs(self._backend.encode_text(batch)) for batch in sentence_batches)

        sources = enumerate(iter_image_sources(images, boxes, channels, allow_empty))
        if (image_modality := parse_image_modality(modality)) not in modalities:
            image_modality = Modality.VISIBLE  # a model with one stem reads infrared images with it
        return (
            _normalize_outputs(chunk)
            for batch in (batch_promptly(sources, MAX_LIVE_BATCH_SIZE) if may_block else [sources])
            for chunk in self._backend.encode_images(batch, image_modality, unreadable)
        )

    def compute_scores(self, queries: Arrays, gallery: Arrays) -> np.ndarray:
        """Score every query against every gallery item, by cosine similarity or with the model's pair scorer.

        Args:
            queries: Outputs from `iter_outputs`.
            gallery: Outputs from `iter_outputs`.

        Returns:
            A `[query_count, gallery_count]` array, in which higher is more similar.
        """
        return self._backend.compute_scores(queries, gallery)

    def has_word(self, word: str) -> bool:
        """Return whether `word` is in the vocabulary of a model that reads text."""
        return self._backend.has_word(word)


def _normalize_outputs(outputs: Arrays) -> Arrays:
    """Scale embeddings to unit length, after checking that all outputs are finite."""
    if not all(np.isfinite(values).all() for values in outputs.values()):
        raise ReidError("the model's outputs contain NaN or infinite values. Check the weights, or use precision=fp32.")
    return outputs | {"embedding": normalize_rows(outputs["embedding"])} if "embedding" in outputs else outputs
