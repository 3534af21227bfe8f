"""The CPU backend: a torch model's image branches, compiled by OpenVINO on first use or read from the cache."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from reidzoo.core.arrays import Arrays
from reidzoo.core.samples import Modality
from reidzoo.inference.backends.base import BackendOptions, ModelMetadata, PerImageBackend, TableChunk
from reidzoo.inference.backends.compiled_network import CompiledNetwork
from reidzoo.inference.backends.network_cache import CachedModel, NetworkCache
from reidzoo.inference.inputs import IndexedSource, UnreadableHandler
from reidzoo.runtime.hardware import is_forked
from reidzoo.runtime.locks import ForkSafeLock
from reidzoo.zoo.weights import Weights

if TYPE_CHECKING:
    from reidzoo.inference.backends.torch_backend import TorchBackend
    from reidzoo.loading.loader import Loader

_INITIALIZATION_LOCK = ForkSafeLock()  # threads that share a backend build and compile its model once


class OpenVinoBackend(PerImageBackend):
    """Runs one compiled network per image modality.

    It delegates to a torch backend, loaded only if needed: for text, for a network that fails to compile, and in a
    forked process, where OpenVINO would deadlock.

    Args:
        weights: The torch model's weights, with all of its options.
        metadata: The model's input size and capabilities.
        options: The options of the torch backend.
        cache: Where compiled networks are read and stored, or None.
        torch_backend: The same model in torch, if it is already loaded.
    """

    def __init__(
        self,
        weights: Weights,
        metadata: ModelMetadata,
        options: BackendOptions,
        cache: NetworkCache | None,
        torch_backend: "TorchBackend | None" = None,
    ) -> None:
        super().__init__(weights, metadata)
        self._options, self._cache, self._torch_backend = options, cache, torch_backend
        self._networks: dict[Modality, CompiledNetwork | None] = {}  # None if the compilation failed

    @classmethod
    def from_cache(cls, cached: CachedModel, options: BackendOptions, cache: NetworkCache | None) -> Self:
        """Create the backend without importing torch."""
        backend = cls(cached.weights, cached.metadata, options, cache)
        backend.fingerprint = cached.fingerprint
        return backend

    def __getstate__(self) -> dict[str, Any]:
        """Compiled networks cannot be pickled, so a copy loads or compiles them again."""
        return vars(self) | {"_networks": {}}

    def embed_image(self, pixels: np.ndarray, modality: Modality, camera: int, is_only_image: bool) -> np.ndarray:
        return self._networks[modality](pixels, camera, is_only_image)  # type: ignore[misc]  # callers exclude None

    def encode_images(
        self, sources: Iterable[IndexedSource], modality: Modality, unreadable: UnreadableHandler | None
    ) -> Iterator[Arrays]:
        sources = iter(sources)
        if first_sources := list(islice(sources, 2)):
            is_compiled = not is_forked() and self._get_network(modality, len(first_sources) == 1) is not None
            encode = super().encode_images if is_compiled else self._get_torch_backend().encode_images
            yield from encode(chain(first_sources, sources), modality, unreadable)

    def encode_table(self, loader: "Loader", batches: Sequence[np.ndarray], flip: bool) -> Iterator[TableChunk]:
        is_compiled = not is_forked() and self._compile_for_table(loader, np.concatenate(batches))
        encode = super().encode_table if is_compiled else self._get_torch_backend().encode_table
        return encode(loader, batches, flip)

    def encode_text(self, sentences: Sequence[str]) -> Arrays:
        return self._get_torch_backend().encode_text(sentences)

    def has_word(self, word: str) -> bool:
        return self._get_torch_backend().has_word(word)

    def compute_scores(self, queries: Arrays, gallery: Arrays) -> np.ndarray:
        if self.metadata.scores_pairs:
            return self._get_torch_backend().compute_scores(queries, gallery)
        return super().compute_scores(queries, gallery)

    def _get_torch_backend(self) -> "TorchBackend":
        if self._torch_backend is None:
            with _INITIALIZATION_LOCK:
                from reidzoo.inference.backends.torch_backend import TorchBackend

                self._torch_backend = self._torch_backend or TorchBackend.load(self.weights, self._options)
        return self._torch_backend

    def _get_network(self, modality: Modality, is_only_image: bool) -> CompiledNetwork | None:
        if modality not in self._networks:
            with _INITIALIZATION_LOCK:
                if modality not in self._networks:
                    self._networks[modality] = self._read_or_compile_network(modality, is_only_image)
        return self._networks[modality]

    def _read_or_compile_network(self, modality: Modality, is_only_image: bool) -> CompiledNetwork | None:
        if self._cache:
            with suppress(LookupError):
                return self._cache.read_network(self.fingerprint, modality, is_only_image)
        network = self._get_torch_backend().compile_network(modality)
        if self._cache:
            self._cache.write_network(self.fingerprint, modality, network, self.metadata)
        return network

    def _compile_for_table(self, loader: "Loader", rows: np.ndarray) -> bool:
        """Compile each modality of `rows`, verified on three of its rows. Return whether all of them compiled."""
        modalities = loader.table.modality[rows]
        if Modality.TEXT in modalities:
            return False
        for modality in map(Modality, np.unique(modalities)):
            candidates = rows[modalities == modality]
            # The first and the last include an unknown camera and a known one, if the rows have both.
            probe_rows = candidates[loader.camera[candidates].argsort(kind="stable")[[0, len(candidates) // 2, -1]]]
            (batch,) = loader.iter_batches([probe_rows])
            probe = [loader.read_pixels(row) for row in probe_rows], batch
            self._networks[modality] = self._get_torch_backend().compile_network(modality, probe)
            if self._networks[modality] is None:
                return False
        return True
