"""AGW, the visible-infrared baseline.

Ye et al., "Deep Learning for Person Re-identification: A Survey and Outlook", TPAMI 2021.

Departures from the authors' code (see docs/parity.md):

- The BNNeck's scale starts at 1, not at N(1, 0.01^2).
- Training reports the last epoch, not the one with the best test rank-1.
"""

from pydantic import PositiveInt
from torch import Tensor, nn

from reidzoo.core.batch import Batch, Outputs, OutputShape
from reidzoo.core.model import ImageSize
from reidzoo.core.registry import MODELS
from reidzoo.core.samples import DatasetInfo
from reidzoo.models.necks import BNNeck, average_pool
from reidzoo.models.non_local import PositionAttention
from reidzoo.models.two_stems import TwoStemModel, TwoStemOptions

NON_LOCAL_BLOCK_COUNTS = (0, 2, 3, 0)  # by stage: a non-local block follows each of this many last residual blocks


class AgwOptions(TwoStemOptions):
    """The options of `model=agw`."""

    image_size: ImageSize = (288, 144)
    non_local: bool = True
    nl_channels: PositiveInt = 1  # the non-local blocks' inner channel count, as in the authors' code
    gem: bool = True  # generalized-mean pooling instead of average pooling


def compute_generalized_mean(maps: Tensor) -> Tensor:
    """Pool `[batch, channels, height, width]` to `[batch, channels]` with the cubic mean."""
    return (average_pool(maps.float().pow(3)) + 1e-12).pow(1 / 3)


@MODELS.register("agw", AgwOptions)
class Agw(TwoStemModel):
    """A two-stem ResNet with non-local blocks, generalized-mean pooling and a BNNeck.

    The outputs are `[batch, channels]`: `features` before the neck, and `neck` and `embedding` after it.
    """

    supports_cuda_graph = True
    options: AgwOptions

    def __init__(self, options: AgwOptions, trained_on: DatasetInfo) -> None:
        super().__init__(options, trained_on)
        self.non_local = nn.ModuleDict()
        for index, stage in enumerate(self.stages if options.non_local else ()):
            channel_count = self.map_shapes[index + 1][0]
            for name, _ in [*stage.named_children()][::-1][: NON_LOCAL_BLOCK_COUNTS[index]]:
                self.non_local[f"{index}_{name}"] = PositionAttention(channel_count, channel_count, options.nl_channels)
        feature_dim = self.map_shapes[-1][0]
        self.neck = BNNeck(feature_dim)
        self.output_shapes = dict.fromkeys(("features", "neck", "embedding"), OutputShape(feature_dim))

    def encode(self, batch: Batch) -> Outputs:
        x = self.stem(batch)
        for index, stage in enumerate(self.stages):
            for name, block in stage.named_children():
                x = block(x)
                if f"{index}_{name}" in self.non_local:
                    x = self.non_local[f"{index}_{name}"](x)
        features = compute_generalized_mean(x) if self.options.gem else average_pool(x)
        neck = self.neck(features)
        return {"features": features, "neck": neck, "embedding": neck}
