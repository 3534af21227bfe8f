"""GLE (Global Learning Expansion): DEEN with global circular convolutions (GFA) and a transformer branch (in FDE).

The circular convolution is from ParC-Net (Zhang et al., ECCV 2022).

Our choices where the paper is silent (see docs/infrared.md):

- GFA is depthwise, in a residual branch that starts at zero, after each of DEEN's MFA blocks.
- FDE's transformer has pre-norm blocks that start as the identity, and a position embedding.
- All branches share one classifier. Triplets are mined among the convolutional branches, and separately in the
  transformer's.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from reidzoo.core.batch import OutputShape
from reidzoo.core.errors import ReidError
from reidzoo.core.options import Fraction
from reidzoo.core.registry import MODELS
from reidzoo.core.samples import DatasetInfo
from reidzoo.models.deen import DilatedBranches, ExpansionModel, ExpansionOptions
from reidzoo.models.non_local import create_zero_batch_norm
from reidzoo.models.transformer import TransformerBlock

POSITION_STD = 0.02
BLOCK_COUNT, HEAD_COUNT = 2, 4


class GleOptions(ExpansionOptions):
    """The options of `model=gle`."""

    mfa: bool = False  # the recipe sets true
    gfa: bool = True
    gfa_residual: bool = True  # false applies the operator directly, as the paper's formula does
    fde: bool = True
    id_share: Fraction = 0.6  # the paper's first lambda: the convolutional branches' weight in the identity loss
    triplet_share: Fraction = 0.6  # its second lambda: their weight in the triplet loss


class CircularConv(nn.Module):
    """A depthwise circular convolution whose kernel spans a whole line, with the position embedding `code`.

    It computes `y[c, ..., i] = sum(kernel[c, j] * (x + code)[c, ..., (i + j) % length] for j in range(length))`.
    """

    kernel_indices: Tensor

    def __init__(self, channel_count: int, length: int) -> None:
        super().__init__()
        self.code = nn.Parameter(nn.init.trunc_normal_(torch.empty(channel_count, length), std=POSITION_STD))
        self.kernel = nn.Parameter(torch.empty(channel_count, length).uniform_(-1, 1) * length**-0.5)
        indices = torch.arange(length)
        self.register_buffer("kernel_indices", (indices[:, None] - indices) % length, persistent=False)

    def forward(self, lines: Tensor) -> Tensor:
        """Multiply `lines`, `[channels, lines, length]`, by each channel's circulant matrix."""
        circulant = self.kernel[:, self.kernel_indices]
        return torch.baddbmm(self.code[:, None] @ circulant, lines, circulant)


class GlobalAggregation(nn.Module):
    """GFA: a circular convolution along the rows for half of the channels, and along the columns for the rest.

    Args:
        shape: The map's `(channels, height, width)`.
        residual: Whether to add the result to the input, through a batch norm that starts at zero.
    """

    def __init__(self, shape: tuple[int, ...], residual: bool = True) -> None:
        super().__init__()
        channel_count, height, width = self.shape = shape
        self.rows = CircularConv(channel_count // 2, width)
        self.columns = CircularConv(channel_count - channel_count // 2, height)
        self.norm = create_zero_batch_norm(channel_count) if residual else None

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:] != self.shape:
            raise ReidError("GFA's kernels are sized for model.image_size. Resize the images to it.")
        (channel_count, height, width), split = self.shape, len(self.rows.kernel)
        # With channels first, one batched product applies each channel's own matrix.
        planes = x.permute(0, 2, 3, 1).reshape(-1, channel_count).T.contiguous().view(channel_count, -1, height, width)
        horizontal = self.rows(planes[:split].flatten(1, 2))
        vertical = self.columns(planes[split:].transpose(-2, -1).flatten(1, 2))
        vertical = vertical.unflatten(1, (-1, width)).transpose(-2, -1)
        result = torch.cat([horizontal.flatten(1), vertical.flatten(1)]).T.contiguous()
        result = result.view(-1, height, width, channel_count).permute(0, 3, 1, 2)
        return result if self.norm is None else x + self.norm(result)


class TransformerBranch(nn.Module):
    """FDE's third branch: transformer blocks over the positions of a map of `shape`, `(channels, height, width)`."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        from timm.models.vision_transformer import Block

        super().__init__()
        channel_count, height, width = shape
        positions = torch.empty(height * width, channel_count)
        self.positions = nn.Parameter(nn.init.trunc_normal_(positions, std=POSITION_STD))
        self.blocks = nn.ModuleList(
            TransformerBlock(Block(channel_count, HEAD_COUNT, qkv_bias=True)) for _ in range(BLOCK_COUNT)
        )
        # Random residuals would dominate the pretrained map, and shift the batch statistics that all branches share.
        for name, parameter in self.blocks.named_parameters():
            if ".attn.proj." in name or ".mlp.fc2." in name:
                nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> list[Tensor]:
        tokens = x.permute(0, 2, 3, 1).flatten(1, 2) + self.positions  # OpenVINO 2026.5 miscompiles the reverse order
        for block in self.blocks:
            tokens = block(tokens)[0]
        return [tokens.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)]


@MODELS.register("gle", GleOptions)
class Gle(ExpansionModel):
    """A two-stem ResNet with global circular convolutions and three generated branches, the last a transformer."""

    supports_cuda_graph = True

    def __init__(self, options: GleOptions, trained_on: DatasetInfo) -> None:
        super().__init__(options, trained_on)
        shapes = self.map_shapes[1:-1]
        self.gfa.extend(GlobalAggregation(shape, options.gfa_residual) for shape in shapes if options.gfa)
        if options.fde:
            self.expansion.extend([DilatedBranches(shapes[-1][0]), TransformerBranch(shapes[-1])])

        def create_output_shape(cnn_weight: float) -> OutputShape:
            if not options.fde:
                return OutputShape(self.feature_dim)
            cnn_count = 1 + DilatedBranches.branch_count
            weights = (*[cnn_weight / cnn_count] * cnn_count, 1 - cnn_weight)
            return OutputShape(self.feature_dim, weights, sets=(cnn_count, 1))

        self.set_output_shapes(create_output_shape(options.triplet_share), create_output_shape(options.id_share))

    def adapt_state(self, state: dict[str, Tensor], options: Mapping[str, Any]) -> dict[str, Tensor]:
        """Reject another image size. It can have as many positions, so the tensors' shapes would not reveal it."""
        stored_size = list(options.get("image_size", self.preprocessing.size))
        if any(name.endswith(".positions") for name in state) and stored_size != list(self.preprocessing.size):
            raise ReidError(f"these GLE weights are sized for model.image_size={stored_size}. Remove that setting.")
        return state
