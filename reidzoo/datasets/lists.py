"""Parsers for the text files in which public datasets list their images and identities."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from reidzoo.core.errors import ReidError
from reidzoo.datasets.layout import ImageRow, find_child, require_files
from reidzoo.runtime.files import is_image_name, read_text


def read_fields(file: Path, *examples: str) -> list[list[str]]:
    """Return each line's fields: a path, then integers. Every line must have as many as one of `examples`."""
    lines = [(number, line.split()) for number, line in enumerate(read_text(file).splitlines(), 1) if line.strip()]
    if not lines:
        raise ReidError(f"{file} is empty. Restore it from the dataset's archive.")
    example = next((example for example in examples if len(example.split()) == len(lines[0][1])), examples[0])
    for number, fields in lines:
        if len(fields) != len(example.split()) or not all(field.isdecimal() for field in fields[1:]):
            raise ReidError(f"{file}, line {number}: expected something like '{example}', not '{' '.join(fields)}'.")
    return [[fields[0].replace("\\", "/"), *fields[1:]] for _, fields in lines]


def read_identities(file: Path) -> list[int]:
    """Return the distinct integers in `file`, which are separated by commas or spaces, in ascending order."""
    fields = re.findall(r"[^\s,;]+", read_text(file))
    if not (fields and all(field.isdecimal() for field in fields)):
        raise ReidError(f"{file} should contain identities such as 6,10,17. Restore it from the dataset's archive.")
    return sorted({int(field) for field in fields})


def require_row_files(rows: Sequence[ImageRow], list_file: Path) -> Sequence[ImageRow]:
    """Call `require_files` on the paths of `rows`, and return `rows`."""
    require_files([row[0] for row in rows], list_file)
    return rows


def resolve_listed_path(root: Path, path: str) -> str:
    """Join `root` and a listed `path`, whose first directory may have another letter case on disk."""
    first, _, rest = path.removeprefix("./").partition("/")
    return f"{root / first if os.path.isdir(f'{root}/{first}') else find_child(root, first)}/{rest}"  # noqa: PTH112


def add_jpeg_suffix(path: str) -> str:
    """Append ".jpg" unless `path` has an image suffix, which some lists omit."""
    return path if is_image_name(path) else f"{path}.jpg"
