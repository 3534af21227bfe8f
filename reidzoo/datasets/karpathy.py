"""Flickr30k (Young et al., TACL 2014) and COCO (Lin et al., ECCV 2014), as split by Karpathy and Fei-Fei, CVPR 2015.

Each image is its own identity.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from reidzoo.core.errors import ReidError, make_unknown_name_error
from reidzoo.core.registry import DATASETS
from reidzoo.core.samples import Dataset
from reidzoo.datasets.captions import CaptionedImage, Directions, build_caption_table, build_text_protocols
from reidzoo.datasets.layout import (
    Layout,
    find_child,
    list_directory_images,
    list_entries,
    require_files,
    warn_if_counts_differ,
)
from reidzoo.datasets.pedes import ScoredSplitOptions
from reidzoo.runtime.files import read_json

SPLITS = {"train": "train", "restval": "train", "val": "val", "test": "test"}
DOWNLOAD_HINT = "The JSON file is in caption_datasets.zip at https://cs.stanford.edu/people/karpathy/deepimagesent."
FLICKR_DIRECTORIES = ("flickr30k-images", "flickr30k_images")
FLICKR = Layout(
    "Flickr30k",
    ["flickr30k"],
    [["dataset_flickr30k.json", directory] for directory in FLICKR_DIRECTORIES],
    f"Its owners give the images on request: https://shannon.cs.illinois.edu/DenotationGraph. {DOWNLOAD_HINT}",
)
COCO = Layout(
    "COCO",
    ["coco", "mscoco", "coco2014"],
    [["dataset_coco.json", f"train{year}", f"val{year}"] for year in (2014, 2017)],
    f"The images are at https://cocodataset.org. {DOWNLOAD_HINT}",
)


class KarpathyOptions(ScoredSplitOptions):
    """The settings of `dataset=flickr30k`. `all_captions` keeps those beyond an image's first five."""

    directions: Directions = "both"
    all_captions: bool = False


class CocoOptions(KarpathyOptions):
    """The settings of `dataset=coco`. `folds` selects the "1K" protocol: the mean over five sets of 1,000 images."""

    folds: bool = False


@DATASETS.register("flickr30k", KarpathyOptions)
def read_flickr30k(options: KarpathyOptions) -> Dataset:
    """Scenes with five captions each: 31,014 images."""
    directory = root = FLICKR.find_root(options.root)
    while nested := [
        path for name, path in list_entries(directory).items() if name in FLICKR_DIRECTORIES
    ]:  # archives often nest it twice
        directory = nested[0]
    return _read_splits("flickr30k", root, lambda image: f"{directory}/{image['filename']}", 1000, options)


@DATASETS.register("coco", CocoOptions)
def read_coco(options: CocoOptions) -> Dataset:
    """Scenes with five captions each: 123,287 images."""
    root = COCO.find_root(options.root)
    directories = list_entries(root)
    has_2014 = {"train2014", "val2014"} <= directories.keys()
    paths_2017 = (
        []
        if has_2014
        else [*list_directory_images(directories["train2017"]), *list_directory_images(directories["val2017"])]
    )
    paths_by_stem = {
        Path(path).stem: path for path in paths_2017
    }  # the 2017 release has the same images in other directories

    def get_path(image: Any) -> str:
        if paths_2017:
            return paths_by_stem.get(f"{image['cocoid']:012d}", f"{root}/train2017/{image['cocoid']:012d}.jpg")
        return f"{directories[image['filepath']]}/{image['filename']}"

    return _read_splits("coco", root, get_path, 5000, options, fold=1000 * options.folds)


def _read_splits(
    name: str, root: Path, get_path: Callable[[Any], str], published_count: int, options: KarpathyOptions, fold: int = 0
) -> Dataset:
    file = find_child(root, f"dataset_{name}.json")
    splits: dict[str, list[CaptionedImage]] = {split: [] for split in SPLITS.values()}
    try:
        for image in read_json(file)["images"]:
            if image["split"] not in SPLITS:
                raise make_unknown_name_error(f"split in {file}:", image["split"], SPLITS)
            captions = [sentence["raw"] for sentence in image["sentences"]][: None if options.all_captions else 5]
            splits[SPLITS[image["split"]]].append((get_path(image), image["imgid"], captions))
    except (KeyError, TypeError) as error:
        raise ReidError(f"{file} is not Karpathy's file ({error!r}). {DOWNLOAD_HINT}") from None
    require_files([str(path) for path, *_ in splits["train"] + splits[options.split]], file)
    if options.split == "test":
        warn_if_counts_differ(root, "test images", [len(splits["test"])], [published_count])
    train, test = build_caption_table(splits["train"]), build_caption_table(splits[options.split])
    notes = {"validation split": options.split == "val", "all captions": options.all_captions, "1K folds": fold}
    variant = ", ".join(note for note, is_set in notes.items() if is_set)
    return Dataset(name, train, test, build_text_protocols(test, options.directions, fold), variant, str(root))
