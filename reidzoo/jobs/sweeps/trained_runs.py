"""The trained runs of a finished sweep, which `benchmark weights=SWEEP_DIRECTORY` evaluates."""

from pathlib import Path

from reidzoo.config.effects import SCORE_EFFECTS, is_under
from reidzoo.config.overrides import Settings, nest_keys
from reidzoo.core.errors import ReidError, format_items
from reidzoo.jobs.stored_runs import read_run
from reidzoo.reports.runs import Run
from reidzoo.runtime.files import read_json
from reidzoo.runtime.run_files import MODEL, REPLACED, SWEEP


def list_trained_runs(weights: str) -> list[Run]:
    """List the training runs of the sweep in the directory `weights`, by row. Empty if `weights` is no sweep.

    Raises:
        ReidError: The sweep trained no model, or one of its training runs has not finished.
    """
    root = Path(weights).expanduser()
    if (root / MODEL).exists():
        return []
    files = [file for file in sorted(root.rglob(SWEEP)) if REPLACED not in file.relative_to(root).parts]
    runs = {file.parent: read_run(file.parent) for file in files if read_json(file).get("training", True)}
    if unfinished_directories := [directory for directory, run in runs.items() if run is None]:
        raise ReidError(
            f"weights={weights} has unfinished runs: {format_items(unfinished_directories)}. "
            "Run its benchmark command again to finish them, or remove their directories."
        )
    trained_runs = [run for run in runs.values() if run and run.is_training_run]
    if files and not trained_runs:
        raise ReidError(f"weights={weights} is a sweep that trained no model. Pass the sweep that trained them.")
    return sorted(trained_runs, key=lambda run: run.sweep.get("place", 0))


def select_inherited_settings(run: Run, dataset: Settings) -> Settings:
    """Return the settings with which `run` was scored, and its trial if `dataset` is the one that it was trained on."""
    scoring = run.effects.select(SCORE_EFFECTS).items()
    settings = {key: value for key, value in scoring if not is_under(key, "dataset", "train", "test.datasets", "model")}
    if run.config.precision != "auto":
        settings["precision"] = run.config.precision
    if run.trial is not None and dataset.get("name") == run.config.dataset["name"]:
        settings["dataset.trial"] = run.trial
    return nest_keys(settings)
