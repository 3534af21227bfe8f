"""A sweep's worker: it claims and executes runs, and writes the report if it is the last to finish."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reidzoo.config.effects import SCORE_EFFECTS, is_under
from reidzoo.core.errors import ReidError
from reidzoo.core.plugins import load_plugins
from reidzoo.jobs.evaluation import evaluate_model
from reidzoo.jobs.reporting import report
from reidzoo.jobs.sweeps.claims import open_claims
from reidzoo.jobs.sweeps.directories import compute_job_digest
from reidzoo.jobs.sweeps.grid import Combination
from reidzoo.jobs.sweeps.plan import Job, plan_jobs
from reidzoo.jobs.training import train
from reidzoo.runtime.console import log_to_console
from reidzoo.runtime.devices import Runtime
from reidzoo.runtime.run_files import STATE

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlannedRun:
    """A job without its dataset and config, which can be sent to another process.

    Attributes:
        combination: Its directory and settings.
        digest: The result of `compute_job_digest`.
        pictures: Whether it draws visualizations.
    """

    combination: Combination
    digest: str
    pictures: bool


@dataclass(frozen=True)
class Worker:
    """What every worker of a sweep has in common. A launcher pickles it.

    Attributes:
        root: The sweep's directory, whose run directories are prepared.
        plan_digest: Identifies the plan that they are prepared for.
        labels: The row of each run of the whole sweep, by its name.
        baseline_labels: The first of these rows that has a finished run is the report's baseline.
        skip_reasons: Why each other combination cannot run, by its name.
        pictures: Whether the report includes visualizations.
        plugins: The result of `list_loaded_plugins`.
    """

    root: Path
    plan_digest: str
    labels: dict[str, str]
    baseline_labels: list[str]
    skip_reasons: dict[str, str]
    pictures: bool
    plugins: list[str]

    @log_to_console()
    def execute_runs(self, runs: Sequence[PlannedRun], jobs: Mapping[str, Job] | None = None) -> None:
        """Execute each of `runs` that has not finished or failed, and that no other worker has claimed.

        Args:
            runs: The runs to choose from.
            jobs: Their jobs by name, in the process that planned them. Any other process plans each run again.
        """
        load_plugins(self.plugins)
        runs_by_name = {run.combination.name: run for run in runs}
        pending_names = list(runs_by_name)
        with open_claims(self.root) as claims:
            while pending_names:
                with claims.claim_next_run(self.plan_digest, pending_names) as name:
                    if name is None:
                        break
                    log.info("Run %s of %s: %s", list(self.labels).index(name) + 1, len(self.labels), name)
                    try:
                        run = runs_by_name[name]
                        _execute_job(jobs[name] if jobs else _plan_again(run), self.root / name, run.pictures)
                    except Exception as error:  # the other runs may still succeed
                        message = f"{name} failed: {error if isinstance(error, ReidError) else repr(error)}"
                        log.warning("%s", message)
                        claims.record_failure(name, message)

    @log_to_console()
    def finish_sweep(self, runs: Sequence[PlannedRun]) -> Path | None:
        """Write the report if every run of the sweep has finished or failed, and return the path of its results.md.

        Raises:
            ReidError: One of `runs` has failed, or the sweep is over and any run has.
        """
        results = None
        with open_claims(self.root) as claims, claims.lock:
            claims.require_plan(self.plan_digest)
            failures = claims.read_failures(self.labels)
            finished_names = set(filter(claims.has_metrics, self.labels))
            if claims.has_active_claim() or self.labels.keys() - finished_names - failures.keys():
                counts = len(finished_names), len(self.labels)
                log.info("%s of %s runs have finished. The last worker writes the report.", *counts)
                failures = claims.read_failures(run.combination.name for run in runs)
            elif finished_names:
                finished_labels = {self.labels[name] for name in finished_names}
                baseline = next(filter(finished_labels.__contains__, self.baseline_labels), None)
                reasons = self.skip_reasons.items()
                skips = [f"{name} was skipped: {reason}" for name, reason in reasons if not (self.root / name).exists()]
                results = report(self.root, baseline, pictures=self.pictures, failures=[*failures.values(), *skips])
        if failures:
            summary = f"{len(failures)} of {len(self.labels)} runs failed. Run the same command to retry them."
            raise ReidError("\n".join([summary, *failures.values()]))
        return results


def _plan_again(run: PlannedRun) -> Job:
    (job,), _ = plan_jobs([run.combination])
    if compute_job_digest(job) != run.digest:
        raise ReidError("its recipe, code, data or starting weights have changed since the sweep was launched.")
    return job


def _execute_job(job: Job, directory: Path, pictures: bool) -> None:
    settings: dict[str, Any] = job.combination.settings | {"pictures": pictures}
    if not job.combination.training:
        settings["output"] = directory
    elif (directory / STATE).exists():
        # With their defaults, which must replace the stored values too.
        scoring = job.effects.select(SCORE_EFFECTS).items()
        settings |= {key: value for key, value in scoring if not is_under(key, "train.datasets", "test.datasets")}
        settings |= {"test.datasets": job.config.test.datasets, "resume": directory}
    else:  # a resumed run keeps its stored value, so one that predates this setting keeps its optimizer state
        settings |= {"train": {"keep_optimizer_state": False} | settings.get("train", {}), "output": directory}
    Runtime.choose(job.config.device).reset_peak_memory()
    (train if job.combination.training else evaluate_model)(settings)
