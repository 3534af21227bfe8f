"""Alpha-weighted query expansion (`rerank=aqe`), applied to both the queries and the gallery as in fast-reid."""

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from reidzoo.evaluation.blocks import build_block_scorer
from reidzoo.evaluation.neighbors import compute_pair_distances, find_neighbors
from reidzoo.evaluation.ranks import BlockScorer
from reidzoo.evaluation.reranking import Reranker
from reidzoo.evaluation.scorers import METRICS


class QueryExpansion(Reranker, name="aqe"):
    """Replaces each query and gallery feature by a weighted mean of its nearest neighbors.

    Attributes:
        k: The number of neighbors, including the item itself.
        alpha: A neighbor's weight is its cosine similarity to this power, or 0 if that is negative.

    Examples:
        >>> evaluate(query_features, gallery_features, query_ids, gallery_ids, rerank=QueryExpansion(k=3))
    """

    k: PositiveInt = 5
    alpha: NonNegativeFloat = 3.0

    def expand_features(self, features: Tensor) -> Tensor:
        """Return the expanded `[row_count, embedding_dim]` `features`."""
        normalized = normalize(features)
        nearest = find_neighbors(normalized, self.k).nearest
        rows = torch.arange(len(features), device=features.device).repeat_interleave(nearest.shape[1])
        cosines = 1 - compute_pair_distances(normalized, rows, nearest.flatten()).view_as(nearest) / 2
        weights = cosines.clamp(min=0) ** self.alpha / nearest.shape[1]
        return embedding_bag(nearest, features, mode="sum", per_sample_weights=weights)

    def scorer(self, queries: Tensor, gallery: Tensor, metric: str) -> BlockScorer:
        """Score the expanded features with `metric`."""
        queries, gallery = self.expand_features(torch.cat([queries, gallery])).tensor_split([len(queries)])
        return build_block_scorer(METRICS[metric], {"embedding": queries}, {"embedding": gallery})
