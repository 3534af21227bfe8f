"""Dual-Path. Zheng et al., "Dual-Path Convolutional Image-Text Embeddings with Instance Loss", ACM TOMM 2020.

Departures from the paper and the authors' code (see docs/text.md):

- Word vectors start at random unless `model.word_vectors` names a file. A word without a vector is kept, not dropped.
- The per-tensor learning rates are condensed to four.
"""

from collections.abc import Sequence
from typing import Any

import torch
from pydantic import NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn.functional import dropout, normalize, pad

from reidzoo.core.batch import Batch, Outputs, OutputShape
from reidzoo.core.model import ImageSize
from reidzoo.core.options import Fraction
from reidzoo.core.registry import MODELS
from reidzoo.core.samples import DatasetInfo
from reidzoo.models.backbones import compute_output_dim, fold_batch_norms, timm_backbone
from reidzoo.models.text import PADDING, TextModel, TextOptions


class DualPathOptions(TextOptions):
    """The options of `model=dual_path`."""

    backbone: str = "resnet50.tv_in1k"
    image_size: ImageSize = (224, 224)
    width: PositiveInt = 2048  # the embedding's dimension
    text_width: PositiveInt = 256  # the channel count of the text CNN's first stage; each later stage doubles it
    text_depth: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] = (2, 3, 5)  # blocks after each stage's first
    dropout: Fraction = 0.8
    position_shift: bool = True  # in training, shift each caption by a random offset within its padding
    shift_test: bool = True  # at test time, sum a caption's embeddings over all offsets instead of using offset 0

    @model_validator(mode="before")
    @classmethod
    def _set_default_word_lr_factor(cls, values: Any) -> Any:
        return {"word_lr_factor": 0.01, **values} if values.get("word_vectors") else values

    def list_initialization_departures(self) -> list[str]:
        return super().list_initialization_departures() + ([] if self.word_vectors else ["no word vectors"])


class TextBlock(nn.Module):
    """A residual bottleneck block along a sentence, on `[captions, channels, 1, positions]`."""

    def __init__(self, in_channels: int, inner_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            *_create_conv_layers(in_channels, inner_channels),
            nn.ReLU(),
            nn.ZeroPad2d((1, 0, 0, 0)),
            *_create_conv_layers(inner_channels, inner_channels, 2, stride),
            nn.ReLU(),
            *_create_conv_layers(inner_channels, out_channels),
        )
        is_identity = in_channels == out_channels and stride == 1
        self.shortcut = nn.Sequential(
            *([] if is_identity else _create_conv_layers(in_channels, out_channels, 1, stride))
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.residual(x) + self.shortcut(x)).relu()


@MODELS.register("dual_path", DualPathOptions)
class DualPath(TextModel):
    """An image CNN and a text CNN with a shared embedding space.

    The outputs are `embedding` and, for the classifier, `dropped` (after ReLU and dropout), both `[rows, width]`. A
    batch of both images and captions also has the cosine `scores`, `[1, captions, images]`.
    """

    supports_cuda_graph = True
    options: DualPathOptions

    def __init__(self, options: DualPathOptions, trained_on: DatasetInfo) -> None:
        super().__init__(options, trained_on, timm_backbone(options.backbone, options.pretrained))
        embedding_dim = options.width
        self.image_head = nn.Sequential(
            *_create_projection_layers(compute_output_dim(self.backbone, options.image_size), embedding_dim),
            nn.ReLU(),
            *_create_projection_layers(embedding_dim, embedding_dim),
        )
        # This batch norm's bias replaces the paper's bias on the word embedding.
        self.text_cnn, in_channels = nn.Sequential(nn.BatchNorm2d(options.word_width)), options.word_width
        for stage, block_count in enumerate((*options.text_depth, 0)):
            out_channels = options.text_width << stage
            inner_channels = out_channels if stage else out_channels // 2
            self.text_cnn.append(TextBlock(in_channels, inner_channels, out_channels, 2 if stage in (1, 2) else 1))
            self.text_cnn.extend(TextBlock(out_channels, out_channels // 4, out_channels) for _ in range(block_count))
            in_channels = out_channels
        self.text_head = nn.Sequential(*_create_projection_layers(in_channels, embedding_dim))
        self.output_shapes = dict.fromkeys(("embedding", "dropped", "scores"), OutputShape(embedding_dim))

    def convert_words_to_ids(self, words: Sequence[str]) -> list[int]:
        """Unknown words are dropped."""
        return super().convert_words_to_ids([word for word in words if word in self.vocabulary])

    def encode(self, batch: Batch) -> Outputs:
        outputs = super().encode(batch)
        return outputs if "dropped" in outputs else self._build_outputs(outputs["embedding"])

    def encode_images(self, batch: Batch) -> Outputs:
        return {"embedding": self.image_head(self.backbone(batch.images)).float()}

    def encode_captions(self, tokens: Tensor) -> Outputs:
        device = self.words.weight.device
        offset_counts = (tokens[:, 1:] == PADDING).sum(1) + 1  # a caption without words counts as one word long
        if self.options.position_shift and self.training:
            tokens, offset_counts = (tensor.to(device, non_blocking=True) for tensor in (tokens, offset_counts))
            tokens = shift_tokens(tokens, (torch.rand(len(tokens), device=device) * offset_counts).long())
        elif self.options.position_shift and self.options.shift_test:
            is_valid = torch.arange(self.options.max_words, device=tokens.device) < offset_counts[:, None]
            caption_indices, offsets = is_valid.nonzero().unbind(1)
            # Row 0 is zeros, which the invalid offsets select.
            embeddings = pad(self._embed_tokens(shift_tokens(tokens[caption_indices], offsets)), (0, 0, 1, 0))
            return {"embedding": embeddings[is_valid.flatten().long().cumsum(0).view_as(is_valid) * is_valid].sum(1)}
        return {"embedding": self._embed_tokens(tokens)}

    def compare(self, images: Outputs, captions: Outputs, batch: Batch) -> Outputs:
        embedding = torch.cat([images["embedding"], captions["embedding"]])
        image_units, caption_units = normalize(embedding.relu()).tensor_split([len(batch.images)])
        with torch.autocast("cuda" if embedding.is_cuda else "cpu", enabled=False):
            return self._build_outputs(embedding) | {"scores": (caption_units @ image_units.T)[None]}

    def fold(self) -> None:
        fold_batch_norms(self)

    def _build_outputs(self, embedding: Tensor) -> Outputs:
        return {"embedding": embedding, "dropped": dropout(embedding.relu(), self.options.dropout, self.training)}

    def _embed_tokens(self, tokens: Tensor) -> Tensor:
        word_embeddings = self.words(tokens.to(self.words.weight.device, non_blocking=True))
        return self.text_head(self.text_cnn(word_embeddings[:, None].permute(0, 3, 1, 2)).amax((2, 3))).float()


def shift_tokens(tokens: Tensor, offsets: Tensor) -> Tensor:
    """Rotate each row of `tokens`, `[captions, max_words]`, to the right by its entry of `offsets`, `[captions]`."""
    indices = torch.arange(tokens.shape[1], device=tokens.device)
    return tokens.gather(1, (indices - offsets[:, None]) % tokens.shape[1])


def _create_conv_layers(in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(in_channels, out_channels, (1, kernel_size), (1, stride), bias=False)
    return [conv, nn.BatchNorm2d(out_channels)]


def _create_projection_layers(in_features: int, out_features: int) -> list[nn.Module]:
    return [nn.Linear(in_features, out_features, bias=False), nn.BatchNorm1d(out_features)]
