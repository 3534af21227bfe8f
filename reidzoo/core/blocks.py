"""Find the repeated blocks of a network and order its parameters by depth, without code for any one architecture."""

from collections import Counter
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from torch import nn

Layers = list[list[nn.Parameter]]  # from the input to the output


def find_blocks(network: nn.Module) -> list[nn.Module]:
    """List the outermost composite modules that are an item of a container or have a sibling of their class.

    A container is an `nn.Sequential`, `nn.ModuleList` or `nn.ModuleDict`. One that has blocks inside is not a block
    itself, and neither is a module with a child named `blocks`, which is timm's convention for a stage.
    """
    return list(dict.fromkeys(_iter_blocks(network)))


def _iter_blocks(parent: nn.Module) -> Iterator[nn.Module]:
    class_counts = Counter(map(type, parent.children()))
    for module in parent.children():
        inner_blocks = list(_iter_blocks(module))
        is_repeated = _is_container(parent) or class_counts[type(module)] > 1
        is_stage = bool(inner_blocks) and (_is_container(module) or hasattr(module, "blocks"))
        is_composite = any(list(child.parameters()) for child in module.children())
        is_callable = type(module).forward is not nn.Module.forward
        yield from [module] if is_repeated and is_composite and is_callable and not is_stage else inner_blocks


def _is_container(module: nn.Module) -> bool:
    return type(module).forward in (nn.Sequential.forward, nn.Module.forward)


def group_by_block(backbone: nn.Module) -> Layers:
    """Group the parameters of `backbone` in registration order, starting a new layer at each block."""
    first_parameters = {next(block.parameters()) for block in find_blocks(backbone)}
    layers: Layers = []
    for parameter in backbone.parameters():
        if parameter in first_parameters or not layers:
            layers.append([])
        layers[-1].append(parameter)
    return layers


def group_by_timm_matcher(network: Any) -> Layers:
    """Group the parameters of a timm network as its `group_matcher` does, without those of its head."""
    from timm.models import group_parameters

    # timm puts unmatched names in the last group. The empty name creates that group even without a classifier.
    with_head: Any = SimpleNamespace(named_parameters=lambda: [*network.named_parameters(), ("", None)])
    return list(group_parameters(with_head, network.group_matcher(coarse=False), return_values=True).values())[:-1]
