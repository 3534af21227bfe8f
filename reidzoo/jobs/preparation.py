"""What `train` and `evaluate` do before they start: compose the settings, read the dataset, and check the job."""

import logging
from collections.abc import Sequence
from pathlib import Path

from reidzoo.config.overrides import Settings
from reidzoo.config.schema import Config
from reidzoo.core.image_hashes import TrainingHashes
from reidzoo.core.samples import Dataset
from reidzoo.datasets.summary import describe_dataset
from reidzoo.jobs.auto_resume import AUTO
from reidzoo.jobs.checks import require_testable, require_trainable, require_unseen_split
from reidzoo.jobs.data import build_job_dataset
from reidzoo.jobs.resume import load_resumed_config
from reidzoo.runtime.devices import Runtime
from reidzoo.training.stages import plan_stages
from reidzoo.zoo.build import configure, create_model, disable_pretraining
from reidzoo.zoo.weights import Weights

log = logging.getLogger(__name__)


def build_job_config(overrides: Settings) -> tuple[Config, Weights | None]:
    """Compose a job's config from the user's nested `overrides`, or from the run directory that they resume.

    Returns:
        The config, and the weights that `weights=` names. A resumed run has none.
    """
    settings = {key: value for key, value in overrides.items() if key != "resume"}
    if overrides.get("resume") in (None, AUTO):
        return configure(settings)
    return load_resumed_config(Path(overrides["resume"]).expanduser(), settings), None


def read_job_dataset(
    config: Config, training: bool, inherited_hashes: TrainingHashes, resuming: bool = False
) -> Dataset:
    """Return the result of `build_job_dataset`, and log its summary."""
    dataset = build_job_dataset(config, training, inherited_hashes, resuming)
    log.info("%s", describe_dataset(dataset))
    return dataset


def check_job(
    config: Config, weights: Weights | None, dataset: Dataset, training: bool, further_datasets: Sequence[Dataset] = ()
) -> None:
    """Raise the errors that the job would raise before its first step, without downloading or writing anything."""
    runtime = Runtime.choose(config.device, config.precision)
    if weights is not None:
        require_unseen_split(weights, dataset)
    model = create_model(disable_pretraining(config.model), weights.trained_on if weights else dataset.info)
    for test_dataset in (dataset, *further_datasets):
        require_testable(model, test_dataset, config)
    if training:
        require_trainable(dataset)
        plan_stages(config, model, dataset, runtime)
