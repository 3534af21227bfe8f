"""`reidzoo calibrate`: compute match thresholds on a labeled dataset, plot them, and store them."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from reidzoo.config.recipes import get_model_task, set_default_task
from reidzoo.core.errors import ReidError
from reidzoo.core.plugins import PluginSources, load_plugins
from reidzoo.core.samples import Dataset
from reidzoo.datasets.build import build_dataset
from reidzoo.datasets.leakage import exclude_training_identities
from reidzoo.datasets.summary import describe_dataset
from reidzoo.inference.backends.selection import MIN_IMAGES_TO_COMPILE
from reidzoo.inference.extractor import Extractor
from reidzoo.jobs.model_arguments import ModelArguments, ModelSettings, PathArgument, require_writable_gallery
from reidzoo.retrieval.calibration import CalibrationFit, fit_calibrations
from reidzoo.runtime.console import log_to_console
from reidzoo.runtime.files import require_writable, write_bytes
from reidzoo.runtime.run_files import MODEL
from reidzoo.zoo.build import ModelSource, resolve_model
from reidzoo.zoo.calibration_file import Calibrations, get_calibration_path, read_calibrations, write_calibrations
from reidzoo.zoo.checkpoint import ModelFingerprint, open_weights
from reidzoo.zoo.hub import require_empty_directory, save_pretrained

log = logging.getLogger(__name__)


@log_to_console()
def calibrate(
    weights: ModelSource | Extractor | None = None,
    dataset: Dataset | str | Mapping[str, Any] | None = None,
    rate: float = 0.01,
    *,
    images_each: float = 1,
    gallery: PathArgument | None = None,
    output: PathArgument | None = None,
    store: bool = True,
    model: ModelSettings = None,
    device: str = "auto",
    precision: str = "auto",
    compile: bool = True,
    keypoints: PathArgument = "coco",
    plugins: PluginSources = None,
    **dataset_options: Any,
) -> Calibrations:
    """Compute the thresholds below which a search answers "no match", as `reidzoo calibrate` does.

    It uses the dataset's test split, without any identity that the model was trained on. The thresholds hold for this
    model on footage like the dataset's. They are stored beside the checkpoint, and new galleries copy them.

    Args:
        weights: A run directory, a checkpoint, `"hf:owner/name"`, a model or an `Extractor`. Optional with `gallery`.
        dataset: A dataset's name, a mapping with its `name` and options, or the result of `build_dataset`.
        rate: The false-match rate: the fraction of searches for an absent identity that may return a match.
        images_each: Images per identity in the galleries that you will search. 1 is safe for any gallery, and the
            true number gives a lower threshold.
        gallery: A gallery file. Its model is calibrated, and the thresholds are stored in it instead.
        output: A new directory for a copy of the model with the thresholds. The checkpoint's are left unchanged.
        store: False leaves the checkpoint's directory and `gallery` unchanged.
        model: As in `embed_images`.
        device: As in `embed_images`.
        precision: As in `embed_images`.
        compile: As in `embed_images`.
        keypoints: As in `embed_images`.
        plugins: Plugins that are not installed, as `load_plugins` takes them.
        **dataset_options: The `dataset.*` settings, such as `root`.

    Returns:
        A `Calibration` for each search type that the dataset tests, such as `"visible to visible"`.

    Example:
        ```python
        calibrations = calibrate("runs/my_run", "folder", rate=0.05, root="my_crops")
        print(calibrations["visible to visible"].true_match_rate)
        ```
    """
    load_plugins(plugins)
    if not 0 < rate < 1:
        raise ReidError(f"rate must be between 0 and 1, such as 0.01 for 1%, got {rate:g}.")
    if not images_each >= 1:
        raise ReidError(f"images_each must be at least 1, got {images_each:g}.")
    if dataset is None:
        raise ReidError("dataset= is required. Name labeled images, as in dataset=folder dataset.root=my_crops.")
    arguments = ModelArguments(weights, model, device, precision, compile, keypoints)
    if gallery and store:
        require_writable_gallery(gallery)
    opened = arguments.open_gallery(gallery, MIN_IMAGES_TO_COMPILE) if gallery else None
    extractor = arguments.build_extractor(MIN_IMAGES_TO_COMPILE) if opened is None else opened.extractor
    dataset = _resolve_dataset(dataset, dataset_options, extractor)
    checkpoint = extractor.weights.file if store and not gallery else None
    if output is not None:
        require_writable(require_empty_directory(output) / MODEL)
    elif checkpoint:
        _require_storable_beside(checkpoint, extractor)

    fits = fit_calibrations(extractor, dataset, rate, images_each)
    calibrations = {search_type: fit.calibration for search_type, fit in fits.items()}

    fingerprint = extractor.fingerprint
    if output is not None:
        checkpoint = save_pretrained(extractor.model, output) / MODEL
        fingerprint = replace(fingerprint, options=open_weights(str(checkpoint)).model)  # with placeholders for paths
    if checkpoint:
        file = get_calibration_path(checkpoint)
        write_calibrations(checkpoint, fingerprint, read_calibrations(checkpoint, fingerprint) | calibrations)
        log.info("Wrote %s", file)
        for search_type, fit in fits.items():
            _plot_scores(file.with_suffix(f".{search_type.replace(' ', '_')}.png"), search_type, fit)
    if gallery and opened is not None and store:
        opened.calibrations.update(calibrations)
        opened.save(gallery)
        log.info("Stored the thresholds in %s", gallery)
    return calibrations


def _resolve_dataset(
    dataset: Dataset | str | Mapping[str, Any], options: dict[str, Any], extractor: Extractor
) -> Dataset:
    """Build the dataset for the model's task, and exclude the model's training identities from its test split."""
    if not isinstance(dataset, Dataset):
        settings = {"name": dataset, **options} if isinstance(dataset, str) else {**dataset, **options}
        dataset = build_dataset(**set_default_task(settings, get_model_task(extractor.name)))
    elif options:
        raise ReidError(f"{', '.join(options)} cannot be applied to a built dataset. Pass them to build_dataset(...).")
    log.info("%s", describe_dataset(dataset))
    return exclude_training_identities(dataset, extractor.weights.training_hashes)


def _require_storable_beside(checkpoint: Path, extractor: Extractor) -> None:
    """Raise, before any work, if the calibration file of `checkpoint` cannot or must not be replaced."""
    hint = "Add output=DIRECTORY to write a calibrated copy of the model."
    if checkpoint.parent.parent.name == "snapshots" or not os.access(checkpoint.parent, os.W_OK):
        raise ReidError(f"{checkpoint} is read-only or in the Hub's cache. {hint}")
    if get_calibration_path(checkpoint).exists():
        if not extractor.fingerprint.matches(ModelFingerprint.from_model(resolve_model(checkpoint))):
            raise ReidError(f"the model differs from {checkpoint}, whose calibration would be lost. {hint}")
        read_calibrations(checkpoint, extractor.fingerprint)  # raises if the file is damaged


def _plot_scores(file: Path, search_type: str, fit: CalibrationFit) -> None:
    """Write histograms of the true-match and impostor scores, with the threshold."""
    from reidzoo.reports.charts import FALSE_MATCH_COLOR, TRUE_MATCH_COLOR, create_axes, render_png

    figure, axes = create_axes(f"Best score per query: {search_type}", "Score", "Queries")
    true_scores, impostor_scores = (
        scores[np.isfinite(scores)] for scores in (fit.true_match_scores, fit.impostor_scores)
    )
    edges = np.histogram_bin_edges(np.concatenate([impostor_scores, true_scores]), 50)
    for label, scores, color in (
        ("Same identity", true_scores, TRUE_MATCH_COLOR),
        ("Other identities", impostor_scores, FALSE_MATCH_COLOR),
    ):
        axes.stairs(np.histogram(scores, edges)[0], edges, fill=True, alpha=0.5, color=color, label=label)
    gallery_size = fit.calibration.gallery_size
    min_score = fit.calibration.threshold(gallery_size).score
    axes.axvline(
        min_score, color="black", linestyle="--", label=f"Threshold {min_score:.3f}, for {gallery_size:,} images"
    )
    axes.margins(y=0.45)  # space for the legend
    axes.legend(loc="upper left", edgecolor="none", framealpha=1)
    write_bytes(file, render_png(figure))
    log.info("Wrote %s", file)
