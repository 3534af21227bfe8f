"""Training and evaluating the text-to-image recipes."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from reidzoo import ReidError, build_dataset, build_model, evaluate_distances, evaluate_model, train
from reidzoo.inference.encoding import build_loader
from reidzoo.runtime.devices import Runtime

from .helpers import read_log, read_weights

ONE_STEP = {"train.max_steps": 1}


@pytest.mark.parametrize("name", ["gna_rnn", "dual_path", "galm"])
def test_both_directions_match_the_full_score_matrix(name, tiny_run):
    settings = tiny_run(name, **{"dataset.directions": "both", "test.flip": False, "train.max_steps": 2})
    metrics, model = train(settings), build_model(weights="run")
    demo = build_dataset(**settings["dataset"], task="text")
    assert model.trained_on.words == demo.info.words
    trial = demo.protocols[0].trials[0]
    captions, images = map(
        model, build_loader(model, demo.test, "", Runtime.choose("cpu")).iter_batches([trial.query, trial.gallery])
    )
    scores = (
        model.scorer(captions, images)
        if model.scorer
        else normalize(captions["embedding"]) @ normalize(images["embedding"]).T
    )
    labels = demo.test.identity[trial.query], demo.test.identity[trial.gallery]
    assert metrics.mAP == pytest.approx(evaluate_distances(-scores, *labels).mAP, abs=5e-3)
    assert metrics.others["image_to_text"].mAP == pytest.approx(
        evaluate_distances(-scores.T, *labels[::-1]).mAP, abs=5e-3
    )
    assert metrics.median_rank == np.argmax(metrics.cmc > 0.5) + 1


@pytest.mark.parametrize(("name", "other_stage"), [("dual_path", "main"), ("galm", "main"), ("gna_rnn", "identities")])
def test_frozen_stage_keeps_the_backbone_and_its_statistics(name, other_stage, tiny_run):
    train(tiny_run(name, output="initial", **ONE_STEP))
    train(tiny_run(name, weights="initial", **{f"stages.{other_stage}": False, "train.max_steps": 2}))
    before, after = read_weights("initial"), read_weights()
    changed = {key.partition(".")[0] for key in before if not torch.equal(before[key], after[key])}
    assert changed == {key.partition(".")[0] for key in before} - {"backbone"}


@pytest.mark.parametrize(
    "options", [{"uni_local": False}, {"bi_local": False}, {"uni_local": False, "bi_local": False, "pose_input": False}]
)
def test_galm_branches_can_be_disabled(options, tiny_run):
    train(tiny_run("galm", **{f"model.{key}": value for key, value in options.items()}, **ONE_STEP))
    assert (read_log()[-2]["losses/part"] == 0) == ("bi_local" in options)


def test_galm_uses_the_template_pose_only_on_request_and_reports_it(tiny_run):
    demo = build_dataset("demo", identities=8, shots=2)
    rows = [
        f"{path},{identity},person {identity}"
        for path, identity in zip(demo.train.source, demo.train.identity, strict=True)
    ]
    Path("table.csv").write_text("\n".join(["path,identity,caption", *rows]))
    settings = tiny_run("galm", dataset={"name": "table", "root": "table.csv"}, **ONE_STEP)
    with pytest.raises(ReidError, match=r"reidzoo keypoints.*model\.pose=template"):
        train(settings)
    assert "pose-free" in str(train(settings | {"model.pose": "template"}))
    assert "pose-free" in json.loads(Path("run/metrics.json").read_text())["model_variant"]


def test_word_vector_file_is_not_needed_after_training(tiny_run):
    Path("vectors.txt").write_text("red" + " 1" * 8)
    settings = tiny_run("dual_path", **{"model.word_vectors": "vectors.txt", "train.max_steps": 1})
    train(settings)
    Path("vectors.txt").unlink()
    assert (
        train(resume="run").mAP
        == evaluate_model(weights="run", dataset=settings["dataset"], precision="fp32", device="cpu").mAP
    )


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("bot", {"dataset.task": "text"}, "cannot read"),
        ("dual_path", {"dataset.task": "person"}, "needs captions"),
        ("gna_rnn", {"dataset.task": "person"}, "only scores captions"),
        ("galm", {"test.flip": True}, "test.flip=false"),
        ("galm", {"rerank": "aqe"}, "only scores pairs"),
        ("dual_path", {"sampler": "identity"}, "does not pair"),
    ],
)
def test_incompatible_settings_raise_error_before_training(name, overrides, message, tiny_run):
    with pytest.raises(ReidError, match=message):
        train(tiny_run(name, **overrides))
    assert not Path("run").exists()
