"""The one function that decides which backend runs a model."""

import os
from contextlib import suppress
from typing import TYPE_CHECKING

from reidzoo.inference.backends.base import Backend, BackendOptions, ModelMetadata
from reidzoo.inference.backends.network_cache import NetworkCache, is_cacheable
from reidzoo.inference.backends.openvino_backend import OpenVinoBackend
from reidzoo.runtime.hardware import has_gpu, is_forked
from reidzoo.zoo.checkpoint import open_weights
from reidzoo.zoo.weights import Weights

if TYPE_CHECKING:
    from reidzoo.zoo.build import ModelSource

MIN_IMAGES_TO_COMPILE = 1000  # with fewer, compiling takes longer than it saves, unless the result is cached


def select_backend(source: "ModelSource | Weights", options: BackendOptions) -> Backend:
    """Return OpenVINO's backend for a CPU model that is worth compiling, and otherwise torch's.

    torch is not imported if the compiled network is in the cache.

    Args:
        source: A model, its weights, or their path.
        options: The device, the precision, and whether to compile.
    """
    is_forked()  # records this process, so that its children can tell that they are forks
    if isinstance(source, str | os.PathLike):
        source = open_weights(os.fspath(source))

    cache = None
    if isinstance(source, Weights):  # a model in memory may have hooks or edits that no cache key covers
        cache = _open_cache(source, options)
        cached = cache.find_model(source) if cache else None
        if cached and _is_worth_compiling(cached.metadata, options, has_cache=True):
            return OpenVinoBackend.from_cache(cached, options, cache)

    from reidzoo.inference.backends.torch_backend import TorchBackend

    backend = TorchBackend.load(source, options)
    if not (options.compile and backend.can_compile):
        return backend
    if cache and not (is_cacheable(backend.model) and cache.is_writable()):
        cache = None
    if _is_worth_compiling(backend.metadata, options, has_cache=cache is not None):
        return OpenVinoBackend(backend.weights, backend.metadata, options, cache, backend)
    return backend


def _open_cache(weights: Weights, options: BackendOptions) -> NetworkCache | None:
    if options.compile and (options.device == "cpu" or (options.device == "auto" and not has_gpu())):
        with suppress(RuntimeError):  # the user may have no home directory
            return NetworkCache(weights, options.precision)
    return None


def _is_worth_compiling(metadata: ModelMetadata, options: BackendOptions, has_cache: bool) -> bool:
    if options.expected_images is None:
        return True
    return metadata.is_faster_compiled if options.expected_images >= MIN_IMAGES_TO_COMPILE else has_cache
