"""Run a model over the rows of a sample table, as evaluation and training do."""

import logging
from copy import deepcopy

import numpy as np
import torch

from reidzoo.core.batch import Outputs
from reidzoo.core.model import ReidModel
from reidzoo.core.samples import UNKNOWN, SampleTable
from reidzoo.inference.backends.base import Backend, BackendOptions
from reidzoo.inference.backends.selection import select_backend
from reidzoo.inference.backends.torch_backend import select_batch_size
from reidzoo.inference.fusion import fuse_modules
from reidzoo.loading.loader import Loader
from reidzoo.runtime.allocator import reuse_memory
from reidzoo.runtime.console import create_progress_bar
from reidzoo.runtime.devices import Runtime

log = logging.getLogger(__name__)


def build_loader(
    model: ReidModel, table: SampleTable, dataset: str, runtime: Runtime, cache_bytes: float = 0
) -> Loader:
    """Build a loader that applies the model's preprocessing, tokenizer and camera indices.

    Args:
        model: The model that will read the batches.
        table: The rows to load.
        dataset: The name of the table's dataset, by which the model recognizes its training cameras.
        runtime: Supplies the device.
        cache_bytes: The memory for decoded images.
    """
    names, indices = table.index_cameras()
    camera = np.array(model.trained_on.find_camera_indices(dataset, names))[indices] if names else indices
    if model.uses_cameras and model.trained_on.cameras and (unknown_count := int((camera == UNKNOWN).sum())):
        log.info(
            "%s images are from cameras new to the model, and get its mean camera embedding.", f"{unknown_count:,}"
        )
    return Loader(table, camera, model.preprocessing, runtime.device, cache_bytes, model.tokenize)


def copy_for_inference(model: ReidModel) -> ReidModel:
    """Return a fused copy of `model`, or `model` itself if it is already fused."""
    return model if model.is_fused else fuse_modules(deepcopy(model))


@reuse_memory()
def encode_rows(
    model: ReidModel,
    loader: Loader,
    runtime: Runtime,
    batch_size: int | None = None,
    flip: bool = False,
    rows: np.ndarray | None = None,
) -> Outputs:
    """Compute a model's retrieval outputs with the fastest backend. Every process of `runtime.world` must call this.

    Args:
        model: The model, which is not modified.
        loader: From `build_loader`.
        runtime: The device, the precision and the processes.
        batch_size: None suits the device. A number also keeps the model in torch.
        flip: Whether to average each output with that of the mirror image.
        rows: Ascending indices into `loader.table`, or None for all rows.

    Returns:
        A float32 tensor of shape `[len(rows), ...]` for each output name, on the device.
    """
    rows = np.arange(len(loader.table)) if rows is None else rows
    options = BackendOptions(str(runtime.device), runtime.precision, batch_size is None, expected_images=len(rows))
    backend = select_backend(copy_for_inference(model), options)
    return run_backend(backend, loader, rows, batch_size or select_batch_size(model, runtime), flip, runtime)


@torch.no_grad()
def run_backend(
    backend: Backend, loader: Loader, rows: np.ndarray, batch_size: int, flip: bool, runtime: Runtime
) -> Outputs:
    """Encode `rows` with any backend, sharded over the processes. `encode_rows` describes the arguments."""
    batches, world = np.split(rows, range(batch_size, len(rows), batch_size)), runtime.world
    # Sharding complete batches gives the same outputs as a single process.
    if is_sharded := len(batches) >= world.size > 1:
        batches = batches[world.rank :: world.size]

    sorted_rows = torch.as_tensor(rows, device=runtime.device)
    encoded: Outputs = {}
    with create_progress_bar("encoding", sum(map(len, batches)), "row") as progress:
        for chunk_rows, outputs in backend.encode_table(loader, batches, flip):
            indices = torch.searchsorted(sorted_rows, torch.as_tensor(chunk_rows, device=runtime.device))
            for name, values in outputs.items():
                if name not in encoded:
                    encoded[name] = sorted_rows.new_zeros(len(rows), *values.shape[1:], dtype=torch.float32)
                encoded[name][indices] = torch.as_tensor(values, device=runtime.device)
            progress.update(len(indices))
    return {name: world.all_reduce_sum(values) for name, values in encoded.items()} if is_sharded else encoded
