"""Reads the .npz and .mat files of `evaluate features=`.

A file has one of two layouts: `features` with the `paths` of their images, as `reidzoo embed` writes it, or query and
gallery features with their labels.
"""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from reidzoo.core.arrays import Arrays
from reidzoo.core.errors import ReidError, format_items
from reidzoo.core.image_hashes import TrainingHashes, parse_training_hashes
from reidzoo.core.junk import CLOTHES_ID
from reidzoo.core.labels import is_numeric_column
from reidzoo.core.samples import DatasetInfo, Modality, parse_image_modality
from reidzoo.datasets.custom import JUNK_IDENTITIES
from reidzoo.inference.features_file import FORMAT
from reidzoo.runtime.checksums import read_npz

log = logging.getLogger(__name__)

# The accepted keys of each labeled array. {split} is "query" or "gallery", and {initial} is its first letter.
_KEY_PATTERNS = {
    "features": ("{split}_features", "{split}_f", "{initial}f"),
    "identity": ("{split}_ids", "{split}_label", "{initial}_pids"),
    "camera": ("{split}_cameras", "{split}_cam", "{initial}_camids"),
    CLOTHES_ID: ("{split}_clothes_ids", "{initial}_clothes_ids"),
}


@dataclass(frozen=True)
class PathFeatures:
    """Features that are identified by path. Only `reidzoo embed` stores the attributes after `paths`.

    Attributes:
        file: The file that they were read from.
        features: `[row_count, embedding_dim]`.
        paths: Each row's image path or sentence.
        modality: The modality that the rows were encoded as.
        digests: `[row_count]` digests of the image files, or 0 where unknown.
        model: The model's fingerprint, as JSON values.
        trained_on: The model's training set.
        training_hashes: The hashes of the model's training images.
    """

    file: Path
    features: np.ndarray
    paths: list[str]
    modality: Modality | None
    digests: np.ndarray
    model: dict[str, Any] | None
    trained_on: DatasetInfo
    training_hashes: TrainingHashes


def read_feature_arrays(file: Path) -> Arrays:
    """Return every array of a .mat file, or of an .npz file if `file` has any other suffix."""
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    if not file.is_file():
        raise ReidError(f"features={file} is not a file. Name an .npz or .mat file, or several as in [a.npz,b.npz].")
    try:
        if file.suffix.lower() != ".mat":
            return read_npz(file)
        with file.open("rb") as stream:
            return {key: _convert_matlab_array(value) for key, value in loadmat(stream).items() if key[:2] != "__"}
    except (OSError, ValueError, TypeError, IndexError, NotImplementedError, MatReadError) as error:
        raise ReidError(
            f"cannot read features={file} ({error}). It must be an .npz file without pickled objects, so save paths "
            "as np.array(paths, str), or a .mat file of version 7 or lower."
        ) from None


def _convert_matlab_array(array: np.ndarray) -> np.ndarray:
    """Convert a cell array or a space-padded character matrix to strings."""
    if array.dtype == object:
        array = np.array(["".join(map(str, np.ravel(cell))) for cell in array.ravel()], str)
    return np.strings.rstrip(array) if array.dtype.kind == "U" else array


def parse_path_features(file: Path, arrays: Arrays) -> PathFeatures:
    """Validate the `arrays` of a file that has `features` and `paths`."""
    features, paths = _require_matrix(file, "features", arrays["features"]), np.ravel(arrays["paths"])
    if paths.dtype.kind not in "SU" or len(paths) != len(features):
        raise ReidError(
            f"{file} must have one string in `paths` for each of its {len(features):,} rows of `features`, but has "
            f"{len(paths):,} values of type {paths.dtype}."
        )
    names = [path.decode(errors="surrogateescape") if isinstance(path, bytes) else path for path in paths.tolist()]
    unknown_digests = np.zeros(len(names), np.uint64)
    if not {"format", "model", "modality"} <= arrays.keys():  # from another project
        return PathFeatures(file, features, names, None, unknown_digests, None, DatasetInfo(), ())
    try:
        if arrays["format"] != FORMAT:
            raise ValueError(f"it has format {arrays['format']}, and this reidzoo reads {FORMAT}")
        model, trained_on, hashes = (
            json.loads(str(arrays.get(key, "{}"))) for key in ("model", "trained_on", "training_hashes")
        )
        modality = Modality.TEXT if arrays["modality"] == "text" else parse_image_modality(str(arrays["modality"]))
        digests = arrays["digests"].reshape(len(names)) if len(arrays.get("digests", ())) else unknown_digests
        return PathFeatures(
            file, features, names, modality, digests, model, DatasetInfo(**trained_on), parse_training_hashes(hashes)
        )
    except (ValueError, KeyError, TypeError) as error:
        raise ReidError(f"cannot read features={file} ({error}). Run `reidzoo embed` again.") from None


def parse_labeled_features(file: Path, arrays: Arrays) -> tuple[Arrays, Arrays]:
    """Return the queries' and the gallery's `features`, `identity` and any `camera` and `clothes_id`, without junk."""
    splits = []
    for split in ("query", "gallery"):
        keys = {
            name: key
            for name, patterns in _KEY_PATTERNS.items()
            for pattern in patterns
            if (key := pattern.format(split=split, initial=split[0])) in arrays
        }
        if not {"features", "identity"} <= keys.keys():
            raise ReidError(
                f"{file} has the arrays {format_items(arrays, 10) or 'none'}. Store either features and paths, or "
                "query_features, query_ids, gallery_features and gallery_ids with optional query_cameras and "
                "gallery_cameras."
            )
        if "camera" not in keys and (camera_keys := [key for key in arrays if "cam" in key.lower()]):
            raise ReidError(
                f"{format_items(camera_keys)} in {file} look like cameras, and the score depends on them. "
                "Store both query_cameras and gallery_cameras, or no cameras."
            )
        columns = {name: np.ravel(arrays[key]) for name, key in keys.items()}
        columns["features"] = _require_matrix(file, keys["features"], arrays[keys["features"]])
        for name, key in keys.items():
            if len(columns[name]) != len(columns["features"]):
                raise ReidError(
                    f"{key} in {file} has {len(columns[name]):,} labels, but {keys['features']} has "
                    f"{len(columns['features']):,} rows. Store one row and one label per image."
                )
        if (is_junk := np.isin(np.strings.lower(columns["identity"].astype(str)), JUNK_IDENTITIES)).any():
            log.info("Skipping %s %s rows whose identity is -1 or junk.", is_junk.sum(), split)
            columns = {name: column[~is_junk] for name, column in columns.items()}
        splits.append(columns)
    return splits[0], splits[1]


def _require_matrix(file: Path, key: str, values: np.ndarray) -> np.ndarray:
    if values.ndim != 2 or not values.size or not is_numeric_column(values):
        raise ReidError(
            f"{key} in {file} must be a matrix of numbers with a row per image, but has the shape {values.shape} "
            f"and the type {values.dtype}."
        )
    return values
