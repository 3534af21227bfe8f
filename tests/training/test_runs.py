"""`train` from settings to a finished run directory."""

import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from filelock import FileLock
from torch.testing import assert_close

from reidzoo import ReidError, build_dataset, build_model, evaluate_model, list_models, train
from reidzoo.core.registry import LOSSES, SAMPLERS
from reidzoo.core.term import LossTerm, TermOptions
from reidzoo.training.step import TrainingStep

from .helpers import (
    DISTINCT_MODELS,
    WIDER_OSNETS,
    assert_equal_weights,
    call_after_steps,
    read_json,
    read_state,
    read_weights,
    send_signal,
)

ONE_STEP = {"train.max_steps": 1}


@LOSSES.register("nan_in_second_epoch", TermOptions)
class NanInSecondEpoch(LossTerm):
    def on_epoch_start(self, state):
        self.factor = torch.nan if state.epoch else 0.0

    def forward(self, outputs, batch):
        return outputs[self.input].sum() * self.factor


@SAMPLERS.register("reads_features")
class FeatureReadingSampler:
    calls = None

    def __init__(self, options, table, batch_size):
        self.batch_size = batch_size

    def epoch(self, generator):
        return [np.arange(self.batch_size)]

    def on_epoch_start(self, state):
        self.calls.append((state.stage, state.epoch, state.features.shape, state.centres.shape))


@pytest.fixture
def custom_table():
    demo = build_dataset("demo", identities=8, shots=2)
    lines = [f"{shutil.copy(path, '.')},{Path(path).name[:4]},{Path(path).name[5:7]}" for path in demo.train.source]
    Path("table.csv").write_text("\n".join(["path,identity,camera", *lines]))
    return {"name": "table", "root": "table.csv"}


def assert_checkpoint_reproduces_metrics(metrics, settings):
    record = read_json("run/metrics.json")
    assert (record["mAP"], record["checkpoint"], record["variant"][:9]) == (metrics.mAP, "last", "synthetic")
    hardware = {key: settings[key] for key in ("device", "precision")}
    assert evaluate_model(weights="run", dataset=settings["dataset"], **hardware).mAP == pytest.approx(metrics.mAP)


@pytest.mark.parametrize("name", DISTINCT_MODELS)
def test_every_model_resumes_exactly_evaluates_and_fine_tunes(name, tiny_run):
    """One test, so that the checks share their runs. The signals come in the first stage and in the last."""
    dataset = {"name": "demo", "identities": 4, "shots": 2}
    overrides = {"train.batch_size": 8, "train.epochs": 3, "train.max_steps": 4, "train.checkpoint_every": 100}
    settings = tiny_run(name, dataset=dataset, **overrides)
    train(settings | {"output": "uninterrupted"})
    late_step = read_state("uninterrupted").position.step - 1
    callbacks = [call_after_steps({2: send_signal(signal.SIGINT), late_step: send_signal(signal.SIGTERM)})]
    with pytest.raises(KeyboardInterrupt):
        train(settings, callbacks=callbacks)
    assert read_state().position.step == 2
    with pytest.raises(SystemExit, match="143"):
        train(resume="run", callbacks=callbacks)
    assert read_state().position.step == late_step
    metrics = train(resume="run")
    assert_equal_weights("run", "uninterrupted")
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert_checkpoint_reproduces_metrics(metrics, settings)

    train(
        settings | ONE_STEP | {"weights": "run", "output": "tuned", "dataset": dataset | {"identities": 5, "seed": 1}}
    )
    assert build_model(weights="tuned").trained_on.identities == 5


@pytest.mark.parametrize("name", WIDER_OSNETS)
def test_wider_osnets_train(name, tiny_run):
    settings = tiny_run(name, **ONE_STEP, **{"dataset.identities": 4, "model.image_size": [32, 16]})
    assert train(settings).mAP == read_json("run/metrics.json")["mAP"]


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("name", list_models())
def test_every_model_trains_on_a_gpu(name, tiny_run):
    settings = tiny_run(name, device="cuda", precision="auto")
    assert_checkpoint_reproduces_metrics(train(settings), settings)


