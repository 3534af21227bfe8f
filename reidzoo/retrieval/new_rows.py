"""Converting images or precomputed features into rows for a gallery, and validating them."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from reidzoo.core.arrays import Arrays, convert_to_array, normalize_rows
from reidzoo.core.digests import compute_file_digests
from reidzoo.core.errors import ReidError
from reidzoo.core.samples import parse_image_modality
from reidzoo.inference.extractor import Extractor, UnreadableHandler
from reidzoo.inference.inputs import is_one_image
from reidzoo.loading.decode import UnreadableImage
from reidzoo.retrieval.image_listing import UNKNOWN_DIGEST, get_absolute_path
from reidzoo.zoo.checkpoint import ModelFingerprint

NamedRows = tuple[list[str], Arrays]  # names, and columns that have one row per name


def list_names(names: str | os.PathLike[str] | Iterable[object]) -> list[str]:
    """Convert one name, or an iterable of names, to a list of strings."""
    return [str(name) for name in ([names] if isinstance(names, str | os.PathLike) else names)]


def encode_images(
    extractor: Extractor, images: Any, names: Iterable[object] | None, *, boxes: Any, **options: Any
) -> NamedRows:
    """Encode the arguments of `Gallery.add`. Without `names`, files are named by their absolute paths."""
    if names is None:
        images = [images] if is_one_image(images) else list(images)
        if boxes is not None or not all(isinstance(image, str | os.PathLike) for image in images):
            raise ReidError("names is required unless images are file paths and boxes is None. Pass one name per row.")
        row_names = list(map(get_absolute_path, images))
        digests = compute_file_digests(row_names)
    else:
        row_names = list_names(names)
        digests = np.full(len(row_names), UNKNOWN_DIGEST, np.uint64)
    return encode_named_images(extractor, images, row_names, digests, boxes=boxes, **options)


def encode_named_images(
    extractor: Extractor,
    images: Any,
    names: list[str],
    digests: np.ndarray,
    *,
    modality: str,
    unreadable: UnreadableHandler | None,
    **options: Any,
) -> NamedRows:
    """Encode `images`, each with a name and a file digest. With `unreadable`, undecodable ones are left out."""
    skipped_indices = set()

    def skip_image(index: int, error: UnreadableImage) -> None:
        if unreadable is None:
            raise error
        skipped_indices.add(index)
        unreadable(index, error)

    chunks = extractor.iter_outputs(images, modality=modality, unreadable=skip_image, **options)
    outputs = _concatenate_chunks(chunks, len(names))
    indices = [index for index in range(len(names)) if index not in skipped_indices]
    return _build_rows([names[index] for index in indices], outputs, digests[indices], modality)


def convert_features(features: np.ndarray, names: Iterable[object], modality: str) -> NamedRows:
    """Build rows from the result of `validate_features`."""
    digests = np.full(len(features), UNKNOWN_DIGEST, np.uint64)
    return _build_rows(list_names(names), {"embedding": features}, digests, modality)


def validate_features(features: Any, model: Extractor | ModelFingerprint, extractor: Extractor) -> np.ndarray:
    """Return `features` as unit-length float32 `[row_count, dim]`. Raise unless `model` is `extractor`'s model."""
    if not isinstance(model, Extractor | ModelFingerprint):
        raise ReidError(f"model must be the Extractor that computed the features, got {type(model).__name__}.")
    expected, actual = extractor.fingerprint, model.fingerprint if isinstance(model, Extractor) else model
    if not actual.matches(expected):
        raise ReidError(
            f"the features were computed by {actual}, but the gallery's model is {expected}. "
            "Extract them again with the gallery's model."
        )
    rows = np.ascontiguousarray(np.atleast_2d(convert_to_array(features)), np.float32)
    if rows.shape[1:] != (extractor.embedding_dim,):
        raise ReidError(f"features must have shape [n, {extractor.embedding_dim}], got {list(rows.shape)}.")
    squared_norms = np.einsum("ij,ij->i", rows, rows)
    if len(invalid := np.flatnonzero(~np.isfinite(squared_norms) | (squared_norms == 0))):
        raise ReidError(f"features[{invalid[0]}] is all zeros, or has NaN, infinite or overflowing values. Remove it.")
    return normalize_rows(rows)


def _build_rows(names: list[str], outputs: Arrays, digests: np.ndarray, modality: str) -> NamedRows:
    row_count, unique_count = len(next(iter(outputs.values()), ())), len(set(names))
    if not row_count == len(names) == unique_count:
        raise ReidError(
            f"names must have one unique name for each of the {row_count:,} rows, got {len(names):,} names, "
            f"{unique_count:,} of them unique. Nothing was added."
        )
    modalities = np.full(row_count, parse_image_modality(modality), np.uint8)
    return names, outputs | {"digest": digests, "modality": modalities}


def _concatenate_chunks(chunks: Iterator[Arrays], max_row_count: int) -> Arrays:
    """Concatenate into preallocated arrays, which takes half the memory of `np.concatenate`."""
    columns: Arrays = {}
    end = 0
    for chunk in chunks:
        start, end = end, end + len(next(iter(chunk.values())))
        if end > max_row_count:
            raise ReidError(f"there are more images than the {max_row_count:,} names. Nothing was added.")
        for name, values in chunk.items():
            if name not in columns:
                columns[name] = np.empty((max_row_count, *values.shape[1:]), values.dtype)
            columns[name][start:end] = values
    return {name: column[:end] for name, column in columns.items()}
