"""`reidzoo report`: write tables, figures and a page that compare the runs below a directory."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

from reidzoo.core.errors import ReidError, make_unknown_name_error
from reidzoo.core.options import Options
from reidzoo.core.plugins import PluginSources, load_plugins
from reidzoo.jobs.figure_files import replace_figures
from reidzoo.jobs.stored_runs import list_missing_runs, read_runs
from reidzoo.reports.columns import METRIC_TITLES, require_valid_columns
from reidzoo.reports.figures import Chart
from reidzoo.reports.formats import format_csv, format_markdown
from reidzoo.reports.latex import format_latex
from reidzoo.reports.page import render_html
from reidzoo.reports.table_charts import build_charts
from reidzoo.reports.tables import Table, build_tables
from reidzoo.runtime.console import log_to_console
from reidzoo.runtime.files import read_text, write_text

log = logging.getLogger(__name__)

PAGE, CSV, LATEX, MARKDOWN = REPORT_FILES = ("report.html", "results.csv", "results.tex", "results.md")
FIGURES = "figures"
PAGE_TITLE = b"<title>reidzoo report</title>"


class ReportOptions(Options):
    """The settings of `reidzoo report`, which are the arguments of `report`."""

    runs: str
    baseline: str | None = None
    output: str | None = None
    pictures: bool = True
    columns: Any = None  # `report` validates the lists, which may also be comma-separated text
    latex_labels: Any = None
    plot: Any = None
    plot_metric: str = "mAP"
    compare: Any = None
    queries: Any = None


@log_to_console()
def report(
    runs: str | PathLike[str],
    baseline: str | None = None,
    output: str | PathLike[str] | None = None,
    pictures: bool = True,
    failures: Sequence[str] = (),
    *,
    columns: str | Sequence[str] | None = None,
    latex_labels: Mapping[str, str] | str | PathLike[str] | None = None,
    plot: str | Sequence[str] | None = None,
    plot_metric: str = "mAP",
    compare: str | Sequence[str | PathLike[str]] | None = None,
    queries: int | str | Sequence[int | str] | None = None,
    plugins: PluginSources = None,
) -> Path:
    r"""Compare every finished run below a directory, in results.md, results.tex, results.csv and report.html.

    Runs that differ only in their seed form one row. Each format but CSV starts with a summary for a paper: methods
    as rows, datasets as column groups, mean and standard deviation, and the best in bold. A detailed table follows
    for each dataset and protocol, with confidence intervals and costs. Each chart is also written to `figures/`, as
    PDF and SVG. An argument that takes a list also takes comma-separated text.

    Args:
        runs: The directory to search, at any depth, for runs of `train`, `evaluate_model` and `benchmark`.
        baseline: The label of the row that the others are compared with. By default, each table's first row.
        output: The directory to write into. By default, `runs`. An earlier report there is replaced.
        pictures: Whether report.html includes the runs' visualizations, which contain the dataset's images.
        failures: Messages about missing runs, to show above the tables. Unfinished runs are listed without it.
        columns: The columns of every table but the CSV file, from rank1, rank5, rank10, rank20, mAP, mINP,
            parameters, gflops, images_per_second and peak_memory_gb. By default, a summary has rank1 and mAP.
        latex_labels: By a row's label in the summary, the LaTeX that replaces it in results.tex, or the path of a
            YAML file with that mapping. All other text is escaped.
        plot: The settings to plot `plot_metric` against, as its mean and standard deviation over seeds.
        plot_metric: One of the metrics that `columns` accepts.
        compare: Two runs whose ranked lists are drawn side by side, each as its directory or its row's label. This
            needs their checkpoints and their dataset, whose gallery each model encodes again.
        queries: The queries of `compare`, as indices from 0 or as file names. By default, four evenly spaced ones.
        plugins: Plugins to load, as for `load_plugins`. The GFLOPs of their models and `compare` need them.

    Returns:
        The path of results.md.

    Raises:
        ReidError: There is no finished run, an argument names no row, column, setting, run or query, or a file that
            is not part of a report would be overwritten. Nothing is written then.

    Example:
        ```python
        from reidzoo import report

        print(report("runs", baseline="vit").read_text())
        report("runs", columns=["mAP", "rank1"], latex_labels={"vit": r"ViT~\cite{vit}"}, plot="optimizer.lr")
        ```
    """
    load_plugins(plugins)
    column_names = None if columns is None else _split_list(columns)
    if column_names is not None:
        require_valid_columns(column_names)
    if plot_metric not in METRIC_TITLES:
        raise make_unknown_name_error("plot_metric", plot_metric, METRIC_TITLES)
    if plot is None and plot_metric != "mAP":
        raise ReidError("plot_metric applies to plot=, which is not set. Add plot=SETTING.")
    if compare is None and queries is not None:
        raise ReidError("queries applies to compare=, which is not set. Add compare=RUN_A,RUN_B.")
    root, output_directory = Path(runs).expanduser(), Path(output or runs).expanduser()
    require_report_directory(output_directory)
    finished_runs = read_runs(root)
    messages = list(failures)
    for name, reason in list_missing_runs(root, finished_runs).items():
        if not any(failure.startswith(f"{name} ") for failure in failures):
            messages.append(f"{name} {reason}.")
    tables = build_tables(finished_runs, baseline)
    latex = format_latex(tables, messages, column_names, _read_latex_labels(latex_labels))
    charts: list[tuple[Table | None, Chart]] = [*build_charts(tables, _split_list(plot), plot_metric)]
    if compare is not None:
        from reidzoo.jobs.run_comparison import compare_ranked_lists

        query_names = None if queries is None else _split_list(queries)
        charts.append((None, compare_ranked_lists(tables, root, _split_list(compare), query_names)))
    page_charts = [(table, chart) for table, chart in charts if table or pictures]
    texts = {
        PAGE: render_html(tables, root, messages, column_names, page_charts, pictures),
        CSV: format_csv(tables, root),
        LATEX: latex,
        MARKDOWN: format_markdown(tables, messages, column_names),
    }
    figures = {f"{chart.name}.{suffix}": data for _, chart in charts for suffix, data in chart.files.items()}
    output_directory.mkdir(parents=True, exist_ok=True)
    replace_figures(output_directory / FIGURES, figures)
    for name, text in texts.items():
        write_text(output_directory / name, text)
    log.info("Wrote %s, with %s, %s, %s and %s/ beside it", output_directory / PAGE, MARKDOWN, LATEX, CSV, FIGURES)
    return output_directory / MARKDOWN


def _split_list(value: object) -> list[str]:
    """Return the items of a list, of comma-separated text, or of a single value, as text. None has no items."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return [] if value is None else [str(item) for item in (value if isinstance(value, Iterable) else [value])]


def _read_latex_labels(source: object) -> Mapping[str, str]:
    labels = {} if source is None else source
    if isinstance(source, str | PathLike):
        try:
            # Every value stays text. parse_yaml would reject math that starts with `${` as an invalid interpolation.
            labels = yaml.load(read_text(Path(source).expanduser()), yaml.BaseLoader) or {}
        except (yaml.YAMLError, RecursionError) as error:
            reason = " ".join(str(error).split())[:400]
            raise ReidError(f"{source} is not valid YAML: {reason}. Put each LaTeX label in single quotes.") from None
    if not (isinstance(labels, Mapping) and all(isinstance(latex, str) for latex in labels.values())):
        raise ReidError(r"latex_labels must map a row's label to text in single quotes, as in ours: '\textbf{Ours}'.")
    return {str(label): latex for label, latex in labels.items()}


def require_report_directory(directory: Path) -> None:
    """Raise `ReidError` if a report in `directory` would overwrite a file that is not part of an earlier report."""
    page = directory / PAGE
    if not (page.is_file() and PAGE_TITLE in page.read_bytes()):
        for name in (name for name in REPORT_FILES if (directory / name).exists()):
            raise ReidError(f"{directory / name} is not part of a reidzoo report. Move it, or choose another output=.")
