"""The charts of a report's tables: CMC curves, training loss, accuracy against speed, and swept settings."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from reidzoo.reports.charts import MAX_PLOTTED_RANK
from reidzoo.reports.columns import METRIC_TITLES
from reidzoo.reports.figures import (
    Chart,
    create_column_axes,
    get_series_style,
    render_axes,
    set_ticks,
    use_paper_style,
)
from reidzoo.reports.setting_curves import SettingCurves, build_setting_curves
from reidzoo.reports.tables import Table

LOG_SCALE_RATIO = 20  # of a setting's largest value to its smallest
MIN_TICK_SPACING = 0.12  # as a fraction of the axis. Values that are closer get regular ticks instead of their own
Series = Mapping[str, Sequence[tuple[ArrayLike, ArrayLike]]]  # by label, the (x, y) of each run


def build_charts(tables: Sequence[Table], keys: Sequence[str], metric: str) -> list[tuple[Table, Chart]]:
    """Draw the charts of `tables`, with one of `metric` against each of the settings `keys`. Their names are unique."""
    all_curves = [curves for key in keys for curves in build_setting_curves(tables, key)]
    with use_paper_style():
        charts = [(curves.table, _plot_setting(curves, metric)) for curves in all_curves]
        charts += [(table, chart) for table in tables for chart in _iter_table_charts(table)]
    named_charts, name_counts = [], Counter[str]()
    for table, chart in charts:
        benchmark = table.benchmark
        protocol = "" if benchmark.protocol == "cross_camera" else benchmark.protocol
        words = chart.name, benchmark.source and f"{benchmark.source} to", benchmark.dataset, protocol
        name = "-".join(re.findall(r"\w+", " ".join([*words, benchmark.rerank and "reranked"]), re.ASCII))[:150]
        name_counts[name.lower()] += 1
        suffix = f"--{count}" if (count := name_counts[name.lower()]) > 1 else ""
        named_charts.append((table, chart._replace(name=name + suffix)))
    return named_charts


def _iter_table_charts(table: Table) -> Iterator[Chart]:
    ranks = np.arange(1, MAX_PLOTTED_RANK + 1)
    axes = create_column_axes("Rank", "Queries matched (%)")
    axes.set_xticks([1, *range(5, MAX_PLOTTED_RANK + 1, 5)])
    curves = {row.label: [(ranks, 100 * row.compute_seed_scores("cmc").mean(0)[ranks - 1])] for row in table.rows}
    yield Chart("cmc", "CMC curves, averaged over seeds", render_axes(axes, _plot_series(axes, curves)))
    if not table.is_main:
        return

    losses, points = {}, {}
    for row in table.rows:
        losses[row.label] = [tuple(np.transpose(pairs)) for run in row.runs if (pairs := run.read_losses())]
        speed = row.compute_cost("images_per_second")
        points[row.label] = [(speed, 100 * row.compute_seed_scores("mAP").mean())] if speed else []
    if any(losses.values()):
        axes = create_column_axes("Step", "Loss")
        axes.locator_params("x", nbins=5, integer=True)
        yield Chart("loss", "Training loss, one line per run", render_axes(axes, _plot_series(axes, losses)))
    if any(points.values()):
        axes = create_column_axes("Test images/s", "mAP (%)")
        handles = _plot_series(axes, points, is_scatter=True)
        axes.set_xlim(0, 1.15 * axes.get_xlim()[1])
        axes.locator_params("x", nbins=5)
        yield Chart("speed", "Accuracy against speed", render_axes(axes, handles))


def _plot_series(axes: Axes, series: Series, is_scatter: bool = False) -> dict[str, Artist]:
    """Plot `series` as lines, or as points if `is_scatter`, and return a legend handle for each label."""
    handles: dict[str, Artist] = {}
    for index, (label, runs) in enumerate(series.items()):
        for x, y in runs:
            style = get_series_style(index, has_line=not is_scatter, has_marker=np.size(x) == 1)
            (handles[label],) = axes.plot(x, y, **style, linewidth=1.2 if len(runs) == 1 else 0.8)
    return handles


def _plot_setting(curves: SettingCurves, metric: str) -> Chart:
    axes = create_column_axes(curves.key, f"{METRIC_TITLES[metric]} (%)")
    positions, is_numeric = _arrange_values(axes, curves.values)
    handles: dict[str, Artist] = {}
    for index, (label, rows) in enumerate(curves.series.items()):
        values = sorted(rows, key=positions.__getitem__)
        x = np.array([positions[value] for value in values])
        if not is_numeric:  # side by side, so that no error bar hides another
            x = x + 0.4 * ((index + 0.5) / len(curves.series) - 0.5)
        scores = [100 * rows[value].compute_seed_scores(metric) for value in values]
        means = [seed_scores.mean() for seed_scores in scores]
        style = get_series_style(index, has_line=is_numeric, has_marker=True)
        (handles[label],) = axes.plot(x, means, **style)
        deviations = [seed_scores.std(ddof=1) if len(seed_scores) > 1 else np.nan for seed_scores in scores]
        axes.errorbar(x, means, deviations, fmt="none", color=style["color"], capsize=2, elinewidth=0.8)
    for index, row in enumerate(curves.reference_rows, start=len(curves.series)):
        seed_scores, style = 100 * row.compute_seed_scores(metric), get_series_style(index)
        handles[row.label] = axes.axhline(mean := seed_scores.mean(), **style)
        if len(seed_scores) > 1:
            deviation = seed_scores.std(ddof=1)
            axes.axhspan(mean - deviation, mean + deviation, color=style["color"], alpha=0.12, linewidth=0)
    caption = f"{METRIC_TITLES[metric]} against {curves.key}: mean ± standard deviation over seeds"
    return Chart(f"{metric} by {curves.key}", caption, render_axes(axes, handles))


def _arrange_values(axes: Axes, values: Sequence[str]) -> tuple[dict[str, float], bool]:
    """Set up the x-axis, and return the position of each of `values` and whether they are numbers."""
    try:
        positions = {value: float(value) for value in values}
    except ValueError:
        set_ticks(axes, range(len(values)), values)
        axes.set_xlim(-0.5, len(values) - 0.5)
        return {value: index for index, value in enumerate(values)}, False
    numbers = np.unique(list(positions.values()))
    if is_logarithmic := numbers[0] > 0 and numbers[-1] / numbers[0] >= LOG_SCALE_RATIO:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    coordinates = np.log(numbers) if is_logarithmic else numbers
    if (np.diff(coordinates) >= MIN_TICK_SPACING * np.ptp(coordinates)).all():
        axes.set_xticks(numbers, [f"{number:g}" for number in numbers])
    elif not is_logarithmic:
        axes.locator_params("x", nbins=6)
    return positions, True
