"""NumPy helpers that also accept tensors, without importing torch, which takes about a second."""

import sys
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]


def is_tensor(value: Any) -> bool:
    """Return whether `value` is a torch tensor."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def convert_to_array(values: Any) -> np.ndarray:
    """Return `values` as an array on the CPU. Float types that NumPy lacks, such as bfloat16, become float32."""
    if not is_tensor(values):
        return np.asarray(values)
    is_unsupported_float = (
        values.is_floating_point() and values.element_size() < 4 and str(values.dtype) != "torch.float16"
    )
    return (values.float() if is_unsupported_float else values).numpy(force=True)


def normalize_rows(rows: np.ndarray) -> np.ndarray:
    """Scale each row of an [n, d] array to unit length. Zero rows stay zero."""
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12)
