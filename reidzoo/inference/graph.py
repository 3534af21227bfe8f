"""Trace a model's embedding into an ONNX graph, for compilation and for export."""

import warnings
from collections.abc import Callable, Mapping
from threading import RLock
from typing import BinaryIO

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from reidzoo.core.batch import Batch
from reidzoo.core.model import ReidModel
from reidzoo.core.samples import UNKNOWN, Modality

OPSET_VERSION = 17
OUTPUT_NAME = "output0"
_TRACING_LOCK = RLock()  # torch's exporter keeps its state in globals


class Embedder(nn.Module):
    """Wraps a model as a traceable function from one input tensor to `[batch, embedding_dim]`.

    Args:
        model: The model.
        modality: The modality of every input. For text, the input is token indices.
        preprocess: Converts the input to the model's normalized `[batch, 3, height, width]` images.
        unit_length: Whether to L2-normalize the embeddings.
    """

    def __init__(
        self, model: ReidModel, modality: Modality, preprocess: Callable[[Tensor], Tensor], unit_length: bool
    ) -> None:
        super().__init__()
        self.model, self.modality, self.preprocess, self.unit_length = model, modality, preprocess, unit_length
        self.eval()

    def forward(self, inputs: Tensor, camera: Tensor | None = None) -> Tensor:
        # Labels of length 1 broadcast over the batch, which keeps the batch size out of the graph.
        unknown, is_text = torch.tensor([UNKNOWN]), self.modality == Modality.TEXT
        images, tokens = (torch.empty(0, 3, 1, 1), inputs) if is_text else (self.preprocess(inputs), None)
        camera = unknown if camera is None else camera
        batch = Batch(images, unknown, unknown, camera, torch.tensor([self.modality]), tokens)
        embedding = self.model(batch)["embedding"]
        if not self.unit_length:
            return embedding
        return normalize(embedding).reshape(inputs.shape[0], self.model.num_features)  # declares the output's shape


def trace_to_onnx(embedder: Embedder, inputs: Mapping[str, Tensor], file: BinaryIO, dynamic_batch: bool) -> None:
    """Write the graph of `embedder` for the named example `inputs` to `file`. The caller must verify its outputs.

    This uses torch's tracing exporter, which takes one second where the dynamo exporter takes ten.
    """
    dynamic_axes = {name: {0: "batch"} for name in (*inputs, OUTPUT_NAME) if dynamic_batch}
    with _TRACING_LOCK, warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            embedder,
            tuple(inputs.values()),
            file,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=[OUTPUT_NAME],
            dynamic_axes=dynamic_axes,
            opset_version=OPSET_VERSION,
            dynamo=False,
        )


def make_probe_images(count: int, size: tuple[int, int]) -> Tensor:
    """Return `[count, height, width, 3]` uint8 color patches with noise. Pure noise would hide swapped channels."""
    generator = torch.Generator().manual_seed(count)
    patches = nn.functional.interpolate(torch.rand(count, 3, 6, 3, generator=generator), size, mode="bilinear")
    pixels = 235 * patches + 20 * torch.rand(patches.shape, generator=generator)
    return pixels.byte().permute(0, 2, 3, 1).contiguous()
