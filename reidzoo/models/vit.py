"""The ViT baseline of He et al., "TransReID: Transformer-based Object Re-Identification", ICCV 2021.

Departure from the authors' code: test images are resized bicubically, as in training, not bilinearly.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from reidzoo.core.batch import Batch, Outputs, OutputShape
from reidzoo.core.blocks import Layers
from reidzoo.core.model import ReidModel
from reidzoo.core.registry import MODELS
from reidzoo.core.samples import DatasetInfo
from reidzoo.models.necks import BNNeck
from reidzoo.models.transformer import ClassHead, Transformer, TransformerOptions


@MODELS.register("vit", TransformerOptions)
class ViT(ReidModel):
    """A vision transformer's class token and a BNNeck. Subclasses add heads.

    The outputs `features` and `neck` are `[batch, heads, dim]`, and `embedding` is `features` flattened.

    Args:
        options: The model's options.
        trained_on: The training set's description, whose cameras size the camera embedding.
        class_token_count: See `Transformer`.
        head_weights: Each head's weight in a loss.
        token_noise: See `Transformer`.
    """

    supports_cuda_graph = True

    def __init__(
        self,
        options: TransformerOptions,
        trained_on: DatasetInfo,
        class_token_count: int = 1,
        head_weights: tuple[float, ...] = (1.0,),
        token_noise: float | None = 0,
    ) -> None:
        backbone = Transformer(options, len(trained_on.cameras), class_token_count, token_noise)
        super().__init__(options, trained_on, backbone.statistics)
        self.backbone = backbone
        self.neck = BNNeck(backbone.embedding_dim, len(head_weights))
        self.uses_cameras = options.sie
        head_shape = OutputShape(backbone.embedding_dim, head_weights)
        self.output_shapes = {
            "features": head_shape,
            "neck": head_shape,
            "embedding": OutputShape(len(head_weights) * backbone.embedding_dim),
        }

    def encode(self, batch: Batch) -> Outputs:
        return self.build_outputs(self.backbone.head(self.backbone(batch)[0]))

    def build_outputs(self, features: Tensor) -> Outputs:
        """Return the named outputs for `features`, `[batch, heads, dim]`."""
        return {"features": features, "neck": self.neck(features), "embedding": features.flatten(1)}

    def list_layers(self) -> Layers:
        """The embeddings, each block, and every copy of the last block."""
        blocks = [list(block.parameters()) for block in self.backbone.blocks]
        heads = nn.ModuleList(module for module in self.modules() if isinstance(module, ClassHead))
        later_parameters = {*self.backbone.blocks.parameters(), *heads.parameters()}
        embeddings = [parameter for parameter in self.backbone.parameters() if parameter not in later_parameters]
        return [embeddings, *blocks, list(heads.parameters())]

    def maps(self, batch: Batch) -> dict[str, Tensor]:
        """Return the attention on each patch, averaged over the blocks and class tokens."""
        attention = torch.stack(self.backbone(batch, return_attention=True)[1]).mean((0, 2))
        return {"attention": attention.unflatten(1, self.backbone.grid)}

    def adapt_state(self, state: dict[str, Tensor], options: Mapping[str, Any]) -> dict[str, Tensor]:
        """Resample the position embedding to this model's grid."""
        if "image_size" not in options or (key := "backbone.positions") not in state:
            return state
        return state | {key: self.backbone.resample_positions(state[key], options["image_size"], options.get("stride"))}

    def adapt_to_dataset(self, dataset: DatasetInfo) -> None:
        """Keep the embedding of each known camera, and start every new camera from their mean."""
        if self.uses_cameras:
            cameras = self.backbone.cameras
            old_rows = (
                self.neck.weight.new_zeros(1, self.backbone.embedding_dim) if cameras is None else cameras.detach()
            )
            rows = [
                old_rows[index] if index >= 0 else old_rows.mean(0)
                for index in self.trained_on.find_camera_indices(dataset.name, dataset.cameras)
            ]
            self.backbone.cameras = nn.Parameter(torch.stack(rows)) if rows else None
            if not rows:  # preserve the offset that an unknown camera added to every token
                self.backbone.positions.data += self.backbone.sie_weight * old_rows.mean(0)
        super().adapt_to_dataset(dataset)
