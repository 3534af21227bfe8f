"""Drawing a search's query beside a grid of its matches."""

import textwrap
from collections.abc import Sequence
from math import ceil
from pathlib import Path

from reidzoo.loading.decode import UnreadableImage
from reidzoo.reports.charts import render_png
from reidzoo.reports.sheet import Sheet
from reidzoo.runtime.console import escape_control_characters
from reidzoo.runtime.files import write_bytes

COLUMN_COUNT = 5
MAX_MATCH_COUNT = 50
ZOOM = 3
ROW_HEIGHT = 1.15  # in cells: a thumbnail and its label
FIRST_MATCH_COLUMN = 1.3  # leaves a gap after the query


def draw_matches(
    file: Path, query: Path | str, matches: Sequence[tuple[str, float]], image_size: tuple[int, int]
) -> None:
    """Write a PNG contact sheet.

    Args:
        file: The file to write.
        query: The `Path` of the query image, or the query sentence.
        matches: Paths and scores, best first. The first `MAX_MATCH_COUNT` are drawn.
        image_size: The model's input height and width, which set the thumbnails' aspect ratio.
    """
    matches = matches[:MAX_MATCH_COUNT]
    row_count, column_count = max(1, ceil(len(matches) / COLUMN_COUNT)), max(1, min(COLUMN_COUNT, len(matches)))
    sheet = Sheet(image_size, ROW_HEIGHT * row_count, FIRST_MATCH_COLUMN + column_count, ZOOM)
    if isinstance(query, Path):
        _draw_thumbnail(sheet, 0, 0, str(query), "query")
    else:
        sheet.draw_text(0, 0, textwrap.fill(query, 22, max_lines=8), size=10)
    for index, (path, score) in enumerate(matches):
        row, column = divmod(index, COLUMN_COUNT)
        _draw_thumbnail(sheet, ROW_HEIGHT * row, FIRST_MATCH_COLUMN + column, path, f"{score:.3f}")
    if not matches:
        sheet.draw_text(0, FIRST_MATCH_COLUMN, "No match", size=12)
    write_bytes(file, render_png(sheet.figure))


def _draw_thumbnail(sheet: Sheet, row: float, column: float, path: str, title: str) -> None:
    try:
        sheet.draw_image(row, column, sheet.load_thumbnail(path))
    except UnreadableImage:  # the file was moved, or the image was added as an array
        sheet.draw_text(row, column, "file not available")
    name = "/".join(Path(path).parts[-2:])[-26:].encode(errors="replace").decode()
    sheet.draw_label(row, column, escape_control_characters(f"{title}\n{name}"))
