"""Planning a sweep, and which of its runs a second call keeps."""

import csv
import json
from pathlib import Path

import pytest

from reidzoo import ReidError, benchmark, train
from reidzoo.cli.main import main
from reidzoo.config.recipes import CONFIGS
from reidzoo.core.registry import DATASETS, LOSSES
from reidzoo.core.term import TermOptions
from reidzoo.jobs.sweeps import plan
from reidzoo.jobs.sweeps.grid import Sweep, list_combinations, read_sweep
from reidzoo.training.trainer import Trainer

DATA = "dataset=demo dataset.identities=8 dataset.shots=2 dataset.task=person pictures=false output=out"
TINY = f"{DATA} preset=small model.pretrained=false model.image_size=[64,32] train.batch_size=16 train.loggers=[]"
ONE_STEP = {"train.epochs": 1, "train.max_steps": 1}


@pytest.fixture(autouse=True)
def skip_slow_steps(monkeypatch):
    """Charts, FLOP counts and the garbage collection before each run take longer than a tiny run."""
    monkeypatch.setattr("reidzoo.jobs.reporting.build_charts", lambda *_: [])
    monkeypatch.setattr("reidzoo.reports.tables.count_gigaflops", lambda _: None)
    monkeypatch.setattr("reidzoo.runtime.devices.Runtime.reset_peak_memory", lambda _: None)


def run_benchmark(arguments):
    return main(f"benchmark {arguments}".split())


def read_rows():
    return list(csv.DictReader(Path("out/results.csv").read_text().splitlines()))


def read_modification_times():
    return {str(file): file.stat().st_mtime_ns for file in Path("out").rglob("metrics.json")}


def test_sweep_skips_invalid_combinations_and_reruns_only_changed_ones(caplog, capsys):
    caplog.set_level("INFO")
    sweep = f"{TINY} model=bot,gle model.backbone=test_resnet model.last_stride=1,2 train.epochs=1 train.max_steps=1"
    assert run_benchmark(f"{sweep} seed=0,1 --plan") == 0
    assert "skip    gle model.last_stride=1 on demo-seed0: " in caplog.text
    assert not Path("out").exists()

    assert run_benchmark(f"{sweep} seed=0 baseline=bot") == 2
    assert run_benchmark(f"{sweep} seed=0") == 0
    first_times = read_modification_times()
    assert run_benchmark(f"{sweep} seed=0,1") == 0
    assert first_times.items() < read_modification_times().items()
    rows = read_rows()
    assert [(row["method"], row["seeds"]) for row in rows] == [(f"bot model.last_stride={n}", "2") for n in (1, 2)]
    assert float(rows[1]["mAP_low"]) < float(rows[1]["mAP_difference"]) < float(rows[1]["mAP_high"])
    assert "| baseline |" in capsys.readouterr().out

    assert run_benchmark(f"{sweep} seed=0,1 optimizer.lr=0.01") == 0
    assert len(list(Path("out/replaced").rglob("metrics.json"))) == 4
    assert [row["seeds"] for row in read_rows()] == ["2", "2"]


def test_trained_model_is_reused_when_its_label_or_scoring_changes(monkeypatch):
    sweep = f"{TINY} model=vit model.backbone=test_vit train.epochs=1 train.max_steps=1 optimizer.lr=0.001"
    assert run_benchmark(sweep) == run_benchmark(f"{sweep},0.01") == 0
    assert [row["method"] for row in read_rows()] == ["vit optimizer.lr=0.001", "vit optimizer.lr=0.01"]
    monkeypatch.delattr(Trainer, "train_batch")
    for overrides, table_count in (("rerank=aqe train.cache_gb=1", 2), ("", 1)):
        assert run_benchmark(f"{sweep},0.01 {overrides}") == 0
        assert len(read_rows()) == 2 * table_count
    expected = read_modification_times()
    assert run_benchmark(f"{sweep},0.01 test.batch_size=7 train.checkpoint_every=3") == 0
    assert read_modification_times() == expected


