"""Sun et al., "Circle Loss: A Unified Perspective of Pair Similarity Optimization", CVPR 2020.

This is the form for pairwise labels, which has no class weights.
"""

from collections.abc import Mapping

from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn.functional import softplus

from reidzoo.core.batch import OutputShape
from reidzoo.core.registry import LOSSES
from reidzoo.core.samples import DatasetInfo
from reidzoo.core.term import TermOptions
from reidzoo.losses.base import EmbeddingLoss, WrapperTerm
from reidzoo.losses.inputs import validate_positive
from reidzoo.losses.pairwise import MASKED_LOGIT, compute_pair_masks, compute_pairwise_cosines


class CircleLoss(EmbeddingLoss):
    """Raises positive pairs' cosines above `1 - margin` and lowers negative pairs' below `margin`.

    Each pair is weighted by its distance from its optimum. The result is the mean over the anchors that have both a
    positive and a negative in the batch, or 0 if none has.

    Args:
        margin: The relaxation factor, m in the paper.
        scale: The factor from cosines to logits, gamma in the paper.

    Example:
        ```python
        loss = CircleLoss(margin=0.25, scale=128)(features, labels)  # [batch, dim], [batch]
        ```
    """

    def __init__(self, margin: float = 0.4, scale: float = 80.0) -> None:
        super().__init__()
        validate_positive(scale=scale)
        self.margin, self.scale = margin, scale

    def compute_head_losses(self, heads: Tensor, labels: Tensor) -> Tensor:
        cosines, (is_positive, is_negative) = compute_pairwise_cosines(heads), compute_pair_masks(labels)
        positive_logits = self.scale * (1 + self.margin - cosines.detach()).relu() * (1 - self.margin - cosines)
        negative_logits = self.scale * (cosines.detach() + self.margin).relu() * (cosines - self.margin)
        anchor_losses = softplus(
            positive_logits.where(is_positive, MASKED_LOGIT).logsumexp(2)
            + negative_logits.where(is_negative, MASKED_LOGIT).logsumexp(2)
        )
        return anchor_losses.sum(1) / (is_positive.any(1) & is_negative.any(1)).sum().clamp(min=1)


class CircleOptions(TermOptions):
    """The options of the `circle` term. `CircleLoss` describes them."""

    margin: NonNegativeFloat = 0.4
    scale: PositiveFloat = 80.0


@LOSSES.register("circle", CircleOptions)
class CircleTerm(WrapperTerm):
    """Circle loss over a batch's positive and negative pairs."""

    supports_cuda_graph = True

    def __init__(self, options: CircleOptions, shapes: Mapping[str, OutputShape], info: DatasetInfo) -> None:
        super().__init__(options, shapes, info)
        self.loss = CircleLoss(options.margin, options.scale)
