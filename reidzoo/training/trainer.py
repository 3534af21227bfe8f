"""The training loop over stages, epochs and steps, with its validation, checkpoints and callbacks.

It is the same for every method, which supplies a model, a sampler, loss terms and stages.
"""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from reidzoo.config.schema import Config
from reidzoo.core.batch import EpochState
from reidzoo.core.errors import ReidError
from reidzoo.core.model import ReidModel
from reidzoo.core.samples import Dataset
from reidzoo.inference.encoding import build_loader, encode_rows
from reidzoo.inference.scoring import EvaluationResult
from reidzoo.loading.augment import build_augmentations
from reidzoo.loading.loader import DecodedBatch, Loader
from reidzoo.runtime.allocator import reuse_memory
from reidzoo.runtime.devices import Runtime, enforce_determinism
from reidzoo.training import acceleration
from reidzoo.training.averaging import WeightAverage
from reidzoo.training.callbacks.base import Callback, Hook, HookDispatcher, collect_hooks
from reidzoo.training.callbacks.loggers import build_loggers
from reidzoo.training.callbacks.state import CallbackState
from reidzoo.training.checkpoints import CheckpointWriter
from reidzoo.training.evaluation import RunEvaluator
from reidzoo.training.monitoring import LossMonitor
from reidzoo.training.optimization import build_optimizer
from reidzoo.training.optimizer_state import copy_optimizer_state
from reidzoo.training.recomputation import select_recomputed_blocks
from reidzoo.training.relabeling import TrainingRows, rebuild_stages
from reidzoo.training.stages import PlannedStage, plan_stages
from reidzoo.training.state import Position, TrainingState, collect_modules, collect_state_tensors
from reidzoo.training.step import StepResult, TrainingStep
from reidzoo.training.stopping import Aborted, StopController

log = logging.getLogger(__name__)

LOG_INTERVAL = 20  # in steps


