"""GALM's part classification loss.

Jing et al., "Pose-Guided Joint Global and Attentive Local Matching Network for Text-Based Person Search", 2018.
"""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.nn.functional import linear

from reidzoo.core.batch import Batch, Outputs, OutputShape
from reidzoo.core.errors import ReidError
from reidzoo.core.registry import LOSSES
from reidzoo.core.samples import DatasetInfo
from reidzoo.core.term import TermOptions
from reidzoo.losses.base import WrapperTerm
from reidzoo.losses.inputs import compute_in_float32, split_heads, validate_positive


class PartIdentityLoss(nn.Module):
    """The cross-entropy of a linear classifier that predicts which part a feature is from. With one part it is 0.

    Args:
        embedding_dim: The dimension of one part's feature.
        part_count: The number of parts.

    Example:
        ```python
        loss = PartIdentityLoss(embedding_dim=1024, part_count=6)(part_features)  # [batch, 6, 1024]
        ```
    """

    def __init__(self, embedding_dim: int, part_count: int) -> None:
        super().__init__()
        validate_positive(embedding_dim=embedding_dim, part_count=part_count)
        self.classifier = nn.Linear(embedding_dim, part_count)

    @compute_in_float32
    def forward(self, features: Tensor) -> Tensor:
        """Compute the scalar loss of `features`, `[batch, part_count, embedding_dim]`."""
        parts = split_heads(features)
        weight, bias = self.classifier.weight.to(parts.dtype), self.classifier.bias.to(parts.dtype)
        if (len(parts), parts.shape[2]) != weight.shape:
            raise ReidError(f"features must be [batch, {len(weight)}, {weight.shape[1]}], got {list(features.shape)}.")
        return -linear(parts, weight, bias).log_softmax(2).diagonal(0, 0, 2).mean()


@LOSSES.register("part_identity", TermOptions)
class PartIdentityTerm(WrapperTerm):
    """GALM's part loss: classifies which head each feature is from."""

    supports_cuda_graph = True

    def __init__(self, options: TermOptions, shapes: Mapping[str, OutputShape], info: DatasetInfo) -> None:
        super().__init__(options, shapes, info)
        self.loss = PartIdentityLoss(self.width, len(self.shares))

    def forward(self, outputs: Outputs, batch: Batch) -> Tensor:
        return self.loss(self.heads(outputs).transpose(0, 1))
