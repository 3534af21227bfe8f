"""Split one batch between several processes, with the gradients of a single process.

Each process encodes its shard of the rows, with batch norm statistics over all shards. The outputs are all-gathered,
so every process computes the loss of the global batch. The gather sums their equal gradients, which the mean in
DistributedDataParallel cancels.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import batch_norm
from torch.overrides import TorchFunctionMode

from reidzoo.core.batch import Batch, Outputs
from reidzoo.core.samples import Modality
from reidzoo.runtime.distributed import World


def select_shard(modality: np.ndarray, world: World) -> np.ndarray:
    """Return this process's indices in a batch: a contiguous slice of each modality, which splits no identity."""
    slices = (np.array_split(np.flatnonzero(modality == value), world.size)[world.rank] for value in Modality)
    return np.concatenate(list(slices))


def drop_unshardable_rows(rows: np.ndarray, modality: np.ndarray, world: World) -> np.ndarray:
    """Drop each modality that has fewer `rows` than there are processes, as all must run the same layers.

    `modality` is the column of the full table.
    """
    row_modality = modality[rows]
    return rows[np.bincount(row_modality)[row_modality] >= world.size]


def encode_shard(network: Any, shard: Batch, world: World) -> Outputs:
    """Run `network` on this process's `shard`, and return the outputs for `shard.global_batch`."""
    assert shard.global_batch is not None
    global_batch, outputs = shard.global_batch, []
    indices = torch.from_numpy(select_shard(global_batch.modality.numpy(), world)).to(shard.row.device)
    local_image_count, image_count = len(shard.images), len(global_batch.images)
    with SynchronizedBatchNorm(world):
        if local_image_count:
            local_outputs = network(_slice_batch(shard, slice(local_image_count), tokens=None))
            outputs.append(_all_gather_outputs(local_outputs, indices[:local_image_count], image_count, world))
        if shard.tokens is not None:
            local_outputs = network(_slice_batch(shard, slice(local_image_count, None), images=shard.images[:0]))
            caption_indices = indices[local_image_count:] - image_count
            caption_count = len(global_batch.row) - image_count
            outputs.append(_all_gather_outputs(local_outputs, caption_indices, caption_count, world))
    return network.compare(*outputs, global_batch) if len(outputs) == 2 else outputs[0]


def _slice_batch(batch: Batch, rows: slice, **changes: Any) -> Batch:
    labels = {name: getattr(batch, name)[rows] for name in ("row", "identity", "camera", "modality")}
    return replace(batch, extras={name: value[rows] for name, value in batch.extras.items()}, **labels, **changes)


def _all_gather_outputs(outputs: Outputs, indices: Tensor, row_count: int, world: World) -> Outputs:
    outputs = {name: value.float() if value.is_floating_point() else value for name, value in outputs.items()}
    return {
        name: world.all_reduce_sum(value.new_zeros(row_count, *value.shape[1:]).index_copy(0, indices, value))
        for name, value in outputs.items()
    }


class SynchronizedBatchNorm(TorchFunctionMode):
    """A context in which training-mode batch norm uses the statistics of all processes in `world`.

    Unlike `torch.nn.SyncBatchNorm`, it accepts CPU tensors, and covers subclasses without replacing any module.
    """

    def __init__(self, world: World) -> None:
        super().__init__()
        self.world = world

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is batch_norm and keywords["training"]:
            return self._normalize_batch(*arguments, **keywords)
        return function(*arguments, **keywords or {})

    def _normalize_batch(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        values = x.float()
        variance, mean = (moment.double() for moment in torch.var_mean(values, [0, *range(2, x.ndim)], correction=0))
        moments = torch.stack([torch.ones_like(mean), mean, variance + mean**2])
        count, total, square_total = self.world.all_reduce_sum(moments * (x.numel() // x.shape[1]))
        mean = total / count
        variance = (square_total / count - mean**2).clamp(min=0)
        if running_mean is not None and running_var is not None:
            running_mean.lerp_(mean.detach().float(), momentum)
            running_var.lerp_((variance * count / (count - 1)).detach().float(), momentum)
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        shift, shape = (0 if bias is None else bias) - mean * scale, (-1, *[1] * (x.ndim - 2))
        return torch.addcmul(shift.float().view(shape), values, scale.float().view(shape)).to(x.dtype)
