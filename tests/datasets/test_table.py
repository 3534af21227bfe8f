from pathlib import Path

import pytest
from PIL import Image

from reidzoo import ReidError, build_dataset
from reidzoo.datasets.summary import find_unmatched_queries

CLEAN = """\
path,identity,camera,split
my crops/a.jpg,007,gate,train
my crops/b.jpg,7,hall,train
my crops/c.jpg,Zoë,gate,query
my crops/d.jpg,Zoë,hall,gallery
my crops/e.jpg,Max,hall,gallery
"""


def read_table(text, encoding="utf-8", **options):
    Path("set/my crops").mkdir(parents=True, exist_ok=True)
    for name in "abcdefgh":
        Path(f"set/my crops/{name}.jpg").write_text(name)
    Path("set/list.csv").write_bytes(text.encode(encoding))
    return build_dataset("table", "set/list.csv", **options)


def list_columns(dataset):
    return [
        [column.tolist() for column in (table.source, table.identity, table.camera)]
        for table in (dataset.train, dataset.test)
    ]


def test_labels_stay_text_and_paths_are_relative_to_file(tmp_path):
    train, test = list_columns(read_table(CLEAN))
    assert train == [[str(tmp_path / "set/my crops" / name) for name in ("a.jpg", "b.jpg")], [0, 1], ["gate", "hall"]]
    assert test[1] == ["Zoë", "Zoë", "Max"]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("/", "\\"),
        CLEAN.replace("path,identity", '"Path","IDENTITY"').replace("train", "Train"),
        "My crops, spring,,\n\n" + CLEAN.replace("\n", ",\n,,,\n\n"),
    ],
)
def test_csv_dialects_give_equal_tables(text):
    assert list_columns(read_table(text)) == list_columns(read_table(CLEAN))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("identity", "person"), "no header with the columns"),
        (CLEAN.replace("camera", "identity"), "two columns named 'identity'"),
        (CLEAN.replace(",7,", ",,"), "line 3: the identity is empty"),
        (CLEAN.replace("Max", "#N/A"), "identities .* missing values, written as '#N/A'"),
        (CLEAN.replace("Max", "Unknown"), "give them the identity junk"),
        (CLEAN.replace("Max,hall", "Max,NULL"), "cameras .* missing values, written as 'NULL'"),
        (CLEAN.replace("Max", "1.23457E+15"), "rounded long numbers"),
        (CLEAN.replace("camera", "CamID"), "column 'camid' .* Rename it to 'camera'"),
        (CLEAN.replace("split", "subset"), "column 'subset' .* Rename it to 'split'"),
        (CLEAN.replace("query", "querry"), "line 4: unknown split 'querry'. Did you mean 'query'"),
        (CLEAN.replace("a.jpg", "a,b.jpg"), "line 2: there are more cells"),
        (CLEAN.replace("a.jpg", "z.jpg"), "do not exist: .*z.jpg"),
        (CLEAN.replace("gallery", "query"), "3 query and 0 gallery"),
        ("path,identity\n", "no rows"),
        (CLEAN.replace("e.jpg", "d.jpg"), "d.jpg under several identities"),
        ("path,identity\nmy crops/a.jpg,-1\n", "which marks junk"),
    ],
)
def test_invalid_file_raises_error(text, message):
    with pytest.raises(ReidError, match=message):
        read_table(text)


def test_non_utf8_file_raises_error():
    with pytest.raises(ReidError, match="Save it again as UTF-8"):
        read_table(CLEAN, "cp1252")


def test_single_camera_selects_no_cameras_protocol():
    dataset = read_table(CLEAN.replace("hall", "gate"))
    assert (dataset.protocols[0].name, len(find_unmatched_queries(dataset.test, dataset.protocols[0]))) == (
        "no_cameras",
        0,
    )


def test_only_same_camera_matches_raises_error():
    dataset = read_table(CLEAN.replace("Zoë,hall", "Zoë,gate"))
    with pytest.raises(ReidError, match="own camera"):
        find_unmatched_queries(dataset.test, dataset.protocols[0])


def test_table_without_splits_holds_out_identities():
    dataset = read_table(
        "path,identity\n" + "".join(f"my crops/{name}.jpg,{n // 2}\n" for n, name in enumerate("abcdefgh"))
    )
    trial = dataset.protocols[0].trials[0]
    assert (len(dataset.train), dataset.info.identities, len(set(dataset.test.identity))) == (4, 2, 2)
    assert (trial.query.tolist(), trial.gallery.tolist()) == ([0, 2], [1, 3])


def test_name_that_resembles_a_missing_value_is_a_label():
    assert list_columns(read_table(CLEAN.replace("Max", "Nan")))[1][1] == ["Zoë", "Zoë", "Nan"]


def test_repeated_test_rows_count_once():
    assert list_columns(read_table(CLEAN + "".join(CLEAN.splitlines(keepends=True)[3:5]))) == list_columns(
        read_table(CLEAN)
    )
    rows = "".join(f"my crops/{name}.jpg,{index // 2}\n" for index, name in enumerate("abcdefgh"))
    dataset = read_table("path,identity\n" + rows * 3)
    assert (len(dataset.train), len(dataset.test), len(dataset.protocols[0].trials[0].gallery)) == (12, 4, 2)


def test_junk_rows_are_dropped():
    assert list_columns(
        read_table(CLEAN + "my crops/f.jpg,-1,gate,query\nmy crops/g.jpg,-1,hall,gallery\n")
    ) == list_columns(read_table(CLEAN))


def test_query_whose_only_match_is_a_copy_is_rejected():
    dataset = read_table(CLEAN)
    Path("set/my crops/d.jpg").write_text("c")
    with pytest.raises(ReidError, match="copies of it"):
        find_unmatched_queries(dataset.test, dataset.protocols[0])


@pytest.mark.parametrize(
    ("columns", "box", "is_frame"),
    [
        ("xmin,ymin,xmax,ymax", "10,20,30,60", True),
        ("bb_left,bb_top,bb_width,bb_height", "-3.5,20,30,60", True),
        ("x,y,w,h", "0.5,0.5,0.1,0.2", True),
        ("bbox", '"[10, 20, 30, 60]"', True),
        ("x1,y1,x2,y2", "900,400,964,528", False),
        ("left,top,width,height", "0,0,64,128", False),
        ("width,height", "64,128", False),
    ],
)
def test_box_columns_are_rejected_only_for_full_frames(columns, box, is_frame):
    for index in range(4):
        Image.new("RGB", (64, 128)).save(f"{index}.png")
    Path("boxes.csv").write_text(f"path,identity,{columns}\n" + "".join(f"{n}.png,{n},{box}\n" for n in range(4)))
    if is_frame:
        with pytest.raises(ReidError, match=f"columns {columns.replace(',', ', ')}, and"):
            build_dataset("table", "boxes.csv")
    else:
        assert len(build_dataset("table", "boxes.csv", test_share=0).train) == 4
