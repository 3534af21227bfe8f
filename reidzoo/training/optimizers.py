"""Create an optimizer by name, after checking that the trainer can run and resume it with the given options."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn, optim
from torch.optim import Optimizer

from reidzoo.config.schema import DEFAULT_MOMENTUM, FUSED_OPTIMIZERS, OptimizerOptions
from reidzoo.core.errors import ReidError, make_unknown_name_error

Factory = Callable[[Any], Optimizer]  # from parameters or parameter groups
_SETTING_NAMES = ("lr", "weight_decay", "momentum")  # the arguments that are settings of their own


def create_optimizer(options: OptimizerOptions, groups: list[dict[str, Any]]) -> Optimizer:
    """Create the optimizer `options.name` for the parameter `groups`: torch's fused one, or else timm's."""
    if options.name == "sgd":
        sgd = optim.SGD(groups, options.lr, options.momentum, nesterov=options.nesterov, fused=True)
        # Fused SGD leaves these uninitialized if fp16 loss scaling skips the first step, as it usually does.
        for parameter in (parameter for group in groups for parameter in group["params"]):
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return sgd
    factory = _bind_adam_arguments(options) if options.name in FUSED_OPTIMIZERS else _bind_timm_arguments(options)
    _probe_optimizer(factory, options)
    return factory(groups)


def _bind_adam_arguments(options: OptimizerOptions) -> Factory:
    arguments: dict[str, Any] = {"lr": options.lr, "betas": (options.momentum, 0.999), **options.options}
    adam_class = optim.AdamW if options.name == "adamw" else optim.Adam
    return partial(adam_class, amsgrad=options.name == "amsgrad", fused=True, **arguments)


def _bind_timm_arguments(options: OptimizerOptions) -> Factory:
    from timm.optim import get_optimizer_class, get_optimizer_info

    name, info = options.name, get_optimizer_info(options.name)
    if info.second_order:
        raise _make_unsupported_error(name, "needs second derivatives")
    if isinstance(info.opt_class, str):
        raise _make_unsupported_error(name, f"is implemented by {info.opt_class.partition('.')[0]}")
    argument_names = set(inspect.signature(info.opt_class).parameters) - {"params", *_SETTING_NAMES}
    for key in options.options.keys() - argument_names:
        if key in _SETTING_NAMES:
            raise ReidError(f"optimizer.options.{key} is a setting of its own. Use optimizer.{key}.")
        raise make_unknown_name_error(f"option of optimizer={name}", key, argument_names)
    arguments = {"lr": options.lr, "weight_decay": options.weight_decay, **options.options}
    if info.has_momentum:
        arguments["momentum"] = options.momentum
    elif options.momentum != DEFAULT_MOMENTUM:
        hint = "Use optimizer.options.betas." if info.has_betas else "Remove it."
        raise ReidError(f"optimizer={name} does not read optimizer.momentum. {hint}")
    optimizer_class: Any = get_optimizer_class(name)
    return partial(optimizer_class, **arguments)


def _probe_optimizer(factory: Factory, options: OptimizerOptions) -> None:
    """Run one step on placeholder parameters, because most optimizers do not validate their options."""
    parameters = [nn.Parameter(torch.ones(shape)) for shape in ((4, 4), (4,))]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    try:
        optimizer = factory(parameters)
        if is_resumable := optimizer.state_dict().keys() == {"state", "param_groups"}:
            optimizer.step()
    except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ReidError(
            f"optimizer={options.name} fails with momentum={options.momentum} and options={options.options} ({error}). "
            "Change optimizer.options or optimizer.momentum."
        ) from None
    if not is_resumable:
        raise _make_unsupported_error(options.name, "has state that a checkpoint does not store")


def _make_unsupported_error(name: str, reason: str) -> ReidError:
    return ReidError(f"optimizer={name} is not supported, because it {reason}. Choose another, such as adamw or lamb.")
