"""Merging nested settings and expanding dotted keys with OmegaConf, which sees every value as an opaque object.

OmegaConf has no switch for interpolation: its merge resolves a `${...}` that is overridden, and skips a `???`.
It is imported on first use, because a command with no dotted keys, such as `search`, starts faster without it.
"""

from collections.abc import Iterable, Mapping
from typing import Any

_FLAGS = {"allow_objects": True}


class _Opaque:
    """Holds a value that OmegaConf must neither interpret nor descend into."""

    def __init__(self, value: Any) -> None:
        self.value = value


def merge_settings(base: Mapping[str, Any], layer: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `layer` over `base` recursively, except that a node whose `name` changes keeps none of its old options.

    Neither argument is modified.
    """
    if not (base and layer) or _is_renamed(base, layer):
        return dict(layer or base)

    from omegaconf import OmegaConf

    configs = (OmegaConf.create(_wrap_values(*pair), flags=_FLAGS) for pair in ((base, layer), (layer, base)))
    return _unwrap_values(OmegaConf.to_container(OmegaConf.unsafe_merge(*configs)))


def expand_dotted_keys(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Build nested settings from (dotted key, value) pairs. A later pair replaces an earlier one."""
    pairs = list(items)
    if not any("." in key for key, _ in pairs):
        return dict(pairs)

    from omegaconf import OmegaConf

    config = OmegaConf.create(flags=_FLAGS)
    for key, value in pairs:
        OmegaConf.update(config, key, _Opaque(value), merge=False)
    return _unwrap_values(OmegaConf.to_container(config))


def _is_renamed(node: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    return "name" in node and "name" in other and node["name"] != other["name"]


def _wrap_values(tree: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    """Wrap each value of `tree`, except the mappings that merge with their counterpart in `other`."""
    return {
        key: _wrap_values(value, other[key])
        if isinstance(value, Mapping) and isinstance(other.get(key), Mapping) and not _is_renamed(value, other[key])
        else _Opaque(value)
        for key, value in tree.items()
    }


def _unwrap_values(tree: Any) -> Any:
    return tree.value if isinstance(tree, _Opaque) else {key: _unwrap_values(value) for key, value in tree.items()}
