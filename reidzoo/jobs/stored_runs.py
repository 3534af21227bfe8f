"""Reading finished runs from their directories, whichever release wrote them."""

import ast
import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, cast

import yaml

from reidzoo.config.components import parse_stored_config
from reidzoo.config.effects import SettingEffects
from reidzoo.config.overrides import Settings, nest_keys
from reidzoo.config.schema import Node
from reidzoo.core.errors import ReidError
from reidzoo.core.model import ModelOptions
from reidzoo.core.registry import MODELS
from reidzoo.jobs.provenance import list_plugin_digests
from reidzoo.reports.runs import RESCHEDULED_LABEL, TRAINING_DATA, Run, select_method_settings
from reidzoo.runtime.files import read_json, read_text
from reidzoo.runtime.run_files import CONFIG, FORMAT, METRICS, RECORD, REPLACED, SWEEP, get_run_directory, read_record
from reidzoo.zoo.starting_weights import unify_starting_files

log = logging.getLogger(__name__)


class _Input(NamedTuple):
    name: str
    digest: str | None  # of its content. Release 0.5.0 recorded none


def read_runs(root: Path) -> list[Run]:
    """Read every finished run below `root`, oldest first. Runs that a sweep has replaced are left out.

    A run is followed by its results on each of its `test.datasets`.
    """
    files = sorted(file for file in root.rglob(METRICS) if REPLACED not in file.relative_to(root).parts)
    if not (runs := [run for file in files if (run := read_run(file.parent))]):
        raise ReidError(f"there is no finished run below {root}. Set runs= to a directory that holds run directories.")
    configs = unify_starting_files([run.config for run in runs], [run.record.get("starting_files", {}) for run in runs])
    runs = [replace(run, config=config) for run, config in zip(runs, configs, strict=True)]
    runs = sorted(_assign_digests(runs), key=lambda run: datetime.fromisoformat(run.record["started"]))
    return [result for run in runs for result in (run, *run.list_further_results())]


def list_missing_runs(root: Path, runs: Sequence[Run]) -> dict[str, str]:
    """Return why each run below `root` is not among `runs`, by its directory relative to `root`."""
    directories = {file.parent for name in (RECORD, SWEEP) for file in root.rglob(name)}
    reasons = {}
    for directory in sorted(directories - {run.directory for run in runs}):
        if REPLACED in (relative := directory.relative_to(root)).parts:
            continue
        if read_record(directory):
            reasons[relative.as_posix()] = "cannot be read" if (directory / METRICS).exists() else "has not finished"
        elif (directory / SWEEP).exists():
            reasons[relative.as_posix()] = "cannot be read" if (directory / RECORD).exists() else "has not started"
    return reasons


