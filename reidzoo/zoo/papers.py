"""The scores that papers publish, from configs/papers.yaml. None of them is measured by reidzoo."""

from dataclasses import dataclass
from functools import cache

from reidzoo.config.overrides import Settings
from reidzoo.config.recipes import CONFIGS, read_settings


@dataclass(frozen=True)
class PaperFigure:
    """One model's published scores on one benchmark, without re-ranking.

    Attributes:
        model: The model's name.
        source: The publication, and any condition of its scores.
        dataset: The dataset's name.
        protocol: The protocol's name.
        variant: The dataset's variant.
        queries: The number of queries, where it is fixed.
        rank1: Rank-1 accuracy, as a fraction.
        mAP: Mean average precision, as a fraction, if it is published.
        metric: The paper's `test.metric`, if it is not the recipe's.
    """

    model: str
    source: str
    dataset: str
    protocol: str
    variant: str
    queries: int | None
    rank1: float
    mAP: float | None
    metric: str | None

    @property
    def label(self) -> str:
        """The label of its row in a report."""
        return f"{self.model}: the paper's figure"

    def format_scores(self) -> str:
        """Return its scores in percent, as in "rank-1 94.5, mAP 85.9"."""
        return f"rank-1 {100 * self.rank1:g}" + (f", mAP {100 * self.mAP:g}" if self.mAP else "")

    def __str__(self) -> str:
        benchmark = ", ".join(filter(None, [self.dataset, self.protocol, self.variant]))
        return f"{self.model} on {benchmark}: the paper's {self.format_scores()} ({self.source})"


@cache
def _read_papers_file() -> Settings:
    return read_settings(CONFIGS / "papers.yaml")


@cache
def load_paper_figures() -> list[PaperFigure]:
    """Return every published score, in the file's order."""
    content = _read_papers_file()
    return [
        PaperFigure(
            model,
            paper["source"],
            **content["benchmarks"][name],
            rank1=rank1 / 100,
            mAP=mean_ap and mean_ap / 100,
            metric=paper.get("metric"),
        )
        for model, paper in content["papers"].items()
        for name, (rank1, mean_ap) in paper["figures"].items()
    ]


def get_dataset_title(name: str) -> str:
    """Return a dataset's name as papers print it, such as "Market-1501", or `name` if there is none."""
    return _read_papers_file()["titles"].get(name, name)


def format_paper_headline(model: str) -> str:
    """Return the first published score of `model` as a suffix for `reidzoo list`, or "" if it has none."""
    figure = next((figure for figure in load_paper_figures() if figure.model == model), None)
    return f" [the paper's, on {figure.dataset}: {figure.format_scores()}]" if figure else ""
