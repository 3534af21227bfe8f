"""Builds the dataset of a job: its training, validation and test rows, with trained-on identities excluded."""

from dataclasses import replace
from pathlib import Path

from reidzoo.config.schema import Config, Node
from reidzoo.core.errors import ReidError
from reidzoo.core.image_hashes import TrainingHashes
from reidzoo.core.samples import Dataset
from reidzoo.datasets.build import build_dataset, relabel_training_identities
from reidzoo.datasets.cameras import find_unknown_cameras
from reidzoo.datasets.combined import combine_training_sets
from reidzoo.datasets.holdout import split_holdout
from reidzoo.datasets.leakage import (
    add_training_table,
    exclude_training_identities,
    read_inherited_hashes,
    read_training_hashes,
)
from reidzoo.zoo.checkpoint import resolve_weights_file


def read_initial_training_hashes(config: Config, resuming: bool = False) -> TrainingHashes:
    """Return the hashes of the images that the job's initial weights were trained on."""
    if resuming:  # the initial weights may have been deleted
        return read_inherited_hashes(Path(str(config.output)))
    if config.weights:
        return read_training_hashes(resolve_weights_file(config.weights))
    pretrained = config.model["pretrained"]  # which can name a reidzoo checkpoint
    return read_training_hashes(Path(pretrained).expanduser() if isinstance(pretrained, str) else None)


def build_job_dataset(
    config: Config, training: bool, inherited_hashes: TrainingHashes, resuming: bool = False
) -> Dataset:
    """Read the job's dataset, and exclude from its tests every identity that the weights are or will be trained on.

    Args:
        config: The job's settings.
        training: Whether the job trains. Only then may the dataset have no test split, and so no protocols.
        inherited_hashes: The result of `read_initial_training_hashes`.
        resuming: Whether the job continues a run.
    """
    test_dataset = read_test_dataset(config)
    if not training:
        require_test_split(test_dataset)
        return exclude_training_identities(test_dataset, inherited_hashes)
    return exclude_training_images(select_training_rows(config, test_dataset), test_dataset, inherited_hashes, resuming)


def read_test_dataset(config: Config) -> Dataset:
    """Read the dataset that `dataset=` names."""
    if not config.dataset:
        raise ReidError("dataset= is required, as in dataset=demo. `reidzoo list datasets` lists the names.")
    return build_dataset(**config.dataset)


def require_test_split(dataset: Dataset) -> None:
    """Raise ReidError if `dataset` has no test rows."""
    if not dataset.has_test_split:
        raise ReidError(
            f"dataset={dataset.name} has no test split, so there is nothing to test on. Raise dataset.test_share."
        )


def select_training_rows(config: Config, test_dataset: Dataset) -> Dataset:
    """Apply `train.datasets` and `train.validation` to `test_dataset`."""
    dataset = test_dataset
    if config.train.datasets:
        sources = [_read_training_source(node, test_dataset) for node in config.train.datasets]
        dataset = combine_training_sets(sources, test_dataset)
    if config.train.validation:
        validation = split_holdout(dataset, config.train.validation, setting="train.validation")
        dataset = relabel_training_identities(replace(dataset, train=validation.train, validation=validation))
    return dataset


def exclude_training_images(
    dataset: Dataset, test_dataset: Dataset, inherited_hashes: TrainingHashes, resuming: bool = False
) -> Dataset:
    """Give a training job the same test that `evaluate` would give its trained weights.

    Args:
        dataset: The result of `select_training_rows`.
        test_dataset: The result of `read_test_dataset`.
        inherited_hashes: The result of `read_initial_training_hashes`.
        resuming: Whether the job continues a run.
    """
    training_hashes = add_training_table(inherited_hashes, dataset.train)
    if dataset.validation:
        try:
            validation = exclude_training_identities(dataset.validation, training_hashes, "validation")
            dataset = replace(dataset, validation=validation)
        except ReidError:
            if not resuming:  # release 0.5.0 started such runs, and their test scores are valid
                raise ReidError(
                    "fewer than two validation identities are new to the starting weights, so validation cannot "
                    "choose an epoch. Raise train.validation, add new identities, or remove train.validation."
                ) from None
    if not dataset.has_test_split:
        return replace(dataset, protocols=[])
    test = dataset.test
    if dataset.trained_as:
        test = replace(test, unknown_cameras=find_unknown_cameras(test_dataset, dataset.info, training_hashes))
    test_dataset = exclude_training_identities(test_dataset, training_hashes)
    return replace(dataset, test=test, protocols=test_dataset.protocols, variant=test_dataset.variant)


def _read_training_source(node: Node, test_dataset: Dataset) -> Dataset:
    """Read an entry of `train.datasets`. A custom dataset gets no test split unless it is also the tested one."""
    root = node.get("root")
    is_tested = root and Path(root).expanduser().resolve() == Path(test_dataset.root or "").resolve()
    uses_all_rows = node.get("test_share", 0) is None and not (is_tested or node["holdout"])
    return build_dataset(**(node | {"test_share": 0} if uses_all_rows else node))
