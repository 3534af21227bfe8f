"""DukeMTMC-reID. Its owners withdrew it; the reader is here because papers report on it."""

import logging

from reidzoo.core.registry import DATASETS
from reidzoo.core.samples import Dataset
from reidzoo.datasets.layout import MARKET_FOLDERS, DatasetOptions, Layout, Naming, fixed_split, market_style_splits

log = logging.getLogger(__name__)

WITHDRAWN = "DukeMTMC was withdrawn by its owners over consent and privacy. Prefer another dataset."
LAYOUT = Layout("DukeMTMC-reID", ["dukemtmc", "DukeMTMC-reID", "dukemtmcreid"], [MARKET_FOLDERS], WITHDRAWN)
NAMING = Naming(r"(\d+)_c(\d+)_f", "0005_c2_f0046985.jpg")


@DATASETS.register("dukemtmc", DatasetOptions)
def read_dukemtmc(options: DatasetOptions) -> Dataset:
    """People: 1,812 identities, 8 cameras. Withdrawn by its owners."""
    root = LAYOUT.find_root(options.root)
    log.warning(WITHDRAWN)
    return fixed_split("dukemtmc", root, market_style_splits(root, NAMING), published=(16522, 2228, 17661))
