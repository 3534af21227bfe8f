"""Moves a sample of the training identities into a test split, for `dataset.holdout` and `train.validation`."""

from dataclasses import replace

import numpy as np

from reidzoo.core.errors import ReidError
from reidzoo.core.junk import CUSTOM_JUNK, SAME_CLOTHES
from reidzoo.core.samples import Dataset, Modality, Protocol, Trial
from reidzoo.datasets.captions import build_text_protocols
from reidzoo.datasets.protocols import add_clothes_changing_protocols, build_cross_modal_protocols


def split_holdout(
    dataset: Dataset, identity_count: int, seed: int = 0, setting: str | None = "dataset.holdout"
) -> Dataset:
    """Return `dataset` with `identity_count` of its training identities in place of its test split.

    Every holdout image is in the gallery, and an identity's first image in each camera is also a query. Without
    cameras, an identity's first image is only a query. With both visible and infrared images, each modality queries
    the other. Captions query images.

    Args:
        dataset: The dataset to split.
        identity_count: The number of identities to move.
        seed: Selects the identities. It is independent of the run's seed, so that runs stay comparable.
        setting: The setting that an error names if no training identity would remain. None allows that.
    """
    groups = dataset.train.group_rows_by_identity()
    if setting and not 0 < identity_count < len(groups):
        raise ReidError(f"cannot hold out {identity_count} of {len(groups)} training identities. Lower {setting}.")
    is_holdout = np.zeros(len(dataset.train), dtype=bool)
    for group in np.random.default_rng(seed).permutation(len(groups))[:identity_count]:
        is_holdout[groups[group]] = True
    test = dataset.train.take(is_holdout)
    if Modality.TEXT not in test.modality:  # equal captions may describe different images
        test = test.drop_repeated_rows()
    rows = np.arange(len(test))

    if test.camera is None:
        query = np.sort(np.unique(test.identity, return_index=True)[1])
        protocol = Protocol("no_cameras", [Trial(query, np.setdiff1d(rows, query))], CUSTOM_JUNK)
    else:
        identity, camera = (np.unique(labels, return_inverse=True)[1] for labels in (test.identity, test.camera))
        query = np.sort(np.unique(identity * (camera.max() + 1) + camera, return_index=True)[1])
        protocol = Protocol("cross_camera", [Trial(query, rows)], CUSTOM_JUNK)
    protocols = build_cross_modal_protocols(test, Trial(rows, rows), CUSTOM_JUNK) or [protocol]
    if Modality.TEXT in test.modality:
        names = {protocol.name for protocol in dataset.protocols}
        protocols = [protocol for protocol in build_text_protocols(test, "both") if protocol.name in names]
    notes = [dataset.variant, f"{identity_count} identities held out", f"seed {seed}" * bool(seed)]
    holdout = replace(
        dataset,
        train=dataset.train.take(~is_holdout),
        test=test,
        protocols=protocols,
        variant=", ".join(filter(None, notes)),
        is_holdout=True,
    )
    changes_clothes = any(SAME_CLOTHES in protocol.junk.equal_columns for protocol in dataset.protocols)
    # The rows of other datasets have no clothes labels.
    return add_clothes_changing_protocols(holdout) if changes_clothes and not dataset.trained_as else holdout
