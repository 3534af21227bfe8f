"""Builds a dataset from the user's labeled images, with or without cameras and splits, for `folder` and `table`."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeInt

from reidzoo.core.errors import ReidError
from reidzoo.core.junk import CUSTOM_JUNK
from reidzoo.core.labels import validate_labels
from reidzoo.core.options import Effect
from reidzoo.core.samples import Dataset, Protocol, SampleTable, Trial
from reidzoo.datasets.holdout import split_holdout
from reidzoo.datasets.layout import DatasetOptions
from reidzoo.datasets.protocols import build_cross_modal_protocols

log = logging.getLogger(__name__)

SPLITS = ("train", "query", "gallery")
DEFAULT_TEST_FRACTION = 0.25
JUNK_IDENTITIES = ("-1", "-1.0", "junk")  # Market-1501's, and the label that clustering gives to outliers


class SplitOptions(DatasetOptions):
    """The settings that split a user's data.

    Attributes:
        test_share: For data with no test split, the fraction of the identities to test on. The default is 0.25.
            With 0, the data can be trained on but not evaluated.
        split_seed: The seed that selects those identities. The default is 0.
        closed_set: Also score the identities that were trained on, using their other images.
    """

    test_share: Annotated[float, Field(ge=0, le=1)] | None = None
    split_seed: NonNegativeInt | None = None
    closed_set: Annotated[bool, Effect.PROTOCOL] = False


def mask_labeled_rows(identities: np.ndarray, root: Path) -> np.ndarray:
    """Validate `identities`, and return False for each junk row."""
    if (is_junk := np.isin(np.strings.lower(identities), JUNK_IDENTITIES)).any():
        if is_junk.all():
            raise ReidError(f"every image in {root} has the identity {identities[0]}, which marks junk. Label them.")
        log.info("Skipping %s images of the identity %s, which marks junk.", is_junk.sum(), identities[is_junk][0])
    hint = "Label those images, or give them the identity junk to skip them."
    validate_labels(identities[~is_junk].tolist(), f"the identities in {root}", hint)
    return ~is_junk


def build_custom_dataset(name: str, root: Path, images: SampleTable, split: np.ndarray) -> Dataset:
    """Validate the labels of `images`, drop the junk rows, and divide the others by their `split` name."""
    is_labeled = mask_labeled_rows(images.identity, root)
    images, split = images.take(is_labeled), split[is_labeled]
    if images.camera is not None and (images.camera == images.camera[0]).all():
        images = replace(images, camera=None)
    if images.camera is not None:
        validate_labels(images.camera.tolist(), f"the cameras in {root}", "Fill them in, or remove those images.")
    train = images.take(split == "train")
    query, gallery = (images.take(split == part).drop_repeated_rows() for part in ("query", "gallery"))
    if bool(len(query)) != bool(len(gallery)):
        raise ReidError(f"{root} has {len(query)} query and {len(gallery)} gallery rows. It needs both.")
    test = SampleTable.concatenate([query, gallery])
    trial = Trial(np.arange(len(query)), np.arange(len(query), len(test)))
    full_protocol = Protocol("no_cameras" if images.camera is None else "cross_camera", [trial], CUSTOM_JUNK)
    protocols = build_cross_modal_protocols(test, trial, CUSTOM_JUNK)
    # The full protocol is redundant if the first cross-modal one uses every row.
    if not any(len(first.trials[0].query) + len(first.trials[0].gallery) == len(test) for first in protocols[:1]):
        protocols.append(full_protocol)
    return Dataset(name, train, test, protocols, root.name, str(root), is_custom=True)


def ensure_test_split(dataset: Dataset, options: SplitOptions) -> Dataset:
    """Apply `options`: hold out test identities, unless there is a test split or `test_share` is 0."""
    if options.closed_set:
        dataset = replace(dataset, variant=f"{dataset.variant}, closed set", is_closed_set=True)
    if options.test_share == 0:
        return dataset
    has_split_settings = options.test_share is not None or options.split_seed is not None
    if len(dataset.test) or options.holdout:
        if has_split_settings:
            raise ReidError("dataset.test_share and dataset.split_seed are for data with no test split or holdout.")
        return dataset
    identity_count = len(set(dataset.train.identity.tolist()))
    fraction, seed = options.test_share or DEFAULT_TEST_FRACTION, options.split_seed or 0
    if identity_count < 2:
        raise ReidError(f"{dataset.root} has one identity, and re-identification needs two or more.")
    # A gallery needs two identities.
    test_count = identity_count if fraction == 1 else min(identity_count - 1, max(2, round(fraction * identity_count)))
    log.info(
        "There is no test split, so %s of the %s identities are held out, with seed %s.",
        test_count,
        identity_count,
        seed,
    )
    return split_holdout(dataset, test_count, seed, setting=None)
