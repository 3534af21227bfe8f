"""The other columns of `dataset=table`, and the clothes-changing protocol that reads one of them."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from reidzoo import ReidError, build_dataset, build_model
from reidzoo.core.labels import parse_column
from reidzoo.datasets.combined import combine_training_sets
from reidzoo.datasets.holdout import split_holdout
from reidzoo.datasets.split_file import write_split
from reidzoo.datasets.summary import find_unmatched_queries
from reidzoo.inference.encoding import build_loader
from reidzoo.runtime.devices import Runtime

ROW_COUNT = 32
COLUMNS = {
    "Clothes_ID": lambda row: ("red", "blue")[row % 4 == 3],
    "track_id": lambda row: row,
    "height": lambda row: "" if row == 5 else row / 2,
    '"note, free"': lambda row: f"00{row}",
    "viewpoint": lambda row: row % 3,
}


def write_table(name="table.csv", columns=COLUMNS, **options):
    """Eight identities have four images each, from alternating cameras. A file is named after its row."""
    lines = [",".join(["path", "identity", "camera", *columns])]
    for row in range(ROW_COUNT):
        Image.new("RGB", (4, 8), (row, 0, 0)).save(f"{row}.bmp")
        lines.append(",".join(map(str, [f"{row}.bmp", row // 4, row % 2, *(get(row) for get in columns.values())])))
    Path(name).write_text("\n".join(lines))
    return {"name": "table", "root": name, **options}


def get_file_rows(table):
    return [int(Path(path).stem) for path in table.source]


def assert_columns_follow_rows(table):
    rows = get_file_rows(table)
    assert table.get_column("track_id").tolist() == rows
    assert table.get_column("note, free").tolist() == [f"00{row}" for row in rows]
    np.testing.assert_equal(table.get_column("height"), [np.nan if row == 5 else row / 2 for row in rows])


@pytest.mark.parametrize(
    ("cells", "is_label", "expected"),
    [
        (["1", "-2", "170000000012345678"], False, np.array([1, -2, 170000000012345678])),
        (["1", "", "NA", "2.5e1"], False, np.array([1, np.nan, np.nan, 25])),
        (["1", "1.0", ""], True, np.array([1, 1, np.nan])),
        (["1.1", "1.10"], True, None),
        (["007", "7"], False, None),
        (["12345678901234567890"], False, None),
        (["2026-03-01T08:00", ""], False, None),
    ],
)
def test_parse_column_converts_only_lossless_numbers(cells, is_label, expected):
    expected = np.array(cells, object) if expected is None else expected
    np.testing.assert_array_equal(parse_column(cells, is_label), expected, strict=True)


def test_columns_survive_splits_and_split_file():
    dataset = build_dataset(**write_table(holdout=3))
    write_split(Path("split.csv"), dataset)
    reread = build_dataset("table", "split.csv")
    for table in (dataset.train, dataset.test, reread.train, reread.test):
        assert_columns_follow_rows(table)


def test_combined_datasets_fill_missing_columns():
    first = build_dataset(**write_table(test_share=0))
    second = build_dataset(**write_table("other.csv", {"track_id": lambda row: f"t{row}"}, test_share=0))
    train = combine_training_sets([first, second], first).train
    assert train.extras["track_id"][[1, ROW_COUNT + 1]].tolist() == ["1", "t1"]
    assert train.extras["clothes_id"][[1, ROW_COUNT + 1]].tolist() == ["red", ""]
    np.testing.assert_equal(train.extras["height"][[1, ROW_COUNT + 1]], [0.5, np.nan])


def test_only_numeric_columns_reach_batch(tiny_model):
    dataset = build_dataset(**write_table(test_share=0))
    loader = build_loader(build_model("bot", **tiny_model("bot")), dataset.train, "table", Runtime.choose("cpu"))
    (batch,) = loader.iter_batches([np.array([7, 2])])
    expected = {"track_id": [7, 2], "height": [3.5, 1], "custom_viewpoint": [1, 2]}
    assert {name: values.tolist() for name, values in batch.extras.items()} == expected


def test_columns_do_not_change_stored_digests_or_cameras():
    def describe(columns):
        table = build_dataset(**write_table(columns=columns)).train
        return table.compute_fingerprint(with_poses=True), table.compute_content_digest(), table.training_cameras

    # Stored runs and sweeps hold these values.
    assert describe(COLUMNS | {"pair": str}) == describe({}) == ("facec739c1d23803", "57ba9c09e3534574", ("0", "1"))


def test_custom_column_digest_covers_numeric_columns():
    first, edited_number, edited_text = (
        build_dataset(**write_table(columns=COLUMNS | edits)).train.compute_custom_column_digest()
        for edits in ({}, {"height": str}, {'"note, free"': hex})
    )
    assert edited_number != first == edited_text
    assert build_dataset(**write_table(columns={})).train.compute_custom_column_digest() == ""


def test_caption_rows_keep_their_columns():
    write_table()
    lines = ["path,identity,split,caption,score", "0.bmp,a,train,one,1", "1.bmp,b,train,two,2", "0.bmp,a,train,three,3"]
    Path("captions.csv").write_text("\n".join([*lines, ",c,query,four,4", "2.bmp,c,gallery,,5"]))
    write_split(Path("split.csv"), build_dataset("table", "captions.csv", task="text"))
    for name in ("captions.csv", "split.csv"):
        dataset = build_dataset("table", name, task="text")
        assert (dataset.train.extras["score"].tolist(), dataset.test.extras["score"].tolist()) == (
            [1, 1, 3, 2, 2],
            [4, 5],
        )


@pytest.mark.parametrize("split", ["test_share", "holdout", "validation"])
def test_clothes_changing_protocol_precedes_standard_one(split):
    options = {"holdout": 2} if split == "holdout" else {}
    dataset = build_dataset(**write_table(protocol="clothes_changing", **options))
    dataset = split_holdout(dataset, 2) if split == "validation" else dataset
    assert [protocol.name for protocol in dataset.protocols] == ["clothes_changing", "cross_camera"]
    # Of an identity's rows, 0 and 1 are queries, and only row 3 has other clothes. It shares a camera with row 1.
    unmatched = [dataset.test.take(find_unmatched_queries(dataset.test, protocol)) for protocol in dataset.protocols]
    assert [[row % 4 for row in get_file_rows(table)] for table in unmatched] == [[1, 1], []]


def test_content_digest_covers_clothes_only_under_their_protocol():
    def compute_digest(get_clothes, protocol):
        node = write_table(columns={"clothes_id": get_clothes}, protocol=protocol)
        return build_dataset(**node).test.compute_content_digest()

    assert compute_digest(hex, "clothes_changing") == compute_digest(hex, "clothes_changing")
    assert compute_digest(hex, "clothes_changing") != compute_digest(oct, "clothes_changing")
    assert compute_digest(hex, "standard") == compute_digest(oct, "standard")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({}, "needs a column named clothes_id"),
        ({"clothes_id": lambda row: row % 4 or ""}, "missing values"),
        ({"clothes_id": lambda row: ("Red", "red")[row % 2]}, "differ only in letter case"),
        ({"clothes_id": lambda row: ("1", "1.0", "1", "1")[row % 4] if row else "a"}, "no query has a match with"),
    ],
)
def test_invalid_clothes_labels_raise_error_only_under_their_protocol(columns, message):
    assert build_dataset(**write_table(columns=columns)).has_test_split
    with pytest.raises(ReidError, match=message):
        dataset = build_dataset(**write_table(columns=columns, protocol="clothes_changing"))
        find_unmatched_queries(dataset.test, dataset.protocols[0])
