"""People with captions: CUHK-PEDES (Li et al., CVPR 2017), ICFG-PEDES (Ding et al., 2021) and RSTPReid
(Zhu et al., ACM MM 2021). Only the JSON file says what an image's identity and split are.
"""

from collections.abc import Sequence
from typing import Literal

from reidzoo.core.errors import ReidError, make_unknown_name_error
from reidzoo.core.registry import DATASETS
from reidzoo.core.samples import Dataset, Modality
from reidzoo.datasets.captions import CaptionedImage, build_caption_table, build_text_protocols
from reidzoo.datasets.layout import (
    CaptionedOptions,
    Layout,
    find_child,
    list_entries,
    require_files,
    warn_if_counts_differ,
)
from reidzoo.runtime.files import read_json

SPLITS = ("train", "val", "test")
# The datasets from which each one took its images.
CUT_FROM = {"cuhk_pedes": "Market-1501, CUHK03 and others", "icfg_pedes": "MSMT17", "rstpreid": "MSMT17"}


class ScoredSplitOptions(CaptionedOptions):
    """The settings of a captioned dataset with a validation split. `split` selects the split to score."""

    split: Literal["test", "val"] = "test"


@DATASETS.register("cuhk_pedes", ScoredSplitOptions)
def read_cuhk_pedes(options: ScoredSplitOptions) -> Dataset:
    """People with captions: 13,003 identities, two captions an image."""
    url = "https://github.com/ShuangLI59/Person-Search-with-Natural-Language-Description"
    return _read_annotations("cuhk_pedes", "CUHK-PEDES", ["reid_raw.json"], "file_path", url, (3074, 6156), options)


@DATASETS.register("icfg_pedes", ScoredSplitOptions)
def read_icfg_pedes(options: ScoredSplitOptions) -> Dataset:
    """People with captions: 4,102 identities, one caption an image."""
    files, url = ["ICFG-PEDES.json", "ICFG_PEDES.json"], "https://github.com/zifyloo/SSAN"
    return _read_annotations("icfg_pedes", "ICFG-PEDES", files, "file_path", url, (19848, 19848), options)


@DATASETS.register("rstpreid", ScoredSplitOptions)
def read_rstpreid(options: ScoredSplitOptions) -> Dataset:
    """People with captions: 4,101 identities, five images of each."""
    url = "https://github.com/NjtechCVLab/RSTPReid-Dataset"
    return _read_annotations("rstpreid", "RSTPReid", ["data_captions.json"], "img_path", url, (1000, 2000), options)


def _read_annotations(
    name: str,
    title: str,
    files: list[str],
    path_key: str,
    url: str,
    published: Sequence[int],
    options: ScoredSplitOptions,
) -> Dataset:
    layout = Layout(title, [name, title], [["imgs", file] for file in files], f"Its owners' terms are at {url}.")
    root = layout.find_root(options.root)
    file, images = (
        next(find_child(root, file) for file in files if file.lower() in list_entries(root)),
        find_child(root, "imgs"),
    )
    splits: dict[str, list[CaptionedImage]] = {split: [] for split in SPLITS}
    try:
        for record in read_json(file):
            if record["split"] not in splits:
                raise make_unknown_name_error(f"split in {file}:", record["split"], SPLITS)
            path, captions = record[path_key].replace("\\", "/"), record["captions"]
            splits[record["split"]].append(
                (f"{images}/{path}", int(record["id"]), [captions] if isinstance(captions, str) else captions)
            )
        train, test = build_caption_table(splits["train"]), build_caption_table(splits[options.split])
    except ReidError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ReidError(f"{file} should list objects with id, split, captions and {path_key} ({error!r}).") from None
    if not len(test):
        raise ReidError(f"{file} has no {options.split} split. To tune on training identities, use dataset.holdout=N.")
    require_files([str(path) for path, *_ in splits["train"] + splits[options.split]], file)
    if options.split == "test":
        warn_if_counts_differ(
            root, "test images and captions", (len(splits["test"]), len(test.find_rows(Modality.TEXT))), published
        )
    variant = "validation split" * (options.split == "val")
    return Dataset(name, train, test, build_text_protocols(test, options.directions), variant, str(root))
