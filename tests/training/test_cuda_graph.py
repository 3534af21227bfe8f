"""Steps that are replayed as a CUDA graph or compiled, against eager steps.

Unmarked tests use `graph_simulator` on the CPU. Those marked `cuda` use a GPU, or with REHEARSE_CUDA=1 the simulator.
"""

import os
import signal
from collections import defaultdict
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from reidzoo import train
from reidzoo.core.registry import LOSSES, SAMPLERS
from reidzoo.core.term import LossTerm, TermOptions
from reidzoo.runtime import cuda_graph
from reidzoo.runtime.cuda_graph import WARMUP_CALL_COUNT, declares_cuda_graph_support
from reidzoo.training import acceleration, optimization
from reidzoo.training.step import TrainingStep

from .graph_simulator import OperatorRecorder, SimulatedGraph, list_tensors, simulate_graph_device
from .helpers import (
    DISTINCT_MODELS,
    WIDER_OSNETS,
    assert_equal_weights,
    build_job_parts,
    call_after_steps,
    read_log,
    read_logged_values,
    read_weights,
    send_signal,
)

EAGER_MODELS = ["galm", "gna_rnn"]  # their shapes depend on the captions
CAPTURED_MODELS = sorted(set(DISTINCT_MODELS) - set(EAGER_MODELS))
CHANGING_SCHEDULE = {"name": "cosine", "every": "step"}
cuda = pytest.mark.cuda


@LOSSES.register("graph_test_term", TermOptions)
class ConfigurableTerm(LossTerm):
    """Scales the mean square of its input by `get_scale()`, which tests replace."""

    supports_cuda_graph = True
    epoch = 0

    def get_scale(self):
        return 1 + self.epoch

    def forward(self, outputs, batch):
        return outputs[self.input].square().mean() * self.get_scale()


@SAMPLERS.register("graph_test_sampler")
class RecordingSampler:
    supports_cuda_graph = True
    calls = None

    def __init__(self, options, table, batch_size):
        self.row_count, self.batch_size = len(table), batch_size

    def epoch(self, generator):
        return list(generator.permutation(self.row_count).reshape(-1, self.batch_size))

    def on_step(self, outputs, batch):
        self.calls.append((outputs["embedding"], batch.row))


@pytest.fixture
def graph_run(request, tiny_run, monkeypatch):
    """Build settings for a run with graphs. `graph_run.replays` lists the graph of every replay."""
    has_gpu = request.node.get_closest_marker("cuda") and not os.environ.get("REHEARSE_CUDA")
    if has_gpu:
        torch.use_deterministic_algorithms(True, warn_only=True)
    else:
        simulate_graph_device(monkeypatch)

    def build_settings(name, **overrides):
        hardware = {"device": "cuda", "precision": "auto"} if has_gpu else {}
        common = {"train.cuda_graph": "auto", "train.loggers": [], "train.checkpoint_every": 100}
        return tiny_run(name, **hardware | common | {"schedule": CHANGING_SCHEDULE} | overrides)

    graph_class = torch.cuda.CUDAGraph if has_gpu else SimulatedGraph
    build_settings.replays, replay = [], graph_class.replay
    monkeypatch.setattr(graph_class, "replay", lambda graph: (build_settings.replays.append(id(graph)), replay(graph)))
    yield build_settings
    if has_gpu:
        torch.use_deterministic_algorithms(False)


def assert_replay_matches_eager(graph_run, settings, callbacks=()):
    train(settings | {"output": "eager", "train.cuda_graph": False}, callbacks=callbacks)
    assert not graph_run.replays
    replayed_learning_rates = set()

    def record_learning_rate(state):
        if graph_run.replays:
            replayed_learning_rates.add(state.learning_rate)

    recorder = SimpleNamespace(on_train_batch_end=record_learning_rate)
    train(settings | {"output": "replayed"}, callbacks=[*callbacks, recorder])
    assert len(graph_run.replays) >= 3 and len(replayed_learning_rates) >= 3
    assert_equal_weights("replayed", "eager")
    assert read_log("replayed") == read_log("eager")


def describe_calls(calls, inputs):
    """Describe each operator by its scalars, its shapes, and the addresses of the tensors that outlive the step."""
    local_addresses = {tensor.untyped_storage().data_ptr() for tensor in list_tensors(vars(inputs))}

    def describe_tensor(tensor):
        address = tensor.untyped_storage().data_ptr()
        return f"{tensor.dtype} {tensor.shape} {tensor.stride()} {'' if address in local_addresses else address}"

    trace = []
    for operator, arguments, result in calls:
        is_constant = operator is torch.ops.aten.lift_fresh.default
        trace.append((operator, tree_map_only(torch.Tensor, str if is_constant else describe_tensor, arguments)))
        addresses = {tensor.untyped_storage().data_ptr() for tensor in list_tensors(result)}
        argument_addresses = {tensor.untyped_storage().data_ptr() for tensor in list_tensors(arguments)}
        local_addresses |= addresses if is_constant else addresses - argument_addresses
    return trace


