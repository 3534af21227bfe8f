import unicodedata

import pytest

from reidzoo import ReidError
from reidzoo.datasets.path_matching import match_paths

TEST_PATHS = ["/data/set/query/Zoë/1.jpg", "/data/set/gallery/Zoë/1.jpg", "/data/set/gallery/Max/2.jpg"]
DATASET_PATHS = [*TEST_PATHS, "/data/set/train/Kim/3.jpg"]
RELATIVE_PATHS = [path.removeprefix("/data/set/") for path in TEST_PATHS]


@pytest.mark.parametrize(
    "convert",
    [
        str,
        "./{}".format,
        "/mnt/other/copy/{}".format,
        lambda path: f"C:/Users/me/{path}".replace("/", "\\"),
        lambda path: unicodedata.normalize("NFD", path),
        lambda path: "2.jpg" if "Max" in path else path,
    ],
)
def test_paths_match_under_any_root_and_separator(convert):
    stored_paths = ["/other/gt_bbox/Zoë/1.jpg", *map(convert, RELATIVE_PATHS[::-1])]
    assert match_paths(TEST_PATHS, DATASET_PATHS, stored_paths, "file").tolist() == [3, 2, 1]


def test_longest_common_suffix_wins():
    stored_paths = [f"/mnt/{root}/{path}" for root in ("backup", "set") for path in RELATIVE_PATHS]
    assert match_paths(TEST_PATHS, DATASET_PATHS, stored_paths, "file").tolist() == [3, 4, 5]


@pytest.mark.parametrize(
    ("stored_paths", "message"),
    [
        (["gt_bbox/Zoë/1.jpg", *RELATIVE_PATHS[1:]], r"no row for 1 of the 3 images: /data/set/query/Zoë/1\.jpg"),
        ([*RELATIVE_PATHS, "./gallery/Max/2.jpg"], r"several rows for gallery/Max/2\.jpg"),
        (["Zoë/1.jpg", "Max/2.jpg"], r"ambiguous paths: Zoë/1\.jpg \(which fits"),
        ([f"{root}/{path}" for root in "ab" for path in RELATIVE_PATHS], r"a/query/Zoë/1\.jpg and b/query/Zoë/1\.jpg"),
    ],
)
def test_missing_duplicate_or_ambiguous_rows_raise_error(stored_paths, message):
    with pytest.raises(ReidError, match=message):
        match_paths(TEST_PATHS, DATASET_PATHS, stored_paths, "file")
