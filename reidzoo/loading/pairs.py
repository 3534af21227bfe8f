"""The `pairs` sampler, whose batches are images followed by their captions."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.random import Generator

from reidzoo.core.errors import ReidError
from reidzoo.core.options import Options
from reidzoo.core.registry import SAMPLERS
from reidzoo.core.samples import IMAGE_MODALITIES, PAIR, Modality, SampleTable


class PairOptions(Options):
    """The options of `sampler=pairs`.

    Attributes:
        epoch: "captions" has every caption once, with its image. "images" has every image once, with a random
            caption of its identity.
    """

    epoch: Literal["captions", "images"] = "captions"


@SAMPLERS.register("pairs", PairOptions)
class PairSampler:
    """Half of a batch is images, and the other half is their captions in the same order."""

    supports_cuda_graph = True
    pairs_with = Modality.TEXT

    def __init__(self, options: PairOptions, table: SampleTable, batch_size: int) -> None:
        self.caption_rows, self.groups_per_batch = table.find_rows(Modality.TEXT), batch_size // 2
        if not len(self.caption_rows):
            raise ReidError(
                "this recipe needs captions, and the training set has none. Use dataset=cuhk_pedes, a table with "
                "a caption column, or a model for images only."
            )
        image_rows, self.samples_captions = table.find_rows(*IMAGE_MODALITIES), options.epoch == "images"
        if self.samples_captions:
            # Sorted by identity, so that each image's candidates are one slice of `caption_rows`.
            self.caption_rows = np.concatenate(table.group_rows_by_identity(self.caption_rows))
            caption_identities = table.identity[self.caption_rows]
            self.image_rows = image_rows[np.isin(table.identity[image_rows], caption_identities)]
            self.caption_starts = np.searchsorted(caption_identities, table.identity[self.image_rows], side="left")
            self.caption_ends = np.searchsorted(caption_identities, table.identity[self.image_rows], side="right")
        else:
            pair_ids = table.extras[PAIR]
            image_row_by_pair = dict(zip(pair_ids[image_rows].tolist(), image_rows.tolist(), strict=True))
            self.image_rows = np.array([image_row_by_pair[pair] for pair in pair_ids[self.caption_rows].tolist()])
        if batch_size % 2 or not 2 <= self.groups_per_batch <= len(self.image_rows):
            raise ReidError(
                f"train.batch_size counts both images and captions, and the training set has {len(self.image_rows)} "
                f"{options.epoch}. Use an even train.batch_size from 4 to {2 * len(self.image_rows)}."
            )

    def epoch(self, random: Generator) -> Sequence[np.ndarray]:
        """Return one epoch's batches of row indices, without the last incomplete batch."""
        pair_count = len(self.image_rows) - len(self.image_rows) % self.groups_per_batch
        order = random.permutation(len(self.image_rows))[:pair_count].reshape(-1, self.groups_per_batch)
        caption_indices = (
            random.integers(self.caption_starts[order], self.caption_ends[order]) if self.samples_captions else order
        )
        return list(np.concatenate([self.image_rows[order], self.caption_rows[caption_indices]], axis=1))