def record_traces(settings, monkeypatch):
    """For each capturable stage, trace the second step of its first epoch and the first step of its second."""
    monkeypatch.setattr(cuda_graph, "WARMUP_CALL_COUNT", 10**6)  # so that every step runs its Python code
    records, progress, run_step = defaultdict(list), SimpleNamespace(), TrainingStep.run_step

    def start_epoch(state):
        progress.epoch, progress.batch = state.epoch, 0

    def run_traced_step(step, inputs):
        progress.batch += 1
        if not step.graphed_step or (progress.epoch, progress.batch) not in ((0, 2), (1, 1)):
            return run_step(step, inputs)
        with OperatorRecorder() as recorder:
            result = run_step(step, inputs)
        trace = describe_calls(recorder.calls, inputs)
        records[step.stage.name].append(SimpleNamespace(trace=trace, rows=inputs.rows, lr=step.learning_rate))
        return result

    monkeypatch.setattr(TrainingStep, "run_step", run_traced_step)
    train(settings, callbacks=[SimpleNamespace(on_train_epoch_start=start_epoch)])
    return records


@pytest.mark.parametrize("name", CAPTURED_MODELS)
def test_batches_in_different_epochs_have_identical_traces(name, graph_run, monkeypatch):
    settings = graph_run(name, preset="paper", **{"train.epochs": None, "dataset.identities": 4})
    if name == "vit":  # the settings and terms that no recipe uses
        settings |= {"optimizer.clip_norm": 1, "optimizer.layer_decay": 0.8, "train.ema_decay": 0.9}
        settings |= {f"losses.{term}.name": term for term in ("arcface", "cosface", "circle", "supervised_contrastive")}
    for stage_name in build_job_parts(settings)[0].stages:
        settings |= {f"stages.{stage_name}.epochs": 2, f"stages.{stage_name}.only_if_pretrained": False}
    records = record_traces(settings, monkeypatch)
    assert "main" in records
    for first, second in records.values():
        assert first.lr != second.lr and not torch.equal(first.rows, second.rows)
        operator_names = " ".join({str(operator) for operator, _ in first.trace})
        assert all(part in operator_names for part in ("index_select", "backward", "_fused_"))
        assert first.trace == second.trace


@pytest.mark.parametrize("defect", ["python_scalar", "rebound_tensor", "float_learning_rate"])
def test_traces_differ_for_a_step_that_cannot_be_replayed(defect, graph_run, monkeypatch):
    def rebind_scale(term):
        term.history = [*getattr(term, "history", []), getattr(term, "history", [torch.ones(())])[-1] + 1]
        return term.history[-1]

    settings = graph_run("bot", **{"losses.extra.name": "graph_test_term", "train.max_steps": 5})
    if defect == "python_scalar":
        monkeypatch.setattr(ConfigurableTerm, "get_scale", lambda term: float(np.random.default_rng().random()))
    elif defect == "rebound_tensor":
        monkeypatch.setattr(ConfigurableTerm, "get_scale", rebind_scale)
    else:
        monkeypatch.setattr(optimization, "cuda_graph", SimpleNamespace(is_graph_device=lambda device: False))
    first, second = record_traces(settings, monkeypatch)["main"]
    assert [operator for operator, _ in first.trace] == [operator for operator, _ in second.trace]
    assert first.trace != second.trace


def test_recorder_rejects_reading_a_tensor():
    with OperatorRecorder(), pytest.raises(AssertionError, match="would synchronize"):
        torch.ones(2).sum().item()


@pytest.mark.parametrize("name", [*WIDER_OSNETS, *EAGER_MODELS])
def test_declarations_of_the_untraced_models(name, tiny_run):
    assert declares_cuda_graph_support(build_job_parts(tiny_run(name))[2]) == (name in WIDER_OSNETS)


@pytest.mark.parametrize(
    ("name", "epoch_count"),
    [("gltt", 2), ("dual_path", 1), *(pytest.param(name, 4, marks=cuda) for name in CAPTURED_MODELS)],
)
def test_replay_matches_eager_across_learning_rate_changes(name, epoch_count, graph_run):
    assert_replay_matches_eager(graph_run, graph_run(name, **{"train.epochs": epoch_count}))


@cuda
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("optimizer", ["sgd", "adam", "amsgrad"])
def test_replay_matches_eager_with_each_optimizer(optimizer, precision, graph_run):
    options = {"name": optimizer, "lr": 1e-3, "clip": 0.1, "bias_lr_factor": 2}
    settings = graph_run("bot", optimizer=options, precision=precision, **{"train.epochs": 6})
    assert_replay_matches_eager(graph_run, settings)


