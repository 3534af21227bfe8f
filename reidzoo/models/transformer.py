"""The transformer backbone: a timm ViT with overlapping patches, several class tokens and a camera embedding."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.functional import interpolate, linear, scaled_dot_product_attention

from reidzoo.core.batch import Batch, Interpolation
from reidzoo.core.errors import ReidError
from reidzoo.core.model import ModelOptions
from reidzoo.core.options import Fraction
from reidzoo.models.backbones import timm_backbone

EMBEDDING_STD = 0.02


class TransformerOptions(ModelOptions):
    """The options of every model with a `Transformer` backbone."""

    backbone: str = "vit_base_patch16_224.orig_in21k_ft_in1k"
    interpolation: Interpolation = "bicubic"
    stride: PositiveInt | None = None  # between patches; None is the patch size
    drop_path: Fraction = 0.1
    sie: bool = False  # add a camera embedding (side information embedding) to every token
    sie_weight: float = 3.0


def run_block(
    block: Any, x: Tensor, query_count: int | None = None, attention_row_count: int = 0
) -> tuple[Tensor, Tensor | None]:
    """Run a timm transformer block.

    Args:
        block: The block.
        x: The tokens, `[batch, tokens, dim]`.
        query_count: Compute the output for this many leading tokens only. None computes it for all.
        attention_row_count: Also return the attention of this many leading tokens.

    Returns:
        The output tokens, and None or the attention averaged over heads, `[batch, attention_row_count, tokens]`.
    """
    attention, normalized = block.attn, block.norm1(x)
    if query_count is None:
        q, k, v = attention.qkv(normalized).chunk(3, dim=-1)
    else:
        x, dim = x[:, :query_count], attention.qkv.out_features // 3
        weights = attention.qkv.weight.split([dim, 2 * dim])
        biases = (None, None) if attention.qkv.bias is None else attention.qkv.bias.split([dim, 2 * dim])
        q = linear(normalized[:, :query_count], weights[0], biases[0])
        k, v = linear(normalized, weights[1], biases[1]).chunk(2, dim=-1)
    q, k, v = (part.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2) for part in (q, k, v))
    q, k = attention.q_norm(q), attention.k_norm(k)

    def compute_weights(q: Tensor, dtype: torch.dtype) -> Tensor:
        return ((q * attention.scale) @ k.transpose(2, 3)).softmax(-1, dtype=dtype)

    # On a CPU the fused kernel is several times slower, especially in the bf16 backward pass.
    attended = compute_weights(q, v.dtype) @ v if x.device.type == "cpu" else scaled_dot_product_attention(q, k, v)
    x = x + block.drop_path1(block.ls1(attention.proj(attention.norm(attended.transpose(1, 2).flatten(2)))))
    x = x + block.drop_path2(block.ls2(block.mlp(block.norm2(x))))
    with torch.no_grad():
        return x, compute_weights(q[:, :, :attention_row_count], torch.float32).mean(1) if attention_row_count else None


class TransformerBlock(nn.Module):
    """The layers of a timm transformer `block`, under their own names, computed by `run_block`."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        for name, layer in block.named_children():
            self.add_module(name, layer)

    def forward(self, x: Tensor, attention_row_count: int = 0) -> tuple[Tensor, Tensor | None]:
        """See `run_block`."""
        return run_block(self, x, attention_row_count=attention_row_count)


class ClassHead(nn.Module):
    """The last block and the final normalization, computed for the class tokens only."""

    def __init__(self, block: nn.Module, norm: nn.Module) -> None:
        super().__init__()
        self.block, self.norm = block, norm

    def forward(self, x: Tensor, class_token_count: int = 1) -> Tensor:
        """Map the tokens `x`, `[batch, tokens, dim]`, to float32 `[batch, class_token_count, dim]`."""
        return self.norm(run_block(self.block, x, class_token_count)[0]).float()


