"""Timing and memory measurement for the benchmarks.

Each contestant (reidzoo or a peer) runs in a new process, so that none inherits another's memory or warm caches.
"""

import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

_CHILD, _MESSAGE, _IN_TURN = "--contestant", "contestant message: ", "CONTESTANT_IN_TURN"
SETTLING_STEPS = 30  # untimed, after waiting for a turn: they drain the batches that a loader prefetched meanwhile


def dispatch_contestant(*functions: Callable[..., Mapping[str, Any]]) -> None:
    """Call it first in a script. In a process that `run_isolated` started, it runs the named function and exits."""
    if sys.argv[1:2] == [_CHILD]:
        function = {function.__name__: function for function in functions}[sys.argv[2]]
        _send_message(result := function(*json.loads(sys.argv[3])))
        sys.exit(result.get("missed", 0))
    from importlib.metadata import version

    cpu = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name"))
    print(f"{cpu.partition(': ')[2]}, Python {platform.python_version()}, torch {version('torch')}")


def run_isolated(function: Callable[..., Mapping[str, Any]], *arguments: Any) -> dict[str, Any]:
    """Call `function(*arguments)` in a new process. Arguments and result must be JSON-serializable."""
    process = subprocess.run(build_command(function, *arguments), capture_output=True, text=True, check=False)
    if process.returncode:
        sys.exit(f"{function.__name__} failed with status {process.returncode}:\n{process.stderr[-2000:]}")
    return json.loads(process.stdout.rpartition(_MESSAGE)[2].splitlines()[0])


def run_in_turn(calls: Mapping[str, tuple[Any, ...]]) -> dict[str, dict[str, Any]]:
    """Run each (function, *arguments) in a new process. All warm up at once, then pass `wait_for_turn` one by one."""

    def read_message(process: subprocess.Popen[str]) -> dict[str, Any]:
        lines = []
        for line in process.stdout:
            if line.startswith(_MESSAGE):
                return json.loads(line.removeprefix(_MESSAGE))
            lines.append(line)
        return {"error": "".join(lines)[-2000:]}

    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    processes = {
        name: subprocess.Popen(build_command(*call), text=True, env=os.environ | {_IN_TURN: "1"}, **pipes)
        for name, call in calls.items()
    }
    with ThreadPoolExecutor(len(calls)) as readers:
        results = dict(zip(calls, readers.map(read_message, processes.values()), strict=True))
    for name, process in processes.items():
        if "error" not in results[name]:
            print(file=process.stdin, flush=True)
            results[name] = read_message(process)
        process.terminate()
        print(f"{name}: {json.dumps(results[name])}", flush=True)
    return results


def wait_for_turn() -> None:
    """Under `run_in_turn`, block until no other contestant is being timed."""
    if _IN_TURN in os.environ:
        _send_message({})
        sys.stdin.readline()


def _send_message(message: Mapping[str, Any]) -> None:
    print(f"\n{_MESSAGE}{json.dumps(message)}", file=sys.__stdout__, flush=True)  # some peers redirect sys.stdout


def build_command(function: Callable[..., Mapping[str, Any]], *arguments: Any) -> list[str]:
    return [sys.executable, sys.argv[0], _CHILD, function.__name__, json.dumps(arguments)]


def time_process(command: list[str]) -> dict[str, float]:
    """Return the seconds and the peak memory of `command`, from start to exit."""
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        output, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed:\n{output[-2000:]}")
    return {"command": time.perf_counter() - start_time, "gb": usage.ru_maxrss * 1024 / 1e9}


def time_call(function: Callable[..., Any], *arguments: Any, repeat_slow_call: bool = False) -> dict[str, Any]:
    """Return the seconds of the first call and the median of later ones. By default a call of over 2 s runs once."""
    seconds: list[float] = []
    while len(seconds) < 30 and sum(seconds[1:]) < 0.4 and (repeat_slow_call or sum(seconds[:1]) < 2):
        start_time = time.perf_counter()
        result = function(*arguments)
        seconds.append(time.perf_counter() - start_time)
    return {"first": seconds[0], "warm": median(seconds[1:] or seconds), "result": result}


