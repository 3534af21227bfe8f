"""Tuning glibc's allocator to reuse freed memory between training steps."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Lock

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # from glibc's malloc.h
_RETAIN_SETTINGS = {_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1}
_DEFAULT_SETTINGS = {
    _MMAP_MAX: 65536,
    _MMAP_THRESHOLD: 2**25,
    _TRIM_THRESHOLD: 2**26,
}  # the limits of glibc's dynamic thresholds
_lock, _is_enabled = Lock(), Event()


def enable_memory_reuse() -> None:
    """Let `reuse_memory` change the allocator. Only the command line calls it: glibc's settings cannot be read back."""
    _is_enabled.set()


@contextmanager
def reuse_memory() -> Iterator[None]:
    """Retain freed memory within the block, if `enable_memory_reuse` was called.

    By default glibc returns each large tensor to the kernel, which zeroes the pages again for the next step.
    On a CPU that takes a third of a training step.
    """
    if not _is_enabled.is_set() or platform.libc_ver()[0] != "glibc" or not _lock.acquire(blocking=False):
        yield
        return
    libc = ctypes.CDLL(None)
    try:
        for setting, value in _RETAIN_SETTINGS.items():
            libc.mallopt(setting, value)
        yield
    finally:
        for setting, value in _DEFAULT_SETTINGS.items():
            libc.mallopt(setting, value)
        libc.malloc_trim(0)
        _lock.release()
