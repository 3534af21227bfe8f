"""Reading and writing a gallery: one safetensors file with the rows, the model's weights and the calibrations."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from reidzoo.core.arrays import Arrays
from reidzoo.core.errors import ReidError
from reidzoo.retrieval.approximate import Hasher
from reidzoo.retrieval.gallery_rows import Rows, Tuning
from reidzoo.retrieval.mapped_rows import LazyNames, MappedRows
from reidzoo.runtime.checksums import compute_row_checksums
from reidzoo.runtime.tensor_files import read_arrays, write_tensors
from reidzoo.zoo.calibration_file import Calibrations, deserialize_calibrations, serialize_calibrations
from reidzoo.zoo.checkpoint import describe_weights, deserialize_weights
from reidzoo.zoo.weights import Weights

FORMAT = 1
_TUNING_KEYS = ("shortlist", "wanted_recall", "recall", "added_since")  # the stored names of Tuning's fields

FileSignature = tuple[int, int, int]  # inode, modification time and size


class StoredGallery(NamedTuple):
    """The content of a gallery file.

    Attributes:
        rows: The names and features.
        calibrations: The thresholds in the file.
        weights: The model that computed the features.
        has_all_calibrations: False for a file of 0.5.0, which may rely on the calibration beside its checkpoint.
        signature: Identifies the version of the file that was read.
    """

    rows: Rows
    calibrations: Calibrations
    weights: Weights
    has_all_calibrations: bool
    signature: FileSignature


def read_gallery(path: Path, memory_map: bool) -> StoredGallery:
    """Read and verify a gallery file. With `memory_map`, its features stay in the file and are verified on use."""
    if not path.is_file():
        raise ReidError(f"there is no gallery at {path}. Create one with `reidzoo index`.")
    status, signature = path.stat(), _get_signature(path)
    unverified_names = ["rows.embedding"] if memory_map else []
    tensors, description = read_arrays(path, FORMAT, memory_map=memory_map, unverified_names=unverified_names)

    def get_group(prefix: str) -> Arrays:
        return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}

    try:
        metadata, hasher, columns = description["gallery"], get_group("hasher."), get_group("rows.")
        is_lazy = memory_map and tensors["names"][:2].tobytes() == b"[\n"  # 0.5.0 wrote one line
        names: Any = LazyNames(tensors["names"]) if is_lazy else json.loads(tensors["names"].tobytes())
        weights = deserialize_weights(metadata, get_group("model."))
        tuning = Tuning(*(metadata[key] for key in _TUNING_KEYS))
        calibrations = deserialize_calibrations(metadata["calibrations"])
        if any(len(column) != len(names) for column in columns.values()):
            raise ValueError
        if columns and "digest" not in columns:
            columns["digest"] = np.zeros(len(names), np.uint64)
        arguments = names, columns, Hasher(**hasher) if hasher else None, tuning
    except (LookupError, TypeError, ValueError):
        raise ReidError(f"{path} is not a gallery, or is damaged. Create one with `reidzoo index`.") from None
    checksums = tensors.get("row_checksums")
    rows = MappedRows(*arguments, path=path, status=status, checksums=checksums) if memory_map else Rows(*arguments)
    weights = replace(weights, file=metadata["checkpoint"] and Path(metadata["checkpoint"]), source=str(path))
    return StoredGallery(rows, calibrations, weights, metadata.get("has_all_calibrations", False), signature)


def write_gallery(
    path: Path,
    rows: Rows,
    calibrations: Calibrations,
    weights: Weights,
    *,
    expected_signature: FileSignature | None,
    overwrite: bool,
) -> FileSignature:
    """Write a gallery file atomically, and return its signature.

    Unless `overwrite` is true, an existing file is replaced only if it has `expected_signature`.
    """
    groups = {"rows": rows.columns, "model": weights.state, "hasher": rows.hasher._asdict() if rows.hasher else {}}
    tensors = {f"{group}.{name}": value for group, members in groups.items() for name, value in members.items()}
    names = json.dumps(rows.names, indent=0).encode("ascii")
    padding = b" " * (-len(names) % 4)  # checksums need the next tensor to be aligned
    tensors["names"] = np.frombuffer(names + padding, np.uint8)
    if "embedding" in rows.columns:
        tensors["row_checksums"] = compute_row_checksums(rows.columns["embedding"])
    metadata = {
        **dict(zip(_TUNING_KEYS, rows.tuning, strict=True)),
        "calibrations": serialize_calibrations(calibrations),
        "has_all_calibrations": True,
        "checkpoint": weights.file and str(weights.file),
        **describe_weights(weights),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        if path.exists() and not overwrite and _get_signature(path) != expected_signature:
            if expected_signature:
                raise ReidError(f"{path} was changed by another program. Open it again, and repeat the change.")
            raise ReidError(f"{path} already exists. Choose another path, or pass overwrite=True.")
        write_tensors(path, tensors, FORMAT, {"gallery": metadata})
        return _get_signature(path)


def _get_signature(path: Path) -> FileSignature:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns, status.st_size
