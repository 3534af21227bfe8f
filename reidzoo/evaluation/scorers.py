"""The built-in similarity metrics. Each maps query and gallery outputs to float32 `[query_count, gallery_size]` scores.

Higher is better. A score preserves the metric's order within a query's row, but is not the metric's value.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from reidzoo.core.batch import Outputs, Scorer
from reidzoo.runtime.matmul import compute_dot_products


def compute_cosine_scores(queries: Outputs, gallery: Outputs) -> Tensor:
    """Return the cosine similarity times the norm of the query."""
    return compute_dot_products(queries["embedding"].float(), normalize(gallery["embedding"].float()))


def compute_euclidean_scores(queries: Outputs, gallery: Outputs) -> Tensor:
    """Return (squared norm of the query - squared Euclidean distance) / 2."""
    items = gallery["embedding"].float()
    return compute_dot_products(queries["embedding"].float(), items, torch.linalg.vecdot(items, items) * -0.5)


def compute_dot_scores(queries: Outputs, gallery: Outputs) -> Tensor:
    """Return the dot products."""
    return compute_dot_products(queries["embedding"].float(), gallery["embedding"].float())


METRICS: dict[str, Scorer] = {
    "cosine": compute_cosine_scores,
    "euclidean": compute_euclidean_scores,
    "dot": compute_dot_scores,
}
