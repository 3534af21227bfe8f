"""Reads and writes keypoints files: NumPy .npz archives with `paths` and either `keypoints` or `heatmaps`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from reidzoo.core.errors import ReidError, format_items
from reidzoo.core.samples import IMAGE_MODALITIES, KEYPOINTS, POSE, Dataset, SampleTable
from reidzoo.runtime.checksums import read_npz
from reidzoo.runtime.files import write_atomically

_COCO_INDICES = [6, 8, 10, 5, 7, 9, 12, 14, 16, 11, 13, 15]


def get_image_root(dataset: Dataset) -> Path:
    """Return the directory that a keypoints file's paths are relative to, so that the dataset can be moved."""
    root = Path(dataset.root or os.path.commonpath(dataset.list_image_paths()))
    return root.parent if root.is_file() else root


def write_keypoints(file: Path, image_root: Path, paths: Sequence[str], keypoints: np.ndarray, source: str) -> None:
    """Write the `[len(paths), 14 or 17, 3]` `keypoints` as (x, y, confidence). `source` names the detector."""
    with write_atomically(file) as temporary_path, temporary_path.open("wb") as output:
        relative = [os.path.relpath(path, image_root) for path in paths]
        np.savez(output, format=1, source=source, paths=relative, keypoints=keypoints.astype(np.float32))


def add_keypoints(dataset: Dataset, file: Path) -> Dataset:
    """Return `dataset` with the keypoints in `file` as the extra column POSE, `[row_count, 14, 3]`."""
    paths, points, source = _read_keypoints(file)
    image_root = get_image_root(dataset)
    indices = {os.path.normpath(image_root / path.replace("\\", "/")): index for index, path in enumerate(paths)}

    def add_column(table: SampleTable) -> SampleTable:
        rows, column = table.find_rows(*IMAGE_MODALITIES), np.zeros((len(table), KEYPOINTS, 3), np.float32)
        table_paths = [os.path.normpath(path) for path in table.source[rows]]
        if missing_paths := [path for path in table_paths if path not in indices]:
            raise ReidError(
                f"{file} has no keypoints for {format_items(missing_paths)}. Its paths are relative to {image_root}."
            )
        column[rows] = points[[indices[path] for path in table_paths]]
        return replace(table, extras={**table.extras, POSE: column})

    return replace(dataset, train=add_column(dataset.train), test=add_column(dataset.test), pose_source=source)


def _read_keypoints(file: Path) -> tuple[list[str], np.ndarray, str]:
    try:
        stored = read_npz(file)
        if (version := stored.get("format", 1)) != 1:
            raise ValueError(f"it has format {version}, and this reidzoo reads 1")
        paths, source = stored["paths"].astype(str).tolist(), str(stored.get("source", ""))
        points = (
            _find_heatmap_peaks(stored["heatmaps"]) if "heatmaps" in stored else stored["keypoints"].astype(np.float32)
        )
        if points.shape not in ((len(paths), KEYPOINTS, 3), (len(paths), 17, 3)):
            raise ValueError(f"their shape is {points.shape}")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ReidError(
            f"cannot read keypoints from {file}: {error}. It should be an .npz file with `paths` as text, and "
            "`keypoints` [paths, 14 or 17, 3] or `heatmaps` [paths, 14 or 17, height, width]."
        ) from None
    points[~np.isfinite(points).all(2)] = 0  # detectors mark an undetected point with NaN too
    if np.abs(points[points[..., 2] > 0, :2]).max(initial=0) > 2 or points[..., 2].max(initial=0) > 2:
        raise ReidError(f"{file} seems to contain pixels. Store x, y and the confidence as fractions from 0 to 1.")
    points[..., 2] = points[..., 2].clip(0, 1)
    return paths, points if points.shape[1] == KEYPOINTS else convert_coco_keypoints(points), source


def _find_heatmap_peaks(heatmaps: np.ndarray) -> np.ndarray:
    *_, height, width = heatmaps.shape
    flat = heatmaps.reshape(*heatmaps.shape[:-2], -1)
    y, x = np.divmod(flat.argmax(-1), width)
    return np.stack([(x + 0.5) / width, (y + 0.5) / height, flat.max(-1)], axis=-1).astype(np.float32)


def convert_coco_keypoints(points: np.ndarray) -> np.ndarray:
    """Convert COCO's `[image_count, 17, 3]` keypoints to 14, estimating the neck and the top of the head."""
    nose, neck = points[:, 0], points[:, 5:7].mean(1)
    neck[:, 2] = points[:, 5:7, 2].min(1)
    top = nose + 0.6 * (nose - neck)
    top[:, 2] = np.minimum(nose[:, 2], neck[:, 2])
    return np.concatenate([points[:, _COCO_INDICES], top[:, None], neck[:, None]], axis=1)
