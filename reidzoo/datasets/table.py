"""`dataset=table`: the user's images, listed with their labels in a CSV file."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np

from reidzoo.core.errors import ReidError, format_items, make_unknown_name_error
from reidzoo.core.options import Effect
from reidzoo.core.registry import DATASETS
from reidzoo.core.samples import Dataset, SampleTable, parse_image_modality
from reidzoo.core.text import parse_caption
from reidzoo.datasets.boxes import find_box_columns, is_box_inside_image
from reidzoo.datasets.captions import Directions, build_caption_table, build_text_protocols
from reidzoo.datasets.csv_file import CsvColumns, Record, read_columns
from reidzoo.datasets.custom import (
    JUNK_IDENTITIES,
    SPLITS,
    SplitOptions,
    build_custom_dataset,
    ensure_test_split,
    mask_labeled_rows,
)
from reidzoo.datasets.layout import AnyTaskOptions, require_files
from reidzoo.datasets.protocols import add_clothes_changing_protocols

IMAGE_COLUMNS = ("path", "identity", "camera", "split", "modality")
CAPTION_COLUMNS = ("path", "identity", "split", "caption")
BOX_SAMPLE_SIZE = 50


class TableOptions(AnyTaskOptions, SplitOptions):
    """The settings of `dataset=table`.

    Attributes:
        protocol: "clothes_changing" also hides the gallery images that have the query's identity and `clothes_id`.
            The standard protocols are then reported after it.
    """

    protocol: Annotated[Literal["standard", "clothes_changing"], Effect.PROTOCOL] = "standard"


@DATASETS.register("table", TableOptions)
def read_table(options: TableOptions) -> Dataset:
    """Your images: a CSV file with columns path, identity and optionally camera, split, modality and caption."""
    if options.root is None:
        raise ReidError("dataset=table needs a CSV file. Add dataset.root=my_images.csv.")
    file = Path(options.root).expanduser().absolute()
    dataset = _read_caption_table(file, options.directions) if options.task == "text" else _read_image_table(file)
    dataset = ensure_test_split(dataset, options)
    return add_clothes_changing_protocols(dataset) if options.protocol == "clothes_changing" else dataset


def _read_image_table(file: Path) -> Dataset:
    content = read_columns(file, IMAGE_COLUMNS)
    row_count, directory = len(content.line_numbers), str(file.parent)
    columns = {"split": ["train"] * row_count, "modality": ["visible"] * row_count} | content.values
    # Only an empty cell or an unknown split or modality is invalid, so one row with each such value is enough.
    suspects = {name: set(column) if name in ("split", "modality") else {""} for name, column in columns.items()}
    rows = [column.index(value) for name, column in columns.items() for value in suspects[name] if value in column]
    content.validate_rows(_validate_image_record, rows)
    paths = [_resolve_path(directory, path) for path in columns["path"]]
    require_files(paths, file)
    _require_crops(content)
    labels = {row for row in zip(paths, columns["identity"], strict=True) if row[1].lower() not in JUNK_IDENTITIES}
    if repeated_paths := sorted(path for path, count in Counter(path for path, _ in labels).items() if count > 1):
        raise ReidError(
            f"{file} lists {format_items(repeated_paths)} under several identities. Each file must be a crop of one "
            "identity: correct the labels, or save each identity's crop as a separate file."
        )
    modalities = {name: int(parse_image_modality(name)) for name in suspects["modality"]}
    extras = content.parse_extras()
    images = SampleTable(
        np.array(paths, dtype=object),
        np.array(columns["identity"]),
        np.array(columns["camera"]) if "camera" in columns else None,
        np.array([modalities[name] for name in columns["modality"]]),
        extras,
        custom_columns=frozenset(extras),
    )
    return build_custom_dataset("table", file, images, np.array(columns["split"]))


def _read_caption_table(file: Path, directions: Directions) -> Dataset:
    """A query row gives a caption, a gallery row an image, and a train or test row both."""
    content = read_columns(file, CAPTION_COLUMNS)
    content.validate_rows(_validate_caption_record)
    # For training and for testing: the CSV rows of each (path, identity).
    groups: tuple[dict[tuple[str | None, str], list[int]], ...] = ({}, {})
    splits = content.values.get("split", ["train"] * len(content.line_numbers))
    for row in np.flatnonzero(mask_labeled_rows(np.array(content.values["identity"]), file)).tolist():
        path = None if splits[row] == "query" else _resolve_path(str(file.parent), content.values["path"][row])
        groups[splits[row] != "train"].setdefault((path, content.values["identity"][row]), []).append(row)
    paths = Counter(path for group in groups for path, _ in group if path)
    require_files(list(paths), file)
    _require_crops(content)
    if repeated_paths := [path for path, count in paths.items() if count > 1]:
        raise ReidError(
            f"{file} lists {format_items(repeated_paths)} under two identities, or for both training and testing. "
            "Give all of an image's rows one identity, and split by identity rather than by row."
        )
    extras = content.parse_extras()

    def build_table(group: dict[tuple[str | None, str], list[int]]) -> SampleTable:
        images, source_rows = [], list[int]()
        for (path, identity), rows in group.items():
            caption_rows = [row for row in rows if splits[row] != "gallery"]
            images.append((path, identity, [content.values["caption"][row] for row in caption_rows]))
            source_rows += ([] if path is None else rows[:1]) + caption_rows  # an image gets its first row's extras
        table = build_caption_table(images)
        table_extras = {name: column[source_rows] for name, column in extras.items()}
        return replace(table, extras={**table.extras, **table_extras}, custom_columns=frozenset(extras))

    train, test = map(build_table, groups)
    if len(set(test.modality.tolist())) == 1:
        raise ReidError(
            f"{file} needs both captions (query or test rows) and images (gallery or test rows) to test on."
        )
    return Dataset("table", train, test, build_text_protocols(test, directions), file.name, str(file), is_custom=True)


def _require_crops(content: CsvColumns) -> None:
    """Reject a table of full frames. Box columns may also record a crop's origin, so a sample of images decides."""
    if not (box_names := find_box_columns(list(content.other_values))):
        return
    rows = zip(content.values["path"], *(content.other_values[name] for name in box_names), strict=True)
    boxes = [row for row in rows if row[0] and any(row[1:])]
    sample, directory = boxes[:: 1 + len(boxes) // BOX_SAMPLE_SIZE], str(content.file.parent)
    if 2 * sum(is_box_inside_image(_resolve_path(directory, path), box) for path, *box in sample) > len(sample):
        raise ReidError(
            f"{content.file} has boxes in the columns {', '.join(box_names)}, and dataset=table does not crop. "
            "Save each box as an image and list those. If the files are already crops, remove or rename these columns."
        )


def _resolve_path(directory: str, path: str) -> str:
    return os.path.normpath(os.path.join(directory, path.replace("\\", "/")))  # noqa: PTH118  (a Path is slow)


def _validate_image_record(record: Record) -> None:
    if record.get("split") == "test" or (record.get("split") == "query" and not record["path"]):
        raise ReidError(
            "each row of an image table needs a path, and the split train, query or gallery. "
            "For a table of captions, add dataset.task=text."
        )
    _validate_cells(record, list(record), SPLITS)
    try:
        parse_image_modality(record.get("modality", "visible"))
    except ReidError as error:
        raise ReidError(f"{error} If the column means something else, rename it.") from None


def _validate_caption_record(record: Record) -> None:
    if "caption" not in record:
        raise ReidError("a text model needs a caption column, and the header has none.")
    unused_name = {"query": "path", "gallery": "caption"}.get(record.get("split", ""))
    _validate_cells(record, [name for name in record if name != unused_name], (*SPLITS, "test"))
    if unused_name != "caption":
        parse_caption(record["caption"])


def _validate_cells(record: Record, required_names: Sequence[str], splits: Sequence[str]) -> None:
    for name in required_names:
        if not record[name]:
            raise ReidError(f"the {name} is empty. Fill it in, or delete the row.")
    if record.get("split", "train") not in splits:
        raise make_unknown_name_error("split", record["split"], splits)