def test_protocol_option_of_a_dataset_rescores_without_training(crops, tiny_run, monkeypatch):
    Path("table.csv").write_text("path,identity\n" + "".join(f"{path},{n % 4}\n" for n, path in enumerate(crops)))
    settings = tiny_run("bot", dataset={"name": "table", "root": "table.csv"}, output="out", pictures=False)
    settings |= ONE_STEP | {"train.batch_size": 4, "sampler.instances": 2}
    benchmark(settings)
    monkeypatch.delattr(Trainer, "train_batch")
    for overrides in ({"dataset.closed_set": True}, {}):
        benchmark(settings | overrides)
        assert ["closed set" in row["variant"] for row in read_rows()] == [bool(overrides)]


def test_option_added_by_a_later_release_does_not_invalidate_runs(monkeypatch):
    class FirstRelease(TermOptions):
        input: str = "neck"

    class SecondRelease(FirstRelease):
        scale: float = 1.0

    class ThirdRelease(SecondRelease):
        offset: float = 0.0

    def run_sweep(options_class, overrides=""):
        monkeypatch.setitem(LOSSES._entries, "extra", (LOSSES.get_factory("orthogonal"), options_class))
        settings = "losses.extra.name=extra model=bot model.backbone=test_resnet train.epochs=1 train.max_steps=1"
        assert run_benchmark(f"{TINY} {settings} {overrides}") == 0
        return read_modification_times()

    LOSSES.list_summaries()
    expected = run_sweep(FirstRelease)
    assert run_sweep(SecondRelease) == run_sweep(ThirdRelease) == expected
    assert len(run_sweep(ThirdRelease, "losses.extra.scale=2")) == 2


def test_checkpoints_of_one_method_are_its_seeds(tiny_run):
    for seed in range(3):
        train(tiny_run("vit", seed=seed, output=f"s{seed}", **ONE_STEP, **{"train.validation": 2}))
    assert run_benchmark(f"{DATA} weights=s0,s1/model.safetensors,s2/best.safetensors") == 0
    assert [(row["method"], row["seeds"]) for row in read_rows()] == [("vit", "3")]
    assert run_benchmark(f"{DATA} weights=s0 seed=0,1") == 2


def test_plan_reads_the_dataset_and_hashes_files_once_per_starting_file(monkeypatch):
    calls = []
    monkeypatch.setattr(plan, "check_job", lambda *_: None)
    monkeypatch.setattr(plan, "compute_starting_file_digests", lambda _: calls.append("hash") or b"")
    monkeypatch.setattr(
        plan, "read_initial_training_hashes", lambda config: calls.append(config.model["pretrained"]) or ()
    )
    settings = {"model": "bot", "dataset": "demo", "dataset.identities": 8, "dataset.shots": 2}
    grid = {"model.pretrained": ["a.pth", "b.pth"], "optimizer.lr": [0.1, 0.2], "seed": [0, 1]}
    benchmark(settings, grid=grid, plan_only=True)
    assert calls == ["hash", "a.pth", "hash", "b.pth"]


def test_word_vectors_can_be_ablated_from_the_command_line(caplog):
    caplog.set_level("INFO")
    Path("vectors.txt").write_text("red" + " 1" * 8)
    model = "model=dual_path model.backbone=test_resnet model.word_width=8 model.text_width=8 model.width=16"
    dataset = "dataset=demo dataset.identities=8 dataset.shots=2"
    assert run_benchmark(f"{model} preset=small {dataset} model.word_vectors=vectors.txt,null --plan") == 0
    assert all(f"run     dual_path model.word_vectors={value} on" in caplog.text for value in ("vectors.txt", None))


def test_grid_values_that_are_mappings_get_separate_directories():
    assert len(list_combinations(Sweep(), {"model": "gltt"}, {"losses": [{"ctr": False}, {"triplet": False}]})) == 2


