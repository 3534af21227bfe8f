"""Loading the config and the training state of a run that is resumed."""

import logging
from pathlib import Path
from typing import Any

from reidzoo.config.compose import apply_settings
from reidzoo.config.effects import SettingEffects
from reidzoo.config.overrides import Settings, flatten_keys, nest_keys
from reidzoo.config.schema import Config
from reidzoo.core.errors import ReidError, format_items
from reidzoo.core.options import Effect
from reidzoo.core.plugins import require_plugins
from reidzoo.core.samples import Dataset
from reidzoo.jobs.stored_runs import read_stored_settings
from reidzoo.jobs.sweeps.digest_records import preserve_stored_settings
from reidzoo.runtime.run_files import BEST, FORMAT, LOG, METRICS, MODEL, STATE, read_record
from reidzoo.training.state import TrainingState
from reidzoo.zoo.starting_weights import compute_starting_digests, find_equivalent_keys

log = logging.getLogger(__name__)


def read_training_record(directory: Path) -> dict[str, Any]:
    """Return the run.json of a training run that this release and the loaded plugins can continue."""
    record = read_record(directory)
    if not (record and (record.get("job") == "train" or (directory / LOG).is_file())):
        raise ReidError(f"{directory} is not a training run's directory. To start from a checkpoint, use weights=.")
    if record["format"] != FORMAT:
        raise ReidError(f"{directory} has format {record['format']}, and this reidzoo reads {FORMAT}. Upgrade reidzoo.")
    require_plugins(record.get("plugins", ()), directory)
    return record


def load_resumed_config(directory: Path, settings: Settings) -> Config:
    """Apply `settings` to the config stored in `directory`, rejecting any change whose effect is `TRAINING`."""
    record = read_training_record(directory)
    if Path(settings.get("output", directory)).expanduser().resolve() != directory.resolve():
        raise ReidError(f"a run resumes in its own directory. Remove output=, or copy {directory} and resume the copy.")

    stored = read_stored_settings(directory) | {"output": str(directory)}
    stored_config = apply_settings(stored, {})
    old = SettingEffects(stored_config)
    # Schedulers restart a job with its first command, whose settings the stored config already includes.
    applied = {
        (key, repr(value)) for key, value in record["settings"].items() if old.get_effect(key) is Effect.TRAINING
    }
    overrides = {key: value for key, value in flatten_keys(settings) if (key, repr(value)) not in applied}
    overrides.pop("output", None)
    config = apply_settings(stored, nest_keys(overrides))

    new = SettingEffects(config)
    changed_keys = sorted(key for key in old.settings | new.settings if old.settings.get(key) != new.settings.get(key))
    if any(old.get_effect(key) is Effect.TRAINING for key in changed_keys):
        equivalent_keys = find_equivalent_keys(record.get("starting_files", {}), compute_starting_digests(config))
        changed_keys = [key for key in changed_keys if key not in equivalent_keys]
    if rejected_keys := [key for key in changed_keys if old.get_effect(key) is Effect.TRAINING]:
        raise ReidError(f"a resumed run cannot change {format_items(rejected_keys)}. {_format_hint(stored_config)}")
    for key in changed_keys:
        log.info("Resuming with %s=%s in place of %s.", key, new.settings.get(key), old.settings.get(key))
    return config


def load_resumed_state(config: Config, dataset: Dataset) -> TrainingState | None:
    """Read the run's training state, and check that it was trained on `dataset`. None if it has no checkpoint yet.

    The caller holds the run's lock, and has not yet rewritten its config.yaml.
    """
    directory, hint = Path(str(config.output)), _format_hint(config)
    preserve_stored_settings(directory)
    if not (directory / STATE).exists():
        if (directory / MODEL).exists():  # starting over would overwrite it
            raise ReidError(f"{directory} has no {STATE}, so it cannot resume. {hint}")
        return None
    if config.train.validation and (directory / METRICS).exists() and not (directory / BEST).exists():
        raise ReidError(f"{directory} has no {BEST}, so resuming would lose its best epoch. {hint}")
    state = TrainingState.read(directory / STATE)
    has_equal_content = state.content is None or state.content == dataset.train.compute_content_digest()
    if not has_equal_content or state.data != dataset.train.compute_fingerprint(with_poses=True):
        raise ReidError(f"the training images or labels have changed since the run began. {hint}")
    return state


def require_optimizer_state(config: Config, state: TrainingState) -> None:
    """Raise `ReidError` if `state` lacks the optimizer state, without which further steps would give other weights."""
    if not state.has_optimizer_state:
        raise ReidError(
            f"{config.output} dropped its optimizer state when it finished, so it cannot be extended. "
            f"{_format_hint(config)} To keep that state in a sweep, add train.keep_optimizer_state=true."
        )


def _format_hint(config: Config) -> str:
    return f"Start a new run from its model with weights={config.output} preset={config.preset}."
