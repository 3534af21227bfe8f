"""Detects copies of a query in the gallery from features or distances, where there are no files to compare."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from reidzoo.evaluation.ranks import expand_ranges

_COMPARED_DIMENSIONS = 64
_MIN_DISTINCT_VALUES = 8  # different images can share a binary code, or a feature of few dimensions
_TOLERANCE = 1e-5  # relative; float32 features of one image differ by less between batches
_SPREAD_TOLERANCE = 1e-3
_CHUNK_SIZE = 64  # queries
_SAMPLE_SIZE = 64  # rows compared to tell whether the queries are in the gallery

ImageIds = tuple[np.ndarray, np.ndarray]  # of the queries and the gallery; equal for copies of one image


def infer_image_ids_from_features(
    queries: Tensor, gallery: Tensor, query_ids: np.ndarray, gallery_ids: np.ndarray
) -> ImageIds:
    """Give equal IDs to rows of one identity whose features are equal up to scale and rounding.

    Args:
        queries: `[query_count, embedding_dim]` features.
        gallery: `[gallery_size, embedding_dim]` features.
        query_ids: `[query_count]` identity labels.
        gallery_ids: `[gallery_size]` identity labels.
    """
    identity = torch.as_tensor(np.unique(np.concatenate([query_ids, gallery_ids]), return_inverse=True)[1])
    stride, query_count = max(1, queries.shape[1] // _COMPARED_DIMENSIONS), len(queries)
    features = torch.cat([side[:, ::stride].to("cpu", torch.float64) for side in (queries, gallery)])
    features, tolerance = normalize(features, eps=1e-300), _TOLERANCE
    if queries.dtype != gallery.dtype:  # one side may be the other, rounded
        tolerance = max(
            [tolerance, *(torch.finfo(side.dtype).eps / 2 for side in (queries, gallery) if side.is_floating_point())]
        )
    # Sorted by identity and then by one projection, a query's copies are adjacent to it.
    direction = torch.as_tensor(np.random.default_rng(0).standard_normal(features.shape[1]))
    keys = 4 * identity + features @ (direction / direction.norm())
    gallery_keys, order = keys[query_count:].sort()
    starts, stops = (torch.searchsorted(gallery_keys, keys[:query_count] + sign * tolerance) for sign in (-1, 1))
    distinct_counts = 1 + features[:query_count].sort().values.diff().count_nonzero(dim=1)

    image_ids = torch.arange(len(features))
    for rows in ((stops > starts) & (distinct_counts >= _MIN_DISTINCT_VALUES)).nonzero()[:, 0].split(_CHUNK_SIZE):
        row, index = expand_ranges(starts[rows], stops[rows])
        pairs = torch.stack([rows[row], query_count + order[index]])
        query, item = pairs[:, (features[pairs[0]] - features[pairs[1]]).norm(dim=1) <= tolerance]
        image_ids.scatter_reduce_(0, item, query, "amin")
        image_ids.scatter_reduce_(0, query, image_ids[item], "amin")
    query_image_ids = image_ids[:query_count].numpy()
    if _is_self_comparison(query_ids, gallery_ids, queries[:_SAMPLE_SIZE], gallery[:_SAMPLE_SIZE]):
        return query_image_ids, query_image_ids
    return query_image_ids, image_ids[query_count:].numpy()


def infer_image_ids_from_distances(distances: Tensor, query_ids: np.ndarray, gallery_ids: np.ndarray) -> ImageIds:
    """Give each query the ID of its own gallery column, if the gallery contains the queries.

    The queries' nearest columns then form a symmetric matrix.

    Args:
        distances: `[query_count, gallery_size]`.
        query_ids: `[query_count]` identity labels.
        gallery_ids: `[gallery_size]` identity labels.
    """
    gallery_image_ids, sample = np.arange(len(gallery_ids)), distances[:_SAMPLE_SIZE]
    if _is_self_comparison(query_ids, gallery_ids, sample, distances.T[:_SAMPLE_SIZE]):
        return gallery_image_ids, gallery_image_ids
    block = sample[:, sample.double().argmin(1)]
    if len(block.unique()) >= _MIN_DISTINCT_VALUES and _is_close(block, block.T):
        nearest = distances.argmin(1).cpu().numpy()
        if (gallery_ids[nearest] == query_ids).mean() > 0.5:
            return nearest, gallery_image_ids
    return np.full(len(query_ids), -1), gallery_image_ids


def _is_self_comparison(query_ids: np.ndarray, gallery_ids: np.ndarray, first: Tensor, second: Tensor) -> bool:
    """Whether the queries are the gallery: the labels are equal and repeat, and `first` is close to `second`."""
    if not np.array_equal(query_ids, gallery_ids) or len(np.unique(query_ids)) == len(query_ids):
        return False
    return _is_close(first, second)


def _is_close(first: Tensor, second: Tensor) -> bool:
    """Relative to the values' median absolute deviation, which neither an offset nor a masking constant changes."""
    first, second = (side.to("cpu", torch.float64) for side in (first, second))
    values = first.unique()
    return bool((first - second).abs().max() <= _SPREAD_TOLERANCE * (values - values.median()).abs().median())
