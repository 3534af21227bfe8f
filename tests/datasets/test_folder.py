import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from reidzoo import ReidError, build_dataset, build_model, evaluate_model, inspect_dataset, train
from reidzoo.cli.main import main

NAMES = ["007", "7", "=SUM(A1)", "Ünal Öz", "田中", "a b", "Val", "x,y"]


def write_images(root, names=NAMES, files=("gate/1.jpg", "gate/2.PNG", "hall/3_c12.webp", "hall/4.tif")):
    for name in names:
        for file in files:
            (path := Path(root, name, file)).parent.mkdir(parents=True, exist_ok=True)
            seed = list(str(path).encode())
            Image.fromarray(np.random.default_rng(seed).integers(0, 255, (16, 8, 3), np.uint8)).save(path)
    return {"name": "folder", "root": str(root)}


def list_sorted_paths(table):
    return sorted(table.source)


def test_seeded_split_has_disjoint_identities_and_disjoint_query_and_gallery(caplog):
    node = write_images("my crops")
    for other_file in (
        "my crops/7/notes.txt",
        "my crops/stray.jpg",
        "my crops/7/.DS_Store",
        "my crops/7/._1.jpg",
        "my crops/runs/a.png",
    ):
        Path(other_file).parent.mkdir(exist_ok=True)
        Path(other_file).touch()
    dataset = build_dataset(**node)
    trial, test_identities = dataset.protocols[0].trials[0], set(dataset.test.identity)
    assert (len(dataset.train), len(dataset.test), dataset.protocols[0].name) == (24, 8, "no_cameras")
    assert sorted([*dataset.identity_names, *test_identities]) == sorted(NAMES)
    assert not set(trial.query) & set(trial.gallery)
    assert [name in caplog.text for name in ("notes.txt", "stray.jpg", "DS_Store")] == [True, True, False]
    assert (
        test_identities
        == set(build_dataset(**node).test.identity)
        != set(build_dataset(**node, split_seed=1).test.identity)
    )
    assert len(build_dataset(**node, test_share=1).test) == 32


def test_cameras_are_parsed_from_directories_or_file_names():
    dataset = build_dataset(**write_images("a"), camera="folder")
    assert (dataset.info.cameras, dataset.protocols[0].name) == (("gate", "hall"), "cross_camera")
    assert build_dataset(**write_images("b", files=["1_c1.jpg", "2_c12.jpg"]), camera=r"_c(\d+)").info.cameras == (
        "1",
        "12",
    )
    with pytest.raises(ReidError, match="finds no camera"):
        build_dataset("folder", "a", camera=r"_c(\d+)")


@pytest.mark.parametrize(("test_splits", "query_count"), [(["Query", "gallery"], 8), (["test"], 2), (["val"], 2)])
def test_split_directories_are_used(test_splits, query_count):
    write_images("data/TRAIN", NAMES[:3])
    for split in test_splits:
        write_images(f"data/{split}", NAMES[3:5])
    dataset = build_dataset("folder", "data")
    assert (dataset.info.identities, len(dataset.protocols[0].trials[0].query)) == (3, query_count)
    write_images("data/extra", NAMES[:1])
    with pytest.raises(ReidError, match="Move the others out"):
        build_dataset("folder", "data")


def test_directory_without_identities_raises_error():
    with pytest.raises(ReidError, match="identity directories"):
        build_dataset("folder", write_images("data", ["flat"], ["1.jpg"])["root"] + "/flat")


@pytest.mark.parametrize("camera", [None, "folder"])
def test_run_writes_split_file_and_leaves_dataset_unchanged(camera, tiny_run):
    node = write_images("data") | {"camera": camera}
    before = {path: path.stat().st_mtime_ns for path in Path("data").rglob("*")}
    metrics = train(tiny_run(dataset=node))
    assert {path: path.stat().st_mtime_ns for path in Path("data").rglob("*")} == before
    assert ",=SUM" not in Path("run/split.csv").read_text()
    assert list_sorted_paths(build_dataset("table", "run/split.csv").train) == list_sorted_paths(
        build_dataset(**node).train
    )
    reevaluated = evaluate_model(weights="run", dataset={"name": "table", "root": "run/split.csv"}, precision="fp32")
    assert (reevaluated.queries, reevaluated.gallery_size) == (metrics.queries, metrics.gallery_size)


def test_identities_that_the_weights_trained_on_are_never_tested(tiny_run):
    node = write_images("data")
    train(tiny_run(dataset=node))
    assert evaluate_model(weights="run", dataset=node | {"test_share": 1}, output="all").queries == 2
    assert "without 6 seen" in json.loads(Path("all/metrics.json").read_text())["variant"]
    train(tiny_run(weights="run", dataset=write_images("other"), output="tuned"))
    assert evaluate_model(weights="tuned", dataset=node | {"test_share": 1}).queries == 2
    for name in set(build_dataset(**node).test.identity):
        shutil.rmtree(Path("data", name))
    with pytest.raises(ReidError, match="trained on every test identity"):
        evaluate_model(weights="run", dataset=node)


