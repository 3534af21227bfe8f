"""Matches a dataset's image paths to paths that were stored on another machine, by their trailing components."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache

import numpy as np

from reidzoo.core.errors import ReidError, format_items

Components = tuple[str, ...]


def match_paths(
    paths: Sequence[str], dataset_paths: Sequence[str], stored_paths: Sequence[str], source: str
) -> np.ndarray:
    """Return the index in `stored_paths` of each of `paths`. Raise ReidError unless each has exactly one.

    An image's relative path is the part below the common directory of `dataset_paths`. A stored path matches if it
    ends with that relative path, or if it is a suffix of that relative path and of no other image's. A file with the
    same name in another directory therefore never replaces a missing one.

    Args:
        paths: The images to look up.
        dataset_paths: The distinct paths of all the dataset's images, including `paths`.
        stored_paths: Absolute or relative paths, with slashes or backslashes.
        source: The file that `stored_paths` come from, for error messages.
    """
    components = {path: _split_path(path) for path in dataset_paths}
    root_depth = len(os.path.commonprefix([parts[:-1] for parts in components.values()]))  # noqa: RUF071
    stored = [_split_path(path) for path in stored_paths]

    @cache
    def index_stored_suffixes(depth: int) -> dict[Components, list[int]]:
        indices = defaultdict(list)
        for index, parts in enumerate(stored):
            indices[parts[-depth:]].append(index)
        return indices

    @cache
    def count_dataset_suffixes(depth: int) -> Counter[Components]:
        return Counter(parts[-depth:] for parts in components.values())

    matches, missing, duplicates, ambiguous = [], [], [], []
    for path in paths:
        parts = components[path]
        relative_depth = len(parts) - root_depth
        index = index_stored_suffixes(relative_depth)  # in which a shorter stored path is its own key
        depth = next((depth for depth in range(relative_depth, 0, -1) if parts[-depth:] in index), None)
        if depth is None:
            missing.append(path)
            continue
        lengths = {row: _count_common_suffix(stored[row], parts) for row in index[parts[-depth:]]}
        first, *others = (row for row, length in lengths.items() if length == max(lengths.values()))
        if depth < relative_depth and count_dataset_suffixes(depth)[parts[-depth:]] > 1:
            ambiguous.append(f"{stored_paths[first]} (which fits {path} and another image)")
        elif others and stored[others[0]] == stored[first]:
            duplicates.append(stored_paths[first])
        elif others:
            ambiguous.append(f"{stored_paths[first]} and {stored_paths[others[0]]} (which both fit {path})")
        matches.append(first)

    if missing:
        raise ReidError(
            f"{source} has no row for {len(missing):,} of the {len(paths):,} images: {format_items(missing)}. "
            f"Its paths are like {format_items(stored_paths[:1])}, and must end like "
            f"{'/'.join(components[missing[0]][root_depth:])}. Add those images, or check dataset=."
        )
    if duplicates:
        raise ReidError(f"{source} has several rows for {format_items(duplicates)}. Keep one row per image.")
    if ambiguous:
        raise ReidError(
            f"{source} has ambiguous paths: {format_items(ambiguous)}. Store one row per image, with its path from "
            "the dataset's root."
        )
    return np.array(matches, np.int64)


def _split_path(path: str) -> Components:
    """macOS stores file names in decomposed Unicode form, so they are normalized."""
    parts = unicodedata.normalize("NFC", path).replace("\\", "/").split("/")
    return tuple(part for part in parts if part not in ("", ".", ".."))


def _count_common_suffix(first: Components, second: Components) -> int:
    return len(os.path.commonprefix([first[::-1], second[::-1]]))  # noqa: RUF071
