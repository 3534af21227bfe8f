"""Digests that identify files by their content, independently of their names."""

import hashlib
import os
from collections.abc import Iterable
from functools import lru_cache

import numpy as np

_CACHE_SIZE = 2**20  # in files, so that a sweep reads each file once


def compute_file_digests(paths: Iterable[str]) -> np.ndarray:
    """Return the first 64 bits of each file's SHA-256, as a uint64 array.

    An unreadable file has the digest 0; the image decoder reports the error.
    """
    return np.fromiter(map(_compute_file_digest, paths), np.uint64)


def _compute_file_digest(path: str) -> int:
    try:
        status = os.stat(path)  # noqa: PTH116  (a Path per image is slow)
        return _hash_file(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except OSError:
        return 0


@lru_cache(_CACHE_SIZE)
def _hash_file(path: str, *_file_signature: int) -> int:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        return int.from_bytes(hashlib.sha256(file.readall()).digest()[:8])
