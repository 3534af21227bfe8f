"""Rename a state dict's keys with regular expressions."""

import re
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

StateDict = Mapping[str, Tensor]
RenameRule = tuple[str, str | Callable[[re.Match[str]], str]]


def rename_keys(source: StateDict, rules: Sequence[RenameRule], drop: str) -> dict[str, Tensor]:
    """Remove the keys that match `drop`, and apply every `(pattern, replacement)` rule in order to the others."""
    result = {}
    for name, value in source.items():
        if not re.match(drop, name):
            for pattern, replacement in rules:
                name = re.sub(pattern, replacement, name)
            result[name] = value
    return result


def infer_resnet_name(source: StateDict) -> str:
    """Return the timm name of the ResNet under `backbone.`, from its number of convolutions."""
    convolutions = sum(bool(re.match(r"backbone\.layer\d\.\d+\.conv\d\.weight", name)) for name in source)
    return f"resnet{convolutions + 2}"
