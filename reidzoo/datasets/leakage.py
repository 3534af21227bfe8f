"""Excludes from a test the identities that the weights were trained on, recognizing their images by content."""

import csv
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from reidzoo.core.digests import compute_file_digests
from reidzoo.core.errors import ReidError, format_items
from reidzoo.core.image_hashes import ImageHashes, TrainingHashes, parse_training_hashes
from reidzoo.core.samples import PAIR, Dataset, SampleTable, Trial
from reidzoo.runtime.files import is_safetensors_file, read_json
from reidzoo.runtime.run_files import CHECKPOINT_FORMAT, INHERITED_HASHES, SPLIT, get_run_directory
from reidzoo.runtime.tensor_files import read_description

log = logging.getLogger(__name__)


def read_training_hashes(checkpoint: Path | None) -> TrainingHashes:
    """Return the hashes in a checkpoint's header or, for a run of release 0.5.0, those of the files that it lists."""
    if checkpoint is None or not (checkpoint.is_file() and is_safetensors_file(checkpoint)):
        return ()
    if training_hashes := parse_training_hashes(read_description(checkpoint, CHECKPOINT_FORMAT)):
        return training_hashes
    directory, paths = get_run_directory(checkpoint), []
    if (directory / SPLIT).is_file():
        with (directory / SPLIT).open(newline="", encoding="utf-8-sig", errors="replace") as text:
            paths = [row[0] for row in csv.reader(text) if row[2:3] == ["train"]]
    return read_inherited_hashes(directory) + _hash_files(paths)


def read_inherited_hashes(run_directory: Path) -> TrainingHashes:
    """Return the training hashes of the run's initial weights."""
    content = read_json(run_directory / INHERITED_HASHES) if (run_directory / INHERITED_HASHES).is_file() else {}
    return parse_training_hashes(content) + _hash_files(content.get("images", []))


def _hash_files(paths: list[str]) -> TrainingHashes:
    return (ImageHashes.from_digests(compute_file_digests(paths)),) if paths else ()


def add_training_table(training_hashes: TrainingHashes, table: SampleTable) -> TrainingHashes:
    """Return `training_hashes` with those of `table` as the last entry."""
    latest = ImageHashes.from_digests(table.compute_image_digests())
    return (*(entry for entry in training_hashes if entry != latest), latest)


def _mask_trained_rows(table: SampleTable, training_hashes: TrainingHashes) -> np.ndarray:
    digests = table.compute_image_digests()
    return np.logical_or.reduce([entry.match_digests(digests) for entry in training_hashes])


def exclude_training_identities(dataset: Dataset, training_hashes: TrainingHashes, split: str = "test") -> Dataset:
    """Remove from every trial the identities that have a trained-on image. From a closed set, remove only the images.

    Args:
        dataset: The dataset whose protocols are filtered. Its tables do not change.
        training_hashes: The hashes of the images that the weights were trained on.
        split: The name of the test table in messages.
    """
    if not training_hashes:
        return dataset
    test, is_excluded = dataset.test, _mask_trained_rows(dataset.test, training_hashes)
    if is_excluded.any() and not (dataset.is_custom or dataset.is_holdout):
        # Duplicates between a benchmark's own splits are part of its published protocol.
        is_excluded &= ~np.isin(test.compute_image_digests(), dataset.train.compute_image_digests())
    shared_names = [] if dataset.is_closed_set else _list_trained_test_names(dataset, training_hashes)
    if not dataset.is_closed_set:
        is_excluded = np.isin(test.identity, [*test.identity[is_excluded], *shared_names])
    elif (pair := test.extras.get(PAIR)) is not None:  # an image's captions go with it
        is_excluded = np.isin(pair, pair[is_excluded])
    if not is_excluded.any():
        return dataset

    hint = "Test on identities that are new to the weights."
    if dataset.trial is not None:
        hint = "Set dataset.trial to the trial that they were trained on."
    elif shared_names:
        hint = (
            f"{format_items(shared_names)} have both training and test rows. Rename those that are different "
            "identities, or score known identities with dataset.closed_set=true."
        )
    protocols = []
    for protocol in dataset.protocols:
        trials = [
            Trial(*(rows[~is_excluded[rows]] for rows in (trial.query, trial.gallery))) for trial in protocol.trials
        ]
        if not all(len(trial.query) and len(np.unique(test.identity[trial.gallery])) > 1 for trial in trials):
            raise ReidError(f"the weights are trained on every {split} identity, or on all but one. {hint}")
        protocols.append(replace(protocol, trials=trials))
    unit = "images" if dataset.is_closed_set else "identities"
    labels = test.extras.get(PAIR, test.source) if dataset.is_closed_set else test.identity
    count = len(np.unique(labels[is_excluded]))
    log.warning("%s %s %s are left out, because the weights are trained on them. %s", count, split, unit, hint)
    variant = ", ".join(filter(None, [dataset.variant, f"without {count} seen {unit}"]))
    return replace(dataset, protocols=protocols, variant=variant)


def _list_trained_test_names(dataset: Dataset, training_hashes: TrainingHashes) -> list[str]:
    """List the test identities with a trained-on image in the training split. Benchmarks reuse labels across splits."""
    if dataset.is_holdout or not dataset.is_custom:
        return []
    names = np.array(dataset.identity_names, str)[dataset.train.identity]
    rows = np.flatnonzero(np.isin(names, dataset.test.identity))
    return sorted(set(names[rows[_mask_trained_rows(dataset.train.take(rows), training_hashes)]].tolist()))
