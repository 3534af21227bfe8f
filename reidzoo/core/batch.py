"""The types of a model's input and output: `Batch`, `Outputs`, `OutputShape` and `Preprocessing`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from reidzoo.core.errors import ReidError
from reidzoo.core.resizing import Resizing
from reidzoo.core.samples import IMAGE_MODALITIES, POSE, UNKNOWN, Modality, parse_image_modality

Outputs = dict[str, Tensor]  # "embedding" is for retrieval; loss terms or the scorer read the other entries
Scorer = Callable[[Outputs, Outputs], Tensor]  # (queries, gallery) -> [queries, gallery]; higher is more similar
Interpolation = Literal["bilinear", "bicubic", "lanczos"]

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Batch:
    """The input of `ReidModel.encode` and of loss terms.

    Rows are sorted by modality: visible images, then infrared images, then captions. Labels have one entry per row.

    Attributes:
        images: Normalized RGB images, `[image_count, 3, height, width]`. Augmentations receive them in [0, 1].
        row: Each row's index in the sample table, `[row_count]`.
        identity: Identity labels, `[row_count]`. In training they range from 0 to `info.identities - 1`.
        camera: Indices into the model's training cameras, or `UNKNOWN` (-1), `[row_count]`.
        modality: `Modality` values, `[row_count]`. It stays on the CPU, so reading it never synchronizes a GPU.
        tokens: The result of the model's `tokenize`, `[caption_count, ...]`, or None without captions. It is on the
            CPU, except while a CUDA graph is captured.
        extras: The table's extra columns by name, each `[row_count, ...]`.
        global_batch: In distributed training, the labels of all processes' rows. Its images have no pixels.

    Example:
        ```python
        outputs = model.encode(Batch.from_images(normalized_images))
        ```
    """

    images: Tensor
    row: Tensor
    identity: Tensor
    camera: Tensor
    modality: Tensor
    tokens: Tensor | None = None
    extras: Mapping[str, Tensor] = field(default_factory=dict)
    global_batch: "Batch | None" = None

    @classmethod
    def from_images(cls, images: Tensor, modality: Modality = Modality.VISIBLE) -> Self:
        """Wrap normalized `images` of one `modality`, with unknown labels."""
        unknown = torch.full((len(images),), UNKNOWN, device=images.device)
        return cls(images, unknown, unknown, unknown, torch.full((len(images),), modality))

    @classmethod
    def from_captions(cls, tokens: Tensor, device: torch.device) -> Self:
        """Wrap the `tokens` of captions, with unknown labels on `device`."""
        unknown = torch.full((len(tokens),), UNKNOWN, device=device)
        modality = torch.full((len(tokens),), Modality.TEXT)
        return cls(torch.empty(0, 3, 1, 1, device=device), unknown, unknown, unknown, modality, tokens)

    def replace_images(self, images: Tensor, keypoint_transform: Callable[[Tensor], Tensor]) -> Self:
        """Return a batch with geometrically transformed `images`, and `keypoint_transform` applied to any keypoints."""
        if POSE not in self.extras:
            return replace(self, images=images)
        image_keypoints, caption_keypoints = self.extras[POSE].tensor_split([len(images)])
        keypoints = torch.cat([keypoint_transform(image_keypoints), caption_keypoints])
        return replace(self, images=images, extras={**self.extras, POSE: keypoints})


def parse_image_modalities(modalities: Any, image_count: int) -> list[int]:
    """Return a `Modality` value for each image, from one word or value, or from a sequence, array or tensor of them."""
    values = modalities.tolist() if hasattr(modalities, "tolist") else modalities
    values = [values] * image_count if isinstance(values, str) or not isinstance(values, Sequence) else values
    if len(values) != image_count:
        raise ReidError(f"expected one modality for each of {image_count} images, got {len(values)}.")
    parsed = [parse_image_modality(value) if isinstance(value, str) else value for value in values]
    for value in parsed:
        if value not in IMAGE_MODALITIES:
            raise ReidError(f"a modality must be 'visible' or 'infrared', or 0 or 1, got {value!r}.")
    return list(map(int, parsed))


@dataclass(frozen=True)
class OutputShape:
    """Describes one model output, which is `[batch, width]` or `[batch, heads, width]`. Loss terms are sized from it.

    Attributes:
        width: The feature dimension of one head.
        shares: Each head's weight in a loss. The weights need not sum to 1.
        sets: The sizes of consecutive groups of heads that the triplet term mines together. By default it mines
            each head separately.

    Example:
        ```python
        self.output_shapes = {"parts": OutputShape(256, shares=(0.25,) * 4), "embedding": OutputShape(1024)}
        ```
    """

    width: int
    shares: tuple[float, ...] = (1.0,)
    sets: tuple[int, ...] = ()


@dataclass(frozen=True)
class Preprocessing(Resizing):
    """A model's preprocessing: resize the whole RGB crop to `size`, scale it to [0, 1], then normalize it.

    Attributes:
        mean: The per-channel mean to subtract.
        std: The per-channel standard deviation to divide by.
    """

    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    def get_statistics(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return `mean` and `std` as `[3, 1, 1]` tensors on `device`."""
        return get_channel_statistics(self.mean, self.std, device)

    def normalize(self, images: Tensor) -> Tensor:
        """Normalize RGB `images`, `[batch, 3, height, width]` in [0, 1]."""
        mean, std = self.get_statistics(images.device)
        return (images - mean).div_(std)


@cache  # each copy to a GPU would synchronize it, and cannot be captured in a CUDA graph
def get_channel_statistics(
    mean: tuple[float, ...], std: tuple[float, ...], device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return `mean` and `std` as cached `[3, 1, 1]` tensors on `device`."""
    with torch.inference_mode(False):
        statistics = torch.tensor([mean, std], dtype=torch.float32, device=device)[:, :, None, None]
        return statistics[0], statistics[1]


def convert_pixels_to_float(pixels: Tensor) -> Tensor:
    """Convert uint8 `[batch, height, width, 3]` to channels-last float32 `[batch, 3, height, width]` in [0, 1]."""
    return pixels.float().div_(255).permute(0, 3, 1, 2)


@dataclass
class EpochState:
    """The argument of `on_epoch_start`, for any sampler or loss term that defines that method.

    Attributes:
        stage: The stage's name.
        epoch: The epoch's index within the stage, from 0.
        identity: The identity of each training row, `[row_count]`.
        extract: Computes the embedding of every training row. Read `features` instead, which caches it.

    Example:
        ```python
        def on_epoch_start(self, state):
            self.prototypes = state.centres
        ```
    """

    stage: str
    epoch: int
    identity: Tensor
    extract: Callable[[], Tensor]

    @cached_property
    def features(self) -> Tensor:
        """Unit-length embeddings, `[row_count, embedding_dim]`. The first read runs the model on the training set."""
        return normalize(self.extract())

    @cached_property
    def centres(self) -> Tensor:
        """The unit-length mean of each identity's `features`, `[identity_count, embedding_dim]`."""
        return compute_identity_centers(self.features, self.identity)


def compute_identity_centers(features: Tensor, identity: Tensor) -> Tensor:
    """Return the unit-length mean of each identity's rows of `features`, as `[identity.max() + 1, embedding_dim]`."""
    return normalize(features.new_zeros(int(identity.max()) + 1, features.shape[1]).index_add(0, identity, features))
