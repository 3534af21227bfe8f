"""Ranking selected queries with the models of two finished runs, for `report compare=`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from reidzoo.core.errors import ReidError, format_items, make_unknown_name_error
from reidzoo.core.model import ReidModel
from reidzoo.core.samples import Dataset, Modality
from reidzoo.datasets.cameras import mark_unknown_cameras
from reidzoo.evaluation.evaluator import EncodedRows
from reidzoo.inference.backends.torch_backend import get_pair_scorer
from reidzoo.inference.encoding import build_loader, encode_rows
from reidzoo.jobs.data import build_job_dataset
from reidzoo.reports.figures import Chart
from reidzoo.reports.ranked_lists import LIST_LENGTH, RankedLists, draw_ranked_lists
from reidzoo.reports.runs import Run
from reidzoo.reports.tables import Table
from reidzoo.reports.visualizations import score_queries
from reidzoo.runtime.devices import Runtime
from reidzoo.zoo.build import build_configured_model
from reidzoo.zoo.checkpoint import open_weights
from reidzoo.zoo.starting_weights import compute_sha256
from reidzoo.zoo.weights import Weights

DEFAULT_QUERY_COUNT, MAX_QUERY_COUNT = 4, 20


def compare_ranked_lists(
    tables: Sequence[Table], root: Path, names: Sequence[str], queries: Sequence[str] | None
) -> Chart:
    """Draw two runs' best matches under their main protocol. Each run's model encodes the gallery again.

    Args:
        tables: The report's tables.
        root: The directory that holds their runs.
        names: Two run directories, relative to `root` or to the working directory, or labels of rows.
        queries: Indices among the protocol's queries, file names, or captions. None selects evenly spaced queries.
    """
    if len(names) != 2:
        raise ReidError(f"compare takes two runs, as in compare=RUN_A,RUN_B, got {len(names)}.")
    runs, labels = zip(*(_find_run(tables, root, name) for name in names), strict=True)
    if runs[0] is runs[1]:
        raise ReidError(f"compare names {runs[0].directory} twice. Choose two different runs.")
    if labels[0] == labels[1]:
        labels = tuple(f"{label}, seed {run.seed}" for label, run in zip(labels, runs, strict=True))
    if len({(run.digests["test"], run.metrics["variant"], run.metrics["protocol"]) for run in runs}) > 1:
        raise ReidError(
            f"compare: {names[0]} and {names[1]} were scored on different test sets. "
            "Evaluate both on one dataset, and compare those runs."
        )
    inputs = [_read_inputs(run) for run in runs]
    first_dataset = inputs[0][1]
    rows = _select_queries(first_dataset, queries)
    results = []
    for run, label, (weights, dataset) in zip(runs, labels, inputs, strict=True):
        model = build_configured_model(run.config, weights)
        results.append(RankedLists(label, _rank_gallery(run, model, dataset, rows)))
    return draw_ranked_lists(first_dataset.test, rows, results, model.preprocessing.size)


def _find_run(tables: Sequence[Table], root: Path, name: str) -> tuple[Run, str]:
    """Return the run and its row's label. A label stands for the row's lowest seed."""
    labels = {run: row.label for table in tables for row in table.rows for run in row.runs if run.main_run is None}
    directories = (root / name).resolve(), Path(name).expanduser().resolve()
    for run, label in labels.items():
        if run.directory.resolve() in directories:
            return run, label
    runs = sorted((run for run, label in labels.items() if label == name), key=lambda run: (run.seed, run.trial or 0))
    if not runs:
        choices = [*labels.values(), *(run.directory.relative_to(root).as_posix() for run in labels)]
        raise ReidError(f"compare: {make_unknown_name_error('run', name, choices)}")
    if len({(run.metrics["dataset"], run.source, run.trial is None and run.digests["test"]) for run in runs}) > 1:
        raise ReidError(
            f"compare: '{name}' is a row of several datasets. Name one run's directory: "
            f"{format_items((run.directory for run in runs), 6)}."
        )
    return runs[0], name


def _read_inputs(run: Run) -> tuple[Weights, Dataset]:
    """Read the weights and the dataset that gave the run's scores. Raise if either has changed since."""
    source = str(run.directory) if run.is_training_run else run.config.weights
    if source is None or run.metrics["model"] == "features":
        raise ReidError(f"compare needs each run's checkpoint, and {run.directory} scored none. Choose another run.")
    weights = open_weights(source)
    dataset = build_job_dataset(run.config, False, weights.training_hashes)
    test, record = dataset.test, run.records[-1]
    is_unchanged = record["data"]["test"] == test.compute_fingerprint()
    is_unchanged &= record.get("content", {}).get("test") in (None, test.compute_content_digest())
    if weights.file and not run.is_training_run:
        is_unchanged &= record.get("starting_files", {}).get("weights") in (None, compute_sha256(weights.file))
    if not is_unchanged:
        raise ReidError(f"compare: the test data or the weights of {run.directory} have changed. Evaluate them again.")
    if (test.modality[dataset.protocols[0].trials[0].gallery] == Modality.TEXT).any():
        raise ReidError(f"compare draws gallery images, and the gallery of {run.directory} holds captions.")
    return weights, mark_unknown_cameras(dataset, weights.trained_on, weights.training_hashes)


def _select_queries(dataset: Dataset, queries: Sequence[str] | None) -> np.ndarray:
    """Return the rows of the test table that `queries` name."""
    rows = dataset.protocols[0].trials[0].query
    if queries is None:
        return rows[:: max(1, len(rows) // DEFAULT_QUERY_COUNT)][:DEFAULT_QUERY_COUNT]
    if not 0 < len(queries) <= MAX_QUERY_COUNT:
        raise ReidError(f"queries must list from 1 to {MAX_QUERY_COUNT} queries, got {len(queries)}.")
    sources, indices = dataset.test.source[rows].tolist(), []
    for query in queries:
        if query.removeprefix("-").isdecimal():
            if not 0 <= int(query) < len(rows):
                raise ReidError(f"queries: an index must be from 0 to {len(rows) - 1}, got {query}.")
            indices.append(int(query))
            continue
        suffix = f"/{Path(query).as_posix().lstrip('/')}"
        matches = [index for index, source in enumerate(sources) if f"/{Path(source).as_posix()}".endswith(suffix)]
        if not matches:
            raise ReidError(
                f"queries: {make_unknown_name_error('query', query, (Path(path).name for path in sources))}"
            )
        if len(matches) > 1:
            raise ReidError(
                f"queries: '{query}' matches the indices {format_items(matches)}. Give one, or more of the file's path."
            )
        indices += matches
    return rows[indices]


def _rank_gallery(run: Run, model: ReidModel, dataset: Dataset, queries: np.ndarray) -> list[np.ndarray]:
    runtime, options = Runtime.choose("auto", run.config.precision), run.config.test
    loader, gallery = build_loader(model, dataset.test, dataset.name, runtime), dataset.protocols[0].trials[0].gallery
    encoded = [
        EncodedRows(rows, encode_rows(model, loader, runtime, options.batch_size, options.flip, rows))
        for rows in map(np.unique, (queries, gallery))
    ]
    scorer = get_pair_scorer(model, runtime) or options.metric
    all_scores = score_queries(dataset, queries, encoded[:1], encoded[1:], scorer)
    rankings = np.argsort(-all_scores, kind="stable")[:, :LIST_LENGTH]
    return [gallery[top[np.isfinite(scores[top])]] for scores, top in zip(all_scores, rankings, strict=True)]
