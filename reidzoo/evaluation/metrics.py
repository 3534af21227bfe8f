"""`Metrics`: CMC, mAP and mINP, computed from the ranks of the true matches."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from reidzoo.core.errors import ReidError
from reidzoo.core.options import Options
from reidzoo.evaluation.counting import Ranks

CMC_LENGTH = 50
EUCLIDEAN, EUCLIDEAN_LABEL = "euclidean", "Euclidean distance on raw features"  # a protocol's key in metrics.json
HEADLINE = ("rank1", "rank5", "rank10", "rank20", "mAP", "mINP")


class Averaging(Options):
    """How ranks become metrics.

    Attributes:
        ap: "plain" uses the precision at each match, and "trapezoid" its mean with the precision one rank before.
        unmatched: Whether a query with no valid match is left out of the means, or scores 0.
    """

    ap: Literal["plain", "trapezoid"] = "plain"
    unmatched: Literal["skip", "count_as_zero"] = "skip"


class PerQuery(NamedTuple):
    """One trial's results by query. Every array is `[query_count]`.

    Attributes:
        identity: The identity label.
        weight: The weight in the means, which is 0 for a skipped query.
        hit: Whether the first match has rank 1.
        precision: The average precision.
    """

    identity: np.ndarray
    weight: np.ndarray
    hit: np.ndarray
    precision: np.ndarray


@dataclass(frozen=True, eq=False)
class Metrics:
    """The result of an evaluation. Scores are fractions from 0 to 1.

    Attributes:
        cmc: The cumulative matching curve to rank 50. `cmc[k - 1]` is rank-k accuracy.
        mAP: Mean average precision.
        mINP: Mean inverse negative penalty: a query's match count divided by the rank of its last match.
        queries: The number of queries.
        skipped_queries: The number of queries with no valid match in the gallery.
        gallery_size: The number of gallery items.
        median_rank: The lowest rank within which more than half of the scored queries have a match.
        trials: The metrics of each trial, if this is the mean of several.
        per_query: The results by query, if this is one trial.
        rerank: The re-ranking method and its settings, if these scores are re-ranked.
        plain: The scores without re-ranking, if these scores are re-ranked.
        title: A description of the protocol, unless it is the dataset's only one and has only visible images.
        others: The metrics of the dataset's other protocols, by name.
        departures: How the run differs from its model's paper.

    Examples:
        >>> metrics = evaluate(query_features, gallery_features, query_ids, gallery_ids)
        >>> metrics.rank1, metrics.cmc[4], metrics.mAP
    """

    cmc: np.ndarray = field(repr=False)
    mAP: float
    mINP: float
    queries: int
    skipped_queries: int
    gallery_size: int
    median_rank: float
    trials: Sequence["Metrics"] = field(default=(), repr=False)
    per_query: PerQuery | None = field(default=None, repr=False)
    rerank: Mapping[str, Any] | None = None
    plain: "Metrics | None" = None
    title: str = field(default="", repr=False)
    others: Mapping[str, "Metrics"] = field(default_factory=dict, repr=False)
    departures: Sequence[str] = field(default=(), repr=False)

    @property
    def rank1(self) -> float:
        """Rank-1 accuracy."""
        return float(self.cmc[0])

    @property
    def rank5(self) -> float:
        """Rank-5 accuracy."""
        return float(self.cmc[4])

    @property
    def rank10(self) -> float:
        """Rank-10 accuracy."""
        return float(self.cmc[9])

    @property
    def rank20(self) -> float:
        """Rank-20 accuracy."""
        return float(self.cmc[19])

    @classmethod
    def from_ranks(
        cls, blocks: Iterable[Ranks], query_identities: np.ndarray, gallery_size: int, averaging: Averaging
    ) -> Self:
        """Compute one trial's metrics from the ranks of all its blocks of queries, which are on the CPU."""
        query_count = len(query_identities)
        cmc_ranks, (average_precisions, penalties) = np.zeros(query_count, int), np.zeros((2, query_count))
        for block in blocks:
            rows, match_counts, ranks = block.query_rows.numpy(), block.match_counts.numpy(), block.match_ranks.numpy()
            ends = match_counts.cumsum()
            hit_counts = np.arange(1, len(ranks) + 1) - np.repeat(ends - match_counts, match_counts)
            precisions = hit_counts / ranks
            if averaging.ap == "trapezoid":
                precisions = (precisions + np.where(ranks == 1, 1, (hit_counts - 1) / np.maximum(ranks - 1, 1))) / 2
            average_precisions[rows] = np.add.reduceat(precisions, ends - match_counts) / match_counts
            penalties[rows], cmc_ranks[rows] = match_counts / ranks[ends - 1], block.cmc_ranks.numpy()
        sorted_ranks = np.sort(cmc_ranks[cmc_ranks > 0])
        if not len(sorted_ranks):
            raise ReidError(
                f"none of the {query_count:,} queries has a match in the gallery. Check that both use the same "
                "identity labels. Matches from the query's camera do not count: if there is only one camera, leave "
                "the cameras out. Nor do copies of the query, or other items that the protocol hides."
            )
        is_counted = (cmc_ranks > 0) | (averaging.unmatched == "count_as_zero")
        return cls(
            cmc=np.searchsorted(sorted_ranks, np.arange(1, CMC_LENGTH + 1), side="right") / is_counted.sum(),
            mAP=float(average_precisions[is_counted].mean()),
            mINP=float(penalties[is_counted].mean()),
            queries=query_count,
            skipped_queries=query_count - len(sorted_ranks),
            gallery_size=gallery_size,
            median_rank=int(sorted_ranks[len(sorted_ranks) // 2]),
            per_query=PerQuery(query_identities, is_counted / is_counted.sum(), cmc_ranks == 1, average_precisions),
        )

    def summarize_by_identity(self) -> np.ndarray:
        """Return `[3, identity_count]`: each query identity's total weight, and its contributions to rank-1 and mAP."""
        trials = [trial.per_query for trial in self.trials or [self] if trial.per_query]
        identity, weight, hit, precision = (np.concatenate(column) for column in zip(*trials, strict=True))
        group = np.unique(identity, return_inverse=True)[1]
        return np.stack([np.bincount(group, weight * value) for value in (1, hit, precision)]) / len(trials)

    @classmethod
    def from_trials(cls, trials: Sequence[Self]) -> Self:
        """Return the unweighted mean of `trials`. The counts are rounded means."""
        if len(trials) == 1:
            return trials[0]

        def compute_mean(name: str) -> Any:
            return np.mean([getattr(trial, name) for trial in trials], axis=0)

        counts = {name: round(compute_mean(name)) for name in ("queries", "skipped_queries", "gallery_size")}
        means: dict[str, Any] = {name: float(compute_mean(name)) for name in ("mAP", "mINP", "median_rank")}
        return cls(compute_mean("cmc"), trials=trials, **(means | counts))

    def to_dict(self) -> dict[str, Any]:
        """Return the scores without re-ranking as JSON values, with any re-ranked ones under `reranked`."""
        if self.plain is not None:
            return self.plain.to_dict() | {"reranked": replace(self, plain=None).to_dict() | {"rerank": self.rerank}}
        names = (*HEADLINE, "median_rank", "queries", "skipped_queries", "gallery_size")
        values = {name: getattr(self, name) for name in names} | {"cmc": self.cmc.tolist()}
        if self.trials:
            values["std"] = {name: float(np.std([getattr(trial, name) for trial in self.trials])) for name in HEADLINE}
            values["trials"] = [trial.to_dict() for trial in self.trials]
        return values

    def _format_scores(self) -> str:
        line = "  ".join(f"{name.replace('rank', 'rank-')} {100 * getattr(self, name):.2f}" for name in HEADLINE)
        if self.trials:
            std = {name: 100 * np.std([getattr(trial, name) for trial in self.trials]) for name in ("rank1", "mAP")}
            line += f"  ({len(self.trials)} trials; std of rank-1 {std['rank1']:.2f}, of mAP {std['mAP']:.2f})"
        return line

    def __str__(self) -> str:
        counts = (
            f"{self.queries:,} queries, {self.skipped_queries:,} of them with no valid match; "
            f"gallery of {self.gallery_size:,}"
        )
        counts += f"; median rank {(self.plain or self).median_rank:g}" if self.title else ""
        scores = [self._format_scores()]
        if self.plain and self.rerank:
            scores = [self.plain._format_scores(), f"{self._format_scores()}  re-ranked by {self.rerank['name']}"]
        notice = f"Departs from the paper: {', '.join(self.departures)}" if self.departures else ""
        text = "\n".join(filter(None, [notice, self.title, *scores, counts]))
        return "\n\n".join([text, *map(str, self.others.values())])
