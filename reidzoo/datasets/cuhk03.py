"""CUHK03 (Li et al., CVPR 2014) under the 767/700 split of Zhong et al., CVPR 2017."""

import hashlib
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from reidzoo.core.errors import ReidError, import_optional_module
from reidzoo.core.registry import DATASETS
from reidzoo.core.samples import Dataset
from reidzoo.datasets.layout import (
    DatasetOptions,
    ImageRow,
    Layout,
    Naming,
    find_child,
    fixed_split,
    list_entries,
    market_style_splits,
    require_files,
)
from reidzoo.runtime.files import generate_cached_directory

PUBLISHED_COUNTS = {"detected": (7365, 1400, 5332), "labeled": (7368, 1400, 5328)}
NAMING = Naming(r"(\d+)_c(\d+)_\d", "0001_c1_1.png")
DOWNLOAD_HINT = (
    "The images are at https://www.ee.cuhk.edu.hk/~xgwang/CUHK_identification.html, "
    "and the split at https://github.com/zhunzhong07/person-re-ranking."
)


class Cuhk03Options(DatasetOptions):
    """The settings of `dataset=cuhk03`. `variant` selects the detector's boxes or the annotators'."""

    variant: Literal["detected", "labeled"] = "detected"


@DATASETS.register("cuhk03", Cuhk03Options)
def read_cuhk03(options: Cuhk03Options) -> Dataset:
    """People: 1,467 identities, 2 views. The 767/700 split (CUHK03-NP)."""
    variant = options.variant
    split_file, image_directory_name = f"cuhk03_new_protocol_config_{variant}.mat", f"images_{variant}"
    markers: list[list[str]] = [[variant], [image_directory_name, split_file], ["cuhk03_release", split_file]]
    root = Layout("CUHK03-NP", ["cuhk03", "cuhk03-np"], markers, DOWNLOAD_HINT).find_root(options.root)
    entries = list_entries(root)
    if variant in entries:
        splits = market_style_splits(entries[variant], NAMING)
    else:
        images = entries.get(image_directory_name) or _get_extracted_images(
            find_child(entries["cuhk03_release"], "cuhk-03.mat"), variant
        )
        splits = _read_split(entries[split_file], images)
    return fixed_split("cuhk03", root, splits, variant, PUBLISHED_COUNTS[variant])


def _read_split(split_file: Path, images: Path) -> list[list[ImageRow]]:
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        split = loadmat(split_file, squeeze_me=True)
        columns = zip(split["filelist"], split["labels"], split["camId"], strict=True)
        rows: list[ImageRow] = [(images / str(name), int(identity), int(view)) for name, identity, view in columns]
        splits = [[rows[int(number) - 1] for number in split[f"{part}_idx"]] for part in ("train", "query", "gallery")]
    except (MatReadError, OSError, ValueError, LookupError) as error:
        raise ReidError(f"{split_file} is not the CUHK03-NP split ({error}). {DOWNLOAD_HINT}") from None
    require_files([row[0] for rows in splits for row in rows], split_file)
    return splits


def _get_extracted_images(release: Path, variant: str) -> Path:
    status = release.stat()
    file_signature = hashlib.sha256(f"{release} {status.st_size} {status.st_mtime_ns}".encode()).hexdigest()[:12]
    return generate_cached_directory(f"cuhk03-{variant}-{file_signature}", partial(_extract_images, release, variant))


def _extract_images(release: Path, variant: str, directory: Path) -> None:
    from PIL import Image

    h5py = import_optional_module("h5py", "cuhk03")

    # MATLAB stores every array transposed, and an empty slot as a flat array.
    with h5py.File(release) as file:
        for pair, people in enumerate(np.ravel(file[variant]), start=1):
            for (person, slot), reference in np.ndenumerate(file[people][()].T):
                pixels = file[reference][()].T
                if pixels.ndim == 3:
                    name = f"{pair}_{person + 1:03d}_{slot // 5 + 1}_{slot + 1:02d}.png"
                    Image.fromarray(pixels).save(directory / name, compress_level=1)
