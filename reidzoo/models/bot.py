"""Bag of Tricks, the usual CNN baseline.

Luo et al., "Bag of Tricks and A Strong Baseline for Deep Person Re-identification", CVPRW 2019.

Departures from the authors' code (see docs/parity.md):

- The ResNet stem keeps the ReLU that its ImageNet weights were trained with.
- The schedule starts at its first value, which their code skips on torch 1.1 or later.
"""

from typing import Literal

from torch import nn

from reidzoo.core.batch import Batch, Outputs, OutputShape
from reidzoo.core.model import ModelOptions, ReidModel
from reidzoo.core.registry import MODELS
from reidzoo.core.samples import DatasetInfo
from reidzoo.models.backbones import convolutional_map, fold_batch_norms, timm_backbone
from reidzoo.models.necks import BNNeck, average_pool


class BotOptions(ModelOptions):
    """The options of `model=bot`."""

    backbone: str = "resnet50.tv_in1k"
    last_stride: Literal[1, 2] = 1
    bnneck: bool = True
    unpadded_pool: bool = False  # use fast-reid's max pooling in the stem, as its checkpoints require


@MODELS.register("bot", BotOptions)
class BagOfTricks(ReidModel):
    """A CNN, average pooling and a BNNeck.

    The outputs are `[batch, channels]`: `features` before the neck, and `neck` and `embedding` after it.
    """

    supports_cuda_graph = True

    def __init__(self, options: BotOptions, trained_on: DatasetInfo) -> None:
        backbone = timm_backbone(options.backbone, options.pretrained)
        super().__init__(options, trained_on, backbone.pretrained_cfg)
        if options.unpadded_pool:
            backbone.maxpool = nn.MaxPool2d(3, stride=2, ceil_mode=True)
        feature_dim = convolutional_map(backbone, options.image_size, options.last_stride)[0]
        self.backbone = backbone
        self.neck = BNNeck(feature_dim) if options.bnneck else nn.Identity()
        self.output_shapes = dict.fromkeys(("features", "neck", "embedding"), OutputShape(feature_dim))

    def fold(self) -> None:
        fold_batch_norms(self.backbone)

    def encode(self, batch: Batch) -> Outputs:
        features = average_pool(self.backbone.forward_features(batch.images))
        neck = self.neck(features)
        return {"features": features, "neck": neck, "embedding": neck}
