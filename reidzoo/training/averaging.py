"""The exponential moving average of a model's weights, for `train.ema_decay`."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn


class WeightAverage(nn.Module):
    """Averages the floating-point parameters and buffers of a model. Integer buffers keep the model's values.

    After `n` steps it is the mean of the weights after each step `i`, weighted by `decay ** (n - i)`. The initial
    weights have no part in it, so it needs no warm-up.

    Args:
        model: The model, on its device.
        decay: The factor per step. With None, nothing is averaged and no method has an effect.
    """

    def __init__(self, model: nn.Module, decay: float | None) -> None:
        super().__init__()
        tensors = model.state_dict() if decay else {}
        self.decay, self.names = decay, [name for name, tensor in tensors.items() if tensor.is_floating_point()]
        for name in self.names:
            self.register_buffer(name.replace(".", "/"), tensors[name].clone())

    def add_step(self, model: nn.Module, step_count: int) -> None:
        """Include the weights that `model` has after `step_count` steps. It does not synchronize a GPU."""
        if self.decay:
            update_average = get_ema_multi_avg_fn(1 - (1 - self.decay) / (1 - self.decay**step_count))
            update_average(list(self.buffers()), self._select_tensors(model), None)

    def copy_to(self, model: nn.Module) -> None:
        """Overwrite the weights of `model` with the average."""
        self._load_tensors(model, list(self.buffers()))

    @contextmanager
    def substitute_weights(self, model: nn.Module) -> Iterator[None]:
        """Give `model` the averaged weights until the block ends. Its tensors keep their addresses."""
        raw_tensors = [tensor.clone() for tensor in self._select_tensors(model)]
        try:
            self.copy_to(model)
            yield
        finally:
            self._load_tensors(model, raw_tensors)

    def _select_tensors(self, model: nn.Module) -> list[Tensor]:
        tensors = model.state_dict()
        return [tensors[name] for name in self.names]

    def _load_tensors(self, model: nn.Module, tensors: list[Tensor]) -> None:
        if self.decay:
            model.load_state_dict(model.state_dict() | dict(zip(self.names, tensors, strict=True)))
