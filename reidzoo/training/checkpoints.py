"""Decide when a checkpoint is due, and write it unless training has diverged."""

import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from reidzoo.config.schema import TrainOptions
from reidzoo.core.errors import ReidError
from reidzoo.core.model import ReidModel
from reidzoo.core.samples import Modality
from reidzoo.loading.loader import Loader
from reidzoo.runtime.devices import Runtime
from reidzoo.runtime.run_files import MODEL, STATE
from reidzoo.training.averaging import WeightAverage
from reidzoo.training.state import TrainingState
from reidzoo.zoo.checkpoint import save_model

PROBE_ROW_COUNT = 8  # of each modality, encoded before each checkpoint
MAX_CHECKPOINT_FRACTION = 0.025  # of the training time on a GPU, unless train.checkpoint_every is set


class CheckpointWriter:
    """Writes a run's state and model files on rank 0. Every process must call its methods.

    Args:
        output_directory: The run directory.
        options: The `train` settings.
        model: The model that is trained.
        loader: The loader of the training table.
        runtime: The device and processes.
        saved_step: The step of the existing checkpoint, or 0.
    """

    save_seconds = 0.0  # the duration of the last save

    def __init__(
        self,
        output_directory: Path,
        options: TrainOptions,
        model: ReidModel,
        loader: Loader,
        runtime: Runtime,
        saved_step: int,
    ) -> None:
        self.output_directory, self.options, self.runtime = output_directory, options, runtime
        self.model, self.loader = model, loader
        self.saved_step, self.saved_time = saved_step, time.monotonic()

    def is_due(self, completed_epoch_count: int) -> bool:
        """Return whether to save at the end of an epoch. On a GPU, an epoch can be as short as a save."""
        interval = self.options.checkpoint_every
        if interval or self.runtime.device.type == "cpu":
            return completed_epoch_count % (interval or 1) == 0
        elapsed_seconds = time.monotonic() - self.saved_time
        return self.runtime.world.any(self.save_seconds <= MAX_CHECKPOINT_FRACTION * elapsed_seconds)[0]

    def is_overdue(self) -> bool:
        """Return whether `train.checkpoint_minutes` have passed on this process since the last save."""
        return time.monotonic() - self.saved_time > 60 * self.options.checkpoint_minutes

    def save_checkpoint(self, state: TrainingState, modules: nn.Module, average: WeightAverage) -> None:
        """Write `state`, and the model with the weights of any `average`.

        Raise `ReidError` instead if `modules` or that model's features are not finite.
        """
        start_time, step = time.monotonic(), state.position.step
        # The last update can corrupt the weights although every loss was finite.
        if not torch.stack([value.isfinite().all() for value in modules.state_dict().values()]).all():
            raise self.make_divergence_error(f"the weights became NaN or infinite by step {step}")
        with average.substitute_weights(self.model):
            if not self._has_finite_outputs():
                raise self.make_divergence_error(f"the features became NaN or infinite by step {step}")
        self.runtime.world.run_on_rank_zero(lambda: state.save(self.output_directory / STATE))
        with average.substitute_weights(self.model):
            self.save_model()
        self.saved_step, self.saved_time = step, time.monotonic()
        self.save_seconds = self.saved_time - start_time

    def save_model(self) -> None:
        """Write the model file only."""
        self.runtime.world.run_on_rank_zero(lambda: save_model(self.model, self.output_directory / MODEL))

    def make_divergence_error(self, cause: str) -> ReidError:
        """Return an error that states `cause` and whether a checkpoint exists."""
        has_checkpoint = (self.output_directory / STATE).exists()
        status = (
            f"The last good checkpoint is intact in {self.output_directory}."
            if has_checkpoint
            else "Nothing was saved."
        )
        return ReidError(f"training diverged: {cause}. {status} Try a lower optimizer.lr, or precision=fp32.")

    def _has_finite_outputs(self) -> bool:
        """Finite weights can still overflow, especially with the running statistics that only inference uses."""
        table = self.loader.table
        rows_by_modality = (table.find_rows(Modality(modality)) for modality in np.unique(table.modality))
        plan = [rows[:: -(-len(rows) // PROBE_ROW_COUNT)] for rows in rows_by_modality]
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        with torch.no_grad(), self.runtime.autocast():
            outputs = [self.model(batch) for batch in self.loader.iter_batches(plan)]
        for module, is_training in modes.items():
            module.training = is_training
        values = (output[name] for output in outputs for name in self.model.retrieval_outputs if name in output)
        return all(value.float().square().sum().isfinite() for value in values)  # as a distance would square them
