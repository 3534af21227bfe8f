"""Removing the paths of the author's machine from the settings and metrics that are published with a model."""

import re
from collections.abc import Collection
from pathlib import Path, PurePath
from typing import Any

from reidzoo.zoo.download import HUB_PREFIX

INPUTS_DIRECTORY = "inputs"
_CUSTOM_DATASETS = ("folder", "table")  # their variant starts with the name of their root
_PATTERN_KEYS = ("camera",)  # a regular expression can start with a slash
# Any other suffix can be part of a name, as in crops.alice.
_FORMAT_SUFFIXES = (".csv", ".json", ".mat", ".npz", ".pth", ".safetensors", ".tsv", ".txt", ".xml")
_PATH = re.compile(r"^([/~\\]|\.\.?[/\\]|[A-Za-z]:[/\\])|[/\\].*\.[A-Za-z]+\d?$")


def replace_paths(value: Any, key: str, file_keys: Collection[str], paths: dict[str, str]) -> Any:
    """Return nested settings with each path replaced by the placeholder `inputs/DOTTED_KEY`.

    Args:
        value: The settings, or one value.
        key: The dotted key of `value`, or "" at the top level.
        file_keys: The dotted keys whose strings are always paths. Any other string is one only if it looks like one.
        paths: Receives each replaced path, by its dotted key.
    """
    if isinstance(value, dict):
        return {
            name: replace_paths(item, f"{key}.{name}".lstrip("."), file_keys, paths) for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [replace_paths(item, f"{key}.{index}", file_keys, paths) for index, item in enumerate(value)]
    if not isinstance(value, str) or value.startswith(HUB_PREFIX) or key.rpartition(".")[2] in _PATTERN_KEYS:
        return value
    is_path = key in file_keys or key.endswith(".root") or _PATH.search(value)
    if not (is_path or ("/" in value and Path(value).exists())):
        return value
    paths[key] = value
    return format_placeholder(key, value)


def format_placeholder(key: str, path: str) -> str:
    """Return the relative path that stands for `path`, the value of the dotted `key`."""
    suffix = PurePath(path).suffix.lower()
    return f"{INPUTS_DIRECTORY}/{key}{suffix if suffix in _FORMAT_SUFFIXES else ''}"


def anonymize_metrics(value: Any, paths: Collection[str]) -> Any:
    """Return the content of a `metrics.json` without the notes in its variants that name one of `paths` or any path."""
    if isinstance(value, list):
        return [anonymize_metrics(item, paths) for item in value]
    if not isinstance(value, dict):
        return value
    metrics = {key: anonymize_metrics(item, paths) for key, item in value.items()}
    private_notes = {note for path in paths for note in PurePath(path).name.split(", ")}
    for key in metrics.keys() & {"variant", "model_variant"}:
        notes = (metrics[key] or "").split(", ")
        if key == "variant" and metrics.get("dataset") in _CUSTOM_DATASETS:
            notes[0] = "private data"
        metrics[key] = ", ".join(note for note in notes if note not in private_notes and not re.search(r"[/\\]", note))
    return metrics
