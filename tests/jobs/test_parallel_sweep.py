"""Several workers share one sweep. Set SWEEP_RUNS=12 in the environment for a longer trial of the kill test."""

import csv
import errno
import json
import os
import pickle
import random
import signal
import sys
import time
from collections import defaultdict
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import pytest

from reidzoo import ReidError, benchmark, train
from reidzoo.jobs.sweeps import launchers, lock_scope
from reidzoo.training.trainer import Trainer

from ..training.helpers import assert_equal_weights, read_json, read_state, start_process

SETTINGS = {
    "model": {"name": "bot", "backbone": "test_resnet", "pretrained": False, "image_size": [32, 16]},
    "dataset": {"name": "demo", "identities": 8, "shots": 2},
    "train": {"batch_size": 16, "epochs": 2, "max_steps": 2, "loggers": []},
    "precision": "fp32",
    "pictures": False,
    "output": "out",
}
RUN_COUNT = int(os.environ.get("SWEEP_RUNS", 4))
# Each step appends to one file, which shows who trained which run without relying on any lock.
WORKER_PROGRAM = """
import os
from reidzoo import benchmark
from reidzoo.jobs import reporting
from reidzoo.reports import tables
from reidzoo.runtime.devices import Runtime
from reidzoo.training.trainer import Trainer
train_batch = Trainer.train_batch
def record_step(trainer, *arguments, train_batch=train_batch, os=os):
    with open("events", "a") as file:
        file.write(f"{os.getpid()} {trainer.config.seed}\\n")
    return train_batch(trainer, *arguments)
Trainer.train_batch = record_step
reporting.build_charts = lambda *_: []
tables.count_gigaflops = Runtime.reset_peak_memory = lambda _: None
benchmark(settings, grid=grid)
"""


@pytest.fixture(autouse=True)
def skip_slow_steps(monkeypatch):
    monkeypatch.setattr("reidzoo.jobs.reporting.build_charts", lambda *_: [], raising=False)
    monkeypatch.setattr("reidzoo.reports.tables.count_gigaflops", lambda _: None)
    monkeypatch.setattr("reidzoo.runtime.devices.Runtime.reset_peak_memory", lambda _: None)


def run_sweep(seeds=(0, 1), **overrides):
    return benchmark(SETTINGS, grid={"seed": seeds}, **overrides)


def list_finished_seeds():
    return sorted(int(path.parent.name.rpartition("seed")[2]) for path in Path("out/bot").glob("*/metrics.json"))


def read_scores(directory):
    return [
        (row["seeds"], row["mAP"]) for row in csv.DictReader(Path(directory, "results.csv").read_text().splitlines())
    ]


def call_before_steps(monkeypatch, action):
    train_batch = Trainer.train_batch
    monkeypatch.setattr(Trainer, "train_batch", lambda *arguments: (action(arguments[0]), train_batch(*arguments))[1])


def test_killed_workers_give_the_result_of_one_process_and_never_share_a_run():
    settings = SETTINGS | {"train": SETTINGS["train"] | {"max_steps": 6, "checkpoint_minutes": 1e-9}}
    grid, generator, events = {"seed": list(range(RUN_COUNT))}, random.Random(0), Path("events")
    benchmark(settings, grid=grid, output="expected")
    events.touch()

    def start_worker():
        return start_process(WORKER_PROGRAM, {"settings": settings, "grid": grid})

    workers, kill_count, next_kill_line = [start_worker() for _ in range(4)], 0, 2
    while living_workers := [worker for worker in workers if worker.is_alive()]:
        time.sleep(generator.uniform(0, 0.2))
        if (line_count := len(events.read_text().splitlines())) >= next_kill_line:
            victim = generator.choice(living_workers)
            with events.open("a") as file:
                file.write(f"{victim.pid} killed\n")
            victim.kill()
            victim.join()
            workers.append(start_worker())
            kill_count, next_kill_line = kill_count + 1, line_count + generator.randint(2, 8)
    assert {worker.exitcode for worker in workers} == {0, -signal.SIGKILL}

    killed_pids, pids_by_seed = set(), defaultdict(list)
    for pid, event in map(str.split, events.read_text().splitlines()):
        if event == "killed":
            killed_pids.add(pid)
        else:
            assert set(pids_by_seed[event]) - {pid} <= killed_pids
            pids_by_seed[event].append(pid)
    assert all(len(list(groupby(pids))) == len(set(pids)) for pids in pids_by_seed.values())
    assert read_scores("out") == read_scores("expected")
    for seed in grid["seed"]:
        actual, expected = (f"{root}/bot/demo-seed{seed}" for root in ("out", "expected"))
        assert_equal_weights(actual, expected)
        for key in ("cmc", "mAP", "mINP"):
            assert read_json(f"{actual}/metrics.json")[key] == read_json(f"{expected}/metrics.json")[key]
    assert not Path("out/replaced").exists()
    print(f"{kill_count} kills; workers per run: {[len(set(pids)) for pids in pids_by_seed.values()]}")


