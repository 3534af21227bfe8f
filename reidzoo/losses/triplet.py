"""Hermans et al., "In Defense of the Triplet Loss for Person Re-Identification", 2017.

Weighted mining is AGW's "weighted regularization triplet" (Ye et al., TPAMI 2021).
"""

import math
from collections.abc import Mapping
from typing import Literal, get_args

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import pad, softplus

from reidzoo.core.batch import Batch, Outputs, OutputShape
from reidzoo.core.registry import LOSSES
from reidzoo.core.samples import DatasetInfo
from reidzoo.core.term import TermOptions, TermResult
from reidzoo.losses.base import EmbeddingLoss, WrapperTerm
from reidzoo.losses.inputs import validate_choice
from reidzoo.losses.pairwise import MASKED_LOGIT, compute_pairwise_distances

Mining = Literal["hardest", "weighted"]


class TripletLoss(EmbeddingLoss):
    """Batch-hard triplet loss: each anchor's hardest positive must be closer than its hardest negative by `margin`.

    Distances are Euclidean, on the features as given, and the result is the mean over all anchors. An anchor counts
    as its own positive, at distance 0. A batch of one identity gives 0.

    Args:
        margin: The margin of the hinge. None selects the soft margin, `softplus(positive - negative)`.
        mining: "hardest" takes the farthest positive and the nearest negative. "weighted" takes means that a softmax
            weights toward them.
        leak: For weighted mining, a constant added to the negatives' sum of `exp(-distance)`. AGW's code uses 1e-6,
            so its negatives lose their weight at distances above about 14.
        positive_leak: The same for the positives' sum of `exp(distance - largest distance)`.

    Example:
        ```python
        loss = TripletLoss(margin=0.3)(features, labels)  # [batch, dim], [batch]
        ```
    """

    def __init__(
        self, margin: float | None = 0.3, mining: Mining = "hardest", leak: float = 0.0, positive_leak: float = 0.0
    ) -> None:
        super().__init__()
        validate_choice("mining", mining, get_args(Mining))
        self.margin, self.mining, self.leak, self.positive_leak = margin, mining, leak, positive_leak

    def compute_head_losses(self, heads: Tensor, labels: Tensor) -> Tensor:
        return self.compute_anchor_losses(heads, labels).mean(1)

    def compute_anchor_losses(self, features: Tensor, labels: Tensor) -> Tensor:
        """Map float32 `features`, `[..., batch, dim]`, to each anchor's loss, `[..., batch]`, without validation."""
        distances, is_positive = compute_pairwise_distances(features), labels[:, None] == labels
        hardest_positive = distances.masked_fill(~is_positive, 0).amax(-1)
        if self.mining == "hardest":
            difference = hardest_positive - distances.masked_fill(is_positive, torch.inf).amin(-1)
        else:
            positive_logits = distances - hardest_positive[..., None]
            positive_weights = _compute_masked_softmax(positive_logits, is_positive, self.positive_leak)
            weights = positive_weights - _compute_masked_softmax(-distances, ~is_positive, self.leak)
            difference = (weights * distances).sum(-1).masked_fill(is_positive.all(-1), -torch.inf)
        return softplus(difference) if self.margin is None else (difference + self.margin).relu()


def _compute_masked_softmax(logits: Tensor, mask: Tensor, leak: float) -> Tensor:
    """The softmax over the entries that `mask` selects, with `leak` added to its denominator."""
    padded = pad(logits.masked_fill(~mask, MASKED_LOGIT), (0, 1), value=math.log(leak) if leak else MASKED_LOGIT)
    return padded.softmax(-1)[..., :-1]


class TripletOptions(TermOptions):
    """The options of the `triplet` term. `TripletLoss` describes them."""

    margin: NonNegativeFloat | None = 0.3
    mining: Mining = "hardest"
    leak: NonNegativeFloat = 0.0
    positive_leak: NonNegativeFloat = 0.0


@LOSSES.register("triplet", TripletOptions)
class TripletTerm(WrapperTerm):
    """Batch-hard triplet loss: each image's hardest positive must be closer than its hardest negative."""

    supports_cuda_graph = True

    def __init__(self, options: TripletOptions, shapes: Mapping[str, OutputShape], info: DatasetInfo) -> None:
        super().__init__(options, shapes, info)
        self.loss = TripletLoss(options.margin, options.mining, options.leak, options.positive_leak)
        self.head_group_sizes = shapes[self.input].sets

    def forward(self, outputs: Outputs, batch: Batch) -> TermResult:
        heads = self.heads(outputs)
        if self.head_group_sizes:
            group_losses = [
                self.loss.compute_anchor_losses(group.flatten(0, 1), batch.identity.repeat(len(group)))
                for group in heads.split(self.head_group_sizes)
            ]
            anchor_losses = torch.cat(group_losses).view(len(self.shares), -1)
        else:
            anchor_losses = self.loss.compute_anchor_losses(heads, batch.identity)
        # The soft margin's loss is never 0. It exceeds softplus(0) if the positive is farther than the negative.
        is_active = anchor_losses > (math.log(2) if self.loss.margin is None else 0)
        return anchor_losses.mean(1) @ self.shares, {"active_fraction": is_active.float().mean()}
