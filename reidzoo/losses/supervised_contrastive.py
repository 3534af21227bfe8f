"""Khosla et al., "Supervised Contrastive Learning", NeurIPS 2020.

This is the form that averages over positives outside the logarithm.
"""

from collections.abc import Mapping

from pydantic import PositiveFloat
from torch import Tensor

from reidzoo.core.batch import OutputShape
from reidzoo.core.registry import LOSSES
from reidzoo.core.samples import DatasetInfo
from reidzoo.core.term import TermOptions
from reidzoo.losses.base import EmbeddingLoss, WrapperTerm
from reidzoo.losses.inputs import validate_positive
from reidzoo.losses.pairwise import MASKED_LOGIT, compute_pair_masks, compute_pairwise_cosines


class SupervisedContrastiveLoss(EmbeddingLoss):
    """The mean negative log-probability of an anchor's positives, in a softmax over its cosines with all other rows.

    The result is the mean over the anchors that have a positive in the batch, or 0 if none has. In a batch of one
    identity the softmax covers the positives alone.

    Args:
        temperature: The divisor from cosines to logits.

    Example:
        ```python
        loss = SupervisedContrastiveLoss(temperature=0.1)(features, labels)  # [batch, dim], [batch]
        ```
    """

    def __init__(self, temperature: float = 0.1) -> None:
        super().__init__()
        validate_positive(temperature=temperature)
        self.temperature = temperature

    def compute_head_losses(self, heads: Tensor, labels: Tensor) -> Tensor:
        is_positive, is_negative = compute_pair_masks(labels)
        logits = (compute_pairwise_cosines(heads) / self.temperature).where(is_positive | is_negative, MASKED_LOGIT)
        anchor_losses = (-logits.log_softmax(2)).where(is_positive, 0).sum(2) / is_positive.sum(1).clamp(min=1)
        return anchor_losses.sum(1) / is_positive.any(1).sum().clamp(min=1)


class SupervisedContrastiveOptions(TermOptions):
    """The options of the `supervised_contrastive` term. `SupervisedContrastiveLoss` describes them."""

    temperature: PositiveFloat = 0.1


@LOSSES.register("supervised_contrastive", SupervisedContrastiveOptions)
class SupervisedContrastiveTerm(WrapperTerm):
    """Supervised contrastive loss: a softmax over each image's cosines with the rest of its batch."""

    supports_cuda_graph = True

    def __init__(
        self, options: SupervisedContrastiveOptions, shapes: Mapping[str, OutputShape], info: DatasetInfo
    ) -> None:
        super().__init__(options, shapes, info)
        self.loss = SupervisedContrastiveLoss(options.temperature)
