"""Zheng et al., "Dual-Path Convolutional Image-Text Embeddings with Instance Loss", ACM TOMM 2020."""

from collections.abc import Mapping
from typing import Any

from pydantic import NonNegativeFloat
from torch import Tensor

from reidzoo.core.batch import OutputShape
from reidzoo.core.registry import LOSSES
from reidzoo.core.samples import DatasetInfo, Modality
from reidzoo.losses.base import WrapperTerm
from reidzoo.losses.cross_entropy import CrossEntropyLoss, CrossEntropyOptions
from reidzoo.losses.inputs import validate_paired_rows


class InstanceLoss(CrossEntropyLoss):
    """The images' cross-entropy plus the captions', with one shared classifier.

    The first half of the rows must be image features, and the second half caption features.

    Args:
        embedding_dim: The features' dimension.
        class_count: The number of identities. Labels range from 0 to `class_count - 1`.
        caption_weight: The weight of the captions' cross-entropy. That of the images' is 1.
        **classifier_options: The other arguments of `CrossEntropyLoss`.

    Example:
        ```python
        instance_loss = InstanceLoss(embedding_dim=2048, class_count=11003)
        loss = instance_loss(torch.cat([image_features, caption_features]), labels.repeat(2))
        ```
    """

    def __init__(
        self, embedding_dim: int, class_count: int, caption_weight: float = 1.0, **classifier_options: Any
    ) -> None:
        super().__init__(embedding_dim, class_count, **classifier_options)
        self.caption_weight = caption_weight

    def compute_head_losses(self, heads: Tensor, labels: Tensor) -> Tensor:
        image_losses, caption_losses = map(super().compute_head_losses, heads.chunk(2, dim=1), labels.chunk(2))
        return image_losses + self.caption_weight * caption_losses

    def _validate_inputs(self, heads: Tensor, labels: Tensor) -> None:
        super()._validate_inputs(heads, labels)
        validate_paired_rows(len(labels), "images, then as many captions")


class InstanceOptions(CrossEntropyOptions):
    """The options of the `instance` term. `InstanceLoss` describes them."""

    caption_weight: NonNegativeFloat = 1.0


@LOSSES.register("instance", InstanceOptions)
class InstanceTerm(WrapperTerm):
    """Dual-Path's instance loss: the images' cross-entropy plus the captions', with one classifier."""

    supports_cuda_graph = True
    pairs_with = Modality.TEXT

    def __init__(self, options: InstanceOptions, shapes: Mapping[str, OutputShape], info: DatasetInfo) -> None:
        super().__init__(options, shapes, info)
        self.loss = InstanceLoss(
            self.width,
            info.identities,
            options.caption_weight,
            label_smoothing=options.smoothing,
            bias=options.bias,
            init_std=options.init_std,
            head_count=1 if options.shared else len(self.shares),
        )
