"""DC-Former. Li et al., "DC-Former: Diverse and Compact Transformer for Person Re-Identification", AAAI 2023.

Departures from the authors' code:

- The grayscale rectangle is applied after the other augmentations, not before them.
- The recipe has a batch of 64 at a learning rate of 0.008, for their 256 at 0.032 over four GPUs.
"""

from typing import Annotated, Literal

from pydantic import Field

from reidzoo.core.registry import MODELS
from reidzoo.models.gltt import Gltt, GlttOptions, TokenInit


class DcFormerOptions(GlttOptions):
    """The options of `model=dcformer`."""

    tokens: Annotated[int, Field(ge=1, le=64)] = 2
    token_init: TokenInit = "dcformer"
    ltt: Literal[False] = False


@MODELS.register("dcformer", DcFormerOptions)
class DcFormer(Gltt):
    """Several class tokens with a penalty on their cosine similarity: GLTT without local features."""

    supports_cuda_graph = True
