"""A lock for objects that are shared between threads and passed to child processes."""

import os
from itertools import count
from threading import RLock
from typing import Any
from weakref import WeakValueDictionary

_LOCKS: "WeakValueDictionary[int, ForkSafeLock]" = WeakValueDictionary()
_LOCK_IDS, _REGISTRY_LOCK = count(), RLock()
_ACQUIRED_FOR_FORK: "list[ForkSafeLock]" = []


class ForkSafeLock:
    """A reentrant lock that pickles as a new lock. `fork` waits for it, so a child sees no partial update.

    Lock order: a thread that holds one may acquire only locks that were created before it.
    """

    def __init__(self) -> None:
        self._lock = RLock()
        with _REGISTRY_LOCK:
            _LOCKS[next(_LOCK_IDS)] = self

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_exception: object) -> None:
        self._lock.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return ForkSafeLock, ()


def _acquire_all_locks() -> None:
    _REGISTRY_LOCK.acquire()
    for lock in reversed(list(_LOCKS.values())):
        lock.__enter__()
        _ACQUIRED_FOR_FORK.append(lock)


def _release_all_locks() -> None:
    while _ACQUIRED_FOR_FORK:
        _ACQUIRED_FOR_FORK.pop().__exit__()
    _REGISTRY_LOCK.release()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(
        before=_acquire_all_locks, after_in_parent=_release_all_locks, after_in_child=_release_all_locks
    )
