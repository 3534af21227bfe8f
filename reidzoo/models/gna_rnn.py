"""GNA-RNN. Li et al., "Person Search with Natural Language Description", CVPR 2017.

Our choices (see docs/text.md):

- A caption's negatives are the next three images of its batch, except any of its own identity.
- The recipe uses Adam, as the authors' code does; the paper says SGD.
"""

from dataclasses import replace
from typing import Literal

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import dropout

from reidzoo.core.batch import Batch, Outputs, OutputShape
from reidzoo.core.errors import ReidError
from reidzoo.core.model import Attention, ImageSize
from reidzoo.core.options import Fraction
from reidzoo.core.registry import MODELS
from reidzoo.core.samples import DatasetInfo
from reidzoo.models.backbones import compute_output_dim, fold_batch_norms, timm_backbone
from reidzoo.models.text import PADDING, PairModel, TextOptions
from reidzoo.runtime.matmul import compute_dot_products_any_size


class GnaOptions(TextOptions):
    """The options of `model=gna_rnn`."""

    backbone: str = "vgg16.tv_in1k"
    image_size: ImageSize = (256, 256)
    border: NonNegativeInt = 16  # pixels removed from each edge; after augment.crop this gives the paper's random crop
    max_words: PositiveInt = 50
    min_count: PositiveInt = 3
    word_width: PositiveInt = 512
    hidden: PositiveInt = 512  # the LSTM's hidden size
    units: PositiveInt = 512  # the number of visual units
    dropout: Fraction = 0.5
    negatives: PositiveInt = 3  # the number of other images that each caption is scored with in training
    gates: bool = True  # weight each word by a learned gate
    attention: bool = True  # false weights the visual units equally
    attn_layers: Literal[1, 2] = 2
    lstm_image: bool = True  # give the LSTM the image's features with each word


class PairLinear(nn.Linear):
    """A linear layer that runs for each (caption, image) pair. These dominate scoring, so it uses a faster matmul."""

    def forward(self, x: Tensor) -> Tensor:
        return compute_dot_products_any_size(x.flatten(0, -2), self.weight, self.bias).unflatten(0, x.shape[:-1])


