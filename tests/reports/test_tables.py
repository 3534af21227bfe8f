"""Which runs share a row, which rows share a table, and what the detailed tables show."""

import json
from pathlib import Path

import pytest

from reidzoo import ReidError, list_models, report
from reidzoo.cli.main import main
from reidzoo.jobs.stored_runs import read_weights_origin
from reidzoo.zoo.papers import load_paper_figures

pytestmark = pytest.mark.usefixtures("skip_charts")


def read_details():
    return report("runs").read_text().partition("# Details")[2]


def test_seeds_form_one_row_with_its_difference_from_the_baseline(write_run, read_rows):
    for seed in range(3):
        write_run(0.70 + 0.01 * seed, seed)
        write_run(0.60 + 0.01 * seed, seed, "vit")
    gltt, vit = read_rows(baseline="vit")
    actual = [float(gltt[key]) for key in ("seeds", "mAP", "mAP_std", "mAP_difference")]
    assert actual == pytest.approx([3, 0.71, 0.01, 0.1])
    assert float(gltt["mAP_low"]) == pytest.approx(0.1 - 2.776 * 0.01 * (2 / 3) ** 0.5, abs=1e-5)
    assert (gltt["runs"], vit["baseline"]) == ("0;2;4", "")
    assert "| +10.00 [+7.73, +12.27] | better |" in Path("runs/results.md").read_text()
    with pytest.raises(ReidError, match="Did you mean 'vit'"):
        report("runs", baseline="vti")


def test_incomparable_scores_are_never_averaged_or_compared(write_run, read_rows):
    write_run(0.1, reranked=0.2)
    write_run(0.3, 1, record={"data": {"train": "market1501 train", "test": "other"}})
    write_run(0.4, 2, ap="trapezoid")
    write_run(0.5, 3, protocol="multi_query")
    write_run(0.6, 4, settings={"train.epochs": 3})
    rows = read_rows()
    assert sorted(float(row["mAP"]) for row in rows) == [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]
    assert [(row["method"], row["mAP_low"]) for row in rows if row["baseline"]] == [("gltt train.epochs=3", "")]


@pytest.mark.parametrize(
    ("common", "difference", "expected_seed_counts"),
    [
        ({}, {"device": "cpu", "train.loggers": [], "test.batch_size": 7, "dataset.root": "moved"}, ["2"]),
        ({}, {"train.evaluate_every": 5}, ["2"]),
        ({"train.validation": 50}, {"train.evaluate_every": 5}, ["1", "1"]),
        ({}, {"test.flip": True}, ["1", "1"]),
        ({"train.datasets": "msmt17"}, {"train.datasets": [{"name": "msmt17", "root": "moved"}]}, ["2"]),
        ({"dataset.name": "cuhk_pedes"}, {"dataset.keypoints": "a.npz"}, ["1", "1"]),
        ({"dataset.name": "sysu", "dataset.draw": "official", "dataset.permutations": "a"},
         {"dataset.permutations": "b"}, ["1", "1"]),
    ],
)  # fmt: skip
def test_declared_effects_decide_which_runs_share_a_row(common, difference, expected_seed_counts, write_run, read_rows):
    write_run(0.5, 0, settings=common)
    write_run(0.5, 1, settings=common | difference)
    assert [row["seeds"] for row in read_rows()] == expected_seed_counts


def test_labels_name_the_overrides_that_differ(write_run, read_rows):
    write_run(0.5, model="resnet50_lml")
    write_run(0.5, model="resnet50_lml", settings={"stages.margin": False})
    assert [row["method"] for row in read_rows()] == ["resnet50_lml", "resnet50_lml stages.margin=False"]


def test_labels_name_every_setting_that_is_needed_to_distinguish_rows(write_run, read_rows):
    for settings in [*({f"train.{key}": 8} for key in ("epochs", "max_steps", "batch_size")), {"test.flip": True}, {}]:
        write_run(0.5, settings=settings, record={"settings": {}})
    assert [row["runs"] for row in read_rows() if "test.flip=True" in row["method"]] == ["3"]


def test_later_run_with_the_same_seed_replaces_the_earlier(write_run, read_rows):
    write_run(0.1).rename("runs/z")
    write_run(0.3)
    assert [(row["seeds"], row["mAP"]) for row in read_rows()] == [("1", "0.3")]


def test_run_that_predates_an_option_joins_its_row_despite_damaged_optional_files(write_run, read_rows):
    for seed in range(2):
        write_run(0.5, seed)
        write_run(0.4, seed, "vit")
    config = json.loads(Path("runs/0/config.yaml").read_text())
    del config["stages"]["main"]["optimizer"]["clip"], config["train"]["loggers"]
    Path("runs/0/config.yaml").write_text(json.dumps(config | {"rerank": "none"}))
    for name in ("identities.npz", "log.jsonl"):
        Path("runs/0", name).write_text("{truncated")
    assert [(row["seeds"], row["mAP_low"]) for row in read_rows()] == [("2", ""), ("2", "")]


