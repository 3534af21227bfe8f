"""Capture a function as a CUDA graph and replay it, which launches all of its kernels in one call.

A replay runs no Python. It repeats the captured kernels on the captured addresses, so a Python number, a branch or a
random draw on the host keeps the value that it had during the capture.
"""

import gc
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import is_dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

WARMUP_CALL_COUNT = 3  # cuDNN, torch.compile and optimizers initialize lazily, which a graph cannot record
MAX_GRAPH_COUNT = 8


def is_graph_device(device: torch.device) -> bool:
    """Return whether `device` can capture CUDA graphs."""
    return device.type == "cuda"


def declares_cuda_graph_support(component: Any) -> bool:
    """Return whether `component`, or its exact class, sets `supports_cuda_graph` to true.

    An inherited value does not count, because a subclass can add host code that a replay would skip.
    """
    name = "supports_cuda_graph"
    is_declared = name in vars(type(component)) or name in getattr(component, "__dict__", ())
    return is_declared and bool(getattr(component, name))


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    static_inputs: list[Tensor]
    static_outputs: Any


class GraphedFunction[Inputs, Result]:
    """Runs `function` once per call: eagerly until an input layout has warmed up, then by replay. Not thread-safe.

    The layout of the inputs is the shape of each tensor and the values of `inputs.modality`. The first
    `MAX_GRAPH_COUNT` layouts get a graph each, and any others run eagerly.

    Args:
        function: Maps a dataclass, such as `Batch`, to a dataclass or dict of tensors. `modality` must be the only
            input tensor on the host.
        device: The CUDA device on which `function` runs.

    Example:
        ```python
        encode = GraphedFunction(model, device)
        outputs = encode(Batch.from_images(images))
        ```
    """

    def __init__(self, function: Callable[[Inputs], Result], device: torch.device) -> None:
        self._function, self._device = function, device
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self._call_counts: dict[Hashable, int] = {}
        self.captures: dict[Hashable, _Capture] = {}

    def __call__(self, inputs: Inputs) -> Result:
        tensors = _list_tensors(inputs)
        layout = (*(tensor.shape for tensor in tensors), *vars(inputs)["modality"].tolist())
        with torch.cuda.device(self._device):
            if layout not in self.captures:
                if len(self.captures) == MAX_GRAPH_COUNT:
                    return self._function(inputs)
                self._call_counts[layout] = self._call_counts.get(layout, 0) + 1
                if self._call_counts[layout] <= WARMUP_CALL_COUNT:
                    with self._use_capture_stream():
                        return self._function(inputs)
                self.captures[layout] = self._capture_graph(inputs)
            graph, static_inputs, static_outputs = self.captures[layout]
            for static_input, tensor in zip(static_inputs, tensors, strict=True):
                static_input.copy_(tensor)
            graph.replay()
            return _map_tensors(Tensor.clone, static_outputs)  # the next replay overwrites them

    def invalidate_graphs(self) -> None:
        """Delete the graphs, after a change to Python state that `function` reads. Each layout warms up once more."""
        self._call_counts |= dict.fromkeys(self.captures, WARMUP_CALL_COUNT - 1)
        self.captures.clear()
        self._pool = torch.cuda.graph_pool_handle()  # the allocator rejects a pool whose graphs are all deleted

    @contextmanager
    def _use_capture_stream(self) -> Iterator[None]:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.current_stream().wait_stream(self._stream)

    def _capture_graph(self, inputs: Inputs) -> _Capture:
        static_inputs = _map_tensors(Tensor.clone, inputs)
        gc.collect()  # collecting an earlier graph during the capture would invalidate the capture
        graph = torch.cuda.CUDAGraph()
        torch.clear_autocast_cache()  # under a caller's autocast it holds weight copies that will be freed
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            static_outputs = self._function(static_inputs)
        torch.clear_autocast_cache()
        return _Capture(graph, _list_tensors(static_inputs), static_outputs)


def _map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply `function` to every tensor in nested dataclasses and mappings."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return {name: _map_tensors(function, item) for name, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **_map_tensors(function, vars(value)))
    return value


def _list_tensors(value: Any) -> list[Tensor]:
    tensors: list[Tensor] = []

    def collect_tensor(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    _map_tensors(collect_tensor, value)
    return tensors
