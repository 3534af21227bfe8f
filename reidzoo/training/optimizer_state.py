"""Convert an optimizer's state to named tensors and back, and copy it between optimizers.

The key of a tensor is `INDEX.NAME`, with the parameter's index. That of a Python number ends in `.number`. A step
count that the optimizer keeps for a whole parameter group has `groupINDEX` in place of the parameter's index.
"""

from collections import defaultdict
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


def flatten_optimizer_state(optimizer: Optimizer) -> dict[str, Tensor]:
    """Return the state of `optimizer` as tensors. Its hyperparameters are not included."""
    states = dict(optimizer.state_dict()["state"])
    states |= {f"group{index}": {"step": group.get("step")} for index, group in enumerate(optimizer.param_groups)}
    tensors = {}
    for owner, state in states.items():
        for name, value in state.items():
            if isinstance(value, Tensor):
                tensors[f"{owner}.{name}"] = value
            elif value is not None:
                dtype = torch.float64 if isinstance(value, float) else None
                tensors[f"{owner}.{name}.number"] = torch.tensor(value, dtype=dtype)
    return tensors


def load_optimizer_state(optimizer: Optimizer, tensors: Mapping[str, Tensor]) -> None:
    """Load the result of `flatten_optimizer_state` into an `optimizer` with the same parameters and options."""
    parameters, state_dict = _list_parameters(optimizer), optimizer.state_dict()
    states: dict[int, dict[str, Any]] = defaultdict(dict)
    for key, tensor in tensors.items():
        owner, name, *is_number = key.split(".")
        value = tensor.item() if is_number else tensor.clone()
        if owner.startswith("group"):
            state_dict["param_groups"][int(owner.removeprefix("group"))][name] = value
            continue
        if tensor.ndim and tensor.shape == (parameter := parameters[int(owner)]).shape:
            # Fused optimizers ignore strides, so a moment must have the memory format of its parameter.
            value = torch.empty_like(parameter).copy_(tensor)
        states[int(owner)][name] = value
    optimizer.load_state_dict(state_dict | {"state": states})


def copy_optimizer_state(source: Optimizer, target: Optimizer) -> None:
    """Copy the state of each parameter that both optimizers train. They must use the same algorithm."""
    target.state.update({key: source.state[key] for key in _list_parameters(target) if key in source.state})
    if (step := source.param_groups[0].get("step")) is not None:
        for group in target.param_groups:
            group["step"] = deepcopy(step)


def _list_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
