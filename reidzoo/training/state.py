"""The contents of a run's `state.safetensors`: everything that it needs to resume exactly where it stopped."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from reidzoo.core.errors import ReidError
from reidzoo.runtime.tensor_files import read_tensors, write_tensors
from reidzoo.training.optimizer_state import flatten_optimizer_state, load_optimizer_state
from reidzoo.training.stages import PlannedStage

FORMAT = 1


@dataclass
class Position:
    """The progress of a run. The field names are keys in the state file.

    Attributes:
        stage: The index of the current stage.
        epoch: The completed epochs of that stage.
        batch: The completed steps of the current epoch.
        stage_step: The completed steps of the stage.
        step: The completed steps of the run.
        is_validation_pending: Whether the validation after this step was interrupted.
    """

    stage: int = 0
    epoch: int = 0
    batch: int = 0
    stage_step: int = 0
    step: int = 0
    is_validation_pending: bool = False

    def advance_step(self) -> None:
        """Count one completed step."""
        self.batch += 1
        self.stage_step += 1
        self.step += 1


def collect_modules(model: nn.Module, stages: Sequence[PlannedStage]) -> nn.ModuleList:
    """Return the model, and the loss terms and samplers of every stage. Their order determines the stored keys."""
    samplers = (stage.sampler for stage in stages if isinstance(stage.sampler, nn.Module))
    return nn.ModuleList([model, *(stage.objective for stage in stages), *samplers])


def collect_state_tensors(
    modules: nn.Module,
    networks: Mapping[str, nn.Module],
    optimizer: Optimizer,
    labels: np.ndarray | None,
    device: torch.device,
) -> dict[str, Tensor]:
    """Return `TrainingState.tensors`.

    Args:
        modules: The result of `collect_modules`.
        networks: The auxiliary networks of the current stage.
        optimizer: The optimizer of the current stage.
        labels: The identities that a callback assigned to the training rows, if any.
        device: The device whose random state is saved, along with the CPU's.
    """
    tensors = modules.state_dict(prefix="modules.")
    for name, network in networks.items():
        tensors |= network.state_dict(prefix=f"networks.{name}.")
    tensors |= {f"optimizer.{key}": value for key, value in flatten_optimizer_state(optimizer).items()}
    if labels is not None:
        tensors["labels"] = torch.from_numpy(labels)
    tensors["random.cpu"] = torch.get_rng_state()
    if device.type == "cuda":
        tensors["random.cuda"] = torch.cuda.get_rng_state(device)
    return tensors


@dataclass(frozen=True)
class TrainingState:
    """A resumable checkpoint. It repeats the model's weights, so that it does not depend on a second file.

    Attributes:
        position: The progress of the run.
        data: The fingerprint of the training table.
        scaler: The state_dict of the loss scaler.
        tensors: The result of `collect_state_tensors`.
        trained_before: The model's attribute of that name.
        content: The content digest of the training table. Release 0.5.0 stored none.
        has_optimizer_state: False after `drop_optimizer_state`.
    """

    position: Position
    data: str
    scaler: dict[str, Any]
    tensors: dict[str, Tensor] = field(repr=False)
    trained_before: tuple[str | None, ...] = ()
    content: str | None = None
    has_optimizer_state: bool = True

    def save(self, path: Path) -> None:
        """Write the state to `path` atomically."""
        description = {
            "position": asdict(self.position),
            "data": self.data,
            "scaler": self.scaler,
            "trained_before": self.trained_before,
            "content": self.content,
            "has_optimizer_state": self.has_optimizer_state,
        }
        write_tensors(path, self.tensors, FORMAT, description)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a state that `save` wrote."""
        tensors, description = read_tensors(path, FORMAT)
        return cls(
            Position(**description["position"]),
            description["data"],
            description["scaler"],
            tensors,
            tuple(description.get("trained_before", ())),
            description.get("content"),
            description.get("has_optimizer_state", True),
        )

    def get_labels(self) -> np.ndarray | None:
        """Return the identities that a callback assigned to the training rows, if any."""
        return self.tensors["labels"].numpy().copy() if "labels" in self.tensors else None

    def restore_modules(self, modules: nn.Module) -> None:
        """Load the tensors of the model, the loss terms and the samplers."""
        modules.load_state_dict(self._select_tensors("modules."))

    def restore_networks(self, networks: Mapping[str, nn.Module]) -> None:
        """Load the tensors of each stored auxiliary network. Raise `ReidError` if `networks` has no match for one."""
        for name in {key.partition(".")[0] for key in self._select_tensors("networks.")}:
            try:
                networks[name].load_state_dict(self._select_tensors(f"networks.{name}."))
            except (KeyError, RuntimeError):
                raise ReidError(
                    f"a callback added the network '{name}' to this run, and no callback has added one with the same "
                    "tensors. Pass the original callback, with train(resume=..., callbacks=[...])."
                ) from None

    def restore_optimizer(self, optimizer: Optimizer, scaler: torch.amp.GradScaler) -> None:
        """Load the state of the optimizer and the loss scaler."""
        load_optimizer_state(optimizer, self._select_tensors("optimizer."))
        if self.scaler:
            scaler.load_state_dict(self.scaler)

    def restore_random_state(self, device: torch.device) -> None:
        """Set the state of the random generators of the CPU and of `device`."""
        torch.set_rng_state(self.tensors["random.cpu"].clone())
        if device.type == "cuda" and "random.cuda" in self.tensors:
            torch.cuda.set_rng_state(self.tensors["random.cuda"].clone(), device)

    def _select_tensors(self, prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): value for name, value in self.tensors.items() if name.startswith(prefix)}


def drop_optimizer_state(path: Path) -> None:
    """Rewrite a finished run's state file without the optimizer's tensors. The run can still be evaluated again."""
    if (state := TrainingState.read(path)).has_optimizer_state:
        tensors = {name: value for name, value in state.tensors.items() if not name.startswith("optimizer.")}
        replace(state, tensors=tensors, has_optimizer_state=False).save(path)
