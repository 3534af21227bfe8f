"""The in-memory table behind a gallery: named rows of features, and nearest-neighbor search over them."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from reidzoo.core.arrays import Arrays
from reidzoo.retrieval.approximate import Hasher, search_approximate, tune_shortlist
from reidzoo.retrieval.nearest import MAX_GPU_TOP, build_gpu_index, search_exact

RETUNE_FRACTION = 0.2  # approximate search is tuned again once this fraction of the rows is new


class Tuning(NamedTuple):
    """The parameters of approximate search. The defaults describe exact search.

    Attributes:
        shortlist_length: Candidates that are scored exactly, per ten matches.
        target_recall: The recall that was requested.
        recall: The recall that was measured.
        added_count: Rows added since it was measured.
    """

    shortlist_length: int = 0
    target_recall: float = 0
    recall: float = 1.0
    added_count: int = 0


class Rows:
    """Named rows, stored as one array per column. It is not thread-safe: `Gallery` holds the lock.

    Args:
        names: One unique name per row.
        columns: Arrays of `[row_count, ...]`: the model's outputs, `modality`, `digest`, and `codes` with a hasher.
        hasher: None for exact search.
        tuning: The parameters of approximate search.
    """

    def __init__(self, names: list[str], columns: Arrays, hasher: Hasher | None, tuning: Tuning) -> None:
        self.names, self.columns, self.hasher, self.tuning = names, columns, hasher, tuning
        self._buffers: Arrays = {}  # the columns with spare capacity, so that appending a row does not copy them
        self._gpu_copy: Any = None
        self._modalities: list[int] = []

    def __reduce__(self) -> tuple[Any, ...]:
        # Sharing the arrays is safe, because no later change writes to an existing row.
        self.require_intact()
        return Rows, (list(self.names), self.read_columns(), self.hasher, self.tuning)

    def require_intact(self) -> None:
        """Raise if the rows' storage has changed underneath them. Rows in memory always pass."""

    def read_features(self, indices: np.ndarray | None = None) -> np.ndarray:
        """Return the embeddings of the rows at `indices`, or of all rows."""
        return self.columns["embedding"] if indices is None else self.columns["embedding"][indices]

    def read_columns(self) -> Arrays:
        """Return every column."""
        return self.columns | ({"embedding": self.read_features()} if "embedding" in self.columns else {})

    @cached_property
    def name_set(self) -> set[str]:
        """The names, for membership tests."""
        return set(self.names)

    def list_modalities(self) -> list[int]:
        """Return the distinct values of the `modality` column."""
        self.require_intact()
        if self.names and not self._modalities:
            self._modalities = np.flatnonzero(np.bincount(self.columns["modality"])).tolist()
        return self._modalities

    def append(self, names: list[str], columns: Arrays) -> None:
        """Append rows, replacing any that have the same names."""
        if self.hasher:
            columns = columns | {"codes": self.hasher.encode(columns["embedding"])}
        self.remove(set(names))
        if self.names:
            columns = {name: self._extend_column(name, values) for name, values in columns.items()}
        self.columns = columns
        self.name_set.update(names)
        self.names += names
        self.tuning = self.tuning._replace(added_count=self.tuning.added_count + len(names))
        self._invalidate_caches()

    def remove(self, names: set[str]) -> None:
        """Remove the rows with these names. Unknown names are ignored."""
        if not self.name_set.isdisjoint(names):
            remaining = [index for index, name in enumerate(self.names) if name not in names]
            self.columns, self._buffers = {name: column[remaining] for name, column in self.columns.items()}, {}
            self.names = [self.names[index] for index in remaining]
            self.name_set.difference_update(names)
            self._invalidate_caches()

    def use_approximate_search(self, target_recall: float) -> None:
        """Hash every row, and tune the shortlist length for `target_recall`."""
        features = self.read_features()
        hasher = Hasher.fit(features)
        codes = hasher.encode(features)
        shortlist_length, recall = tune_shortlist(features, codes, target_recall)
        self.hasher, self.tuning, self.columns["codes"] = hasher, Tuning(shortlist_length, target_recall, recall), codes

    def use_exact_search(self) -> None:
        """Discard the hasher and the codes."""
        self.hasher, self.tuning = None, Tuning()
        self.columns.pop("codes", None)

    def refresh_tuning(self) -> None:
        """Tune approximate search again if more than `RETUNE_FRACTION` of the rows are new."""
        if self.hasher and 0 < RETUNE_FRACTION * len(self.names) < self.tuning.added_count:
            self.use_approximate_search(self.tuning.target_recall)

    def search(self, queries: np.ndarray, top: int, gpu_index: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the cosines and indices of each query's nearest rows, each `[query_count, top]`, best first."""
        self.refresh_tuning()
        if self.hasher:
            codes, shortlist_length = self.columns["codes"], self.tuning.shortlist_length
            return search_approximate(queries, self.read_features, top, self.hasher, codes, shortlist_length)
        features = self.read_features()
        self._gpu_copy = self._gpu_copy or build_gpu_index(features, gpu_index)
        if self._gpu_copy and top <= MAX_GPU_TOP:
            return self._gpu_copy.search(queries, top)
        return search_exact(queries, features, top)

    def _extend_column(self, name: str, new_values: np.ndarray) -> np.ndarray:
        column, buffer = self.columns[name], self._buffers.get(name)
        row_count = len(column) + len(new_values)
        if buffer is None or column.base is not buffer or len(buffer) < row_count:
            capacity = row_count + row_count // 4
            buffer = self._buffers[name] = np.empty((capacity, *new_values.shape[1:]), new_values.dtype)
            buffer[: len(column)] = column
        buffer[len(column) : row_count] = new_values
        return buffer[:row_count]

    def _invalidate_caches(self) -> None:
        self._gpu_copy, self._modalities = None, []
