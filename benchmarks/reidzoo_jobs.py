"""Timing reidzoo's jobs on a workload, as commands and as Python calls, with default settings."""

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness import StepClock, StopBenchmark, time_call, time_process
from peers import Job
from workloads import list_images

Workload = dict[str, Any]


def time_commands(workload: Workload) -> dict[str, Any]:
    directory, rows = Path(workload["directory"]), {}

    def time_command(job: str, size: str, output: str = "", **settings: object) -> None:
        settings |= (
            {"output": directory / f"{size}-{output}", "weights": directory / "model.safetensors"} if output else {}
        )
        arguments = (f"{key.replace('__', '.')}={value}" for key, value in settings.items())
        rows[f"{job} {size}"] = time_process([sys.executable, "-m", "reidzoo", job, *arguments])

    time_command(
        "index", "first", "new.gallery", images=directory / "market/small"
    )  # which compiles, for all later ones
    for size in workload["images"]:
        time_command("evaluate", size, "run", dataset="table", dataset__root=directory / f"{size}.csv")
        if workload["has_features"]:
            time_command("embed", size, "features.npz", images=directory / "market" / size)
        time_command("index", size, "new.gallery", images=directory / "market" / size)
        time_command("search", size, gallery=directory / f"{size}.gallery", **_get_query(workload))
    if workload["has_features"]:
        time_command("export", "one size", "model.onnx")
    return rows


def _get_query(workload: Workload) -> dict[str, str]:
    return (
        {"text": workload["caption"]}
        if workload["task"] == "text"
        else {"image": list_images(f"{workload['directory']}/market/small")[0]}
    )


def time_calls(workload: Workload, precision: str) -> dict[str, Any]:
    from reidzoo import Extractor, Gallery, evaluate_model, export

    directory, rows = Path(workload["directory"]), {}
    weights, outputs = str(directory / "model.safetensors"), (str(directory / f"{precision}-{n}") for n in count())
    extractor = Extractor(weights, precision=precision)
    for image_count in (1, 2):  # each compiles
        Gallery(extractor).add(list_images(directory / "market/small")[:image_count])

    def evaluate(size: str) -> None:
        dataset = {"name": "table", "root": str(directory / f"{size}.csv")}
        evaluate_model(weights=weights, dataset=dataset, precision=precision, output=next(outputs))

    for size in workload["images"]:
        paths = list_images(directory / "market" / size)
        rows[f"evaluate {size}"] = time_call(evaluate, size, repeat_slow_call=size == "small")
        if workload["has_features"]:
            rows[f"embed {size}"] = time_call(extractor, paths)
        rows[f"index {size}"] = time_call(Gallery(extractor).add, paths)
        search = partial(Gallery.open(directory / f"{size}.gallery", extractor).search, **_get_query(workload))
        if workload["has_features"]:
            search()
        rows[f"search {size}"] = time_call(search)
    if workload["has_features"] and precision == "auto":  # it is always in float32
        rows["export one size"] = time_call(lambda: export(extractor.model, next(outputs) + ".onnx"))
    return {row: {"python": timing["warm"]} for row, timing in rows.items()}


def time_reidzoo_training(
    fields: list[Any], precision: str, warm_up: int = 1, torch_flags: Sequence[str] = ()
) -> dict[str, Any]:
    """`fields` are a `Job`'s. `torch_flags` may hold "tf32" and "no_cudnn_benchmark"."""
    from reidzoo.cli.main import main, tune_process

    tune_process()
    import torch

    from reidzoo.loading.loader import Loader
    from reidzoo.training.trainer import Trainer

    job, wait_seconds = Job(*fields), []
    clock = StepClock(job.steps, job.batch_size, warm_up, job.seconds)
    if "tf32" in torch_flags:
        torch.set_float32_matmul_precision("high")
    step, read = Trainer.train_batch, Loader.decode_batches

    def time_step(trainer: Trainer, *arguments: Any) -> Any:
        if "no_cudnn_benchmark" in torch_flags:
            torch.backends.cudnn.benchmark = False
        clock.record_step()
        return step(trainer, *arguments)

    def time_read(*arguments: Any, **keywords: Any) -> Iterator[Any]:
        request_time = time.perf_counter()
        for batch in read(*arguments, **keywords):
            wait_seconds.append((time.perf_counter() - request_time) * (len(clock.starts) > clock.warm_up))
            yield batch
            request_time = time.perf_counter()

    Trainer.train_batch, Loader.decode_batches = time_step, time_read
    with TemporaryDirectory() as output, contextlib.suppress(StopBenchmark):
        settings = job.settings | {"output": output, "precision": precision, "device": job.device}
        settings |= {"train.batch_size": job.batch_size, "train.checkpoint_every": 30}  # fast-reid saves that often
        sys.exit(main(["train", *(f"{key}={value}" for key, value in settings.items())]))
    result = clock.summarize()
    return result | {"waiting": sum(wait_seconds) / result["seconds"]}
