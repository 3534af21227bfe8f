"""Activation checkpointing: keep only the input of each block, and recompute its activations in the backward pass.

Every block still sees the whole batch, so batch norm statistics, mining and gradients are those of a normal step.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from reidzoo.core.blocks import find_blocks
from reidzoo.core.errors import ReidError
from reidzoo.core.model import ReidModel
from reidzoo.runtime.distributed import World
from reidzoo.training.sharding import SynchronizedBatchNorm

Buffers = Mapping[tuple[nn.Module, str], Tensor]  # by owner and attribute name


def select_recomputed_blocks(model: ReidModel) -> list[nn.Module]:
    """List the blocks of `model`. Raise `ReidError` if it has none."""
    if not (blocks := find_blocks(model)):
        raise ReidError(
            f"train.activation_checkpointing finds no blocks in {model.name}. Group its layers into modules, and put "
            "those in an nn.Sequential or nn.ModuleList."
        )
    return blocks


@contextmanager
def recompute_blocks(blocks: Sequence[nn.Module], world: World) -> Iterator[None]:
    """Checkpoint each call of one of `blocks` until the context ends. The backward pass may run after that."""
    instance_forwards = [vars(block).get("forward") for block in blocks]
    for block in blocks:
        vars(block)["forward"] = partial(_run_checkpointed, block, block.forward, world)
    try:
        yield
    finally:
        for block, forward in zip(blocks, instance_forwards, strict=True):
            del vars(block)["forward"]
            if forward:
                vars(block)["forward"] = forward


def _run_checkpointed(
    block: nn.Module, forward: Callable[..., Any], world: World, /, *arguments: Any, **keywords: Any
) -> Any:
    values = [*arguments, *keywords.values()]
    if any(isinstance(value, list | dict) for value in values):  # it could be modified before the recomputation
        return forward(*arguments, **keywords)
    initial_buffers = {
        (module, name): buffer.clone()
        for module in block.modules()
        for name, buffer in module.named_buffers(recurse=False)
    }
    call_indices = count()

    # torch finds the devices whose random state it must restore, for dropout and drop path, in positional arguments.
    def run_forward(*values: Any) -> Any:
        call = partial(forward, *values[: len(arguments)], **dict(zip(keywords, values[len(arguments) :], strict=True)))
        if next(call_indices) == 0:
            return call()
        with _substitute_buffers(initial_buffers):
            if world.size == 1:
                return call()
            with SynchronizedBatchNorm(world):
                return call()

    versions = _list_versions(values)
    outputs = checkpoint(run_forward, *values, use_reentrant=False)
    if _list_versions(values) != versions:
        raise ReidError(
            f"train.activation_checkpointing cannot recompute a {type(block).__name__} block, which modifies its "
            "input in place. Give its first layer inplace=False, or set train.activation_checkpointing=false."
        )
    return outputs


def _list_versions(values: Sequence[Any]) -> list[int]:
    return [value._version for value in values if isinstance(value, Tensor)]


@contextmanager
def _substitute_buffers(buffers: Buffers) -> Iterator[None]:
    """Use copies of `buffers` in the block, so that its updates, such as of running statistics, are discarded."""
    originals = {key: getattr(*key) for key in buffers}
    try:
        for key, buffer in buffers.items():
            setattr(*key, buffer.clone())
        yield
    finally:
        for key, buffer in originals.items():
            setattr(*key, buffer)
