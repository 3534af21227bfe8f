"""Market-1501. Zheng et al., "Scalable Person Re-identification: A Benchmark", ICCV 2015."""

import logging
from dataclasses import replace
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
    read_market_style_rows,
    warn_if_counts_differ,
)

log = logging.getLogger(__name__)

LAYOUT = Layout(
    "Market-1501",
    ["market1501", "Market-1501-v15.09.15", "Market-1501"],
    [MARKET_FOLDERS],
    "Its owners offer it for research at https://zheng-lab-anu.github.io/Project/project_reid.html.",
)
NAMING = Naming(r"(-1|\d+)_c(\d+)s", "0002_c1s1_000451_03.jpg")
PUBLISHED_COUNTS = (12936, 3368, 15913)
DISTRACTOR_DIRECTORIES = ("images", "distractors_500k")  # the archive's directory, and the archive's name
JUNK_IDENTITY = -1  # unlike identity 0, whose distractors stay in the gallery as negatives


class MarketOptions(DatasetOptions):
    """The settings of `dataset=market1501`.

    Attributes:
        multi_query: Replace each query by the mean of the gt_bbox images of its identity and camera.
        distractors_500k: Add the 500,000 distractors to the gallery.
    """

    multi_query: bool = False
    distractors_500k: bool = False


@DATASETS.register("market1501", MarketOptions)
def read_market1501(options: MarketOptions) -> Dataset:
    """People: 1,501 identities, 6 cameras."""
    root = LAYOUT.find_root(options.root)
    train, query, gallery = (
        [row for row in split if row[1] != JUNK_IDENTITY] for split in market_style_splits(root, NAMING)
    )
    warn_if_counts_differ(
        root, "training, query and gallery images", (len(train), len(query), len(gallery)), PUBLISHED_COUNTS
    )
    variant = "500k distractors" if options.distractors_500k else ""
    gallery += _read_distractors(root) if options.distractors_500k else []
    if not options.multi_query:
        return fixed_split("market1501", root, [train, query, gallery], variant)

    query_keys = {row[1:] for row in query}
    query = [row for row in read_market_style_rows(find_child(root, "gt_bbox"), NAMING) if row[1:] in query_keys]
    dataset = fixed_split("market1501", root, [train, query, gallery], variant)
    return replace(dataset, protocols=[replace(dataset.protocols[0], name="multi_query", pool_queries=True)])


def _read_distractors(root: Path) -> list[ImageRow]:
    for directory in (path for name, path in list_entries(root).items() if name in DISTRACTOR_DIRECTORIES):
        all_rows = read_market_style_rows(list_entries(directory).get("images", directory), NAMING)
        warn_if_counts_differ(directory, "distractors", [len(all_rows)], [500_000])
        rows: list[ImageRow] = [(path, 0, camera) for path, identity, camera in all_rows if identity != JUNK_IDENTITY]
        log.info("%s distractors join the gallery, and %s marked as junk do not.", len(rows), len(all_rows) - len(rows))
        return rows
    raise ReidError(
        f"the 500,000 distractors were not found. Extract their images/ directory into {root}. {LAYOUT.source}"
    )
