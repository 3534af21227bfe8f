"""Expanding a sweep file and the command's comma lists into the settings, label and directory of each run."""

import hashlib
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from itertools import product
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from reidzoo.config.merging import merge_settings
from reidzoo.config.overrides import Settings, flatten_keys, nest_keys
from reidzoo.config.recipes import CONFIGS, read_settings
from reidzoo.core.errors import ReidError, make_unknown_name_error
from reidzoo.core.options import Options
from reidzoo.jobs.sweeps.trained_runs import list_trained_runs, select_inherited_settings
from reidzoo.runtime.run_files import REPLACED

MAX_COMBINATION_COUNT = 10_000
TRAINING_TRIALS = {"regdb": range(1, 11)}  # datasets whose score is the mean of one training per trial


class Sweep(Options):
    """The contents of a sweep file."""

    summary: str = ""
    """One line for `reidzoo list sweeps`."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """The settings of every run."""
    grid: dict[str, list[Any]] = Field(default_factory=dict)
    """The values of each key. Every combination of them is run."""
    rows: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """The settings of each row of the report, by its label. The whole grid is run for each row."""
    baseline: str | None = None
    """The label of the row that the others are compared with."""
    job: Literal["train", "evaluate"] | None = None
    """By default, a run with `weights` is an evaluation, and any other is a training."""


@dataclass(frozen=True)
class Combination:
    """One run of a sweep, before its settings are validated.

    Attributes:
        label: Its row in the report.
        row_index: The position of that row.
        row_name: Its key in `Sweep.rows`, without the settings that `label` adds.
        name: Its directory, relative to the sweep's.
        settings: Its nested settings.
        training: Whether it trains, as opposed to only evaluating.
    """

    label: str
    row_index: int
    row_name: str
    name: str
    settings: Settings
    training: bool


def read_sweep(name: str) -> Sweep:
    """Read a built-in sweep by its name, or a sweep file by its path."""
    builtin_files = {file.stem: file for file in CONFIGS.glob("sweep/*.yaml")}
    if name not in builtin_files and not name.lower().endswith((".yaml", ".yml")):
        raise make_unknown_name_error("sweep", name, builtin_files)
    return Sweep.parse(read_settings(builtin_files.get(name) or Path(name).expanduser()), name)


def list_combinations(
    sweep: Sweep, overrides: Mapping[str, Any], grid: Mapping[str, Sequence[Any]]
) -> list[Combination]:
    """List the runs of `sweep`. `overrides` and `grid` are the command's, and replace the sweep's own values."""
    overridden_keys = {key.removesuffix(".name") for key, _ in flatten_keys(overrides)}
    grid = {key: values for key, values in sweep.grid.items() if key not in overridden_keys} | dict(grid)
    if "test.datasets" in grid:  # each value would train the same model again
        raise ReidError("test.datasets takes one list. Put it in brackets, as in test.datasets=[market1501,msmt17].")
    count = max(1, len(sweep.rows)) * math.prod(map(len, grid.values()))
    if not 0 < count <= MAX_COMBINATION_COUNT:
        raise ReidError(f"the sweep has {count:,} combinations, and must have from 1 to {MAX_COMBINATION_COUNT:,}.")
    combinations = _iter_combinations(sweep, nest_keys(overrides), grid)
    return list({combination.name: combination for combination in combinations}.values())


def _iter_combinations(sweep: Sweep, overrides: Settings, grid: Mapping[str, Sequence[Any]]) -> Iterator[Combination]:
    row_indices: dict[str, int] = {}
    list_runs_once = cache(list_trained_runs)
    for (row_name, row), values in product((sweep.rows or {"": {}}).items(), product(*grid.values())):
        point, row_settings = dict(zip(grid, values, strict=True)), nest_keys(row, strict=True)
        layers = nest_keys(sweep.settings, strict=True), row_settings, nest_keys(point), overrides
        settings = reduce(merge_settings, layers)
        training = sweep.job == "train" or (sweep.job is None and not settings.get("weights"))
        if "seed" in point and not training:
            raise ReidError("an evaluation does not depend on seed=. List each seed's checkpoint in weights= instead.")

        weights, model_name = settings.get("weights"), settings.get("model", {}).get("name")
        trained_runs = list_runs_once(str(weights)) if weights and not training else []
        subject = row_name or (None if training else weights) or model_name or weights
        dataset_point = {key: value for key, value in point.items() if key.partition(".")[0] == "dataset"}
        unlabeled_keys = ("seed", *dataset_point, *(key for key in ("model", "weights") if point.get(key) == subject))
        # A row's name describes its own settings, so the label also names those that the command replaces.
        row_values = dict(flatten_keys(row_settings))
        replaced = {key: value for key, value in flatten_keys(overrides) if row_values.get(key, value) != value}
        labeled_settings = replaced | {key: point[key] for key in point if key not in unlabeled_keys}

        dataset = settings.get("dataset", {})
        if isinstance(dataset_point.get("dataset"), str):
            del dataset_point["dataset"]
        target = _join_settings(dataset.get("name"), dataset_point)
        for run in trained_runs:
            label = _join_settings(f"{run.sweep['label']} {row_name}".strip(), labeled_settings)
            # Two sweeps can have runs with equal labels and names.
            suffix = _slugify(f"{target} {weights}" if "weights" in point else target)
            name = f"{_slugify(label)}/{run.directory.name}-to-{suffix}"
            run_settings = merge_settings(select_inherited_settings(run, dataset), settings)
            run_settings["weights"] = str(run.directory)
            row_index = row_indices.setdefault(label, len(row_indices))
            yield Combination(label, row_index, run.sweep["label"], name, run_settings, training)
        if trained_runs:
            continue

        label = _join_settings(subject, labeled_settings)
        row_index, stem = row_indices.setdefault(label, len(row_indices)), f"{_slugify(label)}/{_slugify(target)}"
        trials = TRAINING_TRIALS.get(str(dataset.get("name"))) if training and "trial" not in dataset else None
        for trial in trials or [dataset.get("trial")]:
            name = f"{stem}{f'-trial{trial}' if trial else ''}-seed{settings.get('seed', 0)}"
            trial_settings = merge_settings(settings, {"dataset": {"trial": trial}} if trial else {})
            yield Combination(label, row_index, row_name, name, trial_settings, training)


def _join_settings(subject: object, settings: Settings) -> str:
    return f"{subject} {format_value(settings)}" if settings else str(subject)


def format_value(value: Any) -> str:
    """Format a setting's value for a label: a mapping as `key=value` words, and a list without spaces."""
    if isinstance(value, dict):
        return " ".join(f"{key}={format_value(item)}" for key, item in value.items())
    return str(value).replace(", ", ",")


def _slugify(text: str) -> str:
    """Return a directory name. If it differs from `text` it ends in a digest, so that no two texts share one."""
    slug = re.sub(r"[^a-z0-9_]+", "-", text.lower()).strip("-")[:60]
    return text if slug == text != REPLACED else f"{slug}-{hashlib.sha256(text.encode()).hexdigest()[:6]}".lstrip("-")
