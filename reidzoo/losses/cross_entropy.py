"""The identity loss: cross-entropy of a linear classifier over the training identities."""

from collections.abc import Mapping

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from reidzoo.core.batch import Batch, Outputs, OutputShape
from reidzoo.core.errors import ReidError
from reidzoo.core.options import Fraction
from reidzoo.core.registry import LOSSES
from reidzoo.core.samples import DatasetInfo
from reidzoo.core.term import TermOptions, TermResult
from reidzoo.losses.base import ClassifierLoss, WrapperTerm


class CrossEntropyLoss(ClassifierLoss):
    """A linear classifier and its cross-entropy. Unlike `torch.nn.CrossEntropyLoss`, it takes features, not logits.

    Args:
        embedding_dim: The features' dimension.
        class_count: The number of identities. Labels range from 0 to `class_count - 1`.
        label_smoothing: The probability mass that is spread evenly over all classes.
        bias: Whether the classifier has a bias.
        init_std: The standard deviation of the initial weights.
        head_count: The number of separate classifiers, for `[batch, heads, dim]` features. With 1, heads share one.

    Attributes:
        weight: The classifiers' weights, `[head_count, class_count, embedding_dim]`.

    Example:
        ```python
        identity_loss = CrossEntropyLoss(embedding_dim=2048, class_count=751, label_smoothing=0.1)
        optimizer = torch.optim.Adam([*model.parameters(), *identity_loss.parameters()])
        loss = identity_loss(features, labels)  # [batch, 2048], [batch]
        ```
    """

    def __init__(
        self,
        embedding_dim: int,
        class_count: int,
        label_smoothing: float = 0.0,
        bias: bool = False,
        init_std: float = 0.001,
        head_count: int = 1,
    ) -> None:
        super().__init__(embedding_dim, class_count, head_count)
        if not 0 <= label_smoothing <= 1:
            raise ReidError(f"label_smoothing must be in [0, 1], got {label_smoothing}.")
        self.label_smoothing = label_smoothing
        self.weight = nn.Parameter(init_std * torch.randn(head_count, class_count, embedding_dim))
        self.bias = nn.Parameter(torch.zeros(head_count * class_count)) if bias else None

    def compute_head_losses(self, heads: Tensor, labels: Tensor) -> Tensor:
        return self.compute_logit_losses(self.compute_logits(heads), labels)

    def compute_logits(self, heads: Tensor) -> Tensor:
        """Map `heads`, `[heads, batch, dim]`, to `[heads, classes, batch]`."""
        logits = self.weight.to(heads.dtype) @ heads.transpose(1, 2)
        return logits if self.bias is None else logits + self.bias.view(self.head_count, -1, 1)

    def compute_logit_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Map the result of `compute_logits` to each head's loss, `[heads]`."""
        targets = labels.expand(len(logits), -1)
        return cross_entropy(logits, targets, reduction="none", label_smoothing=self.label_smoothing).mean(1)


class CrossEntropyOptions(TermOptions):
    """The options of the `cross_entropy` term. `CrossEntropyLoss` describes them."""

    smoothing: Fraction = 0.0
    bias: bool = False
    shared: bool = False  # one classifier for all heads
    init_std: PositiveFloat = 0.001


@LOSSES.register("cross_entropy", CrossEntropyOptions)
class CrossEntropyTerm(WrapperTerm):
    """Cross-entropy over the training identities, with a linear classifier per head."""

    supports_cuda_graph = True

    def __init__(self, options: CrossEntropyOptions, shapes: Mapping[str, OutputShape], info: DatasetInfo) -> None:
        super().__init__(options, shapes, info)
        head_count = 1 if options.shared else len(self.shares)
        self.loss = CrossEntropyLoss(
            self.width, info.identities, options.smoothing, options.bias, options.init_std, head_count
        )

    def forward(self, outputs: Outputs, batch: Batch) -> TermResult:
        logits = self.loss.compute_logits(self.heads(outputs))
        accuracy = (logits.detach().max(1).indices == batch.identity).float().mean()
        return self.loss.compute_logit_losses(logits, batch.identity) @ self.shares, {"accuracy": accuracy}
