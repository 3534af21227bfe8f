"""Starting a sweep's workers: one process per local GPU, or one task of a Slurm job array per run."""

import logging
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from threading import Thread

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from reidzoo.config.schema import Node
from reidzoo.core.errors import ReidError, import_optional_module, make_unknown_name_error
from reidzoo.core.options import Options
from reidzoo.core.plugins import SCRIPT_MODULE
from reidzoo.jobs.sweeps.plan import Job
from reidzoo.jobs.sweeps.slurm_task import SlurmTask
from reidzoo.jobs.sweeps.worker import PlannedRun, Worker

log = logging.getLogger(__name__)

SLURM_FILES = "slurm"  # the sweep's subdirectory for submitit's scripts, pickles and logs


class LauncherOptions(Options):
    """The settings under `launcher`. They change no result."""

    name: str
    """`local` or `slurm`."""


class SlurmOptions(LauncherOptions):
    """The settings of `launcher=slurm`, which apply to each run. They have submitit's names."""

    partition: str | None = None
    """The partition, or several separated by commas. By default, the cluster's."""
    timeout_min: int = Field(default=240, ge=5)
    """The time limit in minutes. 90 seconds before it, the run saves a checkpoint and is requeued."""
    gpus_per_node: NonNegativeInt = 1
    """The number of GPUs to request. A run uses one, or the CPU with 0."""
    cpus_per_task: PositiveInt = 4
    """The number of CPUs."""
    mem_gb: PositiveFloat | None = None
    """The memory in gigabytes. By default, the partition's."""
    array_parallelism: PositiveInt = 256
    """The maximum number of runs at a time."""
    max_num_timeout: NonNegativeInt = 20
    """The maximum number of requeues at the time limit."""
    setup: list[str] = Field(default_factory=list)
    """Shell commands that the job runs first."""
    additional_parameters: dict[str, str | int | bool] = Field(default_factory=dict)
    """Other options of `sbatch` by their long names, such as `account`, `qos` or `constraint`."""


def parse_launcher(node: Node | None) -> LauncherOptions | None:
    """Validate the settings under `launcher`. Return None if the runs execute in this process."""
    if node in (None, {"name": None}):
        return None
    options_classes = {"local": LauncherOptions, "slurm": SlurmOptions}
    if "name" not in node:
        raise ReidError(f"launcher.{next(iter(node), 'name')} needs launcher=slurm.")
    if (name := str(node["name"])) not in options_classes:
        raise make_unknown_name_error("launcher", name, options_classes)
    return options_classes[name].parse(node, "launcher")


def require_importable_components(jobs: Sequence[Job]) -> None:
    """Raise `ReidError` if a job uses a component that a new process cannot import."""
    if any(SCRIPT_MODULE in job.code_digests for job in jobs):
        raise ReidError(
            "launcher= starts new processes, which cannot use a component that this script or notebook defines. "
            "Move it to a module, and add plugins=MODULE."
        )


def list_local_gpus(jobs: Sequence[Job]) -> list[str]:
    """List each usable GPU as a value of CUDA_VISIBLE_DEVICES, unless a job's `device` names the CPU or one GPU."""
    if any(job.config.device not in ("auto", "cuda") for job in jobs):
        return []
    gpu_count, visible_gpus = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible_gpus.split(",")[:gpu_count] if visible_gpus else list(map(str, range(gpu_count)))


def run_local_workers(worker: Worker, runs: Sequence[PlannedRun], gpus: Sequence[str]) -> None:
    """Execute `runs` in one new process for each of `gpus`. Raise `ReidError` if one of the processes dies."""
    # multiprocessing would run the caller's script again in each process.
    command = [sys.executable, "-P", "-c", f"from {__name__} import serve_local_worker; serve_local_worker()"]
    processes = []
    try:
        for gpu in gpus:
            environment = os.environ | {"CUDA_VISIBLE_DEVICES": gpu}
            processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, start_new_session=True))
        for process in processes:
            assert process.stdin
            pickle.dump((worker, runs), process.stdin)
            process.stdin.flush()
        statuses = {gpu: process.wait() for gpu, process in zip(gpus, processes, strict=True)}
    finally:
        for process in processes:
            process.terminate()  # after Ctrl-C, it saves a checkpoint and exits
        for process in processes:
            process.communicate()
    if failures := [
        f"the worker on GPU {gpu} exited with status {status}" for gpu, status in statuses.items() if status
    ]:
        raise ReidError(f"{', '.join(failures)}. Run the same command to finish the sweep.")


def serve_local_worker() -> None:
    """Execute the runs that `run_local_workers` writes to standard input, and stop if that process dies."""

    def terminate_at_end_of_input() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.kill(os.getpid(), signal.SIGTERM)

    worker, runs = pickle.load(sys.stdin.buffer)
    Thread(target=terminate_at_end_of_input, daemon=True).start()
    worker.execute_runs(runs)


def submit_job_array(worker: Worker, runs: Sequence[PlannedRun], options: SlurmOptions) -> None:
    """Submit one Slurm task for each of `runs`, with this process's environment and working directory."""
    submitit, directory = import_optional_module("submitit", "slurm"), worker.root / SLURM_FILES
    parameters = options.model_dump(include={"partition", "cpus_per_task", "array_parallelism", "setup"}) | {
        "job_name": "reidzoo",
        "time": options.timeout_min,
        "mem": options.mem_gb and f"{round(1024 * options.mem_gb)}M",
        "gpus_per_node": options.gpus_per_node or None,  # a cluster without GPUs rejects 0
        "stderr_to_stdout": True,
        "additional_parameters": {"requeue": True, "export": "ALL"} | options.additional_parameters,
    }
    try:
        executor = submitit.SlurmExecutor(directory, options.max_num_timeout)
        executor.update_parameters(**parameters)
        tasks = executor.submit_array([SlurmTask(pickle.dumps((worker, run))) for run in runs])
    except RuntimeError as error:  # there is no Slurm, or sbatch has rejected the job
        raise ReidError(f"cannot submit to Slurm: {str(error).strip()}") from None
    job_id = tasks[0].job_id.partition("_")[0]
    log.info("Submitted %s runs as Slurm job %s. Its logs are in %s.", len(runs), job_id, directory)
