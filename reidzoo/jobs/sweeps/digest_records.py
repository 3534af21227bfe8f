"""Reading the sweep.json of release 0.5.0, which holds a digest of the run's settings instead of the settings."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from reidzoo.config.overrides import Settings
from reidzoo.core.errors import ReidError
from reidzoo.jobs.stored_runs import read_stored_settings
from reidzoo.runtime.files import read_json, write_json
from reidzoo.runtime.run_files import SWEEP

# The file format's definition of the digest. A new setting is never added here.
_OMITTED_KEYS = {
    "": ("output", "pictures", "device", "test", "rerank"),
    "train": ("cache_gb", "checkpoint_every", "checkpoint_minutes", "compile", "cuda_graph", "evaluate_every"),
    "dataset": ("root", "keypoints"),
}
_OMITTED_IF_NONE = ("validation", "datasets", "test_share", "split_seed")


def preserve_stored_settings(directory: Path) -> None:
    """Copy config.yaml into such a record, before resuming adds settings to it that the digest does not cover."""
    with suppress(ReidError):  # the run is not part of a sweep
        record = read_json(directory / SWEEP)
        if "digest" in record and "stored_settings" not in record:
            write_json(directory / SWEEP, record | {"stored_settings": read_stored_settings(directory)})


def recover_settings(
    record: dict[str, Any], planned: Settings, training: bool, fingerprints: Sequence[str], file_digests: bytes
) -> Settings | None:
    """Return the settings that a record's digest was computed from, or None if a job cannot reproduce the digest.

    Args:
        record: The sweep.json, with the run's config.yaml under "stored_settings". That shows which settings the
            digest covers, but its values have been resolved, such as paths and the backbone's statistics.
        planned: The job's config, which supplies the values.
        training: Whether the job trains.
        fingerprints: Those of the job's training and test tables.
        file_digests: Those of the job's starting files.
    """
    settings = _replace_values(record["stored_settings"], planned) | record["scoring"]
    covered = {key: value for key, value in settings.items() if key not in _OMITTED_KEYS[""]}
    for group in ("train", "dataset"):
        covered[group] = {
            key: value
            for key, value in settings[group].items()
            if key not in _OMITTED_KEYS[group] and not (key in _OMITTED_IF_NONE and value is None)
        }
    if settings["train"].get("validation"):
        covered["train"]["evaluate_every"] = settings["train"]["evaluate_every"]
    content = json.dumps([covered, fingerprints, training or record["scoring"]]).encode() + file_digests
    return settings if hashlib.sha256(content).hexdigest()[:16] == record["digest"] else None


def _replace_values(stored: Any, planned: Any) -> Any:
    """Keep the keys of `stored` in their order, with the values of `planned` where it has them."""
    if isinstance(stored, dict) and isinstance(planned, dict):
        return {key: _replace_values(value, planned.get(key, value)) for key, value in stored.items()}
    if isinstance(stored, list) and isinstance(planned, list) and len(stored) == len(planned):
        return [_replace_values(*pair) for pair in zip(stored, planned, strict=True)]
    return planned
