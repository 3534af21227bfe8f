"""Detect feature collapse: all features have converged to one point, and the loss has stopped decreasing."""

from collections import deque

import numpy as np
from torch import Tensor
from torch.nn.functional import normalize

MAX_SPREAD_RATIO, MIN_LOSS_RATIO = 0.05, 0.9  # relative to the first step
MIN_STEP_COUNT, MIN_EPOCH_COUNT = 500, 5  # for which both conditions must hold; a large classifier starts slowly


def compute_spread(features: Tensor) -> float:
    """Return one minus the mean cosine similarity between the rows of `features`, `[batch, ...]`."""
    return 1 - float(normalize(features.flatten(1).float()).mean(0).square().sum())


class CollapseDetector:
    """Reports a collapse when the spread is small and the largest loss term stays near its initial value.

    A small spread alone is not enough: features that are batch-normalized later train well at a mean cosine of 0.995.

    Args:
        epoch_length: The number of steps per epoch.
    """

    def __init__(self, epoch_length: int) -> None:
        self.window_length = max(MIN_STEP_COUNT, MIN_EPOCH_COUNT * epoch_length)
        self._initial: tuple[float, np.ndarray] | None = None
        self._losses: deque[np.ndarray] = deque(maxlen=self.window_length)  # of the steps since the spread fell

    def record_start(self, features: Tensor | None, losses: Tensor) -> None:
        """Store the spread of `features` and the `[term_count]` losses, on the first call only."""
        if self._initial is None and features is not None:
            self._initial = compute_spread(features), losses.cpu().numpy()

    def has_collapsed(self, features: Tensor | None, losses: np.ndarray) -> bool:
        """Check the last step's `features` and the `[step_count, term_count]` losses since the previous call."""
        if self._initial is None or features is None:
            return False
        initial_spread, initial_losses = self._initial
        if compute_spread(features) >= MAX_SPREAD_RATIO * initial_spread:
            self._losses.clear()
            return False
        self._losses.extend(losses)
        # Average over the window, because the loss drops at the end of each epoch, when few identities remain.
        means = np.mean(self._losses, axis=0)
        largest = means.argmax()  # a distance loss decreases as the features collapse, but an identity loss does not
        return len(self._losses) == self.window_length and means[largest] > MIN_LOSS_RATIO * initial_losses[largest]
