"""Import torchreid's OSNets (plain, IBN and AIN) and ResNets."""

from reidzoo.core.model import IMAGENET_STATISTICS
from reidzoo.models.osnet import STAGE_CHANNELS
from reidzoo.zoo.importers.renaming import RenameRule, StateDict, infer_resnet_name, rename_keys
from reidzoo.zoo.weights import Weights

PREPROCESSING = {"interpolation": "bilinear", **IMAGENET_STATISTICS}
_BLOCK = r"^(backbone\.\d\.\d)"
_OSNET_RULES: list[RenameRule] = [
    (r"^conv1\.", "backbone.0.0."),
    (r"^conv([234])\.2\.0\.", lambda match: f"backbone.{int(match[1]) - 1}.2."),
    (r"^pool([23])\.0\.", lambda match: f"backbone.{int(match[1]) - 1}.2."),
    (r"^conv([234])\.", lambda match: f"backbone.{int(match[1]) - 1}."),
    (r"^conv5\.", "backbone.3.2."),
    (r"^fc\.", "head."),
    (_BLOCK + r"\.conv1\.", r"\1.reduce."),
    (_BLOCK + r"\.conv3\.", r"\1.expand."),
    (r"\.downsample\.", ".shortcut."),
    (r"\.conv2a\.", ".streams.0.0."),
    (r"\.conv2([bcd])\.", lambda match: f".streams.{'abcd'.index(match[1])}."),
    (r"\.conv2\.(\d)\.layers\.", r".streams.\1."),
    (r"\.conv1\.", ".mix."),
    (r"\.conv2\.", ".conv."),
    (r"\.gate\.fc1\.", ".gate.0."),
    (r"\.gate\.fc2\.", ".gate.2."),
    (r"\.bn\.", ".norm."),
]


def import_osnet(source: StateDict) -> Weights | None:
    """Convert to the OSNet whose stem has the checkpoint's channel count."""
    by_stem_width = {widths[0]: name for name, widths in STAGE_CHANNELS.items()}
    name = by_stem_width.get(len(source.get("conv1.conv.weight", ())))
    if name is None:
        return None
    variant = "ain" if "pool2.0.conv.weight" in source else "ibn" if "conv2.0.IN.weight" in source else "plain"
    instance_norm = (r"\.IN\.", ".expand.norm." if variant == "ain" else ".norm.")
    state_dict = rename_keys(source, [*_OSNET_RULES, instance_norm], drop=r"classifier\.")
    state_dict |= {key: value.flatten(1) for key, value in state_dict.items() if ".gate." in key and value.ndim == 4}
    return Weights({"name": name, "variant": variant, **PREPROCESSING}, state_dict)


def import_resnet(source: StateDict) -> Weights | None:
    """Convert to `bot` without a neck, which is a plain ResNet."""
    if not {"conv1.weight", "layer4.0.conv1.weight"} <= set(source):
        return None
    state_dict = rename_keys(source, [("^", "backbone.")], drop=r"classifier\.")
    model = {
        "name": "bot",
        "backbone": infer_resnet_name(state_dict),
        "last_stride": 2,
        "bnneck": False,
        **PREPROCESSING,
    }
    return Weights(
        model, state_dict, hint="Of torchreid's ResNets, only the plain ones (resnet18 to resnet152) are supported."
    )
