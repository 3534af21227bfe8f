"""Builders of trials and protocols that several datasets share."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from reidzoo.core.errors import ReidError
from reidzoo.core.junk import CLOTHES_ID, SAME_CLOTHES, STANDARD_JUNK, Junk
from reidzoo.core.labels import format_column, is_numeric_column, merge_float_spellings, validate_labels
from reidzoo.core.samples import Dataset, Modality, Protocol, SampleTable, Trial
from reidzoo.datasets.layout import ImageRow

TRIAL_COUNT = 10
CLOTHES_CHANGING = "clothes_changing"
Draw = Literal["random", "reversed", "first_image"]


def sample_trial_rows(groups: Sequence[np.ndarray]) -> list[np.ndarray]:
    """For each trial, sample one row of each group, with the generator and seeds behind the published results."""
    generators = (random.Random(trial) for trial in range(TRIAL_COUNT))
    return [np.array([generator.choice(group.tolist()) for group in groups]) for generator in generators]


def build_cross_modal_protocols(table: SampleTable, trial: Trial, junk: Junk = STANDARD_JUNK) -> list[Protocol]:
    """Split `trial` into infrared-to-visible and visible-to-infrared protocols, omitting any that has no match."""
    protocols = []
    for name, query_modality, gallery_modality in (
        ("i2v", Modality.INFRARED, Modality.VISIBLE),
        ("v2i", Modality.VISIBLE, Modality.INFRARED),
    ):
        query = trial.query[table.modality[trial.query] == query_modality]
        gallery = trial.gallery[table.modality[trial.gallery] == gallery_modality]
        if np.isin(table.identity[query], table.identity[gallery]).any():
            protocols.append(Protocol(name, [Trial(query, gallery)], junk))
    return protocols


def add_clothes_changing_protocols(dataset: Dataset) -> Dataset:
    """Prepend a copy of each protocol that also hides the query's identity in the query's clothes."""
    test = dataset.test
    if Modality.TEXT in dataset.train.modality or Modality.TEXT in test.modality:
        raise ReidError(f"dataset.protocol={CLOTHES_CHANGING} compares images, and does not apply to captions.")
    if CLOTHES_ID not in test.extras:
        raise ReidError(f"dataset.protocol={CLOTHES_CHANGING} needs a column named {CLOTHES_ID} in {dataset.root}.")
    column = test.extras[CLOTHES_ID]
    labels = merge_float_spellings(format_column(column), f"the column '{CLOTHES_ID}' of {dataset.root}")
    validate_labels(labels, f"the test rows' {CLOTHES_ID} labels in {dataset.root}", "Fill them in.")
    test = replace(
        test,
        extras={**test.extras, CLOTHES_ID: column if is_numeric_column(column) else np.array(labels, object)},
        custom_columns=test.custom_columns - {CLOTHES_ID},  # the scores depend on it, so the content digest must too
    )
    protocols = [
        replace(
            protocol,
            name=f"{protocol.name}_{CLOTHES_CHANGING}" if len(dataset.protocols) > 1 else CLOTHES_CHANGING,
            junk=protocol.junk.add_rule(*SAME_CLOTHES),
        )
        for protocol in dataset.protocols
    ]
    return replace(dataset, test=test, protocols=[*protocols, *dataset.protocols])


def build_one_shot_trials(table: SampleTable, rows: np.ndarray, draw: Draw = "random") -> list[Trial]:
    """Divide `rows` so that one image of each identity is the gallery and the others are the queries.

    With `draw="reversed"` the two are swapped. With `draw="first_image"` there is one trial instead of ten.
    """
    rows_by_identity: dict[object, list[int]] = {}  # in order of first appearance, which the sample depends on
    for row, identity in zip(rows.tolist(), table.identity[rows].tolist(), strict=True):
        rows_by_identity.setdefault(identity, []).append(row)
    groups = [np.array(group) for group in rows_by_identity.values()]
    samples = [np.array([group[0] for group in groups])] if draw == "first_image" else sample_trial_rows(groups)
    pairs = [(rows[~np.isin(rows, sample)], sample) for sample in samples]
    return [Trial(*(pair[::-1] if draw == "reversed" else pair)) for pair in pairs]


def build_shared_table(lists: Sequence[Sequence[ImageRow]]) -> tuple[SampleTable, list[np.ndarray]]:
    """Return one table for overlapping `lists`, so that no image is encoded twice, and each list's indices in it."""
    indices: dict[ImageRow, int] = {}
    list_indices = [np.array([indices.setdefault(row, len(indices)) for row in rows]) for rows in lists]
    return SampleTable.from_images(indices), list_indices
