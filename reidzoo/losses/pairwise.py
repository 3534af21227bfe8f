"""Distances, similarities and masks over all pairs of a batch's rows, for the metric losses."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

MASKED_LOGIT = -1e30  # it has no weight in a softmax, and unlike -inf it keeps a fully masked row finite


def compute_pairwise_distances(features: Tensor, others: Tensor | None = None) -> Tensor:
    """Return the Euclidean distances, `[..., n, m]`, from `features`, `[..., n, dim]`, to `others` or to themselves.

    Distances are at least 1e-6, so that the gradient of the square root is finite.
    """
    squares = features.square().sum(-1)
    others, other_squares = (features, squares) if others is None else (others, others.square().sum(-1))
    squared = squares[..., :, None] + other_squares[..., None, :] - 2 * features @ others.transpose(-1, -2)
    return squared.clamp(min=1e-12).sqrt()


def compute_pairwise_cosines(features: Tensor) -> Tensor:
    """Return the cosine similarities, `[..., n, n]`, between the rows of `features`, `[..., n, dim]`."""
    unit_features = normalize(features, dim=-1)
    return unit_features @ unit_features.mT


def compute_pair_masks(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return `[n, n]` masks of the positive pairs (excluding each row with itself) and of the negative pairs."""
    is_negative = labels[:, None] != labels
    return ~(is_negative | torch.eye(len(labels), dtype=torch.bool, device=labels.device)), is_negative
