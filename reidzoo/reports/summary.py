"""The summary table for a paper: methods as rows, benchmarks as column groups, and the best score in bold."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, product
from typing import NamedTuple

import numpy as np

from reidzoo.core.errors import format_items
from reidzoo.reports.columns import COLUMN_TITLES, COST_COLUMNS, METRIC_TITLES, format_cost
from reidzoo.reports.labels import describe_differences, list_differing_keys
from reidzoo.reports.tables import ARROW, MAIN_METRICS, Row, Table
from reidzoo.zoo.papers import get_dataset_title

MAX_GROUP_COUNT = 4  # column groups that stay legible across a page
MISSING = "\N{EN DASH}"


class Cell(NamedTuple):
    """A score in percent. `spread` is its standard deviation over seeds, and is empty for one seed."""

    mean: str = MISSING
    spread: str = ""
    is_best: bool = False


class ColumnGroup(NamedTuple):
    """The heading above one benchmark's columns. The costs that all benchmarks share have an empty `title`."""

    title: str
    subtitle: str
    column_titles: list[str]


@dataclass(frozen=True)
class Summary:
    """A summary table, as plain text that each format escapes.

    Attributes:
        caption: What the cells hold.
        groups: The column groups.
        rows: The label and the cells of each method.
        paper_rows: The same for the published scores, which are never bold.
        notes: The sentences below the table.
    """

    caption: str
    groups: list[ColumnGroup]
    rows: list[tuple[str, list[Cell]]]
    paper_rows: list[tuple[str, list[Cell]]]
    notes: list[str]


def build_summaries(
    tables: Sequence[Table], columns: Sequence[str] | None = None, labels: dict[Row, str] | None = None
) -> list[Summary]:
    """Summarize `tables`, each as one group of `columns`. Every re-ranking method gets summaries of its own.

    By default, `labels` is the result of `build_shared_labels`.
    """
    tables_by_rerank = defaultdict(list)
    for table in tables:
        tables_by_rerank[table.benchmark.rerank].append(table)
    labels = labels or build_shared_labels(tables)
    chunks = [chunk for group in tables_by_rerank.values() for chunk in _split_tables(group)]
    return [_build_summary(chunk, labels, columns or MAIN_METRICS) for chunk in chunks]


def _split_tables(tables: Sequence[Table]) -> list[list[Table]]:
    """Split `tables` into chunks of at most MAX_GROUP_COUNT, keeping one training set's together where they fit."""
    chunks: list[list[Table]] = [[]]
    tables_by_dataset = defaultdict(list)
    for table in tables:
        tables_by_dataset[table.benchmark.source or table.benchmark.dataset].append(table)
    for dataset_tables in tables_by_dataset.values():
        for batch in batched(dataset_tables, MAX_GROUP_COUNT):
            if len(chunks[-1]) + len(batch) > MAX_GROUP_COUNT:
                chunks.append([])
            chunks[-1] += batch
    return chunks


def build_shared_labels(tables: Sequence[Table]) -> dict[Row, str]:
    """Label the rows so that two tables' rows share a label only if the user ran the same method on both.

    A table's own labels name only the settings that differ within it. Across tables, the user's overrides are
    compared, since a recipe has its own settings for each dataset.
    """
    groups = defaultdict(list)
    for row in (row for table in tables for row in table.rows):
        groups[row.label_parts._replace(differences="")].append(row)
    labels = {}
    for label, rows in groups.items():
        overrides_by_settings: dict[str, dict[str, str]] = {}  # an override that repeats a default is no difference
        overrides = [overrides_by_settings.setdefault(str(_get_settings(row)), row.runs[0].overrides) for row in rows]
        for row, text in zip(rows, describe_differences(overrides), strict=True):
            labels[row] = str(label._replace(differences=text))
    for table in tables:  # where the overrides are equal, the rows differ in their recipes, data or code
        counts = Counter(labels[row] for row in table.rows)
        labels |= {row: row.label for row in table.rows if counts[labels[row]] > 1}
        if len({labels[row] for row in table.rows}) < len(table.rows):
            labels |= {row: f"{row.label} #{number}" for number, row in enumerate(table.rows, start=1)}
    return labels


def _get_settings(row: Row) -> dict[str, str]:
    return {key: value for key, value in row.runs[0].method.items() if " " not in key}


