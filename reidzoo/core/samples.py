"""The data model: a `Dataset` is a training table, a test table, and the protocols that score the test table.

A `SampleTable` has one row per image or caption, in named columns. It holds paths and labels, never pixels.
"""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from reidzoo.core.digests import compute_file_digests
from reidzoo.core.errors import ReidError, make_unknown_name_error
from reidzoo.core.junk import IMAGE_DIGEST, STANDARD_JUNK, Junk
from reidzoo.core.labels import format_column, is_numeric_column
from reidzoo.core.text import split_words

UNKNOWN = -1  # the value of a missing integer label
KEYPOINTS = 14  # per image
POSE = "keypoints14"  # the extra column that augmentations move with the image; see core/pose.py
VIEWPOINT = "viewpoint"  # the extra column of a vehicle's orientation, or UNKNOWN
PAIR = "pair"  # the extra column in which an image and its captions have the same number
RESERVED_COLUMNS = ("source", "identity", "camera", "modality", IMAGE_DIGEST, POSE, VIEWPOINT, PAIR)
_VIEWPOINT_SEPARATOR = "|viewpoint="


class Modality(IntEnum):
    """The values of a table's `modality` column."""

    VISIBLE = 0
    INFRARED = 1
    TEXT = 2


IMAGE_MODALITIES = (Modality.VISIBLE, Modality.INFRARED)
Task = Literal["person", "infrared", "vehicle", "text"]
_MODALITIES_BY_NAME = {
    **dict.fromkeys(("visible", "vis", "rgb", "colour", "color"), Modality.VISIBLE),
    **dict.fromkeys(("infrared", "ir", "nir", "thermal"), Modality.INFRARED),
}


def parse_image_modality(name: str) -> Modality:
    """Return the image modality for a name such as "rgb" or "thermal", in any letter case."""
    if name.lower() not in _MODALITIES_BY_NAME:
        raise make_unknown_name_error("modality", name, _MODALITIES_BY_NAME)
    return _MODALITIES_BY_NAME[name.lower()]


def mask_cameras(names: Iterable[str], unknown_cameras: frozenset[str]) -> tuple[str, ...]:
    """Rename the `unknown_cameras` among `names`, so that `DatasetInfo.find_camera_indices` maps them to UNKNOWN."""
    return tuple("\0" * (name.partition(_VIEWPOINT_SEPARATOR)[0] in unknown_cameras) + name for name in names)