def read_memory_gb(field: str) -> float:
    """Read a field of /proc/self/status, such as `VmRSS` (current) or `VmHWM` (peak)."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024 / 1e9


def reset_peak_memory() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def measure_call(function: Callable[[], Any], repeats: int) -> dict[str, Any]:
    """Return the median seconds of `repeats` calls, the peak memory that they added, and the last result."""
    time.sleep(0.5)  # BLAS threads spin for a while after making the features
    reset_peak_memory()
    before, seconds = read_memory_gb("VmRSS"), []
    for _ in range(repeats):
        start_time = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start_time)
    return {"seconds": median(seconds), "gb": read_memory_gb("VmHWM") - before, "result": result}


class StopBenchmark(Exception):
    """Ends a job once enough of it has been timed."""


class StepClock:
    """Records each training step's start, and stops training after `steps` timed steps or after `seconds`."""

    def __init__(self, steps: int, batch_size: int, warm_up: int, seconds: float | None = None) -> None:
        self.steps, self.batch_size, self.warm_up, self.seconds = steps, batch_size, warm_up, seconds
        self.starts: list[float] = []

    def attach_to_model(self, is_model: Callable[[Any], bool]) -> None:
        from torch.nn.modules.module import register_module_forward_pre_hook

        register_module_forward_pre_hook(lambda module, _: self.record_step() if is_model(module) else None)

    def record_step(self) -> None:
        import torch

        if len(self.starts) == max(0, self.warm_up - SETTLING_STEPS):
            torch.cuda.empty_cache()  # the other contestants share the card
            wait_for_turn()
        if len(self.starts) in (self.warm_up, self.warm_up + self.steps) and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.starts.append(time.time())
        starts = self.starts[self.warm_up :]
        if len(starts) > self.steps or (starts and self.seconds and starts[-1] - starts[0] > self.seconds):
            raise StopBenchmark

    def summarize(self) -> dict[str, Any]:
        import torch

        memory = torch.cuda.max_memory_allocated() / 1e9 if torch.cuda.is_initialized() else read_memory_gb("VmHWM")
        steps = [end - start for start, end in pairwise(self.starts[self.warm_up :])]
        times = {"seconds": sum(steps), "fastest": min(steps), "second_ended": self.starts[2]}
        return times | {"speed": self.batch_size * len(steps) / sum(steps), "gb": memory}


def measure_hardware_rates(device: str) -> dict[str, Any]:
    """Measure GFLOP/s on a large matrix product in the default precision, and GB/s on summing 200 MB."""
    import torch

    from reidzoo.runtime.devices import Runtime
    from reidzoo.runtime.matmul import compute_dot_products

    runtime, size = Runtime.choose(device), 8192 if device == "cuda" else 2048
    with runtime.autocast():
        matrix = torch.eye(size, device=device) @ torch.randn(size, size, device=device)  # in that precision
        wait_for_turn()
        benchmarks = [
            lambda matmul=matmul: (matmul(matrix, matrix), runtime.wait())
            for matmul in (torch.matmul, compute_dot_products)
        ]
        gigaflops = 2 * size**3 / min(time_call(matmul)["warm"] for matmul in benchmarks * 2) / 1e9
    values = torch.ones(50_000_000, device=device)
    return {"gflops": gigaflops, "gb_read": values.nbytes / time_call(lambda: values.sum().item())["warm"] / 1e9}


class Targets:
    """Prints each measurement beside its target, and counts the misses for the exit status."""

    def __init__(self) -> None:
        self.missed = 0

    def check(self, description: str, value: float, at_least: float = 0, at_most: float = float("inf")) -> None:
        is_met = at_least <= value <= at_most
        self.missed += not is_met
        target = f">= {at_least}" if at_least > 0 else f"<= {at_most}"
        print(f"  {'met   ' if is_met else 'MISSED'} {description}: {value:.2f} (target {target})", flush=True)
