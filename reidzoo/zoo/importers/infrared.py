"""Import the checkpoints that the authors' implementations of AGW and DEEN write."""

import re

import torch

from reidzoo.core.model import IMAGENET_STATISTICS
from reidzoo.zoo.importers.renaming import RenameRule, StateDict, rename_keys
from reidzoo.zoo.weights import Weights

# Each stem stores ResNet stages that it never runs, and the shared trunk stores an unused stem.
_UNUSED = r"classifier\.|\w+_module\.\w+\.layer|base_resnet\.base\.(conv1|bn1)\.|DEE\.FC\d\d\."
_FIRST_NON_LOCAL = {"2": 2, "3": 3}  # by ResNet-50 layer, the index of the block before its first non-local block
_RULES: list[RenameRule] = [
    (r"^visible_module\.visible\.", "stems.0."),
    (r"^thermal_module\.thermal\.", "stems.1."),
    (r"^(stems\.\d)\.conv1\.", r"\1.0."),
    (r"^(stems\.\d)\.bn1\.", r"\1.1."),
    (r"^base_resnet\.base\.layer(\d)", lambda match: f"stages.{int(match[1]) - 1}"),
    (r"^NL_([23])\.(\d)", lambda match: f"non_local.{int(match[1]) - 1}_{_FIRST_NON_LOCAL[match[1]] + int(match[2])}"),
    (r"^MFA(\d)\.(C|P)NL", lambda match: f"mfa.{int(match[1]) - 1}.{'channels' if match[2] == 'C' else 'positions'}"),
    (r"^DEE\.FC(\d)\.", lambda match: f"expansion.0.outputs.{int(match[1]) - 1}."),
    (r"\.theta\.", ".query."),
    (r"\.phi\.", ".key."),
    (r"\.g\.(0\.)?", ".value."),
    (r"\.W\.", ".output."),
    (r"^bottleneck\.", "neck."),
]


def import_two_stems(source: StateDict) -> Weights | None:
    """Convert to `deen` if the checkpoint has an embedding expansion module, and otherwise to `agw`."""
    if not {"visible_module.visible.conv1.weight", "thermal_module.thermal.conv1.weight"} <= set(source):
        return None
    state_dict = rename_keys(source, _RULES, drop=_UNUSED)
    common = {"backbone": "resnet50", "interpolation": "lanczos", "last_stride": 1, **IMAGENET_STATISTICS}
    hint = "Only the authors' ResNet-50 versions of AGW and DEEN can be imported."
    if "DEE.FC1.weight" not in source:
        non_local = any(name.startswith("non_local.") for name in state_dict)
        # The checkpoint does not record the pooling. The authors' code enables GeM together with non-local blocks.
        return Weights({"name": "agw", "non_local": non_local, "gem": non_local, **common}, state_dict, hint=hint)

    for rate in range(3):
        pair = [value for name, value in sorted(source.items()) if re.fullmatch(rf"DEE\.FC\d{rate + 1}\.weight", name)]
        state_dict |= {f"expansion.0.dilated.{rate}.weight": torch.cat(pair)} if pair else {}
    short_trunk = "MFA3.CNL.g.weight" not in source
    state_dict = {
        name: value for name, value in state_dict.items() if not (short_trunk and name.startswith("stages.3."))
    }
    return Weights({"name": "deen", "short_trunk": short_trunk, **common}, state_dict, hint=hint)
