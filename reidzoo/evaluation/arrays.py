"""`evaluate` and `evaluate_distances`: the evaluator for features or distances that are already in memory."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from reidzoo.core.errors import ReidError, make_unknown_name_error
from reidzoo.core.junk import IMAGE_DIGEST, SAME_CLOTHES, SAME_IMAGE, STANDARD_JUNK, SYSU_JUNK, Columns, Junk
from reidzoo.core.registry import RERANKERS
from reidzoo.core.samples import Protocol
from reidzoo.evaluation.array_labels import Array, parse_label_columns
from reidzoo.evaluation.blocks import build_block_scorer
from reidzoo.evaluation.copies import ImageIds, infer_image_ids_from_distances, infer_image_ids_from_features
from reidzoo.evaluation.evaluator import build_reranking_scorer, compute_metrics
from reidzoo.evaluation.metrics import Averaging, Metrics
from reidzoo.evaluation.reranking import Reranker
from reidzoo.evaluation.scorers import METRICS
from reidzoo.runtime.devices import select_device

PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        Protocol("cross_camera", ()),
        Protocol("clothes_changing", (), STANDARD_JUNK.add_rule(*SAME_CLOTHES)),
        Protocol("sysu", (), SYSU_JUNK, cmc_unit="identity"),
        Protocol("llcm", (), cmc_unit="identity"),
    )
}


def evaluate(
    query_features: Array,
    gallery_features: Array,
    query_ids: Array,
    gallery_ids: Array,
    query_cameras: Array | None = None,
    gallery_cameras: Array | None = None,
    metric: str = "cosine",
    protocol: str | Junk = "cross_camera",
    rerank: str | Reranker | None = None,
    *,
    query_columns: Mapping[str, Array] | None = None,
    gallery_columns: Mapping[str, Array] | None = None,
    ap: str = "plain",
    unmatched: str = "skip",
    device: str | torch.device = "auto",
) -> Metrics:
    """Compute CMC, mAP and mINP from features and labels.

    Arrays may be NumPy arrays, lists, or tensors on any device. Labels may be integers or strings. A query never
    matches itself: a gallery row with its identity and its features is hidden under every protocol.

    Args:
        query_features: `[query_count, embedding_dim]`.
        gallery_features: `[gallery_size, embedding_dim]`.
        query_ids: `[query_count]` identity labels.
        gallery_ids: `[gallery_size]` identity labels.
        query_cameras: `[query_count]` camera labels. Without cameras, nothing is hidden for its camera.
        gallery_cameras: `[gallery_size]` camera labels.
        metric: "cosine", "euclidean" or "dot".
        protocol: "cross_camera" hides the query's identity in the query's camera. "clothes_changing" also hides it
            in the query's clothes, and needs the column `clothes_id`. "llcm" is "cross_camera" with CMC counted over
            identities. "sysu" counts CMC over identities, and hides only camera 2 from camera 3. A `Junk` is a custom
            rule over `identity`, `camera` and the further columns.
        rerank: "k_reciprocal", "aqe", or a configured `Reranker`. The result is then the re-ranked one, and its
            `plain` is the one without re-ranking.
        query_columns: The further `[query_count]` label columns that `protocol` reads, by name.
        gallery_columns: The same columns for the gallery.
        ap: "plain" or "trapezoid".
        unmatched: "skip" leaves out the queries that have no valid match, and "count_as_zero" scores them 0.
        device: "auto" is the features' GPU if they are on one, else any GPU, else the CPU.

    Returns:
        The metrics, as fractions from 0 to 1.

    Examples:
        >>> metrics = evaluate(query_features, gallery_features, query_ids, gallery_ids, query_cameras, gallery_cameras)
        >>> metrics.rank1, metrics.mAP
    """
    queries = _convert_to_matrix(query_features, "query_features")
    gallery = _convert_to_matrix(gallery_features, "gallery_features")
    if queries.shape[1] != gallery.shape[1]:
        raise ReidError(
            f"query_features has {queries.shape[1]} dimensions and gallery_features has {gallery.shape[1]}. "
            "Compute both with the same model."
        )
    reranker = rerank if isinstance(rerank, Reranker) else RERANKERS.build({"name": rerank or "none"})
    if metric not in METRICS:
        raise make_unknown_name_error("metric", metric, METRICS)
    labels = parse_label_columns(
        (len(queries), len(gallery)),
        (query_ids, gallery_ids),
        (query_cameras, gallery_cameras),
        (query_columns or {}, gallery_columns or {}),
    )
    scorer = build_block_scorer(METRICS[metric], {"embedding": queries}, {"embedding": gallery})
    image_ids = infer_image_ids_from_features(queries, gallery, labels[0]["identity"], labels[1]["identity"])
    trial = _prepare_trial(protocol, labels, image_ids)
    averaging, device = Averaging.parse({"ap": ap, "unmatched": unmatched}), _select_ranking_device(device, gallery)
    baseline = compute_metrics(scorer, *trial, averaging, device)
    if reranker is None:
        return baseline
    scorer = build_reranking_scorer(reranker, queries, gallery, metric, device)
    return replace(compute_metrics(scorer, *trial, averaging, device), plain=baseline, rerank=reranker.describe())


def evaluate_distances(
    distances: Array,
    query_ids: Array,
    gallery_ids: Array,
    query_cameras: Array | None = None,
    gallery_cameras: Array | None = None,
    protocol: str | Junk = "cross_camera",
    *,
    query_columns: Mapping[str, Array] | None = None,
    gallery_columns: Mapping[str, Array] | None = None,
    ap: str = "plain",
    unmatched: str = "skip",
    device: str | torch.device = "auto",
) -> Metrics:
    """Compute CMC, mAP and mINP from a distance matrix and labels.

    If the gallery contains the queries, which shows as a symmetric submatrix, each query's own column is hidden.

    Args:
        distances: `[query_count, gallery_size]`, where lower is better.
        query_ids: `[query_count]` identity labels.
        gallery_ids: `[gallery_size]` identity labels.
        query_cameras: `[query_count]` camera labels.
        gallery_cameras: `[gallery_size]` camera labels.
        protocol: As in `evaluate`.
        query_columns: As in `evaluate`.
        gallery_columns: As in `evaluate`.
        ap: As in `evaluate`.
        unmatched: As in `evaluate`.
        device: As in `evaluate`.

    Returns:
        The metrics, as fractions from 0 to 1.

    Examples:
        >>> evaluate_distances([[0.2, 0.1, 0.7]], ["anna"], ["anna", "ben", "ben"]).mAP
        0.5
    """
    matrix = _convert_to_matrix(distances, "distances")
    if not all(abs(float(extreme)) < torch.finfo(torch.float32).max for extreme in matrix.aminmax()):
        raise ReidError(
            "distances contains NaN, infinite or overflowing values, so it cannot be ranked. "
            "Give a pair that should rank last a large finite distance, such as 1e30."
        )
    labels = parse_label_columns(
        (matrix.shape[0], matrix.shape[1]),
        (query_ids, gallery_ids),
        (query_cameras, gallery_cameras),
        (query_columns or {}, gallery_columns or {}),
    )
    image_ids = infer_image_ids_from_distances(matrix, labels[0]["identity"], labels[1]["identity"])
    trial = _prepare_trial(protocol, labels, image_ids)
    matrix = _preserve_order_in_float32(matrix)

    def prepare_block(rows: Tensor) -> Callable[[Tensor], Tensor]:
        block = rows.to(matrix.device)[:, None]
        return lambda columns: matrix[block, columns.to(matrix.device)].to(rows.device, torch.float32).neg_()

    averaging = Averaging.parse({"ap": ap, "unmatched": unmatched})
    return compute_metrics(prepare_block, *trial, averaging, _select_ranking_device(device, matrix))


def _prepare_trial(
    name: str | Junk, labels: tuple[Columns, Columns], image_ids: ImageIds
) -> tuple[Columns, Columns, Protocol]:
    """Check the columns against the protocol, and add the rule that hides copies of a query."""
    if not isinstance(name, Junk) and name not in PROTOCOLS:
        raise make_unknown_name_error("protocol", name, PROTOCOLS)
    protocol = Protocol("custom", (), name) if isinstance(name, Junk) else PROTOCOLS[name]
    used_names = {"camera", *protocol.junk.list_column_names()}
    if missing_names := sorted(used_names - {"camera", *labels[0]}):
        raise ReidError(
            f"protocol={name!r} reads the column '{missing_names[0]}'. Add it to query_columns and gallery_columns."
        )
    if unused_names := sorted(labels[0].keys() - used_names):
        raise ReidError(
            f"protocol={name!r} does not read the column '{unused_names[0]}'. Remove the column, or set "
            "protocol='clothes_changing' or a Junk rule that reads it."
        )
    if name == "sysu" and not all(np.isin(side.get("camera", 0), range(1, 7)).all() for side in labels):
        raise ReidError("protocol='sysu' needs cameras, numbered 1 to 6 as in the dataset's directory names.")
    # Missing cameras equal nothing, so they hide nothing.
    queries, gallery = (
        {"camera": np.full(len(side_ids), np.nan), **side, IMAGE_DIGEST: side_ids}
        for side, side_ids in zip(labels, image_ids, strict=True)
    )
    return queries, gallery, replace(protocol, junk=protocol.junk.add_rule(*SAME_IMAGE))


def _preserve_order_in_float32(matrix: Tensor) -> Tensor:
    """Replace each row by its ranks if float32 would turn a tenth of a sampled row's distinct values into ties."""
    sample = matrix[:: 1 + len(matrix) // 8] if matrix.dtype != torch.float32 else ()
    if all(len(row.float().unique()) >= 0.9 * len(row.unique()) for row in sample):
        return matrix
    return torch.stack([row.unique(return_inverse=True)[1].float() for row in matrix])


def _select_ranking_device(name: str | torch.device, data: Tensor) -> torch.device:
    return data.device if name == "auto" and data.is_cuda else select_device(name)


def _convert_to_matrix(values: Array, name: str) -> Tensor:
    if not isinstance(values, Tensor):
        with warnings.catch_warnings(action="ignore"):  # torch warns about read-only arrays, which are only read here
            array = np.ascontiguousarray(values)
            is_supported = array.dtype.isnative and array.dtype not in (np.uint16, np.uint32, np.uint64)  # by torch
            values = torch.as_tensor(array if is_supported else array.astype(np.float64))
    if values.ndim != 2 or not values.numel():
        raise ReidError(f"{name} must be a matrix with a row per image, but its shape is {tuple(values.shape)}.")
    return values.detach()
