"""Converting a command's `key=value` arguments to the keyword arguments of its Python function."""

import inspect
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, get_args

from pydantic import create_model

from reidzoo.config.overrides import Settings, nest_keys, parse_arguments, set_once
from reidzoo.core.errors import ReidError
from reidzoo.core.options import Options

_COMMAND_LINE_TYPES = {
    "weights": str | None,  # in Python, these three also accept objects or names
    "model": dict[str, Any],
    "dataset": dict[str, Any],
    "threshold": Any,  # the search validates it, with a message that lists every accepted form
}
_GRID_VALUE = re.compile(r"(?:\[[^\]]*\]|\{[^}]*\}|[^,])+")  # a comma inside brackets or braces does not separate
_SINGLE_VALUED_KEYS = ("output", "baseline", "launcher")


def split_plugins(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the plugins in every `plugins=A,B` or `plugins=[A,B]` argument, and the other arguments."""
    plugins, other_arguments = list[str](), list[str]()
    for argument in arguments:
        key, _, text = argument.partition("=")
        if key.lstrip("+") != "plugins" or not text:
            other_arguments.append(argument)
        else:
            items = (text[1:-1] if text.startswith("[") and text.endswith("]") else text).split(",")
            plugins += filter(None, (item.strip(" '\"") for item in items))
    return plugins, other_arguments


def parse_keywords(function: Callable[..., Any], arguments: Sequence[str], **extra_fields: Any) -> Settings:
    """Parse `arguments`, and validate their keys and types against the named parameters of `function`.

    Args:
        function: The command's Python function.
        arguments: `key=value` strings.
        **extra_fields: Keys that only the command has, each as `(type, default)`.

    Returns:
        A value for every parameter and extra field.
    """
    fields: dict[str, Any] = {
        name: (_get_command_line_type(parameter), parameter.default)
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind is not parameter.VAR_KEYWORD
    }
    schema = create_model("Arguments", __base__=Options, **fields | extra_fields)
    keywords = dict(schema.parse(nest_keys(parse_arguments(arguments))))
    for name, value in keywords.items():
        if value is inspect.Parameter.empty:
            raise ReidError(f"{name}= is required. Add --help for examples.")
    return keywords


def _get_command_line_type(parameter: inspect.Parameter) -> Any:
    if os.PathLike[str] in get_args(parameter.annotation):
        return str | None if parameter.default is None else str
    return _COMMAND_LINE_TYPES.get(parameter.name, parameter.annotation)


def parse_grid(arguments: Sequence[str]) -> tuple[Settings, dict[str, list[object]]]:
    """Split the arguments of `benchmark` into settings that have one value, and a grid of those that have several."""
    values_by_key: dict[str, list[object]] = {}
    for argument in arguments:
        key, _, text = argument.partition("=")
        choices = [] if key.lstrip("+").partition(".")[0] in _SINGLE_VALUED_KEYS else _GRID_VALUE.findall(text)
        parsed = [parse_arguments([f"{key}={choice}"]) for choice in choices] or [parse_arguments([argument])]
        for name in parsed[0]:
            set_once(values_by_key, name, [settings[name] for settings in parsed])
    nest_keys({key: values[0] for key, values in values_by_key.items()}, strict=True)  # raises on conflicting keys
    return (
        {key: values[0] for key, values in values_by_key.items() if len(values) == 1},
        {key: values for key, values in values_by_key.items() if len(values) > 1},
    )
