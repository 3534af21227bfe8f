"""Grouping runs into rows, one per method, and rows into tables. Only comparable scores share a table."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from reidzoo.config.effects import SCORE_EFFECTS, is_under
from reidzoo.core.errors import make_unknown_name_error
from reidzoo.core.options import Effect
from reidzoo.evaluation.metrics import EUCLIDEAN, EUCLIDEAN_LABEL
from reidzoo.reports.flops import count_gigaflops
from reidzoo.reports.interval import Interval, compute_difference_interval
from reidzoo.reports.labels import Label, build_labels, describe_differences
from reidzoo.reports.runs import Run, Scores
from reidzoo.zoo.papers import PaperFigure, load_paper_figures

log = logging.getLogger(__name__)

MAIN_METRICS = ("rank1", "mAP")  # in the order of `Run.identity_scores`
ARROW = "\N{RIGHTWARDS ARROW}"  # between a source dataset and its target


class Benchmark(NamedTuple):
    """Everything that must be equal for two scores to be comparable."""

    dataset: str
    variant: str
    protocol: str
    scoring: str  # any departure from the usual AP and treatment of unmatched queries
    rerank: str
    data: str  # the digest of the test table
    options: tuple[tuple[str, str], ...]  # the dataset's settings that have the effect `PROTOCOL`
    source: str  # the name in the runs' `Run.source`, if they have one
    source_data: str  # and its digest


@dataclass(eq=False)
class Row:
    """One method's scores on one benchmark.

    Attributes:
        label_parts: The parts of its label.
        seeds: For each seed, its runs with their scores: one run, or one per training trial.
        identity_key: The key of those scores in `Run.identity_scores`.
    """

    label_parts: Label
    seeds: list[list[tuple[Run, Scores]]]
    identity_key: str

    @property
    def label(self) -> str:
        """Its label, which is unique within its table."""
        return str(self.label_parts)

    @property
    def runs(self) -> list[Run]:
        """All its runs, by seed and then by trial."""
        return [run for seed in self.seeds for run, _ in seed]

    @property
    def departures(self) -> list[str]:
        """How any of its runs departs from the model's paper."""
        return list(dict.fromkeys(departure for run in self.runs for departure in run.departures))

    def compute_seed_scores(self, metric: str) -> np.ndarray:
        """Return `metric` for each seed, averaged over its trials: `[seeds]`, or `[seeds, ranks]` for "cmc"."""
        return np.array([np.mean([scores[metric] for _, scores in seed], axis=0) for seed in self.seeds])

    def select_unreranked_row(self, protocol: str) -> "Row":
        """Return the same runs' scores under `protocol` without re-ranking."""
        seeds = [[(run, run.get_protocol_scores(protocol)) for run, _ in seed] for seed in self.seeds]
        return Row(self.label_parts, seeds, protocol)

    def select_euclidean_row(self, protocol: str) -> "Row | None":
        """Return the same runs' scores by Euclidean distance without re-ranking, if every run has them."""
        seeds = [
            [(run, run.get_protocol_scores(protocol).get(EUCLIDEAN, {})) for run, _ in seed] for seed in self.seeds
        ]
        if not all(scores for seed in seeds for _, scores in seed):
            return None
        return Row(Label(f"{self.label}, {EUCLIDEAN_LABEL}", "", ""), seeds, f"{protocol}.{EUCLIDEAN}")

    def compute_cost(self, name: str) -> float | None:
        """Return the model's "gflops", or the median over its runs of the entry `name` of metrics.json."""
        if name == "gflops":
            return count_gigaflops(self.runs[0].config.model)
        values = [run.metrics[name] for run in self.runs if run.metrics.get(name) is not None]
        return float(np.median(values)) if values else None

    def compute_difference(self, baseline: "Row", metric: str) -> float:
        """Return its mean `metric` minus that of `baseline`."""
        return float(self.compute_seed_scores(metric).mean() - baseline.compute_seed_scores(metric).mean())

    def compute_interval(self, baseline: "Row", metric: str) -> Interval | None:
        """Return the confidence interval of `compute_difference`, or None without two seeds on each side."""
        rows, key, metric_index = (self, baseline), self.identity_key, 1 + MAIN_METRICS.index(metric)
        if any(len(row.seeds) < 2 or any(key not in run.identity_scores for run in row.runs) for row in rows):
            return None
        intervals = []
        for trial in range(len(self.seeds[0])):
            scores, reference = (np.array([seed[trial][0].identity_scores[key] for seed in row.seeds]) for row in rows)
            intervals.append(
                compute_difference_interval(scores[:, metric_index], reference[:, metric_index], scores[0, 0])
            )
        return Interval(*np.mean(intervals, axis=0).tolist())  # trials test the same people, so they do not narrow it


