"""Collective operations between the processes of a `torchrun` job. In a single process they are no-ops."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, distributed

from reidzoo.core.errors import ReidError


@dataclass(frozen=True)
class World:
    """The processes that share a job.

    Attributes:
        rank: This process's index.
        size: The number of processes.
        cpu_group: A Gloo process group for flags and Python objects, so that exchanging them never waits for a GPU.
    """

    rank: int = 0
    size: int = 1
    cpu_group: Any = None

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is the process that writes files."""
        return self.rank == 0

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """Sum `values` over all ranks. The gradient is summed over all ranks too."""
        return values if self.size == 1 else _AllReduceSum.apply(values)

    def any(self, *flags: bool) -> list[bool]:
        """Return, for each flag, whether it is true on any rank."""
        if self.size == 1:
            return list(flags)
        with _handle_process_failure():
            distributed.all_reduce(counts := torch.tensor(flags, dtype=torch.int32), group=self.cpu_group)
        return counts.bool().tolist()

    def all_gather_object[Value](self, value: Value) -> list[Value]:
        """Return every rank's `value`, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            with _handle_process_failure():
                distributed.all_gather_object(values, value, group=self.cpu_group)
        return values

    def run_on_rank_zero[Value](self, function: Callable[[], Value]) -> Value:
        """Call `function` on rank 0, and broadcast its result, or its `ReidError` or `OSError`, to all ranks."""
        if self.size == 1:
            return function()
        outcome: list[Any] = [None, None]
        try:
            outcome[0] = function() if self.is_rank_zero else None
        except (ReidError, OSError) as error:
            outcome[1] = str(error)
        with _handle_process_failure():
            distributed.broadcast_object_list(outcome, group=self.cpu_group)
        if outcome[1] is not None:
            raise ReidError(outcome[1])
        return outcome[0]


SINGLE_PROCESS = World()


def get_launched_process_count() -> int:
    """Return the number of processes that torchrun started, or 1 without torchrun."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


@cache
def initialize_world() -> World:
    """Join torchrun's process group. If the program initialized `torch.distributed` itself, jobs run single-process."""
    if get_launched_process_count() == 1 or distributed.is_initialized():
        return SINGLE_PROCESS
    distributed.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    atexit.register(distributed.destroy_process_group)
    return World(distributed.get_rank(), distributed.get_world_size(), distributed.new_group(backend="gloo"))


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        with _handle_process_failure():
            distributed.all_reduce(total := values.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return _AllReduceSum.apply(*gradients)


@contextmanager
def _handle_process_failure() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        reason = str(error).partition("\n")[0][:160]
        raise ReidError(f"another process of this job has stopped ({reason}). Start again with resume=.") from None
