"""Figures for a paper: drawn at the width of one column, and rendered as PDF and SVG."""

import io
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.transforms import Bbox

COLUMN_INCHES = 3.25  # the width of a column in CVPR's and ICCV's template
LEGEND_LINE_LENGTH = 50  # characters that fit in a column, beside the handle
# Okabe and Ito's colors, which color-blind readers can tell apart. The three lengths are coprime.
COLORS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"
MARKERS, LINE_STYLES = "osD^v", ("-", "--", "-.", ":")
_STYLE = {
    "font.size": 8,
    "legend.fontsize": 7,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "axes.formatter.useoffset": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 4,
    "pdf.fonttype": 42,  # publishers reject the default, Type 3
    "svg.hashsalt": "reidzoo",  # with no date in the metadata, equal results give equal files
}


class Chart(NamedTuple):
    """A rendered figure. It has no title of its own, since a paper gives it a caption.

    Attributes:
        name: The stem of its files.
        caption: What it shows.
        files: Its content, by the suffixes "pdf" and "svg".
    """

    name: str
    caption: str
    files: dict[str, bytes]


@contextmanager
def use_paper_style() -> Iterator[None]:
    """Replace matplotlib's settings until the block ends. A figure must be both drawn and rendered within it."""
    with matplotlib.style.context(["default", _STYLE]):
        yield


def create_column_axes(x_label: str, y_label: str) -> Axes:
    """Create the axes of a figure that is one column wide."""
    axes = Figure((COLUMN_INCHES, 2.15)).add_axes((0.18, 0.18, 0.78, 0.8), xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def get_series_style(index: int, has_line: bool = True, has_marker: bool = False) -> dict[str, Any]:
    """Return the keywords of `Axes.plot` for the series `index`. The series also differ in grayscale."""
    return {
        "color": COLORS[index % len(COLORS)],
        "linestyle": LINE_STYLES[index % len(LINE_STYLES)] if has_line else "none",
        "marker": MARKERS[index % len(MARKERS)] if has_marker else "",
    }


def render_axes(axes: Axes, handles: Mapping[str, Artist]) -> dict[str, bytes]:
    """Add a legend of `handles`, by label, below the result of `create_column_axes`, and render its figure."""
    figure = axes.get_figure(root=True)
    assert figure is not None
    if axes.get_ylabel().endswith("(%)"):
        axes.set_ylim(top=min(100.5, axes.get_ylim()[1]))
    extra_line_count = max(label.get_text().count("\n") for label in axes.get_xticklabels())
    legend = figure.legend(
        list(handles.values()),
        [""] * len(handles),
        frameon=False,
        loc="upper center",
        bbox_to_anchor=(0.5, 0.02 - 0.055 * extra_line_count),
        ncols=2 if max(map(len, handles)) <= 20 else 1,
        handlelength=2.6,
        labelspacing=0.3,
    )
    for text, label in zip(legend.get_texts(), handles, strict=True):
        text.set_text(textwrap.fill(label, LEGEND_LINE_LENGTH))  # `legend` hides a label that starts with an underscore
    return render_figure(figure)


def render_figure(figure: Figure) -> dict[str, bytes]:
    """Return `Chart.files`. The page keeps the figure's width, and is as tall as its content."""
    for text in figure.findobj(Text):
        text.set_parse_math(False)  # a dollar sign in a label is not math
    content = figure.get_tightbbox().padded(0.02)
    page = Bbox([[min(0, content.x0), content.y0], [max(figure.get_figwidth(), content.x1), content.y1]])
    files = {}
    for suffix, date_key in (("pdf", "CreationDate"), ("svg", "Date")):
        figure.savefig(buffer := io.BytesIO(), format=suffix, dpi=400, bbox_inches=page, metadata={date_key: None})
        files[suffix] = buffer.getvalue()
    return files


def set_ticks(axes: Axes, positions: Sequence[float], labels: Sequence[str]) -> None:
    """Label `positions` on the x-axis, wrapping each label to its fraction of the width."""
    axes.set_xticks(positions, [textwrap.fill(label, max(7, 44 // len(labels))) for label in labels])
    axes.minorticks_off()
