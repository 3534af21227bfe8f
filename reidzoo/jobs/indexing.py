"""`reidzoo index`: create a gallery file, or add to and remove from an existing one."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from reidzoo.core.errors import ReidError, format_items
from reidzoo.core.plugins import PluginSources, load_plugins
from reidzoo.inference.extractor import Extractor
from reidzoo.inference.features_file import Features
from reidzoo.jobs.model_arguments import (
    ModelArguments,
    ModelSettings,
    PathArgument,
    reject_unused_modality,
    require_writable_gallery,
)
from reidzoo.jobs.skipped_images import SkippedImages, require_no_skipped_images
from reidzoo.retrieval.directory_sync import MissingPolicy, find_changed_files
from reidzoo.retrieval.gallery import DEFAULT_RECALL, Gallery, require_approximate_search
from reidzoo.retrieval.image_listing import ImageListing, get_absolute_path, list_images
from reidzoo.runtime.console import log_to_console
from reidzoo.runtime.files import claim_new_file

if TYPE_CHECKING:
    from reidzoo.zoo.build import ModelSource


@dataclass(frozen=True)
class IndexResult:
    """What `index_images` wrote.

    Attributes:
        gallery: The saved gallery, ready to search.
        output: Its file.
        image_count: The number of image files under `images`, including unchanged and skipped ones.
        skipped: For each image that could not be decoded, its path and the reason.
    """

    gallery: Gallery
    output: Path
    image_count: int
    skipped: dict[str, str]


@log_to_console()
def index_images(
    weights: "ModelSource | Extractor | None" = None,
    images: PathArgument | None = None,
    output: PathArgument | None = None,
    *,
    gallery: PathArgument | None = None,
    features: PathArgument | None = None,
    remove: PathArgument | None = None,
    missing: MissingPolicy = "error",
    approximate: bool | None = None,
    recall: float | None = None,
    modality: str | None = None,
    model: ModelSettings = None,
    device: str = "auto",
    precision: str = "auto",
    compile: bool = True,
    keypoints: PathArgument = "coco",
    plugins: PluginSources = None,
) -> IndexResult:
    """Create or change a gallery file, as `reidzoo index` does. It requires faiss.

    A new gallery needs `weights`, `output`, and `images` or `features`. To change one, pass `gallery`.
    Unreadable images are logged and skipped, and the result lists them.

    Args:
        weights: A run directory, a checkpoint, `"hf:owner/name"`, a model or an `Extractor`. Optional with `gallery`.
        images: A directory or file to add. Only new and changed files are encoded, and moved files are renamed.
        output: The gallery file to create. An existing file is an error.
        gallery: An existing gallery file. It is changed in place, unless `output` names a new file.
        features: A file from `embed_images` to add. It must come from the same model.
        remove: A file to remove from the gallery, or a directory whose files to remove.
        missing: For indexed files under `images` that no longer exist: `"error"`, `"drop"` or `"keep"`.
        approximate: True switches to approximate search, and False to exact search. None changes nothing.
        recall: The fraction of the ten best matches that approximate search must find, 0.95 by default.
            It implies `approximate=True`.
        modality: The modality of `images`: `"visible"`, the default, or `"infrared"`.
        model: As in `embed_images`.
        device: As in `embed_images`.
        precision: As in `embed_images`.
        compile: As in `embed_images`.
        keypoints: As in `embed_images`.
        plugins: Plugins that are not installed, as `load_plugins` takes them.

    Returns:
        The gallery, its file, and the skipped images.

    Example:
        ```python
        index_images(weights="runs/my_run", images="crops", output="crops.gallery")
        result = index_images(gallery="crops.gallery", images="more_crops", remove="crops/day1")
        print(len(result.gallery))
        ```
    """
    load_plugins(plugins)
    if gallery is None and not (output and (images or features)):
        raise ReidError("pass images=DIRECTORY and output=FILE to create a gallery, or gallery=FILE to change one.")
    if missing != "error" and not images:
        raise ReidError(f"missing={missing} applies to the files of a directory. Add images=DIRECTORY.")
    if approximate is False and recall is not None:
        raise ReidError("recall= applies to approximate search. Remove recall= or approximate=false.")
    target_recall = DEFAULT_RECALL if approximate and recall is None else recall
    arguments, skipped = ModelArguments(weights, model, device, precision, compile, keypoints), SkippedImages()

    with _claim_destination(output, gallery) as file:
        listing = list_images(images) if images else None
        stored = _read_current_features(Path(features).expanduser()) if features else None
        if listing is None:
            reject_unused_modality(modality, (stored.modality if stored else "visible",), "it describes images=")
        image_count = len(listing.paths) if listing else 0
        target = (
            arguments.open_gallery(gallery, image_count) if gallery else Gallery(arguments.build_extractor(image_count))
        )
        if target_recall is not None:
            require_approximate_search(target.extractor, target_recall)

        if remove:
            listing = _remove_path(target, remove, listing)
        if stored:
            target.add_features(stored.features, stored.paths, stored.model, stored.modality)
        if listing:
            target.add_directory(listing, missing=missing, modality=modality or "visible", unreadable=skipped)
        if not (gallery or len(target)):
            require_no_skipped_images(skipped.reasons, image_count)
        if target_recall is not None:
            target.approximate(target_recall)
        elif approximate is False:
            target.exact()
        target.save(file)
    return IndexResult(target, file, image_count, skipped.reasons)


def _claim_destination(output: PathArgument | None, gallery: PathArgument | None) -> AbstractContextManager[Path]:
    if gallery and not output:
        return nullcontext(require_writable_gallery(gallery))
    if (path := Path(output or "").expanduser()).exists():
        raise ReidError(f"{output} already exists. Add to it with gallery={output}, or choose another output=.")
    return claim_new_file(path)


def _read_current_features(file: Path) -> Features:
    stored = Features.read(file)
    if changed_paths := find_changed_files(dict(zip(stored.paths, stored.digests, strict=False))):
        raise ReidError(
            f"{len(changed_paths):,} images have changed since {file} was written: {format_items(changed_paths)}. "
            "Run `reidzoo embed` again, or index them with images=."
        )
    return stored


def _remove_path(gallery: Gallery, path: PathArgument, listing: ImageListing | None) -> ImageListing | None:
    """Remove the rows at or below `path`, and return `listing` without them, so that they are not added again."""
    prefix = get_absolute_path(path).rstrip(os.sep) + os.sep
    gallery.remove([name for name in gallery.names if name.startswith(prefix)] or path)
    if listing is None or (listing.root + os.sep).startswith(prefix):  # removing all of images= encodes it again
        return listing
    return listing._replace(paths=[name for name in listing.paths if not (name + os.sep).startswith(prefix)])
