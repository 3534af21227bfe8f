"""Validating every run of a sweep before any starts, and identifying the inputs that its result depends on."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from reidzoo.config.effects import SettingEffects
from reidzoo.config.overrides import flatten_keys
from reidzoo.config.recipes import read_recipe
from reidzoo.config.schema import Config
from reidzoo.core.errors import ReidError
from reidzoo.core.options import InvalidValue
from reidzoo.core.plugins import PLUGINS_IN_FILE
from reidzoo.core.registry import DATASETS
from reidzoo.core.samples import Dataset
from reidzoo.jobs.data import build_job_dataset, read_initial_training_hashes, require_test_split
from reidzoo.jobs.further_datasets import plan_further_datasets
from reidzoo.jobs.preparation import build_job_config, check_job
from reidzoo.jobs.provenance import (
    compute_code_digests,
    compute_starting_file_digests,
    list_factories,
    list_starting_files,
)
from reidzoo.jobs.sweeps.grid import Combination, format_value
from reidzoo.runtime.downloads import DownloadError, record_weight_files
from reidzoo.zoo.build import build_download_probe
from reidzoo.zoo.checkpoint import resolve_weights_file
from reidzoo.zoo.starting_weights import compute_starting_digests
from reidzoo.zoo.weights import Weights

log = logging.getLogger(__name__)

_HINT = "To fill the cache for offline jobs, run `reidzoo download` with the same arguments on a connected machine."


@dataclass(frozen=True)
class Job:
    """A combination that can run.

    Attributes:
        combination: Its label, directory and settings.
        config: Its validated config.
        dataset: The dataset that it trains and tests on.
        data_digests: The `fingerprints` of that dataset's tables, and the digests of their `content` and `columns`.
        file_digests: The result of `compute_starting_file_digests`.
        code_digests: The result of `compute_code_digests`.
        further_digests: The digests of the tables in `test.datasets`.
    """

    combination: Combination
    config: Config
    dataset: Dataset
    data_digests: dict[str, list[str]]
    file_digests: bytes
    code_digests: dict[str, str]
    further_digests: list[str]

    @cached_property
    def effects(self) -> SettingEffects:
        """The config's settings, with the effect of each."""
        return SettingEffects(self.config, self.combination.training)

    @cached_property
    def starting_digests(self) -> dict[str, str]:
        """The result of `compute_starting_digests`."""
        return compute_starting_digests(self.config)


def plan_jobs(combinations: Sequence[Combination]) -> tuple[list[Job], dict[str, str]]:
    """Validate `combinations`.

    Returns:
        The jobs that can run, and the reason for skipping each other combination, by its name.

    Raises:
        ReidError: A name, a value or a file is invalid in itself, or no job can use one of the settings.
    """
    _require_available_weights(combinations)
    planner, jobs, skip_reasons, names_with_dataset = _Planner(), [], {}, set()
    for combination in combinations:
        job, reason = planner.build_job(combination)
        if job and not reason:
            jobs.append(job)
        else:
            skip_reasons[combination.name] = reason
        if job:
            names_with_dataset.add(combination.name)
    require_used_settings(combinations, skip_reasons, names_with_dataset)
    return jobs, skip_reasons


def require_used_settings(
    combinations: Sequence[Combination], skip_reasons: Mapping[str, str], names_with_dataset: Collection[str] = ()
) -> None:
    """Raise `ReidError` for a value that only skipped combinations have, unless it is a whole model or dataset.

    Args:
        combinations: All combinations of a sweep.
        skip_reasons: Why each skipped one cannot run, by its name.
        names_with_dataset: The combinations whose dataset was read, which uses their `dataset.*` values.
    """
    if len(skip_reasons) == len(combinations):
        raise ReidError(f"no combination can run: {next(iter(skip_reasons.values()))}")
    used_values = {
        (key, repr(value))
        for combination in combinations
        for key, value in flatten_keys(combination.settings)
        if combination.name not in skip_reasons
        or (combination.name in names_with_dataset and key.startswith("dataset."))
    }
    for combination in combinations:
        for key, value in flatten_keys(combination.settings):
            if key not in ("model.name", "weights", "dataset.name") and (key, repr(value)) not in used_values:
                setting = f"{key.removesuffix('.name')}={format_value(value)}"
                raise ReidError(f"no run can use {setting}: {skip_reasons[combination.name]}")


