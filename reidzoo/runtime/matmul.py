"""The float32 matrix product that computes similarity scores."""

from torch import Tensor
from torch.nn.functional import conv2d, linear

MIN_ONEDNN_QUERY_COUNT = 32


def compute_dot_products(queries: Tensor, gallery: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Return `queries @ gallery.T + offsets`: [q, d], [g, d] and [g] give [q, g]."""
    if queries.device.type != "cpu":
        return linear(queries, gallery, offsets)
    # As a 1x1 convolution the product goes to oneDNN, which is twice as fast as MKL on AMD processors.
    # The dilation changes nothing, but without it torch avoids oneDNN when it has one thread.
    pixels = queries.contiguous()[None, :, None].permute(0, 3, 1, 2)
    return conv2d(pixels, gallery[:, :, None, None], offsets, dilation=2)[0, :, :, 0].T


def compute_dot_products_any_size(queries: Tensor, gallery: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Like `compute_dot_products`, but also fast for a few queries, where oneDNN's repacking of `gallery` dominates.

    The two code paths round differently, so a score can depend on the query count in its last bits.
    """
    return (linear if len(queries) < MIN_ONEDNN_QUERY_COUNT else compute_dot_products)(queries, gallery, offsets)
