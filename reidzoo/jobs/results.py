"""Write a model's test results to its run directory: the metrics, their per-identity sums, and any visualizations."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from reidzoo.config.schema import Config
from reidzoo.core.model import ReidModel
from reidzoo.core.samples import Dataset
from reidzoo.evaluation.metrics import Metrics
from reidzoo.inference.backends.torch_backend import get_pair_scorer
from reidzoo.inference.scoring import EvaluationResult, build_metrics_record
from reidzoo.jobs.further_datasets import score_further_datasets
from reidzoo.jobs.run_directory import write_identity_summaries
from reidzoo.jobs.stored_runs import list_initialization_departures, read_weights_origin
from reidzoo.runtime.devices import Runtime
from reidzoo.runtime.files import write_json
from reidzoo.runtime.run_files import METRICS, VISUALIZATIONS

log = logging.getLogger(__name__)


def write_results(
    output_directory: Path,
    result: EvaluationResult,
    model: ReidModel,
    dataset: Dataset,
    config: Config,
    runtime: Runtime,
    checkpoint: str,
    run_departures: Sequence[str] = (),
) -> Metrics:
    """Score `model` on any `test.datasets`, and write those results and `result` on rank 0.

    Every process must call this.

    Args:
        output_directory: The run directory.
        result: The scores of `model` on the test split of `dataset`.
        model: The model that was tested.
        dataset: The job's dataset.
        config: The job's settings.
        runtime: The device, precision and processes.
        checkpoint: Which weights were tested, for `metrics.json`.
        run_departures: Departures from the model's paper that neither `config` nor `dataset` shows.

    Returns:
        The metrics of the main protocol, with those of the other protocols and datasets in `others`.
    """

    def list_departures() -> list[str]:
        # `config.model`, because the `model.options` of a resumed run omit the pretrained files.
        departures = list_initialization_departures(config.model, config.weights)
        return list(dict.fromkeys([*departures, *model.list_data_departures(dataset), *run_departures]))

    def write_files() -> None:
        write_identity_summaries(output_directory, result.metrics | further_metrics)
        record = build_metrics_record(result, model, dataset, config, runtime, checkpoint)
        if further_records:
            record["other_datasets"] = further_records
        if config.weights and checkpoint == config.weights:
            record["origin"] = read_weights_origin(config.weights)
        try:
            if config.pictures:
                write_visualizations()
        finally:  # last, because its presence marks the run as finished
            write_json(output_directory / METRICS, record)
        log.info("Wrote %s", output_directory / METRICS)

    def write_visualizations() -> None:
        from reidzoo.reports.visualizations import draw_visualizations

        directory, scorer = output_directory / VISUALIZATIONS, get_pair_scorer(model, runtime) or config.test.metric
        draw_visualizations(directory, model, dataset, result.encoded, scorer, main_metrics, runtime)
        log.info("Wrote %s", directory)

    result = replace(result, departures=runtime.world.run_on_rank_zero(list_departures))
    further_metrics, further_records = score_further_datasets(model, config, runtime, result.departures)
    (_, main_metrics), *other_metrics = (result.metrics | further_metrics).items()
    runtime.world.run_on_rank_zero(write_files)
    return replace(main_metrics, departures=result.departures, others=dict(other_metrics))
