"""The trainer against the authors' training scripts. See docs/parity.md."""

from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from reidzoo.config.compose import compose
from reidzoo.config.overrides import nest_keys
from reidzoo.core.samples import Modality
from reidzoo.runtime.devices import Runtime
from reidzoo.training.step import StepResult
from reidzoo.training.trainer import Trainer
from reidzoo.zoo.build import create_model

from .environment import require_directory, use_float64_cpu
from .references import REFERENCES, run_reference

TOLERANCE = 1e-6
LEARNING_RATE_TOLERANCE = 1e-12
STEP_COUNT = 20
CONTROL_STEP_COUNT = 2  # for the runs with a changed setting
NO_BATCH = -1
IMAGE_SIZE = (64, 32)
BATCH_SIZES = {"bot": 16, "osnet_x1_0": 16, "transreid": 12, "agw": 24, "deen": 24}
# One step per epoch covers Bag of Tricks' warm-up and both of OSNet's stages.
STEPS_PER_EPOCH = {"bot": 1, "osnet_x1_0": 1, "transreid": 20, "agw": 20, "deen": 20}
# On batches this small, SGD at the full rate amplifies rounding error by 1e10 in 20 steps. Both sides are scaled.
STEP_SCALES = {"bot": 1, "osnet_x1_0": 1, "transreid": 0.1, "agw": 0.1, "deen": 0.1}
ZERO_NORM = 1e-13  # a bias that starts at 0 and that batch normalization cancels holds only rounding error
CHANGED_LOSS_SETTINGS = {
    "bot": {"losses.triplet.margin": 0.31},
    "osnet_x1_0": {"losses.id.smoothing": 0.2},
    "transreid": {"losses.triplet.margin": 0.3},
    "agw": {"losses.triplet.leak": 0},
    "deen": {"losses.cpm.margin": 0.21},
}


@dataclass
class Trace:
    """What a trainer did. Tensors have our names."""

    losses: list = field(default_factory=list)  # by step
    states: dict = field(default_factory=dict)  # by the number of completed steps
    learning_rates: dict = field(default_factory=dict)  # by tensor, then by epoch; 0 where it is not trained


def list_learning_rates(tensors, optimizers):
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    learning_rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    return [learning_rates.get(tensor, 0) * tensor.requires_grad for tensor in tensors.values()]


@contextmanager
def scale_optimizer_steps(scale):
    """Scale every learning rate during `Optimizer.step` only, so that the recorded schedules are the real ones."""

    def scale_learning_rates(optimizer, *_):
        for group in optimizer.param_groups:
            group["lr"], group["unscaled_lr"] = scale * group["lr"], group["lr"]

    def restore_learning_rates(optimizer, *_):
        for group in optimizer.param_groups:
            group["lr"] = group.pop("unscaled_lr")

    with (
        register_optimizer_step_pre_hook(scale_learning_rates),
        register_optimizer_step_post_hook(restore_learning_rates),
    ):
        yield


class StoredBatchLoader:
    """Replaces `Loader`. Each item of a plan is an index into `batches`, or `NO_BATCH`."""

    def __init__(self, batches):
        self.batches = batches

    def decode_batches(self, plan, prefetch):
        return (None if index == NO_BATCH else self.batches[int(index)] for index in plan)

    def upload_batch(self, batch):
        return batch

    def assemble_batch(self, batch, augmentations):
        return batch