def read_stored_settings(directory: Path) -> Settings:
    """Read a run's config.yaml as it is stored, without the settings that it predates."""
    try:
        # reidzoo wrote the file, so it needs none of parse_yaml's checks, which are slow over many runs.
        settings = yaml.load(read_text(directory / CONFIG), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.YAMLError:
        settings = None
    if not isinstance(settings, dict):
        raise ReidError(f"{directory / CONFIG} is damaged: it is not a YAML mapping.")
    return settings | ({"rerank": {"name": settings["rerank"]}} if isinstance(settings.get("rerank"), str) else {})


def describe_location(dataset: Node) -> str:
    """Return the paths that, with its file names, identify a dataset in a record that has no content digest.

    A public benchmark is the same under any root, but two custom datasets can have the same file names.
    """
    keys = ["root"] * (dataset.get("name") in ("folder", "table")) + ["keypoints", "phrases"]
    return "".join(f" in {dataset[key]}" for key in keys if dataset.get(key))


def read_weights_origin(weights: str) -> dict[str, Any] | None:
    """Describe the run that trained `weights`, for an evaluation's metrics.json. None if it is not beside them."""
    if (run := _read_training_run(weights)) is None:
        return None
    origin = {"seed": run.seed, "method": run.method, "overrides": run.overrides, "label": run.sweep.get("label")}
    inputs, config = _list_inputs(run), run.config.model_dump(mode="json")
    return origin | {"config": config, "train_name": inputs["train"].name, "source": inputs["source"]}


def list_initialization_departures(model: Node, weights: str | None) -> list[str]:
    """List how a job's initialization departs from the paper. `weights` inherit the departures of their run."""
    if weights is None:
        return cast(ModelOptions, MODELS.parse_options(model)).list_initialization_departures()
    run = _read_training_run(weights)
    return run.departures if run else []


def _read_training_run(weights: str) -> Run | None:
    run = read_run(get_run_directory(Path(weights).expanduser()))
    return _assign_digests([run])[0] if run and run.is_training_run else None


def read_run(directory: Path) -> Run | None:
    """Return None unless `directory` holds a finished run that can be read."""
    if not ((record := read_record(directory)) and (directory / METRICS).is_file()):
        return None
    try:
        if record["format"] != FORMAT:
            raise ReidError(f"it has format {record['format']}, and this reidzoo reads {FORMAT}")
        config, metrics = parse_stored_config(read_stored_settings(directory)), read_json(directory / METRICS)
        if not (isinstance(metrics, dict) and "checkpoint" in metrics):
            raise ReidError(f"its {METRICS} was not written by reidzoo")
        sweep = read_json(directory / SWEEP) if (directory / SWEEP).is_file() else {}
    except ValueError as error:
        log.warning("Leaving out %s: %s", directory, error)
        return None
    if "departures" not in metrics:  # release 0.5.0
        metrics["departures"] = []
        with suppress(ReidError):  # the model's plugin may not be installed
            metrics["departures"] = [] if config.weights else list_initialization_departures(config.model, None)
    if origin := metrics.get("origin"):
        origin["method"] = _complete_origin_method(origin)
    return Run(directory, config, record, metrics, sweep)


def _complete_origin_method(origin: dict[str, Any]) -> dict[str, str]:
    """Return the method of an evaluation's origin with the settings that it predates."""
    method = origin["method"]
    extras = {key: text for key, text in method.items() if " " in key or key in ("train.epochs", "dataset.keypoints")}
    with suppress(ReidError):
        # Release 0.5.0 stored only the method, with each value as a string.
        stored = origin.get("config") or nest_keys(
            {key: _parse_literal(text) for key, text in method.items() if " " not in key and key != "dataset.keypoints"}
        )
        return select_method_settings(SettingEffects(parse_stored_config(stored))) | extras
    return method


def _parse_literal(text: str) -> Any:
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(text.removesuffix(RESCHEDULED_LABEL))
    return text


def _assign_digests(runs: Sequence[Run]) -> list[Run]:
    """Set each run's `digests`. An input without one takes the only digest recorded for its name, or else its name."""
    inputs_by_run = [_list_inputs(run) for run in runs]
    digests_by_name = defaultdict(set)
    for name, digest in (entry for inputs in inputs_by_run for entry in inputs.values()):
        if digest is not None:
            digests_by_name[name].add(digest)

    def resolve_digest(name: str, digest: str | None) -> str:
        candidates = digests_by_name[name] if digest is None else {digest}
        return next(iter(candidates)) if len(candidates) == 1 else name

    return [
        replace(run, digests={role: resolve_digest(*entry) for role, entry in inputs.items()})
        for run, inputs in zip(runs, inputs_by_run, strict=True)
    ]


def _list_inputs(run: Run) -> dict[str, _Input]:
    config, names, digests = run.config, run.records[-1]["data"], run.records[-1].get("content", {})
    training_location = "".join(map(describe_location, config.train.datasets or [config.dataset]))
    # A resumed run's weights come from every version of the plugins that it ran.
    code = dict.fromkeys(digest for record in run.records for digest in list_plugin_digests(record.get("code", {})))
    inputs = {
        "train": _Input(names["train"] + training_location, digests.get("train")),
        "test": _Input(names["test"] + describe_location(config.dataset), digests.get("test")),
        "code": _Input("", " ".join(code)),
        "weights": _Input(config.weights, run.record.get("weights")) if config.weights else _Input("", ""),
    }
    if identifier := run.origin.get("method", {}).get(TRAINING_DATA):  # a digest, or a name if there was none
        name = run.origin.get("train_name", identifier)
        inputs["train"] = _Input(name, None if identifier == name else identifier)
    if run.is_training_run:  # the test table, unlike the training table, does not depend on train.validation
        return inputs | {"source": inputs["train" if config.train.datasets else "test"]}
    return inputs | {"source": _Input(*run.origin.get("source", ("", "")))}
