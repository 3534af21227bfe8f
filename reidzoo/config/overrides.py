"""Parsing settings from YAML and from `a.b=value` arguments, and converting between dotted and nested keys."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from os import PathLike, fspath
from typing import Any

from reidzoo.config.merging import expand_dotted_keys
from reidzoo.core.errors import ReidError

Settings = dict[str, Any]
# The values of these keys are never parsed as YAML, which would read `output=010` as 8 and `weights=no` as false.
TEXT_KEYS = {
    *("model", "dataset", "preset", "weights", "output", "resume", "dataset.root", "dataset.camera", "device"),
    *("rerank", "runs", "sweep", "baseline"),
    *("images", "image", "text", "sentences", "gallery", "features", "remove", "keypoints"),
    *("format", "missing", "modality"),
    *("launcher", "launcher.partition", "shard"),
}
# For these keys, `model=x` means `model.name=x`.
NODE_KEYS = {"model", "dataset", "optimizer", "sampler", "schedule", "rerank", "launcher"}
MAX_CHARACTER_COUNT, MAX_VALUE_COUNT, MAX_DEPTH = 1_000_000, 50_000, 20  # of a YAML document, with aliases expanded


def parse_yaml(text: str, source: object) -> Any:
    """Parse `text`, leaving `${...}` as a string, so that someone else's file cannot read the environment.

    Args:
        text: A YAML document within the limits above.
        source: The file or argument that it came from, for error messages.
    """
    import yaml
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        _require_within_limits(text, source)
        # OmegaConf's own limit on alias expansion is below MAX_VALUE_COUNT.
        return OmegaConf.to_container(OmegaConf.create(text, max_yaml_expanded_nodes=None), resolve=False)
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError, RecursionError) as error:
        raise ReidError(f"{source} is not valid YAML: {' '.join(str(error).split())[:400]}") from None


def _require_within_limits(text: str, source: object) -> None:
    import yaml

    if len(text) > MAX_CHARACTER_COUNT:
        raise ReidError(f"{str(source)[:200]} is longer than the limit of {MAX_CHARACTER_COUNT:,} characters.")
    value_count, open_collections, anchor_sizes = 0, [], {}
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, value_count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            anchor_sizes[anchor] = value_count - start_count
        value_count += anchor_sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if value_count > MAX_VALUE_COUNT or len(open_collections) > MAX_DEPTH:
            raise ReidError(
                f"{str(source)[:200]} exceeds the limit of {MAX_VALUE_COUNT:,} values or {MAX_DEPTH} nesting levels."
            )


def parse_arguments(arguments: Iterable[str]) -> Settings:
    """Parse arguments in Hydra's forms `a.b=1`, `+a.b=1` and `~a.b` into settings by dotted key."""
    settings: Settings = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        value: Any
        if key.startswith("~"):
            key, value = key[1:], None
        elif key.startswith("-") or not (key and equals and text):
            raise ReidError(f"'{argument}' is not key=value. Write settings like model=NAME train.epochs=10.")
        elif (key := key.lstrip("+")) in TEXT_KEYS:
            value = text
        elif text.isascii() and text.isdecimal() and len(text) < 100:
            value = int(text)  # YAML would read 010 as octal
        else:
            value = parse_yaml(f"value: {text}", f"'{argument}'")["value"]
        set_once(settings, key, value)
    _normalize_items(settings, strict=True)
    return settings


def set_once(settings: Settings, key: str, value: Any) -> None:
    """Set `settings[key]`, raising `ReidError` if it already has another value."""
    if (previous := settings.setdefault(key, value)) is not value and previous != value:
        raise ReidError(f"{key} is given twice, as {previous} and as {value}. Keep one.")


def nest_keys(settings: Mapping[str, Any], strict: bool = False) -> Settings:
    """Convert dotted keys to nested mappings, and `model=x` to `model.name=x`.

    Args:
        settings: Any mixture of dotted and nested keys.
        strict: Whether two spellings of one key must have the same value. Otherwise the later one wins.
    """
    return expand_dotted_keys(_normalize_items(settings, strict))


def _normalize_items(settings: Mapping[str, Any], strict: bool) -> list[tuple[str, Any]]:
    """List the (dotted key, value) pairs of `settings`, rejecting those that conflict."""
    values: Settings = {}
    children: dict[str, str] = {}  # a key below each parent key
    for key, value in flatten_keys(settings):
        if key in ("model", "weights", "dataset") and (hasattr(value, "state_dict") or is_dataclass(value)):
            raise ReidError(
                f"{key}= takes a name or a path, got a {type(value).__name__} object. For a model, call "
                "save_pretrained(DIRECTORY) and pass weights=DIRECTORY. For a dataset, pass its settings."
            )
        key = f"{key}.name" if key in NODE_KEYS and not isinstance(value, Mapping) else key
        parts = key.split(".")
        if len(parts) > MAX_DEPTH + 1:
            raise ReidError(f"{key[:100]} exceeds the limit of {MAX_DEPTH} nesting levels.")
        if not all(parts) or not set(key).isdisjoint("[]\\"):  # OmegaConf would read an index or an escape
            raise ReidError(f"'{key}' is not a valid key. Join names with dots, and set a list whole, as in key=[1,2].")
        for parent in (".".join(parts[:length]) for length in range(1, len(parts))):
            if values.pop(parent, {}) != {}:
                raise ReidError(f"{parent} is given twice, as one value and through {key}. Keep one.")
            children[parent] = key
        if strict and key in children:
            raise ReidError(f"{key} is given twice, as one value and through {children[key]}. Keep one.")
        if strict:
            set_once(values, key, _convert_to_builtin(value))
        else:
            values[key] = _convert_to_builtin(value)
    return list(values.items())


def _convert_to_builtin(value: Any) -> Any:
    """Convert paths, tuples and NumPy values to the types that YAML and JSON can store."""
    if isinstance(value, list | tuple):
        return [_convert_to_builtin(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _convert_to_builtin(item) for key, item in value.items()}
    if isinstance(value, PathLike):
        return fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def flatten_keys(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf of `tree`. An empty mapping is a leaf."""
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from flatten_keys(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
