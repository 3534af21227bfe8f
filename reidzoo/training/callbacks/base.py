"""The callback protocol, and the dispatcher that validates callbacks and calls their hooks."""

import inspect
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches

from reidzoo.core.errors import ReidError, make_unknown_name_error
from reidzoo.training.callbacks.state import CallbackState

log = logging.getLogger(__name__)

Hook = Callable[[CallbackState], object]


class Callback:
    """The hooks that `train(callbacks=[...])` calls, each with a `CallbackState`.

    A callback is any object that defines at least one of them, so subclassing is optional. If a hook raises an
    exception, the run saves its progress and `train` raises that exception.

    Example:
        ```python
        class PrintLoss:
            def on_train_epoch_end(self, state):
                print(state.epoch, state.loss)


        train(model="bot", dataset="demo", preset="small", callbacks=[PrintLoss()])
        ```
    """

    def on_train_start(self, state: CallbackState) -> None:
        """Called once per call of `train`, after a resumed run has loaded its weights."""

    def on_stage_start(self, state: CallbackState) -> None:
        """Called before each stage, and again when one is resumed. It may call `state.add_network`."""

    def on_train_epoch_start(self, state: CallbackState) -> None:
        """Called before each epoch, and again when one is resumed. It may call `state.relabel`."""

    def on_train_batch_end(self, state: CallbackState) -> None:
        """Called after each optimizer step."""

    def on_log(self, state: CallbackState) -> None:
        """Called with `state.scalars`: mean losses and diagnostics every 20 steps and after an epoch, or metrics."""

    def on_evaluation_start(self, state: CallbackState) -> None:
        """Called before `state.split` is evaluated."""

    def on_evaluation_end(self, state: CallbackState) -> None:
        """Called when `state.metrics` holds the result for `state.split`."""

    def on_train_epoch_end(self, state: CallbackState) -> None:
        """Called after each epoch and its validation, before its checkpoint is written."""

    def on_train_end(self, state: CallbackState) -> None:
        """Called last, when the run's model and metrics have been written."""

    def on_exception(self, state: CallbackState) -> None:
        """Called instead of `on_train_end` when an error or a signal ends the run. See `state.exception`."""


HOOK_NAMES = tuple(name for name in vars(Callback) if name.startswith("on_"))


def collect_hooks(callbacks: Iterable[object]) -> dict[str, list[Hook]]:
    """Return the hooks that `callbacks` define, by name. Raise `ReidError` for an invalid callback."""
    if isinstance(callbacks, str) or not isinstance(callbacks, Iterable):
        raise ReidError(f"callbacks must be a list, got {type(callbacks).__name__}. Use callbacks=[callback].")
    hooks: dict[str, list[Hook]] = {}
    for callback in callbacks:
        for name, hook in _get_hooks(callback).items():
            hooks.setdefault(name, []).append(hook)
    return hooks


def _get_hooks(callback: object) -> dict[str, Hook]:
    if isinstance(callback, type):
        raise ReidError(f"callbacks contains the class {callback.__name__}. Pass an instance: {callback.__name__}().")
    class_name, hooks = type(callback).__name__, {}
    for name in dir(callback):
        if name in HOOK_NAMES:
            hook = getattr(callback, name)
            if getattr(hook, "__func__", None) is not getattr(Callback, name):
                hooks[name] = hook
        elif _resembles_hook(name) and callable(inspect.getattr_static(callback, name, None)):
            raise ReidError(f"callback {class_name} has an {make_unknown_name_error('hook', name, HOOK_NAMES)}")
    if not hooks:
        raise ReidError(f"callback {class_name} defines no hook. Define any of: {', '.join(HOOK_NAMES)}.")
    for name, hook in hooks.items():
        try:
            inspect.signature(hook).bind(None)
        except TypeError:
            raise ReidError(f"{class_name}.{name} must take one argument. Define it as {name}(self, state).") from None
    return hooks


def _resembles_hook(name: str) -> bool:
    is_similar = bool(get_close_matches(name.lower(), HOOK_NAMES, cutoff=0.88))
    return name.startswith("on_") or (is_similar and not name.startswith("_"))


class HookDispatcher:
    """Calls hooks in order, and defers their first exception so that the trainer can save a checkpoint.

    Args:
        state: The argument of every hook.
        hook_tables: Results of `collect_hooks`.
    """

    error: Exception | None = None

    def __init__(self, state: CallbackState, *hook_tables: dict[str, list[Hook]]) -> None:
        self.state = state
        self._hooks = {name: [hook for table in hook_tables for hook in table.get(name, ())] for name in HOOK_NAMES}

    def call_hooks(self, name: str) -> None:
        """Call every hook named `name`, including those after one that fails."""
        self.state._hook_name = name
        for hook in self._hooks[name]:
            try:
                hook(self.state)
            except Exception as error:
                if self.error or self.state.exception:
                    log.warning("A callback also failed in %s: %r", name, error)
                else:
                    self.error = error

    def log_scalars(self, scalars: Mapping[str, float]) -> None:
        """Pass `scalars` to every `on_log` hook."""
        self.state.scalars = scalars
        self.call_hooks("on_log")

    @contextmanager
    def call_run_hooks(self) -> Iterator[None]:
        """Call `on_train_start` before the block, and `on_train_end` or `on_exception` after it."""
        try:
            self.call_hooks("on_train_start")
            yield
            self._raise_deferred_error()
        except BaseException as error:
            self.state.exception = error
            self.call_hooks("on_exception")
            raise
        self.call_hooks("on_train_end")
        self._raise_deferred_error()

    def _raise_deferred_error(self) -> None:
        if self.error:
            raise self.error
