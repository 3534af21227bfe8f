"""`Weights`: a model's tensors, with the description from which the model is rebuilt. torch is imported lazily."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reidzoo.core.errors import ReidError, format_items
from reidzoo.core.image_hashes import TrainingHashes
from reidzoo.core.plugins import PluginDescription
from reidzoo.core.samples import DatasetInfo

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Weights:
    """A checkpoint in memory.

    Attributes:
        model: The model's `name`, and the options that the checkpoint determines.
        state: The state dict, as tensors or arrays.
        trained_on: The dataset of the latest training run.
        hint: Ends the error message if the tensors do not fit the model.
        trained_before: The names of the datasets of earlier runs, earliest first.
        file: The checkpoint, beside which its metrics and calibration are stored. None for ImageNet weights.
        source: The value of `weights=`, for messages.
        training_hashes: The hashes of the training images, which a test must exclude.
        has_all_options: False if `model` may lack options, which the model's recipe then supplies.
        plugins: The plugin that defines the model, if any, for the error when it is missing. It is never imported.
    """

    model: dict[str, Any]
    state: Mapping[str, Any]
    trained_on: DatasetInfo = field(default_factory=DatasetInfo)
    hint: str = "Leave out model.* settings that change the architecture."
    trained_before: tuple[str | None, ...] = ()
    file: Path | None = None
    source: str = ""
    training_hashes: TrainingHashes = ()
    has_all_options: bool = True
    plugins: tuple[PluginDescription, ...] = ()

    def load_into(self, model: "nn.Module") -> None:
        """Copy the tensors into `model`. Raise `ReidError` if a key is missing or unexpected, or a shape differs."""
        import torch

        state = {name: torch.as_tensor(values) for name, values in self.state.items()}
        if adapt_state := getattr(model, "adapt_state", None):  # a backbone has none
            state = adapt_state(state, self.model)
        expected, actual = (
            {name: tuple(value.shape) for name, value in tensors.items() if not name.endswith("num_batches_tracked")}
            for tensors in (model.state_dict(), state)
        )
        mismatches = {
            "missing": [name for name in expected if name not in actual],
            "unexpected": [name for name in actual if name not in expected],
            "of another shape": [
                f"{name} is {actual[name]}, not {shape}"
                for name, shape in expected.items()
                if actual.get(name, shape) != shape
            ],
        }
        if errors := [
            f"{len(names)} {label} ({format_items(names, 2)})" for label, names in mismatches.items() if names
        ]:
            name = self.model["name"]
            raise ReidError(f"{self.source} does not fit {name}. Tensors: {'; '.join(errors)}. {self.hint}")
        model.load_state_dict(state, strict=False)  # only num_batches_tracked can be missing here
