"""The report as CSV and as Markdown. User-provided text is escaped, so it is never read as a formula or markup."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

from reidzoo.evaluation.metrics import EUCLIDEAN
from reidzoo.reports.cells import LEGEND, build_cells
from reidzoo.reports.columns import COST_COLUMNS, DETAIL_METRICS
from reidzoo.reports.summary import Cell, Summary, build_summaries, list_source_notes
from reidzoo.reports.tables import MAIN_METRICS, Row, Table
from reidzoo.runtime.files import escape_formula

# An underscore within a word, or a bracket around numbers, is not markup.
_MARKDOWN_MARKUP = re.compile(r"[\\`*<>&|#~$]|(?<![^\W_])_|_(?![^\W_])|\[(?![-+\d., ]+\]$)")


def format_csv(tables: Sequence[Table], root: Path) -> str:
    """Return one line per measured row, with scores as fractions and run directories relative to `root`."""
    records = [_build_csv_record(row, table, root) for table in tables for row in table.rows]
    writer = csv.DictWriter(buffer := io.StringIO(), list(records[0]), lineterminator="\n")
    writer.writeheader()
    for record in records:
        writer.writerow({key: escape_formula(cell) if isinstance(cell, str) else cell for key, cell in record.items()})
    return buffer.getvalue()


def _build_csv_record(row: Row, table: Table, root: Path) -> dict[str, object]:
    record: dict[str, object] = {**table.benchmark._asdict(), "method": row.label, "seeds": len(row.seeds)}
    del record["options"], record["source"], record["source_data"]
    for name in DETAIL_METRICS:
        scores = row.compute_seed_scores(name)
        record |= {name: scores.mean(), f"{name}_std": scores.std(ddof=1) if len(scores) > 1 else None}
    baseline = None if row is table.baseline else table.baseline
    record["baseline"] = baseline and baseline.label
    for name in MAIN_METRICS:
        low, high = (baseline and row.compute_interval(baseline, name)) or (None, None)
        difference = baseline and row.compute_difference(baseline, name)
        record |= {f"{name}_difference": difference, f"{name}_low": low, f"{name}_high": high}
    record |= {name: row.compute_cost(name) for name in COST_COLUMNS}
    record["runs"] = ";".join(run.directory.relative_to(root).as_posix() for run in row.runs)
    euclidean_row = row.select_euclidean_row(table.benchmark.protocol)
    for name in MAIN_METRICS:
        record[f"{EUCLIDEAN}_{name}"] = euclidean_row and euclidean_row.compute_seed_scores(name).mean()
    return record | {"departures": ";".join(row.departures), "source": table.benchmark.source}


def format_markdown(tables: Sequence[Table], failures: Sequence[str], columns: Sequence[str] | None) -> str:
    """Return the `failures`, the summaries, and then each of `tables` in detail."""
    blocks = [*(f"**Missing:** {_escape_markdown(failure)}" for failure in failures), "# Summary"]
    for summary in build_summaries(tables, columns):
        blocks += [_escape_markdown(summary.caption), _format_summary(summary), *map(_escape_markdown, summary.notes)]
    blocks.append("# Details")
    for table in tables:
        grid = _format_grid([[_escape_markdown(cell) for cell in line] for line in build_cells(table, columns)])
        blocks += [f"## {_escape_markdown(table.title)}", grid, *map(_escape_markdown, list_source_notes([table]))]
    return "\n\n".join([*blocks, LEGEND]) + "\n"


def _format_summary(summary: Summary) -> str:
    """Markdown has no cells that span columns, so each column's title repeats that of its group."""
    header = ["Method"]
    for title, subtitle, column_titles in summary.groups:
        header += [f"{title} ({subtitle}) {name}" if subtitle else f"{title} {name}" for name in column_titles]
    rows = (*summary.rows, *summary.paper_rows)
    lines = [[_escape_markdown(label), *map(_format_cell, cells)] for label, cells in rows]
    return _format_grid([list(map(_escape_markdown, header)), *lines])


def _format_cell(cell: Cell) -> str:
    return (f"**{cell.mean}**" if cell.is_best else cell.mean) + (cell.spread and f" ± {cell.spread}")


def _format_grid(lines: Sequence[Sequence[str]]) -> str:
    header, *body = lines
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *body))


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_MARKUP.sub(r"\\\g<0>", " ".join(text.split()))
