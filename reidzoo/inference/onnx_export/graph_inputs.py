"""The input of an exported graph, images or tokens: its preprocessing, its metadata, and probe values."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from reidzoo.core.batch import Batch, Preprocessing, convert_pixels_to_float
from reidzoo.core.errors import ReidError
from reidzoo.core.model import IMAGENET_STATISTICS, ReidModel
from reidzoo.core.samples import Modality
from reidzoo.inference.graph import make_probe_images

_IDENTITY_STATISTICS = {"mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)}
# The normalization that each consumer applies before it calls the graph.
TARGET_STATISTICS = {"plain": _IDENTITY_STATISTICS, "ultralytics": _IDENTITY_STATISTICS, "boxmot": IMAGENET_STATISTICS}


class ImageInput:
    """`[batch, 3, height, width]` float32 images, with the normalization of `target` and the order `channels`."""

    name = "images"

    def __init__(self, model: ReidModel, modality: Modality, target: str, channels: str) -> None:
        self._model_preprocessing, self._modality, self._is_bgr = model.preprocessing, modality, channels == "bgr"
        size, interpolation = model.preprocessing.size, model.preprocessing.interpolation
        self._target_preprocessing = Preprocessing(size, interpolation, **TARGET_STATISTICS[target])
        self.metadata: dict[str, Any] = {"layout": "NCHW", "channels": channels, "range": [0, 1]}
        self.metadata |= vars(self._target_preprocessing)

    def preprocess(self, images: Tensor) -> Tensor:
        """Undo the consumer's normalization and channel order, and apply the model's."""
        mean, std = self._target_preprocessing.get_statistics(images.device)
        images = images * std + mean
        return self._model_preprocessing.normalize(images[:, [2, 1, 0]] if self._is_bgr else images)

    def make_probe(self, count: int) -> tuple[Tensor, Batch]:
        """Return the same `count` images as the graph's input and as the torch model's."""
        images = convert_pixels_to_float(make_probe_images(count, self._model_preprocessing.size))
        graph_input = self._target_preprocessing.normalize(images.flip(1) if self._is_bgr else images).contiguous()
        return graph_input, Batch.from_images(self._model_preprocessing.normalize(images), self._modality)


class TokenInput:
    """`[batch, length]` token indices. The metadata has the vocabulary."""

    name = "tokens"
    preprocess = staticmethod(torch.clone)

    def __init__(self, model: ReidModel) -> None:
        self._model, self._words = model, [word for word, _ in model.trained_on.words if model.has_word(word)]
        if not self._words:
            raise ReidError(f"this {model.name} has no vocabulary. Export weights that were trained on captions.")
        tokens = model.tokenize(self._words)
        vocabulary = dict(zip(self._words, tokens[:, 0].tolist(), strict=True))
        self.metadata = {"length": tokens.shape[1], "padding": 0, "vocabulary": vocabulary}

    def make_probe(self, count: int) -> tuple[Tensor, Batch]:
        """Return the same `count` random sentences as the graph's input and as the torch model's."""
        generator = np.random.default_rng(count)
        sentences = [" ".join(generator.choice(self._words, generator.integers(1, 20))) for _ in range(count)]
        tokens = self._model.tokenize(sentences)
        return tokens, Batch.from_captions(tokens, tokens.device)
