"""VERI-Wild. Lou et al., "VERI-Wild: A Large Dataset and a New Method for Vehicle Re-Identification in the Wild",
CVPR 2019.
"""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from reidzoo.core.errors import ReidError
from reidzoo.core.junk import Junk
from reidzoo.core.registry import DATASETS
from reidzoo.core.samples import Dataset, Protocol, SampleTable, Trial
from reidzoo.datasets.layout import ImageRow, Layout, VehicleOptions, find_child, list_entries, warn_if_counts_differ
from reidzoo.datasets.lists import add_jpeg_suffix, read_fields, require_row_files
from reidzoo.datasets.protocols import build_one_shot_trials, build_shared_table
from reidzoo.runtime.files import read_text

SIZES = {"small": (3000, 41861), "medium": (5000, 69389), "large": (10000, 138517)}  # vehicles, images
# The training, gallery and query lists of the two releases. Users rename one set to the other.
LIST_NAMES = (
    ("train_list.txt", "test_{}.txt", "test_{}_query.txt"),
    ("train_list_start0.txt", "test_{}_id.txt", "test_{}_id_query.txt"),
)
QUERY_LISTS = [names[2].format(vehicles) for names in LIST_NAMES for vehicles, _ in SIZES.values()]
LAYOUT = Layout(
    "VERI-Wild",
    ["veri_wild", "VERI-Wild", "veriwild"],
    [["images", "train_test_split"], *(["images", name] for name in QUERY_LISTS)],
    "Its owners give it on request, for non-commercial research: https://github.com/PKU-IMRE/VERI-Wild.",
)


class VeriWildOptions(VehicleOptions):
    """The settings of `dataset=veri_wild`.

    Attributes:
        size: The test set, or "all" for a protocol on each.
        protocol: "fixed" uses the owners' lists, and "one_shot" samples galleries as VehicleID does.
        test_only: Do not read the training list, for a copy without the training images.
    """

    size: Literal["all", "small", "medium", "large"] = "all"
    protocol: Literal["fixed", "one_shot"] = "fixed"
    test_only: bool = False


class _ListReader:
    """Reads the list files of either release."""

    def __init__(self, root: Path) -> None:
        self.directory = list_entries(root).get("train_test_split", root)
        self.images = list_entries(images := find_child(root, "images")).get("images", images)
        self.names = LIST_NAMES[not any(name in list_entries(self.directory) for name in QUERY_LISTS[: len(SIZES)])]
        self.field_counts: set[int] = set()

    def read_list(self, name: str) -> Sequence[ImageRow]:
        lines = read_fields(file := find_child(self.directory, name), "00001/000001", "00001/000001.jpg 0 23")
        self.field_counts.add(len(lines[0]))
        if len(self.field_counts) > 1:
            raise ReidError(f"{self.directory} mixes lists of the two releases, whose cameras differ. Keep one set.")
        try:
            rows = [
                (f"{self.images}/{path}", int(path.partition("/")[0]), int(rest[1]) if rest else self.cameras[path])
                for listed_path, *rest in lines
                for path in [add_jpeg_suffix(listed_path)]
            ]
        except (KeyError, ValueError) as error:
            raise ReidError(f"{file} lists an image with no vehicle directory or no camera ({error}).") from None
        return require_row_files(rows, file)

    @cached_property
    def cameras(self) -> dict[str, int]:
        lines = read_text(find_child(self.directory, "vehicle_info.txt")).replace("\\", "/").splitlines()
        cells = ([cell.strip() for cell in f"{line};".split(";")] for line in lines)
        return {add_jpeg_suffix(path): int(camera) for path, camera, *_ in cells if camera.isdecimal()}


@DATASETS.register("veri_wild", VeriWildOptions)
def read_veri_wild(options: VeriWildOptions) -> Dataset:
    """Vehicles: 40,671 identities, 174 cameras, three test sizes."""
    root = LAYOUT.find_root(options.root)
    reader, sizes = _ListReader(root), list(SIZES) if options.size == "all" else [options.size]
    train_list, gallery_list, query_list = reader.names
    row_lists = [reader.read_list(name.format(SIZES[size][0])) for size in sizes for name in (query_list, gallery_list)]
    test, rows = build_shared_table(row_lists)
    protocols = []
    for size, query, gallery in zip(sizes, rows[::2], rows[1::2], strict=True):
        warn_if_counts_differ(root, f"images in the {size} test set", [len(query) + len(gallery)], SIZES[size][1:])
        if options.protocol == "fixed":
            protocols.append(Protocol(size, [Trial(query, gallery)]))
        else:
            protocols.append(Protocol(size, build_one_shot_trials(test, np.concatenate([query, gallery])), Junk()))
    train = SampleTable.from_images([] if options.test_only else reader.read_list(train_list))
    if not options.test_only:
        warn_if_counts_differ(root, "training images", [len(train)], [277797])
    return Dataset("veri_wild", train, test, protocols, options.protocol, str(root))