def test_evaluation_that_predates_an_option_joins_its_row(write_run, read_rows):
    digests = {"content": {"train": "train digest", "test": "test digest"}}
    origins = []
    for seed, record in enumerate([{}, digests]):
        weights = write_run(0.5, seed, record=record).rename(f"trained{seed}")
        origins.append(read_weights_origin(str(weights)))
    old_method = {key: value for key, value in origins[0]["method"].items() if not key.endswith("keep_state")}
    write_run(0.5, checkpoint="trained0", origin={"seed": 0, "method": old_method})
    write_run(0.5, checkpoint="trained1", origin=origins[1], record=digests)
    assert [(row["method"], row["seeds"]) for row in read_rows()] == [("gltt", "2")]


def test_run_of_an_unregistered_model_is_labeled_by_its_metrics(write_run, read_rows):
    config_file = write_run(0.5, checkpoint="f.npz") / "config.yaml"
    config_file.write_text("model: {name: features}\nweights: f.npz\ndataset: {name: market1501}")
    metrics_file = config_file.with_name("metrics.json")
    metrics = {"model": "features", "label": "f.npz", "parameters": None}
    metrics_file.write_text(json.dumps(json.loads(metrics_file.read_text()) | metrics))
    assert [(row["method"], row["parameters"]) for row in read_rows()] == [("f.npz", "")]


def test_regdb_trials_form_one_row(write_run, read_rows):
    for seed, trial in [(0, trial) for trial in range(1, 11)] + [(1, 1), (1, 4)]:
        metrics = {"variant": f"trial {trial} of 10", "protocol": "v2i", "queries": 2060}
        record = {"data": {"train": f"train {trial}", "test": f"test {trial}"}}
        write_run(trial / 20, seed, "gle", "regdb", {"dataset.trial": trial}, record=record, **metrics)
    actual = {row["variant"]: float(row["mAP"]) for row in read_rows()}
    assert actual == pytest.approx({"mean of 10 trainings": 0.275, "mean of 2 trainings (trials 1, 4)": 0.125})
    assert Path("runs/results.md").read_text().count("gle: the paper's figure |  | 94.9 |") == 1


@pytest.mark.parametrize(
    ("metrics", "is_shown"),
    [
        ({}, True),
        ({"variant": "500k distractors"}, False),
        ({"queries": 100}, False),
        ({"ap": "trapezoid"}, False),
        ({"reranked": 0.9}, True),
        ({"trained_on": "msmt17"}, False),
    ],
)
def test_published_score_appears_only_on_the_same_benchmark(metrics, is_shown, write_run):
    write_run(0.5, **metrics)
    assert [part.count("96.12") for part in report("runs").read_text().split("# Details")] == [is_shown] * 2


def test_euclidean_row_precedes_the_published_score(write_run, read_rows, parse_page):
    for seed in range(2):
        write_run(0.8, seed, "osnet_x0_25", euclidean=0.74 + 0.02 * seed)
    assert [(float(row["mAP"]), float(row["euclidean_mAP"])) for row in read_rows()] == [(0.8, 0.75)]
    lines = [line.split(" | ") for line in read_details().splitlines() if "| osnet" in line]
    assert [(line[0], line[5]) for line in lines] == [
        ("| osnet_x0_25", "80.00 ± 0.00"),
        ("| osnet_x0_25, Euclidean distance on raw features", "75.00 ± 1.41"),
        ("| osnet_x0_25: the paper's figure", "75"),
    ]
    row_classes = [attributes.get("class") for tag, attributes in parse_page("runs/report.html").tags if tag == "tr"]
    assert row_classes[5:8] == [None, None, "paper"]  # after the summary's four rows and the header


def test_reranked_table_has_gains_over_both_distances(write_run):
    write_run(0.773, reranked=0.755, euclidean=0.749)
    header, _, line = read_details().split("re-ranked by")[1].splitlines()[2:5]
    row = dict(zip(header.split(" | "), line.split(" | "), strict=True))
    assert (row["mAP gain over cosine"], row["mAP gain over euclidean"]) == ("-1.80", "+0.60")


def test_list_labels_published_scores_as_the_papers(capsys):
    assert {figure.model for figure in load_paper_figures()} <= set(list_models())
    assert main(["list", "models", "papers", "sweeps"]) == 0
    expected = "gle on sysu, all_search, agw draw, single-shot: the paper's rank-1 78.9, mAP 76.1"
    assert expected in capsys.readouterr().out


def test_report_never_overwrites_unrelated_files(write_run):
    write_run(0.5)
    Path("runs/unrelated").mkdir()
    Path("runs/unrelated/metrics.json").write_text("{}")
    Path("runs/results.md").write_text("my notes")
    with pytest.raises(ReidError, match="not part of a reidzoo report"):
        report("runs")
    assert main(["report", "runs=runs", "output=elsewhere"]) == main(["report", "runs=runs", "output=elsewhere"]) == 0
    assert Path("runs/results.md").read_text() == "my notes"
    assert main(["report", "runs=elsewhere"]) == 2
