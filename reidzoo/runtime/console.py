"""Console output: log messages and progress bars on standard error."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tqdm import tqdm
from tqdm.std import TqdmDefaultWriteLock  # type: ignore[attr-defined]  # absent from the stubs

# Leave tqdm only its thread lock. Its process lock is a named semaphore, reported as leaked when a run is killed.
TqdmDefaultWriteLock.mp_lock = None


class _TqdmHandler(logging.Handler):
    """Print log records without breaking an active progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        message = ("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()
        with suppress(OSError):  # a signal that closes the pipe or terminal must not prevent the checkpoint
            tqdm.write(escape_control_characters(message), sys.stderr)


def escape_control_characters(text: str) -> str:
    """Escape control characters other than newline and tab, so that a file name cannot send terminal commands."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


def create_progress_bar(title: str, total: int, unit: str) -> tqdm:
    """Create a bar for `total` units. If standard error is not a terminal, it updates only every 30 seconds."""
    interval = 0.1 if sys.stderr.isatty() else 30
    timing: dict[str, Any] = {"mininterval": interval, "delay": interval, "disable": _is_nonzero_rank()}
    return tqdm(desc=title, total=total, unit=unit, unit_scale=True, leave=False, **timing)


def _is_nonzero_rank() -> bool:
    """Under torchrun, only rank 0 prints progress."""
    return "LOCAL_RANK" in os.environ and os.environ.get("RANK", "0") != "0"


@contextmanager
def log_to_console() -> Iterator[None]:
    """Print reidzoo's log on standard error within the block, unless the program has configured logging."""
    log = logging.getLogger("reidzoo")
    if log.hasHandlers():
        yield
        return
    handler, level, propagate = _TqdmHandler(), log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(level or (logging.ERROR if _is_nonzero_rank() else logging.INFO))
    log.propagate = False  # a library may give the root logger a handler meanwhile
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
