"""`resume=auto`: deciding whether a `train` command starts its run, resumes it, or finds it finished."""

from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from reidzoo.config.components import parse_stored_config
from reidzoo.config.effects import SCORE_EFFECTS, WEIGHT_EFFECTS, SettingEffects
from reidzoo.config.overrides import Settings
from reidzoo.config.schema import Config
from reidzoo.core.errors import ReidError, format_items
from reidzoo.core.samples import Dataset
from reidzoo.jobs.resume import read_training_record
from reidzoo.jobs.run_directory import resolve_weights_source
from reidzoo.jobs.stored_runs import read_stored_settings
from reidzoo.runtime.run_files import CONFIG, METRICS, STATE, read_record
from reidzoo.zoo.build import configure
from reidzoo.zoo.starting_weights import compute_starting_digests, find_equivalent_keys

AUTO = "auto"
_STATISTICS_KEYS = ("model.mean", "model.std")  # config.yaml has the backbone's values in place of None


@dataclass(frozen=True)
class ExistingRun:
    """A run that a command with `resume=auto` has already started.

    Attributes:
        directory: The run directory.
        config: The settings with which it continues.
        is_finished: Whether nothing is left to do.
    """

    directory: Path
    config: Config
    is_finished: bool


def find_existing_run(settings: Settings) -> ExistingRun | None:
    """Return the run in the output directory, or None if there is none or it has no checkpoint yet.

    Args:
        settings: The user's nested settings, without `resume`.

    Raises:
        ReidError: There is no `output`, or its run has other settings that change a result.
    """
    if not settings.get("output"):
        raise ReidError("resume=auto needs output=, the directory in which the run starts or continues.")
    directory = Path(settings["output"]).expanduser()
    if not (read_record(directory) and (directory / CONFIG).exists()):
        return None
    record = read_training_record(directory)
    config, stored_config = configure(settings)[0], parse_stored_config(read_stored_settings(directory))
    if differences := _list_differences(stored_config, config, record):
        raise ReidError(
            f"{directory} holds a run with other settings: {format_items(differences, 10)}. "
            f"Choose another output=, or continue that run with resume={directory}."
        )
    is_finished = (directory / METRICS).exists() or record.get("is_untested", False)
    if not (is_finished or (directory / STATE).exists()):
        return None
    config = config.model_copy(update={"model": stored_config.model, "weights": stored_config.weights})
    return ExistingRun(directory, config, is_finished)


def require_equal_data(directory: Path, dataset: Dataset) -> None:
    """Raise `ReidError` unless the finished run in `directory` was trained and tested on `dataset`."""
    first_record = read_record(directory)
    record = [first_record, *first_record.get("resumed", ())][-1]
    for split, table in (("train", dataset.train), ("test", dataset.test)):
        digest = record.get("content", {}).get(split)  # release 0.5.0 recorded none
        if record["data"][split] != table.compute_fingerprint() or digest not in (None, table.compute_content_digest()):
            raise ReidError(f"{directory} holds a run with other {split} images or labels. Choose another output=.")


def _list_differences(stored_config: Config, config: Config, record: dict[str, Any]) -> list[str]:
    configs = stored_config, config.model_copy(update={"weights": resolve_weights_source(config.weights)})
    stored, requested = (SettingEffects(each).select(WEIGHT_EFFECTS | SCORE_EFFECTS) for each in configs)
    stored_digests, digests = record.get("starting_files", {}), compute_starting_digests(config)
    ignored_keys = find_equivalent_keys(stored_digests, digests)
    ignored_keys |= {key for key in _STATISTICS_KEYS if requested.get(key) is None and key not in record["settings"]}
    differences = [
        f"{key}={stored.get(key)} (the command has {requested.get(key)})"
        for key in stored | requested
        if key not in ignored_keys and (stored.get(key), key in stored) != (requested.get(key), key in requested)
    ]
    # The order is that of the stages, augmentations and loss terms.
    return (
        differences
        or [f"{key} (its file has changed)" for key in digests if stored_digests.get(key, digests[key]) != digests[key]]
        or [f"the position of {key}" for key, other_key in zip_longest(stored, requested) if key != other_key][:1]
    )