@dataclass(frozen=True)
class SampleTable:
    """Equal-length columns with one row per image or caption. Labels are integers or strings.

    Attributes:
        source: `[row_count]` image paths or captions, of dtype object.
        identity: `[row_count]` identity labels.
        camera: `[row_count]` camera labels, or None if there are none.
        modality: `[row_count]` `Modality` values.
        extras: Further columns by name, such as `clothes_id`, `track_id` or `timestamp`, each `[row_count, ...]`.
            The numeric ones reach models and loss terms as `Batch.extras`.
        unknown_cameras: Cameras that are new to the job's model, even if it has cameras with the same labels.
        custom_columns: The names of the `extras` that came from a user's file and that reidzoo does not read.
        dataset_name: The name of the dataset that the rows belong to. `build_dataset` sets it.
        training_cameras: That dataset's `info.cameras`, which gives any subset of its rows the same camera indices.

    Examples:
        >>> table = SampleTable.from_images([("a.jpg", "anna", 1), ("b.jpg", "ben", 2)])
        >>> table.take(table.camera == 2).get_column("identity")
        array(['ben'], dtype='<U4')
    """

    source: np.ndarray
    identity: np.ndarray
    camera: np.ndarray | None
    modality: np.ndarray
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)
    unknown_cameras: frozenset[str] = frozenset()
    custom_columns: frozenset[str] = frozenset()
    dataset_name: str | None = None
    training_cameras: tuple[str, ...] = ()

    @classmethod
    def from_images(cls, rows: Iterable[tuple[Any, Any, Any]], modality: Modality = Modality.VISIBLE) -> Self:
        """Build a table from (path, identity, camera) rows. If any camera is None, the table has no cameras."""
        paths, identities, cameras = tuple(zip(*rows, strict=True)) or ((), (), ())
        return cls(
            source=np.array([str(path) for path in paths], dtype=object),
            identity=np.array(identities),
            camera=None if None in cameras else np.array(cameras),
            modality=np.full(len(paths), modality),
        )

    @classmethod
    def concatenate(cls, tables: Sequence[Self]) -> Self:
        """Join the rows of `tables`.

        A custom column that some tables lack is filled with NaN or empty strings. Any other column is dropped unless
        every table has it.
        """
        tables = [table for table in tables if len(table)] or tables
        cameras = [table.camera for table in tables if table.camera is not None]
        custom_columns = frozenset[str]().union(*(table.custom_columns for table in tables))
        extras = {
            name: _concatenate_extra_column(tables, name)
            for name in dict.fromkeys(name for table in tables for name in table.extras)
            if name in custom_columns or all(name in table.extras for table in tables)
        }
        is_one_dataset = len({(table.dataset_name, table.training_cameras) for table in tables}) == 1
        return cls(
            np.concatenate([table.source for table in tables]),
            np.concatenate([table.identity for table in tables]),
            np.concatenate(cameras) if len(cameras) == len(tables) else None,
            np.concatenate([table.modality for table in tables]),
            extras,
            dataset_name=tables[0].dataset_name if is_one_dataset else None,
            training_cameras=tables[0].training_cameras if is_one_dataset else (),
            custom_columns=custom_columns,
        )

    def __len__(self) -> int:
        return len(self.source)

    def take(self, rows: np.ndarray) -> Self:
        """Return a table of the selected `rows`, which are indices or a boolean mask."""
        return replace(
            self,
            source=self.source[rows],
            identity=self.identity[rows],
            camera=None if self.camera is None else self.camera[rows],
            modality=self.modality[rows],
            extras={name: column[rows] for name, column in self.extras.items()},
        )

    def get_column(self, name: str) -> np.ndarray:
        """Return a column by name: `source`, `identity`, `modality`, any of `extras`, `camera` or `image_digest`.

        The last two are `get_camera_keys()` and `compute_image_digests()`.
        """
        if name == IMAGE_DIGEST:
            return self.compute_image_digests()
        columns = {
            **self.extras,
            "source": self.source,
            "identity": self.identity,
            "camera": self.get_camera_keys(),
            "modality": self.modality,
        }
        if name not in columns:
            raise make_unknown_name_error("column", name, columns)
        return columns[name]

    def get_numeric_extras(self) -> dict[str, np.ndarray]:
        """Return the `extras` that convert to tensors."""
        return {name: column for name, column in self.extras.items() if is_numeric_column(column)}

    def drop_repeated_rows(self) -> Self:
        """Keep the first row of each file and camera, so that a test counts no image twice."""
        first_rows: dict[object, int] = {}
        for row, key in enumerate(zip(self.source, self.get_camera_keys().tolist(), strict=True)):
            first_rows.setdefault(key, row)
        return self.take(np.fromiter(first_rows.values(), int))

    def find_rows(self, *modalities: Modality) -> np.ndarray:
        """Return the ascending indices of the rows that have one of `modalities`."""
        return np.flatnonzero(np.isin(self.modality, modalities))

    def describe_modalities(self) -> str:
        """Return the table's modalities in words, such as "visible and infrared"."""
        return " and ".join(Modality(modality).name.lower() for modality in np.unique(self.modality))

    def group_rows_by_identity(self, rows: np.ndarray | None = None) -> list[np.ndarray]:
        """Return each identity's row indices among `rows` (default: all), in ascending order of identity."""
        rows = np.arange(len(self)) if rows is None else rows
        order = rows[np.argsort(self.identity[rows], kind="stable")]
        _, starts = np.unique(self.identity[order], return_index=True)
        return np.split(order, starts)[1:]

    def get_camera_keys(self) -> np.ndarray:
        """Return the cameras. Without any, each file counts as one camera, so that an image never matches itself."""
        return self.source if self.camera is None else self.camera

    def list_camera_names(self) -> tuple[str, ...]:
        """Return the distinct camera labels as strings, in ascending order of label."""
        return () if self.camera is None else tuple(str(camera) for camera in np.unique(self.camera))

    def index_cameras(self) -> tuple[tuple[str, ...], np.ndarray]:
        """Return the camera names that a model embeds, and each row's index among them.

        Each labeled viewpoint of a camera counts as a separate camera.
        """
        if self.camera is None:
            return (), np.full(len(self), UNKNOWN)
        labels = self.camera
        if (viewpoint := self.extras.get(VIEWPOINT)) is not None:
            suffixes = np.where(viewpoint == UNKNOWN, "", _VIEWPOINT_SEPARATOR + viewpoint.astype(str))
            labels = labels.astype(str) + suffixes
        names, indices = np.unique(labels, return_inverse=True)
        return mask_cameras(map(str, names), self.unknown_cameras), indices

    def compute_fingerprint(self, with_poses: bool = False) -> str:
        """Return a digest of the file names, identities and cameras, which does not change when the dataset moves.

        Args:
            with_poses: Include the keypoints and viewpoints.
        """
        names = [
            source if modality == Modality.TEXT else os.path.basename(source)  # noqa: PTH119  (a Path is slow)
            for source, modality in zip(self.source, self.modality.tolist(), strict=True)
        ]
        cameras = [] if self.camera is None else self.camera.tolist()
        poses = b"".join(
            self.extras[name].tobytes() for name in (POSE, VIEWPOINT) if with_poses and name in self.extras
        )
        return hashlib.sha256(repr((names, self.identity.tolist(), cameras)).encode() + poses).hexdigest()[:16]

    def compute_image_digests(self) -> np.ndarray:
        """Return a `[row_count]` uint64 array with the digest of each row's file, or 0 for a caption."""
        digests, rows = np.zeros(len(self), np.uint64), self.find_rows(*IMAGE_MODALITIES)
        digests[rows] = compute_file_digests(self.source[rows])
        return digests

    def compute_content_digest(self) -> str:
        """Return a digest of the image files' bytes, the captions and every column except the `custom_columns`."""
        is_caption = self.modality == Modality.TEXT
        cameras = () if self.camera is None else self.camera.tolist()
        labels = self.source[is_caption].tolist(), self.identity.tolist(), cameras, self.modality.tolist()
        content = self.compute_image_digests()[~is_caption].tobytes() + repr(labels).encode()
        return self._hash_extras(self.extras.keys() - self.custom_columns, prefix=content)

    def compute_custom_column_digest(self) -> str:
        """Return a digest of the numeric `custom_columns`, which a plugin may read, or "" if there are none."""
        names = self.custom_columns.intersection(self.get_numeric_extras())
        return self._hash_extras(names) if names else ""

    def _hash_extras(self, names: Iterable[str], prefix: bytes = b"") -> str:
        digest = hashlib.sha256(prefix)
        for name in sorted(names):
            column = self.extras[name]
            # The bytes of an object array are memory addresses.
            digest.update(name.encode() + (column.astype(str) if column.dtype == object else column).tobytes())
        return digest.hexdigest()[:16]