def check_weight_files(jobs: Sequence[Job]) -> None:
    """Log the weight files that `jobs` would download, or raise `ReidError` if `HF_HUB_OFFLINE` forbids that."""
    from huggingface_hub import is_offline_mode

    with record_weight_files(is_dry_run=True) as files:
        for job in {repr(job.config.model): job for job in jobs}.values():
            build_download_probe(job.config.model, job.dataset.info)
    if not (missing_sources := [source for source, path in files.items() if path is None]):
        return
    listing = "".join(f"\n  {source}" for source in missing_sources)
    if is_offline_mode():
        raise ReidError(f"HF_HUB_OFFLINE is set, and the cache lacks these pretrained weights:{listing}\n{_HINT}")
    log.info("The runs will download these pretrained weights:%s\n%s", listing, _HINT)


def _require_available_weights(combinations: Sequence[Combination]) -> None:
    """Fetch each `weights=`, whose header the plan needs, and report every failed download at once."""
    failures = []
    for source in dict.fromkeys(str(run.settings["weights"]) for run in combinations if run.settings.get("weights")):
        try:
            resolve_weights_file(source)
        except DownloadError as error:
            failures.append(str(error))
    if failures:
        raise ReidError("\n".join([*failures, _HINT]))


class _Planner:
    """Builds jobs, reading and hashing each distinct dataset, file and set of components once."""

    def __init__(self) -> None:
        self._cache: dict[tuple[object, str], Any] = {}

    def _call_once[Result](self, key: object, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call `function`, unless it has been called under an equal `key`, which must determine its result."""
        if (cache_key := (function, repr(key))) not in self._cache:
            self._cache[cache_key] = function(*arguments)
        return self._cache[cache_key]

    def build_job(self, combination: Combination) -> tuple[Job | None, str]:
        """Return the job, if its config is valid, and the reason why it cannot run, if any."""
        require_known_names(combination)
        if not combination.settings.get("dataset"):
            raise ReidError("no dataset is selected. Add dataset=, as in dataset=market1501,msmt17.")
        try:
            config, weights = build_job_config(combination.settings)
        except (InvalidValue, DownloadError):
            raise
        except ReidError as error:
            return None, str(error)
        training, files = combination.training, list_starting_files(config)
        file_digests = self._call_once(files, compute_starting_file_digests, config)
        code_digests = self._call_once(list_factories(config, training), compute_code_digests, config, training)
        # The starting files' training images are excluded from the test.
        data_key = config.dataset, config.train.datasets, config.train.validation, files, training
        dataset, data_digests = self._call_once(data_key, _read_dataset, config, training)
        further_key, arguments = (data_key, config.test.datasets), (config, weights, dataset, training)
        further_datasets, further_digests = self._call_once(further_key, plan_further_datasets, *arguments)
        check_key = config.model_dump(exclude={"seed"}), training
        reason = self._call_once(check_key, _find_skip_reason, *arguments, further_datasets)
        return Job(combination, config, dataset, data_digests, file_digests, code_digests, further_digests), reason


def require_known_names(combination: Combination) -> None:
    """Raise `ReidError` for the mistakes that are never a reason to skip: an unknown dataset, model or checkpoint."""
    settings = combination.settings
    if "plugins" in settings:
        raise ReidError(PLUGINS_IN_FILE)
    if settings.get("dataset"):
        DATASETS.get_options_class(settings["dataset"].get("name"))
    if name := settings.get("model", {}).get("name"):
        read_recipe(str(name))
    if weights := settings.get("weights"):
        resolve_weights_file(str(weights))


def _read_dataset(config: Config, training: bool) -> tuple[Dataset, dict[str, list[str]]]:
    dataset = build_job_dataset(config, training, read_initial_training_hashes(config))
    require_test_split(dataset)
    tables = [dataset.train, dataset.test, *([dataset.validation.test] if dataset.validation else [])]
    return dataset, {
        "fingerprints": [table.compute_fingerprint(with_poses=True) for table in tables[:2]],
        "content": [table.compute_content_digest() for table in tables],
        "columns": [table.compute_custom_column_digest() for table in tables],
    }


def _find_skip_reason(
    config: Config, weights: Weights | None, dataset: Dataset, training: bool, further_datasets: Sequence[Dataset]
) -> str:
    try:
        check_job(config, weights, dataset, training, further_datasets)
    except ReidError as error:
        return str(error)
    return ""
