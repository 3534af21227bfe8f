"""The names of the files in a run directory, and the format version that they share."""

from pathlib import Path
from typing import Any

from reidzoo.runtime.files import read_json

FORMAT = 1
CHECKPOINT_FORMAT = 1  # of model.safetensors, which also exists outside runs
CONFIG, RECORD, METRICS, STATE, LOG = "config.yaml", "run.json", "metrics.json", "state.safetensors", "log.jsonl"
IDENTITIES, VISUALIZATIONS, SWEEP = "identities.npz", "pictures", "sweep.json"
MODEL, BEST, SPLIT = "model.safetensors", "best.safetensors", "split.csv"
INHERITED_HASHES = "seen_before.json"  # hashes of the images that a run's starting weights were trained on
LAST_EPOCH, BEST_EPOCH = "last", "best on validation"  # a training run's `checkpoint` in its metrics
REPLACED = "replaced"  # the sweep subdirectory for runs whose settings have since changed


def get_run_directory(weights: Path) -> Path:
    """Return the run directory of a run's checkpoint file. Any other path is returned unchanged."""
    return weights.parent if weights.name in (MODEL, BEST) else weights


def read_record(directory: Path) -> dict[str, Any]:
    """Return the content of the directory's run.json, or an empty dict if reidzoo did not write one there."""
    try:
        record = read_json(directory / RECORD)
        return record if "reidzoo" in record["versions"] else {}
    except (ValueError, LookupError, TypeError):
        return {}
