"""`Reranker`, the base class of re-ranking methods."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from torch import Tensor

from reidzoo.core.options import Options
from reidzoo.core.registry import RERANKERS
from reidzoo.evaluation.ranks import BlockScorer


class Reranker(Options):
    """A re-ranking method. Its fields are its `rerank.*` settings. It receives features, never test labels.

    A subclass is registered under the `name` in its class statement, and implements `scorer`.

    Attributes:
        name: The value of `rerank=` that selects it.
        needs_training_centers: Whether `bind_training_centers` must be called before `scorer`.
        needs_euclidean_baseline: Whether results also list the metrics of Euclidean distance without re-ranking,
            because the method's published gain is measured against them.

    Examples:
        >>> class Centering(Reranker, name="centering"):
        ...     def scorer(self, queries, gallery, metric):
        ...         queries, gallery = (normalize(side - gallery.mean(0)) for side in (queries, gallery))
        ...         return lambda rows: lambda columns: queries[rows] @ gallery[columns].T
    """

    name: ClassVar[str]
    needs_training_centers: ClassVar[bool] = False
    needs_euclidean_baseline: ClassVar[bool] = False

    def __init_subclass__(cls, name: str) -> None:
        cls.name = name

        def build_reranker(options: Reranker) -> Reranker:
            return options

        build_reranker.__doc__ = cls.__doc__
        RERANKERS.register(name, cls)(build_reranker)

    def scorer(self, queries: Tensor, gallery: Tensor, metric: str) -> BlockScorer:
        """Build the scorer of one trial.

        Args:
            queries: `[query_count, embedding_dim]` float32 features.
            gallery: `[gallery_size, embedding_dim]` float32 features.
            metric: "cosine", "euclidean" or "dot".

        Returns:
            A function that, called as `scorer(query_rows)(gallery_rows)` with index tensors, returns a new float32
            `[len(query_rows), len(gallery_rows)]` tensor of finite scores. Higher is better.
        """
        raise NotImplementedError

    def bind_training_centers(self, centers: Tensor) -> Self:
        """Return a copy that uses `centers`. A subclass that sets `needs_training_centers` implements it.

        Args:
            centers: `[identity_count, embedding_dim]` unit-length mean features of the training identities.
        """
        raise NotImplementedError

    def describe(self) -> Mapping[str, Any]:
        """Return the name and the settings, as `metrics.json` stores them."""
        return {"name": self.name, **self.model_dump(mode="json")}


@RERANKERS.register("none")
def build_no_reranker(options: Options) -> None:
    """No re-ranking."""