def test_shards_are_disjoint_and_the_last_reports_the_failures_of_all(monkeypatch):
    attempts = []

    def fail_for_seed_2(trainer):
        if trainer.config.seed == 2:
            attempts.append(2)
            raise RuntimeError("injected failure")

    call_before_steps(monkeypatch, fail_for_seed_2)
    with pytest.raises(ReidError, match="1 of 3 runs failed"):
        run_sweep([0, 1, 2], shard="0/2")
    assert (list_finished_seeds(), Path("out/results.md").exists()) == ([0], False)
    with pytest.raises(ReidError, match="1 of 3 runs failed"):
        run_sweep([0, 1, 2], shard="1/2")
    assert (list_finished_seeds(), attempts) == ([0, 1], [2])
    assert "injected failure" in Path("out/results.md").read_text()


def test_second_worker_skips_a_claimed_run_and_cannot_change_the_plan(monkeypatch):
    results = []

    def start_other_commands(trainer):
        if (trainer.config.seed, trainer.position.step) == (0, 0):
            with pytest.raises(ReidError, match="another benchmark is writing"):
                run_sweep(optimizer={"lr": 0.1})
            results.extend([run_sweep(launcher="local"), list_finished_seeds()])

    call_before_steps(monkeypatch, start_other_commands)
    assert run_sweep().exists()
    assert (results, read_scores("out")[0][0]) == ([None, [1]], "2")


def test_finished_run_drops_its_optimizer_state_and_cannot_be_extended():
    def count_optimizer_tensors(root):
        return sum(key.startswith("optimizer.") for key in read_state(f"{root}/bot/demo-seed0").tensors)

    run_sweep([0])
    with pytest.raises(ReidError, match="dropped its optimizer state"):
        train(resume="out/bot/demo-seed0", train={"max_steps": 3})
    assert (count_optimizer_tensors("out"), list_finished_seeds()) == (0, [0])

    run_sweep([0], output="kept", train={"keep_optimizer_state": True})
    config_file = Path("kept/bot/demo-seed0/config.yaml")  # without the setting, as release 0.5.0 stored it
    config_file.write_text(config_file.read_text().replace("  keep_optimizer_state: true\n", ""))
    assert "keep_optimizer_state" not in config_file.read_text()
    for root in ("out", "kept"):
        run_sweep([0], output=root, test={"flip": True})
    assert count_optimizer_tensors("kept") > 0
    assert read_scores("out") == read_scores("kept")
    assert not Path("out/replaced").exists()


def test_scoring_setting_that_selects_the_epoch_gives_the_result_of_a_fresh_sweep():
    overrides = {"train": {"validation": 3}, "test": {"metric": "dot"}}
    run_sweep([0], train=overrides["train"])
    run_sweep([0], **overrides)
    run_sweep([0], **overrides, output="fresh")
    actual, expected, first = (
        read_json(f"{name}/metrics.json")["chosen"]
        for name in ("out/bot/demo-seed0", "fresh/bot/demo-seed0", "out/replaced/bot/demo-seed0-1")
    )
    assert actual == expected != first


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"shard": "2/2"}, "INDEX from 0"),
        ({"shard": 1}, "INDEX/COUNT"),
        ({"launcher": "slrum"}, "Did you mean 'slurm'"),
        ({"launcher.partition": "gpu"}, "needs launcher=slurm"),
        ({"launcher": "slurm", "launcher.timeout": 5}, "Did you mean 'timeout_min'"),
        ({"resume": "auto"}, "Remove resume="),
    ],
)
def test_invalid_sweep_argument_raises_error(overrides, message):
    with pytest.raises(ReidError, match=message):
        run_sweep(**overrides)


