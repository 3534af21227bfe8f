"""Selecting a config's settings by the `Effect` that their fields declare."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

from reidzoo.config.components import DATASET_LIST_GROUPS, iter_components
from reidzoo.config.layers import STAGE_DEFAULTS
from reidzoo.config.overrides import Settings, flatten_keys
from reidzoo.config.schema import Config
from reidzoo.core.errors import ReidError
from reidzoo.core.options import Effect, Options

WEIGHT_EFFECTS = frozenset({Effect.TRAINING, Effect.RESUMABLE})
SCORE_EFFECTS = frozenset({Effect.SCORING, Effect.PROTOCOL})
TRAINING_GROUPS = ("train", "augment", "stages", *STAGE_DEFAULTS)  # an evaluation does not read these


class SettingEffects:
    """A config's settings by dotted key, with the effect of each.

    Args:
        config: The config. The options of a plugin that is not installed have the default effect.
        training: Whether the job trains. If not, only the settings that an evaluation reads have an effect.

    Example:
        ```python
        effects = SettingEffects(config)
        effects.get_effect("test.flip")  # Effect.SCORING
        effects.select({Effect.SCORING})  # {"test.metric": "cosine", "test.flip": False}
        ```
    """

    def __init__(self, config: Config, training: bool = True) -> None:
        self._unused_keys = () if training else (*TRAINING_GROUPS, "preset")  # a preset only sets other settings
        self._selects_epoch = training and bool(config.train.validation)
        tree = config.model_dump(mode="json")
        for group in DATASET_LIST_GROUPS:
            if nodes := tree[group]["datasets"]:
                tree[group]["datasets"] = dict(enumerate(nodes))
        self.settings: Settings = dict(flatten_keys(tree))
        self._declared_effects = dict(_iter_declared_effects(config))
        for key, registry, node in iter_components(config):
            with suppress(ReidError):
                self._declared_effects.update(_iter_declared_effects(registry.parse_options(node), f"{key}."))

    def get_effect(self, key: str) -> Effect:
        """Return the effect declared on the dotted `key`, else on its nearest parent, else `Effect.TRAINING`."""
        if is_under(key, *self._unused_keys):
            return Effect.LOCAL
        parent = key
        while parent and parent not in self._declared_effects:
            parent = parent.rpartition(".")[0]
        effect = self._declared_effects.get(parent, Effect.TRAINING)
        # Validation scores with these settings, so they decide which epoch is kept.
        if self._selects_epoch and effect in SCORE_EFFECTS and not is_under(key, "rerank", "test.datasets"):
            return Effect.RESUMABLE
        return effect

    def select(self, effects: Collection[Effect]) -> Settings:
        """Return the settings that have one of `effects`, by dotted key, in the config's order."""
        return {key: value for key, value in self.settings.items() if self.get_effect(key) in effects}


def is_under(key: str, *parents: str) -> bool:
    """Return whether the dotted `key` is one of `parents`, or is nested in one."""
    return any(key == parent or key.startswith(f"{parent}.") for parent in parents)


def _iter_declared_effects(value: object, prefix: str = "") -> Iterator[tuple[str, Effect]]:
    for name, child in value if isinstance(value, Options) else value.items() if isinstance(value, Mapping) else ():
        if isinstance(value, Options) and name in type(value).model_fields and (effect := value.get_effect(name)):
            yield f"{prefix}{name}", effect
        yield from _iter_declared_effects(child, f"{prefix}{name}.")
