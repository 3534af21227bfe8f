"""Counts and descriptions of a dataset's splits, and the check that its queries can be scored."""

from typing import NamedTuple

import numpy as np

from reidzoo.core.errors import ReidError
from reidzoo.core.junk import CLOTHES_ID, SAME_CLOTHES
from reidzoo.core.samples import Dataset, Modality, Protocol, SampleTable, require_several_identities
from reidzoo.datasets.protocols import CLOTHES_CHANGING

PROTOCOL_DESCRIPTIONS = {
    "cross_camera": "A match counts only if it is from another camera than its query, and is not a copy of its file.",
    "no_cameras": "With one camera or none, every image of a query's identity counts but its own file and its copies.",
    CLOTHES_CHANGING: f"A match counts only if it differs from its query in {CLOTHES_ID} and, with cameras, in camera.",
}


class SplitCounts(NamedTuple):
    """The size of one split.

    Attributes:
        row_count: The number of images and captions.
        identity_count: The number of distinct identities.
        camera_count: The number of distinct cameras, which is 0 if there are no camera labels.
        modality_counts: The number of rows of each modality that occurs: "visible", "infrared" or "text".
    """

    row_count: int
    identity_count: int
    camera_count: int
    modality_counts: dict[str, int]


def count_splits(dataset: Dataset) -> dict[str, SplitCounts]:
    """Return the counts of `train`, and of the first trial's `query` and `gallery` if there is a test split."""
    tables = {"train": dataset.train}
    if dataset.has_test_split:
        trial = dataset.protocols[0].trials[0]
        tables |= {"query": dataset.test.take(trial.query), "gallery": dataset.test.take(trial.gallery)}
    return {name: _count_table(table) for name, table in tables.items()}


def _count_table(table: SampleTable) -> SplitCounts:
    modalities = zip(*np.unique(table.modality, return_counts=True), strict=True)
    modality_counts = {Modality(modality).name.lower(): int(count) for modality, count in modalities}
    return SplitCounts(len(table), len(np.unique(table.identity)), len(table.list_camera_names()), modality_counts)


def describe_dataset(dataset: Dataset) -> str:
    """Return the dataset's name, main protocol and counts as a text table."""
    protocol_name = dataset.protocols[0].name if dataset.has_test_split else None
    variant = f" ({dataset.variant})" if dataset.variant else ""
    lines = [f"{dataset.name}{variant}, " + (f"protocol {protocol_name}" if protocol_name else "no test split")]
    lines.append("  split      images  identities  cameras")
    for name, counts in count_splits(dataset).items():
        line = f"  {name:<8}{counts.row_count:>9,}{counts.identity_count:>12,}{counts.camera_count:>9}"
        if counts.modality_counts.keys() - {"visible"}:
            line += f"  ({', '.join(f'{count:,} {modality}' for modality, count in counts.modality_counts.items())})"
        lines.append(line)
    if dataset.validation is not None:
        lines.append(f"  and {len(np.unique(dataset.validation.test.identity)):,} identities for validation")
    if dataset.trained_as:
        lines.append(f"  The training images are those of {dataset.trained_as}.")
    if dataset.is_custom and protocol_name in PROTOCOL_DESCRIPTIONS:
        lines.append(f"  {PROTOCOL_DESCRIPTIONS[protocol_name]}")
    return "\n".join(lines)


def find_shared_identities(dataset: Dataset) -> list[str]:
    """Return the identity labels that occur in both the training and the test table."""
    names = dataset.identity_names
    if dataset.trained_as:  # only a user's labels can mean the same identity in two datasets
        names = [name.partition("/")[2] for name in names if name.startswith(("folder", "table"))]
    return sorted(set(names) & set(map(str, dataset.test.identity.tolist())))


def format_protocol_title(dataset: Dataset, protocol: Protocol) -> str:
    """Return the protocol's name with its query and gallery modalities, which a published name can misstate.

    The title is empty for a dataset with one protocol and only visible images.
    """
    if len(dataset.protocols) == 1 and not dataset.test.modality.any():
        return ""
    query, gallery = (
        dataset.test.take(rows).describe_modalities() for rows in (protocol.trials[0].query, protocol.trials[0].gallery)
    )
    modalities = f": {query} queries, {gallery} gallery" if dataset.test.modality.any() else ""
    return protocol.name + (f' (published as "{protocol.published_as}")' if protocol.published_as else "") + modalities


def find_unmatched_queries(test: SampleTable, protocol: Protocol) -> np.ndarray:
    """Return the rows of the first trial's queries that have no valid match. Raise ReidError if no query has one."""
    queries, gallery = (test.take(rows) for rows in (protocol.trials[0].query, protocol.trials[0].gallery))
    order = np.argsort(gallery.identity, kind="stable")
    starts, stops = (np.searchsorted(gallery.identity[order], queries.identity, side) for side in ("left", "right"))
    if (starts == stops).all():
        raise ReidError("no query's identity occurs in the gallery. Check that both use the same identity labels.")
    require_several_identities(gallery.identity)
    junk_keys, has_match = protocol.junk.encode_tables(queries, gallery), np.zeros(len(queries), bool)
    # Each pass tries the next gallery item of each unmatched query's identity, so memory stays linear.
    rows = np.flatnonzero(starts < stops)
    while len(rows):
        has_match[rows] = ~junk_keys.mask_pairs(rows, order[starts[rows]])
        starts[rows] += 1
        rows = rows[~has_match[rows] & (starts[rows] < stops[rows])]
    if not has_match.any():
        if SAME_CLOTHES in protocol.junk.equal_columns:
            raise ReidError(
                f"no query has a match with another {CLOTHES_ID} and from another camera. "
                "Add such images, or remove dataset.protocol."
            )
        raise ReidError(
            "each query's only matches are its own file, copies of it, or images from its own camera, and those "
            "do not count. Add images from other cameras, or remove the camera column to count every match."
        )
    return protocol.trials[0].query[~has_match]
