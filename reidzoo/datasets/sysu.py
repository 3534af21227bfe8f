"""SYSU-MM01. Wu et al., "RGB-Infrared Cross-Modality Person Re-Identification", ICCV 2017."""

from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import model_validator

from reidzoo.core.errors import ReidError
from reidzoo.core.junk import SYSU_JUNK
from reidzoo.core.options import Effect, File
from reidzoo.core.registry import DATASETS
from reidzoo.core.samples import IMAGE_MODALITIES, Dataset, Modality, Protocol, SampleTable, Trial
from reidzoo.datasets.camera_directories import group_rows_by_directory, read_camera_directories
from reidzoo.datasets.layout import DatasetOptions, Layout, Naming, find_child, warn_if_counts_differ
from reidzoo.datasets.lists import read_identities
from reidzoo.datasets.protocols import TRIAL_COUNT, sample_trial_rows

LAYOUT = Layout(
    "SYSU-MM01",
    ["sysu", "SYSU-MM01", "SYSU_MM01", "SYSUMM01"],
    [["cam1", "cam2", "cam3", "cam4", "cam5", "cam6", "exp"]],
    "Its owners give it under a signed agreement: https://github.com/wuancong/SYSU-MM01.",
)
NAMING = Naming(r"(\d+)\.", "0025.jpg")
CAMERAS = {Modality.VISIBLE: (1, 2, 4, 5), Modality.INFRARED: (3, 6)}
GALLERY_CAMERAS = {"all_search": (1, 2, 4, 5), "indoor": (1, 2)}


class SysuOptions(DatasetOptions):
    """The settings of `dataset=sysu`.

    Attributes:
        mode: The gallery cameras: all visible ones, the indoor ones, or a protocol for each.
        draw: How the galleries are sampled: as in AGW's code, or from the owners' permutations.
        permutations: The owners' rand_perm_cam.mat, for `draw=official`.
        shots: The number of gallery images per identity and camera.
        train_only: Omit the validation identities from training.
    """

    mode: Literal["both", "all_search", "indoor"] = "both"
    draw: Literal["agw", "official"] = "agw"
    permutations: Annotated[File | None, Effect.PROTOCOL] = None
    shots: Literal[1, 10] = 1
    train_only: bool = False

    @model_validator(mode="after")
    def _validate_draw(self) -> Self:
        if (self.draw == "official") != bool(self.permutations) or (self.shots > 1 and self.draw != "official"):
            raise ValueError(
                "the official draw, which shots=10 needs, takes both dataset.draw=official and dataset.permutations="
                "rand_perm_cam.mat. That file is in evaluation/data_split at https://github.com/wuancong/SYSU-MM01."
            )
        return self


@DATASETS.register("sysu", SysuOptions)
def read_sysu(options: SysuOptions) -> Dataset:
    """Visible-infrared people: SYSU-MM01, 491 identities, 4 visible and 2 infrared cameras."""
    root = LAYOUT.find_root(options.root)

    def read_splits(*names: str) -> SampleTable:
        lists = (read_identities(find_child(find_child(root, "exp"), f"{name}_id.txt")) for name in names)
        identities = sorted({identity for entries in lists for identity in entries})
        return SampleTable.concatenate(
            [
                read_camera_directories(root, identities, CAMERAS[modality], modality, NAMING)
                for modality in IMAGE_MODALITIES
            ]
        )

    train, test = read_splits("train") if options.train_only else read_splits("train", "val"), read_splits("test")
    counts = [len(table.find_rows(modality)) for table in (train, test) for modality in IMAGE_MODALITIES]
    published = (*((20284, 9929) if options.train_only else (22258, 11909)), 6775, 3803)
    warn_if_counts_differ(root, "visible and infrared images for training and for testing", counts, published)

    protocols, queries = [], test.find_rows(Modality.INFRARED)
    for mode in GALLERY_CAMERAS if options.mode == "both" else [options.mode]:
        rows_by_directory = group_rows_by_directory(test, Modality.VISIBLE, GALLERY_CAMERAS[mode])
        if options.permutations:
            all_directories = {
                (identity, camera): rows_by_directory.get((identity, camera), queries[:0])
                for camera in GALLERY_CAMERAS[mode]
                for identity in np.unique(test.identity)
            }
            galleries = _read_official_galleries(all_directories, Path(options.permutations), options.shots)
        else:
            galleries = sample_trial_rows(list(rows_by_directory.values()))
        protocols.append(Protocol(mode, [Trial(queries, gallery) for gallery in galleries], SYSU_JUNK, "identity"))
    variant = f"{options.draw} draw, {'single' if options.shots == 1 else 'multi'}-shot"
    return Dataset("sysu", train, test, protocols, variant + ", train only" * options.train_only, str(root))


def _read_official_galleries(
    rows_by_directory: dict[tuple[int, int], np.ndarray], file: Path, shots: int
) -> list[np.ndarray]:
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    samples = []
    try:
        cameras = loadmat(str(file), appendmat=False)["rand_perm_cam"].ravel()
        for (identity, camera), rows in rows_by_directory.items():
            entries = cameras[camera - 1].ravel()  # it ends at the last identity that the camera saw
            orders = (
                entries[identity - 1]
                if identity <= len(entries) and entries[identity - 1].size
                else np.empty((TRIAL_COUNT, 0))
            )
            if orders.shape[1] != len(rows):
                raise ValueError(f"it counts {orders.shape[1]} images in cam{camera}/{identity:04d}, not {len(rows)}")
            samples.append(rows[orders[:, :shots].astype(int) - 1])
    except (OSError, ValueError, LookupError, MatReadError) as error:
        raise ReidError(f"{file} is not the rand_perm_cam.mat of these images ({error}). Check both.") from None
    return list(np.concatenate(samples, axis=1))
