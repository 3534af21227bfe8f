"""Matching a sweep's jobs with the runs that exist. A run is identified by its settings, data, files and code."""

import hashlib
import json
import os
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from enum import StrEnum, auto
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from reidzoo.config.components import parse_stored_config
from reidzoo.config.effects import SCORE_EFFECTS, WEIGHT_EFFECTS, SettingEffects
from reidzoo.core.options import Effect
from reidzoo.jobs.provenance import list_plugin_digests
from reidzoo.jobs.stored_runs import describe_location, read_stored_settings
from reidzoo.jobs.sweeps.digest_records import recover_settings
from reidzoo.jobs.sweeps.plan import Job
from reidzoo.runtime.files import acquire_lock, read_json, write_json
from reidzoo.runtime.run_files import FORMAT, METRICS, RECORD, REPLACED, STATE, SWEEP, read_record
from reidzoo.zoo.starting_weights import find_equal_statistics, find_equivalent_keys


class Status(StrEnum):
    """What a sweep does for a job, as its plan prints it."""

    RUN = auto()
    RESUME = auto()
    RESCORE = auto()  # the trained model is kept, and evaluated again
    DONE = auto()
    CHANGED = auto()  # its directory holds another run, which moves to `replaced/`


class SweepDirectory:
    """The output directory of a sweep, as it is before `prepare_runs` changes it.

    Args:
        root: The directory.
        jobs: The jobs that can run.
        skipped_names: The directories of the skipped combinations, which stay as they are.

    Attributes:
        statuses: The status of each job, by its directory relative to `root`.
    """

    def __init__(self, root: Path, jobs: Sequence[Job], skipped_names: Collection[str]) -> None:
        self._root, self._jobs = root, {job.combination.name: job for job in jobs}
        planned = {root / name for name in (*self._jobs, *skipped_names)}
        self._unplanned = [file.parent for file in sorted(root.rglob(SWEEP)) if file.parent not in planned]
        self._reused: dict[str, Path] = {}
        self.statuses: dict[str, Status] = {}

        # A job's label can change while its settings do not, so a run under another name may match.
        unclaimed = [_StoredRun(directory) for directory in self._unplanned if _has_started(directory)]
        for name, job in self._jobs.items():
            in_directory = [_StoredRun(root / name)] if _has_started(root / name) else []
            self.statuses[name] = Status.CHANGED if in_directory else Status.RUN
            for run in (*in_directory, *unclaimed):
                if status := run.find_status(job):
                    self.statuses[name], self._reused[name] = status, run.directory
                    unclaimed = [other for other in unclaimed if other is not run]
                    break

    def prepare_runs(self) -> None:
        """Give each job its directory, with the run that it reuses, and move any other run there to `replaced/`."""
        for name, job in self._jobs.items():
            directory, reused = self._root / name, self._reused.get(name)
            if reused != directory:
                if _has_started(directory):
                    candidates = (self._root / REPLACED / f"{name}-{number}" for number in count(1))
                    _move_directory(directory, next(path for path in candidates if not path.exists()))
                _delete_if_unstarted(directory)
                if reused:
                    _move_directory(reused, directory)
            directory.mkdir(parents=True, exist_ok=True)
            if self.statuses[name] is Status.RESCORE:
                (directory / METRICS).unlink()  # before sweep.json claims the new settings
            write_json(directory / SWEEP, _build_record(job))
        for directory in self._unplanned:  # a report would list an earlier plan's as missing forever
            _delete_if_unstarted(directory)


def compute_job_digest(job: Job) -> str:
    """Return a digest of a job's directory, row and inputs, which is equal for all workers that plan it."""
    record = _build_record(job) | {"config": job.effects.select(WEIGHT_EFFECTS | SCORE_EFFECTS)}
    return hashlib.sha256(json.dumps([job.combination.name, record]).encode()).hexdigest()


def _build_record(job: Job) -> dict[str, Any]:
    combination = job.combination
    return {
        "format": FORMAT,
        "label": combination.label,
        "place": combination.row_index,
        "training": combination.training,
        "config": job.config.model_dump(mode="json"),
        "files": job.file_digests.hex(),
        "code": job.code_digests,
        "test_content": job.further_digests,
        **job.data_digests,
    }