@dataclass(eq=False)
class Table:
    """The rows of one benchmark.

    Attributes:
        benchmark: What its scores have in common.
        modalities: Those of the queries and the gallery, as text. Empty if both are visible.
        rows: One per method.
        baseline: The row that the others are compared with.
        qualifier: What distinguishes it from another table that would have the same title.
    """

    benchmark: Benchmark
    modalities: str
    rows: list[Row] = field(default_factory=list)
    baseline: Row | None = None
    qualifier: str = ""

    @property
    def title(self) -> str:
        """The dataset, the protocol and everything else that its scores depend on."""
        benchmark = self.benchmark
        name = benchmark.dataset + (f" ({benchmark.variant})" if benchmark.variant else "")
        name = f"{benchmark.source} {ARROW} {name}" if benchmark.source else name
        parts = name, benchmark.protocol, self.modalities, benchmark.scoring, benchmark.rerank, self.qualifier
        return ", ".join(filter(None, parts))

    @property
    def is_main(self) -> bool:
        """Whether it holds the runs' own dataset and main protocol, without re-ranking."""
        has_main_runs = any(row.runs[0].main_run is None for row in self.rows)
        is_main_protocol = self.benchmark.protocol == self.rows[0].runs[0].metrics["protocol"]
        return has_main_runs and is_main_protocol and not self.benchmark.rerank

    def list_paper_figures(self) -> list[PaperFigure]:
        """List the published scores of its rows' models on exactly this benchmark."""
        models = {row.runs[0].metrics["model"] for row in self.rows if not row.runs[0].source_dataset}
        query_count = self.rows[0].seeds[0][0][1]["queries"]  # a subset of the queries is another benchmark
        return [
            figure
            for figure in load_paper_figures()
            if (figure.dataset, figure.variant, figure.protocol, "", "") == self.benchmark[:5]
            and not self.benchmark.source
            and figure.model in models
            and figure.queries in (None, query_count)
        ]


def build_tables(runs: Sequence[Run], baseline: str | None = None) -> list[Table]:
    """Group `runs`, oldest first, into tables. `baseline` is a row's label, a sweep's label or a model's name."""
    labels = build_labels(runs)
    tables: dict[Benchmark, Table] = {}
    for label, trial_groups in _group_runs(runs, labels):
        seeds: dict[Benchmark, dict[int, list[tuple[Run, Scores]]]] = defaultdict(dict)
        for trial_runs in trial_groups:
            for results in zip(*(run.iter_scores() for run in trial_runs), strict=True):
                benchmark = _identify_benchmark(trial_runs, *results[0])
                tables.setdefault(benchmark, Table(benchmark, _describe_modalities(results[0][0])))
                pairs = [(run, scores) for run, (_, scores) in zip(trial_runs, results, strict=True)]
                seeds[benchmark][trial_runs[0].seed] = pairs
        for benchmark, pairs_by_seed in seeds.items():
            identity_key = benchmark.protocol + (".reranked" if benchmark.rerank else "")
            # By seed, so that a mean does not depend on the order in which the runs started.
            tables[benchmark].rows.append(
                Row(label, [pairs_by_seed[seed] for seed in sorted(pairs_by_seed)], identity_key)
            )

    _qualify_equal_titles(list(tables.values()))
    has_baseline = False
    for table in tables.values():
        table.rows.sort(key=lambda row: row.runs[0].sweep.get("place", 0))
        candidates = [row for row in table.rows if row.label == baseline] or [
            row
            for row in table.rows
            if baseline in (None, row.runs[0].sweep.get("label") or row.runs[0].metrics["model"], row.label_parts.name)
        ]
        table.baseline = candidates[0] if candidates and len(table.rows) > 1 else None
        has_baseline |= bool(candidates)
    if not has_baseline:
        raise make_unknown_name_error("baseline", baseline, set(map(str, labels.values())))
    return list(tables.values())


