"""The registered components that a config selects, and the defaults of their options."""

from collections.abc import Iterator
from contextlib import suppress

from reidzoo.config.overrides import Settings
from reidzoo.config.recipes import get_model_task, set_default_task
from reidzoo.config.schema import Config, Node
from reidzoo.core.errors import ReidError
from reidzoo.core.registry import AUGMENTATIONS, DATASETS, LOSSES, MODELS, RERANKERS, SAMPLERS, Registry

DATASET_LIST_GROUPS = ("train", "test")  # each has a `datasets` setting


def iter_components(config: Config) -> Iterator[tuple[str, Registry, Node]]:
    """Yield the dotted key, the registry and the node of each component that `config` selects."""
    yield "model", MODELS, config.model
    if config.dataset:
        yield "dataset", DATASETS, config.dataset
    for group, index, node in _iter_listed_datasets(config):
        yield f"{group}.datasets.{index}", DATASETS, node
    yield "rerank", RERANKERS, config.rerank
    for name, options in config.augment.items():
        yield f"augment.{name}", AUGMENTATIONS, {**options, "name": name}
    for stage_name, stage in config.stages.items():
        yield f"stages.{stage_name}.sampler", SAMPLERS, stage.sampler
        for name, node in stage.losses.items():
            yield f"stages.{stage_name}.losses.{name}", LOSSES, node


def fill_defaults(config: Config) -> Config:
    """Validate each component's options, and return `config` with all their defaults written out."""
    tree = config.model_dump(mode="json")
    tree["model"] = MODELS.fill_defaults(config.model)
    tree["dataset"] = config.dataset and DATASETS.fill_defaults(config.dataset)
    for group, index, node in _iter_listed_datasets(config):
        task, key = config.dataset.get("task") or get_model_task(config.model["name"]), f"{group}.datasets"
        tree[group]["datasets"][index] = DATASETS.fill_defaults(set_default_task(node, task, key), key)
    tree["rerank"] = RERANKERS.fill_defaults({**config.rerank, "name": config.rerank.get("name") or "none"}, "rerank")
    for name, node in config.augment.items():
        options = AUGMENTATIONS.parse_options({**node, "name": name}, f"augment.{name}")
        tree["augment"][name] = options.model_dump(mode="json")
    for stage in tree["stages"].values():
        stage["sampler"] = SAMPLERS.fill_defaults(stage["sampler"])
        stage["losses"] = {name: LOSSES.fill_defaults(node, f"losses.{name}") for name, node in stage["losses"].items()}
    return Config.parse(tree)


def parse_stored_config(stored: Settings) -> Config:
    """Parse a config that any release stored, giving the settings that it predates their defaults.

    Stored configs are compared only in this form, so adding a setting never invalidates a run. If a component's
    plugin is not installed, the components' options stay as they were stored.
    """
    config = Config.parse(stored)
    with suppress(ReidError):
        return fill_defaults(config)
    return config


def _iter_listed_datasets(config: Config) -> Iterator[tuple[str, int, Node]]:
    for group in DATASET_LIST_GROUPS:
        for index, node in enumerate(getattr(config, group).datasets or ()):
            yield group, index, node
