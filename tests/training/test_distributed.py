"""Training on two processes. One test starts them with `torchrun`; the others fork them, which is faster."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from reidzoo import ReidError, build_dataset, train
from reidzoo.config.recipes import read_recipe
from reidzoo.datasets.split_file import write_split
from reidzoo.jobs.preparation import build_job_config
from reidzoo.runtime.devices import Runtime
from reidzoo.runtime.distributed import World
from reidzoo.training.stages import plan_stages

from .helpers import assert_equal_weights, build_job_parts, read_json, read_state, start_process

TIMEOUT_SECONDS = 240
# The processes get different hash seeds, and the tables have text identities.
TORCHRUN_WORKER = """
import json, os, sys
if "PYTHONHASHSEED" not in os.environ:
    os.environ["PYTHONHASHSEED"] = str(1 + int(os.environ["RANK"]))
    os.execv(sys.executable, [sys.executable, *sys.argv])
from reidzoo import train
for settings in json.loads(sys.argv[1]):
    train(settings)
"""
# Each process is the only one of its node. A job's "failure" is a signal, or else an exception, on rank 1 at a step.
FORKED_WORKER = """
import os
from copy import deepcopy
from pathlib import Path
import torch
from reidzoo import train
os.environ.update(environment)

class RelabelAndFail:
    def on_stage_start(self, state):
        state.add_network("teacher", deepcopy(state.model))

    def on_train_epoch_start(self, state):
        order = state.extract_features()[:, 0].argsort().argsort()
        labels = order % (4 + state.epoch)
        labels[::5] = -1
        state.relabel(labels if state.rank == 0 else order)

    def on_train_batch_end(self, state):
        if state.rank == 1 and state.step == failure_step:
            os.kill(os.getpid(), failure_signal) if failure_signal else 1 / 0

for settings in jobs:
    failure_step, failure_signal = settings.pop("failure", (None, None))
    try:
        train(settings, callbacks=[RelabelAndFail()] if settings.pop("relabel", False) else [])
    except (Exception, SystemExit) as error:
        with Path(f"errors{environment['RANK']}.txt").open("a") as file:
            print(repr(error), file=file)
