"""Exact k-nearest-neighbor search among a set of features, in blocks of bounded memory, for re-ranking."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from reidzoo.evaluation.counting import convert_to_ordered_integers
from reidzoo.runtime.matmul import compute_dot_products

BLOCK_SCORE_COUNT = {"cpu": 2**24, "cuda": 2**28}
GROUP_SIZE = 16  # rows that are represented by their maximum score in the first round of selection


class Neighbors(NamedTuple):
    """The result of `find_neighbors`.

    Attributes:
        nearest: `[row_count, neighbor_count]` indices: the row itself, then by Euclidean distance, then by index.
        farthest: `[row_count]` squared distance to the farthest row.
    """

    nearest: Tensor
    farthest: Tensor


def find_neighbors(features: Tensor, neighbor_count: int) -> Neighbors:
    """Find up to `neighbor_count` nearest rows for each row of the `[row_count, embedding_dim]` `features`."""
    row_count, device = len(features), features.device
    squared_norms = torch.linalg.vecdot(features, features)
    # An extra column makes each product (|query|^2 - squared distance) / 2. Padding by 16 keeps the rows aligned.
    items = pad(features, (0, 16, 0, -row_count % GROUP_SIZE))
    items[:row_count, -1] = squared_norms / -2
    # Preallocated, since small results among freed blocks would fragment the heap.
    nearest = torch.empty(row_count, min(neighbor_count, row_count), dtype=torch.long, device=device)
    min_scores, block_size = torch.empty_like(squared_norms), BLOCK_SCORE_COUNT[device.type] // row_count // 16 * 16
    for rows in torch.arange(row_count, device=device).split(max(16, block_size)):
        block = items[rows]
        block[:, -1] = 1
        scores = compute_dot_products(items, block)  # [items, rows]: reducing over the outer axis vectorizes
        min_scores[rows] = scores[:row_count].amin(0)
        scores[row_count:] = -torch.inf
        scores[rows, rows - rows[0]] = torch.inf
        nearest[rows] = _select_best_rows(scores, nearest.shape[1])
    return Neighbors(nearest, (squared_norms - 2 * min_scores).clamp(min=0))


def _select_best_rows(scores: Tensor, neighbor_count: int) -> Tensor:
    """Return each column's top rows, searching only the groups of rows with the highest maxima."""
    maxima = scores.unflatten(0, (-1, GROUP_SIZE)).amax(1).T.contiguous()
    groups = _select_top_indices(
        maxima, torch.arange(maxima.shape[1], device=scores.device), min(neighbor_count, maxima.shape[1])
    )
    members = (groups[..., None] * GROUP_SIZE + torch.arange(GROUP_SIZE, device=scores.device)).flatten(1)
    return _select_top_indices(scores.T.gather(1, members), members, neighbor_count)


def _select_top_indices(scores: Tensor, index: Tensor, neighbor_count: int) -> Tensor:
    keys = convert_to_ordered_integers(scores).long().mul_(-(2**32)).add_(index)
    return keys.topk(neighbor_count, largest=False).values & 0xFFFFFFFF


def compute_pair_distances(features: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Return the squared Euclidean distance between `features[first[i]]` and `features[second[i]]` for each i."""
    chunk_size = max(1, BLOCK_SCORE_COUNT[features.device.type] // 64 // features.shape[1])
    distances = features.new_empty(len(first))
    for first_rows, second_rows, output in zip(
        first.split(chunk_size), second.split(chunk_size), distances.split(chunk_size), strict=True
    ):
        torch.linalg.vector_norm(
            features.index_select(0, first_rows).sub_(features.index_select(0, second_rows)), dim=1, out=output
        )
    return distances.square_()
