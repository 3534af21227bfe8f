"""Center loss. Wen et al., "A Discriminative Feature Learning Approach for Deep Face Recognition", ECCV 2016."""

from collections.abc import Mapping

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from reidzoo.core.batch import OutputShape
from reidzoo.core.errors import ReidError
from reidzoo.core.registry import LOSSES
from reidzoo.core.samples import DatasetInfo
from reidzoo.core.term import TermOptions
from reidzoo.losses.base import ClassifierLoss, WrapperTerm


class CenterLoss(ClassifierLoss):
    """The mean squared distance from each feature to the learned center of its identity.

    The centers are a buffer, and need no optimizer: in training mode each call takes one SGD step on them, on the
    unweighted loss. Call `eval()` to compute the loss without that step.

    Args:
        embedding_dim: The features' dimension.
        class_count: The number of identities. Labels range from 0 to `class_count - 1`.
        learning_rate: The centers' learning rate.
        head_count: The number of heads, for `[batch, heads, dim]` features. Each has its own centers.

    Attributes:
        centres: The centers, `[head_count, class_count, embedding_dim]`.

    Example:
        ```python
        center_loss = CenterLoss(embedding_dim=2048, class_count=751)
        loss = 0.0005 * center_loss(features, labels)  # [batch, 2048], [batch]
        ```
    """

    centres: Tensor

    def __init__(self, embedding_dim: int, class_count: int, learning_rate: float = 0.5, head_count: int = 1) -> None:
        super().__init__(embedding_dim, class_count, head_count)
        self.learning_rate = learning_rate
        self.register_buffer("centres", torch.randn(head_count, class_count, embedding_dim))

    def compute_head_losses(self, heads: Tensor, labels: Tensor) -> Tensor:
        offsets = heads - self.centres[:, labels]
        if self.training:
            update = offsets.detach().nan_to_num(0, 0, 0) * (2 * self.learning_rate / len(labels))
            self.centres.index_add_(1, labels, update.to(self.centres.dtype))
        return offsets.square().sum(2).mean(1)

    def _validate_inputs(self, heads: Tensor, labels: Tensor) -> None:
        super()._validate_inputs(heads, labels)
        if len(heads) != self.head_count:
            raise ReidError(f"CenterLoss has head_count={self.head_count}, but the features have {len(heads)} heads.")


class CenterOptions(TermOptions):
    """The options of the `center` term. `CenterLoss` describes them."""

    rate: NonNegativeFloat = 0.5  # the centers' learning rate


@LOSSES.register("center", CenterOptions)
class CenterTerm(WrapperTerm):
    """Center loss: the squared distance from each feature to a learned center of its identity."""

    supports_cuda_graph = True

    def __init__(self, options: CenterOptions, shapes: Mapping[str, OutputShape], info: DatasetInfo) -> None:
        super().__init__(options, shapes, info)
        self.loss = CenterLoss(self.width, info.identities, options.rate, len(self.shares))
