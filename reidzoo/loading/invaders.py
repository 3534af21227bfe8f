"""The `ids` sampler: the large-margin vehicle paper's invader-defector sampling, which mines a bank of features.

Take the n training images nearest to the center of an identity with n images. Other identities' images among them are
its invaders, and its own images outside them are its defectors.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn.functional import normalize

from reidzoo.core.batch import Batch, EpochState, Outputs, compute_identity_centers
from reidzoo.core.errors import ReidError
from reidzoo.core.options import Fraction, Options
from reidzoo.core.registry import SAMPLERS
from reidzoo.core.samples import SampleTable

log = logging.getLogger(__name__)

CENTER_BLOCK_SIZE = 128  # the number of identities ranked against the bank at once


class InvaderOptions(Options):
    """The options of `sampler=ids`.

    Attributes:
        invader_fraction: The fraction of steps that sample their identity in proportion to its invader count. The
            other steps cycle through all identities.
    """

    invader_fraction: Fraction = 0.0


@SAMPLERS.register("ids", InvaderOptions)
class InvaderDefectorSampler(nn.Module):
    """Half of a batch is one identity's images farthest from its center; the rest are the nearest negatives.

    Defectors and invaders come first in their halves. It is a module so that its buffers are saved with the run.

    Attributes:
        bank: A unit-length embedding per training row, `[row_count, embedding_dim]`.
        steps: The number of steps so far.
        seed: The seed of the order of identities.
        invader_counts: Each identity's invader count at the start of the epoch.
        invader_steps: The number of steps so far that sampled from `invader_counts`.
    """

    bank: Tensor
    steps: Tensor
    seed: Tensor
    invader_counts: Tensor
    invader_steps: Tensor

    def __init__(self, options: InvaderOptions, table: SampleTable, batch_size: int) -> None:
        super().__init__()
        self.half_batch_size, self.rows_by_identity = batch_size // 2, table.group_rows_by_identity()
        self.batch_count = -(-len(table) // batch_size)
        min_negative_count = len(table) - max(map(len, self.rows_by_identity))
        if batch_size % 2 or min_negative_count < self.half_batch_size:
            raise ReidError(
                "sampler=ids fills half of each batch with other identities' images, and one identity has only "
                f"{min_negative_count} of those. Use an even train.batch_size of {2 * min_negative_count} or less."
            )
        self.register_buffer("bank", torch.empty(0))
        self.register_buffer("steps", torch.tensor(0))
        self.register_buffer("seed", torch.tensor(0))
        self.invader_fraction = options.invader_fraction
        # With invader_fraction=0 these stay zero, and the state files of release 0.5.0 do not have them.
        persistent = self.invader_fraction > 0
        self.register_buffer("invader_counts", torch.zeros(len(self.rows_by_identity), dtype=torch.long), persistent)
        self.register_buffer("invader_steps", torch.tensor(0), persistent)
        self.register_load_state_dict_pre_hook(_resize_bank)

    def on_epoch_start(self, state: EpochState) -> None:
        """Fill the bank in the first epoch, and count the invaders in every epoch."""
        if not len(self.bank):
            self.bank = state.features.clone()
        # A run that resumes within an epoch keeps that epoch's counts.
        if self.invader_fraction and not self.steps % self.batch_count:
            self.invader_counts = count_invaders(self.bank, state.identity)
            invaded_count = int(self.invader_counts.count_nonzero())
            log.info("%s of %s identities have invaders.", invaded_count, len(self.rows_by_identity))

    def on_step(self, outputs: Outputs, batch: Batch) -> None:
        """Write the batch's embeddings to the bank."""
        features = normalize(outputs["embedding"].detach().float())
        # A repeated row takes its first feature, because writing different values to one index is nondeterministic.
        self.bank[batch.row] = features[(batch.row[:, None] == batch.row).byte().argmax(1)]
        self.invader_steps += self._is_invader_step()
        self.steps += 1

    def epoch(self, random: Generator) -> Sequence[np.ndarray]:
        """Return one epoch's batches. Each is selected when it is read, from the bank at that time."""
        if not self.steps:
            self.seed.fill_(int(random.integers(2**31)))
        return _LazyBatches(self.batch_count, self._select_next_batch)

    def select_batch(self, identity: int) -> np.ndarray:
        """Return the rows of the batch for `identity`: its farthest positives, then its nearest negatives."""
        rows = torch.as_tensor(self.rows_by_identity[identity], device=self.bank.device)
        similarities = self.bank @ self.bank[rows].mean(0)  # for unit vectors, the reverse order of the distances
        positives = rows[similarities[rows].argsort(stable=True)]
        negatives = similarities.index_fill_(0, rows, -torch.inf).topk(self.half_batch_size).indices
        return np.concatenate([np.resize(positives.cpu().numpy(), self.half_batch_size), negatives.cpu().numpy()])

    def _is_invader_step(self) -> bool:
        """True on an evenly spaced `invader_fraction` of the steps, if any identity has an invader."""
        step, fraction = int(self.steps), self.invader_fraction
        return int((step + 1) * fraction) > int(step * fraction) and bool(self.invader_counts.any())

    def _select_next_batch(self) -> np.ndarray:
        """Except on invader steps, identities follow shuffled cycles that continue across epochs."""
        if self._is_invader_step():
            counts = self.invader_counts.cpu().numpy()
            random = np.random.default_rng([int(self.seed), int(self.steps), 1])  # 1 separates it from a cycle's seed
            return self.select_batch(random.choice(len(counts), p=counts / counts.sum()))
        identity_count = len(self.rows_by_identity)
        cycle, index = divmod(int(self.steps - self.invader_steps), identity_count)
        return self.select_batch(np.random.default_rng([int(self.seed), cycle]).permutation(identity_count)[index])


def count_invaders(features: Tensor, identity: Tensor) -> Tensor:
    """Return each identity's invader count, from unit-length `features`, `[row_count, dim]`, and their labels."""
    centers, row_counts, invader_counts = compute_identity_centers(features, identity), torch.bincount(identity), []
    for block in torch.arange(len(centers), device=features.device).split(CENTER_BLOCK_SIZE):
        nearest = (centers[block] @ features.T).topk(int(row_counts[block].max())).indices
        in_first_n = torch.arange(nearest.shape[1], device=features.device) < row_counts[block, None]
        invader_counts.append((in_first_n & (identity[nearest] != block[:, None])).sum(1))
    return torch.cat(invader_counts)


@dataclass(frozen=True)
class _LazyBatches(Sequence[np.ndarray]):
    length: int
    select_batch: Callable[[], np.ndarray]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        if index >= self.length:
            raise IndexError(index)
        return self.select_batch()


def _resize_bank(sampler: InvaderDefectorSampler, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    sampler.bank = sampler.bank.new_empty(state[f"{prefix}bank"].shape)
