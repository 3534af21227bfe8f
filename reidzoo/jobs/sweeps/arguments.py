"""Separating the keys that belong to a sweep from the settings of its runs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reidzoo.config.overrides import Settings
from reidzoo.core.errors import ReidError
from reidzoo.core.plugins import load_plugins
from reidzoo.jobs.sweeps.grid import Combination, Sweep, list_combinations, read_sweep
from reidzoo.jobs.sweeps.launchers import LauncherOptions, parse_launcher

_SWEEP_KEYS = ("output", "sweep", "baseline", "job", "shard", "launcher", "plugins")


@dataclass(frozen=True)
class SweepArguments:
    """The arguments of `benchmark`.

    Attributes:
        root: The output directory.
        sweep: The sweep file's contents, with the command's `baseline` and `job`.
        combinations: Its runs.
        required_baseline: The command's `baseline`, which unlike the sweep file's must name a row.
        shard: Selects this command's runs from those that can run.
        launcher: Where they run. None is this process.
        pictures: Whether the report includes visualizations.
    """

    root: Path
    sweep: Sweep
    combinations: list[Combination]
    required_baseline: str | None
    shard: slice
    launcher: LauncherOptions | None
    pictures: bool


def parse_sweep_arguments(settings: Settings, grid: Mapping[str, Sequence[Any]]) -> SweepArguments:
    """Load any `plugins`, and list the runs that the nested `settings` and `grid` of `benchmark` describe."""
    for key in grid:
        if key.partition(".")[0] in _SWEEP_KEYS:
            raise ReidError(f"{key} applies to the whole sweep, so it takes one value, got {list(grid[key])}.")
    load_plugins(settings.get("plugins"))
    sweep_file = read_sweep(str(settings["sweep"])).model_dump() if settings.get("sweep") else {}
    sweep = Sweep.parse(sweep_file | {key: settings[key] for key in ("baseline", "job") if key in settings})
    overrides = {key: value for key, value in settings.items() if key not in _SWEEP_KEYS}
    combinations = list_combinations(sweep, overrides, grid)
    if any("resume" in combination.settings for combination in combinations):
        raise ReidError("a sweep resumes its unfinished runs whenever it is repeated. Remove resume=.")
    return SweepArguments(
        Path(settings.get("output", "runs/benchmark")).expanduser(),
        sweep,
        combinations,
        sweep.baseline if "baseline" in settings else None,
        _parse_shard(settings.get("shard")),
        parse_launcher(settings.get("launcher")),
        overrides.get("pictures", True),
    )


def _parse_shard(text: object) -> slice:
    if text is None:
        return slice(None)
    match = re.fullmatch(r"(\d+)/(\d+)", str(text))
    if not (match and int(match[1]) < int(match[2])):
        raise ReidError(f"shard must be INDEX/COUNT with INDEX from 0 to COUNT - 1, as in shard=0/4, got {text}.")
    return slice(int(match[1]), None, int(match[2]))
