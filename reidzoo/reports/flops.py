"""Counting the floating-point operations of a model's forward pass on one image."""

import json
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from reidzoo.core.batch import Batch
from reidzoo.core.samples import KEYPOINTS, POSE, DatasetInfo
from reidzoo.zoo.build import create_model, disable_pretraining


def count_gigaflops(model: dict[str, Any]) -> float | None:
    """Count the GFLOPs of the `model` node's matrix products and convolutions, or None if it cannot be built.

    A multiply-add counts as two operations.
    """
    return _count_from_json(json.dumps(model, sort_keys=True))


@cache
def _count_from_json(node: str) -> float | None:
    try:
        with torch.device("meta"):  # allocates no weights
            model = create_model(disable_pretraining(json.loads(node)), DatasetInfo())
        images, pose = (
            torch.zeros(1, 3, *model.preprocessing.size, device="meta"),
            torch.zeros(1, KEYPOINTS, 3, device="meta"),
        )
        with FlopCounterMode(display=False) as counter:
            model.requires_grad_(False)(replace(Batch.from_images(images), extras={POSE: pose}))
    except (ValueError, RuntimeError):  # a plugin that is not installed, or that reads a tensor's values
        return None
    return counter.get_total_flops() / 1e9
