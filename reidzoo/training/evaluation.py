"""Evaluate a model during training, and keep the weights with the best mAP on the validation split."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from reidzoo.core.model import ReidModel
from reidzoo.core.samples import Dataset
from reidzoo.evaluation.metrics import HEADLINE, Metrics
from reidzoo.inference.scoring import EvaluationResult, compute_training_centers, score_model
from reidzoo.runtime.devices import Runtime
from reidzoo.runtime.run_files import BEST, CHECKPOINT_FORMAT
from reidzoo.runtime.tensor_files import read_description, read_tensors, write_tensors
from reidzoo.training.callbacks.base import HookDispatcher
from reidzoo.training.checkpoints import CheckpointWriter
from reidzoo.training.state import Position
from reidzoo.training.stopping import StopController
from reidzoo.zoo.checkpoint import describe_model

log = logging.getLogger(__name__)


class BestCheckpoint:
    """The best weights so far. Their file also stores their score, so that one atomic write updates both.

    Args:
        output_directory: The run directory.
        is_resumed: Whether to continue from an existing file. Otherwise it is deleted.
    """

    def __init__(self, output_directory: Path, is_resumed: bool) -> None:
        self.path = output_directory / BEST
        if not is_resumed:
            self.path.unlink(missing_ok=True)
        self.record: dict[str, Any] = (
            read_description(self.path, CHECKPOINT_FORMAT)["chosen"] if self.path.exists() else {}
        )

    def save_if_best(self, model: ReidModel, mean_ap: float, step: int, stage: str, epoch: int) -> None:
        """Write the weights of `model` if `mean_ap` exceeds every earlier one. `epoch` counts from 1."""
        if is_best := mean_ap > self.record.get("validation_mAP", -1):
            self.record = {"validation_mAP": mean_ap, "step": step, "stage": stage, "epoch": epoch}
            write_tensors(
                self.path, model.state_dict(), CHECKPOINT_FORMAT, describe_model(model) | {"chosen": self.record}
            )
        log.info("validation mAP %.2f%s", 100 * mean_ap, ", the best so far" * is_best)

    def read_weights(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the best state_dict, and the record of its score, step, stage and epoch."""
        log.info("Keeping epoch %(epoch)s of stage '%(stage)s', which has the best validation mAP.", self.record)
        return read_tensors(self.path, CHECKPOINT_FORMAT)[0], self.record


class RunEvaluator:
    """Scores a run's model, and reports the metrics to its callbacks. Every process must call its methods.

    Args:
        dataset: The run's dataset, whose validation and test splits are optional.
        runtime: The device, precision and processes.
        dispatcher: The callbacks. Their state supplies the model, the settings and the run directory.
        stop_controller: Lets a signal interrupt an evaluation.
    """

    validated_step: int | None = None

    def __init__(
        self, dataset: Dataset, runtime: Runtime, dispatcher: HookDispatcher, stop_controller: StopController
    ) -> None:
        self.dataset, self.runtime = dataset, runtime
        self._dispatcher, self._stop_controller = dispatcher, stop_controller
        self._state = state = dispatcher.state
        self._model, self._config = state.model, state.config
        if runtime.world.is_rank_zero and dataset.validation:
            self._best_checkpoint = BestCheckpoint(state.output_directory, state.is_resumed)

    def run_validation(self, position: Position) -> None:
        """Score the validation split without re-ranking, and save the weights if they are the best so far."""
        assert self.dataset.validation
        config, state = self._config.model_copy(update={"rerank": {"name": "none"}}), self._state
        domain = self.dataset.trained_as or self.dataset.name
        position.is_validation_pending = True  # if it is interrupted, the resumed run repeats it
        self._report_start("validation")
        with self._stop_controller.allow_interruption():
            result = score_model(self._model, self.dataset.validation, config, self.runtime, domain)
        position.is_validation_pending, self.validated_step = False, state.step
        metrics = next(iter(result.metrics.values()))
        self.runtime.world.run_on_rank_zero(
            lambda: self._best_checkpoint.save_if_best(
                self._model, metrics.mAP, state.step, state.stage, state.epoch + 1
            )
        )
        self._report_metrics({"validation": metrics})

    def run_periodic_test(self) -> None:
        """Score the test split, for the log only."""
        self._report_start("test")
        with self._stop_controller.allow_interruption():
            result = score_model(self._model, self.dataset, self._config, self.runtime)
        log.info("%s", next(iter(result.metrics.values())))
        self._report_metrics(result.metrics)

    def finalize_model(self, checkpoints: CheckpointWriter) -> EvaluationResult | None:
        """Load any best weights and compute any stored centers, save that model, and score any test split."""
        model, best_record = self._model, None
        if self.dataset.validation:
            weights, best_record = self.runtime.world.run_on_rank_zero(lambda: self._best_checkpoint.read_weights())
            model.load_state_dict(weights)
        if model.stores_centers:
            model.centres.copy_(compute_training_centers(model, self.dataset, self.runtime))
        if best_record or model.stores_centers:
            checkpoints.save_model()
        if not self.dataset.has_test_split:
            return None
        self._report_start("test")
        result = score_model(model, self.dataset, self._config, self.runtime)
        self._report_metrics(result.metrics)
        return replace(result, selected_epoch=best_record)

    def _report_start(self, split: Literal["validation", "test"]) -> None:
        self._state.split, self._state.metrics = split, None
        self._dispatcher.call_hooks("on_evaluation_start")

    def _report_metrics(self, metrics_by_name: Mapping[str, Metrics]) -> None:
        self._state.metrics = next(iter(metrics_by_name.values()))
        items = metrics_by_name.items()
        self._dispatcher.log_scalars(
            {f"{name}/{key}": getattr(metrics.plain or metrics, key) for name, metrics in items for key in HEADLINE}
        )
        self._dispatcher.call_hooks("on_evaluation_end")
