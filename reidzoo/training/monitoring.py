"""Average the losses and diagnostics of the latest steps for the log, and end a run that has diverged or collapsed."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from reidzoo.core.errors import ReidError
from reidzoo.training.collapse import CollapseDetector
from reidzoo.training.step import StepResult


class LossMonitor:
    """Keeps each step's losses on the device until they are logged, so that the host does not synchronize.

    Args:
        term_names: The names of the loss terms.
        epoch_length: The number of steps per epoch.
        make_divergence_error: Builds the error for a loss that is not finite, from a description of it.
    """

    def __init__(
        self, term_names: Sequence[str], epoch_length: int, make_divergence_error: Callable[[str], ReidError]
    ) -> None:
        self._term_names, self._make_divergence_error = term_names, make_divergence_error
        self._collapse_detector = CollapseDetector(epoch_length)
        self._pending_losses: list[Tensor] = []
        self._pending_diagnostics: dict[str, list[Tensor]] = defaultdict(list)
        self._features: Tensor | None = None

    def add_step(self, result: StepResult) -> None:
        """Record the losses, diagnostics and features of one step."""
        self._pending_losses.append(result.losses)
        for name, value in result.diagnostics.items():
            self._pending_diagnostics[name].append(value)
        self._features = result.features
        self._collapse_detector.record_start(result.features, result.losses)

    def flush_means(self, step: int) -> dict[str, float]:
        """Return each term's mean since the previous call. `step` is the number of the last step."""
        losses, self._pending_losses = torch.stack(self._pending_losses).cpu().numpy(), []
        for row, column in np.argwhere(~np.isfinite(losses)):
            name, failed_step = self._term_names[column], step - len(losses) + row + 1
            raise self._make_divergence_error(
                f"the loss term '{name}' became {losses[row, column]} at step {failed_step}"
            )
        means = dict(zip(self._term_names, losses.mean(0).tolist(), strict=True))
        if self._collapse_detector.has_collapsed(self._features, losses):
            raise ReidError(
                f"the features collapsed to one point, and the loss term '{max(means, key=means.__getitem__)}' has not "
                f"fallen by step {step}. The likely cause is a learning rate too high for these starting weights. "
                "Lower optimizer.lr, lengthen schedule.warmup, or use the recipe's own model.backbone."
            )
        return means

    def flush_diagnostics(self) -> dict[str, float]:
        """Return the mean of each diagnostic's finite values since the previous call, if it has any."""
        columns = {name: torch.stack(values).cpu().numpy() for name, values in self._pending_diagnostics.items()}
        self._pending_diagnostics.clear()
        finite_columns = {name: values[np.isfinite(values)] for name, values in columns.items()}
        return {name: float(values.mean()) for name, values in finite_columns.items() if len(values)}
