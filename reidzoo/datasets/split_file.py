"""Writes a run's split of the user's data as a CSV file that `dataset=table` reads."""

import csv
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from reidzoo.core.junk import CLOTHES_ID
from reidzoo.core.labels import format_column, is_numeric_column
from reidzoo.core.samples import IMAGE_MODALITIES, PAIR, Dataset, Modality, SampleTable
from reidzoo.runtime.files import escape_formula, write_atomically


def write_split(file: Path, dataset: Dataset) -> None:
    """Write the training and test rows of `dataset`, with their original labels and custom columns, to `file`."""
    train = replace(dataset.train, identity=np.array(dataset.identity_names)[dataset.train.identity])
    names = train.custom_columns | dataset.test.custom_columns | {CLOTHES_ID}
    extra_names = [name for name in {**train.extras, **dataset.test.extras} if name in names]
    if Modality.TEXT in train.modality or Modality.TEXT in dataset.test.modality:
        header, tables = ["path", "identity", "split", "caption"], {"train": train, "test": dataset.test}
        parts = [_format_caption_rows(table, split, extra_names) for split, table in tables.items() if len(table)]
    else:
        tables = {"train": train}
        for split in ("query", "gallery") if dataset.protocols else ():
            rows = np.concatenate([getattr(protocol.trials[0], split) for protocol in dataset.protocols])
            tables[split] = dataset.test.take(np.unique(rows))
        extra_names = ["camera"] * all(table.camera is not None for table in tables.values()) + extra_names
        header = ["path", "identity", "split", "modality"]
        parts = [_format_image_rows(table, split, extra_names) for split, table in tables.items()]
    with (
        write_atomically(file) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as text,
    ):
        writer = csv.writer(text)
        writer.writerow([*header, *map(escape_formula, extra_names)])
        for part in parts:
            writer.writerows(part)


def _format_cells(table: SampleTable, name: str) -> list[str]:
    """A column that only another split has is left empty."""
    if name not in ("source", "identity", "camera", *table.extras):
        return [""] * len(table)
    cells = format_column(column := table.get_column(name))
    return cells if name in table.extras and is_numeric_column(column) else list(map(escape_formula, cells))


def _format_image_rows(table: SampleTable, split: str, extra_names: list[str]) -> Iterator[tuple[str, ...]]:
    modalities = np.array([modality.name.lower() for modality in Modality], object)[table.modality]
    identities, *extras = (_format_cells(table, name) for name in ("identity", *extra_names))
    return zip(table.source, identities, [split] * len(table), modalities, *extras, strict=True)


def _format_caption_rows(table: SampleTable, split: str, extra_names: list[str]) -> Iterator[tuple[str, ...]]:
    """Yield a row per caption, then a gallery row for each image that has none."""
    images, captions = (table.take(table.find_rows(*modalities)) for modalities in (IMAGE_MODALITIES, [Modality.TEXT]))
    paths = dict(zip(images.extras[PAIR].tolist(), images.source, strict=True))
    columns = (_format_cells(captions, name) for name in ("identity", "source", *extra_names))
    for pair, identity, caption, *extras in zip(captions.extras[PAIR].tolist(), *columns, strict=True):
        yield paths.get(pair, ""), identity, split if pair in paths else "query", caption, *extras
    images = images.take(~np.isin(images.extras[PAIR], captions.extras[PAIR]))
    columns = (_format_cells(images, name) for name in ("identity", *extra_names))
    for path, identity, *extras in zip(images.source, *columns, strict=True):
        yield path, identity, "gallery", "", *extras
