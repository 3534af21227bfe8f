"""The classifier that the margin-based softmax losses share."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from reidzoo.losses.base import ClassifierLoss
from reidzoo.losses.inputs import validate_positive

WEIGHT_STD = 0.01


class CosineClassifierLoss(ClassifierLoss):
    """Cross-entropy over scaled cosines between features and class weights, with a margin on the true class.

    Attributes:
        weight: The class weights, `[head_count * class_count, embedding_dim]`.
    """

    def __init__(self, embedding_dim: int, class_count: int, margin: float, scale: float, head_count: int) -> None:
        super().__init__(embedding_dim, class_count, head_count)
        validate_positive(scale=scale)
        self.margin, self.scale = margin, scale
        self.weight = nn.Parameter(WEIGHT_STD * torch.randn(head_count * class_count, embedding_dim))

    def apply_margin(self, cosines: Tensor) -> Tensor:
        """Return the reduced `cosines` of the true classes."""
        raise NotImplementedError

    def compute_head_losses(self, heads: Tensor, labels: Tensor) -> Tensor:
        weight = normalize(self.weight.to(heads.dtype), dim=1).unflatten(0, (self.head_count, -1))
        cosines = normalize(heads, dim=2) @ weight.mT  # [heads, batch, classes]
        targets = labels.expand(len(heads), -1)[..., None]
        logits = self.scale * cosines.scatter(2, targets, self.apply_margin(cosines.gather(2, targets)))
        return -logits.log_softmax(2).gather(2, targets).mean((1, 2))