"""
# Without random draws in the step, one process and two must agree.
DETERMINISTIC_SETTINGS = {
    "bot": {"train.activation_checkpointing": True, "optimizer.clip_norm": 1},
    "gltt": {"model.drop_path": 0},
    "gle": {"model.dropout": 0},
    "resnet50_lml": {"rerank": "ker"},
    "gna_rnn": {"model.dropout": 0},
    "dual_path": {"model.dropout": 0, "model.position_shift": False, "losses.ranking.negatives": "all"},
    "galm": {"model.pose": "template"},
}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_with_torchrun(jobs):
    Path("worker.py").write_text(TORCHRUN_WORKER)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={find_free_port()}", "worker.py", json.dumps(jobs)]
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONHASHSEED"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            stderr = launcher.communicate(timeout=TIMEOUT_SECONDS)[1]
        finally:
            launcher.terminate()  # unlike SIGKILL, this lets it stop its workers
    assert launcher.returncode == 0, stderr


def run_on_two_nodes(jobs):
    """Return each rank's exit code, and the errors that its jobs raised."""
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port()), "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    processes = []
    for rank in range(2):
        Path(f"errors{rank}.txt").write_text("")
        processes.append(start_process(FORKED_WORKER, {"environment": common | {"RANK": str(rank)}, "jobs": jobs}))
    try:
        for process in processes:
            process.join(TIMEOUT_SECONDS)
        exit_codes = [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()
    return exit_codes, [Path(f"errors{rank}.txt").read_text().splitlines() for rank in range(2)]


def build_one_step_settings(name, tiny_run):
    """After one step of SGD, its momentum buffers equal the gradients."""
    demo = build_dataset("demo", identities=8, shots=2, task=read_recipe(name).task or "person")
    write_split(path := Path(f"{name}.csv"), demo)
    augmentations = build_job_config({"model": {"name": name}, "preset": "small"})[0].augment
    return tiny_run(name, dataset={"name": "table", "root": str(path)}, output=name) | {
        **DETERMINISTIC_SETTINGS[name],
        "augment": dict.fromkeys(augmentations, False),
        "optimizer": {"name": "sgd", "lr": 1e-4},
        "train.max_steps": 1,
        "train.epochs": 3,
        "train.loggers": [],
        "test.batch_size": 8,
    }


def assert_matches_single_process(settings):
    name = settings["output"]
    expected_record = train(settings | {"output": f"{name}-single"}).to_dict()
    actual, expected = read_state(name).tensors, read_state(f"{name}-single").tensors
    gradient_keys = [key for key in expected if key.endswith("momentum_buffer")]
    actual_gradient, expected_gradient = (
        torch.cat([tensors[key].flatten() for key in gradient_keys]) for tensors in (actual, expected)
    )
    assert (actual_gradient - expected_gradient).norm() < 2e-3 * expected_gradient.norm(), name
    for key in (key for key in expected if key.startswith("modules.")):
        assert_close(actual[key], expected[key], atol=1e-3, rtol=1e-3)
    record = read_json(f"{name}/metrics.json")
    assert (record["mAP"], record["rank1"]) == pytest.approx(
        (expected_record["mAP"], expected_record["rank1"]), abs=2e-3
    )
    assert read_json(f"{name}/run.json")["processes"] == 2


def test_torchrun_matches_a_single_process(tiny_run):
    jobs = [build_one_step_settings(name, tiny_run) for name in ("gltt", "dual_path")]
    run_with_torchrun(jobs)
    for settings in jobs:
        assert_matches_single_process(settings)


def test_two_nodes_match_a_single_process(tiny_run):
    jobs = [build_one_step_settings(name, tiny_run) for name in ("bot", "gle", "resnet50_lml", "gna_rnn", "galm")]
    assert run_on_two_nodes(jobs) == ([0, 0], [[], []])
    for settings in jobs:
        assert_matches_single_process(settings)


def test_relabeled_run_resumes_exactly_after_failures_on_one_process(tiny_run):
    overrides = {"train.epochs": 3, "train.validation": 2, "train.batch_size": 8, "model.image_size": [32, 16]}
    overrides |= {"train.ema_decay": 0.9, "train.deterministic": True, "optimizer": {"name": "lamb", "clip_norm": 1}}
    settings = tiny_run("resnet50_lml", relabel=True, **overrides)
    jobs = [settings | {"output": "uninterrupted"}, settings | {"failure": (6, signal.SIGKILL)}]
    exit_codes, errors = run_on_two_nodes(jobs)
    assert (exit_codes[1], len(errors[0])) == (-signal.SIGKILL, 1)
    assert not Path("run/metrics.json").exists()

    resume = {"resume": "run", "relabel": True}
    exit_codes, errors = run_on_two_nodes(
        [resume | {"failure": (7, None)}, resume | {"failure": (10, signal.SIGTERM)}, resume]
    )
    assert "a callback failed on another process" in errors[0][0] and "ZeroDivisionError" in errors[1][0]
    assert errors[0][1:] == errors[1][1:] == ["SystemExit(143)"]
    assert_equal_weights("run", "uninterrupted", "state.safetensors")
    assert set(read_state().get_labels()) == set(range(-1, 4))  # those of rank 0


def test_batch_that_cannot_be_sharded_by_identity_raises_error(tiny_run):
    config, dataset, model = build_job_parts(tiny_run("bot"))
    with pytest.raises(ReidError, match=r"4 groups of 4 rows.*train\.batch_size=24"):
        plan_stages(config, model, dataset, Runtime(torch.device("cpu"), "fp32", World(0, 3)))
