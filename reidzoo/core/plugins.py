"""Loading plugins that are not installed, and describing the plugins that a stored file depends on."""

import os
import sys
from collections.abc import Iterable, Mapping
from importlib import import_module, invalidate_caches
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from reidzoo.core.errors import ReidError
from reidzoo.core.registry import MODELS, REGISTRIES, Registry, list_plugins

PluginSources = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None
PluginDescription = dict[str, Any]  # `module`, `distribution`, `version`, and its `components` by category
SCRIPT_MODULE = "__main__"
PLUGINS_IN_FILE = (
    "a recipe, sweep file or run cannot set `plugins`, because that runs code. Remove the key, and if you trust the "
    "plugin, pass plugins= as an argument."
)

_search_directories: dict[str, Path] = {}  # of each module that `load_plugins` has imported


def load_plugins(plugins: PluginSources) -> None:
    """Import plugins that are not installed, as `plugins=` does. They stay loaded, like any imported module.

    This runs their code, so never pass a value that was read from someone else's file.

    Args:
        plugins: A module that is importable from the working directory, the path of a `.py` file or of a package,
            or a list of these. None loads nothing.

    Raises:
        ReidError: A plugin or one of its imports is not found, or another module already has its name.

    Example:
        ```python
        load_plugins("my_module")
        extractor = Extractor("runs/my_method")
        ```
    """
    if plugins is None:
        return
    for source in plugins if isinstance(plugins, Iterable) and not isinstance(plugins, str | Mapping) else [plugins]:
        if not isinstance(source, str | os.PathLike):
            raise ReidError(f"plugins must be a module name, a path, or a list of these, got {source!r}.")
        _import_plugin(os.fspath(source))


def list_loaded_plugins() -> list[str]:
    """List the values for `load_plugins` that load this process's plugins in another process, from any directory."""
    return [str(directory / name) for name, directory in _search_directories.items()]


def get_search_directory(package: str) -> Path | None:
    """Return the directory from which `load_plugins` imported the top-level `package`, or None if it did not."""
    return next((path for name, path in _search_directories.items() if name.partition(".")[0] == package), None)


def _import_plugin(source: str) -> None:
    directory, name = _split_source(source)
    package = name.partition(".")[0]
    invalidate_caches()  # the file may be newer than the import system's listing of its directory
    local_spec = PathFinder.find_spec(package, [str(directory)])
    sys.path.insert(0, str(directory))
    try:
        import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise ReidError(f"plugins={source} imports {error.name}, which is not found. Install it.") from None
        raise ReidError(
            f"plugins={source}: there is no module {name} in {directory} or on Python's path. "
            "Give a module name, or the path of a .py file."
        ) from None
    finally:
        sys.path.remove(str(directory))
    origin = getattr(sys.modules[package], "__file__", None)
    if local_spec and local_spec.origin and not (origin and Path(origin).samefile(local_spec.origin)):
        raise ReidError(f"plugins={source}: the module name {package} is taken by {origin or 'Python'}. Rename it.")
    _search_directories.setdefault(name, directory)


def _split_source(source: str) -> tuple[Path, str]:
    """Return the directory to import from, and the dotted name of the module."""
    path = Path(os.path.abspath(Path(source).expanduser()))  # noqa: PTH100  (`resolve` would rename a symbolic link)
    if path.suffix != ".py":
        parts = path.name.split(".")
    elif path.is_file():
        path = path.parent if path.stem == "__init__" else path.with_suffix("")
        parts = [path.name]
        while path.with_name("__init__.py").is_file():  # a module in a package can use relative imports
            path = path.parent
            parts.insert(0, path.name)
    else:
        raise ReidError(f"plugins={source}: there is no file {path}.")
    if not all(part and "." not in part for part in parts):
        raise ReidError(f"plugins={source} cannot be imported, because of a dot in its name. Remove that dot.")
    return path.parent, ".".join(parts)


def list_loaded_recipes() -> list[Path]:
    """List the recipe files of the plugins that `load_plugins` has imported.

    They are `configs/model/*.yaml` in a package or beside a single module, and each `NAME.yaml` beside the module
    whose NAME is that of the module or of one of the plugin's models.
    """
    files: list[Path] = []
    for name in _search_directories:
        package = name.partition(".")[0]
        file = getattr(sys.modules[name], "__file__", None)
        module_directories = [Path(file).parent] if file else []
        for root in getattr(sys.modules[package], "__path__", module_directories):
            files += sorted(Path(root).glob("configs/model/*.yaml"))
        stems = [name.rpartition(".")[2], *MODELS.list_package_components(package)]
        files += filter(Path.is_file, (parent / f"{stem}.yaml" for parent in module_directories for stem in stems))
    return files


def describe_plugins(components: Iterable[tuple[Registry, str]]) -> list[PluginDescription]:
    """Describe the plugins that provide `components`, each a registry and a name in it. The result holds no path."""
    descriptions: dict[str, PluginDescription] = {}
    for registry, name in components:
        module = registry.get_factory(name).__module__
        if (package := module.partition(".")[0]) == "reidzoo":
            continue
        if module not in descriptions:
            entry_points = (entry for entry in list_plugins() if entry.module.partition(".")[0] == package)
            distribution = next((entry.dist for entry in entry_points), None)
            version = distribution.version if distribution else getattr(sys.modules.get(package), "__version__", None)
            descriptions[module] = {
                "module": module,
                "distribution": distribution and distribution.name,
                "version": version and str(version),
                "components": {},
            }
        names = descriptions[module]["components"]
        names[registry.kind] = sorted({*names.get(registry.kind, ()), name})
    return list(descriptions.values())


def require_plugins(descriptions: Iterable[PluginDescription], source: object) -> None:
    """Raise a `ReidError` that names each plugin with a component that is not registered. No plugin is imported.

    Args:
        descriptions: A stored result of `describe_plugins`.
        source: The checkpoint, run or gallery that stores it, for the message.
    """
    if messages := [message for plugin in descriptions if (message := _describe_missing_plugin(plugin))]:
        raise ReidError("\n".join(f"{source} needs {message}" for message in messages))


def _describe_missing_plugin(plugin: PluginDescription) -> str | None:
    if not (isinstance(plugin, dict) and isinstance(plugin.get("components"), dict)):
        return None  # not written by reidzoo. A missing component is then reported by its registry
    missing_components = " and ".join(
        f"the {registry.kind} '{name}'"
        for registry in REGISTRIES
        for name in plugin["components"].get(registry.kind, ())
        if name not in registry.list_summaries()
    )
    if not missing_components:
        return None
    if (module := plugin.get("module")) == SCRIPT_MODULE:
        return f"{missing_components} from the script that trained it. Move that to a module, and add plugins=MODULE."
    name = " ".join(map(str, filter(None, [plugin.get("distribution") or module, plugin.get("version")])))
    return f"{missing_components} from the plugin {name}. If you trust it, install that plugin or add plugins={module}."
