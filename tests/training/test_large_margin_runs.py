"""The large-margin recipes: their sampler, their second stage and kernel re-ranking."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from reidzoo import KernelReranking, ReidError, build_dataset, build_model, evaluate, evaluate_model, train
from reidzoo.cli.main import main
from reidzoo.config.compose import compose
from reidzoo.core.batch import Batch, EpochState
from reidzoo.core.registry import SAMPLERS
from reidzoo.core.samples import SampleTable
from reidzoo.inference.encoding import build_loader, encode_rows
from reidzoo.loading import invaders
from reidzoo.runtime.devices import Runtime

from .helpers import assert_equal_weights, call_after_steps, crash, read_weights

IDENTITY = np.repeat(np.arange(5), [2, 12, 6, 9, 7])


@pytest.fixture
def sampler(device):
    sampler = SAMPLERS.build({"name": "ids"}, SampleTable.from_images(("", i, None) for i in IDENTITY), 16).to(device)
    features = (torch.randn(len(IDENTITY), 4) + torch.randn(5, 4)[IDENTITY]).to(device)
    sampler.on_epoch_start(EpochState("", 0, torch.tensor(IDENTITY), lambda: features))
    return sampler


@pytest.mark.parametrize("identity", range(5))
def test_batch_starts_with_equal_numbers_of_defectors_and_invaders(sampler, identity):
    bank, is_positive = sampler.bank.cpu(), identity == IDENTITY
    order = (bank - normalize(bank[is_positive].mean(0), dim=0)).norm(dim=1).argsort().numpy()
    inside, outside = np.split(order, [is_positive.sum()])
    invaders, defectors = inside[~is_positive[inside]], outside[is_positive[outside]][::-1]
    positives, negatives = np.split(sampler.select_batch(identity), 2)
    assert len(invaders) == len(defectors)
    assert (positives[: len(defectors)].tolist(), negatives[: len(invaders)].tolist()) == (
        defectors[:8].tolist(),
        invaders[:8].tolist(),
    )
    assert is_positive[positives].all()
    assert len(set(positives)) == min(8, is_positive.sum())
    assert negatives.tolist() == order[~is_positive[order]][:8].tolist()


def test_identities_cycle_across_epochs_and_steps_update_the_bank(sampler, device):
    visited = []
    for epoch in range(4):
        for rows in sampler.epoch(np.random.default_rng(epoch)):
            features, before = torch.randn(16, 4, device=device), sampler.bank.clone()
            sampler.on_step(
                {"embedding": features}, replace(Batch.from_images(features), row=torch.tensor(rows, device=device))
            )
            assert_close(sampler.bank[rows[8:]], normalize(features[8:]))
            assert (sampler.bank != before).any(1).sum() == len(set(rows))
            visited.append(IDENTITY[rows[0]])
    assert sorted(visited[:5]) == sorted(visited[5:10]) == list(range(5))


def test_count_invaders_matches_a_loop(device, monkeypatch):
    monkeypatch.setattr(invaders, "CENTER_BLOCK_SIZE", 2)
    features, expected = normalize(torch.randn(len(IDENTITY), 4) + torch.randn(5, 4)[IDENTITY]), []
    for is_positive in np.arange(5)[:, None] == IDENTITY:
        order = (features - normalize(features[is_positive].mean(0), dim=0)).norm(dim=1).argsort().numpy()
        expected.append((~is_positive[order[: is_positive.sum()]]).sum())
    assert sum(expected) > 0
    assert invaders.count_invaders(features.to(device), torch.tensor(IDENTITY, device=device)).tolist() == expected


def sample_identities(features, epoch_count):
    """The positive identity of each step of the recipe's sampler, with a bank that stays `features`."""
    node = compose({"model": {"name": "osnet_lml"}}).stages["margin"].sampler
    sampler, identities = SAMPLERS.build(node, SampleTable.from_images(("", i, None) for i in IDENTITY), 16), []
    for epoch in range(epoch_count):
        sampler.on_epoch_start(EpochState("", epoch, torch.tensor(IDENTITY), lambda: features))
        for rows in sampler.epoch(np.random.default_rng(epoch)):
            sampler.on_step({"embedding": features[rows]}, replace(Batch.from_images(features), row=torch.tensor(rows)))
            identities.append(IDENTITY[rows[0]])
    return np.array(identities)


def test_half_of_the_steps_draw_identities_in_proportion_to_their_invaders(caplog):
    caplog.set_level("INFO")
    features = torch.eye(5)[IDENTITY]
    # Three rows of identity 1 and one of identity 3 trade clusters with four rows of identity 4.
    features[[2, 3, 4, 20]], features[29:33] = torch.eye(5)[4], torch.eye(5)[[1, 1, 1, 3]]
    features[[2, 3, 4, 20], 0] = 0.01  # breaks ties
    counts = invaders.count_invaders(normalize(features), torch.tensor(IDENTITY)).numpy()
    assert counts[:4].tolist() == [0, 3, 0, 1]
    cycled, drawn = sample_identities(features, 400).reshape(-1, 2).T
    assert (np.sort(cycled.reshape(-1, 5)) == np.arange(5)).all()
    assert np.bincount(drawn) / len(drawn) == pytest.approx(counts / counts.sum(), abs=0.06)
    assert "3 of 5 identities have invaders" in caplog.text


def test_without_invaders_every_step_cycles():
    assert (np.sort(sample_identities(torch.eye(5)[IDENTITY], 5).reshape(-1, 5)) == np.arange(5)).all()


