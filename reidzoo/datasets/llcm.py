"""LLCM. Zhang and Wang, "Diverse Embedding Expansion Network and Low-Light Cross-Modality Benchmark for
Visible-Infrared Person Re-identification", CVPR 2023.
"""

import re

from reidzoo.core.registry import DATASETS
from reidzoo.core.samples import IMAGE_MODALITIES, Dataset, Modality, Protocol, SampleTable, Trial
from reidzoo.datasets.camera_directories import group_rows_by_directory, read_camera_directories
from reidzoo.datasets.layout import DatasetOptions, Layout, Naming, find_child, warn_if_counts_differ
from reidzoo.datasets.lists import read_fields, read_identities, require_row_files, resolve_listed_path
from reidzoo.datasets.protocols import sample_trial_rows

LAYOUT = Layout(
    "LLCM",
    ["llcm"],
    [["idx", "test_vis", "test_nir"]],
    "Its owners give it under a signed agreement: https://github.com/ZYK100/LLCM.",
)
NAMING = Naming(r"(\d+)", "0351_c06_s200656_f4830_nir.jpg")
MODALITY_NAMES = {Modality.VISIBLE: "vis", Modality.INFRARED: "nir"}
CAMERAS = {Modality.VISIBLE: range(1, 10), Modality.INFRARED: (1, 2, 4, 5, 6, 7, 8, 9)}


class LlcmOptions(DatasetOptions):
    """The settings of `dataset=llcm`. `v2i_literal` also scores visible queries, which no published column does."""

    v2i_literal: bool = False


@DATASETS.register("llcm", LlcmOptions)
def read_llcm(options: LlcmOptions) -> Dataset:
    """Visible-infrared people in low light: 1,064 identities, 9 cameras."""
    root = LAYOUT.find_root(options.root)
    list_directory = find_child(root, "idx")

    def read_training_list(modality: Modality) -> SampleTable:
        file = find_child(list_directory, f"train_{MODALITY_NAMES[modality]}.txt")
        lines = read_fields(
            file, f"{MODALITY_NAMES[modality]}/0000/0000_c06_s200656_f4830_{MODALITY_NAMES[modality]}.jpg 0"
        )
        rows = [(resolve_listed_path(root, path), int(label), _parse_camera(path)) for path, label in lines]
        return SampleTable.from_images(require_row_files(rows, file), modality)

    identities = read_identities(find_child(list_directory, "test_id.txt"))
    train = SampleTable.concatenate([read_training_list(modality) for modality in IMAGE_MODALITIES])
    test = SampleTable.concatenate(
        [
            read_camera_directories(
                find_child(root, f"test_{MODALITY_NAMES[modality]}"), identities, CAMERAS[modality], modality, NAMING
            )
            for modality in IMAGE_MODALITIES
        ]
    )
    counts = [len(table.find_rows(modality)) for table in (train, test) for modality in IMAGE_MODALITIES]
    warn_if_counts_differ(
        root, "visible and infrared images for training and for testing", counts, (16946, 13975, 8680, 7166)
    )

    visible, infrared = (test.find_rows(modality) for modality in IMAGE_MODALITIES)
    visible_samples, infrared_samples = (
        sample_trial_rows([*group_rows_by_directory(test, modality, CAMERAS[modality]).values()])
        for modality in IMAGE_MODALITIES
    )
    columns = {
        ("i2v", "IR to VIS"): [Trial(infrared, sample) for sample in visible_samples],
        # DEEN's code transposes this matrix before scoring, so infrared is the query here too.
        ("v2i_deen", "VIS to IR"): [Trial(sample, visible) for sample in infrared_samples],
    }
    if options.v2i_literal:
        columns["v2i_literal", ""] = [Trial(visible, sample) for sample in infrared_samples]
    protocols = [
        Protocol(name, trials, cmc_unit="identity", published_as=label) for (name, label), trials in columns.items()
    ]
    return Dataset("llcm", train, test, protocols, root=str(root))


def _parse_camera(path: str) -> int | None:
    """Return the camera in a file name, or None for a renamed file, since training needs no cameras."""
    match = re.search(r"_c(\d+)_", path.rpartition("/")[2])
    return int(match[1]) if match else None