class Transformer(nn.Module):
    """A ViT whose `forward` runs every block except the last, which is `head`.

    Args:
        options: The model's options.
        camera_count: The number of rows of the camera embedding, if `options.sie` is set.
        class_token_count: The number of class tokens.
        token_noise: The standard deviation of the noise added to each copy of the pretrained class token. With None
            the copies are equal, and get new random position embeddings.
    """

    def __init__(
        self, options: TransformerOptions, camera_count: int, class_token_count: int = 1, token_noise: float | None = 0
    ) -> None:
        super().__init__()
        vit = _build_standard_vit(options)
        self.statistics, self.image_size = vit.pretrained_cfg, options.image_size
        self.embedding_dim, self.class_token_count = vit.embed_dim, class_token_count
        self.sie_weight = options.sie_weight
        self.patches = vit.patch_embed.proj
        patch_size = self.patches.kernel_size[0]
        stride = options.stride or patch_size
        self.patches.stride = (stride, stride)
        self.grid = self._compute_grid(options.image_size, stride)
        if min(self.grid) < 1:
            raise ReidError(f"model.image_size={list(options.image_size)} is smaller than a patch of {patch_size}.")

        positions = vit.pos_embed.detach()
        class_position = torch.zeros_like(positions[:, :1]) if vit.no_embed_class else positions[:, :1]
        patch_positions = self._resample_grid(positions[:, int(not vit.no_embed_class) :], vit.patch_embed.grid_size)
        if token_noise is None:
            tokens = vit.cls_token.detach().repeat(1, class_token_count, 1)
            token_positions = nn.init.trunc_normal_(torch.empty_like(tokens), std=EMBEDDING_STD)
        else:
            tokens = _repeat_with_noise(vit.cls_token.detach(), class_token_count, token_noise)
            token_positions = _repeat_with_noise(class_position, class_token_count, token_noise)
        self.class_token = nn.Parameter(tokens)
        self.positions = nn.Parameter(torch.cat([token_positions, patch_positions], dim=1))
        self.cameras: nn.Parameter | None = None
        if options.sie and camera_count:
            cameras = torch.empty(camera_count, self.embedding_dim)
            self.cameras = nn.Parameter(nn.init.trunc_normal_(cameras, std=EMBEDDING_STD))
        self.norm_pre = vit.norm_pre
        self.blocks = nn.ModuleList(map(TransformerBlock, vit.blocks[:-1]))
        self.head = ClassHead(vit.blocks[-1], vit.norm if isinstance(vit.fc_norm, nn.Identity) else vit.fc_norm)

    @property
    def patch_count(self) -> int:
        return self.grid[0] * self.grid[1]

    def forward(self, batch: Batch, return_attention: bool = False) -> tuple[Tensor, list[Tensor]]:
        """Return the tokens, `[batch, class tokens + patches, dim]`, and a list of attention maps.

        With `return_attention` the list has each block's `[batch, class tokens, patches]`. Otherwise it is empty.
        """
        patches = self.patches(batch.images)
        if patches.shape[2:] != self.grid:
            raise ReidError(
                f"the model's position embedding is for images of {list(self.image_size)}, got "
                f"{list(batch.images.shape[2:])}. Resize the images, or pass their image_size to build_model."
            )
        patches = patches.flatten(2).transpose(1, 2)
        x = torch.cat([self.class_token.expand(patches.shape[0], -1, -1), patches.float()], dim=1) + self.positions
        if self.cameras is not None:
            # An unknown camera is -1, which selects the appended mean row. Training never ran without any row.
            rows = torch.cat([self.cameras, self.cameras.mean(0, keepdim=True)])
            x = x + self.sie_weight * rows[batch.camera, None]
        x, attentions = self.norm_pre(x), []
        for block in self.blocks:
            x, attention = block(x, self.class_token_count if return_attention else 0)
            if attention is not None:
                attentions.append(attention[:, :, self.class_token_count :])
        return x, attentions

    def copy_head(self) -> ClassHead:
        """Return a copy of `head` with its own parameters."""
        return deepcopy(self.head)

    def resample_positions(self, positions: Tensor, image_size: Sequence[int], stride: int | None) -> Tensor:
        """Resample the position embedding of a transformer with this `image_size` and `stride` to this one's grid."""
        grid, token_count = self._compute_grid(image_size, stride), self.class_token_count
        if grid == self.grid or positions.shape[1] != token_count + grid[0] * grid[1]:  # loading reports a mismatch
            return positions
        return torch.cat([positions[:, :token_count], self._resample_grid(positions[:, token_count:], grid)], dim=1)

    def _compute_grid(self, image_size: Sequence[int], stride: int | None) -> tuple[int, ...]:
        patch_size = self.patches.kernel_size[0]
        return tuple((length - patch_size) // (stride or patch_size) + 1 for length in image_size)

    def _resample_grid(self, positions: Tensor, grid: Sequence[int]) -> Tensor:
        planes = positions.unflatten(1, grid).permute(0, 3, 1, 2)
        return interpolate(planes, self.grid, mode="bilinear").flatten(2).transpose(1, 2)


def _repeat_with_noise(token: Tensor, count: int, noise_std: float) -> Tensor:
    """Equal class tokens would get equal gradients and stay equal, so every copy after the first gets noise."""
    return torch.cat([token, token + noise_std * torch.randn(1, count - 1, token.shape[2])], dim=1)


def _build_standard_vit(options: TransformerOptions) -> Any:
    from timm.layers import Attention, PatchEmbed
    from timm.models.vision_transformer import Block, VisionTransformer

    try:
        vit = timm_backbone(options.backbone, options.pretrained, drop_path_rate=options.drop_path)
    except TypeError:  # every transformer accepts drop_path_rate
        vit = None
    if not (
        type(vit) is VisionTransformer
        and type(vit.patch_embed) is PatchEmbed
        and isinstance(vit.patch_embed.norm, nn.Identity)
        and vit.cls_token is not None
        and vit.reg_token is None
        and vit.pos_embed is not None
        and all(
            type(block) is Block and type(block.attn) is Attention and not getattr(block.attn, "gate", None)
            for block in vit.blocks
        )
    ):
        raise ReidError(
            f"{options.backbone} is not a standard vision transformer with one class token. "
            "Use one such as vit_small_patch16_224 or deit3_base_patch16_224, or choose a model for CNN backbones."
        )
    return vit