@MODELS.register("gna_rnn", GnaOptions)
class GnaRnn(PairModel):
    """An LSTM reads a caption together with an image, and each word attends to the image's visual units.

    In training, `scores` is `[captions, 1 + negatives]`, where column k scores caption i with image i + k.
    """

    options: GnaOptions
    retrieval_outputs = ("units", "context", "tokens", "length")
    autocasts_scorer = True
    block = (4, 256)

    def __init__(self, options: GnaOptions, trained_on: DatasetInfo) -> None:
        super().__init__(options, trained_on, timm_backbone(options.backbone, options.pretrained))
        cropped_size = [length - 2 * options.border for length in options.image_size]
        if min(cropped_size) < 16:
            raise ReidError(f"model.border={options.border} leaves {cropped_size} of the image. Lower it to leave 16.")
        feature_dim, hidden_dim = compute_output_dim(self.backbone, cropped_size), options.hidden
        self.units, self.context = (
            nn.Sequential(
                nn.Linear(feature_dim, hidden_dim), nn.BatchNorm1d(hidden_dim), nn.ReLU(), nn.Linear(hidden_dim, dim)
            )
            for dim in (options.units, hidden_dim)
        )
        # The LSTM's weights are split in three, so that only `from_state` runs for each pair.
        self.from_word = nn.Linear(options.word_width, 4 * hidden_dim)
        self.from_image = nn.Linear(hidden_dim, 4 * hidden_dim, bias=False)
        self.from_state = PairLinear(hidden_dim, 4 * hidden_dim, bias=False)
        first_layer = [PairLinear(hidden_dim, hidden_dim), nn.ReLU(inplace=True)] * (options.attn_layers - 1)
        self.attention = nn.Sequential(*first_layer, PairLinear(hidden_dim, options.units), nn.Softmax(-1))
        self.gate = nn.Linear(hidden_dim, 1)
        self.output_shapes = {"features": OutputShape(feature_dim), "scores": OutputShape(1 + options.negatives)}
        self.variant = "" if options.lstm_image else "not GNA-RNN: its LSTM does not see the image"

    def encode_images(self, batch: Batch) -> Outputs:
        border = self.options.border
        features = self.backbone(batch.images[..., border : -border or None, border : -border or None])
        return {"features": features, "units": self.units(features), "context": self.context(features)}

    def encode_captions(self, tokens: Tensor) -> Outputs:
        tokens = tokens.to(self.words.weight.device, non_blocking=True)
        return {"tokens": tokens, "length": (tokens != PADDING).sum(1)}

    def compare(self, images: Outputs, captions: Outputs, batch: Batch) -> Outputs:
        assert batch.tokens is not None
        units, context = (
            torch.stack([images[name].roll(-offset, 0) for offset in range(1 + self.options.negatives)], dim=1)
            for name in ("units", "context")
        )
        return images | captions | {"scores": (self.compute_unit_weights(batch.tokens, context) * units).sum(2)}

    def pair_scores(self, captions: Outputs, images: Outputs) -> Tensor:
        unit_weights = self.compute_unit_weights(captions["tokens"].long().cpu(), images["context"][None])
        return (unit_weights * images["units"]).sum(2)

    def compute_unit_weights(self, tokens: Tensor, context: Tensor) -> Tensor:
        """Run the LSTM, and return the sum over the words of gate times attention, `[captions, images, units]`.

        Args:
            tokens: Token ids on the CPU, `[captions, max_words]`.
            context: The images' input to the LSTM, `[captions or 1, images, hidden]`.
        """
        lengths, order = (tokens != PADDING).sum(1).sort(descending=True, stable=True)
        tokens, order = (
            tensor.to(context.device, non_blocking=True) for tensor in (tokens[order, : int(lengths[0])], order)
        )
        word_inputs = self.from_word(self.words(tokens))[:, :, None].unbind(1)
        context = context[order] if len(context) > 1 else context
        image_inputs = self.from_image(context if self.options.lstm_image else 0 * context[:, :1])

        hidden_dim, unit_count, state, cell, finished = self.options.hidden, self.options.units, None, None, []
        total = context.new_zeros(len(tokens), image_inputs.shape[1], unit_count, dtype=torch.float32)
        for step, word_input in enumerate(word_inputs):
            active_count = int((lengths > step).sum())  # the captions are sorted, so the finished ones are last
            inputs = word_input[:active_count] + image_inputs[:active_count]
            inputs = inputs if state is None else inputs.add_(self.from_state(state[:active_count]))
            input_gate, forget_gate, output_gate = inputs[..., : 3 * hidden_dim].sigmoid().chunk(3, dim=2)
            update = input_gate * inputs[..., 3 * hidden_dim :].tanh()
            cell = update if cell is None else update.addcmul_(forget_gate, cell[:active_count])
            state = output_gate * cell.tanh()

            output = dropout(state, self.options.dropout, self.training)
            weights = self.attention(output) if self.options.attention else output.new_full((1,), 1 / unit_count)
            finished += [total[active_count:]] * (active_count < len(total))
            total = total[:active_count] + (self.gate(output).sigmoid() * weights if self.options.gates else weights)
        return torch.cat([total, *finished[::-1]])[order.argsort()]

    def compute_attention(self, caption: str, batch: Batch) -> Attention:
        """Return each word's gate. The attention itself is over visual units, which have no position in the image."""
        attention, gates = super().compute_attention(caption, batch), []
        with self.gate.register_forward_hook(lambda layer, inputs, logit: gates.append(logit.sigmoid().item())):
            self.compute_unit_weights(self.tokenize([caption]), self.encode_images(batch)["context"][None])
        word_weights = gates if self.options.gates else [1.0] * len(attention.words)
        return replace(attention, word_weights=word_weights, word_weight_label="Word gate")

    def fold(self) -> None:
        fold_batch_norms(self.backbone)
