"""GLE's global feature learning (GFL) loss. docs/infrared.md lists what the paper leaves open."""

from collections.abc import Mapping
from typing import Literal

from torch import Tensor, nn
from torch.nn.functional import normalize

from reidzoo.core.batch import Batch, Outputs, OutputShape
from reidzoo.core.errors import ReidError
from reidzoo.core.registry import LOSSES
from reidzoo.core.samples import DatasetInfo, Modality
from reidzoo.core.term import TermOptions
from reidzoo.losses.base import WrapperTerm
from reidzoo.losses.inputs import compute_in_float32, split_heads, validate_choice, validate_paired_rows
from reidzoo.losses.pairwise import compute_pairwise_distances


class GlobalFeatureLearningLoss(nn.Module):
    """Aligns a batch's pairwise distances between the first and last branches, and between the two modalities.

    Each row's distances within its modality become a distribution through a softmax. The loss is the KL divergence
    between the two branches' distributions, plus that between the first branch's visible and infrared ones.

    Args:
        normalize: Whether to scale features to unit length first. GLE's recipe does not, because the gradient is
            then negligible.
        sign: The factor on the distances in the softmax. The paper has 1; -1 gives near pairs the most weight.
        reduction: "sum" (as in the paper) or "mean" over the rows of one modality.
        detach: Whether to stop the gradient into the last branch, so that it only guides the first.

    Example:
        ```python
        outputs = model(batch["image"], modality=batch["modality"])  # a batch from CrossModalSampler
        loss = GlobalFeatureLearningLoss(normalize=False, reduction="mean")(outputs["features"])
        ```
    """

    def __init__(
        self,
        normalize: bool = True,
        sign: Literal[1, -1] = 1,
        reduction: Literal["sum", "mean"] = "sum",
        detach: bool = True,
    ) -> None:
        super().__init__()
        validate_choice("sign", sign, (1, -1))
        validate_choice("reduction", reduction, ("sum", "mean"))
        self.normalize, self.sign, self.reduction, self.detach = normalize, sign, reduction, detach

    @compute_in_float32
    def forward(self, features: Tensor) -> Tensor:
        """Compute the scalar loss.

        Args:
            features: `[batch, branches, dim]`: visible rows, then infrared rows of the same identities in the same
                order. There must be at least two branches.
        """
        branches = split_heads(features)
        validate_paired_rows(len(features), "visible, then as many infrared")
        if len(branches) < 2:
            raise ReidError(
                f"features must be [batch, branches, dim] with 2 or more branches, got {[*features.shape]}."
            )
        features = branches[:: len(branches) - 1].unflatten(1, (2, -1))  # [first and last branch, modality, row, dim]
        distances = compute_pairwise_distances(normalize(features, dim=-1) if self.normalize else features)
        first, last = (self.sign * distances).log_softmax(-1)
        loss = _compute_kl_divergence(first, last.detach() if self.detach else last) + _compute_kl_divergence(*first)
        return loss if self.reduction == "sum" else loss / features.shape[2]


def _compute_kl_divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    """KL(p || q), summed over all rows."""
    return (log_p.exp() * (log_p - log_q)).sum()


class GflOptions(TermOptions):
    """The options of the `gfl` term. `GlobalFeatureLearningLoss` describes them."""

    normalize: bool = True
    sign: Literal[1, -1] = 1
    reduction: Literal["sum", "mean"] = "sum"
    detach: bool = True


@LOSSES.register("gfl", GflOptions)
class GlobalFeatureLearningTerm(WrapperTerm):
    """GLE's GFL: aligns a batch's pairwise distances between the first and last branches, and between modalities."""

    supports_cuda_graph = True
    pairs_with = Modality.INFRARED

    def __init__(self, options: GflOptions, shapes: Mapping[str, OutputShape], info: DatasetInfo) -> None:
        super().__init__(options, shapes, info)
        if len(self.shares) < 2:
            raise ReidError("the gfl loss needs FDE's transformer branch. With model.fde=false, add losses.gfl=false.")
        self.loss = GlobalFeatureLearningLoss(options.normalize, options.sign, options.reduction, options.detach)

    def forward(self, outputs: Outputs, batch: Batch) -> Tensor:
        return self.loss(self.heads(outputs).transpose(0, 1))
