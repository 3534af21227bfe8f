"""Callbacks that change what is trained: new labels before an epoch, and an auxiliary network."""

import signal
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.testing import assert_close

from reidzoo import ReidError, build_model, train
from reidzoo.core.registry import LOSSES
from reidzoo.core.term import LossTerm, TermOptions

from .helpers import (
    assert_equal_weights,
    call_after_steps,
    crash,
    read_logged_values,
    read_state,
    read_weights,
    send_signal,
)


@LOSSES.register("projects_and_records", TermOptions)
class RecordingTerm(LossTerm):
    """Has a parameter that the identity count does not size, and a submodule in eval mode."""

    batches = None

    def __init__(self, options, shapes, info):
        super().__init__(options, shapes, info)
        self.projection, self.frozen_norm = nn.Linear(self.width, 2), nn.BatchNorm1d(2).eval()

    def forward(self, outputs, batch):
        assert self.training and not self.frozen_norm.training
        self.batches.append(batch)
        return self.frozen_norm(self.projection(outputs[self.input])).square().mean()


@LOSSES.register("matches_teacher", TermOptions)
class DistillationTerm(LossTerm):
    def forward(self, outputs, batch):
        return mse_loss(outputs["embedding"], outputs["teacher.embedding"])


class RandomClustering:
    """Depends on the weights and on torch's generator. Epoch e has 6 - e identities, and drops every fourth row."""

    def on_train_epoch_start(self, state):
        features = state.extract_features()
        order = (features @ torch.randn(features.shape[1])).argsort()
        labels = 10 * (order.argsort() * (6 - state.epoch) // len(order))
        labels[state.epoch :: 4] = -1
        state.relabel(labels)


def test_relabel_rebuilds_the_sampler_and_label_sized_terms_only(tiny_run, monkeypatch):
    identities = np.repeat(np.arange(8), 8)
    merged = np.where(identities == 0, -1, 100 + identities // 2 * 3)  # four identities
    labels_by_epoch, states = {1: merged, 2: np.where(merged < 0, -1, 200 - merged)}, []

    def relabel_rows(state):
        assert state.table.identity.tolist() == identities.tolist()
        if state.epoch:
            state.relabel(labels_by_epoch[state.epoch])
            states.append(read_state())

    monkeypatch.setattr(RecordingTerm, "batches", batches := [])
    settings = tiny_run("bot", **{"losses.extra.name": "projects_and_records", "train.epochs": 3, "augment": {}})
    settings |= {f"augment.{name}": False for name in ("flip", "crop", "erase")} | {"sampler": "random"}
    train(settings, callbacks=[SimpleNamespace(on_train_epoch_start=relabel_rows)])
    states.append(read_state())

    assert [state.position.step for state in states] == [4, 7, 10]  # 64 rows, then 56
    images = {int(row): image for batch in batches[:4] for row, image in zip(batch.row, batch.images, strict=True)}
    for index, batch in enumerate(batches[4:]):
        rows = batch.row + 8
        expected = identities[rows] // 2 if index < 3 else 3 - identities[rows] // 2
        assert batch.identity.tolist() == expected.tolist()
        assert_close(batch.images, torch.stack([images[row] for row in rows.tolist()]))

    assert [state.tensors["modules.1.terms.0.weight"].shape[1] for state in states] == [8, 4, 4]
    tensors = states[-1].tensors
    step_counts = {
        tuple(tensor.shape): int(tensors[name.replace("exp_avg", "step")])
        for name, tensor in tensors.items()
        if name.endswith(".exp_avg")
    }
    dim = build_model(weights="run").num_features
    assert step_counts.pop((1, 4, dim)) == 3  # the classifier starts anew although its shape is unchanged
    assert (2, dim) in step_counts and set(step_counts.values()) == {10}


@pytest.mark.parametrize("name", ["bot", "resnet50_lml"])
def test_relabeled_run_resumes_exactly(name, tiny_run):
    settings = tiny_run(name, **{"train.epochs": 3, "train.batch_size": 8, "model.image_size": [32, 16]})
    train(settings | {"output": "uninterrupted"}, callbacks=[RandomClustering()])
    second_epoch_end = read_logged_values("uninterrupted", "step")[1]
    with pytest.raises(KeyboardInterrupt):
        train(settings, callbacks=[RandomClustering(), call_after_steps({2: send_signal(signal.SIGINT)})])
    with pytest.raises(ReidError, match="a callback relabeled the training set"):
        train(resume="run")
    with pytest.raises(KeyboardInterrupt):
        train(resume="run", callbacks=[RandomClustering(), call_after_steps({second_epoch_end + 1: crash})])
    expected = train(resume="run", callbacks=[RandomClustering()])
    assert_equal_weights("run", "uninterrupted", "state.safetensors")
    assert train(resume="run").mAP == expected.mAP  # a finished run needs no callback


@pytest.mark.parametrize(
    ("hook_name", "labels", "message"),
    [
        ("on_stage_start", np.arange(64), "Call it in on_train_epoch_start"),
        ("on_train_epoch_start", np.arange(63), r"each of the 64 rows.*\[63\]"),
        ("on_train_epoch_start", np.arange(64.0), "float64"),
        ("on_train_epoch_start", np.arange(64) - 2, "the label -2"),
        ("on_train_epoch_start", np.arange(64) % 2 - 1, "at least 2 identities"),
        ("on_train_epoch_start", np.arange(64) % 3, "needs 4 identities"),
    ],
)
def test_invalid_labels_raise_error(hook_name, labels, message, tiny_run):
    with pytest.raises(ReidError, match=message):
        train(tiny_run(), callbacks=[SimpleNamespace(**{hook_name: lambda state: state.relabel(labels)})])


def test_labels_that_the_sampler_rejects_lose_no_steps(tiny_run):
    callback = SimpleNamespace(on_train_epoch_start=lambda state: state.epoch and state.relabel(np.arange(64) % 3))
    with pytest.raises(ReidError, match=r"state\.relabel.*needs 4 identities"):
        train(tiny_run(**{"train.checkpoint_every": 100}), callbacks=[callback])
    assert (read_state().position.epoch, read_state().get_labels()) == (1, None)


def test_teacher_stays_frozen_and_is_not_in_the_model_file(tiny_run, tiny_model):
    teacher, modes = build_model("bot", **tiny_model("bot")).train(), []
    initial_state = deepcopy(teacher.state_dict())
    teacher.register_forward_pre_hook(lambda module, inputs: modes.append(module.neck.training))
    callback = SimpleNamespace(on_stage_start=lambda state: state.add_network("teacher", teacher))
    train(tiny_run("bot", **{"losses.distill.name": "matches_teacher"}), callbacks=[callback])
    assert modes == [False] * read_state().position.step
    assert all(loss > 0 for loss in read_logged_values("run", "losses/distill"))
    assert_close(teacher.state_dict(), initial_state, atol=0, rtol=0)
    assert all(parameter.grad is None for parameter in teacher.parameters())
    assert read_weights().keys() == initial_state.keys()


class MeanTeacher:
    def on_stage_start(self, state):
        self.teacher = deepcopy(state.model)
        state.add_network("teacher", self.teacher)

    def on_train_batch_end(self, state):
        for average, parameter in zip(self.teacher.parameters(), state.model.parameters(), strict=True):
            average.detach().lerp_(parameter.detach(), 0.1)


def test_moving_average_teacher_resumes_exactly(tiny_run):
    settings = tiny_run(**{"losses.distill.name": "matches_teacher"})
    train(settings | {"output": "uninterrupted"}, callbacks=[MeanTeacher()])
    train(settings | {"train.max_steps": 4}, callbacks=[MeanTeacher()])
    with pytest.raises(ReidError, match="a callback added the network 'teacher'"):
        train(resume="run", train={"max_steps": None})
    train(resume="run", train={"max_steps": None}, callbacks=[MeanTeacher()])
    assert_equal_weights("run", "uninterrupted", "state.safetensors")


def test_auxiliary_network_that_shares_modules_with_the_model_is_rejected(tiny_run):
    callback = SimpleNamespace(on_stage_start=lambda state: state.add_network("teacher", state.model))
    with pytest.raises(ReidError, match="shares modules"):
        train(tiny_run(), callbacks=[callback])