def test_failed_run_does_not_stop_the_others_and_resumes_on_the_next_call(monkeypatch, capsys):
    sweep, train_batch = f"{TINY} model=vit model.backbone=test_vit train.epochs=2 seed=0,1", Trainer.train_batch

    def fail_in_second_epoch(trainer, *arguments):
        if (trainer.config.seed, trainer.position.step) == (0, 5):
            raise RuntimeError("injected failure")
        return train_batch(trainer, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train_batch", fail_in_second_epoch)
        assert run_benchmark(sweep) == 2
    assert "vit/demo-seed0 failed: RuntimeError('injected failure')" in capsys.readouterr().err
    assert "injected failure" in Path("out/report.html").read_text()
    assert read_rows()[0]["seeds"] == "1"
    assert run_benchmark(sweep) == 0
    assert read_rows()[0]["seeds"] == "2"
    assert "resumed" in json.loads(Path("out/vit/demo-seed0/run.json").read_text())


def test_checkpoints_are_evaluated_across_datasets_and_again_when_they_change(tiny_run):
    scores = {name: train(tiny_run(name, output=name, **ONE_STEP)).mAP for name in ("bot", "vit")}
    sweep = f"{DATA} weights=bot,vit dataset.seed=0,1 precision=fp32 device=cpu"
    assert run_benchmark(sweep) == 0
    assert len(read_rows()) == 4
    assert scores.items() <= {(row["method"], float(row["mAP"])) for row in read_rows()}
    first_times = read_modification_times()
    train(resume="vit", train={"max_steps": 2})
    assert run_benchmark(sweep) == 0
    assert {file.split("/")[1] for file, _ in first_times.items() - read_modification_times().items()} == {"vit"}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model=vit,gltx", "Did you mean 'gltt'"),
        ("dataset=market1501,demo", "not found"),
        ("train.epoch=3", "Did you mean 'epochs'"),
        ("weights=a,b", "no checkpoint"),
        ("model.pretrained=absent.pth", "absent.pth"),
    ],
)
def test_invalid_setting_stops_the_sweep_before_any_run(override, message, capsys):
    dataset = "" if override.startswith("dataset=") else "dataset=demo dataset.identities=8 dataset.shots=2"
    model = "" if override.startswith("model=") else "model=vit"
    assert run_benchmark(f"{model} model.backbone=test_vit {dataset} output=out {override}") == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


def test_regdb_expands_to_ten_trials():
    combinations = list_combinations(Sweep(), {"model": "gle"}, {"dataset": ["regdb", "sysu"]})
    assert [combination.settings["dataset"].get("trial") for combination in combinations] == [*range(1, 11), None]
    assert len({combination.name for combination in combinations}) == 11


def test_too_many_combinations_raise_error():
    with pytest.raises(ReidError, match="1,000,000,000 combinations"):
        list_combinations(Sweep(), {}, {key: range(1000) for key in "abc"})


@pytest.mark.parametrize("name", sorted(file.stem for file in CONFIGS.glob("sweep/*.yaml")))
def test_shortened_builtin_sweep_finishes(name, tiny_model, monkeypatch):
    sweep, rows = read_sweep(name), {}
    for label, row in sweep.rows.items():
        options = tiny_model((sweep.settings | row)["model"])
        rows[label] = row | {f"model.{key}": value for key, value in options.items()}
    monkeypatch.setattr("reidzoo.jobs.sweeps.arguments.read_sweep", lambda _: sweep.model_copy(update={"rows": rows}))
    training = {"epochs": 2, "max_steps": 1, "batch_size": 16, "loggers": []}
    dataset = {"name": "demo", "identities": 8, "shots": 2}
    benchmark(sweep=name, dataset=dataset, train=training, seed=0, pictures=False, output="out")
    labels = dict.fromkeys(row["method"].removesuffix(" train.epochs=2") for row in read_rows())
    assert list(labels) == list(sweep.rows)
    for node in sweep.grid["dataset"]:  # the datasets that the demo stands in for
        DATASETS.parse_options(node if isinstance(node, dict) else {"name": node})


def test_row_label_names_a_setting_that_the_command_replaces():
    sweep = Sweep(rows={"one token": {"model.tokens": 1}, "two tokens": {"model.tokens": 2}})
    combinations = list_combinations(sweep, {"model": "gltt", "model.tokens": 2}, {})
    assert [combination.label for combination in combinations] == ["one token model.tokens=2", "two tokens"]
