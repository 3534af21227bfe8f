"""Create and lock a run directory, and write the files that record a run's settings and provenance."""

import hashlib
import platform
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch

from reidzoo.config.overrides import Settings, flatten_keys
from reidzoo.config.schema import Config
from reidzoo.core.errors import ReidError
from reidzoo.core.image_hashes import TrainingHashes, serialize_training_hashes
from reidzoo.core.model import ReidModel
from reidzoo.core.samples import Dataset
from reidzoo.datasets.split_file import write_split
from reidzoo.evaluation.metrics import Metrics
from reidzoo.jobs.provenance import compute_starting_file_digests, describe_provenance
from reidzoo.runtime.devices import Runtime
from reidzoo.runtime.files import acquire_lock, write_atomically, write_json, write_text
from reidzoo.runtime.run_files import (
    BEST,
    CONFIG,
    FORMAT,
    IDENTITIES,
    INHERITED_HASHES,
    LOG,
    METRICS,
    MODEL,
    RECORD,
    SPLIT,
    STATE,
    read_record,
)
from reidzoo.version import __version__
from reidzoo.zoo.download import HUB_PREFIX

_RESULT_FILES = (STATE, MODEL, METRICS)
_SETUP_FILES = (RECORD, CONFIG, LOG, SPLIT, INHERITED_HASHES, BEST)
_END_KEYS = ("is_complete", "is_untested")  # the entries that `record_training_end` adds


@contextmanager
def claim_run_directory(config: Config, job: str, resuming: bool = False) -> Iterator[Path]:
    """Yield `config.output`, or a new directory under `runs/`, locked against other runs until the block ends.

    Unless `resuming`, raise `ReidError` if the run would overwrite results or another program's files.
    """
    directory = Path(config.output).expanduser() if config.output else _create_default_directory(config, job)
    directory.mkdir(parents=True, exist_ok=True)
    message = f"another run is writing to {directory}. Wait for it, or choose another output=."
    with acquire_lock(directory / ".lock", message):
        # A run that stopped before it had any result can be started again in the same directory.
        protected_files = _RESULT_FILES if read_record(directory) else (*_RESULT_FILES, *_SETUP_FILES)
        if not resuming and (existing_files := [name for name in protected_files if (directory / name).exists()]):
            hint = f"Continue it with resume={directory}, or choose" if STATE in existing_files else "Choose"
            raise ReidError(f"{directory} already holds {existing_files[0]}. {hint} another output=.")
        yield directory


def _create_default_directory(config: Config, job: str) -> Path:
    name = f"{job}-{config.model['name']}-{config.dataset['name']}-{datetime.now():%Y%m%d-%H%M%S}"
    attempts = count()
    while True:
        directory = Path("runs", f"{name}-{attempt}" if (attempt := next(attempts)) else name)
        with suppress(FileExistsError):
            directory.mkdir(parents=True)
            return directory


def build_run_record(job: str, overrides: Settings, seed: int, dataset: Dataset, runtime: Runtime) -> dict[str, Any]:
    """Return the entries of `run.json` that do not depend on a model. `overrides` are the user's nested settings."""
    device_name = torch.cuda.get_device_name(runtime.device) if runtime.device.type == "cuda" else platform.machine()
    return {
        "format": FORMAT,
        "job": job,
        "settings": dict(flatten_keys(overrides)),
        "seed": seed,
        "started": datetime.now().astimezone().isoformat(timespec="seconds"),
        "device": f"{runtime.device} ({device_name})",
        "processes": runtime.world.size,
        "threads": torch.get_num_threads(),
        "precision": runtime.precision,
        "data": {"train": dataset.train.compute_fingerprint(), "test": dataset.test.compute_fingerprint()},
        "content": {"train": dataset.train.compute_content_digest(), "test": dataset.test.compute_content_digest()},
        "versions": {"reidzoo": __version__, "python": platform.python_version()}
        | {package: version(package) for package in ("torch", "torchvision", "timm", "numpy", "pillow")},
    }


