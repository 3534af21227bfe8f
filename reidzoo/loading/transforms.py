"""Image augmentations as tensor modules. Each runs on a whole batch, on its device, with random draws per image.

The input is `[batch, 3, height, width]` or `[3, height, width]`, either uint8 or floating point in [0, 1], and the
output has the same shape and dtype. As with torchvision's transforms, `eval()` does not disable them.
`augment.py` registers them for recipes.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import affine_grid, grid_sample, pad

from reidzoo.core.batch import IMAGENET_MEAN, IMAGENET_STD, get_channel_statistics
from reidzoo.core.errors import ReidError
from reidzoo.core.pose import flip_keypoints, transform_keypoints

KeypointTransform = Callable[[Tensor], Tensor]
RECTANGLE_ATTEMPT_COUNT = 100


class ImageAugmentation(nn.Module):
    """The base class of the augmentations. It converts shapes and dtypes, and subclasses implement `augment`."""

    def forward(self, images: Tensor) -> Tensor:
        """Augment one image or a batch, and return it with its shape and dtype unchanged."""
        _validate_images(images)
        with torch.autocast(images.device.type, enabled=False):
            augmented, _ = self.augment(_convert_to_float(images.reshape(-1, *images.shape[-3:])))
        if images.dtype == torch.uint8:
            augmented = (augmented * 255).round_().clamp_(0, 255)
        return augmented.to(images.dtype).reshape(images.shape)

    def augment(self, images: Tensor) -> tuple[Tensor, KeypointTransform | None]:
        """Augment float32 `images`, `[batch, 3, height, width]` in [0, 1].

        Returns:
            The new images, and a function that moves `[batch, 14, 3]` keypoints with them (None if no pixel moved).
        """
        raise NotImplementedError


class RandomFlip(ImageAugmentation):
    """Flip each image horizontally.

    Args:
        probability: The probability that an image is flipped.

    Example:
        ```python
        images = RandomFlip()(images)  # [batch, 3, height, width]
        ```
    """

    supports_cuda_graph = True

    def __init__(self, probability: float = 0.5) -> None:
        super().__init__()
        _validate_fractions(probability=[probability])
        self.probability = probability

    def augment(self, images: Tensor) -> tuple[Tensor, KeypointTransform]:
        is_selected = _sample_image_mask(images, self.probability)
        flipped = torch.where(is_selected, images.flip(3), images)
        return flipped, lambda keypoints: torch.where(is_selected[..., 0], flip_keypoints(keypoints), keypoints)


class RandomGrayscale(ImageAugmentation):
    """Replace the three channels by the luma, in the whole image or in a random rectangle.

    Args:
        probability: The probability that an image is changed.
        area: The range of the rectangle's area, as fractions of the image. None converts the whole image.

    Example:
        ```python
        images = RandomGrayscale(probability=0.2, area=(0.02, 0.4))(images)
        ```
    """

    supports_cuda_graph = True

    def __init__(self, probability: float = 0.5, area: tuple[float, float] | None = None) -> None:
        super().__init__()
        _validate_fractions(probability=[probability], area=area or ())
        self.probability, self.area = probability, area

    def augment(self, images: Tensor) -> tuple[Tensor, None]:
        red, green, blue = images.split(1, dim=1)
        luma = 0.299 * red + 0.587 * green + 0.114 * blue
        if self.area is None:
            mask = _sample_image_mask(images, self.probability)
        else:
            mask = _sample_rectangle_mask(images, self.probability, self.area)
        return torch.where(mask, luma, images), None


class RandomCrop(ImageAugmentation):
    """Pad each image with black, then crop it to its original size at a random offset.

    Args:
        padding: The number of pixels added on each side, and so the largest shift.

    Example:
        ```python
        images = RandomCrop(padding=10)(images)
        ```
    """

    supports_cuda_graph = True

    def __init__(self, padding: int = 10) -> None:
        super().__init__()
        if not isinstance(padding, int) or padding < 0:
            raise ReidError(f"padding must be a non-negative number of pixels, got {padding!r}.")
        self.padding = padding

    def augment(self, images: Tensor) -> tuple[Tensor, KeypointTransform]:
        image_count, _, height, width = images.shape
        padded = pad(images.permute(0, 2, 3, 1), (0, 0, *[self.padding] * 4))
        windows = padded.unfold(1, height, 1).unfold(2, width, 1).permute(0, 1, 2, 4, 5, 3)
        top, left = torch.randint(2 * self.padding + 1, (2, image_count), device=images.device)
        cropped = windows[torch.arange(image_count, device=images.device), top, left].permute(0, 3, 1, 2)
        shift = torch.stack([(self.padding - left) / width, (self.padding - top) / height], dim=1)
        return cropped, lambda keypoints: transform_keypoints(keypoints, 1, shift)


class RandomZoom(ImageAugmentation):
    """Crop a window of random scale and offset, and resize it to the original size.

    Args:
        min_scale: The smallest ratio of the window's height and width to the image's.

    Example:
        ```python
        images = RandomZoom(min_scale=0.8)(images)
        ```
    """

    supports_cuda_graph = True

    def __init__(self, min_scale: float = 0.8) -> None:
        super().__init__()
        if not 0 < min_scale <= 1:
            raise ReidError(f"min_scale must be in (0, 1], got {min_scale}.")
        self.min_scale = min_scale

    def augment(self, images: Tensor) -> tuple[Tensor, KeypointTransform]:
        uniform = torch.rand(len(images), 3, device=images.device)
        scale = self.min_scale + (1 - self.min_scale) * uniform[:, :1]
        corner = uniform[:, 1:] * (1 - scale)
        affine = torch.cat([scale.expand(-1, 2).diag_embed(), (2 * corner + scale - 1)[..., None]], dim=2)
        grid = affine_grid(affine, list(images.shape), align_corners=False)
        zoomed = grid_sample(images, grid, padding_mode="border", align_corners=False)
        return zoomed, lambda keypoints: transform_keypoints(keypoints, 1 / scale[..., None], -corner / scale)


class RandomErasing(ImageAugmentation):
    """Overwrite a random rectangle. Zhong et al., "Random Erasing Data Augmentation", AAAI 2020.

    Apply it before normalization. The fill values are those that the reference implementations write after it.

    Args:
        probability: The probability that an image is changed.
        area: The range of the rectangle's area, as fractions of the image.
        min_aspect: The rectangle's height / width ratio is between `min_aspect` and `1 / min_aspect`.
        fill: "constant" writes pixels that normalize to `mean`, with a uniform aspect ratio (Bag of Tricks).
            "noise" writes pixels that normalize to N(0, 1), with a log-uniform aspect ratio (TransReID).
        mean: The per-channel mean of the later normalization.
        std: Its per-channel standard deviation.

    Example:
        ```python
        images = RandomErasing(probability=0.5)(images)
        ```
    """

    supports_cuda_graph = True

    def __init__(
        self,
        probability: float = 0.5,
        area: tuple[float, float] = (0.02, 0.4),
        min_aspect: float = 0.3,
        fill: Literal["constant", "noise"] = "constant",
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
    ) -> None:
        super().__init__()
        _validate_fractions(probability=[probability], area=area)
        if not 0 < min_aspect <= 1:
            raise ReidError(f"min_aspect must be in (0, 1], got {min_aspect}.")
        if fill not in ("constant", "noise"):
            raise ReidError(f"fill must be 'constant' or 'noise', got {fill!r}.")
        self.probability, self.area, self.min_aspect, self.fill = probability, area, min_aspect, fill
        self.mean, self.std = tuple(mean), tuple(std)

    def augment(self, images: Tensor) -> tuple[Tensor, None]:
        mean, std = get_channel_statistics(self.mean, self.std, images.device)
        is_noise = self.fill == "noise"
        # Sampling in channels-last memory order is several times faster.
        values = torch.randn_like(images.permute(0, 2, 3, 1)).permute(0, 3, 1, 2) if is_noise else mean
        mask = _sample_rectangle_mask(images, self.probability, self.area, self.min_aspect, is_log_uniform=is_noise)
        return torch.where(mask, values * std + mean, images), None


class Normalize(nn.Module):
    """Convert images to normalized float32, for a network from outside reidzoo.

    A reidzoo model does not need it, because it normalizes uint8 input with its own statistics.

    Args:
        mean: The per-channel mean, on a scale of [0, 1].
        std: The per-channel standard deviation.

    Example:
        ```python
        dataset = ImageDataset(table, image_size=(256, 128), transform=nn.Sequential(RandomFlip(), Normalize()))
        ```
    """

    def __init__(self, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD) -> None:
        super().__init__()
        self.mean, self.std = tuple(mean), tuple(std)

    def forward(self, images: Tensor) -> Tensor:
        """Normalize one image or a batch, either uint8 or floating point in [0, 1]."""
        _validate_images(images)
        mean, std = get_channel_statistics(self.mean, self.std, images.device)
        return (_convert_to_float(images) - mean) / std


def _convert_to_float(images: Tensor) -> Tensor:
    return images.float() / 255 if images.dtype == torch.uint8 else images.float()


def _validate_images(images: Tensor) -> None:
    if not isinstance(images, Tensor):
        raise ReidError(f"images must be a tensor, got {type(images).__name__}.")
    has_valid_dtype = images.dtype == torch.uint8 or images.is_floating_point()
    if images.ndim not in (3, 4) or images.shape[-3] != 3 or not has_valid_dtype:
        raise ReidError(
            "images must be [3, height, width] or [batch, 3, height, width], in uint8 or floating point, "
            f"got {list(images.shape)} in {images.dtype}."
        )


def _validate_fractions(**arguments: Sequence[float]) -> None:
    for name, values in arguments.items():
        for value in values:
            if not 0 <= value <= 1:
                raise ReidError(f"{name} must be in [0, 1], got {value}.")


def _sample_image_mask(images: Tensor, probability: float) -> Tensor:
    """Select whole images, as a `[batch, 1, 1, 1]` mask."""
    return torch.rand(len(images), 1, 1, 1, device=images.device) < probability


def _sample_rectangle_mask(
    images: Tensor, probability: float, area: tuple[float, float], min_aspect: float = 0.3, is_log_uniform: bool = False
) -> Tensor:
    """Select the first of many sampled rectangles that fits each image, as a `[batch, 1, height, width]` mask."""
    image_count, _, height, width = images.shape
    area_uniform, aspect_uniform = torch.rand(2, image_count, RECTANGLE_ATTEMPT_COUNT, device=images.device)
    areas = (area[0] + area_uniform * (area[1] - area[0])) * height * width
    if is_log_uniform:
        aspects = ((1 - 2 * aspect_uniform) * math.log(min_aspect)).exp()
    else:
        aspects = min_aspect + aspect_uniform * (1 / min_aspect - min_aspect)
    heights, widths = (areas * aspects).sqrt().round(), (areas / aspects).sqrt().round()
    has_fit, first_fit_index = ((heights < height) & (widths < width)).max(dim=1, keepdim=True)

    def sample_interval_mask(lengths: Tensor, size: int) -> Tensor:
        length = lengths.gather(1, first_fit_index)
        offset = torch.arange(size, device=images.device) - (torch.rand_like(length) * (size - length + 1)).floor()
        return (offset >= 0) & (offset < length)

    is_selected = has_fit & (torch.rand(image_count, 1, device=images.device) < probability)
    row_mask = sample_interval_mask(heights, height) & is_selected
    return row_mask[:, None, :, None] & sample_interval_mask(widths, width)[:, None, None, :]