class ReplayTrainer(Trainer):
    """Trains on stored batches. In the epochs after the last one it only records learning rates."""

    def __init__(self, name, dataset, overrides, pretrained=False):
        settings = {"model.name": name, "model.image_size": IMAGE_SIZE, "train.batch_size": BATCH_SIZES[name]}
        config = compose(nest_keys(settings | ({"model.drop_path": 0} if name == "transreid" else {}) | overrides))
        model = create_model(config.model | {"pretrained": pretrained}, dataset.info)
        if name == "bot":
            model.backbone.act1 = torch.nn.Identity()  # the authors' stem has no ReLU
        dataset = replace(dataset, test=dataset.test.take(np.arange(0)), protocols=[])  # so that it is not evaluated
        super().__init__(config, model, dataset, Runtime.choose("cpu", "fp32"))

    def draw_batches(self):
        plan = self.stage.sampler.epoch(np.random.default_rng(0))[:STEP_COUNT]

        def convert_infrared_to_grayscale(batch):
            is_infrared = (batch.modality == Modality.INFRARED).view(-1, 1, 1, 1)
            return replace(batch, images=torch.where(is_infrared, batch.images.mean(1, keepdim=True), batch.images))

        batches = self.loader.iter_batches(plan, [convert_infrared_to_grayscale, *self.augmentations])
        return [replace(batch, images=batch.images.double()) for batch in batches]

    def get_tensors(self):
        objective, tensors = self.stage.objective, self.model.state_dict(keep_vars=True)
        for name, term in zip(objective.names, objective.terms, strict=True):
            tensors |= term.state_dict(prefix=f"{name}.", keep_vars=True)
        return {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}

    def replay_batches(self, initial_state, batches):
        for name, tensor in self.get_tensors().items():
            tensor.detach().copy_(initial_state[name])
        for stage in self.stages:
            stage.sampler.epoch = self.plan_epoch
        self.loader, self.trace, self.epoch_learning_rates = StoredBatchLoader(batches), Trace(), []
        with TemporaryDirectory() as directory, self.open_run(Path(directory)):
            self.fit()
        tensors = self.get_tensors()
        self.trace.states[len(batches)] = {name: tensor.detach() for name, tensor in tensors.items()}
        self.trace.learning_rates = dict(zip(tensors, np.transpose(self.epoch_learning_rates), strict=True))
        # The centers' SGD step is part of the loss term.
        if "center.centres" in tensors:
            objective = self.stage.objective
            center_term = objective.terms[objective.names.index("center")]
            self.trace.learning_rates["center.centres"][:] = center_term.options.rate
        return self.trace

    def plan_epoch(self, generator):
        indices = range(self.position.step, len(self.loader.batches))
        return indices[: STEPS_PER_EPOCH[self.model.name]] or [NO_BATCH]

    def train_batch(self, batch, progress):
        if batch is None:
            self.training_step.prepare_step(None, progress)
            result = StepResult(torch.zeros(len(self.stage.objective.names)))
        else:
            result = super().train_batch(batch, progress)
            self.trace.losses.append(result.losses.sum().item())
        if self.position.batch == 0:
            self.epoch_learning_rates.append(list_learning_rates(self.get_tensors(), [self.optimizer]))
        return result

    def _save_checkpoint(self):
        pass


def trace_reference(name, batches):
    trace, epoch_learning_rates = Trace(), []

    def record_state(run):
        if (step_count := len(run.losses)) in {0, CONTROL_STEP_COUNT, STEP_COUNT} - set(trace.states):
            state = run.convert_state({key: tensor.detach() for key, tensor in run.get_tensors().items()})
            trace.states[step_count] = {key: tensor.clone() for key, tensor in state.items()}

    def get_epoch_batches(run):
        epoch_learning_rates.append(list_learning_rates(run.get_tensors(), run.optimizers))
        record_state(run)
        for batch in batches[len(run.losses) :][: STEPS_PER_EPOCH[name]]:
            yield replace(batch, images=batch.images.contiguous())
            record_state(run)

    with scale_optimizer_steps(STEP_SCALES[name]):
        run = run_reference(name, get_epoch_batches, IMAGE_SIZE)
    trace.losses = run.losses
    # Tensors filled with the index of their schedule show where the conversion moves each schedule.
    schedules, indices = np.unique(np.transpose(epoch_learning_rates), axis=0, return_inverse=True)
    tensors = run.get_tensors()
    labels = {key: torch.tensor(index).expand_as(tensors[key]) for key, index in zip(tensors, indices, strict=True)}
    for key, label in run.convert_state(labels).items():
        assert label.min() == label.max(), f"{key} combines tensors with different learning rates"
        trace.learning_rates[key] = schedules[int(label.min())]
    return trace