@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("limitation", ["localflock", "does not support flock"])
def test_file_system_without_shared_locks_serves_one_machine(limitation, monkeypatch):
    def raise_not_implemented(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    if limitation == "localflock":
        device = Path().stat().st_dev
        Path("mountinfo").write_text(f"1 0 {os.major(device)}:{os.minor(device)} / /a rw - lustre b rw,localflock\n")
        monkeypatch.setattr(lock_scope, "_MOUNT_TABLE", Path("mountinfo"))
    else:
        monkeypatch.setattr("fcntl.flock", raise_not_implemented)
    with pytest.raises(ReidError, match=f"cannot share out, because .*{limitation}"):
        run_sweep([0], launcher="slurm")
    with lock_scope.guard_local_locks(Path("out/.claims")), monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "second.example")
        with pytest.raises(ReidError, match="is using it"):
            run_sweep([0])
    assert run_sweep([0]).exists()


def test_local_launcher_starts_one_worker_per_visible_gpu(monkeypatch):
    def start_worker(command, env, **_):
        path = Path(f"gpu{env['CUDA_VISIBLE_DEVICES']}")

        def wait():
            worker, runs = pickle.loads(path.read_bytes())
            worker.execute_runs(runs)
            return 0

        file = path.open("wb")
        return SimpleNamespace(stdin=file, wait=wait, terminate=lambda: None, communicate=file.close)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setattr(launchers, "torch", SimpleNamespace(cuda=SimpleNamespace(device_count=lambda: 2)))
    monkeypatch.setattr(launchers, "subprocess", SimpleNamespace(Popen=start_worker, PIPE=None))
    assert run_sweep(launcher="local").exists()
    assert sorted(path.name for path in Path().glob("gpu*")) == ["gpu3", "gpu5"]


@pytest.fixture
def slurm(monkeypatch):
    """Provide an `sbatch` that accepts any job, and restore the signal handlers that a task replaces."""
    pytest.importorskip("submitit")
    Path("bin").mkdir()
    for name in ("sbatch", "srun"):
        Path("bin", name).write_text("#!/bin/sh\necho Submitted batch job 7\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()))
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR2)}
    yield lambda index: pickle.loads(Path(f"out/slurm/7_{index}_submitted.pkl").read_bytes()).function
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_slurm_task_saves_before_it_is_requeued(slurm, monkeypatch):
    options = {"partition": "gpu", "timeout_min": 30, "mem_gb": 1.5, "array_parallelism": 1}
    assert run_sweep(launcher={"name": "slurm", "additional_parameters": {"qos": "low"}, **options}) is None
    flags = {"--partition=gpu", "--time=30", "--mem=1536M", "--array=0-1%1", "--qos=low", "--gpus-per-node=1"}
    assert flags | {"--requeue", "--export=ALL"} <= set(Path("out/slurm/7_submission.sh").read_text().split())

    def send_signal(trainer):
        if trainer.position.step == 0:
            signal.raise_signal(signal.SIGTERM if trainer.config.seed else signal.SIGUSR2)

    call_before_steps(monkeypatch, send_signal)
    signal.signal(signal.SIGUSR2, lambda *_: sys.exit("requeued"))
    signal.signal(signal.SIGTERM, lambda *_: None)
    with pytest.raises(SystemExit, match="requeued"):
        slurm(0)()
    assert read_state("out/bot/demo-seed0").position.step == 1
    signal.signal(signal.SIGTERM, lambda *_: None)
    slurm(1)()
    assert len(read_json("out/bot/demo-seed1/run.json")["resumed"]) == 1
    assert not Path("out/results.md").exists()
    slurm(0).checkpoint().result()
    assert read_scores("out")[0][0] == "2"


def test_queued_slurm_task_rejects_a_changed_recipe_or_plan(slurm):
    recipe = {"extends": "bot", "optimizer": {"lr": 0.1}}
    Path("recipe.yaml").write_text(json.dumps(recipe))
    run_sweep(launcher="slurm", model=SETTINGS["model"] | {"name": "recipe.yaml"})
    task = slurm(0)
    Path("recipe.yaml").write_text(json.dumps(recipe | {"optimizer": {"lr": 0.2}}))
    with pytest.raises(ReidError, match="changed since the sweep was launched"):
        task()
    run_sweep(launcher="slurm")
    with pytest.raises(ReidError, match="a later benchmark"):
        task()