def test_run_record_has_the_seed_and_versions(tiny_run):
    train(tiny_run(seed=np.int64(3), **ONE_STEP))
    record = read_json("run/run.json")
    assert record["seed"] == 3
    assert torch.__version__.startswith(record["versions"]["torch"])


def test_training_improves_map_on_unseen_identities(tiny_run):
    settings = tiny_run("bot", dataset={"name": "demo", "identities": 32, "shots": 2}, **{"model.image_size": [32, 16]})
    del settings["train.epochs"], settings["train.batch_size"]
    untrained = evaluate_model(settings | {"output": "untrained"})
    options = {"epochs": 20, "batch_size": 32, "checkpoint_every": 20}
    trained = train(settings, train=options, optimizer={"lr": 3e-3}, augment={"erase": False, "crop": False})
    assert untrained.mAP < 0.15
    assert trained.mAP > 0.3


def test_frozen_submodule_is_unchanged_and_term_keeps_its_weights_across_stages(tiny_run):
    train(tiny_run("bot", output="initial", **ONE_STEP))
    stages = {"main": {"freeze": ["backbone"]}, "late": {"epochs": 12, "freeze": ["backbone", "neck"]}}
    stages["late"]["losses"] = {"id": {"name": "cross_entropy", "input": "neck"}}
    train(tiny_run("bot", weights="initial", stages=stages, **ONE_STEP))
    before, after, state = read_weights("initial"), read_weights(), read_state().tensors
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {f"neck.{name}" for name in ("weight", "running_mean", "running_var", "num_batches_tracked")}
    assert torch.equal(state["modules.1.terms.0.weight"], state["modules.2.terms.0.weight"])
    assert not after["neck.bias"].any()


def test_sampler_can_read_features_each_epoch(tiny_run, monkeypatch):
    monkeypatch.setattr(FeatureReadingSampler, "calls", calls := [])
    train(tiny_run("bot", **{"sampler.name": "reads_features"}))
    dim = build_model(weights="run").num_features
    assert calls == [("main", epoch, (64, dim), (8, dim)) for epoch in range(2)]


def test_nan_loss_stops_the_run_and_keeps_the_checkpoint(tiny_run):
    train(tiny_run(output="expected", sampler={"name": "random"}, **{"train.max_steps": 4}))
    with pytest.raises(ReidError, match=r"'bad' became nan at step 5\. The last good checkpoint is intact"):
        train(tiny_run(sampler={"name": "random"}, **{"losses.bad.name": "nan_in_second_epoch"}))
    assert_close(read_weights(), read_weights("expected"))
    assert not Path("run/metrics.json").exists()


def test_weights_corrupted_by_the_last_update_are_not_saved(tiny_run):
    with pytest.raises(ReidError, match="weights became NaN or infinite by step 1"):
        train(tiny_run(**{"optimizer.lr": 1e300}, **ONE_STEP))
    assert not Path("run/model.safetensors").exists()


def test_checkpoint_is_not_replaced_by_finite_weights_whose_features_overflow(tiny_run):
    def corrupt_statistics(state):
        if state.epoch:  # only inference reads the running mean
            state.model.neck.running_mean.fill_(1e36)

    with pytest.raises(ReidError, match=r"features became NaN or infinite.*last good checkpoint"):
        train(tiny_run("bot"), callbacks=[SimpleNamespace(on_train_batch_end=corrupt_statistics)])
    assert read_weights()["neck.running_mean"].abs().max() < 1e3


def test_results_are_never_overwritten(tiny_run):
    train(tiny_run())
    before = {path: path.read_bytes() for path in Path("run").glob("*.*")}
    with pytest.raises(ReidError, match="resume=run"):
        train(tiny_run())
    with pytest.raises(ReidError, match="already holds"):
        evaluate_model(tiny_run(weights="run"))
    with pytest.raises(ReidError, match=r"cannot change stages\.main\.optimizer\.lr"):
        train(resume="run", optimizer={"lr": 1})
    with pytest.raises(ReidError, match="past its new end"):
        train(resume="run", train={"epochs": 1})
    with FileLock("run/.lock"), pytest.raises(ReidError, match="another run is writing"):
        train(resume="run")
    assert {path: path.read_bytes() for path in before if path.exists()} == before

    Path("run/state.safetensors").unlink()
    with pytest.raises(ReidError, match="cannot resume"):
        train(resume="run")
    assert Path("run/metrics.json").exists()


