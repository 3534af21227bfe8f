"""Geometric transforms of a body's 14 keypoints, `[..., 14, 3]`: x and y as fractions of the image, and a confidence.

The order is: right shoulder, elbow and wrist; the left ones; right hip, knee and ankle; the left ones; head top; neck.
"""

import torch
from torch import Tensor


def flip_keypoints(keypoints: Tensor) -> Tensor:
    """Mirror `keypoints` horizontally, which also swaps the left and right joints."""
    arms, legs, head = keypoints.split([6, 6, 2], dim=-2)
    swapped = torch.cat([arms.roll(3, -2), legs.roll(3, -2), head], dim=-2)
    return torch.cat([1 - swapped[..., :1], swapped[..., 1:]], dim=-1)


def transform_keypoints(keypoints: Tensor, scale: Tensor | float, shift: Tensor) -> Tensor:
    """Multiply the coordinates of `keypoints`, `[batch, 14, 3]`, by `scale`, and add `shift`, `[batch, 2]`."""
    return torch.cat([keypoints[..., :2] * scale + shift[:, None], keypoints[..., 2:]], dim=-1)
