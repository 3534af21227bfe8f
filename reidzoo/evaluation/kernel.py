"""Kernel re-ranking (KER), from the large-margin vehicle paper; see docs/vehicles.md."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor
from torch.nn.functional import normalize

from reidzoo.core.errors import ReidError
from reidzoo.evaluation.blocks import require_finite
from reidzoo.evaluation.ranks import BlockScorer
from reidzoo.evaluation.reranking import Reranker
from reidzoo.evaluation.scorers import compute_euclidean_scores
from reidzoo.runtime.matmul import compute_dot_products

TILE_SIZE = 1024  # gallery items mapped at once


class KernelReranking(Reranker, name="ker"):
    """Compares items by their kernel similarities to the center of every training identity.

    Attributes:
        centres: `[identity_count, embedding_dim]` mean features of the training identities. `evaluate_model` sets
            them. Centers of test identities would leak their labels.
        eta: The kernel's bandwidth.
        squared: Square the distance in the kernel, which the paper does not.
        metric: The metric between kernel vectors. The paper names none.

    Examples:
        >>> evaluate(query_features, gallery_features, query_ids, gallery_ids, rerank=KernelReranking(centres=centers))
    """

    needs_training_centers: ClassVar[bool] = True
    needs_euclidean_baseline: ClassVar[bool] = True

    centres: Any = Field(default=None, exclude=True, repr=False)
    eta: PositiveFloat = 1.0
    squared: bool = False
    metric: Literal["euclidean", "cosine"] = "euclidean"

    def bind_training_centers(self, centers: Tensor) -> Self:
        """Return a copy with `centres` set."""
        return self.model_copy(update={"centres": centers})

    def scorer(self, queries: Tensor, gallery: Tensor, metric: str) -> BlockScorer:
        """Score by `self.metric` between kernel vectors. The argument `metric` is not used."""
        centers = torch.as_tensor(() if self.centres is None else self.centres).to(queries)
        if centers.shape[1:] != queries.shape[1:] or not len(centers):
            raise ReidError(
                f"kernel re-ranking needs the training identities' centers, [identity_count, {queries.shape[1]}]. "
                "Pass rerank=KernelReranking(centres=...), or use evaluate_model, which computes them."
            )
        centers = normalize(require_finite(centers, "centres"))

        def compute_kernel(features: Tensor) -> Tensor:
            squared = compute_dot_products(normalize(features), centers).mul_(-2).add_(2).clamp_(min=0)
            exponents = (squared if self.squared else squared.sqrt_()).div_(-2 * self.eta**2)
            if self.metric == "euclidean":
                return exponents.exp_()
            # Euclidean distance ranks unit vectors as cosine does. Unlike exp, softmax cannot underflow to all zeros.
            return normalize(exponents.softmax(1))

        # Subtracting a constant vector preserves distances, and avoids catastrophic cancellation in float32.
        mean_vector = compute_kernel(centers[:: len(centers) // TILE_SIZE + 1]).mean(0)

        def prepare_block(rows: Tensor) -> Callable[[Tensor], Tensor]:
            block = {"embedding": compute_kernel(queries[rows]).sub_(mean_vector)}

            def score_tile(columns: Tensor) -> Tensor:
                tiles = (
                    {"embedding": compute_kernel(gallery[tile]).sub_(mean_vector)} for tile in columns.split(TILE_SIZE)
                )
                return torch.cat([compute_euclidean_scores(block, tile) for tile in tiles], dim=1)

            return score_tile

        return prepare_block
