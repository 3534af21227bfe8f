"""`reidzoo download`: fill the cache with the weight files that later jobs need, so that they run offline."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from reidzoo.config.merging import merge_settings
from reidzoo.config.overrides import nest_keys
from reidzoo.core.errors import ReidError
from reidzoo.core.options import InvalidValue
from reidzoo.inference.pose_detector import load_keypoint_detector
from reidzoo.jobs.provenance import list_starting_files
from reidzoo.jobs.sweeps.arguments import parse_sweep_arguments
from reidzoo.jobs.sweeps.grid import Combination
from reidzoo.jobs.sweeps.plan import require_known_names, require_used_settings
from reidzoo.runtime.console import log_to_console
from reidzoo.runtime.downloads import DownloadError, record_weight_files
from reidzoo.zoo.build import build_download_probe, configure
from reidzoo.zoo.download import HUB_PREFIX, download_repository

log = logging.getLogger(__name__)


@log_to_console()
def download_weights(
    settings: Mapping[str, Any] | None = None,
    /,
    *,
    grid: Mapping[str, Sequence[Any]] | None = None,
    **keywords: Any,
) -> dict[str, Path]:
    """Download every weight file that some models or a sweep need, as `reidzoo download` does.

    Each distinct model is built once, so the files are those that its job would fetch. No dataset is read. A model
    that reads poses also gets the keypoint detector, unless `dataset.keypoints` is set.

    Args:
        settings: The settings of `benchmark` or `train`, including `model`, `weights` or `sweep`, and any `plugins`.
            `model` and `weights` may be lists.
        grid: A list of values for each dotted key, as `benchmark` takes it.
        **keywords: More settings, which are merged over `settings`.

    Returns:
        The path of each file in the cache, by its source.

    Raises:
        ReidError: A setting is invalid, or a download failed. The other files are still downloaded.

    Example:
        ```python
        download_weights(model=["gltt", "bot"], preset="small")
        download_weights(sweep="gltt_ablation")
        ```
    """
    arguments = {**(settings or {}), **keywords}
    lists = {key: values for key in ("model", "weights") if isinstance(values := arguments.get(key), list | tuple)}
    layers = ({key: layer[key] for key in layer if key not in lists} for layer in (settings or {}, keywords))
    overrides = merge_settings(*map(nest_keys, layers))
    overrides.pop("resume", None)  # so that a whole `train` command is accepted
    combinations = parse_sweep_arguments(overrides, {**lists, **(grid or {})}).combinations

    failures, skip_reasons, built_models = [], {}, set[str]()
    with record_weight_files(is_dry_run=False) as files:
        for combination in combinations:
            try:
                _fetch_files(combination, built_models)
            except (DownloadError, OSError) as error:
                failures.append(str(error))
            except _UnusableSettings as error:
                skip_reasons[combination.name] = str(error)
    require_used_settings(combinations, skip_reasons)
    for label, reason in {
        run.label: skip_reasons[run.name] for run in combinations if run.name in skip_reasons
    }.items():
        log.warning("Skipping %s: %s", label, reason)
    if failures:
        raise ReidError("\n".join(dict.fromkeys(failures)))
    return {source: path for source, path in files.items() if path}


class _UnusableSettings(Exception):
    """A combination that `benchmark` would skip."""


def _fetch_files(combination: Combination, built_models: set[str]) -> None:
    """Build the combination's model, unless it is in `built_models`, to which it is added."""
    require_known_names(combination)
    try:
        config, weights = configure(combination.settings)
        for source in list_starting_files(config):
            if source.startswith(HUB_PREFIX):
                download_repository(source)
        needs_detector = not config.dataset.get("keypoints")
        if (key := repr((config.model, needs_detector))) in built_models:
            return
        model = build_download_probe(config.model, weights.trained_on if weights else None)
    except (DownloadError, InvalidValue):
        raise
    except ReidError as error:
        raise _UnusableSettings(str(error)) from None
    if model.uses_keypoints and needs_detector:
        with torch.random.fork_rng([]):
            load_keypoint_detector("coco", torch.device("cpu"))
    built_models.add(key)
