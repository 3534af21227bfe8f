"""Joins the training tables of several datasets, for `train.datasets`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from reidzoo.core.errors import ReidError
from reidzoo.core.samples import PAIR, Dataset, SampleTable


def combine_training_sets(sources: Sequence[Dataset], test_dataset: Dataset) -> Dataset:
    """Return `test_dataset` with the training rows of `sources` in place of its own.

    Identities and cameras are prefixed with their dataset, so no two sources share one.
    """
    names = [source.name for source in sources]
    prefixes = [name if names.count(name) == 1 else f"{name} {number}" for number, name in enumerate(names, 1)]
    if len({PAIR in source.train.extras for source in sources}) > 1:
        raise ReidError("some of train.datasets have captions and some have none. List only one type.")
    tables, identity_names, pair_count = [], list[str](), 0
    for prefix, source in zip(prefixes, sources, strict=True):
        if not len(table := source.train):
            raise ReidError(f"{prefix} has no training images. Remove it from train.datasets.")
        if PAIR in table.extras:
            table = replace(table, extras={**table.extras, PAIR: table.extras[PAIR] + pair_count})
            pair_count = int(table.extras[PAIR].max()) + 1
        # If one source has no cameras, the result has none: a placeholder would hide all of its validation matches.
        camera = None if table.camera is None else np.char.add(f"{prefix}/", table.camera.astype(str))
        tables.append(replace(table, identity=table.identity + len(identity_names), camera=camera))
        identity_names += [f"{prefix}/{name}" for name in source.identity_names]
    if len(trials := {source.trial for source in sources} - {None}) > 1:
        raise ReidError("train.datasets has several trials, each of which trains on what another tests. Keep one.")
    return replace(
        test_dataset,
        train=SampleTable.concatenate(tables),
        identity_names=identity_names,
        is_custom=any(dataset.is_custom for dataset in (*sources, test_dataset)),
        trained_as="+".join(names),
        training_trial=next(iter(trials), None),
        training_roots=[source.root for source in sources],
    )
