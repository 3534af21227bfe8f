"""VeRi-776. Liu et al., "A Deep Learning-Based Approach to Progressive Vehicle Re-identification for Urban
Surveillance", ECCV 2016.
"""

from dataclasses import replace
from pathlib import Path, PureWindowsPath

import numpy as np

from reidzoo.core.errors import ReidError
from reidzoo.core.options import File
from reidzoo.core.registry import DATASETS
from reidzoo.core.samples import UNKNOWN, VIEWPOINT, Dataset, SampleTable
from reidzoo.datasets.layout import Layout, Naming, VehicleOptions, find_child, fixed_split, read_market_style_rows
from reidzoo.runtime.files import read_text

SPLIT_DIRECTORIES = ("image_train", "image_query", "image_test")
LAYOUT = Layout(
    "VeRi-776",
    ["veri776", "VeRi", "VeRi-776", "VeRi_with_plate"],
    [SPLIT_DIRECTORIES],
    "Its owners give it on request, for non-commercial use: https://vehiclereid.github.io/VeRi.",
)
NAMING = Naming(r"(\d+)_c(\d+)_", "0030_c008_00049745_0.jpg")
VIEWPOINT_LABELS = tuple("01234567")


class VeriOptions(VehicleOptions):
    """The settings of `dataset=veri776`. `viewpoints` is the directory of keypoint_train.txt and keypoint_test.txt."""

    viewpoints: File | None = None


@DATASETS.register("veri776", VeriOptions)
def read_veri776(options: VeriOptions) -> Dataset:
    """Vehicles: 776 identities, 20 cameras."""
    root = LAYOUT.find_root(options.root)
    splits = [read_market_style_rows(find_child(root, name), NAMING) for name in SPLIT_DIRECTORIES]
    dataset = fixed_split("veri776", root, splits, published=(37778, 1678, 11579))
    if options.viewpoints is None:
        return dataset
    train = _add_viewpoints(dataset.train, Path(options.viewpoints, "keypoint_train.txt"))
    return replace(
        dataset, train=train, test=_add_viewpoints(dataset.test, Path(options.viewpoints, "keypoint_test.txt"))
    )


def _add_viewpoints(table: SampleTable, file: Path) -> SampleTable:
    """Each line has an image's path first and its viewpoint last. An unlisted image stays, with UNKNOWN."""
    viewpoints = {}
    for line_number, fields in enumerate(map(str.split, read_text(file).splitlines()), start=1):
        if fields and fields[-1] not in VIEWPOINT_LABELS:
            raise ReidError(f"{file}, line {line_number}: expected a viewpoint from 0 to 7 last, got '{fields[-1]}'.")
        if fields:
            viewpoints[PureWindowsPath(fields[0]).name.lower()] = int(fields[-1])  # which splits at either slash
    column = np.array([viewpoints.get(Path(path).name.lower(), UNKNOWN) for path in table.source])
    if (column == UNKNOWN).all():
        raise ReidError(
            f"{file} lists none of its split's images, such as {table.source[0]}. Check dataset.viewpoints."
        )
    return replace(table, extras={VIEWPOINT: column})
