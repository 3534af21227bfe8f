"""The large-margin loss (LML) for vehicles: widens the margin of a linear SVM that is fitted to each batch.

Departure from the paper: its formula sums the margins of raw features inside an exponential. A batch is nearly always
separable, so that sum is large and the gradient vanishes. The default takes the mean over unit-length features.
"""

from collections.abc import Mapping

import numpy as np
import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn.functional import normalize

from reidzoo.core.batch import OutputShape
from reidzoo.core.registry import LOSSES
from reidzoo.core.samples import DatasetInfo
from reidzoo.core.term import TermOptions
from reidzoo.losses.base import EmbeddingLoss, WrapperTerm
from reidzoo.losses.inputs import validate_positive


class LargeMarginLoss(EmbeddingLoss):
    """Pushes one identity and the rest of its batch away from the SVM boundary between them.

    It is the mean of `exp(-margin / sigma)` over the identities with the most rows, each against all other rows. A
    batch of one identity gives 0. The SVM is fitted by scikit-learn on the CPU, so each call synchronizes a GPU.

    Args:
        sigma: The temperature of the exponential.
        c: The SVM's penalty for a margin violation.
        literal: Use the paper's formula: the sum of the margins of unnormalized features.

    Example:
        ```python
        loss = LargeMarginLoss(sigma=2.0)(features, labels)  # [batch, dim], [batch]
        ```
    """

    def __init__(self, sigma: float = 2.0, c: float = 1.0, literal: bool = False) -> None:
        super().__init__()
        validate_positive(sigma=sigma, c=c)
        self.sigma, self.c, self.literal = sigma, c, literal

    def compute_head_losses(self, heads: Tensor, labels: Tensor) -> Tensor:
        heads = heads if self.literal else normalize(heads, dim=2)
        label_array = labels.cpu().numpy()
        identities, row_counts = np.unique(label_array, return_counts=True)
        if len(identities) < 2 or not heads.isfinite().all():
            return 0 * heads.sum((1, 2))  # NaN for non-finite features, so that the caller detects them
        positive_masks = label_array == identities[row_counts == row_counts.max(), None]
        return torch.stack([self._compute_loss(features, positive_masks) for features in heads])

    def _compute_loss(self, features: Tensor, positive_masks: np.ndarray) -> Tensor:
        points = features.detach().double().cpu().numpy()
        svms = zip(*(fit_linear_svm(points, mask, self.c) for mask in positive_masks), strict=True)
        weight, bias, is_positive = (torch.as_tensor(np.array(array)).to(features) for array in (*svms, positive_masks))
        norm, signs = weight.norm(dim=1), 2 * is_positive - 1
        margins = signs * (weight @ features.T + bias[:, None]) / norm.clamp(min=1e-8)[:, None]
        if not self.literal:  # positives and negatives get half the weight each, whatever their counts
            margins = margins / (2 * (signs[:, :, None] == signs[:, None]).sum(2))
        return (-margins.sum(1) / self.sigma).exp().where(norm > 1e-8, 0).mean()


def fit_linear_svm(points: np.ndarray, is_positive: np.ndarray, c: float) -> tuple[np.ndarray, float]:
    """Return the weight, `[dim]`, and the bias of a soft-margin SVM on `points`, `[n, dim]`, with penalty `c`."""
    from sklearn.svm import SVC

    svm = SVC(C=c, kernel="precomputed").fit(np.einsum("id,jd->ij", points, points), is_positive)
    return (svm.dual_coef_[0, :, None] * points[svm.support_]).sum(0), svm.intercept_[0]


class LargeMarginOptions(TermOptions):
    """The options of the `large_margin` term. `LargeMarginLoss` describes them."""

    sigma: PositiveFloat = 2.0
    c: PositiveFloat = 1.0
    literal: bool = False


@LOSSES.register("large_margin", LargeMarginOptions)
class LargeMarginTerm(WrapperTerm):
    """Large-margin loss: pushes an identity and the rest of its batch away from the SVM boundary between them."""

    def __init__(self, options: LargeMarginOptions, shapes: Mapping[str, OutputShape], info: DatasetInfo) -> None:
        super().__init__(options, shapes, info)
        self.loss = LargeMarginLoss(options.sigma, options.c, options.literal)
