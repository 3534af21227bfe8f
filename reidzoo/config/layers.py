"""Applying one layer of settings over another. Recipes, presets and the command line all follow these rules.

- Mappings merge recursively, but a node whose `name` changes is reset.
- `false` removes a loss term, an augmentation or a stage.
- A top-level `sampler`, `optimizer`, `schedule` or `losses` applies to every stage.
"""

from collections.abc import Sequence

from reidzoo.config.merging import merge_settings
from reidzoo.config.overrides import Settings
from reidzoo.core.errors import ReidError, make_unknown_name_error
from reidzoo.core.registry import AUGMENTATIONS, SAMPLERS

# At the top level, these apply to every existing stage, and are the defaults of a stage that is added.
STAGE_DEFAULTS = ("sampler", "optimizer", "schedule", "losses")


def apply_layer(base: Settings, layer: Settings, removed_terms: Sequence[str] = ()) -> Settings:
    """Return `base` with `layer` applied.

    Args:
        base: The nested settings so far.
        layer: The nested settings that override them.
        removed_terms: Loss terms that `layer` may refer to although `base` lacks them. An inherited preset cannot
            know which terms a later recipe removed.
    """
    stages = base.get("stages", {})
    known_terms = [term for scope in (base, *stages.values()) for term in scope.get("losses", {})]
    _require_known_entries(layer, "losses", "name", [*removed_terms, *known_terms])
    _require_known_entries(layer, "stages", "epochs", list(stages))
    for name in _parse_entries(layer, "augment"):
        AUGMENTATIONS.parse_options({"name": name})

    tree = _merge_scope(base, {key: value for key, value in layer.items() if key not in ("stages", "augment")})
    tree["augment"] = _merge_entries(base.get("augment", {}), _parse_entries(layer, "augment"))
    tree["stages"] = {
        name: _merge_scope(stage, _select_stage_overrides(layer, stage, stages)) for name, stage in stages.items()
    }
    for name, overrides in _parse_entries(layer, "stages").items():
        if overrides is False:
            del tree["stages"][name]
        else:
            stage = tree["stages"].get(name) or {key: tree[key] for key in STAGE_DEFAULTS if key in tree}
            _require_known_entries(overrides, "losses", "name", [*removed_terms, *stage["losses"]])
            tree["stages"][name] = _merge_scope(stage, overrides)
    return tree


def _select_stage_overrides(layer: Settings, stage: Settings, stages: Settings) -> Settings:
    """Select `layer`'s stage defaults, without the sampler or schedule options that only other stages accept."""

    def accepts_options(candidate: Settings, key: str) -> bool:
        name = candidate.get(key, {}).get("name")
        if key == "sampler":
            return set(layer[key]) <= set(SAMPLERS.get_options_class(name or "identity").model_fields)
        return name == "step" or not {"milestones", "gamma"} & set(layer[key])

    skipped_keys = [
        key
        for key in ("sampler", "schedule")
        if isinstance(layer.get(key), dict)
        and "name" not in layer[key]
        and not accepts_options(stage, key)
        and any(accepts_options(other, key) for other in stages.values())
    ]
    return {key: layer[key] for key in STAGE_DEFAULTS if key in layer and key not in skipped_keys}


def _merge_scope(scope: Settings, overrides: Settings) -> Settings:
    """Merge into the top level or a stage. A loss term's options apply only where it exists, and a `name` adds it."""
    terms = scope.get("losses", {})
    term_overrides = {
        name: node
        for name, node in _parse_entries(overrides, "losses").items()
        if name in terms or "name" in (node or ())
    }
    merged = merge_settings(scope, {key: value for key, value in overrides.items() if key != "losses"})
    return merged | {"losses": _merge_entries(terms, term_overrides)}


def _merge_entries(entries: Settings, overrides: Settings) -> Settings:
    return {name: node for name, node in merge_settings(entries, overrides).items() if node is not False}


def _parse_entries(tree: Settings, key: str) -> Settings:
    """Return the options of each entry of `tree[key]`, or False for an entry that is removed."""
    entries = {} if tree.get(key) is None else tree[key]
    if not (isinstance(entries, dict) and all(isinstance(node, dict | bool | None) for node in entries.values())):
        raise ReidError(f"set the entries of {key} one by one, as in {key}.NAME=false or {key}.NAME.OPTION=1.")
    return {name: node if isinstance(node, dict) else bool(node) and {} for name, node in entries.items()}


def _require_known_entries(layer: Settings, key: str, defining_option: str, known_names: list[str]) -> None:
    """Reject a mistyped entry, with which an ablation would silently run the full method."""
    for name, node in _parse_entries(layer, key).items():
        if name not in known_names and defining_option not in (node or ()):
            raise make_unknown_name_error("key", f"{key}.{name}", [f"{key}.{entry}" for entry in known_names])
