"""The augmentations that a recipe names under `augment`. The image operations are in `transforms.py`.

A registered augmentation is built from `(options, preprocessing)`, and maps a `Batch` whose images are in [0, 1]
to a new one. It receives the whole `Batch` so that it can depend on a row's modality or move its keypoints.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt
from torch import nn

from reidzoo.core.batch import Batch, Preprocessing
from reidzoo.core.options import Fraction, Options
from reidzoo.core.registry import AUGMENTATIONS
from reidzoo.loading.transforms import (
    ImageAugmentation,
    RandomCrop,
    RandomErasing,
    RandomFlip,
    RandomGrayscale,
    RandomZoom,
)

Augmentation = Callable[[Batch], Batch]


class _BatchAugmentation(nn.Module):
    """Applies one of the built-in image augmentations to a `Batch`, including its keypoints."""

    supports_cuda_graph = True

    def __init__(self, augmentation: ImageAugmentation) -> None:
        super().__init__()
        self.augmentation = augmentation

    def forward(self, batch: Batch) -> Batch:
        images, keypoint_transform = self.augmentation.augment(batch.images)
        return batch.replace_images(images, keypoint_transform) if keypoint_transform else replace(batch, images=images)


class ProbabilityOptions(Options):
    """The options of `augment.flip`. Its module in `transforms.py` describes them."""

    probability: Fraction = 0.5


@AUGMENTATIONS.register("flip", ProbabilityOptions)
def build_flip(options: ProbabilityOptions, preprocessing: Preprocessing) -> Augmentation:
    """Flip horizontally."""
    return _BatchAugmentation(RandomFlip(options.probability))


class GrayscaleOptions(ProbabilityOptions):
    """The options of `augment.greyscale`. Its module in `transforms.py` describes them."""

    area: tuple[Fraction, Fraction] | None = None


@AUGMENTATIONS.register("greyscale", GrayscaleOptions)
def build_grayscale(options: GrayscaleOptions, preprocessing: Preprocessing) -> Augmentation:
    """Replace every channel by the luma, in the whole image or in a rectangle of the given `area`."""
    return _BatchAugmentation(RandomGrayscale(options.probability, options.area))


class CropOptions(Options):
    """The options of `augment.crop`. Its module in `transforms.py` describes them."""

    padding: NonNegativeInt = 10


@AUGMENTATIONS.register("crop", CropOptions)
def build_crop(options: CropOptions, preprocessing: Preprocessing) -> Augmentation:
    """Pad with black, then crop to the original size at a random offset."""
    return _BatchAugmentation(RandomCrop(options.padding))


class ZoomOptions(Options):
    """The options of `augment.zoom`. Its module in `transforms.py` describes them."""

    smallest: Annotated[float, Field(gt=0, le=1)] = 0.8  # RandomZoom's `min_scale`


@AUGMENTATIONS.register("zoom", ZoomOptions)
def build_zoom(options: ZoomOptions, preprocessing: Preprocessing) -> Augmentation:
    """Crop a window of random scale and offset, and resize it to the original size."""
    return _BatchAugmentation(RandomZoom(options.smallest))


class EraseOptions(ProbabilityOptions):
    """The options of `augment.erase`. Its module in `transforms.py` describes them."""

    area: tuple[Fraction, Fraction] = (0.02, 0.4)
    min_aspect: Annotated[float, Field(gt=0, le=1)] = 0.3
    fill: Literal["constant", "noise"] = "constant"


@AUGMENTATIONS.register("erase", EraseOptions)
def build_erase(options: EraseOptions, preprocessing: Preprocessing) -> Augmentation:
    """Overwrite a random rectangle (random erasing)."""
    mean, std = preprocessing.mean, preprocessing.std
    return _BatchAugmentation(
        RandomErasing(options.probability, options.area, options.min_aspect, options.fill, mean, std)
    )


def build_augmentations(nodes: Mapping[str, Mapping[str, Any]], preprocessing: Preprocessing) -> list[Augmentation]:
    """Build a recipe's augmentations, in order.

    Args:
        nodes: Each augmentation's options, by registered name, as in `{"flip": {}, "crop": {"padding": 10}}`.
        preprocessing: The model's preprocessing, whose statistics `erase` needs.
    """
    return [AUGMENTATIONS.build({**options, "name": name}, preprocessing) for name, options in nodes.items()]