def _build_summary(tables: Sequence[Table], labels: dict[Row, str], names: Sequence[str]) -> Summary:
    columns = [{labels[row]: row for row in table.rows} for table in tables]
    all_rows = sorted(
        (row for table in tables for row in table.rows), key=lambda row: row.runs[0].sweep.get("place", 0)
    )
    cells: dict[str, list[Cell]] = {labels[row]: [] for row in all_rows}
    shared_costs = [name for name in names if name in COST_COLUMNS and _is_shared_cost(columns, name)]
    names = [name for name in names if name not in shared_costs]
    any_rows = {label: row for column in columns for label, row in column.items()}
    for column, name in (*product(columns, names), *product([any_rows], shared_costs)):
        column_cells = _build_column_cells(column, name)
        for label, row_cells in cells.items():
            row_cells.append(column_cells.get(label, Cell()))

    groups = [_build_column_group(table, names) for table in tables]
    paper_rows = _build_paper_rows(tables, names, len(shared_costs))
    seed_count = Counter(len(row.seeds) for row in all_rows).most_common(1)[0][0]
    rerank = tables[0].benchmark.rerank
    metrics = [name for name in names if name in METRIC_TITLES]
    *titles, last_title = (METRIC_TITLES[name] + " accuracy" * name.startswith("rank") for name in metrics)
    caption = f"{', '.join(titles)} and {last_title}" if titles else last_title
    caption += f" (%){rerank and f', {rerank}'}: "
    caption += f"mean ± standard deviation over {seed_count} seeds." if seed_count > 1 else "one seed."
    all_cells = [cell for _, row_cells in (*cells.items(), *paper_rows) for cell in row_cells]
    if any(cell.is_best for cell in all_cells):
        caption += " The best measured score in each column is in bold."
    if Cell() in all_cells:
        caption += f" A dash ({MISSING}) marks a missing result."
    notes = [*_iter_seed_notes(groups, columns, seed_count), *_iter_setting_notes(list(cells), columns)]
    notes += list_source_notes(tables, labels)
    if shared_costs:
        groups.append(ColumnGroup("", "", [COLUMN_TITLES[name] for name in shared_costs]))
    return Summary(caption, groups, list(cells.items()), paper_rows, notes)


def _is_shared_cost(columns: list[dict[str, Row]], name: str) -> bool:
    """Return whether each method's cost `name` is the same, as printed, on every benchmark."""
    costs = {item for column in columns for item in _build_column_cells(column, name).items()}
    return len(costs) == len({label for label, _ in costs})


def _build_column_group(table: Table, names: Sequence[str]) -> ColumnGroup:
    benchmark = table.benchmark
    protocol = "" if benchmark.protocol == "cross_camera" else benchmark.protocol.replace("_", " ")
    details = benchmark.variant, protocol, benchmark.scoring, table.qualifier
    title = get_dataset_title(benchmark.dataset)
    if benchmark.source:
        title = f"{'+'.join(map(get_dataset_title, benchmark.source.split('+')))} {ARROW} {title}"
    return ColumnGroup(title, ", ".join(filter(None, details)), [COLUMN_TITLES[name] for name in names])


def _build_column_cells(column: dict[str, Row], name: str) -> dict[str, Cell]:
    """Scores that are equal as printed are all bold. A column's only score is not, and neither is a cost."""
    if name in COST_COLUMNS:
        return {label: Cell(format_cost(name, row.compute_cost(name)) or MISSING) for label, row in column.items()}
    scores = {label: 100 * row.compute_seed_scores(name) for label, row in column.items()}
    means = {label: f"{values.mean():.1f}" for label, values in scores.items()}
    best = max(means.values(), key=float) if len(means) > 1 else None
    return {
        label: Cell(means[label], f"{np.std(values, ddof=1):.1f}" if len(values) > 1 else "", means[label] == best)
        for label, values in scores.items()
    }


def _build_paper_rows(tables: Sequence[Table], names: Sequence[str], cost_count: int) -> list[tuple[str, list[Cell]]]:
    cells: dict[str, list[Cell]] = defaultdict(lambda: [Cell()] * (len(tables) * len(names) + cost_count))
    for table_index, table in enumerate(tables):
        for figure in table.list_paper_figures():
            for index, name in enumerate(names, start=table_index * len(names)):
                if name in MAIN_METRICS and (score := getattr(figure, name)):
                    cells[figure.label][index] = Cell(str(round(100 * score, 2)))  # with the paper's own digits
    return list(cells.items())


def _iter_seed_notes(groups: list[ColumnGroup], columns: list[dict[str, Row]], usual_count: int) -> Iterator[str]:
    titles = Counter(group.title for group in groups)
    exceptions = [
        f"{label} on {group.title}{f' ({group.subtitle})' if titles[group.title] > 1 and group.subtitle else ''} "
        f"has {len(row.seeds)}"
        for group, column in zip(groups, columns, strict=True)
        for label, row in column.items()
        if len(row.seeds) != usual_count
    ]
    if exceptions:
        yield f"Other numbers of seeds: {'; '.join(exceptions)}."


def _iter_setting_notes(labels: list[str], columns: list[dict[str, Row]]) -> Iterator[str]:
    for label in labels:
        if keys := list_differing_keys([_get_settings(column[label]) for column in columns if label in column]):
            yield f"Settings of {label} that differ between columns: {format_items(keys)}."


def list_source_notes(tables: Sequence[Table], labels: dict[Row, str] | None = None) -> list[str]:
    """List sentences on the rows' departures from their papers, and on the sources of the published scores."""
    labels_by_departures: dict[str, dict[str, None]] = defaultdict(dict)
    for row in (row for table in tables for row in table.rows if row.departures):
        labels_by_departures[", ".join(row.departures)][labels[row] if labels else row.label] = None
    sources = {figure.model: figure.source for table in tables for figure in table.list_paper_figures()}
    notes = [f"Departs from the paper ({text}): {'; '.join(names)}." for text, names in labels_by_departures.items()]
    source_text = ", ".join(f"{model} ({source})" for model, source in sources.items())
    return [*notes, f"Sources of the papers' figures: {source_text}."] if sources else notes
