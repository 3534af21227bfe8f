"""`test.datasets`, the evaluation of a finished sweep, and the comparison of two runs' ranked lists."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from reidzoo import Extractor, ReidError, benchmark, build_dataset, evaluate_model, report, train
from reidzoo.jobs import run_comparison
from reidzoo.reports.figures import Chart
from reidzoo.training.trainer import Trainer

SOURCE = {"name": "demo", "identities": 8, "shots": 2}
TARGET = SOURCE | {"seed": 1}
ONE_STEP = {"train.epochs": 1, "train.max_steps": 1, "train.loggers": [], "pictures": False}


@pytest.fixture(autouse=True)
def skip_slow_steps(monkeypatch):
    monkeypatch.setattr("reidzoo.jobs.reporting.build_charts", lambda *_: [])
    monkeypatch.setattr("reidzoo.reports.tables.count_gigaflops", lambda _: None)
    monkeypatch.setattr("reidzoo.runtime.devices.Runtime.reset_peak_memory", lambda _: None)


def write_target_table(leaked_identity_count):
    """Write a test set with the source's camera labels, and with some of the source's training identities."""
    source, target = build_dataset(**SOURCE).train, build_dataset(**TARGET).test
    tables = {"leaked": source.take(np.flatnonzero(source.identity < leaked_identity_count)), "new": target}
    with Path("target.csv").open("w") as file:
        file.write("path,identity,camera,split\n")
        for prefix, table in tables.items():
            for path, identity, camera in zip(table.source, table.identity, table.camera, strict=True):
                file.write(f"{path},{prefix}{identity},{camera},{'query' if '_00.' in path else 'gallery'}\n")
    return {"name": "table", "root": "target.csv"}


def read_rows(directory):
    return list(csv.DictReader(Path(directory, "results.csv").read_text().splitlines()))


def test_further_datasets_get_the_metrics_of_separate_evaluations(tiny_run):
    nodes = [TARGET, write_target_table(leaked_identity_count=2)]
    trained = train(tiny_run("transreid", **ONE_STEP, **{"test.datasets": nodes}))  # it embeds cameras
    common = {"weights": "run", "precision": "fp32", "device": "cpu"}
    evaluated = evaluate_model(common, dataset=SOURCE, test={"datasets": nodes}, output="all")
    entries = json.loads(Path("run/metrics.json").read_text())["other_datasets"]
    for node, entry in zip(nodes, entries, strict=True):
        expected = evaluate_model(common, dataset=node, output=node["name"])
        key = f"{node['name']}/cross_camera"
        assert trained.others[key].to_dict() == evaluated.others[key].to_dict() == expected.to_dict()
        assert entry["mAP"] == expected.mAP
    assert "without 2 seen identities" in entries[1]["variant"]


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ({"name": "folder", "root": "absent"}, "folder in test.datasets: .*absent"),
        (SOURCE | {"task": "text"}, "has captions"),
        ({"name": "table", "root": "trained.csv"}, "trained on every test identity"),
    ],
)
def test_unusable_further_dataset_raises_error_before_training(node, message, tiny_run):
    table = build_dataset(**SOURCE).train
    Path("trained.csv").write_text("path,identity\n" + "".join(map("{},{}\n".format, table.source, table.identity)))
    for job in (train, benchmark):
        with pytest.raises(ReidError, match=message):
            job(tiny_run("bot", **{"test.datasets": [node]}))
    assert not Path("run").exists()


def test_grid_over_further_datasets_raises_error():
    with pytest.raises(ReidError, match="Put it in brackets"):
        benchmark(model="bot", dataset="demo", grid={"test.datasets": ["market1501", "msmt17"]})


def test_finished_sweep_is_scored_on_another_dataset_without_training(tiny_run, monkeypatch):
    Path("sweep.yaml").write_text("grid: {seed: [0, 1]}\nrows: {plain: {}, mirrored: {test.flip: true}}")
    settings = tiny_run("bot", sweep="sweep.yaml", output="trained", **ONE_STEP)
    benchmark(settings)
    monkeypatch.delattr(Trainer, "train_batch")
    target = write_target_table(leaked_identity_count=0)
    benchmark(settings, test={"datasets": [target]})
    benchmark(weights="trained", dataset=target, device="cpu", pictures=False, baseline="plain", output="evaluated")

    rows = read_rows("trained")
    assert [(row["source"], row["dataset"], row["method"], row["seeds"]) for row in rows] == [
        (*datasets, label, "2") for datasets in (("", "demo"), ("demo", "table")) for label in ("plain", "mirrored")
    ]
    keys = "source", "dataset", "method", "seeds", "mAP", "mAP_std", "mAP_low"
    expected = [[row[key] for key in keys] for row in rows[2:]]
    assert [[row[key] for key in keys] for row in read_rows("evaluated")] == expected
    assert rows[3]["mAP_low"]
    assert "| demo → table (target.csv) mAP |" in Path("evaluated/results.md").read_text(encoding="utf-8")

    benchmark(settings, seed=0, test={"datasets": [write_target_table(leaked_identity_count=1)]})  # the same setting
    assert sum("without 1 seen" in row["variant"] for row in read_rows("trained")) == 2
    with pytest.raises(ReidError, match="trained no model"):
        benchmark(weights="evaluated", dataset=target, output="unused")
    Path("trained/plain/demo-seed1/metrics.json").unlink()
    with pytest.raises(ReidError, match="unfinished runs: trained/plain/demo-seed1"):
        benchmark(weights="trained", dataset=target, output="unused")


def test_compared_lists_are_the_nearest_gallery_images_without_junk(tiny_run, monkeypatch):
    for seed in range(2):
        train(tiny_run("bot", seed=seed, output=f"runs/{seed}", **ONE_STEP))
    calls = []
    monkeypatch.setattr(run_comparison, "draw_ranked_lists", lambda *call: calls.append(call) or Chart("", "", {}))
    dataset = build_dataset(**SOURCE)
    test, trial = dataset.test, dataset.protocols[0].trials[0]
    report("runs", compare=["0", "runs/1"], queries=[9, Path(test.source[trial.query[2]]).name], pictures=False)

    ((_, queries, results, _),) = calls
    assert queries.tolist() == trial.query[[9, 2]].tolist()
    for seed, (label, rankings) in enumerate(results):
        assert label == f"bot, seed {seed}"
        features = Extractor(f"runs/{seed}", precision="fp32", compile=False)(test.source.tolist())
        for query, ranking in zip(queries, rankings, strict=True):
            is_junk = (test.identity == test.identity[query]) & (test.camera == test.camera[query])
            candidates = [row for row in trial.gallery if not is_junk[row]]
            expected = sorted((features[row] @ features[query] for row in candidates), reverse=True)[:5]
            assert features[ranking] @ features[query] == pytest.approx(expected, abs=1e-6)

    evaluate_model(weights="runs/0", dataset=TARGET, output="runs/target")
    evaluate_model(weights=shutil.copy("runs/1/model.safetensors", "copy.safetensors"), dataset=SOURCE, output="runs/2")
    shutil.copy("runs/0/model.safetensors", "copy.safetensors")
    for compare, queries, message in (
        ("0", None, "two runs"),
        ("0,0", None, "twice"),
        ("0,targets", None, "Did you mean 'target'"),
        ("0,bot", None, "several datasets"),
        ("0,target", None, "different test sets"),
        ("0,2", None, "weights of runs/2 have changed"),
        ("0,1", 32, "from 0 to 31, got 32"),
        ("0,1", "-1", "from 0 to 31, got -1"),
        ("0,1", "absent.jpg", "unknown query 'absent.jpg'"),
        ("0,1", [], "from 1 to 20"),
    ):
        with pytest.raises(ReidError, match=message):
            report("runs", compare=compare, queries=queries, output="unused")
    assert not Path("unused").exists()