ONE_STEP = {"train.max_steps": 1}
LONG_MARGIN_STAGE = {"stages.main.epochs": 1, "stages.margin.epochs": 3, "train.epochs": 4}


def test_feature_bank_survives_a_crash_and_a_step_limit(tiny_run):
    settings = tiny_run("resnet50_lml", **LONG_MARGIN_STAGE, **{"model.image_size": [32, 16]})
    train(settings | {"output": "uninterrupted"})
    train(settings | {"train.max_steps": 6})
    with pytest.raises(KeyboardInterrupt):
        train(resume="run", train={"max_steps": None}, callbacks=[call_after_steps({13: crash})])
    train(resume="run")
    for file_name in ("model.safetensors", "state.safetensors"):
        assert_equal_weights("run", "uninterrupted", file_name)


def test_second_stage_trains_weights_and_keeps_statistics(tiny_run):
    train(tiny_run("resnet50_lml", output="first", **{"stages.margin": False, "train.epochs": 1}, **ONE_STEP))
    train(tiny_run("resnet50_lml", weights="first", **{"stages.main": False}, **ONE_STEP))
    first, second = read_weights("first"), read_weights()
    changed = {name for name in first if not torch.equal(first[name], second[name])}
    assert {"head.0.weight", "head.1.weight", "backbone.bn1.bias"} <= changed
    assert not any("running" in name for name in changed)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("resnet50_lml", {"model.head": "none", "losses.lml.literal": True}),
        ("resnet50_lml", {"stages.margin.sampler.name": "identity"}),
        ("gltt", {"sampler": "ids", "losses.lml": {"name": "large_margin", "input": "features"}}),
    ],
)
def test_ablations_and_other_models_train(name, overrides, tiny_run):
    train(tiny_run(name, **overrides, **ONE_STEP))
    assert "losses/lml" in Path("run/log.jsonl").read_text()


@pytest.mark.parametrize("name", ["resnet50_lml", "bot"])
def test_kernel_reranking_uses_the_final_training_centers(name, tiny_run):
    settings = tiny_run(name, rerank="ker", **ONE_STEP)
    metrics = train(settings)
    model, runtime = build_model(weights="run"), Runtime.choose("cpu", "fp32")
    demo = build_dataset(**compose({"model": {"name": name}, "dataset": settings["dataset"]}).dataset)
    train_features, test_features = (
        encode_rows(model, build_loader(model, table, "demo", runtime), runtime)["embedding"]
        for table in (demo.train, demo.test)
    )
    centers = normalize(torch.stack([normalize(train_features[demo.train.identity == i]).mean(0) for i in range(8)]))
    if name != "bot":
        assert_close(model.centres, centers)
    trial = demo.protocols[0].trials[0]
    columns = (
        column[rows]
        for column in (test_features, demo.test.identity, demo.test.camera)
        for rows in (trial.query, trial.gallery)
    )
    expected = evaluate(*columns, rerank=KernelReranking(centres=centers))
    assert (metrics.mAP, metrics.plain.mAP) == pytest.approx((expected.mAP, expected.plain.mAP), abs=2e-3)


def test_command_reports_metrics_with_and_without_reranking(tiny_run, capsys):
    baseline = train(tiny_run("gle", **ONE_STEP))
    command = "evaluate weights=run dataset=demo dataset.identities=8 dataset.shots=2 precision=fp32 device=cpu"
    assert main(f"{command} rerank=k_reciprocal rerank.k1=4 output=out".split()) == 0
    assert capsys.readouterr().out.count("re-ranked by k_reciprocal") == 2
    record = json.loads(Path("out/metrics.json").read_text())
    assert (record["mAP"], record["rerank"]) == (pytest.approx(baseline.mAP), "none")
    for protocol in (record, *record["other_protocols"]):
        assert protocol["reranked"]["rerank"]["k1"] == 4
        assert protocol["reranked"]["mAP"] != protocol["mAP"]
    with pytest.raises(ReidError, match="Did you mean 'k1'"):
        evaluate_model(weights="run", dataset="demo", rerank={"name": "k_reciprocal", "k11": 3})


def test_run_whose_config_has_rerank_as_a_string_resumes(tiny_run):
    first = train(tiny_run(**ONE_STEP))
    config = Path("run/config.yaml")
    assert "rerank:\n  name: none" in config.read_text()
    config.write_text(
        config.read_text().replace("rerank:\n  name: none", "rerank: none").replace("  task: person\n", "")
    )
    assert train(resume="run").mAP == train(resume="run", rerank="k_reciprocal").plain.mAP == first.mAP


def test_osnet_lml_starts_from_a_torchreid_file(shared):
    path = shared / "data/osnet_x0_25_market1501.pth"
    model = build_model("osnet_lml", backbone="osnet_x0_25", pretrained=path)
    assert_close(model.backbone.state_dict(), build_model(weights=path).state_dict())


def test_person_models_get_a_square_input_on_vehicles():
    def get_size(name, dataset, preset="paper", **model):
        return compose({"model": {"name": name, **model}, "dataset": dataset, "preset": preset}).model["image_size"]

    assert get_size("gltt", {"name": "veri776"}) == get_size("osnet_x1_0", {"name": "vehicleid"}) == [256, 256]
    assert get_size("bot", {"name": "table", "task": "vehicle"}, "small") == [128, 128]
    assert get_size("osnet_lml", {"name": "veri_wild"}) == get_size("bot", {"name": "market1501"}) == [256, 128]
    assert get_size("bot", {"name": "veri776"}, image_size=[128, 96]) == [128, 96]
