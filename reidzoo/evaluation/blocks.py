"""Builds the `BlockScorer` that the ranking loop calls with row indices, and hides junk in its scores."""

from collections.abc import Callable

import torch
from torch import Tensor

from reidzoo.core.batch import Outputs, Scorer
from reidzoo.core.errors import ReidError
from reidzoo.core.junk import JunkKeys
from reidzoo.evaluation.ranks import BlockScorer, expand_ranges, find_equal_ranges
from reidzoo.evaluation.scorers import METRICS

MAX_FEATURE_VALUE = 1e16  # the squared norm of a larger feature could overflow float32
_MAX_SPARSE_FRACTION = 1 / 32  # if more of a tile is junk, a mask is cheaper than a list of indices


def build_block_scorer(
    scorer: Scorer,
    queries: Outputs,
    gallery: Outputs,
    gallery_rows: Tensor | None = None,
    query_rows: Tensor | None = None,
) -> BlockScorer:
    """Adapt `scorer` to row indices. Rows move to the device of the indices one tile at a time.

    Args:
        scorer: Gives the `[query_count, gallery_size]` scores of two sets of outputs.
        queries: The outputs that contain the queries.
        gallery: The outputs that contain the gallery.
        gallery_rows: The gallery's indices in `gallery`. The default is all rows.
        query_rows: The queries' indices in `queries`. The default is all rows.
    """
    # A built-in metric gives finite scores for bounded features, which are cheaper to check.
    is_builtin = scorer in METRICS.values()
    if is_builtin:
        require_finite(queries["embedding"], "query features", MAX_FEATURE_VALUE)
        require_finite(gallery["embedding"], "gallery features", MAX_FEATURE_VALUE)

    def prepare_block(rows: Tensor) -> Callable[[Tensor], Tensor]:
        block = select_rows(queries, rows if query_rows is None else query_rows[rows])

        def score_tile(columns: Tensor) -> Tensor:
            tile = select_rows(gallery, columns if gallery_rows is None else gallery_rows[columns])
            scores = scorer(block, tile).float()
            return scores if is_builtin else require_finite(scores, "model's scores")

        return score_tile

    return prepare_block


def mask_junk(scorer: BlockScorer, keys: JunkKeys, device: torch.device) -> BlockScorer:
    """Return a scorer that gives -inf to the pairs that `keys` hide. It is called with indices on `device`."""
    query_keys, gallery_keys = (torch.as_tensor(side_keys, device=device) for side_keys in keys)

    def prepare_block(rows: Tensor) -> Callable[[Tensor], Tensor]:
        score_unmasked_tile, block_keys = scorer(rows), query_keys[:, rows]
        sorted_keys, order = block_keys.sort()

        def score_tile(columns: Tensor) -> Tensor:
            scores = score_unmasked_tile(columns)
            for rule, tile_keys in enumerate(gallery_keys[:, columns]):
                starts, stops = find_equal_ranges(sorted_keys[rule], tile_keys)
                pair_count = int((stops - starts).sum())
                if pair_count > _MAX_SPARSE_FRACTION * scores.numel():
                    scores.masked_fill_(block_keys[rule, :, None] == tile_keys, -torch.inf)
                elif pair_count:
                    column, sorted_row = expand_ranges(starts, stops)
                    scores[order[rule, sorted_row], column] = -torch.inf
            return scores

        return score_tile

    return prepare_block


def require_finite(values: Tensor, name: str, limit: float = float("inf")) -> Tensor:
    """Return `values`, or raise a ReidError that calls them `name` if any is NaN or reaches `limit` in magnitude."""
    if not all(abs(float(extreme)) < limit for extreme in values.aminmax()):
        raise ReidError(
            f"the {name} contain NaN, infinite or overflowing values, so they cannot be ranked. "
            "Check the weights, or compute them in float32 (precision=fp32)."
        )
    return values


def select_rows(outputs: Outputs, rows: Tensor) -> Outputs:
    """Return the `rows` of every tensor in `outputs`, on the device of `rows`."""
    return {name: value.index_select(0, rows.to(value.device)).to(rows.device) for name, value in outputs.items()}
