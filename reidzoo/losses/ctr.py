"""GLTT's class token regularization (CTR): our reconstruction, after DC-Former (Li et al., AAAI 2023)."""

from collections.abc import Mapping

from torch import Tensor, nn

from reidzoo.core.batch import Batch, Outputs, OutputShape
from reidzoo.core.registry import LOSSES
from reidzoo.core.samples import DatasetInfo
from reidzoo.core.term import TermOptions
from reidzoo.losses.base import WrapperTerm
from reidzoo.losses.inputs import compute_in_float32, validate_tensor
from reidzoo.losses.pairwise import compute_pairwise_cosines


class ClassTokenRegularizationLoss(nn.Module):
    """The mean absolute cosine over all pairs of an image's class tokens. With a single token it is 0.

    Example:
        ```python
        loss = ClassTokenRegularizationLoss()(build_model("gltt")(images)["class_tokens"])
        ```
    """

    @compute_in_float32
    def forward(self, tokens: Tensor) -> Tensor:
        """Compute the scalar loss of `tokens`, `[batch, tokens, dim]` or `[batch, groups, tokens, dim]`."""
        validate_tensor("tokens", tokens, "batch, tokens, dim", "batch, groups, tokens, dim")
        token_count = tokens.shape[-2]
        cosines = compute_pairwise_cosines(tokens).triu(diagonal=1)
        return cosines.abs().sum((-1, -2)).mean() / max(1, token_count * (token_count - 1) // 2)


@LOSSES.register("ctr", TermOptions)
class ClassTokenRegularizationTerm(WrapperTerm):
    """Class token regularization: the mean absolute cosine between an image's class tokens."""

    supports_cuda_graph = True

    def __init__(self, options: TermOptions, shapes: Mapping[str, OutputShape], info: DatasetInfo) -> None:
        super().__init__(options, shapes, info)
        self.loss = ClassTokenRegularizationLoss()

    def forward(self, outputs: Outputs, batch: Batch) -> Tensor:
        return self.loss(outputs[self.input])
