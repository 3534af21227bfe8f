"""Validation and dtype conversion of the losses' inputs. Nothing here synchronizes a GPU."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from reidzoo.core.errors import ReidError


def compute_in_float32[**Arguments](forward: Callable[Arguments, Tensor]) -> Callable[Arguments, Tensor]:
    """Decorate `forward` to run without autocast, with its half-precision arguments converted to float32."""

    @wraps(forward)
    def run_forward(*arguments: Any, **keywords: Any) -> Tensor:
        tensors = (value for value in (*arguments, *keywords.values()) if isinstance(value, Tensor))
        device_type = next((tensor.device.type for tensor in tensors), "cpu")
        has_autocast = torch.amp.is_autocast_available(device_type)
        with torch.autocast(device_type, enabled=False) if has_autocast else nullcontext():
            keywords = {name: _convert_half_to_float(value) for name, value in keywords.items()}
            return forward(*map(_convert_half_to_float, arguments), **keywords)

    return run_forward


def _convert_half_to_float(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16) else value


def validate_tensor(name: str, value: Tensor, *layouts: str) -> None:
    """Require a non-empty floating-point tensor with as many dimensions as one of `layouts`, such as "batch, dim"."""
    expected = f"{name} must be a non-empty floating-point tensor of shape [{'] or ['.join(layouts)}]"
    if not isinstance(value, Tensor):
        hint = ' Select one of the model\'s outputs, such as outputs["embedding"].' if isinstance(value, dict) else ""
        raise ReidError(f"{expected}, got {type(value).__name__}.{hint}")
    ranks = [layout.count(",") + 1 for layout in layouts]
    if value.ndim not in ranks or not value.numel() or not value.is_floating_point():
        raise ReidError(f"{expected}, got {list(value.shape)} in {value.dtype}.")


def split_heads(features: Tensor) -> Tensor:
    """Validate `features`, `[batch, dim]` or `[batch, heads, dim]`, and view them as `[heads, batch, dim]`."""
    validate_tensor("features", features, "batch, dim", "batch, heads, dim")
    return features[None] if features.ndim == 2 else features.transpose(0, 1)


def validate_labels(labels: Tensor, row_count: int, device: torch.device) -> None:
    """Require an integer tensor of shape `[row_count]` on `device`."""
    expected = f"labels must be an integer tensor of shape [{row_count}] on {device}"
    if not isinstance(labels, Tensor):
        raise ReidError(f"{expected}, got {type(labels).__name__}.")
    if labels.shape != (row_count,) or labels.is_floating_point() or labels.device != device:
        raise ReidError(f"{expected}, got {list(labels.shape)} in {labels.dtype} on {labels.device}.")


def validate_paired_rows(row_count: int, layout: str) -> None:
    """Require an even `row_count`. `layout` describes the two halves of the batch."""
    if row_count % 2:
        raise ReidError(f"features must have an even number of rows ({layout}), got {row_count}.")


def can_read_values(tensor: Tensor) -> bool:
    """Return whether reading `tensor` is free: it neither synchronizes a GPU nor breaks a compiled graph."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def validate_positive(**arguments: float) -> None:
    """Require every argument to be greater than 0."""
    for name, value in arguments.items():
        if not value > 0:
            raise ReidError(f"{name} must be greater than 0, got {value}.")


def validate_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    """Require `value` to be one of `choices`."""
    if value not in choices:
        raise ReidError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}.")
