from pathlib import Path

import numpy as np
import pytest

from reidzoo import ReidError, evaluate_distances
from reidzoo.core.labels import merge_float_spellings
from reidzoo.datasets.csv_file import read_columns


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("1 1.0 1.00 -2.0 -2", "1 1 1 -2 -2"),
        ("007 7 7.0 70", "007 7 7 70"),
        ("1.1 1.10 2.0 a.0 a", "1.1 1.10 2.0 a.0 a"),
    ],
)
def test_merge_float_spellings_merges_only_equal_integers(labels, expected):
    assert merge_float_spellings(labels.split(), "identity") == expected.split()


def test_integer_among_fractions_raises_error():
    with pytest.raises(ReidError, match=r"labels 3, 3\.0 and 3\.1"):
        merge_float_spellings(["3.1", "3.0", "3"], "identity")


def test_table_merges_labels_but_not_paths():
    Path("table.csv").write_text("path;identity;camera\n1;4;2.0\n1.0;4.0;2\n")
    columns = read_columns(Path("table.csv"), ["path", "identity", "camera"]).values
    assert columns == {"path": ["1", "1.0"], "identity": ["4", "4"], "camera": ["2", "2"]}


def test_float_query_identity_matches_text_gallery_identity():
    assert evaluate_distances(np.array([[1.0, 2.0]]), [7.0], ["8", "7"]).mAP == 0.5
