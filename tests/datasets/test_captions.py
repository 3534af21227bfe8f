"""The readers are tested on synthetic files in each dataset's real directory layout."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from reidzoo import ReidError, build_dataset
from reidzoo.core.registry import SAMPLERS
from reidzoo.datasets.captions import build_caption_table, build_text_protocols
from reidzoo.models.phrases import extract_noun_phrases


def write_image(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 8)).save(path)


def list_trial_sources(dataset, protocol=0):
    trial = dataset.protocols[protocol].trials[0]
    return [[Path(source).name for source in dataset.test.source[rows]] for rows in (trial.query, trial.gallery)]


def write_pedes(file="CUHK-PEDES/reid_raw.json", key="file_path", last="test"):
    rows = [
        (1, "train", ["A red coat", "red"]),
        (2, "train", ["blue"]),
        (3, "val", ["green"]),
        (0, "test", ["x", "y", "z"]),
        (0, last, ["w"]),
    ]
    for number in range(5):
        write_image(Path(file).parent / f"imgs/train/{number}.png")
    records = [{"id": i, "split": s, "captions": c, key: f"train\\{n}.png"} for n, (i, s, c) in enumerate(rows)]
    Path(file).write_text(json.dumps(records), encoding="utf-8-sig")
    return "."


@pytest.mark.parametrize(
    ("name", "file", "key"),
    [
        ("cuhk_pedes", "CUHK-PEDES/reid_raw.json", "file_path"),
        ("icfg_pedes", "ICFG-PEDES/ICFG_PEDES.json", "file_path"),
        ("rstpreid", "RSTPReid/data_captions.json", "img_path"),
    ],
)
def test_pedes_readers_return_splits_and_word_counts(name, file, key):
    dataset = build_dataset(name, write_pedes(file, key), directions="both")
    assert (
        list_trial_sources(dataset)
        == list_trial_sources(dataset, 1)[::-1]
        == [["x", "y", "z", "w"], ["3.png", "4.png"]]
    )
    assert dict(dataset.info.words) == {"red": 2, "a": 1, "coat": 1, "blue": 1}  # training captions only
    assert list_trial_sources(build_dataset(name, ".", split="val")) == [["green"], ["2.png"]]
    assert [protocol.name for protocol in build_dataset(name, ".", holdout=1).protocols] == ["text_to_image"]


def test_unknown_split_raises_error():
    with pytest.raises(ReidError, match="'tset'"):
        build_dataset("cuhk_pedes", write_pedes(last="tset"))


@pytest.mark.parametrize(
    ("name", "path_pattern"),
    [
        ("flickr30k", "flickr30k_images/flickr30k_images/i{}.jpg"),
        ("coco", "val2014/i{}.jpg"),
        ("coco", "train2017/{:012d}.jpg"),
    ],
)
def test_karpathy_readers_return_splits(name, path_pattern):
    images = [
        {"filename": f"i{n}.jpg", "filepath": "val2014", "imgid": n, "cocoid": n, "split": split}
        | {"sentences": [{"raw": f"scene {n} {k}"} for k in range(6)]}
        for n, split in enumerate(["train", "restval", "val", "test", "test"])
    ]
    for n in range(5):
        write_image(path_pattern.format(n))
    Path("val2014").mkdir(exist_ok=True)  # a leftover beside the 2017 directories must not be read
    for prefix in ("train", "val"):
        Path(prefix + path_pattern.partition("/")[0][-4:]).mkdir(exist_ok=True)
    Path(f"dataset_{name}.json").write_text(json.dumps({"images": images}))
    dataset = build_dataset(name, ".")
    assert (dataset.info.identities, len(dataset.train)) == (2, 12)
    assert [list(map(len, list_trial_sources(dataset, protocol))) for protocol in (0, 1)] == [[10, 2], [2, 10]]
    assert len(list_trial_sources(build_dataset(name, ".", all_captions=True))[0]) == 12


def test_folds_contain_consecutive_images():
    table = build_caption_table((f"{n}.jpg", n, ["a", "b"]) for n in range(6))
    trials = build_text_protocols(table, fold=3)[0].trials
    assert [(table.identity[t.query].tolist(), table.identity[t.gallery].tolist()) for t in trials][1] == (
        [3, 3, 4, 4, 5, 5],
        [3, 4, 5],
    )


def read_table(*lines, header="path,identity,split,Caption", **options):
    for name in "abcd":
        write_image(f"{name}.png")
    Path("table.csv").write_text(
        "\n".join([header, "a.png,1,train,one", 'a.png,1,train,"two, 2"', "b.png,2,train,three", *lines])
    )
    return build_dataset("table", "table.csv", task="text", **options)


def test_caption_table_returns_queries_and_gallery():
    dataset = read_table(",3,query,a man in black and white", "c.png,3,gallery,", "d.png,4,test,five")
    assert list_trial_sources(dataset) == [["a man in black and white", "five"], ["c.png", "d.png"]]
    assert len(list_trial_sources(read_table(header="path,identity,notes,caption"))[1]) == 1  # held out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("c.png,3,test,", "line 5: the caption is empty"),
        ("c.png,3,test,...", "line 5: .* no words"),
        ("c.png,NULL,test,x", "missing values, written as 'NULL'"),
        (",3,query,x", "needs both"),
        ("a.png,1,test,x", "both training and testing"),
    ],
)
def test_invalid_caption_row_raises_error(line, message):
    with pytest.raises(ReidError, match=message):
        read_table(line)


def test_caption_table_skips_junk_rows():
    dataset = read_table("c.png,3,test,four", "d.png,-1,test,five")
    assert list_trial_sources(dataset) == [["four"], ["c.png"]]


def test_image_task_reads_table_with_captions():
    read_table("c.png,3,query,x", "d.png,3,gallery,")
    assert list_trial_sources(build_dataset("table", "table.csv")) == [["c.png"], ["d.png"]]


def test_phrases_are_read_from_file():
    Path("phrases.json").write_text(json.dumps({"a man in black and white": [[9, 24], [0, 5]]}))
    dataset = read_table("c.png,3,test,a man in black and white", phrases="phrases.json")
    assert extract_noun_phrases(dataset.test.source[1]) == [["a", "man"], ["black", "and", "white"]]
    with pytest.raises(ReidError, match="none of"):
        read_table("c.png,3,test,other", phrases="phrases.json")


def test_pair_sampler_yields_each_caption_once_with_its_image():
    rows = build_caption_table((f"{n}.jpg", n // 2, [f"{n} a", f"{n} b"]) for n in range(8))
    rows = rows.take(rows.identity != 1)
    plan = np.array(SAMPLERS.build({"name": "pairs"}, rows, 8).epoch(np.random.default_rng(0)))
    images, captions = (rows.source[half].ravel() for half in np.split(plan, 2, axis=1))
    assert [path[0] for path in images] == [text[0] for text in captions]
    assert len(set(captions)) == len(captions) == 12
