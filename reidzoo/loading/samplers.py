"""The `random` and `identity` samplers that a recipe names. `batch_samplers.py` adapts samplers to a `DataLoader`.

A registered sampler is built from `(options, table, batch_size)`. Its `epoch(random)` returns one epoch's batches of
row indices, and draws only from the generator `random`, so that a resumed run repeats them. It declares
`supports_cuda_graph` if its batches have a constant size and it has no `on_step` hook.
"""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
from numpy.random import Generator
from pydantic import Field

from reidzoo.core.errors import ReidError
from reidzoo.core.options import Options
from reidzoo.core.registry import SAMPLERS
from reidzoo.core.samples import IMAGE_MODALITIES, SampleTable

MAX_SPREAD_POOL_SIZE = 4096  # identities; weighting all of them for each batch would take quadratic time


class SettingNames(NamedTuple):
    """The names that a sampler's error messages use for its settings."""

    batch_size: str
    instances: str


RECIPE_SETTING_NAMES = SettingNames("train.batch_size", "sampler.instances")


@SAMPLERS.register("random")
class RandomSampler:
    """Every image once per epoch, in random order."""

    supports_cuda_graph = True

    def __init__(self, options: Options, table: SampleTable, batch_size: int) -> None:
        self.rows, self.batch_size = table.find_rows(*IMAGE_MODALITIES), batch_size
        if len(self.rows) < batch_size:
            raise ReidError(
                f"a batch needs {batch_size} images, but the training set has {len(self.rows)}. "
                f"Use train.batch_size={len(self.rows)} or less."
            )

    def epoch(self, random: Generator) -> Sequence[np.ndarray]:
        """Return one epoch's batches of row indices, without the last incomplete batch."""
        row_count = len(self.rows) - len(self.rows) % self.batch_size
        return list(random.permutation(self.rows)[:row_count].reshape(-1, self.batch_size))


class IdentityOptions(Options):
    """The options of `sampler=identity`.

    Attributes:
        instances: K, the number of images of each identity in a batch.
        spread: Spread every identity over the whole epoch. The papers' sampler ends each epoch on the identities
            with the most images, during which a high learning rate degrades the others.
        refill: Reuse exhausted identities until the epoch is as large as the table. The papers' sampler stops
            instead, which on long-tailed data is after a few steps. None enables it on custom datasets only.
    """

    instances: Annotated[int, Field(ge=2)] = 4
    spread: bool = False
    refill: bool | None = None


@SAMPLERS.register("identity", IdentityOptions)
class IdentityTableSampler:
    """P distinct identities with K images each."""

    supports_cuda_graph = True

    def __init__(
        self, options: IdentityOptions, table: SampleTable, batch_size: int, names: SettingNames = RECIPE_SETTING_NAMES
    ) -> None:
        self.instances, self.spread, self.refill = options.instances, options.spread, options.refill
        self.groups_per_batch = batch_size // self.instances
        self.rows_by_identity = table.group_rows_by_identity(table.find_rows(*IMAGE_MODALITIES))
        if batch_size % self.instances or self.groups_per_batch < 2:
            raise ReidError(
                f"a batch of {batch_size} is not two or more identities of {self.instances} images each. "
                f"Use {names.batch_size}={max(2, self.groups_per_batch) * self.instances}, or change {names.instances}."
            )
        identity_count = len(self.rows_by_identity)
        if identity_count < self.groups_per_batch:
            raise ReidError(
                f"a batch of {batch_size} needs {self.groups_per_batch} identities, but the training set has "
                f"{identity_count}. Use {names.batch_size}={identity_count * self.instances} or less."
            )

    def epoch(self, random: Generator) -> Sequence[np.ndarray]:
        """Return one epoch's batches. Without `refill` it ends when fewer than P identities have K unused images."""
        rows_by_identity = self.rows_by_identity
        identity_count = len(rows_by_identity)
        if not self.spread or identity_count <= MAX_SPREAD_POOL_SIZE:
            return self._sample_batches(rows_by_identity, random)
        pools = np.array_split(random.permutation(identity_count), -(-identity_count // MAX_SPREAD_POOL_SIZE))
        batches = [
            batch
            for pool in pools
            for batch in self._sample_batches([rows_by_identity[index] for index in pool], random)
        ]
        return [batches[index] for index in random.permutation(len(batches))]

    def count_batches(self, rows_by_identity: list[np.ndarray]) -> int:
        """Return the number of batches that these identities' groups of K rows would fill."""
        return sum(max(1, len(rows) // self.instances) for rows in rows_by_identity) // self.groups_per_batch

    def _sample_batches(self, rows_by_identity: list[np.ndarray], random: Generator) -> list[np.ndarray]:
        groups = [self._sample_groups(rows, random) for rows in rows_by_identity]
        batch_count = self.count_batches(rows_by_identity)
        batches = self._pop_batches(groups.copy(), random)
        while self.refill and len(batches) < batch_count:
            groups = [
                remaining or self._sample_groups(rows, random)
                for remaining, rows in zip(groups, rows_by_identity, strict=True)
            ]
            batches += self._pop_batches(groups.copy(), random)
        return batches[:batch_count]

    def _pop_batches(self, groups: list[list[np.ndarray]], random: Generator) -> list[np.ndarray]:
        """Remove one group from each of P random identities at a time, until fewer than P have any left."""
        batches = []
        while len(groups) >= self.groups_per_batch:
            probabilities = None
            if self.spread:
                group_counts = np.fromiter(map(len, groups), float)
                probabilities = group_counts / group_counts.sum()
            selected = random.choice(len(groups), self.groups_per_batch, replace=False, p=probabilities)
            batches.append(np.concatenate([groups[index].pop() for index in selected]))
            for index in sorted(selected, reverse=True):
                if not groups[index]:  # swapping with the last entry makes the removal O(1)
                    groups[index] = groups[-1]
                    groups.pop()
        return batches

    def _sample_groups(self, rows: np.ndarray, random: Generator) -> list[np.ndarray]:
        """Shuffle one identity's rows into groups of K. Fewer than K rows are sampled with replacement."""
        if len(rows) < self.instances:
            return list(random.choice(rows, (1, self.instances)))
        return list(random.permutation(rows)[: len(rows) - len(rows) % self.instances].reshape(-1, self.instances))
