"""The on-disk cache of compiled networks, from which a later process starts without importing torch.

A file's name has digests of everything that its outputs depend on: the weights, the model's options, the precision,
reidzoo's source, the library versions and the processor. No file can therefore be stale, and any may be deleted.
"""

import hashlib
import json
import logging
import os
import sys
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from filelock import FileLock

from reidzoo.config.recipes import CONFIGS
from reidzoo.core.arrays import convert_to_array
from reidzoo.core.errors import ReidError
from reidzoo.core.registry import MODELS
from reidzoo.core.samples import Modality
from reidzoo.inference.backends.base import ModelMetadata
from reidzoo.inference.backends.compiled_network import CompiledNetwork, get_core, import_openvino
from reidzoo.runtime.files import get_cache_directory
from reidzoo.runtime.tensor_files import read_arrays, read_description, write_tensors
from reidzoo.version import __version__
from reidzoo.zoo.checkpoint import ModelFingerprint
from reidzoo.zoo.weights import Weights

if TYPE_CHECKING:
    from reidzoo.core.model import ReidModel

log = logging.getLogger(__name__)

FORMAT = 1
MAX_CACHE_BYTES = 2e9
_LIBRARIES = ("torch", "torchvision", "timm")  # their versions are in the cache key


class CachedModel(NamedTuple):
    """The weights and metadata of a cached network, which are available without building the torch model."""

    weights: Weights  # in float32, with all options
    metadata: ModelMetadata
    fingerprint: ModelFingerprint


class NetworkCache:
    """The cache entries of one model configuration: a file per set of weight values and modality.

    Args:
        weights: Their model options and training dataset are the configuration.
        precision: The requested precision, which may be `"auto"`.
    """

    def __init__(self, weights: Weights, precision: str) -> None:
        configuration = json.dumps([weights.model, asdict(weights.trained_on), precision], sort_keys=True, default=str)
        self._directory = get_cache_directory() / "engines"
        self._configuration_digest = _compute_digest(configuration.encode())

    def find_model(self, weights: Weights) -> CachedModel | None:
        """Return the description of the model with these weights, or None if it has no entry."""
        if not self._has_entries():  # checked first, since hashing the weights takes longer
            return None
        state = {name: _cast_to_float32(convert_to_array(values)) for name, values in weights.state.items()}
        digest = ModelFingerprint.from_model(replace(weights, state=state)).digest
        for modality in Modality:
            with suppress(ReidError, LookupError, TypeError):
                description = read_description(self._get_path(digest, modality), FORMAT)
                options, metadata = description["options"], description["metadata"]
                return CachedModel(
                    replace(weights, model=options, state=state, has_all_options=True),
                    ModelMetadata(**metadata | {"size": tuple(metadata["size"])}),
                    ModelFingerprint(digest, options),
                )
        return None

    def read_network(
        self, fingerprint: ModelFingerprint, modality: Modality, is_only_image: bool
    ) -> CompiledNetwork | None:
        """Load a network for its first call, or return None if the entry records a failed compilation.

        Raises:
            LookupError: The entry is missing or damaged.
        """
        path = self._get_path(fingerprint.digest, modality)
        try:
            arrays, description = read_arrays(path, FORMAT, memory_map=True)
            if not arrays:
                return None
            network = CompiledNetwork.deserialize(arrays["network"], description["precision"])
            network.get_request_pool(is_only_image)
        except (ReidError, RuntimeError):
            raise LookupError(path) from None
        with suppress(OSError):
            os.utime(path)  # eviction is by modification time
        return network

    def write_network(
        self,
        fingerprint: ModelFingerprint,
        modality: Modality,
        network: CompiledNetwork | None,
        metadata: ModelMetadata,
    ) -> None:
        """Store a network, or None for a failed compilation, and evict the least recently used entries."""
        arrays, description = {}, dict[str, Any](options=fingerprint.options, metadata=asdict(metadata))
        try:
            if network:
                arrays["network"], description["precision"] = network.serialize(), network.precision
            with FileLock(self._directory / ".lock"):
                write_tensors(self._get_path(fingerprint.digest, modality), arrays, FORMAT, description)
                paths = sorted(self._directory.glob("*.engine"), key=os.path.getmtime)
                while len(paths) > 1 and sum(map(os.path.getsize, paths)) > MAX_CACHE_BYTES:
                    paths.pop(0).unlink()
        except (ReidError, OSError, RuntimeError) as error:
            log.warning("Cannot cache the compiled network in %s: %s", self._directory, error)

    def is_writable(self) -> bool:
        """Create the cache directory if necessary, and return whether this user can write to it."""
        with suppress(OSError):
            self._directory.mkdir(0o700, parents=True, exist_ok=True)  # private, since the files contain the weights
        return os.access(self._directory, os.W_OK)

    def _has_entries(self) -> bool:
        with suppress(OSError):
            return any(self._directory.glob(f"{self._configuration_digest}-*"))
        return False

    def _get_path(self, weights_digest: str, modality: Modality) -> Path:
        parts = self._configuration_digest, _compute_environment_digest(), weights_digest, modality.name.lower()
        return self._directory / f"{'-'.join(parts)}.engine"


def is_cacheable(model: "ReidModel") -> bool:
    """Return whether the cache key covers all the code that builds and runs `model`. It covers no plugin's."""
    factory, backbone = MODELS.get_factory(model.name), str(getattr(model.options, "backbone", None))
    definitions = [getattr(factory, "func", factory), *map(type, model.modules())]
    if (timm := sys.modules.get("timm")) and timm.is_model(backbone):
        definitions.append(timm.model_entrypoint(backbone))
    return all(definition.__module__.partition(".")[0] in ("reidzoo", *_LIBRARIES) for definition in definitions)


def _cast_to_float32(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32, copy=False) if values.dtype.kind == "f" else values


@cache
def _compute_environment_digest() -> str:
    processor = [get_core().get_property("CPU", key) for key in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
    environment = [_SOURCE_DIGEST, processor, import_openvino().__version__, *map(version, _LIBRARIES)]
    return _compute_digest(repr(environment).encode())


def _compute_digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


_SOURCE_FILES = [*Path(__file__).parents[2].rglob("[!.]*.py"), *CONFIGS.glob("model/[!.]*.yaml")]
# Computed at import, since later edits to a checkout do not change the code that this process runs.
_SOURCE_DIGEST = _compute_digest(__version__.encode(), *map(Path.read_bytes, sorted(_SOURCE_FILES)))
