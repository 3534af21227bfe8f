"""The charts among a run's visualizations, rendered as PNG bytes."""

import io
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from reidzoo.runtime.files import FIGURE_SOFTWARE

TRUE_MATCH_COLOR, FALSE_MATCH_COLOR = "#1a7f37", "#cf222e"  # the colors of a true match and of a false match
MAX_PLOTTED_RANK = 20


def render_png(figure: Figure) -> bytes:
    """Render `figure`, with metadata that keeps reidzoo from reading the file as a dataset image."""
    for text in figure.findobj(Text):
        text.set_parse_math(False)  # a dollar sign in a label is not math
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100, bbox_inches="tight", metadata={"Software": FIGURE_SOFTWARE})
    return buffer.getvalue()


def create_axes(title: str, x_label: str = "", y_label: str = "") -> tuple[Figure, Axes]:
    """Create a figure with one pair of axes, in the style of a run's visualizations."""
    figure = Figure((4.6, 3.2))
    axes = figure.subplots()
    axes.set(title=title, xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def plot_cmc(curves: Mapping[str, np.ndarray]) -> bytes:
    """Plot CMC curves by label. Each is `[ranks]`, as fractions, with at least 20 ranks."""
    figure, axes = create_axes("CMC", "Rank", "Queries matched (%)")
    for label, cmc in curves.items():
        axes.plot(np.arange(1, MAX_PLOTTED_RANK + 1), 100 * cmc[:MAX_PLOTTED_RANK], label=label)
    axes.set_ylim(top=min(100.5, axes.get_ylim()[1]))
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    return render_png(figure)
