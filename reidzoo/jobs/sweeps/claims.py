"""Coordinating the workers that share a sweep's directory.

A claim is a file lock that a worker holds while it executes a run. The operating system releases it when the worker
dies, so claims need no timeout. Their files are created, tested and deleted only under the sweep's lock.
"""

import hashlib
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from reidzoo.core.errors import ReidError
from reidzoo.jobs.sweeps.lock_scope import guard_local_locks
from reidzoo.runtime.files import read_text, write_text
from reidzoo.runtime.run_files import METRICS

CLAIMS = ".claims"


@contextmanager
def open_claims(root: Path) -> Iterator["Claims"]:
    """Create the sweep directory `root`, and yield its claims if its file system can enforce them."""
    (root / CLAIMS).mkdir(parents=True, exist_ok=True)
    with guard_local_locks(root / CLAIMS):
        yield Claims(root)


class Claims:
    """The plan, the claims and the failures of the sweep in `root`. A run's name is its relative directory.

    Attributes:
        lock: The sweep's reentrant lock. The caller of any method but `claim_next_run` and `record_failure` holds it.
    """

    def __init__(self, root: Path) -> None:
        self._root, self._directory = root, root / CLAIMS
        self._plan_file, self._failure_directory = self._directory / "plan", self._directory / "failures"
        self.lock = FileLock(root / ".sweep.lock")

    def has_plan(self, plan_digest: str) -> bool:
        """Return whether the run directories are prepared for the plan with this digest."""
        return self._plan_file.exists() and read_text(self._plan_file) == plan_digest

    def require_plan(self, plan_digest: str) -> None:
        """Raise `ReidError` unless `has_plan(plan_digest)`."""
        if not self.has_plan(plan_digest):
            raise ReidError(f"a later benchmark with other settings uses {self._root}. Choose another output=.")

    @contextmanager
    def replace_plan(self, plan_digest: str) -> Iterator[None]:
        """Record the plan after the block prepares its run directories. Until then, no worker can claim a run."""
        if not self.has_plan(plan_digest):
            shutil.rmtree(self._failure_directory, ignore_errors=True)
        self._plan_file.unlink(missing_ok=True)
        yield
        self._failure_directory.mkdir(exist_ok=True)
        write_text(self._plan_file, plan_digest)

    def has_active_claim(self) -> bool:
        """Return whether any worker is executing a run."""
        return any(map(_is_locked, list(self._directory.glob("*.lock"))))

    def is_claimed(self, name: str) -> bool:
        """Return whether a worker is executing the run."""
        return (path := self._get_claim_file(name)).exists() and _is_locked(path)

    def has_metrics(self, name: str) -> bool:
        """Return whether the run has finished. It lists the directory, as NFS caches the absence of a file."""
        return (directory := self._root / name).is_dir() and directory / METRICS in directory.iterdir()

    @contextmanager
    def claim_next_run(self, plan_digest: str, pending_names: list[str]) -> Iterator[str | None]:
        """Claim a run for the duration of the block, and yield its name, or None if there is none to claim.

        Args:
            plan_digest: The plan that the names belong to.
            pending_names: The candidates. The claimed run, and any found to have finished or failed, are removed.
        """
        with self.lock:
            self.require_plan(plan_digest)
            name, claim = next(self._iter_available_runs(pending_names), (None, None))
        try:
            yield name
        finally:
            if claim:
                with self.lock:
                    _delete_claim(claim)

    def record_failure(self, name: str, message: str) -> None:
        """Store why a run failed, which keeps workers from claiming it. The caller holds its claim."""
        write_text(self._get_failure_file(name), message)

    def read_failures(self, names: Iterable[str]) -> dict[str, str]:
        """Return the message of each of the runs that has failed."""
        files = set(self._failure_directory.iterdir())
        return {name: read_text(file) for name in names if (file := self._get_failure_file(name)) in files}

    def clear_failures(self, names: Iterable[str]) -> None:
        """Let workers claim the runs again."""
        for name in self.read_failures(names):
            self._get_failure_file(name).unlink()

    def _iter_available_runs(self, pending_names: list[str]) -> Iterator[tuple[str, FileLock]]:
        for name in self._sort_by_last_claim(pending_names):
            claim = FileLock(self._get_claim_file(name))
            try:
                claim.acquire(timeout=0)
            except Timeout:
                continue
            pending_names.remove(name)
            if self.has_metrics(name) or self.read_failures([name]):
                _delete_claim(claim)
            else:
                Path(claim.lock_file).touch()
                yield name, claim

    def _sort_by_last_claim(self, names: Sequence[str]) -> list[str]:
        """A killed worker leaves its claim's file. That run goes last, since it may kill each worker that takes it."""
        claim_times = {file.stem: file.stat().st_mtime for file in self._directory.glob("*.lock")}
        return sorted(names, key=lambda name: claim_times.get(_hash_name(name), 0))

    def _get_claim_file(self, name: str) -> Path:
        return self._directory / f"{_hash_name(name)}.lock"

    def _get_failure_file(self, name: str) -> Path:
        return self._failure_directory / _hash_name(name)


def _hash_name(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:32]


def _is_locked(path: Path) -> bool:
    with suppress(Timeout), FileLock(path, timeout=0):
        return False
    return True


def _delete_claim(claim: FileLock) -> None:
    claim.release()
    Path(claim.lock_file).unlink(missing_ok=True)
