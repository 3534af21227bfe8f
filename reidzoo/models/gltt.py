"""GLTT, the Global and Local Token Transformer: our reconstruction, as the paper's equations were not available to us.

Its text specifies several class tokens, the element-wise product of the attention of all blocks but the last, and local
features from the patches that this product selects.

Our choices (see docs/models.md):

- The class tokens are copies of the pretrained one, with noise.
- Attention is averaged over heads, and the product has no gradient.
- Each class token selects the top 25% of the patches, and all tokens share one copy of the last block.
- Retrieval concatenates all global and local features from before the neck.
"""

from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from reidzoo.core.batch import Batch, Outputs, OutputShape
from reidzoo.core.registry import MODELS
from reidzoo.core.samples import DatasetInfo
from reidzoo.models.transformer import TransformerOptions
from reidzoo.models.vit import ViT

Fusion = Literal["mul", "avg", "max"]
TokenInit = Literal["noise", "dcformer"]
_LAYER_SLICES = {"all": slice(None), "last": slice(-1, None), "all_but_last": slice(-1)}


class GlttOptions(TransformerOptions):
    """The options of `model=gltt`."""

    stride: PositiveInt | None = 12
    sie: bool = True
    tokens: Annotated[int, Field(ge=1, le=64)] = 3  # the number of class tokens
    token_init: TokenInit = "noise"
    token_noise: PositiveFloat = 0.5  # the standard deviation for token_init=noise
    ltt: bool = True  # add a local feature per class token
    fuse: Fusion = "mul"  # how the blocks' attention maps are combined
    layers: Literal["all", "last", "all_but_last"] = "all"  # whose attention, among the blocks before the final one
    keep: Annotated[float, Field(gt=0, le=1)] = 0.25  # the fraction of patches that each class token selects


def compute_patch_scores(attention: Tensor, fuse: Fusion) -> Tensor:
    """Reduce `attention`, `[blocks, ...]`, over the blocks. "mul" sums logarithms, since the product underflows."""
    if fuse == "mul":
        return attention.clamp(min=1e-12).log().sum(0)
    return attention.mean(0) if fuse == "avg" else attention.amax(0)


@MODELS.register("gltt", GlttOptions)
class Gltt(ViT):
    """Several class tokens, each with a global feature and a local one from the patches that it attends to.

    Besides the outputs of `ViT` it has `class_tokens`, `[batch, global or local, tokens, dim]`, and the indices of
    the selected `patches`, `[batch, tokens, selected_patch_count]`.
    """

    supports_cuda_graph = True
    options: GlttOptions

    def __init__(self, options: GlttOptions, trained_on: DatasetInfo) -> None:
        head_count = options.tokens * (2 if options.ltt else 1)
        token_noise = options.token_noise if options.token_init == "noise" else None
        super().__init__(options, trained_on, options.tokens, (1 / head_count,) * head_count, token_noise)
        self.local_head = self.backbone.copy_head() if options.ltt else None
        self.selected_patch_count = max(1, int(options.keep * self.backbone.patch_count))
        self.output_shapes["class_tokens"] = OutputShape(self.backbone.embedding_dim)

    def encode(self, batch: Batch) -> Outputs:
        token_count, dim = self.options.tokens, self.backbone.embedding_dim
        tokens, attentions = self.backbone(batch, return_attention=self.local_head is not None)
        features, selection = self.backbone.head(tokens, token_count), {}
        if self.local_head is not None:
            attention = torch.stack(attentions[_LAYER_SLICES[self.options.layers]])
            scores = compute_patch_scores(attention, self.options.fuse)
            selection["patches"] = patch_indices = scores.topk(self.selected_patch_count).indices
            class_indices = torch.arange(token_count, device=tokens.device).expand(tokens.shape[0], token_count)
            indices = torch.cat([class_indices[..., None], token_count + patch_indices], dim=2).flatten(1)
            sequences = tokens.gather(1, indices[..., None].expand(-1, -1, dim))
            local_features = self.local_head(sequences.view(-1, 1 + self.selected_patch_count, dim))
            features = torch.cat([features, local_features.view_as(features)], dim=1)
        return self.build_outputs(features) | selection | {"class_tokens": features.unflatten(1, (-1, token_count))}

    def maps(self, batch: Batch) -> dict[str, Tensor]:
        """Return the attention map, and a mask of each class token's selected patches."""
        maps = super().maps(batch)
        if self.local_head is not None:
            for index, patch_indices in enumerate(self.encode(batch)["patches"].unbind(1)):
                mask = torch.zeros_like(maps["attention"]).flatten(1).scatter(1, patch_indices, 1)
                maps[f"token {index + 1}'s patches"] = mask.view_as(maps["attention"])
        return maps
