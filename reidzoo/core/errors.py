"""`ReidError`, the exception for problems that the user can fix, and helpers that format its messages."""

import sys
from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from typing import Any

# The latest Python for which each of these optional libraries has a build.
MAX_PYTHON_VERSIONS = {"h5py": (3, 14), "onnxruntime": (3, 14)}


class ReidError(ValueError):
    """Invalid input or settings. The message names the cause and the fix.

    The command line prints it without a traceback and exits with status 2.

    Example:
        ```python
        try:
            model = build_model("gltx")
        except ReidError as error:
            print(error)  # unknown model 'gltx'. Did you mean 'gltt'?
        ```
    """


def make_unknown_name_error(category: str, name: object, choices: Iterable[str]) -> ReidError:
    """Build the error for a `name` that is not among `choices`, suggesting the closest choice or listing them all.

    Args:
        category: What the name refers to, such as "model".
        name: The name that the user passed.
        choices: The valid names.
    """
    by_lowercase_name = {choice.lower(): choice for choice in sorted(choices)}
    nearest = get_close_matches(str(name).lower(), by_lowercase_name, n=1)
    if nearest:
        return ReidError(f"unknown {category} '{name}'. Did you mean '{by_lowercase_name[nearest[0]]}'?")
    return ReidError(
        f"unknown {category} '{name}'. Choose from: {format_items(by_lowercase_name.values(), 30) or 'none'}."
    )


def import_optional_module(name: str, extra: str) -> Any:
    """Import the module `name`, or raise a `ReidError` with the command that installs the package extra `extra`."""
    try:
        return import_module(name)
    except ImportError:
        requirement, command = name, f"pip install '.[{extra}]'"
        if name in MAX_PYTHON_VERSIONS and sys.version_info[:2] > MAX_PYTHON_VERSIONS[name]:
            version = ".".join(map(str, MAX_PYTHON_VERSIONS[name]))
            requirement = f"{name}, which needs Python {version} (this is {sys.version_info[0]}.{sys.version_info[1]})"
            command = f"python{version} -m venv .venv{version} && .venv{version}/bin/{command}"
        raise ReidError(f"this feature requires {requirement}. In reidzoo's clone, run: {command}") from None


def format_items(items: Iterable[object], limit: int = 3) -> str:
    """Join the first `limit` items for a message, as in "a, b, c and 7 more"."""
    names = [str(item) for item in items]
    suffix = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix
