"""The junk rule: which gallery items are hidden from a query when it is scored.

`Junk` states the rule in terms of named columns, and `Junk.encode` reduces it to integer keys. The evaluator, the
dataset checks, calibration and the visualizations all compare those keys, so the rule is implemented only here.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from reidzoo.core.labels import mask_missing_values

if TYPE_CHECKING:
    from reidzoo.core.samples import SampleTable

CLOTHES_ID = "clothes_id"
IMAGE_DIGEST = "image_digest"  # a computed column, equal for copies of one image
SAME_IMAGE = ("identity", IMAGE_DIGEST)  # the rule that hides copies of a query
SAME_CLOTHES = ("identity", CLOTHES_ID)  # the rule that the clothes-changing protocol adds

Columns = Mapping[str, np.ndarray]  # equal-length label arrays by column name


class JunkKeys(NamedTuple):
    """An encoded junk rule: gallery item j is hidden from query i if `query[r, i] == gallery[r, j]` for any r.

    Attributes:
        query: int64 keys, `[rule_count, query_count]`.
        gallery: int64 keys, `[rule_count, gallery_size]`.
    """

    query: np.ndarray
    gallery: np.ndarray

    def compute_mask(self, gallery_rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return a `[query_count, len(gallery_rows)]` mask that is True for the hidden gallery items."""
        return np.logical_or.reduce(self.query[:, :, None] == self.gallery[:, None, gallery_rows])

    def mask_pairs(self, query_rows: np.ndarray, gallery_rows: np.ndarray) -> np.ndarray:
        """Return a mask that is True at i if `gallery_rows[i]` is hidden from `query_rows[i]`."""
        return np.logical_or.reduce(self.query[:, query_rows] == self.gallery[:, gallery_rows])


@dataclass(frozen=True)
class Junk:
    """The gallery items that count as neither a match nor an error for a query. `Junk()` hides nothing.

    Attributes:
        same_identity_and_camera: Hide the query's identity in the query's camera.
        hidden_cameras: (query camera, gallery camera) pairs. Every item of the second is hidden from the first.
        equal_columns: Groups of column names. An item is hidden if it equals the query in every column of any group.
            A missing value (NaN or an empty string) equals nothing.

    Examples:
        >>> junk = Junk(same_identity_and_camera=True).add_rule("identity", "clothes_id")
        >>> junk.between(query_table, gallery_table)  # [query_count, gallery_size], True where hidden
    """

    same_identity_and_camera: bool = False
    hidden_cameras: tuple[tuple[int | str, int | str], ...] = ()
    equal_columns: tuple[tuple[str, ...], ...] = ()

    def add_rule(self, *column_names: str) -> Self:
        """Return a copy that also hides the items that equal the query in all of `column_names`."""
        return replace(self, equal_columns=(*self.equal_columns, column_names))

    def list_column_names(self) -> list[str]:
        """Return the names of the columns that `encode` reads. The first is `identity`."""
        names = [name for group in self._list_column_groups() for name in group]
        return list(dict.fromkeys(["identity", *names, *["camera"] * bool(self.hidden_cameras)]))

    def select_columns(self, table: "SampleTable") -> Columns:
        """Return the columns of `table` that `encode` reads."""
        return {name: table.get_column(name) for name in self.list_column_names()}

    def encode(self, queries: Columns, gallery: Columns) -> JunkKeys:
        """Reduce the rule to integer keys, in memory that is linear in the row count.

        Args:
            queries: A `[query_count]` array for each of `list_column_names()`.
            gallery: A `[gallery_size]` array for each of them.
        """
        query_count, gallery_size = len(queries["identity"]), len(gallery["identity"])
        groups, keys = self._list_column_groups(), []
        unmatchable_keys = np.repeat([-1, -2], [query_count, gallery_size])
        indices = {
            name: _index_labels(np.concatenate([queries[name], gallery[name]]))
            for name in {name for group in groups for name in group}
        }
        for first_name, *other_names in groups:
            key = indices[first_name]
            for name in other_names:
                key = np.where((key < 0) | (indices[name] < 0), -1, _index_labels(key * len(key) + indices[name]))
            keys.append(np.where(key < 0, unmatchable_keys, key))
        for query_camera, gallery_camera in self.hidden_cameras:
            masks = _match_camera(queries["camera"], query_camera), _match_camera(gallery["camera"], gallery_camera)
            keys.append(np.where(np.concatenate(masks), 0, unmatchable_keys))
        matrix = np.array(keys, np.int64).reshape(len(keys), query_count + gallery_size)
        return JunkKeys(matrix[:, :query_count], matrix[:, query_count:])

    def encode_tables(self, queries: "SampleTable", gallery: "SampleTable") -> JunkKeys:
        """Call `encode` on the columns of two tables."""
        return self.encode(self.select_columns(queries), self.select_columns(gallery))

    def between(self, queries: "SampleTable", gallery: "SampleTable") -> np.ndarray:
        """Return a `[len(queries), len(gallery)]` mask that is True for the hidden gallery items."""
        return self.encode_tables(queries, gallery).compute_mask()

    def _list_column_groups(self) -> list[tuple[str, ...]]:
        return [*[("identity", "camera")] * self.same_identity_and_camera, *self.equal_columns]


STANDARD_JUNK = Junk(same_identity_and_camera=True)
CUSTOM_JUNK = STANDARD_JUNK.add_rule(*SAME_IMAGE)  # for every split that is not a published one
SYSU_JUNK = Junk(hidden_cameras=((3, 2),))  # these two cameras are in the same room


def _index_labels(labels: np.ndarray) -> np.ndarray:
    """Return each label's index among the distinct labels, or -1 for a missing value."""
    return np.where(mask_missing_values(labels), -1, np.unique(labels, return_inverse=True)[1])


def _match_camera(cameras: np.ndarray, camera: int | str) -> np.ndarray:
    """Return the mask of `cameras == camera`, where the number 3 also matches the labels "3" and "03"."""
    labels = [label for label in set(cameras.tolist()) if camera in (label, str(label), _parse_integer(label))]
    return np.isin(cameras, labels)


def _parse_integer(label: object) -> int | None:
    return int(str(label)) if str(label).isdecimal() else None
