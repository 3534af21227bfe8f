"""VehicleID. Liu et al., "Deep Relative Distance Learning: Tell the Difference between Similar Vehicles", CVPR 2016."""

from collections.abc import Sequence
from typing import Literal

from reidzoo.core.junk import Junk
from reidzoo.core.registry import DATASETS
from reidzoo.core.samples import Dataset, Protocol, SampleTable
from reidzoo.datasets.layout import ImageRow, Layout, VehicleOptions, find_child, warn_if_counts_differ
from reidzoo.datasets.lists import add_jpeg_suffix, read_fields, require_row_files
from reidzoo.datasets.protocols import Draw, build_one_shot_trials, build_shared_table

LAYOUT = Layout(
    "VehicleID",
    ["vehicleid", "VehicleID_V1.0"],
    [["image", "train_test_split"]],
    "Its owners give it under a signed agreement: https://www.pkuml.org/resources/pku-vehicleid.html.",
)
SIZES = {"small": (800, 6493), "medium": (1600, 13377), "large": (2400, 19777)}  # vehicles, images


class VehicleIdOptions(VehicleOptions):
    """The settings of `dataset=vehicleid`: the test set's `size`, and the `draw` of its one-shot galleries."""

    size: Literal["all", "small", "medium", "large"] = "all"
    draw: Draw = "random"


@DATASETS.register("vehicleid", VehicleIdOptions)
def read_vehicleid(options: VehicleIdOptions) -> Dataset:
    """Vehicles from the front or behind: 13,164 for training, three test sizes, no cameras."""
    root = LAYOUT.find_root(options.root)
    images, list_directory = find_child(root, "image"), find_child(root, "train_test_split")

    def read_list(name: str, published_count: int) -> Sequence[ImageRow]:
        lines = read_fields(file := find_child(list_directory, name), "0265099 22551")
        warn_if_counts_differ(file, "images", [len(lines)], [published_count])
        return require_row_files(
            [(f"{images}/{add_jpeg_suffix(stem)}", int(vehicle), None) for stem, vehicle in lines], file
        )

    sizes = list(SIZES) if options.size == "all" else [options.size]
    test, rows = build_shared_table([read_list(f"test_list_{SIZES[size][0]}.txt", SIZES[size][1]) for size in sizes])
    protocols = [
        Protocol(size, build_one_shot_trials(test, size_rows, options.draw), Junk())
        for size, size_rows in zip(sizes, rows, strict=True)
    ]
    train = SampleTable.from_images(read_list("train_list.txt", 113346))
    return Dataset("vehicleid", train, test, protocols, f"{options.draw} draw", str(root))
