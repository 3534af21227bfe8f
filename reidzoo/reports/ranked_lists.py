"""A figure of two runs' ranked lists side by side."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reidzoo.core.samples import Modality, SampleTable
from reidzoo.reports.charts import FALSE_MATCH_COLOR, TRUE_MATCH_COLOR
from reidzoo.reports.figures import COLUMN_INCHES, Chart, render_figure, use_paper_style
from reidzoo.reports.sheet import GAP, Sheet

LIST_LENGTH = 5  # two lists and their query fit in one column
LIST_GAP = 0.4  # before each list, in cells
TEXT_LINE_HEIGHT, QUERY_LINE_LENGTH, TITLE_LINE_LENGTH = 0.47, 62, 22  # in cell widths, and in characters


class RankedLists(NamedTuple):
    """One run's `label`, and for each query the `rows` of the test table that it ranks first, without junk."""

    label: str
    rows: list[np.ndarray]


def draw_ranked_lists(
    test: SampleTable, queries: np.ndarray, results: Sequence[RankedLists], image_size: tuple[int, int]
) -> Chart:
    """Draw a line for each of `queries`, which are rows of `test`, with the list of each of `results`."""
    is_caption = test.modality[queries] == Modality.TEXT
    texts = [
        textwrap.wrap(source if is_text else Path(source).name, QUERY_LINE_LENGTH, max_lines=4) or [""]
        for source, is_text in zip(test.source[queries], is_caption, strict=True)
    ]
    start = -LIST_GAP if is_caption.all() else 1
    first_columns = [start + LIST_GAP + index * (LIST_LENGTH + LIST_GAP) for index in range(len(results))]
    line_height = TEXT_LINE_HEIGHT / (min(2.0, image_size[0] / image_size[1]) + GAP)
    lines = np.cumsum([1 + line_height * (len(text) + 0.2) for text in texts]) - 1
    with use_paper_style():
        sheet = Sheet(image_size, lines[-1] + 1, first_columns[-1] + LIST_LENGTH, zoom=2)
        sheet.resize(COLUMN_INCHES)
        if not is_caption.all():
            sheet.draw_title(0, 0.1, "Query", size=7)
        for result, column in zip(results, first_columns, strict=True):
            sheet.draw_title(0, column + (LIST_LENGTH - 1) / 2, textwrap.fill(result.label, TITLE_LINE_LENGTH))
        for index, (query, line) in enumerate(zip(queries, lines, strict=True)):
            sheet.draw_title(line, -0.5, "\n".join(texts[index]), "left", size=6)
            if not is_caption[index]:
                sheet.draw_image(line, 0, sheet.load_thumbnail(test.source[query]))
            for result, first_column in zip(results, first_columns, strict=True):
                for rank, row in enumerate(result.rows[index]):
                    color = TRUE_MATCH_COLOR if test.identity[row] == test.identity[query] else FALSE_MATCH_COLOR
                    sheet.draw_image(line, first_column + rank, sheet.load_thumbnail(test.source[row]), color, 1.3)
        files = render_figure(sheet.figure)
    caption = "Ranked lists without re-ranking. True matches have solid green frames, and false ones dashed red frames"
    return Chart("ranked-lists", caption, files)
