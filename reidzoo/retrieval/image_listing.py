"""Listing the image files below a directory, by the absolute paths under which a gallery stores them."""

import logging
import os
from pathlib import Path
from typing import NamedTuple

from reidzoo.core.errors import ReidError, format_items
from reidzoo.runtime.files import is_image_name, list_files

log = logging.getLogger(__name__)

UNKNOWN_DIGEST = 0  # the digest of an unreadable file, and of a row that was not added as a file


class ImageListing(NamedTuple):
    """The result of `list_images`.

    Attributes:
        root: The absolute path that was listed.
        paths: The absolute paths of its images.
    """

    root: str
    paths: list[str]


def get_absolute_path(path: str | os.PathLike[str]) -> str:
    """Make `path` absolute. Symbolic links are resolved only before `..`, which refers to their target's parent."""
    name = os.path.expanduser(path)  # noqa: PTH111  (a Path per image is slow)
    if os.pardir in name and os.pardir in (parts := Path(name).parts):
        end = len(parts) - parts[::-1].index(os.pardir)
        return str(Path(*parts[:end]).resolve().joinpath(*parts[end:]))
    return os.path.abspath(name)  # noqa: PTH100


def list_images(images: str | os.PathLike[str]) -> ImageListing:
    """List one file, or the images at any depth below a directory. A directory without images is an error."""
    root = get_absolute_path(images)
    if Path(root).is_file():
        return ImageListing(root, [root])
    if not Path(root).is_dir():
        raise ReidError(f"there is no file or directory at {root}. Set images= to a directory of crops.")
    files = list(list_files(root))
    if ignored := [path for path in files if not is_image_name(path)]:
        log.info("Ignoring %s files without an image extension: %s.", f"{len(ignored):,}", format_items(ignored))
    if len(ignored) == len(files):
        raise ReidError(f"{root} contains no images. Set images= to a directory of crops.")
    return ImageListing(root, list(filter(is_image_name, files)))
