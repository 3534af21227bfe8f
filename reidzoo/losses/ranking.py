"""The bidirectional hinge ranking loss between captions and images, which Dual-Path and GALM use."""

from collections.abc import Mapping
from typing import Literal, get_args

import torch
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor, nn

from reidzoo.core.batch import Batch, EpochState, Outputs, OutputShape
from reidzoo.core.errors import ReidError
from reidzoo.core.registry import LOSSES
from reidzoo.core.samples import DatasetInfo, Modality
from reidzoo.core.term import TermOptions
from reidzoo.losses.base import WrapperTerm
from reidzoo.losses.inputs import (
    compute_in_float32,
    validate_choice,
    validate_labels,
    validate_tensor,
)

NegativeMining = Literal["random", "hardest", "all"]


class RankingLoss(nn.Module):
    """Each matching pair must outscore by `margin` a pair with a negative image, and one with a negative caption.

    The result is the sum of the two directions, averaged over the pairs. A batch of one identity gives 0.

    Args:
        margin: The margin of the hinge.
        negatives: Which negative each pair is compared with: a "random" one, the "hardest", or the mean over "all".

    Example:
        ```python
        scores = normalize(caption_features) @ normalize(image_features).T
        loss = RankingLoss(margin=0.2, negatives="hardest")(scores, labels)
        ```
    """

    def __init__(self, margin: float = 1.0, negatives: NegativeMining = "random") -> None:
        super().__init__()
        validate_choice("negatives", negatives, get_args(NegativeMining))
        self.margin, self.negatives = margin, negatives

    @compute_in_float32
    def forward(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Compute the scalar loss.

        Args:
            scores: `[captions, images]`, where caption i describes image i, or `[heads, captions, images]` for the
                mean of each head's loss.
            labels: The integer identity label of each pair, `[images]`.
        """
        validate_tensor("scores", scores, "captions, images", "heads, captions, images")
        if scores.shape[-2] != scores.shape[-1]:
            raise ReidError(f"scores must have as many captions as images, got {list(scores.shape)}.")
        validate_labels(labels, scores.shape[-1], scores.device)
        return self.compute_head_losses(scores.reshape(-1, *scores.shape[-2:]), labels).mean()

    def compute_head_losses(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Map float32 `scores`, `[heads, captions, images]`, to each head's loss, `[heads]`, without validation."""
        is_negative = labels[:, None] != labels
        both_directions = torch.stack([scores, scores.mT])
        hinges = (self.margin - scores.diagonal(0, 1, 2)[..., None] + both_directions).relu() * is_negative
        if self.negatives == "all":
            pair_losses = hinges.sum(3) / is_negative.sum(1).clamp(min=1)
        else:
            priority = hinges if self.negatives == "hardest" else (1 + torch.rand_like(hinges)) * is_negative
            pair_losses = hinges.gather(3, priority.argmax(3, keepdim=True))[..., 0]
        return pair_losses.sum(0).mean(1)


class RankingOptions(TermOptions):
    """The options of the `ranking` term. `RankingLoss` describes them."""

    input: str = "scores"
    margin: NonNegativeFloat = 1.0
    negatives: NegativeMining = "random"
    ease_in: NonNegativeInt = 0  # the number of epochs at the start of a stage that use negatives="all"


@LOSSES.register("ranking", RankingOptions)
class RankingTerm(WrapperTerm):
    """Hinge ranking loss between captions and images, in both directions."""

    supports_cuda_graph = True
    pairs_with = Modality.TEXT
    options: RankingOptions

    def __init__(self, options: RankingOptions, shapes: Mapping[str, OutputShape], info: DatasetInfo) -> None:
        super().__init__(options, shapes, info)
        self.loss = RankingLoss(options.margin, options.negatives)

    def on_epoch_start(self, state: EpochState) -> None:
        self.loss.negatives = "all" if state.epoch < self.options.ease_in else self.options.negatives

    def forward(self, outputs: Outputs, batch: Batch) -> Tensor:
        return self.loss.compute_head_losses(outputs[self.input], batch.identity[: len(batch.images)]) @ self.shares
