"""DEEN: a visible-infrared model with multistage feature aggregation (MFA) and diverse embedding expansion (DEE).

Zhang and Wang, "Diverse Embedding Expansion Network and Low-Light Cross-Modality Benchmark for Visible-Infrared
Person Re-identification", CVPR 2023.

Departures from the authors' code (see docs/parity.md):

- The BNNeck's scale starts at 1, not at N(1, 0.01^2).
- The grayscale augmentation does not round pixels to integers.
- Training reports the last epoch, not the one with the best test rank-1.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, normalize

from reidzoo.core.batch import Batch, Outputs, OutputShape
from reidzoo.core.errors import ReidError
from reidzoo.core.options import Fraction
from reidzoo.core.registry import MODELS
from reidzoo.core.samples import DatasetInfo
from reidzoo.models.necks import BNNeck, average_pool
from reidzoo.models.non_local import ChannelAttention, PositionAttention
from reidzoo.models.two_stems import TwoStemModel, TwoStemOptions

DILATIONS = (1, 2, 3)


class ExpansionOptions(TwoStemOptions):
    """The options of an `ExpansionModel`."""

    mfa: bool = True
    short_trunk: bool = False  # end the ResNet at its third stage
    dropout: Fraction = 0.01  # on the branches' maps
    neck_share: Fraction = 0.5  # the weight in a score of the features after the neck; those before it get the rest


class DeenOptions(ExpansionOptions):
    """The options of `model=deen`."""

    dee: bool = True


class MultistageAggregation(nn.Module):
    """MFA: a stage's output attends to the stage's input, across channels and then across positions.

    Args:
        output_shape: The `(channels, height, width)` of the stage's output.
        input_shape: Those of its input.
    """

    def __init__(self, output_shape: tuple[int, ...], input_shape: tuple[int, ...]) -> None:
        super().__init__()
        channel_count, source_channels = output_shape[0], input_shape[0]
        if any(height * width % 2 for _, height, width in (output_shape, input_shape)):
            raise ReidError("MFA needs maps with an even number of positions. Use an image height that 32 divides.")
        self.channels = ChannelAttention(channel_count, source_channels, source_channels)
        self.positions = PositionAttention(channel_count, source_channels, source_channels // 2, chunk_count=2)

    def forward(self, x: Tensor, source: Tensor) -> Tensor:
        return self.positions(self.channels(x, source), source)


class DilatedBranches(nn.Module):
    """DEE: generates two maps with the shape of its input. The branches' convolutions of equal dilation run as one."""

    branch_count = 2

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        inner_channels = channel_count // 4
        self.dilated = nn.ModuleList(
            nn.Conv2d(
                channel_count, self.branch_count * inner_channels, 3, padding=dilation, dilation=dilation, bias=False
            )
            for dilation in DILATIONS
        )
        self.outputs = nn.ModuleList(nn.Conv2d(inner_channels, channel_count, 1) for _ in range(self.branch_count))
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)

    def forward(self, x: Tensor) -> list[Tensor]:
        first, *others = (conv(x) for conv in self.dilated)
        hidden = (sum(others, first) / len(DILATIONS)).relu().chunk(self.branch_count, dim=1)
        return [conv(maps) for conv, maps in zip(self.outputs, hidden, strict=True)]


class ExpansionModel(TwoStemModel):
    """Before the last stage, it expands each image into several branches, which share that stage and the neck.

    The outputs `features` and `neck` are `[batch, branches, feature_dim]`. The dot product of two `embedding`s is the
    paper's score. A subclass fills `expansion` and optionally `gfa`, then calls `set_output_shapes`.
    """

    options: ExpansionOptions

    def __init__(self, options: ExpansionOptions, trained_on: DatasetInfo) -> None:
        super().__init__(options, trained_on, stages=3 if options.short_trunk else 4)
        self.mfa = nn.ModuleList(
            MultistageAggregation(output_shape, input_shape)
            for input_shape, output_shape in pairwise(self.map_shapes[:-1])
            if options.mfa
        )
        self.gfa = nn.ModuleList()  # an optional module after each stage but the last
        self.expansion = nn.ModuleList()  # each returns a list of generated maps
        self.feature_dim = self.map_shapes[-1][0]
        self.neck = BNNeck(self.feature_dim)

    def set_output_shapes(self, features: OutputShape, neck: OutputShape) -> None:
        """Declare the branches and their loss weights, before and after the neck."""
        embedding = OutputShape(2 * len(neck.shares) * self.feature_dim)
        self.output_shapes = {"features": features, "neck": neck, "embedding": embedding}

    def encode(self, batch: Batch) -> Outputs:
        x = self.stem(batch)
        for index, stage in enumerate(self.stages[:-1]):
            x = self.mfa[index](stage(x), x) if self.mfa else stage(x)
            x = self.gfa[index](x) if self.gfa else x
        if self.expansion:
            x = torch.cat([x, *(maps.to(x.dtype) for expand in self.expansion for maps in expand(x))])
            x = dropout(x, self.options.dropout, self.training)
        pooled = average_pool(self.stages[-1](x))
        branch_count = len(self.output_shapes["neck"].shares)
        features, neck = (
            rows.view(branch_count, -1, self.feature_dim).transpose(0, 1) for rows in (pooled, self.neck(pooled))
        )
        weights = 1 - self.options.neck_share, self.options.neck_share
        scaled = [
            normalize(part, dim=2) * (2 * weight) ** 0.5 for part, weight in zip((features, neck), weights, strict=True)
        ]
        return {"features": features, "neck": neck, "embedding": torch.cat(scaled, dim=1).flatten(1)}


@MODELS.register("deen", DeenOptions)
class Deen(ExpansionModel):
    """A two-stem ResNet with multistage feature aggregation and two generated branches."""

    supports_cuda_graph = True

    def __init__(self, options: DeenOptions, trained_on: DatasetInfo) -> None:
        super().__init__(options, trained_on)
        if options.dee:
            self.expansion.append(DilatedBranches(self.map_shapes[-2][0]))
        branch_count = 1 + options.dee * DilatedBranches.branch_count
        shape = OutputShape(self.feature_dim, (1 / branch_count,) * branch_count, sets=(branch_count,))
        self.set_output_shapes(shape, shape)
