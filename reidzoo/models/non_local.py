"""Residual attention blocks without a softmax (non-local blocks), over a feature map's positions or channels."""

import torch
from torch import Tensor, nn


def compute_linear_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Return `queries @ keys.T @ values / key_count` for `[batch, rows, dim]` inputs, in the cheaper order."""
    if queries.dtype == torch.float16:  # the sums would overflow
        with torch.autocast(queries.device.type, enabled=False):
            return compute_linear_attention(queries.float(), keys.float(), values.float())
    (query_count, key_dim), (key_count, value_dim) = queries.shape[1:], values.shape[1:]
    if query_count * key_count * (key_dim + value_dim) < (query_count + key_count) * key_dim * value_dim:
        return (queries @ keys.transpose(-2, -1) / key_count) @ values
    return queries @ (keys.transpose(-2, -1) @ values / key_count)


def create_zero_batch_norm(channel_count: int) -> nn.BatchNorm2d:
    """Create a batch norm with zero scale. A residual branch that ends in it starts by leaving its input unchanged."""
    norm = nn.BatchNorm2d(channel_count)
    nn.init.zeros_(norm.weight)
    return norm


class _NonLocalBlock(nn.Module):
    """Adds to a map `x` the values that its queries gather from a `source` map."""

    def __init__(self, in_channels: int, source_channels: int, inner_channels: int) -> None:
        super().__init__()
        self.query = nn.Conv2d(in_channels, inner_channels, 1)
        self.key = nn.Conv2d(source_channels, inner_channels, 1)
        self.value = nn.Conv2d(source_channels, inner_channels, 1)
        self.output = nn.Sequential(nn.Conv2d(inner_channels, in_channels, 1), create_zero_batch_norm(in_channels))

    def _add_residual(self, x: Tensor, attended: Tensor) -> Tensor:
        """`attended` is `[batch, positions, inner_channels]`."""
        return x + self.output(attended.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2))


class PositionAttention(_NonLocalBlock):
    """Each position of a map attends to all positions of a source map, which by default is the same map.

    Args:
        in_channels: The map's channel count.
        source_channels: The source map's channel count.
        inner_channels: The channel count of the queries, keys and values.
        chunk_count: Split the positions into this many chunks, and concatenate the chunks' channels.
    """

    def __init__(self, in_channels: int, source_channels: int, inner_channels: int, chunk_count: int = 1) -> None:
        super().__init__(in_channels, source_channels, inner_channels)
        self.chunk_count = chunk_count

    def forward(self, x: Tensor, source: Tensor | None = None) -> Tensor:
        """Return a map with the shape of `x`, `[batch, in_channels, height, width]`."""
        source = x if source is None else source
        chunked = (
            projected.flatten(2).transpose(-2, -1).unflatten(1, (self.chunk_count, -1)).transpose(1, 2).flatten(2)
            for projected in (self.query(x), self.key(source), self.value(source))
        )
        attended = compute_linear_attention(*chunked)
        return self._add_residual(x, attended.unflatten(2, (self.chunk_count, -1)).transpose(1, 2).flatten(1, 2))


class ChannelAttention(_NonLocalBlock):
    """Each channel of a map attends to all channels of a source map, which has the same or twice the resolution."""

    def forward(self, x: Tensor, source: Tensor) -> Tensor:
        """Return a map with the shape of `x`, `[batch, in_channels, height, width]`."""
        if source.shape[2:] != x.shape[2:]:  # a strided output convolution would discard the other positions
            source = source[:, :, ::2, ::2].contiguous(memory_format=torch.channels_last)
        projected = (maps.flatten(2) for maps in (self.query(x), self.key(source), self.value(source)))
        return self._add_residual(x, compute_linear_attention(*projected).transpose(-2, -1).contiguous())