def _concatenate_extra_column(tables: Sequence[SampleTable], name: str) -> np.ndarray:
    """The result is text if the column is text in any table."""
    columns = [table.extras[name] if name in table.extras else np.full(len(table), np.nan) for table in tables]
    if not all(map(is_numeric_column, columns)):
        columns = [np.array(format_column(column), object) for column in columns]
    return np.concatenate(columns)


def require_several_identities(gallery_identities: np.ndarray) -> None:
    """Raise ReidError unless `gallery_identities` has at least two distinct labels."""
    if len(np.unique(gallery_identities)) < 2:
        raise ReidError(
            "the gallery has one identity, so any model would score 100%. Add other identities to it, "
            "or raise the setting that selected it: dataset.test_share, dataset.holdout or train.validation."
        )


@dataclass(frozen=True)
class Trial:
    """One division of a dataset's test table.

    Attributes:
        query: The row indices of the queries.
        gallery: The row indices of the gallery.
    """

    query: np.ndarray
    gallery: np.ndarray


@dataclass(frozen=True)
class Protocol:
    """How a test table is scored. Its metrics are the mean over its trials.

    Attributes:
        name: Its key in results.
        trials: One or more divisions into queries and gallery.
        junk: The gallery items that are hidden from a query.
        cmc_unit: Whether rank-k counts the gallery's images or its distinct identities.
        pool_queries: Average the features of the queries that share an identity and a camera.
        published_as: The title of its column in published tables.

    Examples:
        >>> Protocol("cross_camera", [Trial(query=np.arange(100), gallery=np.arange(100, 1000))])
    """

    name: str
    trials: Sequence[Trial]
    junk: Junk = STANDARD_JUNK
    cmc_unit: Literal["image", "identity"] = "image"
    pool_queries: bool = False
    published_as: str = ""