class Trainer:
    """Trains a model through the stages of its recipe. The constructor validates the run and writes nothing.

    Args:
        config: The run's settings.
        model: The model, which is trained in place.
        dataset: Its `train` table is trained on. Its validation and test splits are optional.
        runtime: The device, precision and processes.
        resumed_state: The checkpoint to continue from.
        user_hooks: The user's callbacks, as returned by `collect_hooks`.

    Example:
        ```python
        trainer = Trainer(config, model, dataset, runtime)
        with trainer.open_run(output_directory):
            result = trainer.fit()
        ```
    """

    optimizer: Optimizer  # of the current stage
    training_step: TrainingStep

    def __init__(
        self,
        config: Config,
        model: ReidModel,
        dataset: Dataset,
        runtime: Runtime,
        resumed_state: TrainingState | None = None,
        user_hooks: dict[str, list[Hook]] | None = None,
    ) -> None:
        self.config, self.dataset, self.runtime, self.world = config, dataset, runtime, runtime.world
        self.model = model.to(runtime.device)
        self.stages = plan_stages(config, model, dataset, runtime)
        self.average = WeightAverage(model, config.train.ema_decay)
        self._recomputed_blocks = select_recomputed_blocks(model) if config.train.activation_checkpointing else []
        domain = dataset.trained_as or dataset.name
        self.loader = build_loader(model, dataset.train, domain, runtime, config.train.cache_gb * 2**30)
        self.augmentations = build_augmentations(config.augment, model.preprocessing)
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")
        self.max_steps = config.train.max_steps or sys.maxsize
        self.position = resumed_state.position if resumed_state else Position()
        self.rows = TrainingRows(dataset.train)
        self._fingerprint = dataset.train.compute_fingerprint(with_poses=True)
        self._content_digest = dataset.train.compute_content_digest()
        self._resumed_state, self._user_hooks = resumed_state, user_hooks or {}
        self._loggers: list[Callback] = []
        self.world.run_on_rank_zero(lambda: self._loggers.extend(build_loggers(config.train.loggers)))
        if resumed_state:
            self._restore_modules(resumed_state)

    @property
    def stage(self) -> PlannedStage:
        """The current stage."""
        return self.stages[self.position.stage]

    @property
    def is_finished(self) -> bool:
        """Whether the last stage is complete."""
        return self.stage is self.stages[-1] and self._is_stage_complete()

    @contextmanager
    def open_run(self, output_directory: Path) -> Iterator[None]:
        """Start the callbacks, and end them after the block, in which the caller runs `fit` and writes its result."""
        config, model, world, step = self.config, self.model, self.world, self.position.step
        is_resumed, encode_table = self._resumed_state is not None, partial(self._encode_table, self.loader)
        self.state = CallbackState(
            model, config, self.dataset.train, output_directory, world.rank, world.size, is_resumed, step, encode_table
        )
        self._update_stage_state()
        self._hooks = HookDispatcher(self.state, collect_hooks(self._loggers), self._user_hooks)
        self._checkpoints = CheckpointWriter(output_directory, config.train, model, self.loader, self.runtime, step)
        self._stop = StopController(world, self._hooks, self._checkpoints.is_overdue)
        self._evaluator = RunEvaluator(self.dataset, self.runtime, self._hooks, self._stop)
        with self._hooks.call_run_hooks():
            self._stop.poll_requests()
            if self._stop.must_abort:
                raise self._stop.make_abort_exception()
            yield

    @reuse_memory()
    def fit(self) -> EvaluationResult | None:
        """Train, and evaluate the last weights or the best on validation. Return None if there is no test split."""
        with enforce_determinism() if self.config.train.deterministic else nullcontext():
            with self._stop:
                is_aborted = True
                with suppress(Aborted):
                    self._run_stages()
                    is_aborted = False
                if is_aborted:
                    self._save_progress()
                    raise self._stop.make_abort_exception()
            self.average.copy_to(self.model)
            return self._evaluator.finalize_model(self._checkpoints)

    def train_batch(self, decoded_batch: DecodedBatch, progress: float) -> StepResult:
        """Run one optimizer step. `progress` is the completed fraction of the stage."""
        if self.world.size > 1:  # each process draws its own random numbers, which a resumed run reproduces
            seeds = np.random.SeedSequence([self.config.seed, self.position.step, self.world.rank])
            torch.manual_seed(int(seeds.generate_state(1)[0]))
        result = self.training_step(decoded_batch, progress)
        self.average.add_step(self.model, self.position.step + 1)  # outside the graph, as its factor changes
        return result

    def _run_stages(self) -> None:
        self._run_stage()
        while self.stage is not self.stages[-1] and not self._stop.must_stop:
            self.position = Position(stage=self.position.stage + 1, step=self.position.step)
            self._run_stage()
        if not self.is_finished:
            log.info("A callback stopped training at step %s.", self.position.step)
            if self.dataset.validation and self._evaluator.validated_step != self.position.step:
                self._run_validation()
            self._save_checkpoint()

    def _run_stage(self) -> None:
        with self.stage.freeze_parameters(), self.runtime.tune_convolutions():
            self._start_stage()
            if self.position.is_validation_pending:
                self._finish_epoch()
            while not (self._is_stage_complete() or self._stop.must_stop):
                self._call_epoch_start_hooks()
                if not self._stop.must_stop:
                    self._prepare_epoch()
                    self._run_epoch()
                    self._finish_epoch()

    def _start_stage(self) -> None:
        stage, resumed_state, self._resumed_state = self.stage, self._resumed_state, None
        options, previous_options = stage.recipe.optimizer, self.stages[self.position.stage - 1].recipe.optimizer
        can_keep_state = self.position.stage > 0 and not resumed_state and options.has_same_algorithm(previous_options)
        self._build_optimizer(keep_state=options.keep_state and can_keep_state)
        if resumed_state:
            resumed_state.restore_optimizer(self.optimizer, self.scaler)
            with self.average.substitute_weights(self.model):
                self._checkpoints.save_model()  # the process may have been killed between writing the two files
        self._update_stage_state()
        self._hooks.call_hooks("on_stage_start")
        self._stop.raise_if_aborted()
        networks, self.state._requested_networks = self.state._requested_networks, {}
        stage.networks.update({name: network.to(self.runtime.device) for name, network in networks.items()})
        if resumed_state:
            if networks or not self.is_finished:  # a finished run can be evaluated again without its callbacks
                resumed_state.restore_networks(networks)
            resumed_state.restore_random_state(self.runtime.device)
        self._build_training_step()

    def _call_epoch_start_hooks(self) -> None:
        self.state.epoch, device = self.position.epoch, self.runtime.device
        # In a resumed epoch the hooks run a second time, which must not advance the random generators.
        with torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=self.position.batch > 0):
            self._hooks.call_hooks("on_train_epoch_start")
        self._stop.raise_if_aborted()

    def _prepare_epoch(self) -> None:
        """Apply any new labels, then run the hooks of the sampler and the terms."""
        labels, self.state._requested_labels = self.world.run_on_rank_zero(lambda: self.state._requested_labels), None
        if labels is not None and self.position.batch == 0:
            try:
                self._apply_labels(labels)
            except ReidError as error:  # such as too few identities for a batch
                self._hooks.error = ReidError(f"the labels passed to state.relabel cannot be trained on: {error}")
                raise Aborted from None
            log.info("Relabeled: %s identities in %s rows.", self.rows.table.identity.max() + 1, len(self.rows.table))
            self._build_optimizer(keep_state=True)
            self._build_training_step()

        components = (self.stage.sampler, *self.stage.objective.terms)
        component_hooks = [component.on_epoch_start for component in components if hasattr(component, "on_epoch_start")]
        identity = torch.as_tensor(self.rows.table.identity, device=self.runtime.device)
        encode_table = partial(self._encode_table, self.rows.restrict_loader(self.loader))
        epoch_state = EpochState(self.stage.name, self.position.epoch, identity, encode_table)
        for hook in component_hooks:
            hook(epoch_state)
        # An epoch hook can change Python state that a graph has recorded as a constant.
        has_user_hooks = "on_train_epoch_start" in self._user_hooks or "on_train_epoch_end" in self._user_hooks
        if self.training_step.graphed_step and (component_hooks or has_user_hooks):
            self.training_step.graphed_step.invalidate_graphs()

    def _run_epoch(self) -> None:
        stage, position, state, stop = self.stage, self.position, self.state, self._stop
        plan = stage.sampler.epoch(np.random.default_rng([self.config.seed, position.stage, position.epoch]))
        if isinstance(plan, Iterator):  # the schedule needs the epoch's length
            plan = list(plan)
        batch_indices = range(position.batch, len(plan))[: self.max_steps - position.stage_step]
        state.remaining_step_count = sum(self._estimate_remaining_steps(len(plan)))
        stage.set_module_modes(self.model)
        start_time = time.perf_counter()
        for step_count, decoded_batch in enumerate(self.training_step.decode_batches(plan, batch_indices), start=1):
            result = self.train_batch(decoded_batch, (position.epoch + position.batch / len(plan)) / stage.epoch_count)
            self._loss_monitor.add_step(result)
            position.advance_step()
            state.step, state.learning_rate = position.step, self.training_step.learning_rate
            state._last_losses = stage.objective.names, result.losses
            self._hooks.call_hooks("on_train_batch_end")
            stop.poll_requests()
            is_last_batch = step_count == len(batch_indices)
            if position.batch % LOG_INTERVAL == 0 or is_last_batch or stop.must_leave_epoch or stop.must_save:
                means, diagnostics = (
                    self._loss_monitor.flush_means(position.step),
                    self._loss_monitor.flush_diagnostics(),
                )
                state.images_per_second = step_count * self.config.train.batch_size / (time.perf_counter() - start_time)
                term_scalars = {f"losses/{name}": mean for name, mean in means.items()}
                term_scalars |= {f"diagnostics/{name}": mean for name, mean in diagnostics.items()}
                self._hooks.log_scalars({"loss": sum(means.values()), "lr": state.learning_rate} | term_scalars)
                stop.poll_requests()
            if is_last_batch or stop.must_leave_epoch:
                break
            if stop.must_save:
                self._save_checkpoint()
            if not self.model.training:  # a callback has run it in eval mode
                stage.set_module_modes(self.model)
        if position.batch == len(plan):
            position.epoch, position.batch = position.epoch + 1, 0
        elif stop.must_abort and not self._is_stage_complete():
            raise Aborted

    def _finish_epoch(self) -> None:
        """Validate, run the hooks, save, and test, each if it is due."""
        position, interval = self.position, self.config.train.evaluate_every
        is_evaluation_due = position.batch == 0 and position.epoch % (interval or 1) == 0
        is_forced = self._is_stage_complete() or position.is_validation_pending
        if self.dataset.validation and (is_evaluation_due or is_forced):
            self._run_validation()
        self._hooks.call_hooks("on_train_epoch_end")
        self._stop.raise_if_aborted()
        if is_forced or self._stop.must_save or self._checkpoints.is_due(position.epoch):
            self._save_checkpoint()
        has_periodic_test = interval and self.dataset.has_test_split and not self.dataset.validation
        if has_periodic_test and is_evaluation_due and not self.is_finished:
            with self.average.substitute_weights(self.model):
                self._evaluator.run_periodic_test()
            self._stop.raise_if_aborted()

    def _run_validation(self) -> None:
        with self.average.substitute_weights(self.model):
            self._evaluator.run_validation(self.position)

    def _build_optimizer(self, keep_state: bool) -> None:
        optimizer = build_optimizer(self.stage.recipe.optimizer, self.model, self.stage.objective)
        if keep_state:
            copy_optimizer_state(self.optimizer, optimizer)
        self.optimizer = self.state.optimizer = optimizer

    def _build_training_step(self) -> None:
        model, stage, runtime = self.model, self.stage, self.runtime
        epoch_length = len(self.rows.table) // self.config.train.batch_size
        augmentations = dict(zip(self.config.augment, self.augmentations, strict=True))
        step_count = self._estimate_remaining_steps(epoch_length)[0]
        mode = acceleration.select_step_mode(self.config.train, model, stage, augmentations, runtime, step_count)
        loader = self.rows.restrict_loader(self._device_loader if mode.use_cuda_graph else self.loader)
        self.training_step = TrainingStep(
            model,
            stage,
            self.optimizer,
            self.scaler,
            loader,
            self.augmentations,
            runtime,
            mode,
            self._recomputed_blocks,
        )
        self._loss_monitor = LossMonitor(stage.objective.names, epoch_length, self._checkpoints.make_divergence_error)

    @cached_property
    def _device_loader(self) -> Loader:
        return self.loader.copy_to_device(acceleration.get_max_image_bytes(self.runtime.device))

    def _apply_labels(self, labels: np.ndarray) -> None:
        rows = TrainingRows.from_labels(self.dataset.train, labels)
        dataset = replace(self.dataset, train=rows.table)
        self.stages, self.rows = rebuild_stages(self.stages, self.config, self.model, dataset, self.runtime), rows

    def _encode_table(self, loader: Loader) -> Tensor:
        return encode_rows(self.model, loader, self.runtime)["embedding"]

    def _is_stage_complete(self) -> bool:
        return self.position.epoch >= self.stage.epoch_count or self.position.stage_step >= self.max_steps

    def _estimate_remaining_steps(self, epoch_length: int) -> list[int]:
        """Estimate the steps left in this stage and in each later one. Epochs can differ slightly in length."""
        position = self.position
        step_count = (self.stage.epoch_count - position.epoch) * epoch_length - position.batch
        later_stages = self.stages[position.stage + 1 :]
        later_counts = [min(stage.epoch_count * epoch_length, self.max_steps) for stage in later_stages]
        return [min(step_count, self.max_steps - position.stage_step), *later_counts]

    def _update_stage_state(self) -> None:
        self.state.stage, self.state.epoch_count = self.stage.name, self.stage.epoch_count
        self.state.epoch = max(0, self.position.epoch - (self.position.batch == 0))  # that of the last step

    def _collect_modules(self) -> nn.ModuleList:
        return collect_modules(self.model, self.stages).append(self.average)

    def _save_checkpoint(self) -> None:
        modules, device = self._collect_modules(), self.runtime.device
        tensors = collect_state_tensors(modules, self.stage.networks, self.optimizer, self.rows.labels, device)
        scaler_state, trained_before = self.scaler.state_dict(), self.model.trained_before
        state = TrainingState(
            self.position, self._fingerprint, scaler_state, tensors, trained_before, self._content_digest
        )
        self._checkpoints.save_checkpoint(state, modules, self.average)

    def _save_progress(self) -> None:
        """Save any steps since the last checkpoint, and say how to continue."""
        step, directory = self.position.step, self.state.output_directory
        if step > self._checkpoints.saved_step:
            self._save_checkpoint()
        if step:
            command = f"reidzoo train resume={directory}"
            command = f"train(resume={str(directory)!r}, callbacks=...)" if self._user_hooks else command
            log.info("Saved at step %s. To continue, run: %s", step, command)

    def _restore_modules(self, resumed_state: TrainingState) -> None:
        position = self.position
        if (position.epoch, position.batch) > (self.stage.epoch_count, 0) or position.stage_step > self.max_steps:
            raise ReidError(
                f"stage '{self.stage.name}' has already run {position.epoch} epochs ({position.stage_step} steps), "
                "which is past its new end. Raise train.epochs or train.max_steps."
            )
        if (labels := resumed_state.get_labels()) is not None:
            if not (self.is_finished or "on_train_epoch_start" in self._user_hooks):
                raise ReidError(
                    "a callback relabeled the training set of this run. "
                    "Pass it again, with train(resume=..., callbacks=[...])."
                )
            self._apply_labels(labels)
        resumed_state.restore_modules(self._collect_modules())
