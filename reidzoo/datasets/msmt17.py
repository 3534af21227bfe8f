"""MSMT17. Wei et al., "Person Transfer GAN to Bridge Domain Gap for Person Re-Identification", CVPR 2018."""

from pathlib import Path

from reidzoo.core.errors import ReidError
from reidzoo.core.registry import DATASETS
from reidzoo.core.samples import Dataset
from reidzoo.datasets.layout import (
    MARKET_FOLDERS,
    DatasetOptions,
    ImageRow,
    Layout,
    Naming,
    find_child,
    fixed_split,
    list_entries,
    market_style_splits,
)
from reidzoo.datasets.lists import read_fields, require_row_files

# V2 blurs faces. The counts are the same and the scores are not, so results record the version.
IMAGE_DIRECTORIES = {"V1": ("train", "test"), "V2": ("mask_train_v2", "mask_test_v2")}
LAYOUT = Layout(
    "MSMT17",
    ["msmt17", "MSMT17_V1", "MSMT17_V2"],
    [*((*directories, "list_train.txt") for directories in IMAGE_DIRECTORIES.values()), MARKET_FOLDERS],
    "Its authors at Peking University (https://www.pkuvmc.com) release it by agreement.",
)
NAMING = Naming(r"\d+_\d+_(\d+)_", "0000_000_01_0303morning_0008_0.jpg")
REPACK_NAMING = Naming(r"(\d+)_c(\d+)_\d", "0000_c14_0031.jpg")


class MsmtOptions(DatasetOptions):
    """The settings of `dataset=msmt17`. `train_only` omits list_val.txt, as torchreid and fast-reid do."""

    train_only: bool = False


@DATASETS.register("msmt17", MsmtOptions)
def read_msmt17(options: MsmtOptions) -> Dataset:
    """People: 4,101 identities, 15 cameras. V1 or V2."""
    root = LAYOUT.find_root(options.root)
    entries = list_entries(root)
    versions = [version for version, directories in IMAGE_DIRECTORIES.items() if set(directories) <= set(entries)]
    if len(versions) > 1:
        raise ReidError(f"{root} contains the images of both MSMT17 V1 and V2. Use a directory for each.")
    if not versions:
        if options.train_only:
            raise ReidError(f"{root} has no list_val.txt to leave out. Use dataset.train_only=false.")
        return fixed_split("msmt17", root, market_style_splits(root, REPACK_NAMING), "repack", (32621, 11659, 82161))

    train_images, test_images = (entries[name] for name in IMAGE_DIRECTORIES[versions[0]])
    train = _read_list(root, "train", train_images)
    if not options.train_only:
        train += _read_list(root, "val", train_images)
    splits = [train, _read_list(root, "query", test_images), _read_list(root, "gallery", test_images)]
    variant = versions[0] + (", train only" if options.train_only else "")
    return fixed_split("msmt17", root, splits, variant, (30248 if options.train_only else 32621, 11659, 82161))


def _read_list(root: Path, split: str, images: Path) -> list[ImageRow]:
    list_file = find_child(root, f"list_{split}.txt")
    lines = read_fields(list_file, "0000/0000_000_01_0303morning_0015_0.jpg 0")
    rows = [
        (f"{images}/{path}", int(identity), NAMING.parse_numbers(f"{images}/{path}")[0]) for path, identity in lines
    ]
    return list(require_row_files(rows, list_file))
