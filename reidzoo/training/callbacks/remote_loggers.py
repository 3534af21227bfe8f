"""The loggers that can send data to a server: Weights & Biases and MLflow.

They send the logged scalars and `select_shareable_settings`, and no images, file names or paths. Each library's own
environment variables choose the server and the project. The ID of the remote run is stored in the run directory, so
that a resumed run continues it.
"""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from reidzoo.config.overrides import flatten_keys
from reidzoo.config.schema import Config
from reidzoo.core.errors import ReidError, import_optional_module
from reidzoo.runtime.files import read_json, write_json
from reidzoo.training.callbacks.base import Callback
from reidzoo.training.callbacks.state import CallbackState

DEFAULT_PROJECT = "reidzoo"
_NAME_KEYS = ("name", "preset", "precision", "input", "backbone")  # text settings that select among known names
# What wandb would collect by itself: console output, source code, git state, the command line and machine details.
_WANDB_PRIVACY_SETTINGS = {
    "console": "off",
    "save_code": False,
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "sagemaker_disable": True,
    "sync_tensorboard": False,
    "label_disable": True,
    "host": DEFAULT_PROJECT,
    "program": DEFAULT_PROJECT,
    "program_abspath": DEFAULT_PROJECT,
    "program_relpath": DEFAULT_PROJECT,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


def select_shareable_settings(config: Config) -> dict[str, Any]:
    """Return the numbers, flags and component names in `config`, by dotted key. Any other text could be a path."""

    def is_shareable(key: str, value: Any) -> bool:
        if isinstance(value, str):
            return key.rpartition(".")[2] in _NAME_KEYS and bool(re.fullmatch(r"[\w.]+", value))
        return all(isinstance(item, int | float) for item in (value if isinstance(value, list) else [value]))

    return {key: value for key, value in flatten_keys(config.model_dump(mode="json")) if is_shareable(key, value)}


class WandbLogger(Callback):
    """Logs to Weights & Biases, in the project `$WANDB_PROJECT` or "reidzoo". It needs the `wandb` extra."""

    _run: Any = None

    def __init__(self) -> None:
        self._wandb = import_optional_module("wandb", "wandb")

    def on_train_start(self, state: CallbackState) -> None:
        record_path = state.output_directory / "wandb.json"
        stored_run = _read_remote_run(record_path, state)
        with _convert_errors(self._wandb.Error, "wandb", "Run `wandb login`, or set WANDB_MODE=offline"):
            self._run = self._wandb.init(
                **{"project": os.environ.get("WANDB_PROJECT", DEFAULT_PROJECT)} | stored_run,
                resume="allow" if stored_run else None,
                reinit="create_new",  # leaves any run of the calling program alone
                dir=state.output_directory,
                config=select_shareable_settings(state.config),
                settings=_WANDB_PRIVACY_SETTINGS,
            )
        write_json(record_path, {"id": self._run.id, "project": self._run.project, "entity": self._run.entity or None})
        # wandb discards a step below its own counter, and a resumed run repeats the steps after its checkpoint.
        self._run.define_metric("*", step_metric="step")

    def on_log(self, state: CallbackState) -> None:
        self._run.log({"step": state.step, "epoch": state.epoch + 1, **state.scalars})

    def on_train_end(self, state: CallbackState) -> None:
        if self._run:
            self._run.finish(exit_code=int(state.exception is not None))

    on_exception = on_train_end


class MlflowLogger(Callback):
    """Logs to `$MLFLOW_TRACKING_URI`, in the experiment `$MLFLOW_EXPERIMENT_NAME` or "reidzoo".

    It needs the `mlflow` extra. It uses `MlflowClient`, because `mlflow.start_run` also sends the script's path.
    """

    _run_id: str | None = None

    def __init__(self) -> None:
        self._mlflow = import_optional_module("mlflow", "mlflow")

    def on_train_start(self, state: CallbackState) -> None:
        record_path, entities = state.output_directory / "mlflow.json", self._mlflow.entities
        hint = "Set MLFLOW_TRACKING_URI to the tracking server of this run"
        with _convert_errors(self._mlflow.MlflowException, "mlflow", hint):
            self._client = self._mlflow.MlflowClient()
            if run_id := _read_remote_run(record_path, state).get("id"):
                self._client.update_run(run_id, status="RUNNING")
            else:
                run_id = self._client.create_run(self._get_or_create_experiment()).info.run_id
                settings = select_shareable_settings(state.config).items()
                self._client.log_batch(run_id, params=[entities.Param(key, str(value)) for key, value in settings])
        self._run_id = run_id
        write_json(record_path, {"id": run_id})

    def _get_or_create_experiment(self) -> str:
        if experiment_id := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return experiment_id
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", DEFAULT_PROJECT)
        experiment = self._client.get_experiment_by_name(name)
        return experiment.experiment_id if experiment else self._client.create_experiment(name)

    def on_log(self, state: CallbackState) -> None:
        timestamp, metric_class = int(1000 * time.time()), self._mlflow.entities.Metric
        metrics = [metric_class(name, value, timestamp, state.step) for name, value in state.scalars.items()]
        self._client.log_batch(self._run_id, metrics, synchronous=False)  # a slow server must not stall training

    def on_train_end(self, state: CallbackState) -> None:
        if self._run_id:
            status = "FAILED" if isinstance(state.exception, Exception) else "KILLED" if state.exception else "FINISHED"
            self._client.set_terminated(self._run_id, status)  # it also flushes the queued metrics

    on_exception = on_train_end


def _read_remote_run(path: Path, state: CallbackState) -> dict[str, Any]:
    return read_json(path) if state.is_resumed and path.exists() else {}


@contextmanager
def _convert_errors(error_class: type[Exception], logger_name: str, hint: str) -> Iterator[None]:
    try:
        yield
    except error_class as error:
        reason = str(error).strip().partition("\n")[0].partition(". See ")[0].rstrip(".")
        raise ReidError(
            f"the {logger_name} logger could not start: {reason}. {hint}, or remove it from train.loggers."
        ) from None
