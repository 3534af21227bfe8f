"""One training step, split into host work (`prepare_step`) and device work (`run_step`).

`run_step` reads only tensors and never synchronizes, so a GPU can replay it as one CUDA graph.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from reidzoo.core.batch import Batch, Outputs
from reidzoo.core.errors import ReidError
from reidzoo.core.model import ReidModel
from reidzoo.core.term import Diagnostics
from reidzoo.loading.augment import Augmentation
from reidzoo.loading.loader import BatchInputs, DecodedBatch, Loader
from reidzoo.runtime.cuda_graph import GraphedFunction
from reidzoo.runtime.devices import Runtime
from reidzoo.training.optimization import set_learning_rates
from reidzoo.training.recomputation import recompute_blocks
from reidzoo.training.sharding import drop_unshardable_rows, encode_shard, select_shard
from reidzoo.training.stages import PlannedStage

log = logging.getLogger(__name__)

_FEATURE_OUTPUTS = ("features", "embedding")  # the first that a model has is checked for collapse


class ForwardPass(nn.Module):
    """The model and the loss terms of `stage` as one module, which can be compiled or wrapped for distribution.

    The stage's auxiliary networks run too, without gradients. They are not submodules.
    """

    def __init__(self, model: ReidModel, stage: PlannedStage, runtime: Runtime) -> None:
        super().__init__()
        self.model, self.objective, self.networks, self.runtime = model, stage.objective, stage.networks, runtime

    def forward(self, batch: Batch) -> tuple[Tensor, Outputs, Diagnostics]:
        """Return the `[term_count]` weighted losses, the detached outputs, and the terms' diagnostics."""
        with self.runtime.autocast():
            outputs = self._encode_batch(self.model, batch)
        for network_name, network in self.networks.items():
            # Autocast is entered again, because its cache must not mix weight copies with and without gradients.
            with torch.no_grad(), self.runtime.autocast():
                for name, value in self._encode_batch(network, batch).items():
                    outputs[f"{network_name}.{name}"] = value
        diagnostics: Diagnostics = {}
        losses = torch.stack(self.objective(outputs, batch.global_batch or batch, diagnostics))
        return losses, {name: value.detach() for name, value in outputs.items()}, diagnostics

    def _encode_batch(self, network: nn.Module, batch: Batch) -> Outputs:
        world = self.runtime.world
        outputs = network(batch) if world.size == 1 else encode_shard(network, batch, world)
        if not isinstance(outputs, Mapping):
            raise ReidError(
                f"{type(network).__name__} must return a dict of tensors, got a {type(outputs).__name__}. "
                'Return {"embedding": features}.'
            )
        return dict(outputs)


@dataclass(frozen=True)
class StepResult:
    """The outputs of one step, on the device.

    Attributes:
        losses: `[term_count]`, the weighted value of each loss term.
        diagnostics: The terms' scalars for the log, by "TERM/NAME".
        features: The features that are checked for collapse, if the model has any.
        outputs: All outputs of the model, if the sampler has an `on_step` hook.
        batch: The global batch, in the same case.
    """

    losses: Tensor
    diagnostics: Diagnostics = field(default_factory=dict)
    features: Tensor | None = None
    outputs: Outputs | None = None
    batch: Batch | None = None


@dataclass(frozen=True)
class StepMode:
    """How a step is accelerated.

    Attributes:
        use_compiler: Whether to compile the forward pass with `torch.compile`.
        use_cuda_graph: Whether to replay `run_step` as a CUDA graph, after warming up on real steps.
    """

    use_compiler: bool = False
    use_cuda_graph: bool = False


