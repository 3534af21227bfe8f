"""The report as one self-contained HTML file."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment

from reidzoo.reports.cells import LEGEND, build_cells
from reidzoo.reports.figures import Chart
from reidzoo.reports.summary import build_summaries, list_source_notes
from reidzoo.reports.tables import MAIN_METRICS, Row, Table
from reidzoo.runtime.files import read_text
from reidzoo.runtime.run_files import CONFIG, VISUALIZATIONS


def render_html(
    tables: Sequence[Table],
    root: Path,
    failures: Sequence[str],
    columns: Sequence[str] | None,
    charts: Sequence[tuple[Table | None, Chart]],
    include_visualizations: bool,
) -> str:
    """Return the page, with the `failures`, the summaries, and each table's details, charts and runs below `root`.

    Each of `charts` follows its table, or the summaries if it has none.
    """
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["image"] = lambda data, subtype: (
        f"data:image/{subtype};base64,{base64.b64encode(data).decode()}"
    )
    table_contexts = [
        {
            "title": table.title,
            "cells": build_cells(table, columns),
            "notes": list_source_notes([table]),
            "paper_count": len(table.list_paper_figures()),
            "charts": [chart for chart_table, chart in charts if chart_table is table],
            "rows": [_build_row_context(row, root, table.is_main and include_visualizations) for row in table.rows],
        }
        for table in tables
    ]
    return environment.from_string(read_text(Path(__file__).with_suffix(".html"))).render(
        summaries=build_summaries(tables, columns),
        summary_charts=[chart for table, chart in charts if table is None],
        tables=table_contexts,
        run_count=len({run.directory for table in tables for row in table.rows for run in row.runs}),
        legend=LEGEND,
        failures=failures,
    )


def _build_row_context(row: Row, root: Path, include_visualizations: bool) -> dict[str, Any]:
    directories = (
        [run.directory / VISUALIZATIONS for run in row.runs if not run.main_run] if include_visualizations else []
    )
    directory = next(filter(Path.is_dir, directories), None)
    files = [file for file in sorted(directory.glob("*.png")) if file.stem != "cmc"] if directory else []
    run_lines = [
        [
            run.directory.relative_to(root).as_posix(),
            run.seed,
            *(f"{100 * scores[name]:.2f}" for name in MAIN_METRICS),
            run.digests["train"],
            run.digests["test"],
            f"{run.record['device']}, {run.record['threads']} threads, {run.record['precision']}",
            ", ".join(f"{name} {version}" for name, version in run.record["versions"].items()),
        ]
        for seed in row.seeds
        for run, scores in seed
    ]
    return {
        "label": row.label,
        "visualizations": {file.stem.replace("_", " "): file.read_bytes() for file in files},
        "runs": run_lines,
        "config": read_text(row.runs[0].directory / CONFIG),
    }
