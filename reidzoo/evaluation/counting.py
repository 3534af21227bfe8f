"""Counts the gallery items that outscore each true match, one tile of scores at a time.

There are two methods, and the counts so far decide which one each match uses:

- Sparse: few items outscore a well-ranked match, so they are collected and located among the matches by binary search.
- Dense: many items outscore a badly ranked match, so it is cheaper to compare its score with the query's full row.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

SEARCH_COST = 600  # of locating one item by binary search, in dense comparisons
PROBE_SIZE = 256  # gallery items that are counted before any match switches to the dense method
WORKING_SET = {"cpu": 2**20, "cuda": 2**26}  # scores compared at once


@dataclass(frozen=True)
class Ranks:
    """The ranks for those queries of one block that have a valid match.

    Attributes:
        query_rows: `[query_count]` indices of the queries.
        match_counts: `[query_count]` numbers of true matches.
        match_ranks: `[match_counts.sum()]` ranks from 1, grouped by query and ascending.
        cmc_ranks: `[query_count]` ranks of the first match, counted in images or in identities.
    """

    query_rows: Tensor
    match_counts: Tensor
    match_ranks: Tensor
    cmc_ranks: Tensor


def convert_to_ordered_integers(scores: Tensor) -> Tensor:
    """Return int32 values in the same order as the float32 `scores`, to which an index can be appended as tiebreak."""
    bits = (scores + 0.0).view(torch.int32)  # adding zero turns -0.0 into 0.0
    return bits.bitwise_xor_((bits >> 31).bitwise_and_(0x7FFFFFFF))


def _find_nonzero(mask: Tensor) -> Tensor:
    """`nonzero` for a flat, mostly false mask. Skipping eight bytes at a time is faster on a CPU."""
    words = (pad(mask, (0, -len(mask) % 8)) if len(mask) % 8 else mask).view(torch.int64)
    word_indices = words.nonzero().squeeze(1)
    byte_indices = words.index_select(0, word_indices).view(torch.bool).nonzero().squeeze(1)
    return (word_indices.index_select(0, byte_indices >> 3) << 3).bitwise_or_(byte_indices & 7)


class _Matches(NamedTuple):
    row: Tensor  # the query's index in the block
    column: Tensor  # the gallery index
    score: Tensor

    def select(self, indices: Tensor) -> "_Matches":
        return _Matches(*(field[indices] for field in self))


def _compare_with_matches(scores: Tensor, columns: Tensor, matches: _Matches) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield (indices into `matches`, mask) in chunks. `columns` ascends. The next chunk overwrites the mask.

    mask[i, j] is 1.0 if item j outscores match i, or ties with it at an index up to its own. The time does not
    depend on the number of ties. Comparing into floats is the form that torch vectorizes.
    """
    chunk_size = max(1, WORKING_SET[scores.device.type] // len(columns))
    # A buffer per chunk would fragment glibc's heap around the small results, and take gigabytes.
    buffers = scores.new_empty(3, min(chunk_size, len(matches.row)), len(columns))
    positions = torch.arange(len(columns), dtype=scores.dtype, device=scores.device)
    tie_limit = torch.searchsorted(columns, matches.column, right=True)  # the positions below it win a tie
    loses_ties, wins_ties = tie_limit == len(columns), tie_limit == 0
    for group in (loses_ties, wins_ties, ~(loses_ties | wins_ties)):
        for indices in filter(len, group.nonzero()[:, 0].split(chunk_size)):
            (mask, is_tied, is_earlier), threshold = buffers[:, : len(indices)], matches.score[indices, None]
            torch.index_select(scores, 0, matches.row[indices], out=mask)
            if group is loses_ties:
                mask.ge_(threshold)
            elif group is wins_ties:
                mask.gt_(threshold)
            else:
                torch.eq(mask, threshold, out=is_tied)
                torch.lt(positions, tie_limit[indices, None].float(), out=is_earlier)
                mask.gt_(threshold).addcmul_(is_tied, is_earlier)
            yield indices, mask


class RankCounter:
    """Accumulates the ranks of one block's true matches over the gallery's tiles.

    Args:
        query_count: The number of queries in the block.
        row: `[match_count]` index in the block of each match's query.
        column: `[match_count]` gallery index of each match.
        score: `[match_count]` score of each match.
        gallery_identities: `[gallery_size]` int64 labels.
        cmc_unit: "image" or "identity".
    """

    def __init__(
        self, query_count: int, row: Tensor, column: Tensor, score: Tensor, gallery_identities: Tensor, cmc_unit: str
    ) -> None:
        self.gallery_identities = gallery_identities
        self.keys, order = self._compute_keys(row, column, score).sort()
        self.matches = _Matches(row, column, score).select(order)  # by query, then from best to worst
        self.match_counts = torch.bincount(row, minlength=query_count)
        self.starts = self.match_counts.cumsum(0) - self.match_counts
        self.index_in_query = torch.arange(len(row), device=row.device) - self.starts[self.matches.row]
        self.ranks = torch.zeros_like(row)
        self.identities_ahead = None
        if cmc_unit == "identity":
            self.identities_ahead = row.new_zeros(query_count, int(gallery_identities.max()) + 1, dtype=torch.bool)
        self.item_count = self.item_count_at_plan = 0
        self._partition_matches(self.match_counts)

    def add_tile(self, scores: Tensor, columns: Tensor) -> None:
        """Count the `[query_count, len(columns)]` `scores` of the ascending gallery indices `columns`."""
        if not self.item_count and len(columns) > PROBE_SIZE:
            self.add_tile(scores[:, :PROBE_SIZE], columns[:PROBE_SIZE])
            scores, columns = scores[:, PROBE_SIZE:], columns[PROBE_SIZE:]
        scores = scores.contiguous()
        for indices, mask in _compare_with_matches(scores, columns, self.dense_matches):
            self.ranks.index_add_(0, self.dense_indices[indices], mask.sum(1).long())
        self._collect_items(scores, columns)
        self.item_count += len(columns)
        if self.item_count >= 3 * self.item_count_at_plan:
            self._plan_partition()
        elif self.pending_count > WORKING_SET[scores.device.type] // 4:
            self._count_pending_items()

    def compute_ranks(self, query_rows: Tensor) -> Ranks:
        """Return the ranks after the last tile. `query_rows` holds the indices of the block's queries."""
        self._count_pending_items()
        has_match = self.match_counts > 0
        if self.identities_ahead is None:
            cmc_ranks = self.ranks[self.starts[has_match]]
        else:
            cmc_ranks = self.identities_ahead.sum(1)[has_match]
        return Ranks(query_rows[has_match], self.match_counts[has_match], self.ranks, cmc_ranks)

    def _compute_keys(self, row: Tensor, column: Tensor, score: Tensor) -> Tensor:
        """Return integers that sort by query, then by descending score, then by gallery index."""
        return (row << 32).sub_(convert_to_ordered_integers(score)).mul_(len(self.gallery_identities)).add_(column)

    def _partition_matches(self, sparse_counts: Tensor) -> None:
        """Assign each query's best `sparse_counts` matches to the sparse method, and the others to the dense one."""
        self.is_sparse = self.index_in_query < sparse_counts[self.matches.row]
        self.last_sparse_matches = self.matches.select((self.starts + sparse_counts - 1)[sparse_counts > 0])
        self.pending_items: list[tuple[Tensor, Tensor, Tensor]] = []
        self.pending_count = 0
        self.dense_indices = (~self.is_sparse).nonzero()[:, 0]
        self.dense_matches = self.matches.select(self.dense_indices)

    def _plan_partition(self) -> None:
        """Apply the partition that would have been cheapest for the items counted so far."""
        self._count_pending_items()
        radix, sparse_counts = int(self.match_counts.max()) + 1, self.index_in_query + 1
        cost_and_count = (self.ranks * SEARCH_COST - sparse_counts * self.item_count) * radix + sparse_counts
        # CMC over identities needs every item ahead of the first match, so that match must stay sparse.
        cheapest = torch.zeros_like(self.match_counts).scatter_reduce(
            0, self.matches.row, cost_and_count, "amin", include_self=self.identities_ahead is None
        )
        self._partition_matches(cheapest % radix)
        self.item_count_at_plan = self.item_count

    def _collect_items(self, scores: Tensor, columns: Tensor) -> None:
        """Collect the items that rank no lower than their query's last sparse match."""
        matches = self.last_sparse_matches
        matches = matches.select((scores.amax(1)[matches.row] >= matches.score).nonzero()[:, 0])
        for indices, mask in _compare_with_matches(scores, columns, matches):
            flat_index = _find_nonzero(mask.bool().view(-1))
            row, position = matches.row[indices][flat_index // len(columns)], flat_index % len(columns)
            self.pending_items.append((row, columns[position], scores[row, position]))
            self.pending_count += len(row)

    def _count_pending_items(self) -> None:
        if not self.pending_items:
            return
        row, column, score = (torch.cat(part) for part in zip(*self.pending_items, strict=True))
        self.pending_items, self.pending_count = [], 0
        # For each item, the best match that does not outrank it.
        match_indices = torch.searchsorted(self.keys, self._compute_keys(row, column, score))
        totals = pad(torch.bincount(match_indices, minlength=len(self.keys)).cumsum(0), (1, 0))
        self.ranks += (totals[1:] - totals[self.starts][self.matches.row]) * self.is_sparse
        if self.identities_ahead is not None:
            is_ahead = match_indices == self.starts[row]
            self.identities_ahead[row[is_ahead], self.gallery_identities[column[is_ahead]]] = True
