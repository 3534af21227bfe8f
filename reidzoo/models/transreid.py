"""TransReID. He et al., "TransReID: Transformer-based Object Re-Identification", ICCV 2021.

Departures from the authors' code:

- Test images are resized bicubically, as in training, not bilinearly.
- A VeRi-776 image without a viewpoint label is kept, with the embedding of its camera alone.
"""

import torch
from pydantic import PositiveInt
from torch import Tensor

from reidzoo.core.batch import Batch, Outputs
from reidzoo.core.errors import ReidError
from reidzoo.core.registry import MODELS
from reidzoo.core.samples import VIEWPOINT, Dataset, DatasetInfo
from reidzoo.models.transformer import TransformerOptions
from reidzoo.models.vit import ViT

GROUP_COUNT = 4


class TransReidOptions(TransformerOptions):
    """The options of `model=transreid`."""

    stride: PositiveInt | None = 12
    sie: bool = True
    jpm: bool = True  # the jigsaw patch module, which adds four local features
    rearrange: bool = True  # shift and shuffle the patches before grouping them
    shift: PositiveInt = 5


def compute_jigsaw_groups(patch_count: int, shift: int, rearrange: bool = True) -> Tensor:
    """Return the patch indices of each local feature, `[4, patch_count // 4]`."""
    order = torch.arange(patch_count)
    if rearrange:
        order = order.roll(1 - shift)  # the authors' code shifts by `shift - 1`, and their weights depend on it
        if patch_count % 2:
            order = torch.cat([order, order[-2:-1]])
        order = order.view(2, -1).T.flatten()
    return order[: patch_count - patch_count % GROUP_COUNT].view(GROUP_COUNT, -1)


@MODELS.register("transreid", TransReidOptions)
class TransReid(ViT):
    """The ViT baseline with a camera embedding and local features from shuffled patches.

    Head 0 is the global feature, and heads 1 to 4 are the local ones.
    """

    supports_cuda_graph = True
    token_indices: Tensor  # [4, 1 + patch_count // 4]: the class token and the patches of each local feature

    def __init__(self, options: TransReidOptions, trained_on: DatasetInfo) -> None:
        head_weights = (0.5, *[0.5 / GROUP_COUNT] * GROUP_COUNT) if options.jpm else (1.0,)
        super().__init__(options, trained_on, head_weights=head_weights)
        self.local_head = self.backbone.copy_head() if options.jpm else None
        if self.backbone.patch_count < GROUP_COUNT:
            raise ReidError(f"transreid needs {GROUP_COUNT} patches or more. Raise model.image_size.")
        patch_indices = compute_jigsaw_groups(self.backbone.patch_count, options.shift, options.rearrange)
        token_indices = torch.cat([patch_indices.new_zeros(GROUP_COUNT, 1), 1 + patch_indices], dim=1)
        self.register_buffer("token_indices", token_indices, persistent=False)

    def list_data_departures(self, dataset: Dataset) -> list[str]:
        needs_viewpoints = self.uses_cameras and dataset.name in ("veri776", "vehicleid")
        return ["no viewpoint labels"] if needs_viewpoints and VIEWPOINT not in dataset.test.extras else []

    def encode(self, batch: Batch) -> Outputs:
        tokens, _ = self.backbone(batch)
        global_features = self.backbone.head(tokens)
        if self.local_head is None:
            return self.build_outputs(global_features)
        sequences = tokens[:, self.token_indices].flatten(0, 1)
        local_features = self.local_head(sequences).view(-1, GROUP_COUNT, tokens.shape[2])
        embedding = torch.cat([global_features, local_features / GROUP_COUNT], dim=1).flatten(1)
        return self.build_outputs(torch.cat([global_features, local_features], dim=1)) | {"embedding": embedding}
