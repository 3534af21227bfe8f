"""Group the parameters for an optimizer, and compute their learning rates."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import nn, optim

from reidzoo.config.schema import FUSED_OPTIMIZERS, OptimizerOptions, ScheduleOptions
from reidzoo.core.errors import ReidError, make_unknown_name_error
from reidzoo.core.model import ReidModel
from reidzoo.runtime import cuda_graph
from reidzoo.training.optimizers import create_optimizer


def build_optimizer(options: OptimizerOptions, model: ReidModel, objective: nn.Module) -> optim.Optimizer:
    """Build an optimizer for the trainable parameters of `model` and `objective`.

    Parameters with equal learning rate and weight decay form a group, whose unscheduled rate is its `base_lr`.
    """
    groups = _group_parameters(options, model, objective)
    for group in groups if options.name in FUSED_OPTIMIZERS else ():
        if cuda_graph.is_graph_device(device := group["params"][0].device):  # a graph records a float as a constant
            group["lr"] = torch.tensor(options.lr, dtype=torch.float32, device=device)
    return create_optimizer(options, groups)


def _group_parameters(options: OptimizerOptions, model: ReidModel, objective: nn.Module) -> list[dict[str, Any]]:
    named_parameters = [*model.named_parameters(), *objective.named_parameters("losses")]
    submodule_names = {"losses", *(name.partition(".")[0] for name, _ in named_parameters)}
    for name in set(options.lr_factors) - submodule_names:
        raise make_unknown_name_error("submodule in optimizer.lr_factors", name, submodule_names)

    grouped_parameters, lr_factors = defaultdict(list), {**model.lr_factors, **options.lr_factors}
    layer_factors = _compute_layer_factors(model, options.layer_decay) if options.layer_decay < 1 else {}
    for name, parameter in named_parameters:
        if parameter.requires_grad:
            lr = options.lr * lr_factors.get(name.partition(".")[0], 1.0) * layer_factors.get(parameter, 1.0)
            lr *= options.bias_lr_factor if name.endswith("bias") else 1.0
            weight_decay = options.weight_decay if options.decay_vectors or parameter.ndim > 1 else 0.0
            grouped_parameters[lr, weight_decay].append(parameter)
    return [
        {"params": parameters, "base_lr": lr, "weight_decay": weight_decay}
        for (lr, weight_decay), parameters in grouped_parameters.items()
    ]


def _compute_layer_factors(model: ReidModel, decay: float) -> dict[nn.Parameter, float]:
    if len(layers := model.list_layers()) < 2:
        raise ReidError(
            f"optimizer.layer_decay needs a backbone of several layers, and finds {len(layers)} in {model.name}. "
            "Define the model's list_layers method, or use optimizer.lr_factors."
        )
    return {parameter: decay ** (len(layers) - index) for index, layer in enumerate(layers) for parameter in layer}


def set_learning_rates(
    optimizer: optim.Optimizer, schedule: ScheduleOptions, progress: float, epoch_count: int
) -> float:
    """Set each parameter group's learning rate, and return the scheduled value of `optimizer.lr`.

    `progress` and `epoch_count` are as in `compute_lr_factor`.
    """
    default_lr, default_factor = optimizer.defaults["lr"], compute_lr_factor(schedule, progress, epoch_count)
    for group in optimizer.param_groups:
        base_lr, factor = group["base_lr"], default_factor
        if schedule.shared_minimum and base_lr not in (0, default_lr):
            factor = compute_lr_factor(schedule, progress, epoch_count, default_lr / base_lr)
        if isinstance(group["lr"], torch.Tensor):
            group["lr"].fill_(base_lr * factor)
        else:
            group["lr"] = base_lr * factor
    return default_lr * default_factor


def compute_lr_factor(
    schedule: ScheduleOptions, progress: float, epoch_count: int, minimum_scale: float = 1.0
) -> float:
    """Return the multiplier of the learning rate.

    Args:
        schedule: The stage's schedule.
        progress: The completed fraction of the stage, from 0 to 1.
        epoch_count: The stage's length in the recipe, before `train.epochs` scales it.
        minimum_scale: A multiplier of `schedule.warmup_from` and `schedule.floor`.
    """
    initial_factor, final_factor = minimum_scale * schedule.warmup_from, minimum_scale * schedule.floor
    epoch = progress * epoch_count
    if schedule.every == "epoch":
        epoch = math.floor(epoch + 1e-9) + schedule.first_epoch
    if epoch < schedule.warmup:
        return initial_factor + (1 - initial_factor) * epoch / schedule.warmup
    if schedule.name == "cosine":
        return final_factor + (1 - final_factor) * (1 + math.cos(math.pi * epoch / epoch_count)) / 2
    if schedule.name == "step":
        decay_count = sum(epoch >= milestone for milestone in schedule.milestones)
        gamma = schedule.gamma
        return math.prod(gamma[:decay_count]) if isinstance(gamma, tuple) else gamma**decay_count
    return 1.0
