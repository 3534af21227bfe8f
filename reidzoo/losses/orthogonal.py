"""DEEN's orthogonality loss.

Zhang and Wang, "Diverse Embedding Expansion Network and Low-Light Cross-Modality Benchmark for Visible-Infrared
Person Re-identification", CVPR 2023.
"""

from collections.abc import Mapping

from torch import Tensor, nn

from reidzoo.core.batch import Batch, Outputs, OutputShape
from reidzoo.core.registry import LOSSES
from reidzoo.core.samples import DatasetInfo
from reidzoo.core.term import TermOptions
from reidzoo.losses.base import WrapperTerm
from reidzoo.losses.inputs import compute_in_float32, validate_tensor


class OrthogonalLoss(nn.Module):
    """The sum of the dot products between an image's generated branches, divided by the number of all branches.

    The result is the mean over the batch. It is 0 with fewer than two generated branches.

    Example:
        ```python
        loss = OrthogonalLoss()(build_model("deen")(images)["features"])
        ```
    """

    @compute_in_float32
    def forward(self, features: Tensor) -> Tensor:
        """Compute the scalar loss of `features`, `[batch, branches, dim]`. Branch 0 is the original, and is ignored."""
        validate_tensor("features", features, "batch, branches, dim")
        generated = features[:, 1:]
        return (generated @ generated.mT).triu(1).sum() / (features.shape[1] * len(features))


@LOSSES.register("orthogonal", TermOptions)
class OrthogonalTerm(WrapperTerm):
    """DEEN's orthogonality loss: the dot products between an image's generated branches."""

    supports_cuda_graph = True

    def __init__(self, options: TermOptions, shapes: Mapping[str, OutputShape], info: DatasetInfo) -> None:
        super().__init__(options, shapes, info)
        self.loss = OrthogonalLoss()

    def forward(self, outputs: Outputs, batch: Batch) -> Tensor:
        return self.loss(self.heads(outputs).transpose(0, 1))
