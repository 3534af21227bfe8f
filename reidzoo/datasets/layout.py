"""Building blocks for dataset readers: the shared settings, finding a dataset's root, and parsing its file names.

dukemtmc.py is a short example of their use.
"""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
from pydantic import NonNegativeInt

from reidzoo.core.errors import ReidError, format_items
from reidzoo.core.options import Effect, File, Options
from reidzoo.core.samples import Dataset, Protocol, SampleTable, Task, Trial
from reidzoo.datasets.captions import Directions
from reidzoo.runtime.files import is_generated_figure, is_image_name

log = logging.getLogger(__name__)

MARKET_FOLDERS = ("bounding_box_train", "query", "bounding_box_test")
SEARCH_DEPTH = 3
_IGNORED_NAMES = {"__macosx", "pytorch"}  # left by macOS's zip, and by a well-known conversion script

ImageRow = tuple[str | Path, int | str, int | str | None]  # path, identity, camera


class DatasetOptions(Options):
    """The settings that every dataset has. A reader's settings subclass it.

    Attributes:
        root: Where the data is.
        holdout: Test on this many training identities instead of the test split.

    Examples:
        >>> class MyOptions(DatasetOptions):
        ...     night_only: bool = False
    """

    root: Annotated[str | None, Effect.LOCAL] = None
    holdout: NonNegativeInt = 0


class CaptionedOptions(DatasetOptions):
    """The settings of a dataset with captions.

    Attributes:
        directions: Whether captions query images, images query captions, or both.
        keypoints: A keypoints file, for models that read poses.
        phrases: A JSON file with the captions' noun phrases.
    """

    directions: Directions = "text_to_image"
    keypoints: Annotated[File | None, Effect.LOCAL] = None
    phrases: Annotated[File | None, Effect.LOCAL] = None


class AnyTaskOptions(CaptionedOptions):
    """The settings of a dataset that serves any `task`. In a job, the default is the model's task."""

    follows_model: ClassVar[bool] = True

    task: Task = "person"


class VehicleOptions(DatasetOptions):
    """The settings of a vehicle dataset, on which a recipe made for people gets a square input."""

    subject: ClassVar[str] = "vehicle"


@dataclass(frozen=True)
class Layout:
    """How to find a dataset on disk.

    Attributes:
        title: The dataset's name in messages.
        directory_names: The usual names of its directory under `$REIDZOO_DATA` or `./data`.
        markers: Alternative lists of entries. The root is the directory that has every entry of one list.
        source: A sentence that says where to get the dataset.

    Examples:
        >>> Layout("My dataset", ["mydata"], [("train", "query", "gallery")], "Ask its authors.").find_root(None)
    """

    title: str
    directory_names: Sequence[str]
    markers: Sequence[Sequence[str]]
    source: str

    def find_root(self, root_setting: str | None) -> Path:
        """Return the one matching directory at most three levels below `root_setting`, the value of `dataset.root`."""
        parent = Path(root_setting or os.environ.get("REIDZOO_DATA") or "data").expanduser()
        entries = list_entries(parent)
        start_directories = [entries[name.lower()] for name in self.directory_names if name.lower() in entries]
        start_directories = start_directories or [parent if root_setting else parent / self.directory_names[0]]
        roots = sorted(
            {root.resolve() for start in start_directories for root in self._find_roots(start, SEARCH_DEPTH)}
        )
        if len(roots) > 1:
            raise ReidError(f"found {self.title} more than once: {format_items(roots)}. Name one with dataset.root=.")
        if not roots:
            state = (
                f"contains {format_items(list_entries(start_directories[0]), 6) or 'nothing'}"
                if start_directories[0].is_dir()
                else "is not a directory"
            )
            expected = "; or ".join(", ".join(markers) for markers in self.markers)
            raise ReidError(
                f"{self.title} was not found: {start_directories[0]} {state}. Set dataset.root= to a directory "
                f"that has, at most {SEARCH_DEPTH} levels down: {expected}. {self.source}"
            )
        return roots[0]

    def _find_roots(self, directory: Path, depth: int) -> list[Path]:
        entries = list_entries(directory)
        if any(all(marker.lower() in entries for marker in markers) for markers in self.markers):
            return [directory]
        below = [path for path in entries.values() if depth and path.is_dir()]
        return [root for path in below for root in self._find_roots(path, depth - 1)]


