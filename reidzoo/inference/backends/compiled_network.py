"""A network that OpenVINO has compiled for the CPU. This module does not import torch."""

import io
import sys
from collections.abc import Callable
from functools import cache
from queue import SimpleQueue
from threading import Lock
from typing import Any, Self

import numpy as np

from reidzoo.runtime.hardware import get_thread_count

_OPENVINO_PRECISIONS = {"fp32": "f32", "bf16": "bf16", "fp16": "f16"}


class CompiledNetwork:
    """Maps one image to its embedding. Thread-safe.

    Each calling thread runs a complete image, so activations stay in one core's cache and threads never synchronize.

    Args:
        load_model: Returns OpenVINO's compiled model, given its properties.
        precision: `"fp32"`, `"bf16"` or `"fp16"`.
    """

    def __init__(self, load_model: Callable[[dict[str, Any]], Any], precision: str) -> None:
        self.precision, self._load_model, self._thread_count = precision, load_model, get_thread_count()
        self._request_pools: dict[int, SimpleQueue[Any]] = {}  # by stream count
        self._load_lock = Lock()

    @classmethod
    def from_onnx(cls, graph: bytes, precision: str) -> Self:
        """Compile a serialized ONNX graph whose inputs are `[1, height, width, 3]` uint8 and a camera index."""
        model = get_core().read_model(graph)
        return cls(lambda properties: get_core().compile_model(model, "CPU", properties), precision)

    @classmethod
    def deserialize(cls, blob: np.ndarray, precision: str) -> Self:
        """Load what `serialize` returned, without copying it."""

        def load_model(properties: dict[str, Any]) -> Any:
            return get_core().import_model(import_openvino().Tensor(blob, shared_memory=True), "CPU", properties)

        return cls(load_model, precision)

    def serialize(self) -> np.ndarray:
        """Return uint8 data that only the same OpenVINO version on the same processor model can load."""
        self._model.export_model(stream := io.BytesIO())
        return np.frombuffer(stream.getbuffer(), np.uint8)

    def __call__(self, pixels: np.ndarray, camera: int, is_only_image: bool = False) -> np.ndarray:
        """Embed `[height, width, 3]` uint8 pixels. With `is_only_image`, the call uses every thread."""
        pool = self.get_request_pool(is_only_image)
        request = pool.get()
        try:
            return request.infer([pixels[None], np.array([camera])][: self._input_count])[0][0]
        finally:
            pool.put(request)

    def get_request_pool(self, is_only_image: bool) -> SimpleQueue[Any]:
        """Return the idle inference requests. The first call with each value of `is_only_image` loads the model."""
        stream_count = 1 if is_only_image else self._thread_count
        if stream_count not in self._request_pools:
            with self._load_lock:
                if stream_count not in self._request_pools:
                    self._request_pools[stream_count] = self._create_request_pool(stream_count)
        return self._request_pools[stream_count]

    def _create_request_pool(self, stream_count: int) -> SimpleQueue[Any]:
        self._model = self._load_model(
            {
                "NUM_STREAMS": stream_count,
                "INFERENCE_NUM_THREADS": self._thread_count,
                "INFERENCE_PRECISION_HINT": _OPENVINO_PRECISIONS[self.precision],
                "ENABLE_CPU_PINNING": False,
            }
        )
        self._input_count = len(self._model.inputs)  # tracing drops the camera input if the model does not read it
        pool = SimpleQueue[Any]()
        for _ in range(stream_count):
            pool.put(self._model.create_infer_request())
        return pool


@cache
def get_core() -> Any:
    """Return the process's only `openvino.Core`.

    It is never freed: a core owns its thread's signal stack, so Ctrl-C would segfault once another thread freed it.
    """
    return import_openvino().Core()


def import_openvino() -> Any:
    """Import OpenVINO with its telemetry package hidden, so that it sends no usage reports."""
    is_hidden = sys.modules.setdefault("openvino_telemetry", None) is None  # type: ignore[arg-type]
    try:
        import openvino
    finally:
        if is_hidden:
            del sys.modules["openvino_telemetry"]
    return openvino