class TrainingStep:
    """The optimizer update of one stage. Build it again when the stage or the labels change.

    Args:
        model: The model to train.
        stage: Its loss terms, sampler and schedule.
        optimizer: The optimizer of `model` and the loss terms.
        scaler: The loss scaler, which is enabled in fp16 only.
        loader: The loader of the training table.
        augmentations: Applied in order to each batch.
        runtime: The device, precision and processes.
        mode: Whether to compile and to capture.
        recomputed_blocks: The modules of `model` whose activations are recomputed in the backward pass.
    """

    learning_rate = 0.0  # the scheduled value of `optimizer.lr`

    def __init__(
        self,
        model: ReidModel,
        stage: PlannedStage,
        optimizer: Optimizer,
        scaler: torch.amp.GradScaler,
        loader: Loader,
        augmentations: Sequence[Augmentation],
        runtime: Runtime,
        mode: StepMode,
        recomputed_blocks: Sequence[nn.Module] = (),
    ) -> None:
        self.stage, self.optimizer, self.scaler = stage, optimizer, scaler
        self.loader, self.augmentations, self.world = loader, augmentations, runtime.world
        self.sampler_hook, self.recomputed_blocks = getattr(stage.sampler, "on_step", None), recomputed_blocks
        self.forward_pass = ForwardPass(model, stage, runtime)
        self._compute_losses: Callable[[Batch], tuple[Tensor, Outputs, Diagnostics]] = self.forward_pass
        if runtime.world.size > 1:
            self._compute_losses = nn.parallel.DistributedDataParallel(self.forward_pass, find_unused_parameters=True)
        if mode.use_compiler:
            log.info("Compiling the training step. Set train.compile=false to skip this.")
            torch.compiler.reset()  # or the ninth model of a sweep would exceed the recompile limit and run eagerly
            self._compute_losses = torch.compile(self.forward_pass, dynamic=False)
        self.graphed_step = GraphedFunction(self.run_step, runtime.device) if mode.use_cuda_graph else None

    def __call__(self, decoded_batch: DecodedBatch, progress: float) -> StepResult:
        """Train on one batch. The arguments are those of `prepare_step`."""
        result = (self.graphed_step or self.run_step)(self.prepare_step(decoded_batch, progress))
        if self.sampler_hook:  # outside the graph
            self.sampler_hook(result.outputs, result.batch)
        return result

    def decode_batches(self, plan: Sequence[np.ndarray], batch_indices: range) -> Iterator[DecodedBatch]:
        """Decode this process's shard of each of the `batch_indices` of the sampler's `plan`."""
        prefetch = not self.sampler_hook  # such a sampler cannot choose a batch until the previous step has finished
        batches = (np.asarray(plan[index]) for index in batch_indices)
        if self.world.size == 1:
            return self.loader.decode_batches(batches, prefetch)
        batches = (drop_unshardable_rows(rows, self.loader.table.modality, self.world) for rows in batches)
        return self.loader.decode_batches(batches, prefetch, partial(select_shard, world=self.world))

    def prepare_step(self, decoded_batch: DecodedBatch, progress: float) -> BatchInputs:
        """Set the learning rates for `progress`, the completed fraction of the stage, and upload the batch."""
        recipe = self.stage.recipe
        self.learning_rate = set_learning_rates(self.optimizer, recipe.schedule, progress, recipe.epochs)
        return self.loader.upload_batch(decoded_batch)

    def run_step(self, inputs: BatchInputs) -> StepResult:
        """Gather and augment the batch, then run the forward pass, the backward pass and the optimizer."""
        batch = self.loader.assemble_batch(inputs, self.augmentations)
        with recompute_blocks(self.recomputed_blocks, self.world):
            losses, outputs, diagnostics = self._compute_losses(batch)
        self.scaler.scale(losses.sum()).backward()
        self._clip_gradients()
        if losses.is_cuda:
            # Fused optimizers run the same kernels either way, but torch requires this flag during a capture, and
            # warns about it outside one.
            for group in self.optimizer.param_groups:
                group["capturable"] = torch.cuda.is_current_stream_capturing()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        features = next((outputs[name] for name in _FEATURE_OUTPUTS if name in outputs), None)
        if self.sampler_hook:
            return StepResult(losses.detach(), diagnostics, features, outputs, batch.global_batch or batch)
        return StepResult(losses.detach(), diagnostics, features)

    def _clip_gradients(self) -> None:
        options = self.stage.recipe.optimizer
        if options.clip or options.clip_norm:
            self.scaler.unscale_(self.optimizer)
        if options.clip:
            nn.utils.clip_grad_value_(self.forward_pass.parameters(), options.clip, foreach=True)
        if options.clip_norm:
            nn.utils.clip_grad_norm_(self.forward_pass.parameters(), options.clip_norm, foreach=True)
