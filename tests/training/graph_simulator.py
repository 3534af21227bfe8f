"""CUDA graph semantics on a CPU: record the operators of a step, then repeat them on the same memory without Python."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from reidzoo.runtime import cuda_graph
from reidzoo.training import acceleration


def list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class OperatorRecorder(TorchDispatchMode):
    """Records (operator, arguments, result) for each ATen call, and rejects those that would synchronize a GPU."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator is torch.ops.aten.index.Tensor:
            is_synchronizing = any(index.dtype == torch.bool for index in list_tensors(arguments[1]))
        else:
            is_synchronizing = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        assert not is_synchronizing, f"{operator} would synchronize a GPU"
        result = operator(*arguments, **keywords or {})
        if operator.namespace == "aten":  # aliases, because a later in-place operator can change a tensor's shape
            aliases = tree_map_only(torch.Tensor, torch.detach, ((arguments, keywords or {}), result))
            self.calls.append((operator, *aliases))
        return result


class SimulatedGraph:
    """Replaces `torch.cuda.CUDAGraph`. Unlike a real capture, recording executes, so the first replay does nothing."""

    @contextmanager
    def capture(self, *arguments, **keywords):
        with OperatorRecorder() as recorder:
            yield
        self.calls, self.is_first_replay = recorder.calls, True

    def replay(self):
        if self.is_first_replay:
            self.is_first_replay = False
            return
        for operator, (arguments, keywords), static_result in self.calls:
            if not (operator.is_view or torch.Tag.inplace_view in operator.tags):
                result = operator(*arguments, **keywords)
                for target, source in zip(list_tensors(static_result), list_tensors(result), strict=True):
                    if target.data_ptr() != source.data_ptr():
                        target.copy_(source)


def simulate_graph_device(monkeypatch):
    """Make the trainer treat the CPU as a GPU: tensor learning rates, a device image cache, and simulated graphs."""
    stream = SimpleNamespace(wait_stream=lambda other: None)
    cuda = SimpleNamespace(
        CUDAGraph=SimulatedGraph,
        graph=SimulatedGraph.capture,
        graph_pool_handle=object,
        Stream=lambda device: stream,
        current_stream=lambda: stream,
        stream=nullcontext,
        device=nullcontext,
    )
    monkeypatch.setattr(cuda_graph, "torch", SimpleNamespace(cuda=cuda, clear_autocast_cache=lambda: None))
    monkeypatch.setattr(cuda_graph, "gc", SimpleNamespace(collect=lambda: None))
    monkeypatch.setattr(cuda_graph, "is_graph_device", lambda device: True)
    monkeypatch.setattr(acceleration, "get_max_image_bytes", lambda device: 2**30)
