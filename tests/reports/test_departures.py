import json
from pathlib import Path

import pytest
import timm
from safetensors.torch import save_file

from reidzoo import build_model, evaluate_model, train
from reidzoo.models.bot import BagOfTricks
from reidzoo.zoo.checkpoint import save_model

RANDOM, NO_VECTORS = "random initialization", "no word vectors"
PRETRAINED, VECTORS = {"model.pretrained": "imagenet.safetensors"}, {"model.word_vectors": "vectors.txt"}


@pytest.fixture(autouse=True)
def starting_files(tmp_path):
    save_file(timm.create_model("test_resnet").state_dict(), tmp_path / "imagenet.safetensors")
    (tmp_path / "vectors.txt").write_text("red" + " 1" * 8)


def read_departures(directory):
    return json.loads(Path(directory, "metrics.json").read_text())["departures"]


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        ("bot", {}, [RANDOM]),
        ("bot", PRETRAINED, []),
        ("dual_path", {}, [RANDOM, NO_VECTORS]),
        ("dual_path", PRETRAINED, [NO_VECTORS]),
        ("dual_path", PRETRAINED | VECTORS, []),
        ("galm", PRETRAINED, []),
    ],
)
def test_departures_are_recorded_by_train_resume_and_evaluate(name, overrides, expected, tiny_run):
    settings = tiny_run(name, **overrides, **{"train.max_steps": 1})
    for run_job, directory in (
        (lambda: train(settings), "run"),
        (lambda: train(resume="run"), "run"),
        (lambda: evaluate_model(weights="run", dataset=settings["dataset"], output="scores"), "scores"),
    ):
        notices = [line for line in str(run_job()).splitlines() if "Departs" in line]
        assert notices == ([f"Departs from the paper: {', '.join(expected)}"] if expected else [])
        assert read_departures(directory) == expected


def test_osnet_pretrained_from_a_file_has_no_departure(tiny_run):
    save_model(build_model("osnet_x0_25", pretrained=False, image_size=[64, 32]), "osnet.safetensors")
    train(tiny_run("osnet_x0_25", **{"model.pretrained": "osnet.safetensors", "train.max_steps": 1}))
    assert read_departures("run") == []


def test_data_departure_is_listed_once_after_evaluation(tiny_run, monkeypatch):
    monkeypatch.setattr(BagOfTricks, "list_data_departures", lambda _, dataset: [f"no viewpoints in {dataset.name}"])
    train(settings := tiny_run("bot", **{"train.max_steps": 1}))
    evaluate_model(weights="run", dataset=settings["dataset"], output="scores")
    assert read_departures("run") == read_departures("scores") == [RANDOM, "no viewpoints in demo"]


@pytest.mark.parametrize("predates_departures", [False, True])
def test_every_report_format_shows_departures(predates_departures, write_run, read_rows, skip_charts):
    metrics = {} if predates_departures else {"departures": [RANDOM]}
    write_run(0.5, model="vit", settings={"model.pretrained": False}, **metrics)
    write_run(0.5, model="bot")
    assert {row["method"]: row["departures"] for row in read_rows()} == {"vit": RANDOM, "bot": ""}
    for name in ("results.md", "results.tex", "report.html"):
        assert Path("runs", name).read_text().count(f"Departs from the paper ({RANDOM}): vit.") == 2
