"""`reidzoo benchmark`: plan a sweep, prepare its directory, and execute its runs here or through a launcher."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from reidzoo.config.merging import merge_settings
from reidzoo.config.overrides import nest_keys
from reidzoo.core.errors import ReidError, make_unknown_name_error
from reidzoo.core.plugins import list_loaded_plugins
from reidzoo.jobs.reporting import REPORT_FILES, require_report_directory
from reidzoo.jobs.sweeps import launchers
from reidzoo.jobs.sweeps.arguments import SweepArguments, parse_sweep_arguments
from reidzoo.jobs.sweeps.claims import CLAIMS, Claims, open_claims
from reidzoo.jobs.sweeps.directories import Status, SweepDirectory, compute_job_digest
from reidzoo.jobs.sweeps.grid import Combination
from reidzoo.jobs.sweeps.lock_scope import require_shared_locks
from reidzoo.jobs.sweeps.plan import Job, check_weight_files, plan_jobs
from reidzoo.jobs.sweeps.worker import PlannedRun, Worker
from reidzoo.runtime.console import log_to_console
from reidzoo.runtime.distributed import get_launched_process_count

log = logging.getLogger(__name__)


@log_to_console()
def benchmark(
    settings: Mapping[str, Any] | None = None,
    /,
    *,
    grid: Mapping[str, Sequence[Any]] | None = None,
    plan_only: bool = False,
    **keywords: Any,
) -> Path | None:
    """Train or evaluate every combination of settings, and write a report that compares them.

    Every combination is validated before any runs. One that cannot work, such as a text model on a dataset without
    captions, is skipped with its reason. A second call keeps finished runs, resumes unfinished ones, and moves a run
    whose settings, data, starting weights or code have changed to `replaced/`. Any number of processes can
    make the same call at once: each claims whole runs, and the last to finish writes the report.

    Args:
        settings: The settings of every run, as `train` takes them, with dotted or nested keys. These keys belong to
            the sweep: `output` is its directory, by default `runs/benchmark`; `sweep` is a built-in sweep's name or
            a sweep file's path; `baseline` is the label of the row that the others are compared with; `job` is
            "train" or "evaluate", and by default a run with `weights` is an evaluation; `shard="I/N"` takes only
            every Nth run, from index I; `launcher` is "local" for one worker per GPU, or "slurm" for a job array,
            with its options under `launcher.*`; and `plugins` is passed to `load_plugins`.
        grid: A list of values for each dotted key. Every combination is run, up to 10,000.
        plan_only: Whether to only validate the combinations and log the plan, without writing anything.
        **keywords: Further settings, which override `settings`.

    Returns:
        The path of the report's results.md, or None with `plan_only`, after submitting to Slurm, or if runs remain
            for other workers.

    Raises:
        ReidError: Before any run, if a setting is invalid or no combination can use it. After the report, if any
            run failed; the other runs are not affected.

    Example:
        ```python
        from reidzoo import benchmark

        grid = {"model": ["bot", "vit"], "seed": [0, 1, 2]}
        results = benchmark(grid=grid, dataset="demo", preset="small", output="runs/comparison")
        print(results.read_text())
        ```
    """
    if get_launched_process_count() > 1:
        raise ReidError(
            "benchmark trains each run in one process. Start it without torchrun, and with launcher=local to use "
            "every GPU. Or use torchrun for each `train`."
        )
    arguments = parse_sweep_arguments(merge_settings(nest_keys(settings or {}), nest_keys(keywords)), grid or {})
    jobs, skip_reasons = plan_jobs(arguments.combinations)
    labels = [job.combination.label for job in jobs]
    if arguments.required_baseline not in (None, *labels):
        raise make_unknown_name_error("baseline", arguments.required_baseline, labels)
    if arguments.launcher:
        launchers.require_importable_components(jobs)
    if plan_only:
        _inspect_directory(arguments, jobs, skip_reasons, needs_weights=True)
        return None

    all_runs = _list_planned_runs(jobs)
    worker, runs = _build_worker(arguments, all_runs, skip_reasons), all_runs[arguments.shard]
    slurm_options = arguments.launcher if isinstance(arguments.launcher, launchers.SlurmOptions) else None
    with open_claims(arguments.root) as claims, claims.lock:
        if slurm_options:
            require_shared_locks(arguments.root / CLAIMS)
        directory = _inspect_directory(arguments, jobs, skip_reasons, needs_weights=bool(arguments.launcher))
        _start_or_join_sweep(claims, directory, worker)
        names = [run.combination.name for run in runs]
        claims.clear_failures(names)
        pending_names = {name for name in names if not (claims.has_metrics(name) or claims.is_claimed(name))}

    if slurm_options:
        if pending_runs := [run for run in runs if run.combination.name in pending_names]:
            launchers.submit_job_array(worker, pending_runs, slurm_options)
            return None
    elif arguments.launcher and len(gpus := launchers.list_local_gpus(jobs)[: len(pending_names)]) > 1:
        launchers.run_local_workers(worker, runs, gpus)
    else:
        worker.execute_runs(runs, {job.combination.name: job for job in jobs})
    return worker.finish_sweep(runs)


def _inspect_directory(
    arguments: SweepArguments, jobs: Sequence[Job], skip_reasons: Mapping[str, str], needs_weights: bool
) -> SweepDirectory:
    """Log the status of each run and, if `needs_weights`, check the pretrained weights of those that must start."""
    require_report_directory(arguments.root)
    directory = SweepDirectory(arguments.root, jobs, skip_reasons)
    _log_plan(arguments.root, arguments.combinations, directory.statuses, skip_reasons)
    if needs_weights:
        statuses, new_statuses = directory.statuses, (Status.RUN, Status.CHANGED)
        check_weight_files([job for job in jobs[arguments.shard] if statuses[job.combination.name] in new_statuses])
    return directory


def _start_or_join_sweep(claims: Claims, directory: SweepDirectory, worker: Worker) -> None:
    if not claims.has_active_claim():
        # A report that is up to date stays, since the worker that wrote it may be reading it.
        is_finished = claims.has_plan(worker.plan_digest) and set(directory.statuses.values()) == {Status.DONE}
        with claims.replace_plan(worker.plan_digest):
            # First, so that a report on an interrupted sweep sees every planned run and no outdated result.
            directory.prepare_runs()
            for name in () if is_finished else reversed(REPORT_FILES):  # the page identifies the others as a report's
                (worker.root / name).unlink(missing_ok=True)
    elif not claims.has_plan(worker.plan_digest):
        raise ReidError(
            f"another benchmark is writing to {worker.root}, with other runs, settings, data or code. "
            "Repeat its command to share its runs, wait for it, or choose another output=."
        )


def _list_planned_runs(jobs: Sequence[Job]) -> list[PlannedRun]:
    runs, visualized_rows = [], set()
    for job in jobs:
        settings = job.combination.settings
        row_key = job.combination.label, str({**settings["dataset"], "trial": None})
        pictures = settings.get("pictures", row_key not in visualized_rows)  # by default, a row's first run only
        visualized_rows.add(row_key)
        runs.append(PlannedRun(job.combination, compute_job_digest(job), pictures))
    return runs


def _build_worker(arguments: SweepArguments, runs: Sequence[PlannedRun], skip_reasons: dict[str, str]) -> Worker:
    baseline = arguments.sweep.baseline
    row_labels = [combination.label for combination in arguments.combinations if combination.row_name == baseline]
    return Worker(
        root=arguments.root,
        plan_digest=hashlib.sha256("".join(run.digest for run in runs).encode()).hexdigest(),
        labels={run.combination.name: run.combination.label for run in runs},
        baseline_labels=[] if baseline is None else [baseline, *row_labels],
        skip_reasons=skip_reasons,
        pictures=arguments.pictures,
        plugins=list_loaded_plugins(),
    )


def _log_plan(
    root: Path, combinations: Sequence[Combination], statuses: Mapping[str, Status], skip_reasons: Mapping[str, str]
) -> None:
    lines = []
    for combination in combinations:
        name, reason = combination.name, skip_reasons.get(combination.name)
        line = f"  {statuses.get(name, 'skip'):<8}{combination.label} on {name.rpartition('/')[2]}"
        lines.append(f"{line}: {reason}" if reason else line)
    log.info("Plan, in %s:\n%s", root, "\n".join(lines))
