"""Import fast-reid's Bag of Tricks ResNets."""

from reidzoo.core.model import IMAGENET_STATISTICS
from reidzoo.zoo.importers.renaming import StateDict, infer_resnet_name, rename_keys
from reidzoo.zoo.weights import Weights


def import_bot(source: StateDict) -> Weights | None:
    """Convert to `bot`, with the checkpoint's pixel mean and std if it has them."""
    if not {"backbone.conv1.weight", "heads.bottleneck.0.running_mean"} <= set(source):
        return None
    state_dict = rename_keys(
        source, [(r"^heads\.bottleneck\.0\.", "neck.")], drop=r"heads\.(weight|classifier\.)|pixel_"
    )
    model = {
        "name": "bot",
        "backbone": infer_resnet_name(state_dict),
        "unpadded_pool": True,
        "interpolation": "bicubic",
    }
    statistics = {
        name: (source[f"pixel_{name}"].flatten() / 255).tolist() if f"pixel_{name}" in source else default
        for name, default in IMAGENET_STATISTICS.items()
    }
    return Weights(
        model | statistics, state_dict, hint="Of fast-reid's models, only BoT on a plain ResNet is supported."
    )
