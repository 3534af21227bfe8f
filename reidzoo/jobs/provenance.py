"""Digests of the code and the files that a job's result depends on, apart from its settings and its dataset."""

import ast
import hashlib
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from reidzoo.config.components import iter_components
from reidzoo.config.effects import SettingEffects, is_under
from reidzoo.config.schema import Config
from reidzoo.core.options import Effect
from reidzoo.core.plugins import describe_plugins, get_search_directory
from reidzoo.version import __version__
from reidzoo.zoo.checkpoint import resolve_weights_file
from reidzoo.zoo.starting_weights import compute_sha256, compute_starting_digests, select_starting_settings

# Only digests under equal keys are compared, so upgrading reidzoo never invalidates a stored run.
BUILTIN_CODE_KEY = f"reidzoo=={__version__}"


def describe_provenance(config: Config, training: bool) -> dict[str, Any]:
    """Return the entries of `run.json` that identify a job's code, plugins, starting files, length and CPU kernels."""
    return {
        "code": compute_code_digests(config, training),
        "plugins": describe_plugins((registry, node["name"]) for _, registry, node in iter_components(config)),
        "starting_files": compute_starting_digests(config),
        "resumable_settings": SettingEffects(config, training).select({Effect.RESUMABLE}),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
    }


def list_starting_files(config: Config) -> list[str]:
    """List `config.weights` and the other files that initialize the model, as the settings name them."""
    return [source for source in select_starting_settings(config).values() if isinstance(source, str)]


def compute_starting_file_digests(config: Config) -> bytes:
    """Return the SHA-256 digests of `list_starting_files(config)`, concatenated."""
    return bytes.fromhex("".join(compute_sha256(resolve_weights_file(file)) for file in list_starting_files(config)))


def list_factories(config: Config, training: bool) -> list[Callable[..., Any]]:
    """List the classes and functions of the model, the datasets and, if `training`, the training components."""
    unused_keys = ("rerank", "test.datasets", *(() if training else ("augment", "stages")))
    components = iter_components(config)
    return [registry.get_factory(node["name"]) for key, registry, node in components if not is_under(key, *unused_keys)]


def compute_code_digests(config: Config, training: bool) -> dict[str, str]:
    """Return a digest of the code behind `list_factories`, by plugin package, and under `BUILTIN_CODE_KEY`."""
    sources: dict[str, set[bytes]] = defaultdict(set)
    for factory in list_factories(config, training):
        package = factory.__module__.partition(".")[0]
        if package == "reidzoo":
            sources[BUILTIN_CODE_KEY].update(_read_used_modules(factory.__module__, set()))
        elif package == "__main__":  # a script's other lines, such as its list of seeds, are not part of a component
            sources[package].update(_describe_definition(factory, set()))
        else:
            sources[package].update(_read_plugin_sources(package, get_search_directory(package), {"reidzoo"}))
    return {key: hashlib.sha256(b"".join(sorted(texts))).hexdigest()[:16] for key, texts in sorted(sources.items())}


def list_plugin_digests(code_digests: Mapping[str, str]) -> list[str]:
    """List the digests of plugins and scripts, whose keys are package names, in a `compute_code_digests` result."""
    return [digest for key, digest in code_digests.items() if not key.startswith("reidzoo==")]


def _read_plugin_sources(package: str, search_directory: Path | None, visited: set[str]) -> Iterator[bytes]:
    """Yield the code of a top-level package or module, and of those that it imports from `search_directory`."""
    visited.add(package)
    module = sys.modules[package]
    files = [file for directory in getattr(module, "__path__", ()) for file in Path(directory).rglob("*.py")]
    for file in files or ([] if hasattr(module, "__path__") else [Path(inspect.getfile(module))]):
        yield (source := file.read_bytes())
        for name in _list_imported_packages(source) if search_directory else ():
            if name not in visited and _get_import_root(name) == search_directory:
                yield from _read_plugin_sources(name, search_directory, visited)


def _get_import_root(package: str) -> Path | None:
    """Return the directory that holds an imported top-level package or module."""
    module = sys.modules.get(package)
    location = next(iter(getattr(module, "__path__", ())), getattr(module, "__file__", None))
    return Path(location).parent if location else None


def _list_imported_packages(source: bytes) -> list[str]:
    names = []
    with suppress(SyntaxError):  # a package can hold a file that is never imported
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.append(node.module)
    return [name.partition(".")[0] for name in names]


def _read_used_modules(name: str, visited: set[str]) -> Iterator[bytes]:
    """Yield the code of a module and of what it imports from its own layer, so that other methods do not count."""
    visited.add(name)
    yield _normalize_source(Path(inspect.getfile(sys.modules[name])).read_bytes())
    for value in list(vars(sys.modules[name]).values()):
        origin = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
        if origin and origin not in visited and origin.split(".")[:2] == name.split(".")[:2]:
            yield from _read_used_modules(origin, visited)


@cache
def _normalize_source(source: bytes) -> bytes:
    """Remove the comments, docstrings and formatting, which cannot change a result."""

    class DocstringRemover(ast.NodeTransformer):
        def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
            return None if isinstance(node.value, ast.Constant) else node

    return ast.unparse(DocstringRemover().visit(ast.parse(source))).encode()


def _describe_definition(value: Any, visited: set[int]) -> Iterator[bytes]:
    """Yield the bytecode of a script's or notebook's class or function, and of the globals that it refers to."""
    value = inspect.unwrap(getattr(value, "fget", value))  # a property's getter
    if id(value) in visited or getattr(value, "__module__", None) != "__main__":
        return
    visited.add(id(value))
    members = dict(vars(value)) if inspect.isclass(value) else {}
    members |= {f"base {index}": base for index, base in enumerate(getattr(value, "__bases__", ()))}
    if inspect.isfunction(value):
        blocks = list(_iter_code_blocks(value.__code__))
        for code in blocks:
            constants = [constant for constant in code.co_consts if _is_literal(constant)]
            yield repr((code.co_qualname, code.co_code, code.co_names, constants)).encode()
        members = {name: value.__globals__.get(name) for code in blocks for name in code.co_names}
        members |= {"defaults": value.__defaults__} | (value.__kwdefaults__ or {})
    for name, member in members.items():
        if not _is_literal(member):
            yield from _describe_definition(member, visited)
        elif not name.startswith("__"):  # such as __firstlineno__
            yield f"{name}={member!r}".encode()


def _iter_code_blocks(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code_blocks(constant)


def _is_literal(value: Any) -> bool:
    """Return whether the repr of `value` is the same in every process."""
    if isinstance(value, tuple):
        return all(map(_is_literal, value))
    return isinstance(value, int | float | str | slice | None)
