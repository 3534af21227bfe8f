"""`inspect_dataset`: counts a dataset's splits, finds what would invalidate a run, and draws a training batch."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch

from reidzoo.config.merging import merge_settings
from reidzoo.config.overrides import nest_keys
from reidzoo.config.schema import Config
from reidzoo.core.errors import ReidError, format_items
from reidzoo.core.plugins import load_plugins
from reidzoo.core.samples import IMAGE_MODALITIES, Dataset
from reidzoo.datasets.summary import (
    SplitCounts,
    count_splits,
    describe_dataset,
    find_shared_identities,
    find_unmatched_queries,
)
from reidzoo.inference.encoding import build_loader
from reidzoo.jobs.data import (
    exclude_training_images,
    read_initial_training_hashes,
    read_test_dataset,
    select_training_rows,
)
from reidzoo.jobs.preparation import build_job_config, check_job
from reidzoo.loading.augment import build_augmentations
from reidzoo.loading.decode import UnreadableImage, inspect_images
from reidzoo.reports.charts import render_png
from reidzoo.reports.sheet import Sheet
from reidzoo.runtime.console import escape_control_characters, log_to_console
from reidzoo.runtime.devices import Runtime
from reidzoo.runtime.files import require_new_file, write_bytes
from reidzoo.zoo.build import create_model, disable_pretraining

DEFAULT_RECIPE = "bot"  # supplies the image size and the augmentations if no model is named
MAX_LISTED_ITEMS = 10
DRAWN_IDENTITY_COUNT, DRAWN_IMAGES_PER_IDENTITY = 4, 12


@dataclass(frozen=True)
class DatasetInspection:
    """The result of `inspect_dataset`. `str()` gives the text that `reidzoo inspect` prints.

    Attributes:
        summary: The dataset's name, protocol and counts as a text table.
        splits: The counts of `train`, and of `query` and `gallery` if there is a test split.
        image_count: The number of distinct image files.
        unmatched_queries: The queries that have no valid match. None if there is no test that can be scored.
        single_image_identities: The training identities that have only one image.
        shared_identities: The labels in both training and test. None for a public dataset, which may reuse labels.
        leaked_images: Groups of paths with equal pixels that occur in both training and test.
        duplicate_test_images: Groups of paths with equal pixels that occur more than once in the test.
        unreadable_images: The reason why each unreadable file cannot be decoded, by path.
        recipe_name: The model whose augmentations the visualization shows.
        visualization_path: The PNG file of augmented training images, or None if there are none to draw.
        errors: A message for each problem that would stop a run or invalidate its scores.
    """

    summary: str
    splits: dict[str, SplitCounts]
    image_count: int
    unmatched_queries: list[str] | None
    single_image_identities: list[str]
    shared_identities: list[str] | None
    leaked_images: list[list[str]]
    duplicate_test_images: list[list[str]]
    unreadable_images: dict[str, str]
    recipe_name: str
    visualization_path: Path | None
    errors: list[str]

    def __str__(self) -> str:
        findings = {
            "queries have no valid match": self.unmatched_queries,
            "training identities have only one image": self.single_image_identities,
            "identities are in both training and test": self.shared_identities,
            "images are in both training and test": [" = ".join(paths) for paths in self.leaked_images],
            "test images have a copy": [" = ".join(paths) for paths in self.duplicate_test_images],
        }
        lines = [
            f"{len(items):,} {description}{': ' * bool(items)}{format_items(items, MAX_LISTED_ITEMS)}."
            for description, items in findings.items()
            if items is not None
        ]
        lines += [f"{path}: {reason}" for path, reason in self.unreadable_images.items()]
        if not self.unreadable_images:
            lines.append(f"All {self.image_count:,} images can be read.")
        if self.visualization_path:
            lines.append(f"Wrote training images as {self.recipe_name} augments them: {self.visualization_path}")
        return "\n".join([self.summary, *map(escape_control_characters, lines)])


@log_to_console()
def inspect_dataset(settings: Mapping[str, Any] | None = None, /, **keywords: Any) -> DatasetInspection:
    """Decode every image of a dataset and report its problems, as `reidzoo inspect` does.

    With `model` or `weights`, the recipe is also checked against the data. A visualization of augmented training
    images is written to `output`, or to a new file under `runs/`.

    Args:
        settings: The settings of the command line, with dotted or nested keys.
        **keywords: More settings, which are merged over `settings`.

    Returns:
        The counts and the problems. ReidError is raised only for invalid settings or labels.

    Examples:
        >>> inspection = inspect_dataset(dataset={"name": "folder", "root": "my_crops"})
        >>> inspection.splits["train"].identity_count, inspection.unreadable_images, inspection.errors
    """
    overrides = merge_settings(nest_keys(settings or {}), nest_keys(keywords))
    load_plugins(overrides.pop("plugins", None))
    output = overrides.pop("output", None)
    file = require_new_file(output) if output else None
    has_model = bool(overrides.get("model", {}).get("name") or overrides.get("weights"))
    if not has_model:
        overrides["model"] = overrides.get("model", {}) | {"name": DEFAULT_RECIPE}
    config, weights = build_job_config(overrides)
    test_dataset, errors, unmatched_queries = read_test_dataset(config), list[str](), None
    dataset = select_training_rows(config, test_dataset)
    try:
        dataset = exclude_training_images(dataset, test_dataset, read_initial_training_hashes(config))
    except ReidError as error:
        errors.append(str(error))
    try:
        if dataset.has_test_split:
            unmatched_queries = dataset.test.source[find_unmatched_queries(dataset.test, dataset.protocols[0])].tolist()
        if has_model:
            check_job(config, weights, dataset, training=True)
    except ReidError as error:
        errors.append(str(error))

    paths, training_rows = dataset.list_image_paths(), dataset.train.find_rows(*IMAGE_MODALITIES)
    copies, unreadable_images = _group_by_pixels(paths)
    training_paths, test_paths = set(dataset.train.source[training_rows]), set(dataset.test.source)
    leaked_images = [group for group in copies if training_paths.intersection(group) and test_paths.intersection(group)]
    if unreadable_images:
        errors.append(f"{len(unreadable_images):,} of {len(paths):,} images cannot be read. Replace or remove them.")
    if leaked_images and dataset.is_custom:
        errors.append(f"{len(leaked_images):,} test images are also trained on. Remove them from one split.")

    if readable_rows := [row for row in training_rows if dataset.train.source[row] not in unreadable_images]:
        file = file or require_new_file(f"runs/inspect-{dataset.name}-{datetime.now():%Y%m%d-%H%M%S-%f}.png")
        write_bytes(file, _render_training_images(config, dataset, np.array(readable_rows)))
    image_counts = np.bincount(dataset.train.identity[training_rows].astype(int))
    return DatasetInspection(
        summary=describe_dataset(dataset),
        splits=count_splits(dataset),
        image_count=len(paths),
        unmatched_queries=unmatched_queries,
        single_image_identities=[dataset.identity_names[index] for index in np.flatnonzero(image_counts == 1).tolist()],
        shared_identities=find_shared_identities(dataset) if dataset.is_custom else None,
        leaked_images=leaked_images,
        duplicate_test_images=[group for group in copies if len(test_paths.intersection(group)) > 1],
        unreadable_images=unreadable_images,
        recipe_name=config.model["name"],
        visualization_path=file if readable_rows else None,
        errors=errors,
    )


def _group_by_pixels(paths: list[str]) -> tuple[list[list[str]], dict[str, str]]:
    """Return the readable paths grouped by equal pixels, and the reason for each unreadable one."""
    groups, reasons = defaultdict(list), {}
    for path, result in inspect_images(paths).items():
        if isinstance(result, UnreadableImage):
            reasons[path] = result.reason
        else:
            groups[result].append(path)
    return list(groups.values()), reasons


def _render_training_images(config: Config, dataset: Dataset, rows: np.ndarray) -> bytes:
    """Return a PNG image with one line of augmented images for each of a few identities among `rows`."""
    generator, groups = np.random.default_rng(config.seed), dataset.train.group_rows_by_identity(rows)
    plan = [
        np.resize(generator.permutation(groups[index]), DRAWN_IMAGES_PER_IDENTITY)
        for index in generator.permutation(len(groups))[:DRAWN_IDENTITY_COUNT]
    ]
    with torch.random.fork_rng(devices=[]):
        model = create_model(disable_pretraining(config.model), dataset.info)
        loader, preprocessing = build_loader(model, dataset.train, "", Runtime.choose("cpu")), model.preprocessing
        torch.default_generator.manual_seed(config.seed)
        batches = list(loader.iter_batches(plan, build_augmentations(config.augment, preprocessing)))
    sheet = Sheet(preprocessing.size, len(plan), DRAWN_IMAGES_PER_IDENTITY)
    mean, std = preprocessing.get_statistics(loader.device)
    for line, batch in enumerate(batches):
        sheet.draw_text(line, -0.6, dataset.identity_names[int(batch.identity[0])][:30], "right")
        for column, image in enumerate(batch.images):
            sheet.draw_image(line, column, (image * std + mean).clamp(0, 1).permute(1, 2, 0).numpy())
    return render_png(sheet.figure)
