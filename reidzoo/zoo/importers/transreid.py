"""Import TransReID's transformers, with or without the camera embedding and the jigsaw module."""

import torch

from reidzoo.core.errors import ReidError
from reidzoo.core.samples import DatasetInfo
from reidzoo.zoo.importers.renaming import RenameRule, StateDict, rename_keys
from reidzoo.zoo.weights import Weights

BACKBONES = {768: "vit_base_patch16_224", 384: "vit_small_patch16_224"}
# The checkpoint does not record these, so they come from the authors' configs and test transform.
PREPROCESSING = {"interpolation": "bilinear", "mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}
_RULES: list[RenameRule] = [
    (r"^(b1\.0|base\.blocks\.11)\.", "backbone.head.block."),
    (r"^(b1\.1|base\.norm)\.", "backbone.head.norm."),
    (r"^b2\.0\.", "local_head.block."),
    (r"^b2\.1\.", "local_head.norm."),
    (r"^base\.cls_token", "backbone.class_token"),
    (r"^base\.pos_embed", "backbone.positions"),
    (r"^base\.sie_embed", "backbone.cameras"),
    (r"^base\.patch_embed\.proj\.", "backbone.patches."),
    (r"^base\.", "backbone."),
]


def import_transreid(source: StateDict) -> Weights | None:
    """Convert to `transreid` if the checkpoint has the jigsaw branch, and otherwise to `vit`."""
    if not {"base.cls_token", "bottleneck.weight"} <= set(source):
        return None
    embedding_dim = source["base.cls_token"].shape[-1]
    if embedding_dim not in BACKBONES or "base.blocks.11.norm1.weight" not in source:
        raise ReidError(
            "only TransReID's 12-block models are supported: vit_base, deit_base and deit_small. "
            "Its 8-block vit_small has no counterpart in timm."
        )
    jigsaw = "b1.1.weight" in source
    unused = r"|base\.blocks\.11\.|base\.norm\." if jigsaw else ""  # b1 replaces them
    state_dict = rename_keys(source, _RULES, drop=r"classifier|bottleneck|base\.fc\." + unused)
    necks = ["bottleneck", *(f"bottleneck_{n}" for n in range(1, 5) if jigsaw)]
    for part in ("weight", "bias", "running_mean", "running_var"):
        state_dict[f"neck.{part}"] = torch.cat([source[key] for neck in necks if (key := f"{neck}.{part}") in source])

    camera_count = len(state_dict.get("backbone.cameras", ()))
    if camera_count:
        state_dict["backbone.cameras"] = state_dict["backbone.cameras"].flatten(1)
    model = {"name": "transreid" if jigsaw else "vit", "backbone": BACKBONES[embedding_dim], "sie": camera_count > 0}
    return Weights(
        model | PREPROCESSING,
        state_dict,
        DatasetInfo(cameras=tuple(str(number + 1) for number in range(camera_count))),
        hint="The file does not record its input size: set model.stride and model.image_size as in training.",
    )
