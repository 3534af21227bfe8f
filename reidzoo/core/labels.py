"""Parsing and validation of label columns, as spreadsheets, databases and pandas write them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from reidzoo.core.errors import ReidError, format_items

_DECIMAL = re.compile(r"(-?\d+)\.(\d+)")
# The spellings of a missing value. Letter case matters, because Nan and Na are personal names.
_MISSING = re.compile(r"|nan|NaN|NA|<NA>|None|null|NULL|\\N|[Nn]/[Aa]|#N/A|#(REF|VALUE|DIV/0)!|#NAME\?")
_UNLABELED = re.compile(r"unknown|unlabell?ed|unidentified|unsorted", re.IGNORECASE)
_ROUNDED = re.compile(r"\d([.,]\d+)?E\+\d\d")  # a long number, as a spreadsheet saves it
# A leading zero marks a label such as 007, and more than 18 digits may not fit int64.
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,17})")
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]{0,14})(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")


def merge_float_spellings(labels: Sequence[str], column: str) -> list[str]:
    """Replace `1.0` by `1` where both occur. `01` and `1`, or `1.10` and `1.1`, stay distinct.

    Args:
        labels: One label per row.
        column: The name of the labels, for the error message.
    """
    distinct = set(labels)
    decimals = [match for label in sorted(distinct) if (match := _DECIMAL.fullmatch(label))]
    integers = {match[0]: match[1] for match in decimals if not match[2].strip("0") and match[1] in distinct}
    if integers and (fraction := next((match[0] for match in decimals if match[2].strip("0")), None)):
        decimal, integer = next(iter(integers.items()))
        raise ReidError(
            f"{column} has the labels {integer}, {decimal} and {fraction}, so the first two may or may not be equal. "
            "Use one spelling if they are, and rename one if not."
        )
    return [integers.get(label, label) for label in labels]


def validate_labels(labels: Iterable[str], column: str, hint: str) -> None:
    """Raise ReidError for placeholders, rounded numbers, and several spellings of one label.

    Args:
        labels: The labels, with or without repetitions.
        column: Their name in the plural, for the error message.
        hint: A sentence that says how to fix a missing value.
    """
    spellings = defaultdict(list)
    for label in sorted(set(labels)):
        if _MISSING.fullmatch(label) or _UNLABELED.fullmatch(label):
            raise ReidError(
                f"{column} have missing values, written as '{label}', which would count as one label. "
                f"{hint} If it is a real label, rename it."
            )
        if _ROUNDED.fullmatch(label):
            raise ReidError(
                f"{column} include {label}: a spreadsheet has rounded long numbers, so different labels may be equal. "
                "Export them again from their source, with the column formatted as text."
            )
        spellings[unicodedata.normalize("NFKC", label).casefold().strip().rstrip(".")].append(label)
    if groups := [" and ".join(map(repr, group)) for group in spellings.values() if len(group) > 1]:
        raise ReidError(
            f"{column} differ only in letter case, Unicode form, outer spaces or a trailing period: "
            f"{format_items(groups)}. Use one spelling if they are the same, and rename one if not."
        )


def parse_column(cells: Sequence[str], is_label: bool = False) -> np.ndarray:
    """Convert a column of text cells to int64, else to float64 with NaN for missing values, else keep the text.

    Args:
        cells: One string per row.
        is_label: Keep the text unless every value is a whole number, so that `1.1` and `1.10` stay distinct.

    Returns:
        A `[len(cells)]` array. Text has dtype object.
    """
    distinct = set(cells)
    if all(map(_INTEGER.fullmatch, distinct)):
        return np.fromiter(map(int, cells), np.int64, len(cells))
    numbers = {cell: float(cell) for cell in distinct if _FLOAT.fullmatch(cell)}
    is_numeric = numbers and all(cell in numbers or _MISSING.fullmatch(cell) for cell in distinct)
    if is_numeric and (not is_label or all(re.fullmatch(r"-?\d+(\.0*)?", cell) for cell in numbers)):
        return np.array([numbers.get(cell, np.nan) for cell in cells])
    return np.array(cells, object)


def is_numeric_column(column: np.ndarray) -> bool:
    """Return whether `column` holds booleans or real numbers, which convert to a tensor."""
    return column.dtype.kind in "biuf"


def mask_missing_values(column: np.ndarray) -> np.ndarray:
    """Return a mask that is True where `column` holds NaN or an empty string."""
    return np.isnan(column) if is_numeric_column(column) else column == ""


def format_column(column: np.ndarray) -> list[str]:
    """Return the text of each value of a one-dimensional `column`. NaN becomes an empty string."""
    return ["" if value != value else str(value) for value in column.tolist()]
