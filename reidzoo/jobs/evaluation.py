"""The `evaluate` job: score a model on a dataset's test split, and write a run directory."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch

from reidzoo.config.layers import STAGE_DEFAULTS
from reidzoo.config.merging import merge_settings
from reidzoo.config.overrides import nest_keys
from reidzoo.core.errors import ReidError
from reidzoo.core.plugins import load_plugins
from reidzoo.datasets.cameras import mark_unknown_cameras
from reidzoo.evaluation.metrics import Metrics
from reidzoo.inference.scoring import score_model
from reidzoo.jobs.checks import (
    require_consistent_processes,
    require_known_further_trials,
    require_known_trial,
    require_testable,
    require_unseen_split,
)
from reidzoo.jobs.data import read_initial_training_hashes
from reidzoo.jobs.features_evaluation import evaluate_features
from reidzoo.jobs.further_datasets import require_further_datasets
from reidzoo.jobs.preparation import build_job_config, read_job_dataset
from reidzoo.jobs.results import write_results
from reidzoo.jobs.run_directory import claim_run_directory, record_run
from reidzoo.runtime.console import log_to_console
from reidzoo.runtime.devices import Runtime, handle_out_of_memory
from reidzoo.zoo.build import build_configured_model

log = logging.getLogger(__name__)


@log_to_console()
@handle_out_of_memory()
def evaluate_model(settings: Mapping[str, Any] | None = None, /, **keywords: Any) -> Metrics:
    """Evaluate a model on a dataset, as `reidzoo evaluate` does, and write `metrics.json` under `output`.

    With `features=FILE` instead of a model, it scores the features that `embed` or another project stored.

    Args:
        settings: The settings of the command line, with dotted or nested keys. `plugins` names modules to load.
        **keywords: More settings, which are merged over `settings`.

    Returns:
        The metrics under the dataset's main protocol. Those of other protocols and of `test.datasets` are in `others`.

    Example:
        ```python
        metrics = evaluate_model(weights="runs/first", dataset="demo")
        print(metrics.rank1, metrics.mAP)
        ```
    """
    overrides = merge_settings(nest_keys(settings or {}), nest_keys(keywords))
    load_plugins(overrides.pop("plugins", None))
    if "features" in overrides:
        if isinstance(test := overrides.get("test"), dict) and test.get("datasets"):
            raise ReidError("features= holds the features of one dataset. Remove test.datasets, or use weights=.")
        return evaluate_features(overrides)
    if "resume" in overrides:
        raise ReidError(f"resume= applies to training only. To evaluate that run, use weights={overrides['resume']}.")
    if unused_keys := sorted({"train", "augment", "stages", *STAGE_DEFAULTS} & set(overrides)):
        log.warning("Evaluation does not use %s. Its own settings are under `test`.", ", ".join(unused_keys))
    config, weights = build_job_config(overrides)
    runtime = Runtime.select_for_job(config.device, config.precision)
    run_on_rank_zero = runtime.world.run_on_rank_zero

    training_hashes = run_on_rank_zero(lambda: read_initial_training_hashes(config))
    dataset = read_job_dataset(config, False, training_hashes)
    torch.manual_seed(config.seed)
    model = build_configured_model(config, weights)
    model.training_hashes = training_hashes
    if weights is None:
        log.warning("No weights= were given, so this %s has not been trained for re-identification.", model.name)
    else:
        require_unseen_split(weights, dataset)
        require_known_trial(weights, dataset, overrides)
        require_known_further_trials(weights, config, overrides)
        dataset = mark_unknown_cameras(dataset, weights.trained_on, training_hashes)
    require_testable(model, dataset, config)
    require_consistent_processes(config, model, dataset, runtime)
    require_further_datasets(model, dataset, config, runtime)

    with ExitStack() as exit_stack:
        output_directory = run_on_rank_zero(lambda: exit_stack.enter_context(claim_run_directory(config, "evaluate")))
        source, image_size = config.weights or model.name, list(model.preprocessing.size)
        log.info("Evaluating %s at %s on %s in %s", source, image_size, runtime.device, runtime.precision)
        run_on_rank_zero(lambda: record_run(output_directory, "evaluate", overrides, config, model, dataset, runtime))
        result = score_model(
            model, dataset, config, runtime, fuse_in_place=not (config.pictures or config.test.datasets)
        )
        return write_results(output_directory, result, model, dataset, config, runtime, config.weights or "untrained")
