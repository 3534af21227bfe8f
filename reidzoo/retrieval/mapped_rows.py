"""The rows of a read-only gallery, which are searched in the memory-mapped file without being loaded."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from reidzoo.retrieval.gallery_rows import Rows
from reidzoo.runtime.checksums import compute_row_checksums
from reidzoo.runtime.files import require_not_overwritten
from reidzoo.runtime.tensor_files import DamagedFileError


class LazyNames(Sequence[str]):
    """A list of names that decodes each on access, because decoding all of them takes longer than a search.

    Args:
        data: The bytes of a JSON list that has one string on each line.
    """

    def __init__(self, data: np.ndarray) -> None:
        self._data = data.copy()
        self._line_ends = np.flatnonzero(self._data == ord("\n"))

    def __len__(self) -> int:
        return len(self._line_ends) - 1

    def __getitem__(self, index: Any) -> Any:
        start, end = self._line_ends[index], self._line_ends[index + 1]
        return json.loads(self._data[start:end].tobytes().removesuffix(b","))


class MappedRows(Rows):
    """Rows that verify their features when they are read, so that an approximate search reads only its shortlist.

    Args:
        *arguments: Those of `Rows`.
        path: The mapped file.
        status: Its status before it was mapped.
        checksums: One per row of features. None if the file has none.
    """

    def __init__(self, *arguments: Any, path: Path, status: os.stat_result, checksums: np.ndarray | None) -> None:
        super().__init__(*arguments)
        self._path, self._status, self._checksums = path, status, checksums

    def require_intact(self) -> None:
        """Raise if the file has been overwritten in place."""
        require_not_overwritten(self._path, self._status)

    def read_features(self, indices: np.ndarray | None = None) -> np.ndarray:
        """Return the embeddings of the rows at `indices`, or of all rows. Raise if they are damaged."""
        features = super().read_features(indices)
        if self._checksums is not None:
            expected = self._checksums if indices is None else self._checksums[indices]
            if (compute_row_checksums(features) != expected).any():
                raise DamagedFileError(self._path, "the checksum of its features does not match")
            if indices is None:  # every row is verified
                self._checksums = None
        return features
