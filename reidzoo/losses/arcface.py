"""ArcFace. Deng et al., "ArcFace: Additive Angular Margin Loss for Deep Face Recognition", CVPR 2019."""

import math
from collections.abc import Mapping
from typing import Annotated

from pydantic import Field, PositiveFloat
from torch import Tensor

from reidzoo.core.batch import OutputShape
from reidzoo.core.errors import ReidError
from reidzoo.core.registry import LOSSES
from reidzoo.core.samples import DatasetInfo
from reidzoo.core.term import TermOptions
from reidzoo.losses.base import WrapperTerm
from reidzoo.losses.cosine_classifier import CosineClassifierLoss

MAX_MARGIN = math.pi / 2


class ArcFaceLoss(CosineClassifierLoss):
    """A cosine classifier's cross-entropy, with `margin` added to the angle between a feature and its class weight.

    Where `angle + margin` exceeds pi, the cosine would rise again, so `cos(angle) - margin * sin(margin)` is used.

    Args:
        embedding_dim: The features' dimension.
        class_count: The number of identities. Labels range from 0 to `class_count - 1`.
        margin: The angular margin, in radians.
        scale: The factor from cosines to logits.
        head_count: The number of separate classifiers, for `[batch, heads, dim]` features. With 1, heads share one.

    Example:
        ```python
        arcface_loss = ArcFaceLoss(embedding_dim=512, class_count=751)
        optimizer = torch.optim.Adam([*model.parameters(), *arcface_loss.parameters()])
        loss = arcface_loss(features, labels)  # [batch, 512], [batch]
        ```
    """

    def __init__(
        self, embedding_dim: int, class_count: int, margin: float = 0.5, scale: float = 64.0, head_count: int = 1
    ) -> None:
        if not 0 <= margin <= MAX_MARGIN:
            raise ReidError(f"margin must be in radians, from 0 to pi / 2, got {margin}.")
        super().__init__(embedding_dim, class_count, margin, scale, head_count)

    def apply_margin(self, cosines: Tensor) -> Tensor:
        sines = (1 - cosines.square()).clamp(min=1e-12).sqrt()  # clamped for a finite gradient at an angle of 0
        rotated = cosines * math.cos(self.margin) - sines * math.sin(self.margin)
        return rotated.where(cosines >= -math.cos(self.margin), cosines - self.margin * math.sin(self.margin))


class ArcFaceOptions(TermOptions):
    """The options of the `arcface` term. `ArcFaceLoss` describes them."""

    margin: Annotated[float, Field(ge=0, le=MAX_MARGIN)] = 0.5
    scale: PositiveFloat = 64.0


@LOSSES.register("arcface", ArcFaceOptions)
class ArcFaceTerm(WrapperTerm):
    """ArcFace: a cosine classifier per head, with an additive angular margin."""

    supports_cuda_graph = True

    def __init__(self, options: ArcFaceOptions, shapes: Mapping[str, OutputShape], info: DatasetInfo) -> None:
        super().__init__(options, shapes, info)
        self.loss = ArcFaceLoss(self.width, info.identities, options.margin, options.scale, len(self.shares))
