"""Select a run's loggers from `train.loggers`."""

from collections.abc import Iterable

from reidzoo.training.callbacks.base import Callback
from reidzoo.training.callbacks.local_loggers import ConsoleLogger, JsonLogger, TensorBoardLogger
from reidzoo.training.callbacks.remote_loggers import MlflowLogger, WandbLogger

_LOGGER_CLASSES = {"tensorboard": TensorBoardLogger, "wandb": WandbLogger, "mlflow": MlflowLogger}


def build_loggers(names: Iterable[str]) -> list[Callback]:
    """Return the console and JSON loggers, then those in `names`. Raise `ReidError` if one is not installed."""
    return [ConsoleLogger(), JsonLogger(), *(_LOGGER_CLASSES[name]() for name in dict.fromkeys(names))]
