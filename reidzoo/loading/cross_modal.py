"""The `cross_modal` sampler, whose batches have each identity in both visible and infrared images."""

import logging
from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from pydantic import PositiveInt

from reidzoo.core.errors import ReidError
from reidzoo.core.options import Options
from reidzoo.core.registry import SAMPLERS
from reidzoo.core.samples import IMAGE_MODALITIES, Modality, SampleTable
from reidzoo.loading.samplers import RECIPE_SETTING_NAMES, SettingNames

log = logging.getLogger(__name__)


class CrossModalOptions(Options):
    """The options of `sampler=cross_modal`."""

    instances: PositiveInt = 4  # K, the number of images of each identity in each modality


@SAMPLERS.register("cross_modal", CrossModalOptions)
class CrossModalTableSampler:
    """P distinct identities: K visible images of each, then K infrared images of each in the same order."""

    supports_cuda_graph = True
    pairs_with = Modality.INFRARED

    def __init__(
        self,
        options: CrossModalOptions,
        table: SampleTable,
        batch_size: int,
        names: SettingNames = RECIPE_SETTING_NAMES,
    ) -> None:
        self.instances, group_size = options.instances, 2 * options.instances
        self.groups_per_batch = batch_size // group_size
        if batch_size % group_size or self.groups_per_batch < 2:
            raise ReidError(
                f"a batch of {batch_size} is not two or more identities of {self.instances} images in each modality. "
                f"Use {names.batch_size}={max(2, self.groups_per_batch) * group_size}, or change {names.instances}."
            )
        all_rows = [
            [rows[table.modality[rows] == modality] for modality in IMAGE_MODALITIES]
            for rows in table.group_rows_by_identity()
        ]
        # Indexed by identity, then by modality.
        self.rows = [rows_by_modality for rows_by_modality in all_rows if all(map(len, rows_by_modality))]
        if len(self.rows) < 2:
            raise ReidError(
                f"the cross-modal sampler needs identities seen in both visible and infrared images, and the training "
                f"set has {len(self.rows)} (its images are {table.describe_modalities()}). Use dataset=sysu, a table "
                "with a modality column, or a model for one modality."
            )
        if len(self.rows) < self.groups_per_batch:
            raise ReidError(
                f"a batch of {batch_size} needs {self.groups_per_batch} identities seen in both modalities, but the "
                f"training set has {len(self.rows)}. Use {names.batch_size}={len(self.rows) * group_size} or less."
            )
        if excluded_count := len(all_rows) - len(self.rows):
            message = "%s of %s training identities are seen in one modality only, and are left out of the batches."
            log.warning(message, excluded_count, len(all_rows))
        max_image_count = max(sum(map(len, rows_by_identity)) for rows_by_identity in zip(*self.rows, strict=True))
        self.batch_count = -(-max_image_count // (batch_size // 2))

    def epoch(self, random: Generator) -> Sequence[np.ndarray]:
        """Sample with replacement about as many images of each modality as the larger modality has."""
        return [self._sample_batch(random) for _ in range(self.batch_count)]

    def _sample_batch(self, random: Generator) -> np.ndarray:
        selected = [self.rows[index] for index in random.choice(len(self.rows), self.groups_per_batch, replace=False)]
        return np.concatenate(
            [random.choice(rows[modality], self.instances) for modality in IMAGE_MODALITIES for rows in selected]
        )