def test_several_datasets_are_trained_on_and_another_is_tested(tiny_run):
    demo = {"name": "demo", "identities": 8, "shots": 2}
    sources = [write_images("a") | {"camera": "folder"}, write_images("b") | {"camera": "folder"}, demo]
    metrics = train(tiny_run(dataset=demo | {"seed": 5}, **{"train.datasets": sources, "train.max_steps": 1}))
    info = build_model(weights="run").trained_on
    assert (info.name, info.identities, len(info.cameras)) == ("folder+folder+demo", 8 + 8 + 8, 2 + 2 + 6)
    assert info.cameras[info.find_camera_indices("demo", ["1"])[0]] == "demo/1"
    assert train(resume="run").mAP == metrics.mAP
    with pytest.raises(ReidError, match="both trained and tested on"):
        train(tiny_run(dataset=write_images("a") | {"test_share": 1}, output="leak", **{"train.datasets": sources}))


def test_inspect_reports_each_problem(capsys):
    write_images("data/train", NAMES[:3])
    write_images("data/train", ["lonely"], ["1.jpg"])
    write_images("data/query", [*NAMES[2:5], "impostor"], ["q.jpg"])
    write_images("data/gallery", NAMES[2:5])
    dataset = {"name": "folder", "root": "data"}
    inspection = inspect_dataset(dataset=dataset, model={"backbone": "test_resnet"}, output="batch.png")
    assert inspection.splits["train"] == (13, 4, 0, {"visible": 13})
    assert [Path(path).parent.name for path in inspection.unmatched_queries] == ["impostor"]
    assert (inspection.errors, inspection.visualization_path, capsys.readouterr().out) == ([], Path("batch.png"), "")
    for finding in (
        "1 queries have no valid match: ",
        "only one image: lonely",
        "training and test: =SUM(A1)",
        "0 images are in both",
    ):
        assert finding in str(inspection)
    assert Image.open("batch.png").width > 500

    Image.open("data/train/7/gate/2.PNG").save("data/gallery/田中/copy.bmp")
    assert main(["inspect", "dataset=folder", "dataset.root=data", "model=osnet_x0_25"]) == 2
    printed, error = capsys.readouterr()
    assert "copy.bmp = " in printed
    assert "1 test images are also trained on" in error
    assert "needs 128 images" in error


@pytest.mark.parametrize(
    ("names", "message"),
    [(["anna", "Anna."], r"identities .* 'Anna\.' and 'anna'"), (["007", "7"], "cameras .* 'Gate' and 'gate'")],
)
def test_ambiguous_spellings_are_rejected(names, message):
    with pytest.raises(ReidError, match=message):
        build_dataset(**write_images("data", names, ["gate/1.jpg", "Gate/2.jpg"]), camera="folder")


def test_float_spellings_of_directory_names_are_merged():
    dataset = build_dataset(
        **write_images("data", ["1", "1.0", "2"], ["3/a.jpg", "3.0/b.jpg", "4/c.jpg"]), camera="folder", test_share=0
    )
    assert (dataset.identity_names, dataset.info.cameras) == (["1", "2"], ("3", "4"))


def test_junk_directories_are_neither_trained_on_nor_tested():
    dataset = build_dataset(**write_images("data", ["-1", "Junk", "0000", "a", "b", "c"]))
    assert sorted({*dataset.identity_names, *dataset.test.identity}) == ["0000", "a", "b", "c"]


def test_camera_directories_need_camera_parent():
    node = write_images("data", ["Camera 1", "cam_hall"], ["anna/1.jpg", "cam/1.jpg", "camilla/1.jpg"])
    with pytest.raises(ReidError, match=r"dataset\.camera=parent"):
        build_dataset(**node)
    dataset = build_dataset(**node, camera="parent", test_share=0)
    assert (dataset.identity_names, dataset.info.cameras) == (["anna", "cam", "camilla"], ("Camera 1", "cam_hall"))


def test_benchmark_split_directories_are_not_identities():
    with pytest.raises(ReidError, match="named as splits"):
        build_dataset(**write_images("VeRi", ["image_train", "image_query", "image_test"], ["1.jpg"]))


def test_copies_of_a_query_do_not_count_as_matches(tiny_run):
    node = write_images("data", files=["1.jpg", "2.jpg", "3.jpg"]) | {"test_share": 1}
    settings = {key: value for key, value in tiny_run(dataset=node, output=None).items() if "train" not in key}
    expected = evaluate_model(settings)
    for name in NAMES:
        shutil.copy(f"data/{name}/1.jpg", f"data/{name}/4.jpg")
    actual = evaluate_model(settings)
    assert actual.gallery_size == expected.gallery_size + len(NAMES)
    assert actual.mAP <= expected.mAP < 0.6


def test_junk_mask_for_calibration_hides_copies():
    node = write_images("data", ["a", "b"], ["gate/1.jpg", "hall/2.jpg"])
    shutil.copy("data/a/gate/1.jpg", "data/a/hall/3.jpg")
    dataset = build_dataset(**node, camera="folder", test_share=1)
    (is_hidden,) = dataset.protocols[0].junk.between(dataset.test.take([0]), dataset.test)
    assert [Path(path).name for path in dataset.test.source[is_hidden]] == ["1.jpg", "3.jpg"]


def test_dataset_without_test_split_is_accepted_only_for_training(tiny_run):
    node = write_images("data") | {"test_share": 0}
    train(tiny_run("bot", dataset=node, **{"train.max_steps": 1, "train.validation": 2}))
    assert len(build_dataset("table", "run/split.csv", test_share=0).train) == 4 * (len(NAMES) - 2)
    inspection = inspect_dataset(dataset=node, model={"backbone": "test_resnet", "image_size": [32, 16]})
    assert (list(inspection.splits), inspection.errors) == (["train"], [])
    with pytest.raises(ReidError, match="no test split"):
        evaluate_model(weights="run", dataset=node)
