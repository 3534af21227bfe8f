"""RegDB. Nguyen et al., "Person Recognition System Based on a Combination of Body Images from Visible Light
and Thermal Cameras", Sensors 2017.
"""

from typing import Annotated

from pydantic import Field

from reidzoo.core.junk import Junk
from reidzoo.core.registry import DATASETS
from reidzoo.core.samples import IMAGE_MODALITIES, Dataset, Modality, Protocol, SampleTable, Trial
from reidzoo.datasets.layout import DatasetOptions, Layout, find_child, warn_if_counts_differ
from reidzoo.datasets.lists import read_fields, require_row_files, resolve_listed_path

LAYOUT = Layout(
    "RegDB",
    ["regdb"],
    [["Visible", "Thermal", "idx"]],
    "Its owners give the images on request (http://dm.dongguk.edu/link.html). idx/ contains the ten standard splits, "
    "and comes with the copy that AGW's code uses.",
)
MODALITY_NAMES = {Modality.VISIBLE: "visible", Modality.INFRARED: "thermal"}


class RegdbOptions(DatasetOptions):
    """The settings of `dataset=regdb`. Papers report the mean of ten runs, one on each `trial`."""

    trial: Annotated[int, Field(ge=1, le=10)] = 1


@DATASETS.register("regdb", RegdbOptions)
def read_regdb(options: RegdbOptions) -> Dataset:
    """Visible-thermal people: 412 identities, one camera per modality, ten splits."""
    root = LAYOUT.find_root(options.root)

    def read_list(split: str, modality: Modality) -> SampleTable:
        file = find_child(find_child(root, "idx"), f"{split}_{MODALITY_NAMES[modality]}_{options.trial}.txt")
        lines = read_fields(file, "Thermal/1/male_front_t_00007_1.bmp 0")
        rows = [(resolve_listed_path(root, path), int(label), modality + 1) for path, label in lines]
        return SampleTable.from_images(require_row_files(rows, file), modality)

    train, test = (
        SampleTable.concatenate([read_list(split, modality) for modality in IMAGE_MODALITIES])
        for split in ("train", "test")
    )
    warn_if_counts_differ(root, "training and test images", (len(train), len(test)), (4120, 4120))
    visible, thermal = (test.find_rows(modality) for modality in IMAGE_MODALITIES)
    protocols = [Protocol("v2i", [Trial(visible, thermal)], Junk()), Protocol("i2v", [Trial(thermal, visible)], Junk())]
    return Dataset("regdb", train, test, protocols, f"trial {options.trial} of 10", str(root), options.trial)
