"""Detects a CSV file that lists full frames with bounding boxes instead of crops."""

import re
from collections.abc import Sequence

from PIL import Image

_PREFIX = r"(?:bounding|b)?box|bb"
# A corner or the center, then the size or the opposite corner.
_COORDINATE_PATTERNS = (
    r"x[01]?|xmin|minx|xtl|left|cx|xc|xcenter|centerx",
    r"y[01]?|ymin|miny|ytl|top|cy|yc|ycenter|centery",
    r"x[12]|xmax|maxx|xbr|right|w|width",
    r"y[12]|ymax|maxy|ybr|bottom|h|height",
)


def find_box_columns(header: Sequence[str]) -> list[str]:
    """Return the names of four coordinate columns, or of one column with all four values, or an empty list."""
    names = {name: re.sub(r"[ _.-]", "", name) for name in header}
    columns: list[str] = []
    for pattern in _COORDINATE_PATTERNS:
        candidates = [name for name in names if re.fullmatch(f"(?:{_PREFIX})?(?:{pattern})", names[name])]
        columns += [name for name in candidates if name not in columns][:1]
    if len(columns) == len(_COORDINATE_PATTERNS):
        return columns
    return [name for name in names if re.fullmatch(f"(?:{_PREFIX})(?:xyxy|xywh)?|xyxy|xywh", names[name])][:1]


def is_box_inside_image(path: str, cells: Sequence[str]) -> bool:
    """Return whether the box in `cells` is a part of the image at `path`.

    It is not for a crop, whose box either covers it exactly or is in the coordinates of the source frame.
    """
    box = [float(number) for number in re.findall(r"-?\d*\.?\d+", " ".join(cells))]
    try:
        with Image.open(path) as image:
            width, height = image.size
    except (OSError, Image.DecompressionBombError):
        return False  # the decoder reports it
    return len(box) >= 4 and box[0] < width and box[1] < height and box != [0, 0, width, height]
