"""Reads datasets stored as `cam<number>/<identity>/<image>`, whose galleries are sampled per directory."""

from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from reidzoo.core.errors import ReidError
from reidzoo.core.samples import Modality, SampleTable
from reidzoo.datasets.layout import ImageRow, Naming, find_child, list_directory_images, list_entries


def read_camera_directories(
    root: Path, identities: Iterable[int], cameras: Iterable[int], modality: Modality, naming: Naming
) -> SampleTable:
    """Read the images of `identities`, sorted by identity, camera and file name. A camera may lack an identity."""
    directories = {camera: list_entries(find_child(root, f"cam{camera}")) for camera in cameras}
    rows: list[ImageRow] = []
    for identity in identities:
        for camera, entries in directories.items():
            if directory := entries.get(f"{identity:04d}"):
                rows += [(path, identity, camera) for path in list_directory_images(directory)]
    if not rows:
        raise ReidError(
            f"{root} has no {modality.name.lower()} images of the listed identities. Extract the full dataset there."
        )
    for path, *_ in rows:
        naming.parse_numbers(str(path))  # an unexpected file would change the sampled galleries
    return SampleTable.from_images(rows, modality)


def group_rows_by_directory(
    table: SampleTable, modality: Modality, cameras: Collection[int]
) -> dict[tuple[int, int], np.ndarray]:
    """Return the row indices of each (identity, camera), in the table's order."""
    directories: dict[tuple[int, int], list[int]] = {}
    for row in table.find_rows(modality).tolist():
        if (camera := int(table.get_camera_keys()[row])) in cameras:
            directories.setdefault((int(table.identity[row]), camera), []).append(row)
    return {directory: np.array(rows) for directory, rows in directories.items()}
