"""Scores by Euclidean distance, which a run adds where a published score or a re-ranking method uses it."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from reidzoo import build_dataset, evaluate_model, train


@pytest.mark.parametrize(
    ("name", "dataset", "rerank", "expected"),
    [
        ("osnet_x0_25", "market1501", "none", True),
        ("osnet_x0_25", "demo", "none", False),
        ("bot", "market1501", "none", False),
        ("bot", "demo", "ker", True),
    ],
)
def test_euclidean_scores_equal_a_separate_evaluation(name, dataset, rerank, expected, tiny_run, monkeypatch):
    demo = replace(build_dataset("demo", identities=8, shots=2), name=dataset, variant="")
    monkeypatch.setattr("reidzoo.jobs.preparation.build_job_dataset", lambda *_: demo)
    metrics = train(tiny_run(name, rerank=rerank, **{"train.max_steps": 2}))
    record = json.loads(Path("run/metrics.json").read_text())
    assert ("euclidean" in record, "Euclidean distance on raw features" in str(metrics)) == (expected, expected)
    if expected:
        settings = {"weights": "run", "dataset": "demo", "precision": "fp32", "device": "cpu"}
        reference = evaluate_model(settings, test={"metric": "euclidean"})
        assert record["euclidean"]["mAP"] == metrics.others["cross_camera.euclidean"].mAP == reference.mAP
        assert record["mAP"] == evaluate_model(settings).mAP != reference.mAP
        assert not reference.others