def test_files_of_another_program_are_not_overwritten(tiny_run):
    Path("run.json").write_text("[]")
    with pytest.raises(ReidError, match=r"already holds run\.json"):
        train(tiny_run(output="."))


def test_out_of_memory_raises_error_with_hint(tiny_run, monkeypatch):
    def raise_out_of_memory(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(TrainingStep, "run_step", raise_out_of_memory)
    with pytest.raises(ReidError, match=r"activation_checkpointing.* lower train\.batch_size"):
        train(tiny_run())


def test_original_command_can_resume_the_run(tiny_run):
    overrides = {"losses.ctr": False, "losses.id.name": "cross_entropy", "losses.id.input": "neck"}
    expected = train(settings := tiny_run(**overrides, **ONE_STEP))
    for _ in range(2):
        assert train(settings, resume="run").mAP == expected.mAP
    assert len(read_json("run/run.json")["resumed"]) == 2


def test_resume_keeps_the_normalization_of_the_initial_weights(tiny_run):
    train(tiny_run(output="initial", **{"model.mean": [0.1, 0.2, 0.3]}, **ONE_STEP))
    train(tiny_run(weights="initial", **ONE_STEP))
    shutil.rmtree("initial")
    train(resume="run", train={"max_steps": 2})
    assert build_model(weights="run").preprocessing.mean == (0.1, 0.2, 0.3)


def test_corrupt_image_stops_the_run_which_can_start_again(tiny_run, custom_table):
    path = Path(build_dataset(**custom_table).train.source[0])
    content = path.read_bytes()
    path.write_bytes(content[:300])
    settings = tiny_run(dataset=custom_table, sampler="random", **{"train.epochs": 1})
    with pytest.raises(ReidError, match=f"cannot read .*{path.name}"):
        train(settings)
    path.write_bytes(content)
    assert train(settings).queries == 8


def test_resume_rejects_changed_data(tiny_run, custom_table):
    train(tiny_run(dataset=custom_table, **ONE_STEP))
    Path("table.csv").write_text(Path("table.csv").read_text().replace(",c1", ",c9"))
    with pytest.raises(ReidError, match="have changed since the run began"):
        train(resume="run")


def test_fine_tuning_accepts_other_identities_and_cameras(tiny_run, custom_table):
    train(tiny_run(output="initial", dataset={"name": "demo", "identities": 8, "shots": 2, "seed": 1}, **ONE_STEP))
    train({"weights": "initial", "dataset": custom_table, "output": "run", "train.batch_size": 8} | ONE_STEP)
    assert build_model(weights="run").trained_on == build_dataset(**custom_table).info


@pytest.mark.parametrize("validation", [None, 3])
def test_run_without_a_test_split_writes_a_model_and_no_metrics(validation, tiny_run, custom_table):
    overrides = {"train.batch_size": 8, "train.evaluate_every": 1, "train.validation": validation, "train.epochs": 1}
    splits = []
    callback = SimpleNamespace(on_train_end=lambda state: splits.append(state.split))
    assert train(tiny_run(dataset=custom_table | {"test_share": 0}, **overrides), callbacks=[callback]) is None
    assert splits == ["validation" if validation else None]
    assert build_model(weights="run").trained_on.identities == 8 - (validation or 0)
    assert train(resume="run", train={"epochs": 2}) is None
    assert read_state().position.epoch == 2
    assert not Path("run/metrics.json").exists()


def test_run_that_cannot_start_writes_nothing(tiny_run):
    with pytest.raises(ReidError, match="needs 16 identities"):
        train(tiny_run(**{"train.batch_size": 64}))
    assert not Path("run").exists()


def test_keyword_settings_merge_with_the_mapping(tiny_run):
    settings = tiny_run()
    del settings["train.batch_size"]
    train(settings | {"train": {"batch_size": 8}}, train={"max_steps": 1})
    assert "batch_size: 8\n" in Path("run/config.yaml").read_text()
