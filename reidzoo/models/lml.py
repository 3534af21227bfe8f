"""The network of the large-margin vehicle paper: a CNN, then a linear layer that acts as a learned metric.

Its loss is in `losses/large_margin.py`, and its sampler in `loading/invaders.py`.

Departures and our choices (see docs/vehicles.md):

- The loss averages the margins of unit-length features, where the paper's formula sums those of raw features.
- The split of the 110 epochs between the two stages is ours, as is freezing batch statistics in the second.
"""

from typing import Any, Literal

import torch
from pydantic import PositiveInt, model_validator
from torch import nn

from reidzoo.core.batch import Batch, Outputs, OutputShape
from reidzoo.core.model import IMAGENET_STATISTICS, ModelOptions, ReidModel
from reidzoo.core.registry import MODELS
from reidzoo.core.samples import DatasetInfo
from reidzoo.models.backbones import convolutional_map, fold_batch_norms, timm_backbone
from reidzoo.models.necks import average_pool
from reidzoo.models.osnet import EMBEDDING_DIM, STAGE_CHANNELS, OSNet, OSNetOptions


class LmlOptions(ModelOptions):
    """The options of `model=resnet50_lml`."""

    backbone: str = "resnet50.tv_in1k"  # a timm CNN or one of our OSNets
    last_stride: Literal[1, 2] = 1  # applies to a timm CNN only
    head: Literal["fcbn", "none"] = "fcbn"
    width: PositiveInt = 512  # the embedding's dimension, with head=fcbn

    @model_validator(mode="before")
    @classmethod
    def _resolve_null_pretrained(cls, values: Any) -> Any:
        """`pretrained: null`, which `preset=small` sets, is false for an OSNet and true for a timm backbone."""
        if values.get("pretrained", True) is not None:
            return values
        return {
            **values,
            "pretrained": values.get("backbone", cls.model_fields["backbone"].default) not in STAGE_CHANNELS,
        }


class OSNetLmlOptions(LmlOptions):
    """The options of `model=osnet_lml`."""

    backbone: str = "osnet_x1_0"


@MODELS.register("osnet_lml", OSNetLmlOptions)
@MODELS.register("resnet50_lml", LmlOptions)
class Lml(ReidModel):
    """A CNN and a bias-free linear layer with batch normalization. `embedding` is `[batch, width]`."""

    supports_cuda_graph = True
    stores_centers = True

    def __init__(self, options: LmlOptions, trained_on: DatasetInfo) -> None:
        if options.backbone in STAGE_CHANNELS:
            backbone = OSNet(STAGE_CHANNELS[options.backbone], OSNetOptions(pretrained=options.pretrained), trained_on)
            feature_dim, statistics = EMBEDDING_DIM, IMAGENET_STATISTICS
        else:
            backbone = timm_backbone(options.backbone, options.pretrained)
            feature_dim = convolutional_map(backbone, options.image_size, options.last_stride)[0]
            statistics = backbone.pretrained_cfg
        super().__init__(options, trained_on, statistics)
        self.backbone, self.head = backbone, nn.Sequential()
        if options.head == "fcbn":
            self.head.extend([nn.Linear(feature_dim, options.width, bias=False), nn.BatchNorm1d(options.width)])
            feature_dim = options.width
        self.output_shapes = {"embedding": OutputShape(feature_dim)}
        self.register_buffer("centres", torch.zeros(trained_on.identities, feature_dim))

    def encode(self, batch: Batch) -> Outputs:
        if isinstance(self.backbone, OSNet):
            pooled = self.backbone.encode(batch)["embedding"]
        else:
            pooled = average_pool(self.backbone.forward_features(batch.images))
        for layer in self.head:
            pooled = layer(pooled).float()
        return {"embedding": pooled}

    def adapt_to_dataset(self, dataset: DatasetInfo) -> None:
        self.centres = self.centres.new_zeros(dataset.identities, self.num_features)
        super().adapt_to_dataset(dataset)

    def fold(self) -> None:
        if not isinstance(self.backbone, OSNet):  # OSNet's units fold themselves, which avoids importing timm
            fold_batch_norms(self.backbone)
