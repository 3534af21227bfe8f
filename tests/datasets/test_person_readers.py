"""The readers are tested on empty files with each dataset's real directory layout and file names."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from reidzoo import ReidError, build_dataset

MARKET = {
    "bounding_box_train": [
        "0007_c2s3_070952_01.jpg",
        "0002_c1s1_000451_03.jpg",
        "0002_c6s1_000551_01.JPG",
        "Thumbs.db",
    ],
    "query": ["1488_c1s6_023021_00.jpg.jpg", "._1488_c1s6_023021_00.jpg"],
    "bounding_box_test": ["-1_c3s1_000006_00.jpg", "0000_c1s1_000151_01.jpg", "1488_c2s3_065202_02.jpg"],
    "gt_bbox": ["1488_c1s6_023021_00.jpg", "1488_c1s6_023046_00.jpg", "1488_c2s3_065202_00.jpg"],
}


def make_tree(root, directories):
    for directory, names in directories.items():
        for name in names:
            Path(root, directory, name).parent.mkdir(parents=True, exist_ok=True)
            Path(root, directory, name).touch()


def list_labels(dataset):
    """(identity, camera) pairs of train, query and gallery."""
    trial = dataset.protocols[0].trials[0]
    tables = dataset.train, dataset.test.take(trial.query), dataset.test.take(trial.gallery)
    return [list(zip(table.identity.tolist(), table.camera.tolist(), strict=True)) for table in tables]


@pytest.mark.parametrize("root", ["data/market1501", "data/Market-1501-v15.09.15", "data/MARKET1501/c9_1/deep/er"])
def test_market_drops_junk_and_keeps_distractors(root, caplog):
    make_tree(root, {directory.title(): names for directory, names in MARKET.items()})
    make_tree(Path(root).parent / "__MACOSX", MARKET)
    assert list_labels(build_dataset("market1501")) == [[(0, 1), (0, 6), (1, 2)], [(1488, 1)], [(0, 1), (1488, 2)]]
    assert "not comparable" in caplog.text


def test_market_multi_query_is_located_through_environment_variable(monkeypatch):
    make_tree("elsewhere/market1501", MARKET)
    monkeypatch.setenv("REIDZOO_DATA", "elsewhere")
    dataset = build_dataset("market1501", multi_query=True)
    assert list_labels(dataset)[1] == [(1488, 1), (1488, 1)]
    assert dataset.protocols[0].pool_queries


@pytest.mark.parametrize(
    ("trees", "message"),
    [
        ({}, r"is not a directory.*bounding_box_train, query, bounding_box_test.*https://"),
        ({"d": {"train": ["a.jpg"]}}, "d contains train"),
        ({"d/a": MARKET, "d/b": MARKET}, r"more than once: \S+/a, \S+/b"),
        ({"d": MARKET | {"query": ["holiday.jpg"]}}, "holiday.jpg is not named like"),
        ({"d": MARKET | {"query": ["Thumbs.db"]}}, "contains no images"),
    ],
)
def test_missing_or_invalid_layout_raises_error(trees, message):
    for root, directories in trees.items():
        make_tree(root, directories)
    with pytest.raises(ReidError, match=message):
        build_dataset("market1501", "d")


def test_file_names_distinguish_datasets_with_equal_layout():
    make_tree("sets/market1501", MARKET)
    for name in ("dukemtmc", "msmt17"):
        with pytest.raises(ReidError, match="is not named like"):
            build_dataset(name, "sets")
    make_tree("sets/DukeMTMC-reID", {directory: ["0005_c2_f0046985.jpg"] for directory in MARKET})
    assert [list_labels(build_dataset(name, "sets"))[1] for name in ("market1501", "dukemtmc")] == [
        [(1488, 1)],
        [(5, 2)],
    ]


def test_duke_logs_withdrawal_warning(caplog):
    make_tree("data/dukemtmc-reid/DukeMTMC-reID", {directory: ["0005_c2_f0046985.jpg"] for directory in MARKET})
    assert list_labels(build_dataset("dukemtmc")) == [[(0, 2)], [(5, 2)], [(5, 2)]]
    assert "withdrawn" in caplog.text


def make_msmt(train, test, text=lambda line: line + "\n"):
    for split, directory, identity, camera in [
        ("train", train, 0, 1),
        ("val", train, 0, 12),
        ("query", test, 0, 15),
        ("gallery", test, 3, 2),
    ]:
        name = f"{identity:04d}/{identity:04d}_000_{camera:02d}_0303morning_0008_0_ex.jpg"
        make_tree("MSMT17", {directory: [name]})
        Path(f"MSMT17/list_{split}.txt").write_bytes(text(f"{name} {identity}").encode())


@pytest.mark.parametrize(
    "text", [lambda line: line, lambda line: "\ufeff" + line.replace("/", "\\").replace(" ", "\t") + " \r\n\r\n"]
)
@pytest.mark.parametrize(
    ("version", "directories"), [("V1", ("train", "test")), ("V2", ("mask_train_v2", "mask_test_v2"))]
)
def test_msmt_versions(version, directories, text):
    make_msmt(*directories, text)
    dataset = build_dataset("msmt17", ".")
    assert (dataset.variant, list_labels(dataset)) == (version, [[(0, 1), (0, 12)], [(0, 15)], [(3, 2)]])
    assert list_labels(build_dataset("msmt17", ".", train_only=True))[0] == [(0, 1)]


def test_msmt_invalid_line_or_missing_image_raises_error():
    make_msmt("train", "test")
    next(Path("MSMT17/test/0003").iterdir()).unlink()
    with pytest.raises(ReidError, match=r"list_gallery\.txt lists images that do not exist"):
        build_dataset("msmt17", ".")
    Path("MSMT17/list_val.txt").write_text("\nno_identity.jpg\n")
    with pytest.raises(ReidError, match=r"list_val\.txt, line 2"):
        build_dataset("msmt17", ".")


def test_msmt_repack_keeps_identity_zero_and_two_digit_cameras():
    make_tree("msmt", {directory: ["0000_c14_0031.jpg"] for directory in MARKET})
    assert list_labels(build_dataset("msmt17", "msmt")) == [[(0, 14)]] * 3


def test_cuhk03_reads_split_directories():
    make_tree("cuhk03-np/detected", {directory: ["0001_c1_1.png"] for directory in MARKET})
    make_tree("cuhk03-np/labeled", {directory: ["0003_c2_27.png"] for directory in MARKET})
    assert list_labels(build_dataset("cuhk03", "."))[1] == [(1, 1)]
    assert list_labels(build_dataset("cuhk03", ".", variant="labeled"))[1] == [(3, 2)]


CUHK03_NAMES = [
    "1_001_1_01.png",
    "1_001_2_06.png",
    "1_002_1_02.png",
    "1_002_2_07.png",
    "2_001_1_01.png",
    "2_001_2_10.png",
]
CUHK03_LABELS = [[(0, 1), (0, 2)], [(2, 1), (844, 1)], [(2, 2), (844, 2)]]


def write_cuhk03_split():
    split = {"filelist": np.array(CUHK03_NAMES, dtype=object), "labels": [1, 1, 2, 2, 844, 844], "camId": [1, 2] * 3}
    split |= {"train_idx": [1, 2], "query_idx": [3, 5], "gallery_idx": [4, 6]}
    savemat("cuhk03_new_protocol_config_detected.mat", split, oned_as="column")


def test_cuhk03_reads_torchreid_layout():
    write_cuhk03_split()
    make_tree(".", {"images_detected": CUHK03_NAMES})
    assert list_labels(build_dataset("cuhk03", ".")) == CUHK03_LABELS


def test_cuhk03_release_is_extracted_outside_dataset_directory(tmp_path):
    h5py = pytest.importorskip("h5py")
    write_cuhk03_split()
    Path("cuhk03_release").mkdir()
    pixels = np.random.default_rng(0).integers(256, size=(8, 4, 3), dtype=np.uint8)
    with h5py.File("cuhk03_release/cuhk-03.mat", "w") as file:
        empty, pairs = (
            file.create_dataset("empty", data=[0, 0]),
            file.create_dataset("detected", (1, 2), h5py.ref_dtype),
        )
        for pair, people in enumerate([2, 1]):
            cells = file.create_dataset(f"pair{pair}", (10, people), h5py.ref_dtype)
            pairs[0, pair] = cells.ref
            for slot, person in np.ndindex(10, people):
                name = f"{pair + 1}_{person + 1:03d}_{1 if slot < 5 else 2}_{slot + 1:02d}.png"
                cells[slot, person] = (file.create_dataset(name, data=pixels.T) if name in CUHK03_NAMES else empty).ref
    before = set(tmp_path.rglob("*"))
    dataset = build_dataset("cuhk03", ".")
    assert list_labels(dataset) == CUHK03_LABELS
    assert np.array_equal(Image.open(dataset.test.source[0]), pixels)
    assert set(tmp_path.rglob("*")) == before
