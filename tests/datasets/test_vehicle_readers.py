"""The readers are tested on synthetic files in each dataset's real directory layout."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from reidzoo import ReidError, build_dataset, build_model, train
from reidzoo.inference.encoding import build_loader
from reidzoo.runtime.devices import Runtime


def write_image(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 8), tuple(random.Random(path).randbytes(3))).save(path)


def write_lines(path, lines):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("\ufeff" + " \r\n".join(lines) + "\r\n\r\n", encoding="utf-8")


def list_stems(dataset, rows):
    return [Path(path).stem for path in dataset.test.source[rows]]


@pytest.fixture
def veri776():
    for directory, vehicles, cameras in [
        ("train", range(1, 5), (1, 2, 20)),
        ("query", [30], [8]),
        ("test", (30, 31), (8, 12)),
    ]:
        for vehicle, camera in ((v, c) for v in vehicles for c in cameras):
            write_image(f"data/VeRi/VeRi/image_{directory}/{vehicle:04d}_c{camera:03d}_00049745_0.jpg")


def test_person_model_trains_on_veri776(veri776, tiny_run):
    assert build_dataset("veri776").test.camera.tolist() == [8, 8, 12, 8, 12]
    assert train(tiny_run("gltt", dataset="veri776")).gallery_size == 4


@pytest.fixture
def viewpoints(veri776):
    """Odd vehicles have viewpoint 6 and even ones 2. Camera 20's and camera 12's images are not listed."""
    for split, vehicles, cameras in [("train", range(1, 5), (1, 2)), ("test", (30, 31), [8])]:
        lines = [
            f"VeRi/image_{split}/{vehicle:04d}_c{camera:03d}_00049745_0.jpg 98 -1 {2 + 4 * (vehicle % 2)}"
            for vehicle in vehicles
            for camera in cameras
        ]
        write_lines(f"labels/keypoint_{split}.txt", lines)
    return {"name": "veri776", "viewpoints": "labels"}


def test_each_camera_and_viewpoint_gets_an_embedding_row(viewpoints, tiny_model):
    with_labels, without_labels = build_dataset(**viewpoints), build_dataset("veri776")
    assert with_labels.test.extras["viewpoint"].tolist() == [2, 2, -1, 6, -1]
    assert with_labels.test.camera.tolist() == without_labels.test.camera.tolist()

    def get_embedding_rows(trained_on):
        model = build_model("transreid", dataset=trained_on.info, **tiny_model("transreid"))
        return build_loader(model, with_labels.train, "veri776", Runtime.choose("cpu")).camera.tolist()

    assert get_embedding_rows(with_labels) == [1, 4, 2, 0, 3, 2] * 2
    assert get_embedding_rows(without_labels) == [0, 1, 2] * 4


def test_transreid_reports_missing_viewpoints(viewpoints, tiny_run):
    for output, dataset in {"with": viewpoints, "without": "veri776"}.items():
        train(tiny_run("transreid", dataset=dataset, output=output))
        departures = json.loads(Path(output, "metrics.json").read_text())["departures"]
        assert ("no viewpoint labels" in departures) == (output == "without")


@pytest.mark.parametrize(
    ("line", "message"), [("a.jpg 1 8", "line 1: expected a viewpoint"), ("a.jpg 3", "lists none")]
)
def test_invalid_viewpoint_file_raises_error(line, message, viewpoints):
    write_lines("labels/keypoint_test.txt", [line])
    with pytest.raises(ReidError, match=message):
        build_dataset(**viewpoints)


@pytest.fixture
def vehicleid():
    """Vehicles are interleaved and not in ascending order, and the sizes overlap."""
    lines = [f"{number:07d} {(9, 3, 5, 7)[number % 4]}" for number in range(20)]
    for line in lines:
        write_image(f"VehicleID_V1.0/image/{line[:7]}.jpg")
    for name, count in {"train_list": 8, "test_list_800": 12, "test_list_1600": 16, "test_list_2400": 20}.items():
        write_lines(f"VehicleID_V1.0/train_test_split/{name}.txt", lines[:count])
    return "."


def test_vehicleid_trials_match_reference_sampling(vehicleid):
    dataset = build_dataset("vehicleid", vehicleid)
    assert len(dataset.test) == 20
    for protocol, size, count in zip(dataset.protocols, ("small", "medium", "large"), (12, 16, 20), strict=True):
        assert (protocol.name, len(protocol.trials), protocol.junk.same_identity_and_camera) == (size, 10, False)
        for seed, trial in enumerate(protocol.trials):
            draw = random.Random(seed)
            gallery = [draw.choice(range(first, count, 4)) for first in range(4)]
            assert list(map(int, list_stems(dataset, trial.gallery))) == gallery
            assert list(map(int, list_stems(dataset, trial.query))) == [n for n in range(count) if n not in gallery]


def test_vehicleid_reversed_and_first_image_trials(vehicleid):
    usual, reverse, first = (
        build_dataset("vehicleid", vehicleid, size="medium", draw=draw).protocols[0].trials
        for draw in ("random", "reversed", "first_image")
    )
    assert np.array_equal(usual[3].gallery, reverse[3].query)
    assert [trial.gallery.tolist() for trial in first] == [[0, 1, 2, 3]]


def write_veri_wild(names, line, header=(), directory="train_test_split/", images="images"):
    rows = [(f"{vehicle:05d}/{10 * vehicle + n:06d}", vehicle, 20 + n) for vehicle in range(1, 5) for n in range(3)]
    for path, *_ in rows:
        write_image(f"VERI-Wild/{images}/{path}.jpg")
    write_lines(
        f"VERI-Wild/{directory}vehicle_info.txt",
        [*header, *(f"{path};{c};2018-03-09 11:00;x;SUV;red" for path, _, c in rows)],
    )
    for name, list_rows in zip(names, (rows[:6], [rows[n] for n in (7, 8, 10, 11)], rows[6::3]), strict=True):
        write_lines(f"VERI-Wild/{directory}{name}.txt", [line.format(*row) for row in list_rows])
    return {"name": "veri_wild", "root": ".", "size": "small"}


A, B = ("train_list", "test_3000", "test_3000_query"), ("train_list_start0", "test_3000_id", "test_3000_id_query")


@pytest.mark.parametrize(
    "tree",
    [
        {"names": A, "line": "{}", "header": ["id/image;Camera ID;Time;Model;Type;Color"]},
        {"names": A, "line": "{}.jpg", "directory": "", "images": "images/images"},
        {"names": B, "line": "{0}.jpg 0 {2}"},
        {"names": A, "line": "{0}.jpg 0 {2}"},
        {"names": B, "line": "{}"},
    ],
)
def test_veri_wild_reads_both_list_formats_under_both_names(tree):
    settings = write_veri_wild(**tree)
    fixed, one_shot = (build_dataset(**settings, protocol=protocol) for protocol in ("fixed", "one_shot"))
    assert (fixed.test.identity.tolist(), fixed.test.camera.tolist()) == ([3, 4, 3, 3, 4, 4], [20, 20, 21, 22, 21, 22])
    assert (fixed.info.identities, fixed.protocols[0].trials[0].query.tolist()) == (2, [0, 1])
    for seed, trial in enumerate(one_shot.protocols[0].trials):
        draw = random.Random(seed)
        assert list(map(int, list_stems(one_shot, trial.gallery))) == [
            draw.choice([30, 31, 32]),
            draw.choice([40, 41, 42]),
        ]
    assert not one_shot.protocols[0].junk.same_identity_and_camera


def test_veri_wild_rejects_lists_of_two_releases():
    settings = write_veri_wild(A, "{}")
    write_lines("VERI-Wild/train_test_split/test_3000_query.txt", ["00003/000030.jpg 0 5"])
    with pytest.raises(ReidError, match="mixes lists"):
        build_dataset(**settings)


def test_market_distractors_join_gallery_as_negatives():
    for directory in ("bounding_box_train", "query", "bounding_box_test"):
        write_image(f"market/{directory}/0002_c1s1_000451_03.jpg")
    with pytest.raises(ReidError, match="distractors were not found"):
        build_dataset("market1501", "market", distractors_500k=True)
    for name in ("0000_c3s1_000001_00", "-1_c2s1_000001_00"):
        write_image(f"market/distractors_500k/images/{name}.jpg")
    market = build_dataset("market1501", "market", distractors_500k=True)
    assert market.test.identity[market.protocols[0].trials[0].gallery].tolist() == [2, 0]
    assert len(build_dataset("market1501", "market").test) == 2
