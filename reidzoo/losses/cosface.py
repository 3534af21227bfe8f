"""CosFace. Wang et al., "CosFace: Large Margin Cosine Loss for Deep Face Recognition", CVPR 2018."""

from collections.abc import Mapping

from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from reidzoo.core.batch import OutputShape
from reidzoo.core.registry import LOSSES
from reidzoo.core.samples import DatasetInfo
from reidzoo.core.term import TermOptions
from reidzoo.losses.base import WrapperTerm
from reidzoo.losses.cosine_classifier import CosineClassifierLoss


class CosFaceLoss(CosineClassifierLoss):
    """A cosine classifier's cross-entropy, with `margin` subtracted from the cosine of each feature's own class.

    Args:
        embedding_dim: The features' dimension.
        class_count: The number of identities. Labels range from 0 to `class_count - 1`.
        margin: The cosine margin.
        scale: The factor from cosines to logits.
        head_count: The number of separate classifiers, for `[batch, heads, dim]` features. With 1, heads share one.

    Example:
        ```python
        cosface_loss = CosFaceLoss(embedding_dim=512, class_count=751)
        optimizer = torch.optim.Adam([*model.parameters(), *cosface_loss.parameters()])
        loss = cosface_loss(features, labels)  # [batch, 512], [batch]
        ```
    """

    def __init__(
        self, embedding_dim: int, class_count: int, margin: float = 0.35, scale: float = 64.0, head_count: int = 1
    ) -> None:
        super().__init__(embedding_dim, class_count, margin, scale, head_count)

    def apply_margin(self, cosines: Tensor) -> Tensor:
        return cosines - self.margin


class CosFaceOptions(TermOptions):
    """The options of the `cosface` term. `CosFaceLoss` describes them."""

    margin: NonNegativeFloat = 0.35
    scale: PositiveFloat = 64.0


@LOSSES.register("cosface", CosFaceOptions)
class CosFaceTerm(WrapperTerm):
    """CosFace: a cosine classifier per head, with an additive cosine margin."""

    supports_cuda_graph = True

    def __init__(self, options: CosFaceOptions, shapes: Mapping[str, OutputShape], info: DatasetInfo) -> None:
        super().__init__(options, shapes, info)
        self.loss = CosFaceLoss(self.width, info.identities, options.margin, options.scale, len(self.shares))
