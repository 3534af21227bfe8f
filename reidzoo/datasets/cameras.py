"""Determines which of a dataset's cameras a model was trained on."""

from dataclasses import replace

import numpy as np

from reidzoo.core.image_hashes import TrainingHashes
from reidzoo.core.samples import Dataset, DatasetInfo


def find_unknown_cameras(dataset: Dataset, trained_on: DatasetInfo, training_hashes: TrainingHashes) -> frozenset[str]:
    """Return the labels of the cameras that are new to the weights, even if a training camera had the same label.

    A benchmark's name identifies its cameras. Any other camera is known only by an image from the last training run.
    """
    cameras = frozenset(dataset.train.list_camera_names() + dataset.test.list_camera_names())
    if not training_hashes:
        # Other projects' checkpoints name no dataset, but their classifier has one row per training identity.
        is_other_benchmark = trained_on.name is None and trained_on.identities not in (0, dataset.info.identities)
        return cameras if dataset.is_custom or is_other_benchmark else frozenset()
    if dataset.root is not None and not dataset.is_custom:
        return frozenset()
    for table in (dataset.train, dataset.test):
        if cameras and table.camera is not None:
            is_trained = training_hashes[-1].match_digests(table.compute_image_digests())
            cameras -= set(np.unique(table.camera[is_trained]).astype(str).tolist())
    return cameras


def mark_unknown_cameras(dataset: Dataset, trained_on: DatasetInfo, training_hashes: TrainingHashes) -> Dataset:
    """Return `dataset` with the result of `find_unknown_cameras` set on both tables."""
    cameras = find_unknown_cameras(dataset, trained_on, training_hashes)
    train, test = (replace(table, unknown_cameras=cameras) for table in (dataset.train, dataset.test))
    return replace(dataset, train=train, test=test)
