"""Identifying the files that a run starts from by their content, whether a name or a path selects them."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

from reidzoo.config.schema import Config, Node
from reidzoo.core.errors import ReidError
from reidzoo.core.model import IMAGENET_STATISTICS, ModelOptions
from reidzoo.core.registry import MODELS
from reidzoo.models.backbones import list_cached_weights
from reidzoo.zoo.build import find_pretrained_file
from reidzoo.zoo.checkpoint import resolve_weights_file
from reidzoo.zoo.download import HUB_PREFIX

PRETRAINED_KEY = "model.pretrained"


def select_starting_settings(config: Config) -> dict[str, Any]:
    """Return `weights` and the model's options that load initial weights, by dotted key."""
    option_names = cast(ModelOptions, MODELS.parse_options(config.model)).pretrained_file_options
    return {"weights": config.weights} | {f"model.{name}": config.model.get(name) for name in option_names}


def compute_starting_digests(config: Config) -> dict[str, str]:
    """Return the SHA-256 of the file behind each of `select_starting_settings`, unless it is unset or unavailable."""
    digests = {}
    for key, value in select_starting_settings(config).items():
        if isinstance(value, str):
            with suppress(ReidError, OSError):
                digests[key] = compute_sha256(resolve_weights_file(value))
        elif key == PRETRAINED_KEY and value and (named_digests := list_pretrained_digests(config.model)):
            digests[key] = named_digests[0]
    # A model that is its own backbone loads the same file through either key.
    if "backbone" not in config.model and (digest := digests.get("weights") or digests.get(PRETRAINED_KEY)):
        digests |= {"weights": digest, PRETRAINED_KEY: digest}
    return digests


def list_pretrained_digests(model: Node) -> list[str]:
    """List the SHA-256 of each pinned or cached file that `model.pretrained=true` can load, the preferred one first."""
    if pretrained_file := find_pretrained_file(model):
        return [pretrained_file.sha256]
    return [compute_sha256(path) for path in list_cached_weights(str(model["backbone"]))] if "backbone" in model else []


def find_equivalent_keys(stored_digests: Mapping[str, str], digests: Mapping[str, str]) -> set[str]:
    """Return the dotted keys that select the same content in two results of `compute_starting_digests`."""
    return {key for key, digest in digests.items() if stored_digests.get(key) == digest}


def find_equal_statistics(stored_model: Node, model: Node, equivalent_keys: set[str]) -> set[str]:
    """Return the keys of the normalization statistics that differ only because a path writes out their defaults.

    That happens for a model that is its own backbone, whose `equivalent_keys` include both keys for its weights.
    """
    if not {"weights", PRETRAINED_KEY} <= equivalent_keys:
        return set()
    return {
        f"model.{name}"
        for name, default in IMAGENET_STATISTICS.items()
        if tuple(stored_model.get(name) or default) == tuple(model.get(name) or default)
    }


def unify_starting_files(configs: Sequence[Config], digests: Sequence[Mapping[str, str]]) -> list[Config]:
    """Give configs that start from the same content the same value for it, preferring a name to a path.

    Args:
        configs: The configs of several runs.
        digests: The result of `compute_starting_digests` that each run recorded.
    """

    def get_value(config: Config, key: str) -> Any:
        return config.weights if key == "weights" else config.model.get(key.removeprefix("model."))

    def count_paths(run: tuple[Config, Mapping[str, str]]) -> int:
        values = (get_value(run[0], key) for key in run[1])
        return sum(isinstance(value, str) and not value.startswith(HUB_PREFIX) for value in values)

    values: dict[tuple[str, str], Any] = {}
    for config, run_digests in sorted(zip(configs, digests, strict=True), key=count_paths):
        for key, digest in run_digests.items():
            values.setdefault((key, digest), get_value(config, key))
    unified_configs = []
    for config, run_digests in zip(configs, digests, strict=True):
        updates = {key.removeprefix("model."): values[key, digest] for key, digest in run_digests.items()}
        weights = updates.pop("weights", config.weights)
        unified_configs.append(config.model_copy(update={"weights": weights, "model": config.model | updates}))
    return unified_configs


def compute_sha256(path: Path) -> str:
    """Return the SHA-256 of a file in hexadecimal. An unchanged file is read once per process."""
    status = path.stat()
    return _compute_cached_sha256(path.resolve(), (status.st_ino, status.st_size, status.st_ctime_ns))


@cache
def _compute_cached_sha256(path: Path, file_signature: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
