"""The `train` job: build the dataset, the model and the trainer from settings, and write a run directory."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from reidzoo.config.merging import merge_settings
from reidzoo.config.overrides import Settings, nest_keys
from reidzoo.config.schema import Config
from reidzoo.core.image_hashes import TrainingHashes
from reidzoo.core.model import ReidModel
from reidzoo.core.plugins import load_plugins
from reidzoo.core.samples import Dataset
from reidzoo.datasets.cameras import find_unknown_cameras
from reidzoo.datasets.leakage import add_training_table
from reidzoo.evaluation.metrics import Metrics
from reidzoo.jobs.auto_resume import AUTO, ExistingRun, find_existing_run, require_equal_data
from reidzoo.jobs.checks import (
    require_consistent_processes,
    require_known_trial,
    require_testable,
    require_trainable,
    require_unseen_split,
)
from reidzoo.jobs.data import build_job_dataset, read_initial_training_hashes
from reidzoo.jobs.further_datasets import require_further_datasets
from reidzoo.jobs.preparation import build_job_config, read_job_dataset
from reidzoo.jobs.results import write_results
from reidzoo.jobs.resume import load_resumed_state, require_optimizer_state
from reidzoo.jobs.run_directory import claim_run_directory, record_run, record_training_end
from reidzoo.jobs.stored_metrics import read_stored_metrics
from reidzoo.runtime.console import log_to_console
from reidzoo.runtime.devices import Runtime, handle_out_of_memory
from reidzoo.runtime.distributed import initialize_world
from reidzoo.runtime.run_files import BEST_EPOCH, LAST_EPOCH, MODEL, STATE
from reidzoo.training.callbacks.base import Hook, collect_hooks
from reidzoo.training.state import TrainingState, drop_optimizer_state
from reidzoo.training.trainer import Trainer
from reidzoo.zoo.build import build_configured_model, create_model, disable_pretraining
from reidzoo.zoo.checkpoint import open_weights
from reidzoo.zoo.weights import Weights

log = logging.getLogger(__name__)


@log_to_console()
@handle_out_of_memory()
def train(
    settings: Mapping[str, Any] | None = None, /, *, callbacks: Iterable[object] | None = None, **keywords: Any
) -> Metrics | None:
    """Train and evaluate a model, as `reidzoo train` does, and write its run directory to `output`.

    Args:
        settings: The settings of the command line, with dotted or nested keys. `resume="auto"` starts the run in
            `output`, resumes it, or returns its stored metrics if it has finished. `plugins` is passed to
            `load_plugins`.
        callbacks: Objects that define any of the hooks of `Callback`. They run in order, after the loggers.
        **keywords: More settings, which are merged over `settings`.

    Returns:
        The trained model's metrics under the dataset's main protocol. If the dataset has no test split, as with
            `dataset.test_share=0`, the result is None and no `metrics.json` is written.

    Example:
        ```python
        train(model="bot", dataset="demo", preset="small", output="runs/first", train={"epochs": 2})
        train({"model": "bot", "dataset": "market1501", "dataset.root": "data", "optimizer.lr": 1e-4})
        ```
    """
    hooks = collect_hooks(() if callbacks is None else callbacks)
    overrides, world = merge_settings(nest_keys(settings or {}), nest_keys(keywords)), initialize_world()
    load_plugins(overrides.pop("plugins", None))
    # Only rank 0 can read the directory of an existing run.
    if overrides.get("resume") == AUTO:
        del overrides["resume"]
        if run := world.run_on_rank_zero(lambda: find_existing_run(overrides)):
            if run.is_finished:
                return world.run_on_rank_zero(lambda: _read_finished_run(run))
            return _run_training(overrides | {"resume": str(run.directory)}, run.config, None, hooks)
    if overrides.get("resume") is not None:
        return _run_training(overrides, *world.run_on_rank_zero(lambda: build_job_config(overrides)), hooks)
    return _run_training(overrides, *build_job_config(overrides), hooks)


def _read_finished_run(run: ExistingRun) -> Metrics | None:
    dataset = build_job_dataset(run.config, True, read_initial_training_hashes(run.config, True), True)
    require_equal_data(run.directory, dataset)
    log.info("%s has already finished.", run.directory)
    return read_stored_metrics(run.directory, dataset) if dataset.has_test_split else None


def _run_training(
    overrides: Settings, config: Config, weights: Weights | None, hooks: dict[str, list[Hook]]
) -> Metrics | None:
    world, resuming = initialize_world(), overrides.get("resume") is not None
    runtime = Runtime.select_for_job(config.device, config.precision)
    with ExitStack() as exit_stack:

        def claim_directory() -> Path:
            claim = claim_run_directory(config, "train", resuming)
            return world.run_on_rank_zero(lambda: exit_stack.enter_context(claim))

        # A resumed run locks its directory before reading the state. A new run creates none until it can start.
        resumed_directory = claim_directory() if resuming else None
        inherited_hashes = world.run_on_rank_zero(lambda: read_initial_training_hashes(config, resuming))
        dataset = read_job_dataset(config, True, inherited_hashes, resuming)
        require_trainable(dataset, resuming)
        require_known_trial(weights, dataset, overrides)
        resumed_state = world.run_on_rank_zero(lambda: load_resumed_state(config, dataset)) if resuming else None
        if resuming and resumed_state is None and config.weights:  # it stopped before its first checkpoint
            weights = open_weights(config.weights)
        model = _build_model(config, weights, resumed_state, dataset, inherited_hashes)
        require_testable(model, dataset, config)
        require_further_datasets(model, dataset, config, runtime)
        trainer = Trainer(config, model, dataset, runtime, resumed_state, hooks)
        if resumed_state and not trainer.is_finished:
            require_optimizer_state(config, resumed_state)
        del resumed_state  # the trainer frees its tensors once they are loaded
        require_consistent_processes(config, model, dataset, runtime)

        directory = resumed_directory or claim_directory()
        _log_start(trainer, directory)
        write_records = partial(
            record_run, directory, "train", overrides, config, model, dataset, runtime, inherited_hashes, hooks
        )
        if not resuming:
            world.run_on_rank_zero(write_records)
        with trainer.open_run(directory):
            if resuming:  # a logger that cannot start must leave the stored config and metrics intact
                world.run_on_rank_zero(write_records)
            result = trainer.fit()
            if trainer.is_finished and not config.train.keep_optimizer_state:
                world.run_on_rank_zero(lambda: drop_optimizer_state(directory / STATE))
            world.run_on_rank_zero(lambda: record_training_end(directory, trainer.is_finished, result is None))
            if result is None:
                log.info("Wrote %s. The dataset has no test split, so there are no metrics.", directory / MODEL)
                return None
            checkpoint = BEST_EPOCH if result.selected_epoch else LAST_EPOCH
            departures = [] if trainer.is_finished else [f"stopped by a callback at step {trainer.position.step}"]
            metrics = write_results(directory, result, model, dataset, config, runtime, checkpoint, departures)
            trainer.state.metrics = metrics
            return metrics


def _build_model(
    config: Config,
    weights: Weights | None,
    resumed_state: TrainingState | None,
    dataset: Dataset,
    inherited_hashes: TrainingHashes,
) -> ReidModel:
    """Build the model from `weights`, or without any if the trainer will load those of `resumed_state`."""
    unknown_cameras = frozenset[str]()
    if weights is not None:
        require_unseen_split(weights, dataset)
        unknown_cameras = find_unknown_cameras(dataset, weights.trained_on, inherited_hashes)
    torch.manual_seed(config.seed)
    if resumed_state is None:
        model = build_configured_model(config, weights, dataset.info, unknown_cameras)
    else:
        model = create_model(disable_pretraining(config.model), dataset.info)
        model.trained_before = resumed_state.trained_before
    model.training_hashes = add_training_table(inherited_hashes, dataset.train)
    return model


def _log_start(trainer: Trainer, output_directory: Path) -> None:
    config, runtime, process_count = trainer.config, trainer.runtime, trainer.world.size
    hardware = f"{process_count} processes on {runtime.device.type}" if process_count > 1 else runtime.device
    model = f"{trainer.model.name} (preset={config.preset})"
    log.info("Training %s on %s in %s, into %s", model, hardware, runtime.precision, output_directory)
    if process_count > 1:
        learning_rate = trainer.stage.recipe.optimizer.lr
        log.info("They share one batch of %s, so the learning rate stays %g.", config.train.batch_size, learning_rate)
