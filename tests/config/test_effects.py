from typing import Annotated

import pytest

from reidzoo.config.components import parse_stored_config
from reidzoo.config.compose import compose
from reidzoo.config.effects import WEIGHT_EFFECTS, SettingEffects
from reidzoo.config.overrides import nest_keys
from reidzoo.core.options import Effect
from reidzoo.core.registry import LOSSES
from reidzoo.core.term import TermOptions


def build_config(**settings):
    return compose(nest_keys({"model": "bot", "dataset": "folder", "dataset.root": "crops", **settings}))


@pytest.mark.parametrize(
    ("effect", "expected_keys"),
    [
        (Effect.RESUMABLE, {"precision", "train.epochs", "train.max_steps", "train.deterministic"}),
        (Effect.SCORING, {"test.metric", "test.flip"}),
        (Effect.PROTOCOL, {"test.ap", "test.unmatched", "test.datasets", "rerank.name", "dataset.closed_set"}),
        (Effect.LOCAL, {"output", "train.cache_gb", "dataset.root"}),
    ],
)
def test_builtin_settings_declare_their_effects(effect, expected_keys):
    assert set(SettingEffects(build_config()).select({effect})) == expected_keys


def test_evaluate_every_changes_the_weights_only_with_validation():
    configs = build_config(), build_config(train={"validation": 5})
    actual = [SettingEffects(config).get_effect("train.evaluate_every") for config in configs]
    assert actual == [Effect.EXECUTION, Effect.RESUMABLE]


def test_training_settings_have_no_effect_on_an_evaluation():
    effects = SettingEffects(build_config(), training=False)
    groups = {key.partition(".")[0] for key in effects.select({Effect.TRAINING, Effect.RESUMABLE})}
    assert groups == {"model", "dataset", "weights", "seed", "precision"}


def test_options_of_training_datasets_keep_their_effects():
    effects = SettingEffects(build_config(train={"datasets": ["demo", {"name": "msmt17", "root": "data"}]}))
    assert effects.select({Effect.LOCAL})["train.datasets.1.root"] == "data"
    assert effects.select({Effect.TRAINING})["train.datasets.1.name"] == "msmt17"


def test_options_of_test_datasets_never_change_the_weights():
    config = build_config(test={"datasets": ["demo", {"name": "msmt17", "root": "data"}]})
    effects = SettingEffects(config)
    assert config.test.datasets[0]["task"] == "person"
    assert effects.select({Effect.LOCAL})["test.datasets.1.root"] == "data"
    assert effects.select({Effect.PROTOCOL})["test.datasets.1.name"] == "msmt17"
    assert effects.select(WEIGHT_EFFECTS) == SettingEffects(build_config()).select(WEIGHT_EFFECTS)


def test_plugin_option_changes_training_unless_it_declares_otherwise(monkeypatch):
    class PluginOptions(TermOptions):
        margin: float = 0.3
        chunk_size: Annotated[int, Effect.EXECUTION] = 256

    LOSSES.list_summaries()
    keys = [f"stages.main.losses.extra.{name}" for name in ("margin", "chunk_size")]
    with monkeypatch.context() as patch:
        patch.setitem(LOSSES._entries, "plugin", (None, PluginOptions))
        config = build_config(losses={"extra": {"name": "plugin"}})
        assert list(map(SettingEffects(config).get_effect, keys)) == [Effect.TRAINING, Effect.EXECUTION]
    uninstalled = SettingEffects(parse_stored_config(config.model_dump(mode="json")))
    assert list(map(uninstalled.get_effect, keys)) == [Effect.TRAINING, Effect.TRAINING]
