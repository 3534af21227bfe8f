"""Reads the CSV file of `dataset=table`, in any of the forms in which spreadsheets and scripts save it."""

import csv
import io
import logging
import re
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np

from reidzoo.core.errors import ReidError
from reidzoo.core.junk import CLOTHES_ID
from reidzoo.core.labels import merge_float_spellings, parse_column
from reidzoo.core.samples import RESERVED_COLUMNS
from reidzoo.runtime.files import read_text

log = logging.getLogger(__name__)

Record = dict[str, str]
MAX_HEADER_LINE = 50
LABEL_COLUMNS = (CLOTHES_ID, "track_id")
CUSTOM_PREFIX = "custom_"  # for a user's column whose name has another meaning in a SampleTable
_CAMERA_HEADER = re.compile(r"cam(era)?s?([ _.-]?(ids?|idx|index|name|label|no|num|number))?")
_SPLIT_VALUES = {"train", "training", "test", "testing", "val", "valid", "validation", "query", "probe", "gallery"}


@dataclass(frozen=True)
class CsvColumns:
    """The cells of a CSV file by lower-case column name. They stay text, so that `007` and `7` are two labels.

    Attributes:
        file: The file.
        values: The standard columns that it has.
        other_values: Its other named columns.
        line_numbers: Each row's line in the file, from 1.
    """

    file: Path
    values: dict[str, list[str]]
    other_values: dict[str, list[str]]
    line_numbers: Sequence[int]

    def get_record(self, row: int) -> Record:
        """Return the standard cells of one row."""
        return {name: column[row] for name, column in self.values.items()}

    def validate_rows(self, validate: Callable[[Record], None], rows: Sequence[int] | None = None) -> None:
        """Call `validate` on `rows` (default: all), and add the line number to any ReidError that it raises."""
        for row in range(len(self.line_numbers)) if rows is None else sorted(rows):
            try:
                validate(self.get_record(row))
            except ReidError as error:
                raise ReidError(f"{self.file}, line {self.line_numbers[row]}: {error}") from None

    def parse_extras(self) -> dict[str, np.ndarray]:
        """Return the other columns as `SampleTable.extras`, each of them numeric if all its values are numbers."""
        extras = {}
        for name, cells in self.other_values.items():
            key = name
            while key in RESERVED_COLUMNS or (key != name and key in self.other_values):
                key = CUSTOM_PREFIX + key
            extras[key] = parse_column(cells, is_label=name in LABEL_COLUMNS)
        if extras:
            log.info(
                "%s: using the columns %s, and keeping %s as extras.",
                self.file.name,
                ", ".join(self.values),
                ", ".join(extras),
            )
        return extras


def read_columns(file: Path, standard_names: Sequence[str]) -> CsvColumns:
    """Read a CSV file whose header has at least `path` and `identity`.

    Args:
        file: A UTF-8 file, with commas, semicolons, tabs or bars as separators.
        standard_names: The lower-case names of the columns that the caller interprets.
    """
    text = io.StringIO(read_text(file))
    first_lines = list(islice(text, MAX_HEADER_LINE))
    line_count, delimiter, header = _find_header(file, first_lines, standard_names)
    reader = csv.reader(chain(first_lines[line_count:], text), delimiter=delimiter, skipinitialspace=True, strict=True)
    cells, line_numbers, column_count, path_index = list[str](), array("q"), len(header), header.index("path")
    try:
        for row in reader:
            row = list(map(str.strip, row))
            if len(row) != column_count:
                if any(row[column_count:]):
                    raise csv.Error(
                        "there are more cells than columns. Put quotes around a value that contains the separator."
                    )
                row = (row + [""] * column_count)[:column_count]
            is_header = row[path_index].lower() == "path" and [cell.lower() for cell in row] == header
            if any(row) and not is_header:  # concatenated files repeat it
                cells += row
                line_numbers.append(line_count + reader.line_num)
    except csv.Error as error:
        raise ReidError(f"{file}, line {line_count + reader.line_num}: {error}") from None
    if not line_numbers:
        raise ReidError(f"{file} has a header and no rows.")
    other_values: dict[str, list[str]] = {}
    for index, name in enumerate(header):
        if name in standard_names:
            continue
        column = cells[index::column_count]
        if (standard_name := _infer_standard_name(name, column)) in standard_names and standard_name not in header:
            raise ReidError(
                f"the column '{name}' of {file} looks like each row's {standard_name}, and the score depends on it. "
                f"Rename it to '{standard_name}', or remove it if it should not be used."
            )
        if name:  # the index that pandas writes has no name
            other_values[f"{name}.{index + 1}" if name in other_values else name] = column
    values = {name: cells[header.index(name) :: column_count] for name in standard_names if name in header}
    for name in values.keys() & {"identity", "camera"}:
        values[name] = merge_float_spellings(values[name], f"the column '{name}' of {file}")
    if "split" in values:
        values["split"] = list(map(str.lower, values["split"]))
    return CsvColumns(file, values, other_values, line_numbers)


def _infer_standard_name(name: str, cells: list[str]) -> str | None:
    """Return the standard column that a column with another `name` appears to be, if any."""
    if _CAMERA_HEADER.fullmatch(name):
        return "camera"
    values = {cell.lower() for cell in set(cells)}
    return "split" if len(values) > 1 and values <= _SPLIT_VALUES else None


def _find_header(file: Path, lines: list[str], standard_names: Sequence[str]) -> tuple[int, str, list[str]]:
    """Return the header's line number, its delimiter and its lower-case names."""
    for line_number, line in enumerate(lines, 1):
        for delimiter in ",;\t|":
            # A quoted name may contain the delimiter.
            cells = re.findall(rf'[{delimiter}]((?: *"[^"]*")?[^{delimiter}]*)', delimiter + line)
            header = [cell.strip().strip('"').strip().lower() for cell in cells]
            if {"path", "identity"} <= set(header):
                if repeated_names := [name for name in standard_names if header.count(name) > 1]:
                    raise ReidError(f"{file} has two columns named '{repeated_names[0]}'. Remove one.")
                return line_number, delimiter, header
    raise ReidError(
        f"{file} has no header with the columns 'path' and 'identity'. Start it with: path,identity,camera,split"
    )
