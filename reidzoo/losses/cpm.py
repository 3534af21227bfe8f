"""DEEN's center-guided pair mining (CPM) loss.

Zhang and Wang, "Diverse Embedding Expansion Network and Low-Light Cross-Modality Benchmark for Visible-Infrared
Person Re-identification", CVPR 2023.
"""

from collections.abc import Mapping

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from reidzoo.core.batch import Batch, Outputs, OutputShape
from reidzoo.core.errors import ReidError
from reidzoo.core.registry import LOSSES
from reidzoo.core.samples import DatasetInfo, Modality
from reidzoo.core.term import TermOptions
from reidzoo.losses.base import WrapperTerm
from reidzoo.losses.inputs import (
    can_read_values,
    compute_in_float32,
    split_heads,
    validate_labels,
    validate_paired_rows,
)
from reidzoo.losses.pairwise import compute_pairwise_distances


class CenterGuidedPairMiningLoss(nn.Module):
    """Pulls each generated branch's identity centers toward the original branch's centers in the other modality.

    That distance must be smaller, by `margin`, than the distance to the original center in the same modality, and
    than the distance between the nearest centers of different identities. The result is summed over the generated
    branches, so it is 0 without any.

    Args:
        margin: The margin of the three hinge losses.

    Example:
        ```python
        outputs = model(batch["image"], modality=batch["modality"])  # a batch from CrossModalSampler
        loss = CenterGuidedPairMiningLoss()(outputs["features"], batch["identity"])
        ```
    """

    def __init__(self, margin: float = 0.2) -> None:
        super().__init__()
        self.margin = margin

    @compute_in_float32
    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        """Compute the scalar loss.

        Args:
            features: `[batch, branches, dim]`: visible rows, then as many infrared rows. Branch 0 is the original.
            labels: Integer identity labels, `[batch]`, whose two halves are equal.
        """
        branches = split_heads(features)
        validate_labels(labels, len(features), features.device)
        validate_paired_rows(len(features), "visible, then as many infrared")
        if can_read_values(labels) and not torch.equal(*labels.chunk(2)):
            raise ReidError("the visible and infrared halves of labels must be equal. Use CrossModalSampler.")
        return self.compute_loss(branches, labels)

    def compute_loss(self, branches: Tensor, labels: Tensor) -> Tensor:
        """Compute the loss of float32 `branches`, `[branches, batch, dim]`, without validation."""
        labels = labels[: len(labels) // 2]
        is_positive = labels[:, None] == labels
        # Each row is replaced by its identity's center, so no shape depends on the labels.
        mean_weights = (is_positive / is_positive.sum(1, keepdim=True)).to(branches.dtype)
        centers = mean_weights @ branches.unflatten(1, (2, -1))  # [branch, modality, row, dim]
        original, generated = centers[:1], centers[1:]

        cross_modal_distances, same_modality_distances = (
            compute_pairwise_distances(targets, generated).diagonal(0, -2, -1)
            for targets in (original.flip(1), original)
        )
        negative_distances = compute_pairwise_distances(centers).masked_fill(is_positive, torch.inf).amin(-1)

        def compute_hinge(distances: Tensor) -> Tensor:
            return (cross_modal_distances - distances + self.margin).relu()

        losses = (
            compute_hinge(same_modality_distances.detach())
            + (compute_hinge(negative_distances[1:]) + compute_hinge(negative_distances[:1])) / 2
        )
        return losses.mean((1, 2)).sum()


class CpmOptions(TermOptions):
    """The options of the `cpm` term. `CenterGuidedPairMiningLoss` describes them."""

    margin: NonNegativeFloat = 0.2


@LOSSES.register("cpm", CpmOptions)
class CenterGuidedPairMiningTerm(WrapperTerm):
    """DEEN's CPM: pulls the generated branches' identity centers toward the other modality's original centers."""

    supports_cuda_graph = True
    pairs_with = Modality.INFRARED

    def __init__(self, options: CpmOptions, shapes: Mapping[str, OutputShape], info: DatasetInfo) -> None:
        super().__init__(options, shapes, info)
        self.loss = CenterGuidedPairMiningLoss(options.margin)

    def forward(self, outputs: Outputs, batch: Batch) -> Tensor:
        return self.loss.compute_loss(self.heads(outputs), batch.identity)