def _group_runs(runs: Sequence[Run], labels: dict[Run, Label]) -> list[tuple[Label, list[list[Run]]]]:
    """For each method on each dataset, list the groups of runs that give one score: one run, or one per trial."""
    groups: dict[tuple[Label, str, str], dict[object, dict[int, Run]]] = defaultdict(lambda: defaultdict(dict))
    for run in runs:
        evaluation = str([run.effects.select(SCORE_EFFECTS), {**run.config.dataset, "trial": None}, run.source_dataset])
        trials = groups[labels[run], run.metrics["dataset"], str(run.method)][run.seed, evaluation]
        if earlier := trials.get(run.trial or 0):
            log.warning("%s repeats %s with the same seed. Only the former counts.", run.directory, earlier.directory)
        trials[run.trial or 0] = run
    return [
        (label, [[trials[trial] for trial in sorted(trials)] for trials in seeds.values()])
        for (label, *_), seeds in groups.items()
    ]


def _identify_benchmark(trial_runs: list[Run], entry: Scores, scores: Scores) -> Benchmark:
    run, trial_count = trial_runs[0], len(trial_runs)
    variant = run.metrics["variant"]
    if trial_count > 1 and (match := re.search(r"trial \d+ of (\d+)", variant)):
        trials = ", ".join(str(other.trial) for other in trial_runs)
        subset = "" if trial_count == int(match[1]) else f" (trials {trials})"
        variant = variant.replace(match[0], f"mean of {trial_count} trainings{subset}")
    scoring = [f"{run.metrics['ap']} AP"] if run.metrics["ap"] != "plain" else []
    scoring += ["unmatched queries count as zero"] if run.metrics["unmatched"] != "skip" else []
    rerank = ""
    if scores is not entry:
        node = run.config.rerank | scores["rerank"]  # the config also has the options that the run predates
        words = [f"{key}={value}" for key, value in node.items() if key != "name" and value is not None]
        rerank = " ".join(["re-ranked by", node["name"], *words])
    data = " ".join(other.digests["test"] for other in trial_runs)
    protocol_settings = run.effects.select({Effect.PROTOCOL}).items()
    options = tuple((key, str(value)) for key, value in protocol_settings if value and is_under(key, "dataset"))
    source = run.source.name if run.source else ""
    source_data = " ".join(other.source.digest for other in trial_runs if other.source)
    dataset, protocol = run.metrics["dataset"], entry["protocol"]
    return Benchmark(dataset, variant, protocol, ", ".join(scoring), rerank, data, options, source, source_data)


def _describe_modalities(entry: Scores) -> str:
    modalities = entry.get("query", "visible"), entry.get("gallery", "visible")
    return "" if modalities == ("visible", "visible") else "{} queries, {} gallery".format(*modalities)


def _qualify_equal_titles(tables: Sequence[Table]) -> None:
    tables_by_title = defaultdict(list)
    for table in tables:
        tables_by_title[table.title].append(table)
    for group in tables_by_title.values():
        has_different_data = len({table.benchmark.data for table in group}) > 1
        option_texts = describe_differences([dict(table.benchmark.options) for table in group])
        for table, option_text, source_text in zip(group, option_texts, _describe_sources(group), strict=True):
            root = table.rows[0].runs[0].config.dataset.get("root")
            data_text = f"test data {table.benchmark.data[:8]}" + (f" in {root}" if root else "")
            table.qualifier = ", ".join(
                filter(None, [data_text if has_different_data else "", option_text, source_text])
            )


def _describe_sources(tables: Sequence[Table]) -> list[str]:
    """Distinguish the source datasets of `tables`, which have one name, by their settings or else by their digests."""
    digests = [table.benchmark.source_data for table in tables]
    if len(set(digests)) == 1:
        return [""] * len(tables)
    nodes = [table.rows[0].runs[0].training_dataset for table in tables]
    texts = describe_differences([{key: str(value) for key, value in node.items()} for node in nodes])
    if len(set(texts)) < len(set(digests)):
        texts = [f"data {digest[:8] or 'unknown'}" for digest in digests]
    return [f"source {text}" for text in texts]
