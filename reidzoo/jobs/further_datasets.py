"""The datasets in `test.datasets`, on which a job scores its model as `evaluate` would score its checkpoint."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from reidzoo.config.schema import Config
from reidzoo.core.errors import ReidError
from reidzoo.core.model import ReidModel
from reidzoo.core.samples import Dataset
from reidzoo.datasets.cameras import mark_unknown_cameras
from reidzoo.datasets.leakage import add_training_table
from reidzoo.evaluation.metrics import Metrics
from reidzoo.inference.scoring import build_metrics_record, score_model
from reidzoo.jobs.checks import require_consistent_processes, require_testable, require_unseen_split
from reidzoo.jobs.data import build_job_dataset, read_initial_training_hashes
from reidzoo.runtime.devices import Runtime
from reidzoo.zoo.checkpoint import extract_weights
from reidzoo.zoo.weights import Weights

log = logging.getLogger(__name__)

_JOB_KEYS = ("checkpoint", "peak_memory_gb")  # entries of metrics.json that describe the job, whatever the dataset


def read_further_datasets(config: Config, weights: Weights) -> list[Dataset]:
    """Read `config.test.datasets`, without the identities that `weights` are trained on and with their cameras only."""
    datasets = []
    for node in config.test.datasets or ():
        try:
            dataset = build_job_dataset(config.model_copy(update={"dataset": node}), False, weights.training_hashes)
            require_unseen_split(weights, dataset)
        except ReidError as error:
            raise ReidError(f"{node['name']} in test.datasets: {error}") from None
        datasets.append(mark_unknown_cameras(dataset, weights.trained_on, weights.training_hashes))
    return datasets


def plan_further_datasets(
    config: Config, weights: Weights | None, dataset: Dataset, training: bool
) -> tuple[list[Dataset], list[str]]:
    """Return the further datasets of a job that has no model yet, and the digests of their tables.

    Args:
        config: The job's settings.
        weights: Its starting weights.
        dataset: The result of `build_job_dataset`.
        training: Whether the job trains on `dataset`.
    """
    if not config.test.datasets:
        return [], []
    weights = replace(weights or Weights(config.model, {}), training_hashes=read_initial_training_hashes(config))
    if training:
        training_hashes = add_training_table(weights.training_hashes, dataset.train)
        weights = replace(weights, trained_on=dataset.info, training_hashes=training_hashes)
    datasets = read_further_datasets(config, weights)
    tables = [table for further in datasets for table in (further.train, further.test)]
    return datasets, [table.compute_content_digest() + table.compute_custom_column_digest() for table in tables]


def require_further_datasets(model: ReidModel, dataset: Dataset, config: Config, runtime: Runtime) -> None:
    """Raise `ReidError` unless `model` can be scored on each of `config.test.datasets`. Every process must call it."""
    if config.test.datasets and not dataset.has_test_split:
        raise ReidError(
            f"test.datasets adds to the test of dataset={dataset.name}, which has no test split. "
            "Move that dataset to train.datasets, and set dataset= to one of test.datasets."
        )
    for further in read_further_datasets(config, extract_weights(model)):
        require_testable(model, further, config)
        require_consistent_processes(config, model, further, runtime)


def score_further_datasets(
    model: ReidModel, config: Config, runtime: Runtime, departures: Sequence[str]
) -> tuple[dict[str, Metrics], list[dict[str, Any]]]:
    """Score `model` on each of `config.test.datasets`. Every process must call it.

    Args:
        model: The model, not fused.
        config: The job's settings.
        runtime: The device, precision and processes.
        departures: The run's departures from the model's paper, which each dataset's own are added to.

    Returns:
        The metrics under "NAME/PROTOCOL", where a repeated NAME ends in "-2", "-3" and so on, and each dataset's entry
        of `other_datasets` in metrics.json.
    """
    metrics, records, name_counts = {}, [], Counter[str]()
    for dataset in read_further_datasets(config, extract_weights(model)):
        name_counts[dataset.name] += 1
        name = dataset.name + (f"-{count}" if (count := name_counts[dataset.name]) > 1 else "")
        log.info("Evaluating on %s, from test.datasets", name)
        result = replace(
            score_model(model, dataset, config, runtime),
            encoded=[],  # frees the outputs before the next dataset's are computed
            departures=list(dict.fromkeys([*departures, *model.list_data_departures(dataset)])),
        )
        for protocol, scores in result.metrics.items():
            metrics[f"{name}/{protocol}"] = replace(scores, title=", ".join(filter(None, [name, scores.title.strip()])))
        record = build_metrics_record(result, model, dataset, config, runtime, "")
        record = {key: value for key, value in record.items() if key not in _JOB_KEYS}
        records.append({"name": name, "content": dataset.test.compute_content_digest(), **record})
    return metrics, records
