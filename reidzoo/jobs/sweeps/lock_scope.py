"""Detecting a file system whose locks work within one machine only, and keeping other machines off it."""

import errno
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from filelock import FileLock, Timeout

from reidzoo.core.errors import ReidError

_MOUNT_TABLE = Path("/proc/self/mountinfo")
_LOCAL_LOCK_OPTIONS = ("localflock", "nolock", "local_lock=flock", "local_lock=all")  # of Lustre and NFS
_HINT = "Choose an output= on a file system with flock across machines."


def find_lock_limitation(directory: Path) -> str | None:
    """Return why file locks in `directory` are known not to work across machines, or None.

    Raises:
        ReidError: They do not work at all.
    """
    try:
        with suppress(Timeout), FileLock(directory / "probe", timeout=0, fallback_to_soft=False):
            pass
    except OSError as error:
        if error.errno != errno.ENOSYS:
            raise ReidError(f"cannot lock a file in {directory}: {error.strerror}. {_HINT}") from None
        # filelock then uses marker files, and deletes a killed process's marker only on that process's machine.
        return "it does not support flock"
    options = _read_mount_options(directory)
    return next((f"it is mounted with {option}" for option in _LOCAL_LOCK_OPTIONS if option in options), None)


def require_shared_locks(directory: Path) -> None:
    """Raise `ReidError` if file locks in `directory` are known not to work across machines."""
    if limitation := find_lock_limitation(directory):
        raise ReidError(f"several machines cannot share {directory.parent}, because {limitation}. {_HINT}")


@contextmanager
def guard_local_locks(directory: Path) -> Iterator[None]:
    """If locks in `directory` work within one machine only, raise `ReidError` when another machine is in this block."""
    if not (limitation := find_lock_limitation(directory)):
        yield
        return
    # Each process registers before it checks, so of two that start together at least one detects the other.
    registration = directory / f"{socket.gethostname()}.{uuid4().hex}.host"
    registration.touch()
    try:
        for file in directory.glob("*.host"):
            if (host := file.name.rsplit(".", 2)[0]) != socket.gethostname():
                raise ReidError(
                    f"several machines cannot share {directory.parent}, because {limitation}, and {host} is using it. "
                    f"{_HINT} If no worker is running on {host}, delete {directory / host}.*.host."
                )
        yield
    finally:
        registration.unlink(missing_ok=True)


def _read_mount_options(directory: Path) -> list[str]:
    if not _MOUNT_TABLE.exists():
        return []
    device = directory.stat().st_dev
    device_number = f"{os.major(device)}:{os.minor(device)}"
    mounts = (line.split() for line in _MOUNT_TABLE.read_text(errors="replace").splitlines())
    return [option for fields in mounts if fields[2] == device_number for option in fields[-1].split(",")]
