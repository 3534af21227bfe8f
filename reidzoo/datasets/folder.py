"""`dataset=folder`: the user's images, in one directory per identity."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from reidzoo.core.errors import ReidError, format_items
from reidzoo.core.labels import merge_float_spellings
from reidzoo.core.registry import DATASETS
from reidzoo.core.samples import Dataset, SampleTable, Task
from reidzoo.datasets.custom import SPLITS, SplitOptions, build_custom_dataset, ensure_test_split
from reidzoo.datasets.holdout import split_holdout
from reidzoo.runtime.files import is_image_name, list_files
from reidzoo.runtime.run_files import RECORD, read_record

log = logging.getLogger(__name__)

TEST_NAMES = ("test", "val", "valid", "validation")
MAX_LISTED_FILES = 20
# Directory names that are not identities, with the fix for each.
_NON_IDENTITY_PATTERNS = {
    r"cam(era)?s?([ _-]?\d+.*|[ _-].+)": (
        "cameras. If they contain a directory for each identity, with the same name under every camera, "
        "add dataset.camera=parent"
    ),
    r"(bounding_box|images?)_(train|test|query|gallery)": "splits. Name the public dataset by dataset=",
}


class DirectoryOptions(SplitOptions):
    """The settings of `dataset=folder`.

    Attributes:
        task: With "vehicle", a recipe made for people gets a square input.
        camera: "folder" for IDENTITY/CAMERA/IMAGE, "parent" for CAMERA/IDENTITY/IMAGE, or a regular expression whose
            first group matches the camera in a file name.
    """

    follows_model: ClassVar[bool] = True

    task: Task = "person"
    camera: str | None = None


@DATASETS.register("folder", DirectoryOptions)
def read_identity_directories(options: DirectoryOptions) -> Dataset:
    """Your images: a directory for each identity, optionally within train, query and gallery."""
    root = Path(os.path.abspath(Path(options.root or "").expanduser()))  # noqa: PTH100  (keeps symbolic links)
    if options.root is None or not root.is_dir():
        reason = f"{options.root} is not a directory. " if options.root else ""
        raise ReidError(f"{reason}Set dataset.root= to a directory with a subdirectory of images for each identity.")
    prefix_length, files = len(str(root).rstrip(os.sep)) + 1, list(list_files(str(root)))
    # A job that is started inside the dataset writes its visualizations there.
    run_directories = (
        str(root / "runs") + os.sep,
        *(
            path.removesuffix(RECORD)
            for path in files
            if path.endswith(os.sep + RECORD) and read_record(Path(path).parent)
        ),
    )
    files = [path for path in files if not path.startswith(run_directories)]
    path_parts = {path: path[prefix_length:].split(os.sep) for path in files if is_image_name(path)}  # noqa: PTH206
    depth = _detect_split_depth(root, {parts[0].lower() for parts in path_parts.values() if len(parts) > 1})
    identity_depth = depth + (options.camera == "parent")
    rows = {path: parts for path, parts in path_parts.items() if len(parts) > identity_depth + 1}
    for reason, skipped in {
        "not named as images": [path for path in files if path not in path_parts],
        "in no identity's directory": [path for path in path_parts if path not in rows],
    }.items():
        if skipped:
            log.warning(
                "Skipping %s files that are %s: %s.", len(skipped), reason, format_items(skipped, MAX_LISTED_FILES)
            )
    if not rows:
        raise ReidError(
            f"{root} has no images in identity directories, such as {root / 'anna' / '1.jpg'}. "
            "Sort them into directories, or list them with dataset=table."
        )
    identities = merge_float_spellings([parts[identity_depth] for parts in rows.values()], str(root))
    _require_identity_names(root, set(identities))
    cameras: Sequence[str | None] = [None] * len(rows)
    if options.camera is not None:
        cameras = merge_float_spellings(
            [_parse_camera(path, parts[depth:], options.camera) for path, parts in rows.items()],
            f"dataset.camera={options.camera}",
        )
    images = SampleTable.from_images(zip(rows, identities, cameras, strict=True))
    split = np.array([parts[0].lower() if depth else "train" for parts in rows.values()])
    dataset = build_custom_dataset("folder", root, images, split)
    if (is_undivided_test := np.isin(split, TEST_NAMES)).any():
        test = build_custom_dataset("folder", root, images, np.where(is_undivided_test, "train", ""))
        test = split_holdout(test, test.info.identities, setting=None)
        dataset = replace(test, train=dataset.train, variant=dataset.variant, is_holdout=False)
    return ensure_test_split(dataset, options)


def _detect_split_depth(root: Path, names: set[str]) -> int:
    """Return 1 if the top-level directories are splits, and 0 if they are identities."""
    splits = names & {*SPLITS, *TEST_NAMES}
    tests = (names & set(TEST_NAMES)) | ({"query"} if names & {"query", "gallery"} else set())
    if not splits or (splits == {"val"} and len(names) > 1):  # Val is also a personal name
        return 0
    if splits != names or len(tests) > 1:
        raise ReidError(
            f"{root} contains {format_items(sorted(names), 6)}. It should contain only identities, or only train with "
            "one of: query and gallery; test; val. Move the others out, or name a public dataset by dataset=."
        )
    return 1


def _require_identity_names(root: Path, names: set[str]) -> None:
    for pattern, hint in _NON_IDENTITY_PATTERNS.items():
        matches = sorted(name for name in names if re.fullmatch(pattern, name, re.IGNORECASE))
        if 2 * len(matches) >= len(names):
            raise ReidError(
                f"{format_items(matches)} in {root} would be read as identities, but are named as {hint}. "
                "Otherwise list the images with dataset=table."
            )


def _parse_camera(path: str, parts: list[str], rule: str) -> str:
    """`parts` are the components of `path` below its split's directory."""
    if rule == "parent":
        return parts[0]
    if rule == "folder":
        if len(parts) < 3:
            raise ReidError(f"{path} is in no camera directory. With dataset.camera=folder, use IDENTITY/CAMERA/IMAGE.")
        return parts[1]
    try:
        return re.search(rule, parts[-1])[1]  # type: ignore[index]
    except (re.error, TypeError, IndexError):
        raise ReidError(f"dataset.camera={rule} finds no camera in {path}. Use a pattern like '_c(\\d+)'.") from None
