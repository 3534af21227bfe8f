"""`IdentitySampler` and `CrossModalSampler`, for the `batch_sampler` argument of torch's `DataLoader`.

They take their batches from the samplers that recipes use, and add epochs, a constant length and distributed sharding.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Self

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike
from torch import distributed
from torch.utils.data import Dataset, Sampler

from reidzoo.core.batch import parse_image_modalities
from reidzoo.core.errors import ReidError
from reidzoo.core.samples import Modality, SampleTable
from reidzoo.loading.cross_modal import CrossModalOptions, CrossModalTableSampler
from reidzoo.loading.samplers import IdentityOptions, IdentityTableSampler, SettingNames

_ARGUMENT_NAMES = SettingNames("batch_size", "instances_per_identity")


class _EpochBatchSampler(Sampler[list[int]]):
    """Every process samples the same list of batches for an epoch, and takes every `world_size`-th one."""

    def __init__(
        self,
        sample_epoch: Callable[[Generator], Sequence[np.ndarray]],
        batch_count: int,
        seed: int,
        rank: int | None,
        world_size: int | None,
    ) -> None:
        if (rank, world_size) != (None, None) and (rank is None or world_size is None or not 0 <= rank < world_size):
            raise ReidError(f"pass both rank and world_size, with 0 <= rank < world_size, got {rank} and {world_size}.")
        self._sample_epoch, self._batch_count = sample_epoch, batch_count
        self._shard = None if rank is None or world_size is None else (rank, world_size)
        self.seed, self.epoch = seed, 0

    def set_epoch(self, epoch: int) -> None:
        """Select the epoch of the next iteration, as when resuming. Otherwise each iteration advances it by one."""
        self.epoch = epoch

    @property
    def sampler(self) -> Self:
        """This object: Lightning calls `set_epoch` on `batch_sampler.sampler`."""
        return self

    def __len__(self) -> int:
        return max(1, self._batch_count // self._get_shard()[1])

    def __iter__(self) -> Iterator[list[int]]:
        # As a generator it advances the epoch on the first batch only. DataLoader also makes iterators it never uses.
        (rank, world_size), random = self._get_shard(), np.random.default_rng([self.seed, self.epoch])
        self.epoch += 1
        batch_count = len(self) * world_size
        batches: list[np.ndarray] = []
        while len(batches) < batch_count:
            batches += self._sample_epoch(random)
        for batch in batches[rank:batch_count:world_size]:
            yield batch.tolist()

    def _get_shard(self) -> tuple[int, int]:
        """Return (rank, world_size). The process group may be initialized after the sampler is built."""
        if self._shard is None and distributed.is_available() and distributed.is_initialized():
            return distributed.get_rank(), distributed.get_world_size()
        return self._shard or (0, 1)


class IdentitySampler(_EpochBatchSampler):
    """Batches of P distinct identities with K consecutive images each, as metric losses need.

    Every epoch has the same number of batches, in a new order, and about as many images as the dataset. An identity's
    images repeat within an epoch only if it has fewer than K, or once fewer than P identities have unused images.
    In distributed training each process gets different, whole batches, and equally many.

    Args:
        identity_labels: The identity of each item of the dataset, as integers or strings.
        batch_size: P * K, the number of images in the batch of one process.
        instances_per_identity: K.
        spread: Spread every identity over the whole epoch. By default, as in the papers, an epoch ends on the
            identities with the most images.
        seed: With the epoch, it determines the batches. It must be equal on all processes.
        rank: This process's index. By default it comes from `torch.distributed`, if that is initialized.
        world_size: The number of processes, with the same default.

    Example:
        ```python
        sampler = IdentitySampler(dataset.identity_labels, batch_size=64, instances_per_identity=4)
        loader = DataLoader(dataset, batch_sampler=sampler, num_workers=4)
        ```
    """

    def __init__(
        self,
        identity_labels: ArrayLike,
        batch_size: int,
        instances_per_identity: int = 4,
        *,
        spread: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if instances_per_identity < 2:
            raise ReidError(f"instances_per_identity must be at least 2, got {instances_per_identity}.")
        options = IdentityOptions(instances=instances_per_identity, spread=spread, refill=True)
        sampler = IdentityTableSampler(options, _build_label_table(identity_labels), batch_size, _ARGUMENT_NAMES)
        super().__init__(sampler.epoch, sampler.count_batches(sampler.rows_by_identity), seed, rank, world_size)


class CrossModalSampler(_EpochBatchSampler):
    """Batches of P distinct identities: K visible images of each, then K infrared images of each in the same order.

    Images are sampled with replacement, and identities that lack a modality are excluded. An epoch has about as many
    images of each modality as the larger one. Epochs and distributed training work as in `IdentitySampler`.

    Args:
        identity_labels: The identity of each item of the dataset, as integers or strings.
        modality_labels: The modality of each item: "visible" or "infrared", or 0 or 1.
        batch_size: 2 * P * K, the number of images in the batch of one process.
        instances_per_identity: K, in each modality.
        seed: With the epoch, it determines the batches. It must be equal on all processes.
        rank: This process's index. By default it comes from `torch.distributed`, if that is initialized.
        world_size: The number of processes, with the same default.

    Example:
        ```python
        sampler = CrossModalSampler(dataset.identity_labels, dataset.modality_labels, batch_size=64)
        for batch in DataLoader(dataset, batch_sampler=sampler):
            outputs = model(batch["image"], modality=batch["modality"])
        ```
    """

    def __init__(
        self,
        identity_labels: ArrayLike,
        modality_labels: ArrayLike,
        batch_size: int,
        instances_per_identity: int = 4,
        *,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if instances_per_identity < 1:
            raise ReidError(f"instances_per_identity must be at least 1, got {instances_per_identity}.")
        options = CrossModalOptions(instances=instances_per_identity)
        table = _build_label_table(identity_labels, modality_labels)
        sampler = CrossModalTableSampler(options, table, batch_size, _ARGUMENT_NAMES)
        super().__init__(sampler.epoch, sampler.batch_count, seed, rank, world_size)


def _build_label_table(identity_labels: ArrayLike, modality_labels: ArrayLike = Modality.VISIBLE) -> SampleTable:
    if isinstance(identity_labels, Dataset):
        raise ReidError("identity_labels must be the labels, got a dataset. Pass dataset.identity_labels.")
    identity = np.asarray(identity_labels)
    if identity.ndim != 1 or not len(identity):
        raise ReidError(
            f"identity_labels must be one label per item, like dataset.identity_labels, got shape {identity.shape}."
        )
    modality = np.array(parse_image_modalities(modality_labels, len(identity)))
    return SampleTable(np.full(len(identity), ""), identity, None, modality)
