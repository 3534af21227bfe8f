"""Finding and reading recipes: the YAML file behind each `model=` name, or a user's own file."""

from copy import deepcopy
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

from reidzoo.config.overrides import MAX_CHARACTER_COUNT, Settings, nest_keys, parse_yaml
from reidzoo.core.errors import ReidError, make_unknown_name_error
from reidzoo.core.plugins import list_loaded_recipes
from reidzoo.core.registry import DATASETS, MODELS, list_plugins
from reidzoo.runtime.files import read_text

_PACKAGE = Path(__file__).parents[1]
# A wheel has configs/ inside the package, and a checkout has it beside the package.
CONFIGS = (_PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent) / "configs"


@dataclass(frozen=True)
class Recipe:
    """The layers of settings that a recipe file and the recipes that it extends define.

    Named recipes that extend each other merge into one `Recipe`. A user's file stays separate from its `base`, so
    that it also overrides the base's dataset layers and presets.

    Attributes:
        summary: One line for `reidzoo list`.
        layers: Nested settings, from the recipe that is extended to the one that extends it.
        presets: Further layers, by preset name.
        datasets: Further layers, by the name of the only dataset that they apply to.
        task: The task for which the `demo`, `folder` and `table` datasets are built.
        base: For a user's file, the recipe that it extends.
    """

    summary: str
    layers: list[Settings]
    presets: dict[str, list[Settings]] = field(default_factory=dict)
    datasets: dict[str, list[Settings]] = field(default_factory=dict)
    task: str | None = None
    base: "Recipe | None" = None

    def list_chain(self) -> list["Recipe"]:
        """List the named recipe, then each user's file that extends it, ending with this one."""
        return [*(self.base.list_chain() if self.base else ()), self]


def find_recipe_files() -> dict[str, Path]:
    """Find `configs/model/*.yaml` in reidzoo and in each plugin's package, by model name, without importing any."""
    roots = [CONFIGS.parent]
    for plugin in list_plugins():
        spec = find_spec(plugin.module.partition(".")[0])
        roots += map(Path, (spec and spec.submodule_search_locations) or ())
    files: dict[str, Path] = {}
    candidates = [file for root in roots for file in sorted(root.glob("configs/model/*.yaml"))]
    for file in (*candidates, *list_loaded_recipes()):
        # A plugin in a clone of reidzoo lies beside copies of the built-in recipes.
        if (first := files.setdefault(file.stem, file)) != file and first.read_bytes() != file.read_bytes():
            raise ReidError(f"{file} and {files[file.stem]} are both model={file.stem}. Rename one.")
    return files


def list_models(filter: str = "*") -> list[str]:
    """List the names that `build_model` and `model=` accept, including those of plugins.

    Args:
        filter: A case-sensitive shell pattern that the names must match.

    Returns:
        The names in alphabetical order.

    Example:
        ```python
        names = list_models("*_x0_*")
        ```
    """
    return sorted(name for name in find_recipe_files() if fnmatchcase(name, filter))


def read_recipe(name: str, _extended_by: tuple[Path, ...] = ()) -> Recipe:
    """Read the recipe that `name` selects: a model's name, or the path of a YAML file."""
    named_files = find_recipe_files()
    if name.lower().endswith((".yaml", ".yml")):
        path = Path(name).expanduser()
        file = (_extended_by[-1].parent / path if _extended_by else path).resolve()
    elif name in named_files:
        file = named_files[name].resolve()
    elif name in MODELS.list_summaries():  # registered by a script: it can be built and loaded without a recipe
        return Recipe("", [{"model": {"name": name}}])
    else:
        error = make_unknown_name_error("model", name, named_files)
        raise ReidError(f"{error} If a plugin provides it, add plugins=MODULE.")
    if file in _extended_by:
        raise ReidError(f"{file} extends itself. Remove one `extends`.")

    extends, recipe = deepcopy(_parse_recipe(_read_yaml_text(file), file))
    parent = Recipe("", []) if extends is None else read_recipe(str(extends), (*_extended_by, file))
    task = recipe.task or parent.task
    if {file, *_extended_by}.isdisjoint(map(Path.resolve, named_files.values())):
        return Recipe(recipe.summary, recipe.layers, recipe.presets, recipe.datasets, task, parent)
    presets, datasets = (
        {key: [*inherited.get(key, ()), *added.get(key, ())] for key in inherited | added}
        for inherited, added in ((parent.presets, recipe.presets), (parent.datasets, recipe.datasets))
    )
    return Recipe(recipe.summary, [*parent.layers, *recipe.layers], presets, datasets, task)


@lru_cache(maxsize=64)  # a sweep composes each recipe once per run
def _parse_recipe(text: str, file: Path) -> tuple[object, Recipe]:
    """Return the value of `extends`, and the file's own layers."""
    settings = _require_mapping(parse_yaml(text, file), file)
    summary, extends, task = (settings.pop(key, None) for key in ("summary", "extends", "task"))
    presets, datasets = (
        {
            name: [nest_keys(_require_mapping(layer, f"{key}.{name} in {file}"), strict=True)]
            for name, layer in _require_mapping(settings.pop(key, None), f"{key} in {file}").items()
        }
        for key in ("presets", "datasets")
    )
    return extends, Recipe(str(summary or ""), [nest_keys(settings, strict=True)], presets, datasets, task)


def get_model_task(model: str) -> str:
    """Return the task in the recipe of `model`: "person", "infrared", "vehicle" or "text"."""
    return read_recipe(model).task or "person"


def set_default_task(dataset: Settings, task: str, where: str = "") -> Settings:
    """Return the `dataset` node with `task` as its default, if that dataset can be built for any task."""
    follows_model = hasattr(DATASETS.get_options_class(dataset.get("name"), where), "follows_model")
    return {"task": task, **dataset} if follows_model else dataset


def read_settings(file: Path) -> Settings:
    """Read a YAML file that holds a mapping."""
    return _require_mapping(parse_yaml(_read_yaml_text(file), file), file)


def _read_yaml_text(file: Path) -> str:
    if file.is_file() and file.stat().st_size > 4 * MAX_CHARACTER_COUNT:  # a UTF-8 character has 4 bytes at most
        raise ReidError(f"{file} is longer than the limit of {MAX_CHARACTER_COUNT:,} characters.")
    return read_text(file)


def _require_mapping(value: object, where: object) -> Settings:
    if not isinstance(value, dict | None):
        raise ReidError(f"{where} must hold `key: value` lines, not a {type(value).__name__}.")
    return value or {}
