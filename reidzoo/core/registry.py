"""Registries that map the names in a recipe to models, losses, samplers, augmentations, datasets and re-rankers."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from importlib.metadata import EntryPoints, entry_points
from typing import Any

from reidzoo.core.errors import ReidError, make_unknown_name_error
from reidzoo.core.options import Options

PLUGIN_GROUP = "reidzoo.plugins"


class Registry:
    """The components of one type, by name: those in one reidzoo package, and those of plugins.

    A config node `{"name": ..., OPTION: ...}` describes one instance.

    Args:
        category: The component type as error messages name it, such as "model".
        package: The package whose modules, sub-packages included, register the built-in components.
        hint: Appended to the error for an unknown name.

    Example:
        ```python
        @LOSSES.register("my_loss", MyLossOptions)
        class MyLossTerm(LossTerm): ...
        ```
    """

    def __init__(self, category: str, package: str, hint: str = "") -> None:
        self.kind, self._hint = category, hint
        self._package = package
        self._entries: dict[str, tuple[Callable[..., Any], type[Options]]] = {}

    def register[Factory: Callable[..., Any]](
        self, name: str, options: type[Options] = Options
    ) -> Callable[[Factory], Factory]:
        """Return a decorator that registers a class or function.

        Args:
            name: The name that recipes and settings use. It must be unique in this registry.
            options: The `Options` subclass whose instance the component receives as its first argument.
        """

        def add_factory(factory: Factory) -> Factory:
            # Running a notebook cell again redefines the same component.
            if name in self._entries and _get_full_name(existing := self._entries[name][0]) != _get_full_name(factory):
                raise ReidError(f"{existing.__module__} already has a {self.kind} named '{name}'. Choose another name.")
            self._entries[name] = factory, options
            return factory

        return add_factory

    def list_summaries(self) -> dict[str, str]:
        """Return the first docstring line of every component, by name."""
        _import_components(self._package)
        return {
            name: (inspect.getdoc(factory) or "").partition("\n")[0]
            for name, (factory, _) in sorted(self._entries.items())
        }

    def list_package_components(self, package: str) -> list[str]:
        """List the names of the components that the top-level `package` has registered so far."""
        return [name for name, entry in self._entries.items() if entry[0].__module__.partition(".")[0] == package]

    def get_factory(self, name: str) -> Callable[..., Any]:
        """Return the class or function registered as `name`."""
        return self._entries[name][0]

    def get_options_class(self, name: object, config_key: str = "") -> type[Options]:
        """Return the options class of the component `name`. Errors cite the dotted setting `config_key`."""
        _import_components(self._package)
        if name is None:
            raise ReidError(
                f"{config_key or self.kind}.name is missing. Choose from: {', '.join(self.list_summaries())}."
            )
        if str(name) not in self._entries:
            raise ReidError(f"{make_unknown_name_error(self.kind, name, self._entries)}{self._hint}")
        return self._entries[str(name)][1]

    def parse_options(self, node: Mapping[str, Any], config_key: str = "") -> Options:
        """Validate `node` and return its component's options."""
        values = dict(node)
        return self.get_options_class(values.pop("name", None), config_key).parse(values, config_key or self.kind)

    def fill_defaults(self, node: Mapping[str, Any], config_key: str = "") -> dict[str, Any]:
        """Validate `node` and return it with every default value written out."""
        values = self.parse_options(node, config_key).model_dump(mode="json")
        return {"name": node["name"], **values}

    def build(self, node: Mapping[str, Any], *arguments: Any) -> Any:
        """Build the component that `node` describes, passing its options and then `arguments`."""
        options = self.parse_options(node)
        return self._entries[node["name"]][0](options, *arguments)


def _get_full_name(factory: Callable[..., Any]) -> str:
    return f"{factory.__module__}.{getattr(factory, '__qualname__', id(factory))}"


@cache
def _import_components(package: str) -> None:
    for module in pkgutil.walk_packages(import_module(package).__path__, f"{package}."):
        import_module(module.name)
    for plugin in list_plugins():
        plugin.load()


@cache
def list_plugins() -> EntryPoints:
    """Return the entry points of the installed plugins."""
    return entry_points(group=PLUGIN_GROUP)


MODELS = Registry("model", "reidzoo.models", " If a plugin provides it, install that plugin, or add plugins=MODULE.")
LOSSES = Registry("loss", "reidzoo.losses")
SAMPLERS = Registry("sampler", "reidzoo.loading")
AUGMENTATIONS = Registry("augmentation", "reidzoo.loading")
DATASETS = Registry("dataset", "reidzoo.datasets")
RERANKERS = Registry("re-ranking method", "reidzoo.evaluation")
REGISTRIES = (MODELS, LOSSES, SAMPLERS, AUGMENTATIONS, DATASETS, RERANKERS)
