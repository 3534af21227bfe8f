"""OSNet. Zhou et al., "Omni-Scale Feature Learning for Person Re-Identification", ICCV 2019.

The `ain` variant is from "Learning Generalisable Omni-Scale Representations for Person Re-Identification", TPAMI 2021.

Departure from the author's code: retrieval ranks by cosine. `test.metric=euclidean` gives the original ranking.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from pydantic import model_validator
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from reidzoo.core.batch import Batch, Outputs, OutputShape
from reidzoo.core.errors import ReidError
from reidzoo.core.model import ModelOptions, PretrainedFile, ReidModel
from reidzoo.core.registry import MODELS
from reidzoo.core.samples import DatasetInfo
from reidzoo.models.necks import average_pool

STAGE_CHANNELS = {  # the channel counts of the stem and the three stages
    "osnet_x1_0": (64, 256, 384, 512),
    "osnet_x0_75": (48, 192, 288, 384),
    "osnet_x0_5": (32, 128, 192, 256),
    "osnet_x0_25": (16, 64, 96, 128),
}
# The author's ImageNet weights: a Hugging Face repository, and each file's SHA-256 by (model name, variant).
IMAGENET_REPOSITORY, IMAGENET_REVISION = "kaiyangzhou/osnet", "a5c5cc037c24235cda3b21085b93ad77c9616224"
IMAGENET_SHA256 = {
    ("osnet_x1_0", "plain"): "fe2d63f9157c28a4a8d8ca29bec12d5b2988ac0346d712025789ea9174968e79",
    ("osnet_x0_75", "plain"): "37add23d2ebc7a22584203d6c22976fdda0f7f29c7b7d79257ac22ae20aec809",
    ("osnet_x0_5", "plain"): "f10ea9e26ee55b1a65cee3c6e88aa1ae105fe981af3e37692fa68a72fc64bf8e",
    ("osnet_x0_25", "plain"): "f54941a66bad4ddd07f2907f498c810ce639ce7a1abeaf2a151f8da118d84693",
    ("osnet_x1_0", "ibn"): "4e6fbaa3f5e31170aae76372a9ebbe36551e4011a4ed88b139d50bc98729e23a",
}
EMBEDDING_DIM = 512
STREAM_COUNT = 4
# By variant, the indices of the blocks (of six) that have instance normalization.
INSTANCE_NORM_BLOCKS = {"plain": (), "ibn": (0, 1), "ain": (0, 1, 3, 4)}
_instance_norm = partial(nn.InstanceNorm2d, affine=True)


class OSNetOptions(ModelOptions):
    """The options of the OSNet models. `variant` selects where instance normalization is used."""

    pretrained_variants: ClassVar[tuple[str, ...]] = ("plain",)  # those in IMAGENET_SHA256

    variant: Literal["plain", "ibn", "ain"] = "plain"

    @model_validator(mode="before")
    @classmethod
    def _set_default_pretrained(cls, values: Any) -> Any:
        return {"pretrained": values.get("variant", "plain") in cls.pretrained_variants, **values}

    @classmethod
    def get_pretrained_file(cls, name: str, node: Mapping[str, Any]) -> PretrainedFile | None:
        variant = node.get("variant", "plain")
        if (sha256 := IMAGENET_SHA256.get((name, variant))) is None:
            return None
        stem = name if variant == "plain" else name.replace("osnet", f"osnet_{variant}")
        return PretrainedFile(IMAGENET_REPOSITORY, f"{stem}_imagenet.pth", IMAGENET_REVISION, sha256)


class FullWidthOSNetOptions(OSNetOptions):
    """The options of `model=osnet_x1_0`, whose `ibn` variant also has ImageNet weights."""

    pretrained_variants = ("plain", "ibn")


class ConvUnit(nn.Module):
    """A 1x1 convolution, a normalization layer and an optional ReLU."""

    def __init__(
        self, in_channels: int, out_channels: int, relu: bool = True, norm: Callable[[int], nn.Module] = nn.BatchNorm2d
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, 1, bias=False)
        self.norm = norm(out_channels)
        self.relu = relu

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(self.conv(x))
        return x.relu_() if self.relu else x

    def fold(self) -> None:
        if isinstance(self.norm, nn.BatchNorm2d):
            self.conv, self.norm = fuse_conv_bn_eval(self.conv, self.norm), nn.Identity()


class LiteUnit(ConvUnit):
    """A 1x1 convolution, then a depthwise 3x3 convolution with batch normalization and ReLU."""

    def __init__(self, channel_count: int) -> None:
        super().__init__(channel_count, channel_count)
        self.mix: nn.Module = self.conv
        self.conv = nn.Conv2d(channel_count, channel_count, 3, padding=1, groups=channel_count, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.mix(x))


class Block(nn.Module):
    """The omni-scale residual block: the sum of four streams, 1 to 4 units deep, scaled by one shared channel gate."""

    def __init__(self, in_channels: int, out_channels: int, variant: str = "plain") -> None:
        super().__init__()
        inner_channels = out_channels // 4
        self.reduce = ConvUnit(in_channels, inner_channels)
        self.streams = nn.ModuleList(
            nn.Sequential(*(LiteUnit(inner_channels) for _ in range(depth))) for depth in range(1, STREAM_COUNT + 1)
        )
        self.gate = nn.Sequential(
            nn.Linear(inner_channels, inner_channels // 16),
            nn.ReLU(),
            nn.Linear(inner_channels // 16, inner_channels),
            nn.Sigmoid(),
        )
        self.expand = ConvUnit(
            inner_channels, out_channels, relu=False, norm=_instance_norm if variant == "ain" else nn.BatchNorm2d
        )
        self.shortcut = (
            ConvUnit(in_channels, out_channels, relu=False) if in_channels != out_channels else nn.Identity()
        )
        self.norm = _instance_norm(out_channels) if variant == "ibn" else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        reduced = self.reduce(x)
        streams = [stream(reduced) for stream in self.streams]
        gates = self.gate(torch.stack([average_pool(stream, None) for stream in streams]))[..., None, None]
        total = streams[0] * gates[0]
        for stream, gate in zip(streams[1:], gates[1:], strict=True):
            total = total.addcmul_(stream, gate)
        return self.norm(self.expand(total).add_(self.shortcut(x))).relu_()


class OSNet(ReidModel):
    """Omni-scale residual blocks, average pooling and a linear layer. `embedding` is `[batch, 512]`."""

    supports_cuda_graph = True

    def __init__(self, stage_channels: tuple[int, ...], options: OSNetOptions, trained_on: DatasetInfo) -> None:
        super().__init__(options, trained_on)
        if options.pretrained:  # build_model clears it when it has a file to load
            raise ReidError(
                f"this OSNet, with model.variant={options.variant}, has no ImageNet weights to download. "
                "Give torchreid's ImageNet file as model.pretrained=FILE, or use model.pretrained=false."
            )
        stem = ConvUnit(3, stage_channels[0], norm=nn.BatchNorm2d if options.variant == "plain" else _instance_norm)
        stem.conv = nn.Conv2d(3, stage_channels[0], 7, stride=2, padding=3, bias=False)
        variants = [
            options.variant if index in INSTANCE_NORM_BLOCKS[options.variant] else "plain" for index in range(6)
        ]
        stages = [
            nn.Sequential(
                Block(stage_channels[index], channel_count, variants[2 * index]),
                Block(channel_count, channel_count, variants[2 * index + 1]),
                ConvUnit(channel_count, channel_count),
                nn.AvgPool2d(2) if index < 2 else nn.Identity(),
            )
            for index, channel_count in enumerate(stage_channels[1:])
        ]
        self.backbone = nn.Sequential(nn.Sequential(stem, nn.MaxPool2d(3, stride=2, padding=1)), *stages)
        projection = nn.Linear(stage_channels[-1], EMBEDDING_DIM)
        self.head = nn.Sequential(projection, nn.BatchNorm1d(EMBEDDING_DIM))
        self.output_shapes = {"embedding": OutputShape(EMBEDDING_DIM)}

        for layer in self.backbone.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
            if isinstance(layer, nn.Linear):
                nn.init.zeros_(layer.bias)
        nn.init.normal_(projection.weight, std=0.01)
        nn.init.zeros_(projection.bias)

    def encode(self, batch: Batch) -> Outputs:
        pooled = average_pool(self.backbone(batch.images))
        projection, norm = self.head
        return {"embedding": norm(projection(pooled).float()).relu()}


for _name, _stage_channels in STAGE_CHANNELS.items():
    MODELS.register(_name, FullWidthOSNetOptions if _name == "osnet_x1_0" else OSNetOptions)(
        partial(OSNet, _stage_channels)
    )
