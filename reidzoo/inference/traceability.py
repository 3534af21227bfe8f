"""Detect models that tracing would change: a trace records tensor operations, and freezes Python control flow."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from reidzoo.core.batch import Batch
from reidzoo.core.model import ReidModel

VALUE_READS = {  # they pass a tensor's values to Python
    *("item", "tolist", "numpy", "is_nonzero", "equal", "allclose"),
    *("__array__", "__dlpack__", "__bool__", "__int__", "__float__", "__index__", "__contains__"),
}
MASK_INDEXING = "indexing by a mask"
# The shapes of their results depend on values, so that `len` reads values too.
DYNAMIC_SHAPES = {"nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount", MASK_INDEXING}


class OperationRecorder(TorchFunctionMode):
    """Collects the names of the operations on `sources` and on every tensor computed from them."""

    def __init__(self, sources: Iterable[Tensor]) -> None:
        self.operations = set[str]()
        self._storages = WeakSet(source.untyped_storage() for source in sources)  # which views share

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if any(tensor.untyped_storage() in self._storages for tensor in _iterate_tensors([args, kwargs])):
            if name == "__getitem__" and any(index.dtype == torch.bool for index in _iterate_tensors(args[1])):
                name = MASK_INDEXING
            self.operations.add("nonzero" if name == "where" and isinstance(result, tuple) else name)
            written = args[0] if name == "__setitem__" else result
            self._storages.update(tensor.untyped_storage() for tensor in _iterate_tensors(written))
        return result


def _iterate_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor) and value.layout == torch.strided:
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_tensors(item)


def run_traceable_model(model: ReidModel, batch: Batch) -> Tensor:
    """Return the embeddings. Raise RuntimeError if a trace from images and cameras could differ on another batch."""
    batch = replace(batch, row=batch.row.clone(), identity=batch.identity.clone(), camera=batch.camera.clone())
    with (
        OperationRecorder([batch.images, batch.camera]) as traced,
        OperationRecorder([batch.row, batch.identity, *batch.extras.values()]) as untraced,
    ):
        embeddings = model(batch)["embedding"]
    if untraced.operations:
        raise RuntimeError("it reads batch.row, batch.identity or batch.extras")
    if reads := traced.operations & (VALUE_READS | DYNAMIC_SHAPES):
        raise RuntimeError(f"its Python code depends on the values of batch.images or batch.camera, by {min(reads)}")
    return embeddings
