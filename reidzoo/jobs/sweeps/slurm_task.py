"""The callable that submitit runs in each task of a job array.

submitit handles signals only after it has unpickled the callable, so this module imports nothing slow, such as torch.
"""

import pickle
import signal
from dataclasses import dataclass
from typing import Any

from reidzoo.core.errors import import_optional_module


@dataclass(frozen=True)
class SlurmTask:
    """One run, which saves a checkpoint before it is preempted or reaches its time limit.

    Attributes:
        payload: The pickled `Worker` and `PlannedRun`.
    """

    payload: bytes

    def __call__(self) -> None:
        """Execute the run, and write the report if it is the last."""
        worker, run = pickle.loads(self.payload)
        # submitit's handlers ignore SIGTERM, and requeue the job at once on its timeout signal.
        timeout_signal = signal.Signals[f"SIG{import_optional_module('submitit', 'slurm').JobEnvironment.USR_SIG}"]
        handlers: dict[int, Any] = {number: signal.getsignal(number) for number in (signal.SIGTERM, timeout_signal)}
        deferred_numbers: list[int] = []

        def defer_signal(number: int, _: object) -> None:
            # While it trains, the trainer handles SIGUSR1: it saves and raises SystemExit.
            if signal.getsignal(signal.SIGUSR1) not in (signal.SIG_DFL, signal.SIG_IGN, defer_signal):
                deferred_numbers.append(number)
                signal.raise_signal(signal.SIGUSR1)
            else:
                handlers[number](number, None)

        for number in handlers:
            signal.signal(number, defer_signal)
        while True:
            try:
                worker.execute_runs([run])
                break
            except SystemExit:
                if not deferred_numbers:
                    raise
            # Training continues after SIGTERM, since Slurm may not requeue a job that exits within its grace time.
            while deferred_numbers:
                handlers[number := deferred_numbers.pop()](number, None)
        worker.finish_sweep([run])

    def checkpoint(self) -> Any:
        """Return what submitit runs after a requeue."""
        return import_optional_module("submitit.helpers", "slurm").DelayedSubmission(self)
