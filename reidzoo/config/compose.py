"""Composing a recipe, a checkpoint's model and the user's settings into one validated `Config`."""

import json
import logging
from functools import partial, reduce
from itertools import chain

from reidzoo.config.components import fill_defaults
from reidzoo.config.layers import STAGE_DEFAULTS, apply_layer
from reidzoo.config.merging import merge_settings
from reidzoo.config.overrides import Settings, flatten_keys
from reidzoo.config.recipes import Recipe, get_model_task, read_recipe, set_default_task
from reidzoo.config.schema import Config, Node, TestOptions, TrainOptions
from reidzoo.core.errors import ReidError, make_unknown_name_error
from reidzoo.core.registry import DATASETS, MODELS

log = logging.getLogger(__name__)


def compose(settings: Settings, stored_model: Node | None = None, is_trained: bool = False) -> Config:
    """Compose and validate a config.

    Later layers win: the named recipe, the model in `weights=`, the user's recipe files, the user's settings. Each
    recipe is followed by its own dataset layer and preset.

    Args:
        settings: The user's nested settings.
        stored_model: The model node of the checkpoint in `settings["weights"]`.
        is_trained: Whether that checkpoint is trained for re-identification. If so, a named recipe's preset does not
            change the model's options.
    """
    model = dict(settings.get("model", {}))
    if stored_model is not None:
        MODELS.get_options_class(stored_model.get("name"))  # a checkpoint may name a model, but never a recipe file
    name = model.pop("name", None) or (stored_model or {}).get("name")
    if name is None:
        raise ReidError("no model is selected. Add model=NAME; `reidzoo list models` shows the names.")
    recipes = read_recipe(str(name)).list_chain()
    without_variants: Settings = reduce(apply_layer, (layer for recipe in recipes for layer in recipe.layers), {})
    dataset = merge_settings(without_variants.get("dataset") or {}, settings.get("dataset", {}))
    # A run's config.yaml has no task, so that of its model's recipe applies.
    task = recipes[-1].task or get_model_task(str(without_variants.get("model", {}).get("name") or name))
    dataset = dataset and set_default_task(dataset, task)
    preset = _select_preset(recipes, settings.get("preset"), str(without_variants.get("preset", "paper")))
    tree, user_model = _apply_recipes(recipes, str(dataset.get("name")), preset, is_trained)

    has_default_size = "dataset" not in tree and "image_size" not in user_model
    if dataset and has_default_size and task != "vehicle" and _is_vehicle_dataset(dataset):
        height, width = MODELS.fill_defaults(tree["model"])["image_size"]
        tree = apply_layer(tree, {"model": {"image_size": [height, max(height, width)]}})  # vehicles are not tall

    if stored_model is not None:
        if (stored_name := stored_model["name"]) != tree.get("model", {}).get("name"):
            raise ReidError(f"{settings['weights']} holds {stored_name}, not {name}. Use model={stored_name}.")
        if tree.get("weights") != settings["weights"]:  # a recipe that names the weights overrides them on purpose
            _require_no_conflict({key: user_model[key] for key in user_model if key not in model}, stored_model, name)
        user_options = {key: value for key, value in user_model.items() if value is not None}
        tree = apply_layer(tree, {"model": stored_model | user_options})
    return apply_settings(tree, {**settings, "model": model, "dataset": dataset, "preset": preset})


def _select_preset(recipes: list[Recipe], requested: object, default: str) -> str:
    """A run's config.yaml defines no presets, and accepts only the one that it was composed with."""
    names = [name for recipe in recipes for name in recipe.presets]
    names = ["paper", *names] if names else [default]
    if (preset := str(requested or default)) not in names:
        raise make_unknown_name_error("preset", preset, names)
    return preset


