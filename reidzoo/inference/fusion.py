"""Fuse a model's layers for inference, such as batch normalization into the convolution before it."""

import torch

from reidzoo.core.model import ReidModel


def fuse_modules(model: ReidModel) -> ReidModel:
    """Call `fold()` on every module that defines it, in place. The model can then be neither trained nor saved."""
    for module in reversed(list(model.eval().modules())):  # children before their parents
        if callable(fold := getattr(module, "fold", None)):
            fold()
    model.is_fused = True
    return model.to(memory_format=torch.channels_last)
