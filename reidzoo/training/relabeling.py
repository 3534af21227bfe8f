"""Rebuild the stages for new identity labels, which a callback supplies through `CallbackState.relabel`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import nn

from reidzoo.config.schema import Config
from reidzoo.core.model import ReidModel
from reidzoo.core.samples import UNKNOWN, Dataset, SampleTable
from reidzoo.loading.loader import Loader
from reidzoo.losses.objective import Objective
from reidzoo.runtime.devices import Runtime
from reidzoo.training.stages import PlannedStage, build_stages


@dataclass(frozen=True)
class TrainingRows:
    """The rows that are trained on, with their current identities.

    Attributes:
        table: Those rows, with identities counted from 0.
        labels: The identity that a callback gave each row of the dataset, or `UNKNOWN`. None if it is not relabeled.
    """

    table: SampleTable
    labels: np.ndarray | None = None

    @classmethod
    def from_labels(cls, full_table: SampleTable, labels: np.ndarray) -> Self:
        """Relabel `full_table`, dropping the rows whose label is `UNKNOWN`."""
        rows = np.flatnonzero(labels != UNKNOWN)
        return cls(replace(full_table.take(rows), identity=np.unique(labels[rows], return_inverse=True)[1]), labels)

    def restrict_loader(self, full_loader: Loader) -> Loader:
        """Return a loader of `table` that shares the caches of the dataset's `full_loader`."""
        if self.labels is None:
            return full_loader
        return full_loader.select_rows(np.flatnonzero(self.labels != UNKNOWN), self.table)


def rebuild_stages(
    stages: Sequence[PlannedStage], config: Config, model: ReidModel, dataset: Dataset, runtime: Runtime
) -> list[PlannedStage]:
    """Build `stages` again for the relabeled `dataset`.

    Samplers start anew, and so does each term that has a tensor sized by the identity count, even if that count is
    unchanged. The other terms keep their tensors, and the stages keep their auxiliary networks.
    """
    new_stages = build_stages({stage.name: stage.epoch_count for stage in stages}, config, model, dataset, runtime)
    probe_info = replace(dataset.info, identities=dataset.info.identities + 1)
    for old_stage, new_stage in zip(stages, new_stages, strict=True):
        new_stage.networks.update(old_stage.networks)
        probe_terms = Objective(new_stage.recipe.losses, model.output_shapes, probe_info).terms
        for old_term, new_term, probe_term in zip(
            old_stage.objective.terms, new_stage.objective.terms, probe_terms, strict=True
        ):
            if _get_shapes(old_term) == _get_shapes(new_term) == _get_shapes(probe_term):
                # assign=True keeps the Parameter objects, by which the optimizer finds their state.
                new_term.load_state_dict(old_term.state_dict(keep_vars=True), assign=True)
    return new_stages


def _get_shapes(term: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in term.state_dict().items()}
