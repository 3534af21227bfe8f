"""`reidzoo keypoints`: detect the body keypoints of a dataset's images, for models that read poses."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from reidzoo.core.errors import ReidError
from reidzoo.core.plugins import PluginSources, load_plugins
from reidzoo.core.registry import DATASETS
from reidzoo.core.samples import UNKNOWN, Dataset, SampleTable
from reidzoo.datasets.build import build_dataset
from reidzoo.datasets.keypoints import get_image_root, write_keypoints
from reidzoo.inference import pose_detector
from reidzoo.loading.loader import Loader
from reidzoo.runtime.console import create_progress_bar
from reidzoo.runtime.devices import select_device
from reidzoo.runtime.files import claim_new_file

BATCH_SIZE = 16


def detect_keypoints(
    dataset: str | Mapping[str, Any],
    output: str | os.PathLike[str] = "keypoints.npz",
    *,
    weights: str = "coco",
    device: str = "auto",
    plugins: PluginSources = None,
) -> Path:
    """Detect the 17 COCO keypoints in every image of a dataset, and write the file that `dataset.keypoints` takes.

    Args:
        dataset: A dataset's name, or a mapping of its `name` and its options, such as `root`.
        output: The file to write. It must not exist.
        weights: Keypoint R-CNN's weights: `"coco"` downloads torchvision's, a path reads a copy of that file, and
            `"random"` serves to test a pipeline.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"cuda:N"`.
        plugins: Plugins that are not installed, as `load_plugins` takes them.

    Returns:
        The path of the written file. It covers the training, validation and test splits.

    Example:
        ```python
        detect_keypoints({"name": "cuhk_pedes", "root": "data"}, "keypoints.npz")
        ```
    """
    load_plugins(plugins)
    splits = _build_splits({"name": dataset} if isinstance(dataset, str) else dataset)
    paths = sorted({path for split in splits for path in split.list_image_paths()})
    with claim_new_file(output) as output_path:
        keypoints = _predict_files(paths, weights, select_device(device))
        source = "keypoints from random weights" if weights == "random" else "keypoints from Keypoint R-CNN"
        write_keypoints(output_path, get_image_root(splits[0]), paths, keypoints, source)
    return output_path


def _build_splits(node: Mapping[str, Any]) -> list[Dataset]:
    """Build the dataset, and also its other evaluation split if it has both `val` and `test`."""
    fields = DATASETS.get_options_class(node.get("name")).model_fields
    splits = [build_dataset(**DATASETS.fill_defaults({"task": "text", **node} if "task" in fields else node))]
    if "split" in fields:
        with suppress(ReidError):
            other_split = "test" if node.get("split") == "val" else "val"
            splits.append(build_dataset(**DATASETS.fill_defaults({**node, "split": other_split})))
    return splits


def _predict_files(paths: list[str], weights: str, device: torch.device) -> np.ndarray:
    detector = pose_detector.load_keypoint_detector(weights, device)
    table = SampleTable.from_images((path, 0, None) for path in paths)
    loader = Loader(table, np.full(len(paths), UNKNOWN), pose_detector.PREPROCESSING, device)
    chunks = []
    with create_progress_bar("keypoints", len(paths), "image") as progress:
        for batch in loader.iter_batches(np.split(np.arange(len(paths)), range(BATCH_SIZE, len(paths), BATCH_SIZE))):
            chunks.append(pose_detector.predict_keypoints(detector, batch.images).cpu())
            progress.update(len(batch.row))
    return torch.cat(chunks).numpy()
