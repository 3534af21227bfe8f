"""GNA-RNN's matching loss. Li et al., "Person Search with Natural Language Description", CVPR 2017."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from reidzoo.core.batch import Batch, Outputs, OutputShape
from reidzoo.core.registry import LOSSES
from reidzoo.core.samples import DatasetInfo, Modality
from reidzoo.core.term import TermOptions
from reidzoo.losses.base import WrapperTerm
from reidzoo.losses.inputs import compute_in_float32, validate_labels, validate_tensor


class MatchLoss(nn.Module):
    """Binary cross-entropy on whether a caption describes an image.

    Each caption is scored with its own image and with the next few images of the batch. Those with the caption's
    identity are not negatives, and are excluded.

    Example:
        ```python
        scores = caption_features @ image_features.T
        logits = torch.stack([scores.roll(-offset, dims=1).diagonal() for offset in range(4)], dim=1)
        loss = MatchLoss()(logits, labels)
        ```
    """

    @compute_in_float32
    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Compute the scalar loss.

        Args:
            logits: `[batch, offsets]`, where `logits[i, k]` scores caption `i` with image `(i + k) % batch`.
            labels: The integer identity label of each pair, `[batch]`.
        """
        validate_tensor("logits", logits, "batch, offsets")
        validate_labels(labels, len(logits), logits.device)
        offset_count = logits.shape[1]
        is_positive = (torch.arange(offset_count, device=logits.device) == 0).expand_as(logits)
        mask = is_positive | torch.stack([labels.roll(-offset) != labels for offset in range(offset_count)], dim=1)
        losses = binary_cross_entropy_with_logits(logits, is_positive.to(logits.dtype), reduction="none")
        return (losses * mask).sum() / mask.sum()


class MatchOptions(TermOptions):
    """The options of the `match` term."""

    input: str = "scores"


@LOSSES.register("match", MatchOptions)
class MatchTerm(WrapperTerm):
    """Binary cross-entropy on whether a caption describes an image."""

    supports_cuda_graph = True
    pairs_with = Modality.TEXT

    def __init__(self, options: MatchOptions, shapes: Mapping[str, OutputShape], info: DatasetInfo) -> None:
        super().__init__(options, shapes, info)
        self.loss = MatchLoss()

    def forward(self, outputs: Outputs, batch: Batch) -> Tensor:
        return self.loss(outputs[self.input], batch.identity[: len(batch.images)])