class Comparison:
    def __init__(self, name):
        require_directory(REFERENCES[name].variable)
        self.name, self.dataset = name, REFERENCES[name].build_dataset()
        torch.manual_seed(0)
        self.batches = ReplayTrainer(name, self.dataset, {}).draw_batches()
        self.reference = trace_reference(name, self.batches)
        self.control_errors = self.measure_errors(CONTROL_STEP_COUNT, {})

    def measure_errors(self, step_count, overrides):
        """The largest relative error of each quantity, after `step_count` steps of our trainer."""
        reference, initial_state = self.reference, self.reference.states[0]
        with use_float64_cpu(), scale_optimizer_steps(STEP_SCALES[self.name]):
            actual = ReplayTrainer(self.name, self.dataset, overrides).replay_batches(
                initial_state, self.batches[:step_count]
            )
        assert len(actual.losses) == step_count and len(reference.losses) == STEP_COUNT
        errors = {"loss": [], "weights": [], "update": [], "learning_rate": []}
        for loss, expected in zip(actual.losses, reference.losses, strict=False):
            errors["loss"].append(compute_relative_error(loss, expected))
        for name, tensor in actual.states[step_count].items():
            expected, initial = reference.states[step_count][name], initial_state[name]
            errors["weights"].append(compute_relative_error(tensor, expected))
            errors["update"].append(compute_relative_error(tensor - initial, expected - initial))
            schedules = actual.learning_rates[name], reference.learning_rates[name]
            errors["learning_rate"].append(compute_schedule_error(*schedules))
        return {quantity: np.max(values) for quantity, values in errors.items()}


def compute_relative_error(actual, expected):
    difference, norm = (np.linalg.norm(np.asarray(values)) for values in (actual - expected, expected))
    if norm < ZERO_NORM:
        return 0 if difference < ZERO_NORM else np.inf
    return difference / norm


def compute_schedule_error(actual, expected):
    if len(actual) != len(expected):
        return np.inf
    return np.max(np.abs(actual - expected) / expected.clip(min=1e-30))


@pytest.fixture(scope="module", params=REFERENCES)
def comparison(request):
    return Comparison(request.param)


def test_training_matches_reference(comparison):
    errors = comparison.measure_errors(STEP_COUNT, {})
    print(comparison.name, {quantity: f"{error:.1e}" for quantity, error in errors.items()})
    assert errors.pop("learning_rate") < LEARNING_RATE_TOLERANCE
    assert all(error < TOLERANCE for error in errors.values()), errors


def test_initialization_matches_reference(comparison):
    """The other tests copy the authors' initial weights, so this one compares ours with them in mean and std."""
    trainer = ReplayTrainer(comparison.name, comparison.dataset, {}, pretrained=comparison.name != "osnet_x1_0")
    for name, tensor in trainer.get_tensors().items():
        if tensor.numel() >= 1000:  # so that the standard error is far below the tolerance
            expected = comparison.reference.states[0][name]
            difference = torch.stack(torch.std_mean(tensor.detach())) - torch.stack(torch.std_mean(expected))
            assert difference.abs().max() <= 0.2 * expected.square().mean().sqrt(), name


def test_changed_weight_decay_is_detected(comparison):
    weight_decay = compose({"model": {"name": comparison.name}}).stages["main"].optimizer.weight_decay
    errors = comparison.measure_errors(CONTROL_STEP_COUNT, {"optimizer.weight_decay": 1.1 * weight_decay})
    assert comparison.control_errors["update"] < TOLERANCE < errors["update"]


def test_changed_loss_and_schedule_are_detected(comparison):
    # The floor or the gamma first matters after the steps that are trained.
    schedule = {"schedule.floor": 0.0021} if comparison.name == "transreid" else {"schedule.gamma": 0.11}
    errors = comparison.measure_errors(CONTROL_STEP_COUNT, CHANGED_LOSS_SETTINGS[comparison.name] | schedule)
    assert comparison.control_errors["loss"] < TOLERANCE < errors["loss"]
    assert comparison.control_errors["learning_rate"] < LEARNING_RATE_TOLERANCE < errors["learning_rate"] < np.inf
