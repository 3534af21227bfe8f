"""Reading and writing safetensors files that also hold a versioned JSON description and checksums."""

import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from reidzoo.core.arrays import Arrays, convert_to_array
from reidzoo.core.errors import ReidError
from reidzoo.runtime.checksums import add_checksum, compute_array_checksum, has_invalid_checksum
from reidzoo.runtime.files import require_not_overwritten, write_atomically

if TYPE_CHECKING:
    from torch import Tensor

_KEY = "reidzoo"
_DTYPES = {f"{type_code.upper()}{8 * size}": f"<{type_code}{size}" for type_code in "fiu" for size in (1, 2, 4, 8)} | {
    "BOOL": "?"
}


class DamagedFileError(ReidError):
    """A stored file is truncated, fails its checksum, or has another format."""

    def __init__(self, path: Path, reason: object) -> None:
        super().__init__(f"{path} is damaged or is not a reidzoo file ({reason}). Copy or download it again.")
        self.path, self.reason = path, str(reason)

    def __reduce__(self) -> tuple[Any, ...]:
        return DamagedFileError, (self.path, self.reason)


def write_tensors(path: Path, tensors: Mapping[str, Any], version: int, description: Mapping[str, Any]) -> None:
    """Write tensors or arrays atomically, with the format `version`, a JSON `description` and checksums."""
    packed = {name: np.asarray(convert_to_array(value), order="C") for name, value in tensors.items()}
    checksums = {name: compute_array_checksum(array) for name, array in packed.items()}
    metadata = add_checksum({"format": version, **description, "tensor_checksums": checksums})
    try:
        with write_atomically(path) as temporary_path:
            save_file(packed, temporary_path, {_KEY: json.dumps(metadata)})
    except (SafetensorError, OSError) as error:
        raise ReidError(
            f"cannot write {path}: {error}. Any previous file is intact. Free some disk space and try again."
        ) from None


def read_arrays(
    path: Path, version: int, *, memory_map: bool = False, unverified_names: Collection[str] = ()
) -> tuple[Arrays, dict[str, Any]]:
    """Return the verified arrays and the description, which is empty if reidzoo did not write the file.

    Args:
        path: The safetensors file.
        version: The expected format version.
        memory_map: Map the file instead of copying it. The arrays then change if it is overwritten in place.
        unverified_names: Arrays that the caller verifies as it reads them.
    """
    with _open_file(path) as file:
        entries, description, checksums = _read_header(path, file, version)
        data_start, arrays = file.tell(), {}
        mapping = np.asarray(np.memmap(file, np.uint8, "c")) if memory_map else None
        for name, entry in sorted(entries.items()):
            start, end = (data_start + offset for offset in entry["data_offsets"])
            if entry["dtype"] in _DTYPES:
                data = _read_bytes(file, start, end) if mapping is None else mapping[start:end]
                arrays[name] = data.view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
            else:  # bfloat16 from another project
                with safe_open(path, "pt") as tensors:
                    arrays[name] = convert_to_array(tensors.get_tensor(name))
            if checksums and name not in unverified_names and compute_array_checksum(arrays[name]) != checksums[name]:
                raise DamagedFileError(path, f"the checksum of {name} does not match")
    return arrays, description


def read_description(path: Path, version: int) -> dict[str, Any]:
    """Return the verified description without reading any tensor."""
    with _open_file(path) as file:
        return _read_header(path, file, version)[1]


def read_tensors(path: Path, version: int) -> tuple[dict[str, "Tensor"], dict[str, Any]]:
    """Like `read_arrays`, but return torch tensors."""
    import torch

    arrays, description = read_arrays(path, version)
    return {name: torch.from_numpy(values) for name, values in arrays.items()}, description


@contextmanager
def _open_file(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file, safe_open(path, "np"):  # which validates the header against the file's size
            status = os.fstat(file.fileno())
            yield file
            require_not_overwritten(path, status)
    except ReidError:
        raise
    except (SafetensorError, OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedFileError(path, error) from None


def _read_header(path: Path, file: BinaryIO, version: int) -> tuple[dict[str, Any], dict[str, Any], dict[str, int]]:
    """Return the tensors' entries, the description and the tensors' checksums, which 0.5.0 did not write."""
    entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    description = json.loads((entries.pop("__metadata__", None) or {}).get(_KEY, "{}"))
    if description.get("format", version) != version:
        raise ReidError(
            f"{path} has format {description['format']}, and this reidzoo reads {version}. Upgrade reidzoo."
        )
    if has_invalid_checksum(description):
        raise DamagedFileError(path, "the checksum of its description does not match")
    description.pop("checksum", None)
    checksums = description.pop("tensor_checksums", {})
    if checksums and checksums.keys() != entries.keys():
        raise DamagedFileError(path, "its tensors' names differ from those of its checksums")
    return entries, description, checksums


def _read_bytes(file: BinaryIO, start: int, end: int) -> np.ndarray:
    file.seek(start)
    return np.fromfile(file, np.uint8, end - start)
