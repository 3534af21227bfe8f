"""k-reciprocal re-ranking: Zhong et al., "Re-ranking Person Re-identification with k-reciprocal Encoding", CVPR 2017.

The encodings are stored as sparse rows, so memory is linear in the number of images.
"""

from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize

from reidzoo.core.options import Fraction
from reidzoo.evaluation.neighbors import compute_pair_distances, find_neighbors
from reidzoo.evaluation.query_expansion import QueryExpansion
from reidzoo.evaluation.ranks import BlockScorer, expand_ranges
from reidzoo.evaluation.reranking import Reranker
from reidzoo.runtime.matmul import compute_dot_products

NeighborCount = Annotated[int, Field(ge=1, le=200)]
WORKING_SET = 2**22  # entries processed at once


class SparseRows(NamedTuple):
    """A matrix in compressed sparse row format. Row i has the entries from `starts[i]` to `starts[i + 1]`."""

    starts: Tensor
    column: Tensor
    value: Tensor

    @classmethod
    def from_entries(cls, row: Tensor, column: Tensor, value: Tensor, row_count: int) -> "SparseRows":
        """Build the matrix from (row, column, value) entries that are sorted by row."""
        return cls(torch.searchsorted(row, torch.arange(row_count + 1, device=row.device)), column, value)

    def get_entries(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the index in `rows`, the column and the value of every entry of `rows`."""
        index, entry = expand_ranges(self.starts[rows], self.starts[rows + 1])
        return index, self.column.index_select(0, entry), self.value.index_select(0, entry)


class KReciprocal(Reranker, name="k_reciprocal"):
    """Blends each distance with the Jaccard distance between the two items' sets of reciprocal neighbors.

    Attributes:
        k1: The neighborhood size of the reciprocal sets.
        k2: The number of neighbors whose encodings are averaged.
        original_weight: The weight of the original distance, which is the paper's lambda.
        variant: The implementation to reproduce. They differ in how they scale the distances.
        expand_first: A query expansion to apply to the features first.

    Examples:
        >>> metrics = evaluate(query_features, gallery_features, query_ids, gallery_ids, rerank=KReciprocal(k1=30))
        >>> metrics.plain.mAP, metrics.mAP  # without and with re-ranking
    """

    k1: NeighborCount = 20
    k2: NeighborCount = 6
    original_weight: Fraction = 0.3
    variant: Literal["original", "torchreid", "fastreid"] = "original"
    expand_first: QueryExpansion | None = None

    def scorer(self, queries: Tensor, gallery: Tensor, metric: str) -> BlockScorer:
        """Score by the negated blend of the two distances."""
        features, query_count = torch.cat([queries, gallery]), len(queries)
        if self.expand_first:
            features = self.expand_first.expand_features(features)
        if metric != "euclidean" or self.variant == "fastreid":
            features = normalize(features, out=features)
        row_count, squared_norms = len(features), torch.linalg.vecdot(features, features)
        nearest, farthest = find_neighbors(features, max(self.k1 + 1, self.k2))
        # fast-reid blends with 1 - cosine, and the others scale each row by its largest distance.
        scale = torch.full_like(farthest, 0.5) if self.variant == "fastreid" else (1 / farthest).nan_to_num(posinf=0)
        power = 2 if self.variant == "torchreid" else 1

        row, column = self._find_reciprocal_sets(nearest)
        scaled = compute_pair_distances(features, row, column) * (1 if self.variant == "fastreid" else scale[row])
        weight = (-(scaled**power)).exp()
        weight /= weight.new_zeros(row_count).index_add_(0, row, weight)[row]
        encoding = _average_rows(SparseRows.from_entries(row, column, weight, row_count), nearest[:, : self.k2])

        def prepare_block(rows: Tensor) -> Callable[[Tensor], Tensor]:
            query, feature_column, value = encoding.get_entries(rows)
            feature_column, order = feature_column.sort(stable=True)
            by_column = SparseRows.from_entries(feature_column, query[order], value[order], row_count)
            block, offsets = features[rows] * (-2 * scale[rows, None]), (squared_norms * scale)[rows, None]

            def score_tile(columns: Tensor) -> Tensor:
                items = columns + query_count
                distance = (
                    compute_dot_products(block, features[items])
                    .addr_(scale[rows], squared_norms[items])
                    .add_(offsets)
                    .clamp_(min=0)
                )
                overlap = _accumulate_overlaps(by_column, *encoding.get_entries(items), torch.zeros_like(distance))
                # The Jaccard distance is 1 - overlap / (2 - overlap). The score is the blend, negated.
                similarity = overlap.div_(2 - overlap).sub_(1).mul_(1 - self.original_weight)
                return similarity.sub_(distance.pow_(power), alpha=self.original_weight)

            return score_tile

        return prepare_block

    def _find_reciprocal_sets(self, nearest: Tensor) -> tuple[Tensor, Tensor]:
        """Return every (item, member) pair of the expanded reciprocal sets, sorted by item."""
        full_sets = _mask_nonreciprocal(nearest[:, : self.k1 + (self.variant != "fastreid")])
        half_sets = _mask_nonreciprocal(nearest[:, : round(self.k1 / 2) + 1])
        half_sets = torch.cat([half_sets, torch.full_like(half_sets[:1], -1)])  # an absent member's set is empty
        pairs = []
        for rows in _split_rows(full_sets, full_sets.shape[1] * half_sets.shape[1]):
            initial_members = full_sets[rows].sort().values
            candidate_sets = half_sets[initial_members]
            candidates = candidate_sets.flatten(1)
            index = torch.searchsorted(initial_members, candidates).clamp_(max=initial_members.shape[1] - 1)
            is_shared = ((initial_members.gather(1, index) == candidates) & (candidates >= 0)).view_as(candidate_sets)
            is_added = (3 * is_shared.sum(2) > 2 * (candidate_sets >= 0).sum(2))[..., None] & ~is_shared
            members = torch.cat([initial_members, candidate_sets.where(is_added, -1).flatten(1)], dim=1)
            pairs.append((rows[:, None] * len(nearest) + members)[members >= 0].unique())
        keys = torch.cat(pairs)
        return keys // len(nearest), keys % len(nearest)


def _split_rows(table: Tensor, entries_per_row: int) -> tuple[Tensor, ...]:
    return torch.arange(len(table), device=table.device).split(max(1, WORKING_SET // entries_per_row))


def _mask_nonreciprocal(nearest: Tensor) -> Tensor:
    """Return `nearest` with -1 for each neighbor whose own neighbors do not include the item."""
    chunks = _split_rows(nearest, nearest.shape[1] ** 2)
    return nearest.where(torch.cat([(nearest[nearest[rows]] == rows[:, None, None]).any(2) for rows in chunks]), -1)


def _average_rows(matrix: SparseRows, sources: Tensor) -> SparseRows:
    """Return the matrix whose row i is the mean of the rows `sources[i]`."""
    (row_count, source_count), parts = sources.shape, []
    for rows in _split_rows(sources, source_count * int(matrix.starts.diff().max())):
        index, column, value = matrix.get_entries(sources[rows].flatten())
        keys, merged = ((index // source_count + rows[0]) * row_count + column).unique(return_inverse=True)
        parts.append((keys, value.new_zeros(len(keys)).index_add_(0, merged, value / source_count)))
    keys, value = (torch.cat(part) for part in zip(*parts, strict=True))
    return SparseRows.from_entries(keys // row_count, keys % row_count, value, row_count)


def _accumulate_overlaps(
    by_column: SparseRows, item: Tensor, feature_column: Tensor, value: Tensor, total: Tensor
) -> Tensor:
    """Add to `total[query, item]` the minimum of their two values in each column that both have."""
    # Equal features share their neighbors, which makes a few columns dense. Those are cheaper as outer minima.
    pair_counts = by_column.starts.diff() * torch.bincount(feature_column, minlength=len(by_column.starts) - 1)
    is_dense = pair_counts > total.numel() // 32
    for column in is_dense.nonzero():
        (_, query, query_value), is_in_column = by_column.get_entries(column), feature_column == column
        query_values = total.new_zeros(len(total)).index_put_((query,), query_value)
        item_values = total.new_zeros(total.shape[1]).index_put_((item[is_in_column],), value[is_in_column])
        total += torch.minimum(query_values[:, None], item_values)
    item, feature_column, value = (part[~is_dense[feature_column]] for part in (item, feature_column, value))
    chunk_size = max(1, 8 * WORKING_SET // len(total))  # with many copies of one image, every pair overlaps
    for items, columns, values in zip(
        item.split(chunk_size), feature_column.split(chunk_size), value.split(chunk_size), strict=True
    ):
        index, query, query_value = by_column.get_entries(columns)
        minima = torch.minimum(query_value, values.index_select(0, index))
        total.view(-1).index_add_(0, query * total.shape[1] + items.index_select(0, index), minima)
    return total
