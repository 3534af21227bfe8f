"""The layers between a feature map and its classifier: pooling and batch normalization."""

import torch
from torch import Tensor, nn


def average_pool(maps: Tensor, dtype: torch.dtype | None = torch.float32) -> Tensor:
    """Average `[batch, channels, height, width]` to `[batch, channels]` in `dtype` (None keeps that of `maps`)."""
    return maps.permute(0, 2, 3, 1).mean((1, 2), dtype=dtype)  # the permutation makes the gradient channels-last


class BNNeck(nn.BatchNorm1d):
    """Batch normalization in float32 with a frozen zero bias, of `[batch, width]` or `[batch, heads, width]`.

    Args:
        width: The feature dimension of one head.
        heads: The number of heads. Each has its own statistics and scale.

    Example:
        ```python
        normalized = BNNeck(256, heads=4)(parts)  # [batch, 4, 256]
        ```
    """

    def __init__(self, width: int, heads: int = 1) -> None:
        super().__init__(heads * width)
        self.bias.requires_grad_(False)

    def forward(self, features: Tensor) -> Tensor:
        """Normalize `features`, and keep their shape."""
        return super().forward(features.flatten(1).float()).view(features.shape)
