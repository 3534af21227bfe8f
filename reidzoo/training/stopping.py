"""End a run early without losing work.

A signal (SIGINT, SIGTERM, SIGHUP or SIGUSR1) or an exception in a callback aborts the run: the trainer finishes the
step, saves, and raises. `CallbackState.request_stop` stops it: the trainer saves, evaluates and returns.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from reidzoo.core.errors import ReidError
from reidzoo.runtime.distributed import World
from reidzoo.training.callbacks.base import HookDispatcher

_DEFAULT_HANDLERS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
} | {getattr(signal, name): signal.SIG_DFL for name in ("SIGTERM", "SIGHUP", "SIGUSR1") if hasattr(signal, name)}


class Aborted(BaseException):
    """Unwinds the training loop to where the trainer saves its progress."""


class StopController:
    """A context that defers signals, and makes all processes agree on when to abort, stop or save.

    A second SIGINT raises at once. A signal that the program ignores or handles itself keeps its handler.

    Args:
        world: The processes.
        dispatcher: The source of the callbacks' exceptions and stop requests.
        is_save_overdue: Returns whether this process needs a checkpoint within the epoch.
    """

    must_abort = must_stop = must_save = False  # as of the last `poll_requests`
    _signal_number = 0
    _is_interruptible = _has_callback_failed = False

    def __init__(self, world: World, dispatcher: HookDispatcher, is_save_overdue: Callable[[], bool]) -> None:
        self._world, self._dispatcher, self._is_save_overdue = world, dispatcher, is_save_overdue

    def __enter__(self) -> Self:
        is_main_thread = threading.current_thread() is threading.main_thread()
        self._deferred_numbers = [
            number
            for number, handler in _DEFAULT_HANDLERS.items()
            if is_main_thread and signal.getsignal(number) is handler
        ]
        for number in self._deferred_numbers:
            signal.signal(number, self._handle_signal)
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        for number in self._deferred_numbers:
            signal.signal(number, _DEFAULT_HANDLERS[number])
        if exception_type is None and self._signal_number:  # it arrived after the last poll
            raise self.make_abort_exception()

    @property
    def must_leave_epoch(self) -> bool:
        """Whether no further step may run."""
        return self.must_abort or self.must_stop

    def poll_requests(self) -> None:
        """Update `must_abort`, `must_stop` and `must_save`. Every process must call this at the same points."""
        has_signal, self._has_callback_failed, self.must_stop, self.must_save = self._world.any(
            bool(self._signal_number),
            self._dispatcher.error is not None,
            self._dispatcher.state._is_stop_requested,
            self._is_save_overdue(),
        )
        self.must_abort = has_signal or self._has_callback_failed

    def raise_if_aborted(self) -> None:
        """Call `poll_requests`, and raise `Aborted` if the run must abort."""
        self.poll_requests()
        if self.must_abort:
            raise Aborted

    @contextmanager
    def allow_interruption(self) -> Iterator[None]:
        """Raise `Aborted` as soon as there is a signal. For long operations that a resumed run can repeat."""
        self._is_interruptible = self._world.size == 1  # several processes must finish their collective operations
        try:
            if self._is_interruptible and self._signal_number:
                raise Aborted
            yield
        finally:
            self._is_interruptible = False

    def make_abort_exception(self) -> BaseException:
        """Return the exception that an aborted run ends with: the callback's, or that of the signal."""
        if self._dispatcher.error:
            return self._dispatcher.error
        if self._has_callback_failed:
            return ReidError("a callback failed on another process. See the traceback of that process.")
        number = self._signal_number or signal.SIGTERM  # another process received the signal
        return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)

    def _handle_signal(self, number: int, _: object) -> None:
        if self._signal_number == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal_number = number
        if self._is_interruptible:
            self._is_interruptible = False
            raise Aborted
