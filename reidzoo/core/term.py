"""`LossTerm`, the base class that connects a loss to a recipe and to the trainer."""

from collections.abc import Mapping

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from reidzoo.core.batch import Batch, Outputs, OutputShape
from reidzoo.core.errors import ReidError, make_unknown_name_error
from reidzoo.core.options import Options
from reidzoo.core.samples import DatasetInfo, Modality

Diagnostics = dict[str, Tensor]  # scalars for the log, by name
TermResult = Tensor | tuple[Tensor, Diagnostics]


class TermOptions(Options):
    """The options of every loss term. Subclass it to add more.

    Attributes:
        input: The name of the model output that the term reads.
        weight: The factor on the term's value in the total loss.
    """

    input: str = "embedding"
    weight: NonNegativeFloat = 1.0


class LossTerm(nn.Module):
    """Maps a model's float32 outputs and the batch's labels to a scalar. Its parameters train with the model.

    Args:
        options: The term's options.
        shapes: The model's `output_shapes`.
        info: The training set's description, with its number of `identities`.

    Attributes:
        width: The feature dimension of one head of the input.
        shares: Each head's weight, `[heads]`.
        supports_cuda_graph: Set it on the registered class if every batch runs the same operators with the same
            shapes and scalars, without synchronizing the GPU. Subclasses do not inherit it.
        pairs_with: Set it if a batch must be visible rows followed by as many rows of this modality, with the same
            identities in the same order. The trainer then rejects a sampler without the same value.

    Example:
        ```python
        @LOSSES.register("norm", TermOptions)
        class NormTerm(LossTerm):
            def forward(self, outputs, batch):
                return self.heads(outputs).norm(dim=2).mean(1) @ self.shares
        ```
    """

    shares: Tensor
    supports_cuda_graph = False
    pairs_with: Modality | None = None

    def __init__(self, options: TermOptions, shapes: Mapping[str, OutputShape], info: DatasetInfo) -> None:
        super().__init__()
        if options.input not in shapes:
            raise make_unknown_name_error("model output", options.input, shapes)
        self.options, self.input = options, options.input
        self.width = shapes[self.input].width
        self.register_buffer("shares", torch.tensor(shapes[self.input].shares), persistent=False)

    def heads(self, outputs: Outputs) -> Tensor:
        """Return this term's input as `[heads, batch, width]`."""
        output = outputs[self.input]
        if output.shape[1:].numel() != len(self.shares) * self.width:  # reshaping would merge or split rows
            raise ReidError(
                f"the model output '{self.input}' has shape {list(output.shape)}, but its OutputShape declares "
                f"{len(self.shares)} x {self.width} values per row. Correct the model's output_shapes."
            )
        return output.reshape(-1, len(self.shares), self.width).transpose(0, 1)

    def forward(self, outputs: Outputs, batch: Batch) -> TermResult:
        """Return the unweighted scalar loss, or `(loss, diagnostics)` with named scalar tensors for the log.

        Leave the diagnostics on the device: `.item()` would synchronize a GPU.
        """
        raise NotImplementedError