def record_run(
    directory: Path,
    job: str,
    overrides: Settings,
    config: Config,
    model: ReidModel,
    dataset: Dataset,
    runtime: Runtime,
    inherited_hashes: TrainingHashes = (),
    hook_names: Iterable[str] = (),
) -> None:
    """Write `run.json`, `config.yaml` and, for training, the files that identify the training images.

    Args:
        directory: The run directory.
        job: "train" or "evaluate".
        overrides: The user's nested settings.
        config: The composed settings.
        model: The job's model.
        dataset: The job's dataset.
        runtime: The device, precision and processes.
        inherited_hashes: The hashes of the images that the starting weights were trained on.
        hook_names: The hooks that the user's callbacks define.
    """
    is_training, is_resumed = job == "train", overrides.get("resume") is not None
    record = build_run_record(job, overrides, config.seed, dataset, runtime)
    record |= describe_provenance(config, is_training) | ({"callbacks": sorted(hook_names)} if is_training else {})
    if is_resumed:
        (directory / METRICS).unlink(missing_ok=True)  # first, so that it never appears to describe the new settings
        first_record = {key: value for key, value in read_record(directory).items() if key not in _END_KEYS}
        record = first_record | {"resumed": [*first_record.get("resumed", []), record]}
    elif digests := compute_starting_file_digests(config):
        record["weights"] = hashlib.sha256(digests).hexdigest()[:16]
    write_json(directory / RECORD, record)

    if is_training and not is_resumed:  # before the config, whose presence makes the directory resumable
        (directory / INHERITED_HASHES).unlink(missing_ok=True)
        if inherited_hashes:
            write_json(directory / INHERITED_HASHES, {"format": FORMAT, **serialize_training_hashes(inherited_hashes)})
    write_text(directory / CONFIG, _resolve_config(config, directory, model, dataset).to_yaml())
    if is_training and dataset.is_custom:
        write_split(directory / SPLIT, dataset)


def record_training_end(directory: Path, is_complete: bool, is_untested: bool) -> None:
    """Add to `run.json` whether training reached its last step, and whether the run ends without `metrics.json`."""
    write_json(directory / RECORD, read_record(directory) | {"is_complete": is_complete, "is_untested": is_untested})


def resolve_weights_source(weights: str | None) -> str | None:
    """Return `weights` as config.yaml stores it, where a path is absolute."""
    return str(Path(weights).expanduser().resolve()) if weights and not weights.startswith(HUB_PREFIX) else weights


def _resolve_config(config: Config, directory: Path, model: ReidModel, dataset: Dataset) -> Config:
    """Make paths absolute and fill in the normalization statistics, so that the run resumes from any directory."""
    training_datasets = [
        node | ({"root": root} if root else {})
        for node, root in zip(config.train.datasets or (), dataset.training_roots, strict=False)
    ]
    test_datasets = [
        node | ({"root": str(Path(node["root"]).expanduser().resolve())} if node.get("root") else {})
        for node in config.test.datasets or ()
    ]
    updates = {
        "model": config.model | {"mean": model.preprocessing.mean, "std": model.preprocessing.std},
        "dataset": config.dataset | ({} if dataset.root is None else {"root": dataset.root}),
        "weights": resolve_weights_source(config.weights),
        "train": config.train.model_copy(update={"datasets": training_datasets or None}),
        "test": config.test.model_copy(update={"datasets": test_datasets or None}),
        "output": str(directory.resolve()),
    }
    return config.model_copy(update=updates)


def write_identity_summaries(directory: Path, metrics_by_protocol: Mapping[str, Metrics]) -> None:
    """Write `identities.npz`: each test identity's contribution to rank-1 and mAP, for confidence intervals."""
    summaries: dict[str, Any] = {"format": FORMAT}
    for name, metrics in metrics_by_protocol.items():
        summaries[name] = (metrics.plain or metrics).summarize_by_identity()
        if metrics.plain:
            summaries[f"{name}.reranked"] = metrics.summarize_by_identity()
    with write_atomically(directory / IDENTITIES) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **summaries)
