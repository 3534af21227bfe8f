"""`build_dataset`: reads a registered dataset by name, and applies the settings that all datasets share."""

from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np

from reidzoo.core.registry import DATASETS
from reidzoo.core.samples import Dataset
from reidzoo.datasets.captions import add_phrases
from reidzoo.datasets.holdout import split_holdout
from reidzoo.datasets.keypoints import add_keypoints
from reidzoo.datasets.layout import CaptionedOptions


def build_dataset(name: str, root: str | PathLike[str] | None = None, **options: Any) -> Dataset:
    """Read a dataset's paths and labels.

    Args:
        name: A name from `reidzoo list datasets`.
        root: The dataset's directory, or the CSV file of "table". For a public dataset, the default is its usual
            directory under `$REIDZOO_DATA`, else under `./data`.
        **options: The dataset's other `dataset.*` settings.

    Returns:
        The dataset, with its training identities numbered from 0.

    Examples:
        >>> dataset = build_dataset("table", "crops.csv", test_share=0.2)
        >>> len(dataset.train), dataset.info.identities, dataset.train.get_column("track_id")
    """
    options = {key: fspath(value) if isinstance(value, PathLike) else value for key, value in options.items()}
    node = {"name": name, **({} if root is None else {"root": fspath(root)}), **options}
    dataset, parsed_options = DATASETS.build(node), DATASETS.parse_options(node)
    if isinstance(parsed_options, CaptionedOptions):
        dataset = add_keypoints(dataset, Path(parsed_options.keypoints)) if parsed_options.keypoints else dataset
        dataset = add_phrases(dataset, Path(parsed_options.phrases)) if parsed_options.phrases else dataset
    if options.get("holdout"):
        dataset = split_holdout(dataset, int(options["holdout"]))
    cameras = dataset.train.index_cameras()[0]
    train, test = (
        replace(table, dataset_name=dataset.name, training_cameras=cameras) for table in (dataset.train, dataset.test)
    )
    return relabel_training_identities(replace(dataset, train=train, test=test))


def relabel_training_identities(dataset: Dataset) -> Dataset:
    """Return `dataset` with its training identities numbered from 0, and their labels in `identity_names`."""
    labels, indices = np.unique(dataset.train.identity, return_inverse=True)
    names = [dataset.identity_names[label] if dataset.identity_names else str(label) for label in labels.tolist()]
    return replace(dataset, train=replace(dataset.train, identity=indices), identity_names=names)
