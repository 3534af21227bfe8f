"""Reading a state_dict from an untrusted file, without running code from it."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from reidzoo.core.errors import ReidError
from reidzoo.runtime.files import is_safetensors_file
from reidzoo.runtime.legacy_checkpoint import read_legacy_checkpoint

WRAPPER_KEYS = ("state_dict", "model", "net")
_ZIP_SIGNATURE = b"PK\x03\x04"


def read_state_dict(path: Path, wrapper_keys: Sequence[str] = WRAPPER_KEYS) -> dict[str, Tensor]:
    """Return the tensors of a safetensors or `torch.save` file, descending into each of `wrapper_keys` that it has."""
    if not path.is_file():
        raise ReidError(f"there is no file at {path}. Check the path.")
    try:
        content = _read_content(path)
    except Exception as error:  # torch's unpickler can raise anything on a damaged file
        raise ReidError(
            f"{path} is damaged, is not a checkpoint, or holds Python objects, which reidzoo will not run. "
            "Download it again, or have its author save only the tensors: torch.save(model.state_dict(), path)."
        ) from error
    for key in wrapper_keys:
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    if not isinstance(content, Mapping):
        return {}
    return {str(name): value for name, value in content.items() if isinstance(value, Tensor)}


def _read_content(path: Path) -> Any:
    if is_safetensors_file(path):
        return load_file(path)
    with path.open("rb") as file:
        if file.read(len(_ZIP_SIGNATURE)) != _ZIP_SIGNATURE:
            return read_legacy_checkpoint(path)
    # Training checkpoints store their scores as NumPy numbers or arrays, under the module name of NumPy 1 or 2.
    constructors = {"scalar": np.float32(0).__reduce__()[0], "_reconstruct": np.zeros(1).__reduce__()[0]}
    allowed: list[Any] = [
        (constructor, f"numpy.{core}.multiarray.{name}")
        for name, constructor in constructors.items()
        for core in ("core", "_core")
    ]
    allowed += [
        np.ndarray,
        np.dtype,
        *(type(np.dtype(dtype_name)) for dtype_name in ("float32", "float64", "int32", "int64")),
    ]
    with torch.serialization.safe_globals([*allowed, Namespace]):  # timm's training script saves its arguments
        return torch.load(path, map_location="cpu", weights_only=True)
