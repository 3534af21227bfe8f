"""The argument of every callback hook: what a callback can read about a run, and what it can request."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.optim import Optimizer

from reidzoo.config.schema import Config
from reidzoo.core.arrays import convert_to_array
from reidzoo.core.errors import ReidError
from reidzoo.core.model import ReidModel
from reidzoo.core.samples import UNKNOWN, Modality, SampleTable
from reidzoo.evaluation.metrics import Metrics


@dataclass(eq=False, repr=False, slots=True)
class CallbackState:
    """The state of a training run. The trainer updates one instance, so copy any value that you want to keep.

    Only `losses`, `loss` and `extract_features` use the GPU. Assigning to an attribute does not affect training.

    Attributes:
        model: The model that is trained.
        config: The run's resolved settings.
        table: The training samples, with the labels of the dataset.
        output_directory: The run directory. Write to it only where `rank` is 0.
        rank: The index of this process. Under `torchrun`, every process calls the hooks.
        world_size: The number of processes.
        is_resumed: Whether the run continues from a checkpoint.
        step: The completed steps of the run, over all stages.
        remaining_step_count: An estimate of the steps left in the run, as of the start of the epoch's steps.
        stage: The name of the current stage.
        epoch: The index of the current epoch within the stage, from 0.
        epoch_count: The number of epochs in the stage.
        optimizer: The optimizer of the stage, or None in `on_train_start`.
        learning_rate: The scheduled value of `optimizer.lr` in the last step.
        images_per_second: The throughput of the current epoch, as of the last `on_log`.
        scalars: In `on_log`, the values to log, by name.
        split: The split of the latest evaluation, "validation" or "test", or None.
        metrics: The result of that evaluation under the main protocol, or None.
        exception: In `on_exception`, what ended the run.

    Example:
        ```python
        class StopAtLowLoss:
            def on_train_epoch_end(self, state):
                print(state.stage, state.epoch, state.losses)
                if state.loss < 0.5:
                    state.request_stop()
        ```
    """

    model: ReidModel
    config: Config
    table: SampleTable
    output_directory: Path
    rank: int
    world_size: int
    is_resumed: bool
    step: int
    _encode_table: Callable[[], Tensor]
    remaining_step_count: int = 0
    stage: str = ""
    epoch: int = 0
    epoch_count: int = 0
    optimizer: Optimizer | None = None
    learning_rate: float = 0.0
    images_per_second: float = 0.0
    scalars: Mapping[str, float] = field(default_factory=dict)
    split: Literal["validation", "test"] | None = None
    metrics: Metrics | None = None
    exception: BaseException | None = None
    # Shared with the trainer.
    _hook_name: str = ""
    _last_losses: tuple[Sequence[str], Tensor] | None = None
    _is_stop_requested: bool = False
    _requested_labels: np.ndarray | None = None
    _requested_networks: dict[str, nn.Module] = field(default_factory=dict)

    @property
    def losses(self) -> dict[str, float]:
        """The weighted value of each loss term in the last step, by name. Reading it synchronizes the GPU."""
        if self._last_losses is None:
            return {}
        names, values = self._last_losses
        return dict(zip(names, values.tolist(), strict=True))

    @property
    def loss(self) -> float:
        """The sum of `losses`, or NaN before the first step."""
        return sum(losses.values()) if (losses := self.losses) else float("nan")

    def request_stop(self) -> None:
        """End training before the next step, skipping any later stages. A request from one process stops all.

        The run is saved and evaluated as usual, `train` returns its metrics, and `resume=` can continue it.
        """
        self._is_stop_requested = True

    def extract_features(self) -> Tensor:
        """Return `[len(table), embedding_dim]` unit-length embeddings of the training rows, without augmentation.

        This is a pass over the training set. Under `torchrun`, every process must call it.
        """
        return normalize(self._encode_table())

    def relabel(self, identities: ArrayLike | Tensor) -> None:
        """Train with new identity labels from this epoch on. Call it in `on_train_epoch_start`.

        The sampler starts anew, as does each loss term that is sized by the identity count, such as a classifier,
        with its optimizer state. The labels are saved with the checkpoints. The call has no effect on a rank other
        than 0, or in an epoch that was resumed partway, which keeps its saved labels.

        Args:
            identities: `[len(table)]` integers, which need not be consecutive. A row with -1 is not trained on.

        Example:
            ```python
            class Cluster:
                def on_train_epoch_start(self, state):
                    features = state.extract_features().cpu().numpy()
                    state.relabel(DBSCAN(eps=0.5).fit_predict(features))
            ```
        """
        self._require_hook("relabel", "on_train_epoch_start")
        if len(self.table.find_rows(Modality.TEXT)):
            raise ReidError("state.relabel needs a training set of images only, and this one has captions.")
        labels = np.asarray(convert_to_array(identities))
        if labels.shape != (len(self.table),) or labels.dtype.kind not in "iu":
            raise ReidError(
                f"state.relabel needs one integer for each of the {len(self.table)} rows of state.table, got "
                f"{labels.dtype} values of shape {list(labels.shape)}. Use -1 for a row that is not trained on."
            )
        labels = labels.astype(np.int64)
        if labels.min() < UNKNOWN:
            raise ReidError(f"state.relabel got the label {labels.min()}. Use 0 or more, or -1 to drop a row.")
        if (identity_count := len(np.unique(labels[labels != UNKNOWN]))) < 2:
            raise ReidError(f"state.relabel needs at least 2 identities other than -1, got {identity_count}.")
        self._requested_labels = labels

    def add_network(self, name: str, network: nn.Module) -> None:
        """Run an auxiliary network, such as a teacher, on each batch of this stage. Call it in `on_stage_start`.

        The network runs in eval mode without gradients, and loss terms find its outputs under `"NAME.OUTPUT"`.
        It is saved with the run's resumable state, and never in the model's file.

        Args:
            name: The prefix of its outputs, without dots.
            network: Maps a `Batch`, whose images are sized and normalized for `model`, to a dict of `[batch, ...]`
                tensors. It is moved to the training device.

        Example:
            ```python
            class AddTeacher:
                def on_stage_start(self, state):
                    state.add_network("teacher", build_model(weights="runs/large"))  # outputs["teacher.embedding"]
            ```
        """
        self._require_hook("add_network", "on_stage_start")
        if not name.isidentifier() or name in self._requested_networks:
            raise ReidError(f"state.add_network needs a unique name of letters, digits and _, got {name!r}.")
        if not isinstance(network, nn.Module):
            raise ReidError(f"state.add_network needs a torch.nn.Module, got {type(network).__name__}.")
        if not set(network.modules()).isdisjoint(self.model.modules()):
            raise ReidError(f"the network '{name}' shares modules with state.model. Pass a copy.deepcopy of them.")
        self._requested_networks[name] = network

    def _require_hook(self, method_name: str, hook_name: str) -> None:
        if self._hook_name != hook_name:
            raise ReidError(f"state.{method_name} was called in {self._hook_name}. Call it in {hook_name}.")
