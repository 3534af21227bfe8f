"""Detecting GPUs and the thread count, without importing torch where possible."""

import ctypes
import os
import sys
from contextlib import suppress
from functools import cache

_GPU_DRIVERS = ("libcuda.so.1", "nvcuda.dll", "amdhip64_6.dll", "amdhip64_7.dll")
_ROCM_DEVICES = ("/dev/kfd", "/dev/dxg")


@cache
def has_gpu_driver() -> bool:
    """Return whether a CUDA or ROCm driver is installed."""
    return any(map(_can_load_library, _GPU_DRIVERS)) or any(map(os.path.exists, _ROCM_DEVICES))


def has_gpu() -> bool:
    """Return whether torch can use a GPU. It imports torch only if a driver is installed."""
    if not has_gpu_driver():
        return False
    import torch

    return torch.cuda.is_available()


def _can_load_library(library: str) -> bool:
    with suppress(OSError):
        return bool(ctypes.CDLL(library))
    return False


def is_forked() -> bool:
    """Return whether this process was forked after the first call. OpenMP and OpenVINO hang in such a process."""
    return os.getpid() != _get_first_caller_pid()


@cache
def _get_first_caller_pid() -> int:
    return os.getpid()


def get_thread_count() -> int:
    """Return torch's thread count if torch is loaded, else OMP_NUM_THREADS, else the number of usable cores."""
    if get_torch_thread_count := getattr(sys.modules.get("torch"), "get_num_threads", None):
        return get_torch_thread_count()
    if (limit := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(limit):
        return int(limit)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
