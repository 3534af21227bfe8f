"""GALM's pose input: keypoints rendered as confidence maps, and the CNN that encodes each body part's map."""

import torch
from torch import Tensor, nn

from reidzoo.core.samples import KEYPOINTS

PART_KEYPOINTS = {  # indices in the order of core/pose.py
    "head": (12, 13),
    "upper torso": (0, 3, 6, 9, 13),
    "arms": tuple(range(6)),
    "hands": (2, 5),
    "legs": tuple(range(6, 12)),
    "feet": (8, 11),
}
PART_MAP_SIZE = (96, 32)
_RIGHT_ARM, _RIGHT_LEG = ((0.3, 0.2), (0.25, 0.35), (0.24, 0.5)), ((0.4, 0.52), (0.4, 0.73), (0.4, 0.93))  # (x, y)


def create_template_keypoints() -> Tensor:
    """Return the keypoints, `[14, 3]`, of an upright body that faces the camera."""
    limbs = [
        (x if is_right else 1 - x, y)
        for limb in (_RIGHT_ARM, _RIGHT_LEG)
        for is_right in (True, False)
        for x, y in limb
    ]
    return torch.tensor([(x, y, 1.0) for x, y in (*limbs, (0.5, 0.03), (0.5, 0.17))])


def render_confidence_maps(keypoints: Tensor, size: tuple[int, int], aspect: float | None = None) -> Tensor:
    """Render each keypoint as a Gaussian, with a standard deviation of 1/48 of the image's height.

    Args:
        keypoints: `[batch, 14, 3]`.
        size: The maps' `(height, width)`.
        aspect: The image's width divided by its height, if that differs from the maps'.

    Returns:
        `[batch, 14, height, width]`, in channels-last memory format.
    """
    x, y, confidence = keypoints[..., None].unbind(2)

    def render_gaussian(center: Tensor, pixel_count: int, extent: float) -> Tensor:
        coordinates = (torch.arange(pixel_count, device=center.device) + 0.5) / pixel_count
        # The clamp prevents denormal numbers, which are very slow on a CPU.
        return (((coordinates - center) * 48 * extent).square() / -2).clamp(min=-20).exp()

    vertical = confidence * render_gaussian(y, size[0], 1)
    horizontal = render_gaussian(x, size[1], aspect or size[1] / size[0])
    return (vertical.mT[:, :, None] * horizontal.mT[:, None]).permute(0, 3, 1, 2)


class PoseCnn(nn.Module):
    """Maps keypoints, `[batch, 14, 3]`, to a feature for each body part, `[batch, 6, feature_dim]`.

    Args:
        base_channels: The channel count of the first of four convolutions. Each later one doubles it.
        feature_dim: The output's dimension.
        aspect: The image's width divided by its height.
    """

    part_masks: Tensor

    def __init__(self, base_channels: int, feature_dim: int, aspect: float) -> None:
        super().__init__()
        self.aspect, self.layers, in_channels = aspect, nn.Sequential(), 1
        for out_channels in (base_channels << stage for stage in range(4)):
            conv = nn.Conv2d(in_channels, out_channels, 3, 2, 1, bias=False)
            self.layers.extend([conv, nn.BatchNorm2d(out_channels), nn.ReLU()])
            in_channels = out_channels
        flattened_dim = in_channels * PART_MAP_SIZE[0] * PART_MAP_SIZE[1] // 16**2
        self.layers.extend([nn.Flatten(), nn.Linear(flattened_dim, feature_dim)])
        masks = [[float(index in indices) for index in range(KEYPOINTS)] for indices in PART_KEYPOINTS.values()]
        self.register_buffer("part_masks", torch.tensor(masks), persistent=False)

    def forward(self, keypoints: Tensor) -> Tensor:
        part_maps = self.part_masks @ render_confidence_maps(keypoints, PART_MAP_SIZE, self.aspect).flatten(2)
        return self.layers(part_maps.reshape(-1, 1, *PART_MAP_SIZE)).unflatten(0, (-1, len(PART_KEYPOINTS)))