@dataclass(frozen=True)
class DatasetInfo:
    """The metadata of a training set that models and loss terms receive. It is stored with the weights.

    Attributes:
        name: The dataset's name, or None for weights from another project.
        identities: The number of training identities.
        cameras: The names of the training cameras.
        trial: The training split, for a dataset that has several.
        words: The (word, count) pairs of the training captions, most frequent first.
    """

    name: str | None = None
    identities: int = 0
    cameras: tuple[str, ...] = ()
    trial: int | None = None
    words: tuple[tuple[str, int], ...] = field(default=(), repr=False)

    def find_camera_indices(self, dataset: str | None, cameras: Sequence[str]) -> list[int]:
        """Return the index in `self.cameras` of each of `cameras`, or UNKNOWN.

        Camera 1 of one dataset is not camera 1 of another. Weights that do not name their dataset are assumed to
        come from any dataset with exactly their cameras. Weights trained on several datasets store each camera as
        `dataset/camera`. A viewpoint without an index gets that of its camera.

        Args:
            dataset: The name of the dataset that `cameras` belong to.
            cameras: Camera names, as `SampleTable.index_cameras` returns them.
        """
        is_same_domain = dataset == self.name if self.name else set(cameras) == set(self.cameras)
        indices = {name: index for index, name in enumerate(self.cameras)}

        def find_index(name: str, default: int) -> int:
            return indices.get(name if is_same_domain and name in indices else f"{dataset}/{name}", default)

        return [find_index(name, find_index(name.partition(_VIEWPOINT_SEPARATOR)[0], UNKNOWN)) for name in cameras]


@dataclass(frozen=True)
class Dataset:
    """A training table, a test table and the protocols that score it.

    Attributes:
        name: The registered name.
        train: The training rows. `build_dataset` renumbers their identities from 0.
        test: The rows that the protocols' trials index. It may be empty.
        protocols: The first is the main one.
        variant: Whatever distinguishes this version or subset in results.
        root: The directory or file that it was read from.
        trial: The training split, for a dataset in which one trial tests on another's training identities.
        pose_source: The name of the detector that produced its keypoints.
        is_custom: Whether it is the user's data, in which a label means the same identity in every split.
        identity_names: The original label of each training identity, by number.
        trained_as: The names of the datasets that `train` comes from, joined by "+", if it is not this one's.
        training_roots: The `root` of each of those datasets.
        training_trial: Their `trial`.
        validation: A dataset whose test split selects the best epoch.
        is_holdout: Whether the test identities were taken from the training table.
        is_closed_set: Whether a test identity may have other images in the training table.

    Examples:
        >>> dataset = build_dataset("demo")
        >>> queries = dataset.test.take(dataset.protocols[0].trials[0].query)
    """

    name: str
    train: SampleTable
    test: SampleTable
    protocols: Sequence[Protocol]
    variant: str = ""
    root: str | None = None
    trial: int | None = None
    pose_source: str = ""
    is_custom: bool = False
    identity_names: Sequence[str] = ()
    trained_as: str | None = None
    training_roots: Sequence[str | None] = ()
    training_trial: int | None = None
    validation: "Dataset | None" = None
    is_holdout: bool = False
    is_closed_set: bool = False

    @property
    def has_test_split(self) -> bool:
        """Whether the test table has any rows."""
        return len(self.test) > 0

    @cached_property
    def info(self) -> DatasetInfo:
        """The metadata of the training table."""
        captions = self.train.source[self.train.find_rows(Modality.TEXT)]
        words = tuple(Counter(word for caption in captions for word in split_words(caption)).most_common())
        identity_count, cameras = len(np.unique(self.train.identity)), self.train.index_cameras()[0]
        name, trial = (self.trained_as, self.training_trial) if self.trained_as else (self.name, self.trial)
        return DatasetInfo(name, identity_count, cameras, trial, words)

    def list_image_paths(self) -> list[str]:
        """Return the sorted, distinct image paths of the training, test and validation tables."""
        tables = self.train, self.test, *([self.validation.test] if self.validation else [])
        return sorted({path for table in tables for path in table.source[table.find_rows(*IMAGE_MODALITIES)]})
