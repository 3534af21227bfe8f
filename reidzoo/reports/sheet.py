"""A grid of thumbnails and text, drawn as one matplotlib figure."""

from collections.abc import Sequence

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from reidzoo.loading.decode import open_image
from reidzoo.reports.charts import TRUE_MATCH_COLOR

WORD_COLORS = LinearSegmentedColormap.from_list("word weight", ["white", "darkorange"])
WORD_SIZE, MONOSPACE_ASPECT = 9, 0.64  # in points, and a hinted character's width over that size
GAP, CELL_INCHES = 0.15, 0.62  # between cells, as a fraction of their width; and that width at zoom 1


class Sheet:
    """A grid whose cells share one pair of axes, which draws far faster than one pair per cell.

    Rows and columns count from 0 at the top left, and may be fractional.

    Args:
        image_size: The (height, width) that gives the cells their aspect ratio, up to 2.
        row_count: The height of the grid, in cells.
        column_count: Its width, in cells.
        zoom: The factor on the size of the cells.

    Attributes:
        figure: The figure, for `render_png`.
    """

    def __init__(self, image_size: tuple[int, int], row_count: float, column_count: float, zoom: int = 1) -> None:
        self.aspect, self.zoom = min(2.0, image_size[0] / image_size[1]), zoom
        right, bottom = self._locate_cell(row_count, column_count)
        self.figure = Figure((CELL_INCHES * zoom * column_count, CELL_INCHES * zoom * bottom))
        self.axes = self.figure.add_axes((0, 0, 1, 1), xlim=(-0.1, right), ylim=(bottom, -0.1))
        self.axes.set_axis_off()

    def _locate_cell(self, row: float, column: float) -> tuple[float, float]:
        return (1 + GAP) * column, (self.aspect + GAP) * row

    def resize(self, inches: float) -> None:
        """Make the figure `inches` wide, and as tall as the cells' aspect ratio needs."""
        self.figure.set_size_inches(inches, inches * np.ptp(self.axes.get_ylim()) / np.ptp(self.axes.get_xlim()))

    def draw_image(
        self, row: float, column: float, pixels: np.ndarray, frame_color: str | None = None, frame_width: float = 2.5
    ) -> None:
        """Draw `pixels`, `[height, width, 3]`, in a cell. Any frame but a true match's is dashed."""
        x, y = self._locate_cell(row, column)
        self.axes.imshow(pixels, extent=(x, x + 1, y + self.aspect, y))
        if frame_color:
            style = (
                "-" if frame_color == TRUE_MATCH_COLOR else (0, (2, 1))
            )  # for readers who cannot tell the colors apart
            frame = Rectangle(
                (x, y), 1, self.aspect, fill=False, color=frame_color, linewidth=frame_width, linestyle=style
            )
            self.axes.add_patch(frame)

    def draw_text(self, row: float, column: float, text: str, align: str = "center", size: int = 8) -> None:
        """Draw `text`, aligned to the center of a cell."""
        x, y = self._locate_cell(row, column)
        self.axes.text(x + 0.5, y + self.aspect / 2, text, ha=align, va="center", size=size)

    def draw_title(self, row: float, column: float, text: str, align: str = "center", size: int = 8) -> None:
        """Draw `text` above a cell."""
        x, y = self._locate_cell(row, column)
        self.axes.text(max(0, x + 0.5), y - 0.08, text, ha=align, va="bottom", size=size)

    def draw_label(self, row: float, column: float, text: str) -> None:
        """Draw `text` below a cell."""
        x, y = self._locate_cell(row, column)
        self.axes.text(x + 0.5, y + self.aspect + 0.04, text, ha="center", va="top", size=8)

    def draw_words(
        self, row: float, column: float, words: Sequence[str], weights: Sequence[float], line_length: int
    ) -> None:
        """Draw `words` from a cell's top left corner, wrapped at `line_length` characters, shaded by `weights`."""
        origin, offset, line = self._locate_cell(row, column), 0, 0
        for word, weight in zip(words, weights or [0.0] * len(words), strict=True):
            if offset and offset + len(word) > line_length:
                offset, line = 0, line + 1
            position = offset * MONOSPACE_ASPECT * WORD_SIZE, -1.4 * WORD_SIZE * (line + 1)
            box = {"facecolor": WORD_COLORS(weight), "linewidth": 0, "pad": 1}
            self.axes.annotate(
                word, origin, position, textcoords="offset points", family="monospace", size=WORD_SIZE, bbox=box
            )
            offset += len(word) + 1

    def load_thumbnail(self, path: str) -> np.ndarray:
        """Read an image at the size of a cell, as uint8 `[height, width, 3]`."""
        return np.asarray(open_image(path).resize((64 * self.zoom, round(64 * self.zoom * self.aspect))))
