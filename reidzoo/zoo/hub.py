"""Save a model in the Hugging Face Hub's layout, upload it, and load it."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from reidzoo.core.errors import ReidError
from reidzoo.core.model import ReidModel
from reidzoo.core.plugins import PluginSources, load_plugins
from reidzoo.runtime.files import claim_new_file, read_json, write_json, write_text
from reidzoo.runtime.run_files import BEST_EPOCH, CHECKPOINT_FORMAT, LAST_EPOCH, METRICS, MODEL
from reidzoo.zoo.build import ModelSource, build_model, resolve_model
from reidzoo.zoo.calibration_file import read_calibrations, write_calibrations
from reidzoo.zoo.checkpoint import ModelFingerprint, extract_weights, open_weights, save_weights
from reidzoo.zoo.download import HUB_PREFIX, REPOSITORY_FILES, download_repository
from reidzoo.zoo.model_card import get_training_terms, render_model_card
from reidzoo.zoo.private_paths import anonymize_metrics, replace_paths
from reidzoo.zoo.reproduction import read_reproduction

log = logging.getLogger(__name__)

_HUB_ACCESS_KEYWORDS = ("cache_dir", "local_files_only", "token")  # they do not affect which weights are loaded


def save_pretrained(
    model: ModelSource,
    folder: str | os.PathLike[str],
    *,
    terms: str | None = None,
    repository: str | None = None,
    include_training_hashes: bool = True,
    plugins: PluginSources = None,
) -> Path:
    """Write a model's checkpoint and model card, in the Hugging Face Hub's layout.

    If the weights are still exactly a run's, it adds the run's metrics and calibration, its resolved `recipe.yaml`, and
    `training.json` with the seed, the versions and the command that trains it again. No file holds a local path.

    Args:
        model: A model, or anything that `build_model` takes as `weights`.
        folder: The directory to write. It must be new or empty.
        terms: The license terms of your training data, for the model card.
        repository: The model's `"owner/name"` on the Hub, for the card's example.
        include_training_hashes: False omits the salted hashes that keep the training images out of later tests.
        plugins: Plugins that are not installed, as `load_plugins` takes them.

    Returns:
        The directory, which `from_pretrained` and `weights=` accept.

    Example:
        ```python
        save_pretrained("runs/my_run", "published", terms="Research use only.")
        ```
    """
    load_plugins(plugins)
    model, directory = resolve_model(model), require_empty_directory(folder)
    fingerprint = ModelFingerprint.from_model(model)
    calibrations, weights = read_calibrations(model.checkpoint, fingerprint), extract_weights(model)
    metrics, reproduction, option_paths = None, None, dict[str, str]()
    if source_directory := _find_source_directory(model, fingerprint):
        reproduction = read_reproduction(source_directory)
        metrics = _read_training_metrics(source_directory, reproduction.private_paths if reproduction else [])
    weights = replace(
        weights,
        model=replace_paths(weights.model, "model", (), option_paths),
        training_hashes=weights.training_hashes if include_training_hashes else (),
    )
    for key in option_paths:
        log.warning("%s is a path, so the checkpoint has a placeholder for it. Its users need that file.", key)
    training = reproduction.description if reproduction else None
    for caveat in training["caveats"] if training else ():
        log.warning("The published command alone may not give these weights. %s", caveat)
    source = f"{HUB_PREFIX}{repository}" if repository else "path/to/this/directory"
    with claim_new_file(directory / MODEL) as checkpoint:
        card = render_model_card(model, metrics, training, source, terms, bool(weights.training_hashes))
        write_text(directory / "README.md", card)
        write_json(directory / "config.json", {"format": CHECKPOINT_FORMAT, "model": weights.model})
        if metrics:
            write_json(directory / METRICS, metrics)
        if reproduction:
            reproduction.write_files(directory)
        if calibrations:
            write_calibrations(checkpoint, replace(fingerprint, options=weights.model), calibrations)
        save_weights(weights, checkpoint)
    return directory


def from_pretrained(source: str | os.PathLike[str], *, plugins: PluginSources = None, **keywords: Any) -> ReidModel:
    """Load a model that `save_pretrained` or `push_to_hub` wrote. No code or pickle is ever downloaded.

    Args:
        source: A local directory, or `"owner/name"` on the Hub.
        plugins: Plugins that are not installed, as `load_plugins` takes them.
        **keywords: Passed to `huggingface_hub.snapshot_download`: `revision`, `cache_dir`, `local_files_only`, `token`.

    Returns:
        The model in eval mode, on the CPU.

    Raises:
        ReidError: The download fails, or a tensor is missing, unexpected or of another shape.

    Example:
        ```python
        model = from_pretrained("my-lab/my-model", revision="v1")
        ```
    """
    load_plugins(plugins)
    is_local = isinstance(source, os.PathLike) or source.startswith((".", "/", "~")) or Path(source).exists()
    ignored = [key for key, value in keywords.items() if value is not None and key not in _HUB_ACCESS_KEYWORDS]
    if is_local and ignored:
        raise ReidError(
            f"{ignored[0]}= does not apply to the local path {source}. Leave it out. "
            "To change a model's options, pass them to build_model(weights=...)."
        )
    return build_model(weights=source if is_local else download_repository(str(source), **keywords))


def push_to_hub(
    model: ModelSource,
    repository: str,
    *,
    private: bool = True,
    terms: str | None = None,
    token: str | None = None,
    include_training_hashes: bool = True,
    plugins: PluginSources = None,
) -> str:
    """Upload what `save_pretrained` writes to the Hugging Face Hub, replacing any earlier model in the repository.

    Args:
        model: A model, or anything that `build_model` takes as `weights`.
        repository: `"owner/name"`. It is created if it does not exist.
        private: Must be False to publish, since most datasets forbid sharing weights that were trained on them.
        terms: The license terms of your training data, for the model card.
        token: A Hub access token. The default is the one from `hf auth login`.
        include_training_hashes: False omits the salted hashes that keep the training images out of later tests.
        plugins: Plugins that are not installed, as `load_plugins` takes them.

    Returns:
        The URL of the commit.

    Raises:
        ReidError: The upload fails, or the repository is public and `private` is True.

    Example:
        ```python
        push_to_hub("runs/my_run", "my-lab/my-model")
        ```
    """
    from huggingface_hub import HfApi

    load_plugins(plugins)
    model, hub, repository = resolve_model(model), HfApi(token=token), repository.removeprefix(HUB_PREFIX)
    if known_terms := get_training_terms(model):
        log.warning("The terms of these weights' training data: %s", " ".join(known_terms.values()))
    with TemporaryDirectory() as directory:
        try:
            repository = hub.create_repo(repository, private=private, exist_ok=True).repo_id
            if private and not hub.model_info(repository).private:
                raise ReidError(f"{repository} is public. To publish there, pass private=False.")
            save_pretrained(
                model, directory, terms=terms, repository=repository, include_training_hashes=include_training_hashes
            )
            # delete_patterns removes an earlier model's metrics, recipe and calibration.
            commit = hub.upload_folder(repo_id=repository, folder_path=directory, delete_patterns=REPOSITORY_FILES)
        except ReidError:
            raise
        except Exception as error:  # the Hub client's errors and its HTTP library's share no base class
            reason = " ".join(str(error).split())[:200]
            raise ReidError(f"cannot upload to {repository} ({reason}). Log in with `hf auth login`.") from None
    return commit.commit_url


def require_empty_directory(directory: str | os.PathLike[str]) -> Path:
    """Return `directory` as a path, or raise `ReidError` if it has any content."""
    if (path := Path(directory).expanduser()).exists() and any(path.iterdir()):
        raise ReidError(f"{path} is not empty. Choose a new directory.")
    return path


def _find_source_directory(model: ReidModel, fingerprint: ModelFingerprint) -> Path | None:
    """Return the run or published directory that `model` was loaded from, unless it differs from that checkpoint."""
    checkpoint = model.checkpoint
    if not (checkpoint and checkpoint.name == MODEL and checkpoint.is_file()):
        return None
    # An option that an older checkpoint lacks was at its default in the run.
    stored_model = resolve_model(replace(open_weights(str(checkpoint)), has_all_options=True))
    return checkpoint.parent if fingerprint.matches(ModelFingerprint.from_model(stored_model)) else None


def _read_training_metrics(directory: Path, private_paths: list[str]) -> dict[str, Any] | None:
    if not (directory / METRICS).is_file():
        return None
    metrics = read_json(directory / METRICS)
    return anonymize_metrics(metrics, private_paths) if metrics.get("checkpoint") in (LAST_EPOCH, BEST_EPOCH) else None
