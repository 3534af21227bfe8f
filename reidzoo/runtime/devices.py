"""Selecting the device and the floating-point precision of a job."""

import gc
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch

from reidzoo.core.errors import ReidError, make_unknown_name_error
from reidzoo.runtime.distributed import SINGLE_PROCESS, World, initialize_world

_PROCESS_STATUS = Path("/proc/self/status")
_PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def select_device(name: str | torch.device) -> torch.device:
    """Resolve "auto", "cpu", "cuda" or "cuda:N" to an available device."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise make_unknown_name_error("device", name, ["auto", "cpu", "cuda", "cuda:0"]) from None
    if device.type not in ("cpu", "cuda"):
        raise ReidError(f"device={name} is not supported. Use device=cpu or device=cuda.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ReidError(f"device={name}, but torch sees {torch.cuda.device_count()} GPUs. Use device=auto.")
    return device


@contextmanager
def handle_out_of_memory() -> Iterator[None]:
    """Convert torch's out-of-memory error into a `ReidError` that names the settings to lower."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise ReidError(
            "the GPU ran out of memory. To train on the same batch in less memory, set "
            "train.activation_checkpointing=true. Or lower train.batch_size or test.batch_size, or use preset=small."
        ) from None


@contextmanager
def enforce_determinism() -> Iterator[None]:
    """Allow only deterministic algorithms in the block, and raise `ReidError` for an operator that has none."""
    from torch._inductor import config as compiler_config  # use_deterministic_algorithms changes it too

    cudnn, was_enabled = torch.backends.cudnn, torch.are_deterministic_algorithms_enabled()
    previous_flags = cudnn.benchmark, compiler_config.deterministic
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True)  # with warn_only, attention would keep its nondeterministic backward pass
    cudnn.benchmark = False  # timing can select different algorithms in each run
    try:
        yield
    except RuntimeError as error:
        operator, separator, _ = str(error).partition(" does not have a deterministic implementation")
        if not separator:
            raise
        raise ReidError(
            f"torch has no deterministic implementation of {operator} on this device. Set train.deterministic=false."
        ) from None
    finally:
        torch.use_deterministic_algorithms(was_enabled, warn_only=was_warn_only)
        cudnn.benchmark, compiler_config.deterministic = previous_flags


def _select_fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
    # Emulated bf16 is slower than float32, so require the native instructions.
    return "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"


@dataclass(frozen=True)
class Runtime:
    """Where and how a job computes.

    Attributes:
        device: The device of this process.
        precision: "fp32", "bf16" or "fp16".
        world: The processes that share the job.
    """

    device: torch.device
    precision: str
    world: World = SINGLE_PROCESS

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto") -> Self:
        """Resolve the `device=` and `precision=` settings for a single process."""
        if precision not in ("auto", *_PRECISIONS):
            raise make_unknown_name_error("precision", precision, ["auto", *_PRECISIONS])
        selected = select_device(device)
        return cls(selected, _select_fastest_precision(selected) if precision == "auto" else precision)

    @classmethod
    def select_for_job(cls, device: str, precision: str) -> Self:
        """Like `choose`, but under torchrun join the process group and take the GPU of this local rank."""
        world, selected = initialize_world(), select_device(device)
        if world.size > 1 and selected.type == "cuda":
            if selected.index is not None:
                raise ReidError(
                    f"device={device} cannot be used under torchrun, where each process uses the GPU of its local "
                    "rank. Pass device=cuda, and select the GPUs with CUDA_VISIBLE_DEVICES."
                )
            torch.cuda.set_device(selected := select_device(f"cuda:{os.environ['LOCAL_RANK']}"))
        return replace(cls.choose(str(selected), precision), world=world)

    def autocast(self) -> torch.autocast:
        """Return the mixed-precision context, which is disabled for fp32."""
        return torch.autocast(self.device.type, _PRECISIONS[self.precision], enabled=self.precision != "fp32")

    @contextmanager
    def tune_convolutions(self) -> Iterator[None]:
        """Let cuDNN time its algorithms for each shape, unless the program has asked for determinism."""
        cudnn, previous = torch.backends.cudnn, torch.backends.cudnn.benchmark
        cudnn.benchmark = previous or not (cudnn.deterministic or torch.are_deterministic_algorithms_enabled())
        try:
            yield
        finally:
            cudnn.benchmark = previous

    def wait(self) -> None:
        """Block until the device has finished its queued work."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def get_peak_memory_gb(self) -> float | None:
        """Return the peak since `reset_peak_memory`: of GPU tensors, or of the process's resident memory on Linux."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device) / 1e9
        match = _PROCESS_STATUS.exists() and re.search(r"VmHWM:\s*(\d+)", _PROCESS_STATUS.read_text())
        return int(match[1]) * 1024 / 1e9 if match else None

    def reset_peak_memory(self) -> None:
        """Start a new measurement for `get_peak_memory_gb`."""
        gc.collect()
        if self.device.type == "cuda" and torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats(self.device)
        with suppress(OSError):
            _PROCESS_STATUS.with_name("clear_refs").write_text("5")