def _apply_recipes(recipes: list[Recipe], dataset_name: str, preset: str, is_trained: bool) -> tuple[Settings, Node]:
    """Return the settings of all `recipes` with their variants, and the model options that the user's files set."""
    named_recipe, *user_recipes = recipes
    terms = [term for recipe in recipes for layer in recipe.layers for term in layer.get("losses") or ()]
    apply_variant = partial(apply_layer, removed_terms=terms)
    dataset_layers, preset_layers = _list_variant_layers(named_recipe, dataset_name, preset)
    if is_trained:
        preset_layers = [layer | {"model": {}} for layer in preset_layers]
    tree: Settings = reduce(apply_layer, named_recipe.layers, {})
    tree = reduce(apply_variant, dataset_layers + preset_layers, tree)

    user_model: Node = {}
    for recipe in user_recipes:
        (layer,) = recipe.layers
        # The preset may have removed the same term.
        tree = apply_layer(tree, layer, [term for term, node in (layer.get("losses") or {}).items() if node is False])
        variants = [*chain(*_list_variant_layers(recipe, dataset_name, preset))]
        tree = reduce(apply_variant, variants, tree)
        user_model = reduce(merge_settings, (source.get("model") or {} for source in (layer, *variants)), user_model)
    return tree, user_model


def _list_variant_layers(recipe: Recipe, dataset_name: str, preset: str) -> tuple[list[Settings], list[Settings]]:
    """List the recipe's layers for the dataset, and for the preset. A preset's own `datasets` layers come last."""
    layers = recipe.presets.get(preset, [])
    common = [{key: value for key, value in layer.items() if key != "datasets"} for layer in layers]
    specific = [layer.get("datasets", {}).get(dataset_name, {}) for layer in layers]
    return recipe.datasets.get(dataset_name, []), common + specific


def _require_no_conflict(user_model: Node, stored_model: Node, recipe_name: str) -> None:
    for key, value in user_model.items():
        stored = stored_model.get(key, value)
        if value is not None and value != (stored := list(stored) if isinstance(stored, tuple) else stored):
            choices = (f"model.{key}={json.dumps(choice, separators=(',', ':'))}" for choice in (value, stored))
            raise ReidError(
                "{} sets {}, but the checkpoint in weights= has {}. ".format(recipe_name, *choices)
                + "Choose one on the command line, or give the preset= that the checkpoint was trained with."
            )


def _is_vehicle_dataset(dataset: Node) -> bool:
    options = DATASETS.parse_options(dataset)
    return getattr(options, "task", getattr(options, "subject", None)) == "vehicle"


def apply_settings(base: Settings, settings: Settings) -> Config:
    """Apply the user's nested `settings` as the last layer over `base`, and validate the result."""
    _reject_misplaced_keys(base, settings)
    for name, stage in settings["stages"].items() if isinstance(settings.get("stages"), dict) else ():
        # Most likely a mistyped name, which would append a copy of the default stage.
        if base.get("stages") and name not in base["stages"] and isinstance(stage, dict) and set(stage) == {"epochs"}:
            raise ReidError(
                f"{make_unknown_name_error('stage', name, base['stages'])} To add a stage, give it another setting "
                f"too, such as stages.{name}.optimizer.lr."
            )
    learning_rates = {name: stage.get("optimizer", {}).get("lr") for name, stage in base.get("stages", {}).items()}
    if "lr" in (settings.get("optimizer") or ()) and len(set(learning_rates.values())) > 1:
        log.warning(
            "optimizer.lr replaces each stage's own rate, %s. To set one stage's, use stages.NAME.optimizer.lr.",
            learning_rates,
        )
    tree = apply_layer(base, settings)
    return fill_defaults(Config.parse({key: value for key, value in tree.items() if key not in STAGE_DEFAULTS}))


def _reject_misplaced_keys(base: Settings, settings: Settings) -> None:
    """Reject an unknown top-level key. For a valid name at the wrong level, such as `epochs`, suggest its full key."""
    model_keys = MODELS.get_options_class(base.get("model", {}).get("name")).model_fields
    names_by_group = {
        "model": model_keys,
        "train": TrainOptions.model_fields,
        "test": TestOptions.model_fields,
        "augment": base.get("augment", {}),
        "losses": {name for stage in base.get("stages", {}).values() for name in stage["losses"]},
        "optimizer": ["lr"],
        "dataset": ["root"],
    }
    top_level_keys = {*Config.model_fields, *STAGE_DEFAULTS}
    for key, _ in flatten_keys(settings):
        first, *rest = key.split(".")
        if first not in top_level_keys or (first == "model" and rest and rest[0] not in model_keys):
            name = key.rpartition(".")[2]
            if suggestions := [f"'{group}.{name}'" for group, names in names_by_group.items() if name in names]:
                raise ReidError(f"unknown key '{key}'. Did you mean {' or '.join(suggestions)}?")
        if first not in top_level_keys:
            raise make_unknown_name_error("key", first, top_level_keys)