def list_entries(directory: Path) -> dict[str, Path]:
    """Return a directory's entries by lower-case name, without images and hidden files."""
    is_readable = os.access(directory, os.R_OK) and directory.is_dir()
    names = sorted(os.listdir(directory)) if is_readable else []  # noqa: PTH208  (a Path per image is slow)
    return {
        name.lower(): directory / name
        for name in names
        if not (name.startswith(".") or name.lower() in _IGNORED_NAMES or is_image_name(name))
    }


def find_child(directory: Path, name: str) -> Path:
    """Return `directory / name`, matching `name` in any letter case."""
    entry = list_entries(directory).get(name.lower())
    if entry is None:
        raise ReidError(f"{directory} has no '{name}'. Extract the full dataset there.")
    return entry


@dataclass(frozen=True)
class Naming:
    """The pattern of a dataset's file names, which distinguishes datasets that have the same directories.

    Attributes:
        start: A regular expression for the start of a file name. Its groups match integers.
        example: A valid name, for error messages.
    """

    start: str
    example: str

    def parse_numbers(self, path: str) -> tuple[int, ...]:
        """Return the integers in the file name of `path`, or raise ReidError if it does not match."""
        match = re.match(self.start, os.path.basename(path), re.IGNORECASE)  # noqa: PTH119
        if match is None:
            raise ReidError(
                f"{path} is not named like {self.example}. Check dataset= and dataset.root=, move the file out, "
                "or list your images with dataset=table."
            )
        return tuple(int(number) for number in match.groups())


def list_directory_images(directory: Path) -> list[str]:
    """Return the image paths in `directory` in code-point order, which the sampled galleries depend on."""
    with os.scandir(directory) as listing:
        return sorted(entry.path for entry in listing if is_image_name(entry.name) and entry.name[0] != ".")


def read_market_style_rows(directory: Path, naming: Naming) -> list[ImageRow]:
    """Return a row for each image in `directory`. `naming` gives the identity and the camera."""
    paths = list_directory_images(directory)
    if not paths:
        raise ReidError(f"{directory} contains no images. Extract the full dataset there.")
    return [(path, identity, camera) for path in paths for identity, camera in [naming.parse_numbers(path)]]


def market_style_splits(root: Path, naming: Naming) -> list[list[ImageRow]]:
    """Return the training, query and gallery rows of a dataset with Market-1501's three directories."""
    return [read_market_style_rows(find_child(root, name), naming) for name in MARKET_FOLDERS]


def require_files(paths: Sequence[str | Path], list_file: Path) -> None:
    """Raise ReidError if any of `paths` is missing, or is a visualization that reidzoo wrote."""
    missing = [path for path in paths if not os.path.isfile(path)]  # noqa: PTH113
    if missing:
        raise ReidError(f"{list_file} lists images that do not exist: {format_items(missing)}. Restore them.")
    if figures := [path for path in paths if is_generated_figure(str(path))]:
        raise ReidError(f"{list_file} lists figures that reidzoo drew: {format_items(figures)}. Remove their rows.")


def warn_if_counts_differ(root: Path | None, description: str, counts: Sequence[int], published: Sequence[int]) -> None:
    """Log a warning if `counts` differ from the `published` ones."""
    if tuple(counts) != tuple(published):
        message = "%s has %s %s where %s are published, so its scores are not comparable."
        log.warning(message, root, tuple(counts), description, tuple(published))


def fixed_split(
    name: str,
    root: Path | None,
    splits: Sequence[Sequence[ImageRow]],
    variant: str = "",
    published: Sequence[int] | None = None,
) -> Dataset:
    """Build a dataset with one cross-camera trial.

    Args:
        name: The registered name.
        root: The directory that it was read from.
        splits: The training, query and gallery rows, each a (path, identity, camera) tuple.
        variant: Whatever distinguishes this version in results.
        published: The three published row counts. Other counts give a warning.
    """
    train, query, gallery = splits
    trial = Trial(np.arange(len(query)), len(query) + np.arange(len(gallery)))
    if published is not None:
        warn_if_counts_differ(root, "training, query and gallery images", [len(split) for split in splits], published)
    tables = SampleTable.from_images(train), SampleTable.from_images([*query, *gallery])
    return Dataset(name, *tables, [Protocol("cross_camera", [trial])], variant, None if root is None else str(root))