class _StoredRun:
    """A run that has started, with its sweep.json."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._record: dict[str, Any] = {}
        with suppress(ValueError):  # a run without a readable record matches no job
            record = read_json(directory / SWEEP)
            if "digest" in record and "stored_settings" not in record:
                record["stored_settings"] = read_stored_settings(directory)
            self._record = record

    def find_status(self, job: Job) -> Status | None:
        """Return how `job` can reuse this run, or None if it cannot."""
        try:
            equivalent_keys = find_equivalent_keys(self._starting_digests, job.starting_digests)
            effects = self._find_effects(job, equivalent_keys)
            stored_model = self._record.get("config", {}).get("model", {})
            equivalent_keys |= find_equal_statistics(stored_model, job.config.model, equivalent_keys)
            if not (effects and _has_equal_settings(effects, job, WEIGHT_EFFECTS, equivalent_keys)):
                return None
            if not self._has_equal_inputs(job):
                return None
        except (OSError, ValueError, LookupError):  # a damaged record
            return None
        has_state = (self.directory / STATE).exists()
        has_equal_tests = self._record.get("test_content", []) == job.further_digests
        has_equal_scoring = has_equal_tests and _has_equal_settings(effects, job, SCORE_EFFECTS)
        if not (self.directory / METRICS).exists():
            return Status.RESUME if has_state else Status.RUN
        return Status.DONE if has_equal_scoring else Status.RESCORE if has_state else None

    @cached_property
    def _effects(self) -> SettingEffects:
        return SettingEffects(parse_stored_config(self._record["config"]), self._record["training"])

    @cached_property
    def _starting_digests(self) -> dict[str, str]:
        return read_record(self.directory).get("starting_files", {})

    def _find_effects(self, job: Job, equivalent_keys: set[str]) -> SettingEffects | None:
        """Return the settings that the run was planned with, or None if its job type or starting files differ."""
        record, training = self._record, job.combination.training
        if "digest" in record:
            planned, fingerprints = job.config.model_dump(mode="json"), job.data_digests["fingerprints"]
            settings = recover_settings(record, planned, training, fingerprints, job.file_digests)
            return SettingEffects(parse_stored_config(settings), training) if settings else None
        has_equivalent_files = equivalent_keys and equivalent_keys == set(job.starting_digests)
        has_equal_files = record["files"] == job.file_digests.hex() or has_equivalent_files
        return self._effects if record["training"] == training and has_equal_files else None

    def _has_equal_inputs(self, job: Job) -> bool:
        record = self._record
        if "content" in record:
            pairs = (record, job.data_digests), (record["code"], job.code_digests)
            return all(stored.get(key, value) == value for stored, planned in pairs for key, value in planned.items())
        # Release 0.5.0 recorded only file names, which identify neither a plugin's code nor custom data.
        if list_plugin_digests(job.code_digests):
            return False
        if not job.dataset.is_custom:
            return True
        location = describe_location(job.config.dataset | {"root": job.dataset.root})
        modification_time = max(map(os.path.getmtime, job.dataset.list_image_paths()))
        is_unmodified = modification_time <= (self.directory / RECORD).stat().st_mtime
        return is_unmodified and location == describe_location(record["stored_settings"]["dataset"])


def _has_equal_settings(
    stored: SettingEffects, job: Job, effects: Collection[Effect], ignored_keys: Collection[str] = ()
) -> bool:
    """The order counts too, since it is that of the stages, augmentations and loss terms."""
    stored_items, planned_items = (
        [item for item in settings.select(effects).items() if item[0] not in ignored_keys]
        for settings in (stored, job.effects)
    )
    return stored_items == planned_items


def _has_started(directory: Path) -> bool:
    planning_files = (SWEEP, f".{SWEEP}.writing", ".lock")  # a kill during `write_json` leaves the second
    return directory.is_dir() and any(entry.name not in planning_files for entry in directory.iterdir())


def _delete_if_unstarted(directory: Path) -> None:
    if directory.is_dir() and not _has_started(directory):
        shutil.rmtree(directory)


def _move_directory(source: Path, destination: Path) -> None:
    with acquire_lock(source / ".lock", f"another run is writing to {source}. Wait for it, or choose another output=."):
        pass  # Windows cannot rename a directory with an open file
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.rename(destination)
