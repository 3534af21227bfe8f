import numpy as np
import pytest
import torch

from reidzoo import ReidError, evaluate, evaluate_distances

RANDOM = np.random.default_rng(0)
CASE = {
    "query_features": RANDOM.standard_normal((8, 5)),
    "gallery_features": RANDOM.standard_normal((30, 5)),
    "query_ids": np.arange(8) % 4,
    "gallery_ids": np.arange(30) % 5,
    "query_cameras": np.arange(8) % 3,
    "gallery_cameras": np.arange(30) % 3,
}


def make_read_only(array):
    array = np.asfortranarray(array).copy(order="F")
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "convert",
    [
        make_read_only,
        np.ndarray.tolist,
        lambda array: torch.tensor(array, requires_grad=array.ndim == 2),
        lambda array: array if array.ndim == 2 else [f"name {label}" for label in array],
        lambda array: array if array.ndim == 2 else array.astype(str).astype(object),
    ],
)
def test_array_and_label_types_give_equal_metrics(convert):
    assert evaluate(**{name: convert(value) for name, value in CASE.items()}).to_dict() == evaluate(**CASE).to_dict()


def test_ranking_ignores_autocast():
    with torch.autocast("cpu"):
        assert evaluate([[1.0, 0]], [[1, 2e-3], [1, 1e-3]], [1], [2, 1]).rank1 == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query_features": np.full((8, 5), np.nan)}, "query features contain NaN"),
        ({"gallery_features": np.where(np.eye(30, 5), -np.inf, 1)}, "gallery features contain NaN"),
        ({"query_features": np.ones((8, 6))}, "has 6 dimensions"),
        ({"gallery_features": np.ones((0, 5))}, "must be a matrix"),
        ({"query_ids": np.arange(7)}, "must have 8 labels"),
        ({"query_ids": [None] * 8}, "missing values"),
        ({"query_ids": [np.nan, *"0123012"]}, "missing values, written as 'nan'"),
        ({"gallery_cameras": ["", "1", "2"] * 10}, "missing values, written as ''"),
        ({"query_cameras": ["01", "02"] * 4}, "the number 1, and the other the string '01'"),
        ({"query_cameras": ["c1", "c2"] * 4}, "the number 1, and the other the string 'c1'"),
        ({"query_cameras": ["A", "b"] * 4, "gallery_cameras": ["a", "b"] * 15}, "'A' and 'a'"),
        ({"query_cameras": None}, "or neither"),
        ({"metric": "cosin"}, "Did you mean 'cosine'"),
        ({"protocol": "sysu"}, "numbered 1 to 6"),
        ({"query_cameras": np.zeros(8), "gallery_cameras": np.zeros(30)}, "only one camera"),
    ],
)
def test_invalid_input_raises_error(change, message):
    with pytest.raises(ReidError, match=message):
        evaluate(**CASE | change)


@pytest.mark.parametrize(
    "convert",
    [lambda x: x + 2**40, lambda x: -np.exp(-3.0 * x), lambda x: x.astype(np.uint16), lambda x: x.astype(">f4")],
)
def test_distances_keep_their_order_in_any_dtype(convert):
    distances = np.arange(200)[None, ::-1]
    gallery_ids = np.isin(np.arange(200), [0, 100])  # ranks 200 and 100
    assert evaluate_distances(convert(distances), [True], gallery_ids).mAP == pytest.approx((1 / 100 + 2 / 200) / 2)
