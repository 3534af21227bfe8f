"""Validates the label arguments of `evaluate` and `evaluate_distances`, and converts them to named columns."""

import re
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from reidzoo.core.errors import ReidError
from reidzoo.core.junk import IMAGE_DIGEST, Columns
from reidzoo.core.labels import merge_float_spellings, validate_labels

Array = ArrayLike | Tensor


def parse_label_columns(
    row_counts: tuple[int, int],
    identities: tuple[Array, Array],
    cameras: tuple[Array | None, Array | None],
    other_columns: tuple[Mapping[str, Array], Mapping[str, Array]],
) -> tuple[Columns, Columns]:
    """Return the queries' and the gallery's columns, in which equal labels have equal spellings.

    Every argument is a (queries, gallery) pair.
    """
    if (cameras[0] is None) != (cameras[1] is None):
        raise ReidError("pass both query_cameras and gallery_cameras, or neither.")
    if set(other_columns[0]) != set(other_columns[1]):
        raise ReidError(
            f"query_columns has {sorted(other_columns[0])} and gallery_columns has {sorted(other_columns[1])}. "
            "Pass the same columns in both."
        )
    arguments = {"identity": ("ids", identities)}
    if cameras[0] is not None and cameras[1] is not None:
        arguments["camera"] = "cameras", (cameras[0], cameras[1])
    for name in other_columns[0]:
        if name in ("identity", "camera", IMAGE_DIGEST):
            raise ReidError(
                f"the name '{name}' in query_columns is reserved. Pass identities as query_ids and cameras as "
                "query_cameras, and give any other column another name."
            )
        arguments[name] = f"columns[{name!r}]", (other_columns[0][name], other_columns[1][name])
    queries, gallery = {}, {}
    for name, (suffix, (query_labels, gallery_labels)) in arguments.items():
        queries[name], gallery[name] = _merge_spellings(
            _convert_labels(query_labels, row_counts[0], f"query_{suffix}"),
            _convert_labels(gallery_labels, row_counts[1], f"gallery_{suffix}"),
            f"query_{suffix} and gallery_{suffix}",
        )
    return queries, gallery


def _convert_labels(values: Array, row_count: int, name: str) -> np.ndarray:
    labels = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
    if labels.shape != (row_count,):
        raise ReidError(f"{name} must have {row_count} labels, one per row, but its shape is {labels.shape}.")
    if labels.dtype == object:
        labels = np.array(labels.tolist())
    if labels.dtype == object or (labels.dtype.kind == "f" and np.isnan(labels).any()):
        raise ReidError(f"{name} has missing values. Every label must be an integer or a string.")
    return labels


def _merge_spellings(queries: np.ndarray, gallery: np.ndarray, names: str) -> list[np.ndarray]:
    """NumPy compares numbers with strings as text, in which 1 and 1.0 differ."""
    dtype_kinds = {queries.dtype.kind, gallery.dtype.kind}
    if "U" not in dtype_kinds:
        return [queries, gallery]
    labels = merge_float_spellings(np.concatenate([queries, gallery]).tolist(), f"the union of {names}")
    validate_labels(labels, names, "Fill them in, or remove those rows.")
    if dtype_kinds & set("iuf"):  # a numeric array has lost any prefix or leading zeros
        _require_numeric_spelling(set(labels), names)
    return np.split(np.array(labels), [len(queries)])


def _require_numeric_spelling(labels: set[str], names: str) -> None:
    for label in sorted(labels):
        if (match := re.fullmatch(r"(?:[^\d-]+0*|0+)(\d+)", label)) and {match[1], f"{match[1]}.0"} & labels:
            raise ReidError(
                f"one of {names} has the number {match[1]}, and the other the string '{label}'. "
                "Pass both as numbers or both as strings, with one spelling for each label."
            )
