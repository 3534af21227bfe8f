"""The base class of visible-infrared models: a ResNet with a separate stem for each modality and shared stages."""

from copy import deepcopy
from itertools import groupby
from typing import Literal

import torch
from torch import Tensor, nn

from reidzoo.core.batch import Batch, Interpolation
from reidzoo.core.blocks import Layers
from reidzoo.core.errors import ReidError
from reidzoo.core.model import ImageSize, ModelOptions, ReidModel
from reidzoo.core.samples import IMAGE_MODALITIES, DatasetInfo
from reidzoo.models.backbones import fold_batch_norms, remove_last_stride, timm_backbone


class TwoStemOptions(ModelOptions):
    """The options of a `TwoStemModel`.

    Attributes:
        backbone: The name of a timm ResNet.
        last_stride: The stride of its last stage.
    """

    backbone: str = "resnet50.tv_in1k"
    image_size: ImageSize = (384, 144)
    interpolation: Interpolation = "lanczos"
    last_stride: Literal[1, 2] = 1


class TwoStemModel(ReidModel):
    """A ResNet whose stem is duplicated for infrared images. A subclass's `encode` calls `stem`, then `stages`.

    Args:
        options: The model's options.
        trained_on: The training set's description.
        stages: The number of ResNet stages to keep.

    Attributes:
        stages: The shared stages.
        map_shapes: The `(channels, height, width)` after the stem and after each stage.

    Example:
        ```python
        def encode(self, batch):
            x = self.stem(batch)
            for stage in self.stages:
                x = stage(x)
            return {"embedding": x.mean((2, 3))}
        ```
    """

    modalities = frozenset(IMAGE_MODALITIES)
    splits_by_modality = True

    def __init__(self, options: TwoStemOptions, trained_on: DatasetInfo, stages: int = 4) -> None:
        resnet = timm_backbone(options.backbone, options.pretrained)
        super().__init__(options, trained_on, resnet.pretrained_cfg)
        if type(resnet).__name__ != "ResNet":
            raise ReidError(f"{options.backbone} is not one of timm's ResNets. Try model.backbone=resnet34.")
        if options.last_stride == 1:
            remove_last_stride(resnet, options.image_size)
        stem = nn.Sequential(resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool)
        self.stems = nn.ModuleList([stem, deepcopy(stem)])  # indexed by modality
        self.stages = nn.ModuleList([resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4][:stages])

        self.map_shapes: list[tuple[int, ...]] = []
        x = torch.zeros(1, 3, *options.image_size)
        with torch.no_grad():
            for module in (stem, *self.stages):
                x = module.eval()(x)
                self.map_shapes.append(tuple(x.shape[1:]))

    def stem(self, batch: Batch) -> Tensor:
        """Apply to each image the stem of its modality, and return `[batch, *map_shapes[0]]`."""
        runs = [(modality, len(list(rows))) for modality, rows in groupby(batch.modality.tolist())]
        if len(runs) == 1:  # without a split, an exported graph has no fixed batch size
            return self.stems[runs[0][0]](batch.images)
        chunks = batch.images.split([row_count for _, row_count in runs])
        return torch.cat([self.stems[modality](images) for (modality, _), images in zip(runs, chunks, strict=True)])

    def list_layers(self) -> Layers:
        """Both stems, then each residual block."""
        blocks = (block for stage in self.stages for block in stage.children())
        return [list(module.parameters()) for module in (self.stems, *blocks)]

    def fold(self) -> None:
        """Fuse the batch norms into their convolutions, for inference."""
        fold_batch_norms(self)
