"""Computes the rank of every true match by counting the gallery items that score higher, without sorting the gallery.

Queries are processed in blocks, ordered by identity, and the gallery in tiles. The tiles that contain a block's
matches are scored first, which gives the score of every match. All tiles are then counted in ascending gallery order,
which breaks ties. Each pair is scored once, and each tile is freed after it is counted.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from reidzoo.evaluation.counting import RankCounter, Ranks

# Called as scorer(query_rows)(gallery_rows), it returns a new float32 [len(query_rows), len(gallery_rows)] tensor of
# finite scores. Higher is better. The two calls let it prepare each block of queries once.
BlockScorer = Callable[[Tensor], Callable[[Tensor], Tensor]]


@dataclass(frozen=True)
class BlockSizes:
    """The limits that bound the evaluator's memory.

    Attributes:
        query_count: Queries per block.
        tile_size: Gallery items per tile. A block's scores for one tile should fit the CPU cache.
        max_cached_scores: Scores in the tiles that contain a block's matches, which are kept until they are counted.
        max_matches: True matches per block.
    """

    query_count: int = 2048
    tile_size: int = 2048
    max_cached_scores: int = 2**27
    max_matches: int = 2**22


def compute_match_ranks(
    scorer: BlockScorer,
    query_identities: Tensor,
    gallery_identities: Tensor,
    cmc_unit: Literal["image", "identity"],
    sizes: BlockSizes,
) -> Iterator[Ranks]:
    """Yield the ranks of the true matches for each block of queries. Ties go to the lower gallery index.

    Args:
        scorer: Gives the scores, with -inf for junk.
        query_identities: `[query_count]` int64 labels.
        gallery_identities: `[gallery_size]` int64 labels. Those that no query has should be the largest.
        cmc_unit: Whether the first match's rank counts images or identities.
        sizes: The block and tile sizes.
    """
    sorted_gallery_identities, gallery_order = gallery_identities.sort(stable=True)
    sorted_query_identities, query_order = query_identities.sort(stable=True)
    starts, stops = find_equal_ranges(sorted_gallery_identities, sorted_query_identities)
    has_match = stops > starts
    query_order, starts, stops = query_order[has_match], starts[has_match], stops[has_match]

    for block in _split_queries(starts.cpu(), stops.cpu(), len(gallery_order), sizes):
        rows = query_order[block]
        score_tile = scorer(rows)
        # Rounding to full tiles limits the number of distinct matrix shapes.
        start = int(starts[block][0]) // sizes.tile_size * sizes.tile_size
        stop = math.ceil(int(stops[block][-1]) / sizes.tile_size) * sizes.tile_size
        may_match = torch.zeros_like(gallery_order, dtype=torch.bool).index_fill_(0, gallery_order[start:stop], True)
        match_tiles, other_tiles = (mask.nonzero()[:, 0].split(sizes.tile_size) for mask in (may_match, ~may_match))

        cached_scores, matches = {}, []
        for columns in match_tiles:
            scores = cached_scores[int(columns[0])] = score_tile(columns)
            tile_identities, order = gallery_identities[columns].sort()
            row, sorted_position = expand_ranges(*find_equal_ranges(tile_identities, query_identities[rows]))
            position = order[sorted_position]
            matches.append((row, columns[position], scores[row, position]))
        row, column, score = (torch.cat(part) for part in zip(*matches, strict=True))
        is_valid = score > -torch.inf

        counter = RankCounter(len(rows), row[is_valid], column[is_valid], score[is_valid], gallery_identities, cmc_unit)
        tiles = {int(columns[0]): columns for columns in filter(len, match_tiles + other_tiles)}
        for start, columns in sorted(tiles.items()):
            counter.add_tile(cached_scores.pop(start) if start in cached_scores else score_tile(columns), columns)
        yield counter.compute_ranks(rows)


def _split_queries(starts: Tensor, stops: Tensor, gallery_size: int, sizes: BlockSizes) -> Iterator[slice]:
    """Yield blocks of consecutive queries, shortened where their matches would exceed the limits in `sizes`."""
    max_block_size = min(sizes.query_count, max(1, 2**31 // gallery_size))  # so that RankCounter's keys fit 63 bits
    first = 0
    while first < len(starts):
        window = slice(first, first + max_block_size)
        score_counts = (stops[window] - starts[first]) * torch.arange(1, len(stops[window]) + 1)
        match_counts = (stops[window] - starts[window]).cumsum(0)
        block_size = max(
            1, int(((score_counts <= sizes.max_cached_scores) & (match_counts <= sizes.max_matches)).sum())
        )
        yield slice(first, first + block_size)
        first += block_size


def find_equal_ranges(sorted_values: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return (starts, stops) such that `sorted_values[starts[i]:stops[i]]` are the values equal to `keys[i]`."""
    return torch.searchsorted(sorted_values, keys), torch.searchsorted(sorted_values, keys, right=True)


def expand_ranges(starts: Tensor, stops: Tensor) -> tuple[Tensor, Tensor]:
    """Return every pair (i, j) with `starts[i] <= j < stops[i]`, as two index tensors."""
    lengths = stops - starts
    range_indices = torch.repeat_interleave(lengths)
    offsets = (stops - lengths.cumsum(0))[range_indices]
    return range_indices, torch.arange(len(range_indices), device=range_indices.device) + offsets