both_devices = pytest.mark.parametrize("hardware", ["simulator", pytest.param("gpu", marks=cuda)])


@both_devices
def test_replay_matches_eager_with_a_sampler_hook_and_images_that_do_not_fit(hardware, graph_run, monkeypatch):
    monkeypatch.setattr(acceleration, "get_max_image_bytes", lambda device: 1000)
    monkeypatch.setattr(RecordingSampler, "calls", calls := [])
    assert_replay_matches_eager(graph_run, graph_run("bot", sampler="graph_test_sampler"))
    assert len(calls) == 16
    assert_close(calls[8:], calls[:8], atol=0, rtol=0)


@both_devices
def test_graph_is_captured_again_after_an_epoch_hook(hardware, graph_run, monkeypatch):
    def set_epoch(term, state):
        term.epoch = state.epoch

    monkeypatch.setattr(ConfigurableTerm, "on_epoch_start", set_epoch, raising=False)
    settings = graph_run("bot", **{"losses.extra.name": "graph_test_term", "train.epochs": 3})
    assert_replay_matches_eager(graph_run, settings)


@both_devices
def test_replay_matches_eager_with_relabeling_and_a_teacher(hardware, graph_run):
    def relabel_rows(state):
        if state.epoch == 1:
            state.relabel(np.where(state.table.identity < 6, 5 - state.table.identity, -1))

    callback = SimpleNamespace(
        on_stage_start=lambda state: state.add_network("teacher", deepcopy(state.model)),
        on_train_epoch_start=relabel_rows,
    )
    overrides = {"train.epochs": 4, "train.ema_decay": 0.9, "optimizer.clip_norm": 1, "optimizer.layer_decay": 0.8}
    assert_replay_matches_eager(graph_run, graph_run("bot", **overrides), [callback])


@both_devices
def test_resumed_run_with_graphs_matches_uninterrupted_run(hardware, graph_run):
    settings = graph_run("gltt", **{"train.epochs": 3})
    train(settings | {"output": "uninterrupted"})
    with pytest.raises(KeyboardInterrupt):
        train(settings, callbacks=[call_after_steps({5: send_signal(signal.SIGINT)})])
    graph_run.replays.clear()
    train(resume="run")
    assert graph_run.replays
    assert_equal_weights("run", "uninterrupted")


@both_devices
@pytest.mark.parametrize(
    ("name", "overrides", "component"),
    [
        ("galm", {}, "model=galm"),
        ("bot", {"sampler": "ids"}, "sampler=ids"),
        ("bot", {"losses.lml": {"name": "large_margin", "input": "features"}}, "losses.lml"),
        ("bot", {"optimizer": "lion"}, "optimizer=lion"),
        ("agw", {"sampler": "identity"}, "model=agw with sampler=identity"),
    ],
)
def test_undeclared_component_runs_eagerly_with_warning(hardware, name, overrides, component, graph_run, caplog):
    train(graph_run(name, **overrides, **{"train.cuda_graph": True, "train.max_steps": WARMUP_CALL_COUNT + 1}))
    assert f"supports_cuda_graph is not declared by {component}" in caplog.text
    assert not graph_run.replays


def test_activation_checkpointing_runs_eagerly_with_warning(graph_run, caplog):
    overrides = {"train.activation_checkpointing": True, "train.max_steps": WARMUP_CALL_COUNT + 1}
    train(graph_run("bot", **overrides, **{"train.cuda_graph": True}))
    assert "turns off train.cuda_graph" in caplog.text
    assert not graph_run.replays


def test_subclass_does_not_inherit_the_declaration():
    class Parent:
        supports_cuda_graph = True

    class Child(Parent):
        pass

    def function():
        pass

    disabled, enabled = Parent(), Child()
    disabled.supports_cuda_graph, enabled.supports_cuda_graph = False, True
    components = [Parent(), Child(), disabled, enabled, function, object()]
    assert list(map(declares_cuda_graph_support, components)) == [True, False, False, True, False, False]


@cuda
def test_compiled_step_matches_eager_step(graph_run):
    settings = graph_run("gltt", precision="fp32", optimizer={"name": "sgd", "lr": 1e-3}, **{"model.drop_path": 0})
    train(settings | {"output": "eager", "train.cuda_graph": False})
    # The simulator cannot record compiled kernels.
    train(settings | {"output": "compiled", "train.compile": True, "train.cuda_graph": settings["device"] == "cuda"})
    assert read_logged_values("compiled", "loss") == pytest.approx(read_logged_values("eager", "loss"), rel=1e-3)
    assert_close(read_weights("compiled"), read_weights("eager"), atol=1e-3, rtol=1e-3)
