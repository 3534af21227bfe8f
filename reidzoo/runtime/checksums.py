"""Checksums that detect accidental damage to stored files. They are no defense against deliberate changes."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np

from reidzoo.core.arrays import Arrays

_BLOCK_BYTES = 4 * 1023  # an odd word count, so that no repeated nonzero word sums to 0


def compute_row_checksums(rows: np.ndarray) -> np.ndarray:
    """Sum each row's 32-bit words, modulo 2**32. This runs at memory speed, about 7 times as fast as CRC-32."""
    return np.einsum("ij->i", rows.view("<u4"))


def compute_array_checksum(array: np.ndarray) -> int:
    """Return the CRC-32 of a C-contiguous array's dtype, shape and block sums."""
    data = array.reshape(-1).view(np.uint8)
    tail_start = len(data) - len(data) % _BLOCK_BYTES
    block_sums = compute_row_checksums(data[:tail_start].reshape(-1, _BLOCK_BYTES)).astype("<u4")
    return zlib.crc32(f"{array.dtype.str}{array.shape}".encode() + block_sums.tobytes() + data[tail_start:].tobytes())


def add_checksum(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return a JSON object with a `checksum` key that covers all its other keys."""
    return {**content, "checksum": _compute_json_checksum(content)}


def has_invalid_checksum(content: Mapping[str, Any]) -> bool:
    """Return whether `content` fails its checksum. An object without one, as reidzoo 0.5.0 wrote them, passes."""
    return "checksum" in content and content["checksum"] != _compute_json_checksum(content)


def _compute_json_checksum(content: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps({key: value for key, value in content.items() if key != "checksum"}).encode())


def read_npz(path: Path) -> Arrays:
    """Return every array of an .npz file, or raise OSError or ValueError.

    `np.load` alone skips a member's CRC-32 if its damaged header describes fewer bytes than it holds.
    """
    try:
        with ZipFile(path) as archive:
            if member_name := archive.testzip():
                raise ValueError(f"it is damaged: the checksum of {member_name} does not match")
    except (BadZipFile, EOFError, RuntimeError, zlib.error) as error:
        raise ValueError(f"it is damaged or is not an .npz file: {error}") from None
    with np.load(path) as stored:
        return dict(stored)
