"""The text cells of a detailed table: the metrics, the differences from the baseline, and the costs."""

from collections.abc import Sequence

from reidzoo.evaluation.metrics import EUCLIDEAN
from reidzoo.reports.columns import COLUMN_TITLES, COST_COLUMNS, DETAIL_METRICS, METRIC_TITLES, format_cost
from reidzoo.reports.interval import CONFIDENCE
from reidzoo.reports.tables import MAIN_METRICS, Row, Table

LEGEND = (
    "Scores are in percent: the mean and standard deviation over seeds. Differences from the baseline have a "
    f"{CONFIDENCE:.0%} interval over both seeds and test identities, which needs two seeds on each side. "
    "The verdict is on mAP."
)


def build_cells(table: Table, columns: Sequence[str] | None = None) -> list[list[str]]:
    """Return the header, a line per row, the rows' scores by Euclidean distance, and then the published scores.

    `columns` selects the metrics and the costs. By default, they are `DETAIL_METRICS` and every cost.
    """
    columns = columns or (*DETAIL_METRICS, *COST_COLUMNS)
    metrics, costs = ([name for name in columns if name in names] for names in (METRIC_TITLES, COST_COLUMNS))
    compared_metrics = [name for name in columns if name in MAIN_METRICS] if table.baseline else []
    gains = [_format_reranking_gains(row, table) for row in table.rows]
    gain_titles = list(dict.fromkeys(title for row_gains in gains for title in row_gains))
    header = ["Method", "Seeds", *(METRIC_TITLES[name] for name in metrics), *gain_titles]
    header += [*(f"Δ {METRIC_TITLES[name]}" for name in compared_metrics), *["Verdict"] * ("mAP" in compared_metrics)]
    header += [COLUMN_TITLES[name] for name in costs]
    lines = [header]
    for row, row_gains in zip(table.rows, gains, strict=True):
        cells = [*_format_scores(row, metrics), *(row_gains.get(title, "") for title in gain_titles)]
        cells += _format_differences(row, table.baseline, compared_metrics)
        lines.append([*cells, *(format_cost(name, row.compute_cost(name)) for name in costs)])
    for row in table.rows:
        if not table.benchmark.rerank and (euclidean_row := row.select_euclidean_row(table.benchmark.protocol)):
            cells = _format_scores(euclidean_row, metrics)
            lines.append(cells + [""] * (len(header) - len(cells)))
    for figure in table.list_paper_figures():
        scores = {METRIC_TITLES[name]: f"{100 * score:g}" for name in MAIN_METRICS if (score := getattr(figure, name))}
        lines.append([figure.label, *(scores.get(title, "") for title in header[1:])])
    return lines


def _format_scores(row: Row, metrics: Sequence[str]) -> list[str]:
    """Return the cells from "Method" to the last of `metrics`."""
    cells = [row.label, str(len(row.seeds))]
    for name in metrics:
        scores = 100 * row.compute_seed_scores(name)
        cells.append(f"{scores.mean():.2f}" + (f" ± {scores.std(ddof=1):.2f}" if len(scores) > 1 else ""))
    return cells


def _format_reranking_gains(row: Row, table: Table) -> dict[str, str]:
    """By column title, a re-ranked row's mAP minus that of the same runs under each distance that scored them."""
    if not table.benchmark.rerank:
        return {}
    references: dict[str, Row] = {row.runs[0].config.test.metric: row.select_unreranked_row(table.benchmark.protocol)}
    if euclidean_row := row.select_euclidean_row(table.benchmark.protocol):
        references[EUCLIDEAN] = euclidean_row
    return {
        f"mAP gain over {distance}": f"{100 * row.compute_difference(reference, 'mAP'):+.2f}"
        for distance, reference in references.items()
    }


def _format_differences(row: Row, baseline: Row | None, metrics: Sequence[str]) -> list[str]:
    """Return a cell for each of `metrics`, and the verdict if they include mAP."""
    if baseline is None or row is baseline:
        return [""] * len(metrics) + ["baseline"] * ("mAP" in metrics)
    cells, verdicts = [], []
    for name in metrics:
        interval = row.compute_interval(baseline, name)
        bounds = f" [{100 * interval.low:+.2f}, {100 * interval.high:+.2f}]" if interval else ""
        cells.append(f"{100 * row.compute_difference(baseline, name):+.2f}{bounds}")
        if name == "mAP":
            verdicts.append(interval.verdict if interval else "no interval")
    return [*cells, *verdicts]
