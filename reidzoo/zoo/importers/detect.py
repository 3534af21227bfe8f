"""Select the importer for another project's checkpoint from its state dict's keys."""

from pathlib import Path

from reidzoo.core.errors import ReidError, format_items
from reidzoo.zoo.importers import fastreid, infrared, torchreid, transreid
from reidzoo.zoo.importers.renaming import StateDict
from reidzoo.zoo.weights import Weights

IMPORTERS = (
    torchreid.import_osnet,
    torchreid.import_resnet,
    fastreid.import_bot,
    transreid.import_transreid,
    infrared.import_two_stems,
)


def import_state_dict(source: StateDict, path: Path) -> Weights:
    """Convert the state dict that was read from `path`, or raise `ReidError` if no importer recognizes it."""
    source = {name.removeprefix("module."): value for name, value in source.items()}
    for importer in IMPORTERS:
        if (weights := importer(source)) is not None:
            return weights
    raise ReidError(
        f"{path} is not a checkpoint that reidzoo knows (its tensors: {format_items(source) or 'none'}). It reads "
        "its own, torchreid's OSNets and ResNets, TransReID's, fast-reid's BoT ResNets, AGW's and DEEN's."
    )
