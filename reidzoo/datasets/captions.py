"""Tables and protocols for text-to-image datasets, in which each caption is a row beside the row of its image."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from reidzoo.core.errors import ReidError
from reidzoo.core.junk import Junk
from reidzoo.core.samples import IMAGE_MODALITIES, PAIR, Dataset, Modality, Protocol, SampleTable, Trial
from reidzoo.core.text import PHRASE_END, PHRASE_START, parse_caption
from reidzoo.runtime.files import read_json

log = logging.getLogger(__name__)

Directions = Literal["text_to_image", "image_to_text", "both"]
CaptionedImage = tuple[str | None, Any, Sequence[str]]  # path (None for captions without an image), identity, captions


def build_caption_table(images: Iterable[CaptionedImage]) -> SampleTable:
    """Build a table with a row per image and per caption. An image and its captions share a value in `extras[PAIR]`."""
    rows = []
    for index, (path, identity, captions) in enumerate(images):
        rows += [] if path is None else [(path, identity, Modality.VISIBLE, index)]
        for caption in captions:
            try:
                parse_caption(caption)
            except ReidError as error:
                raise ReidError(f"{path}: {error}") from None
            rows.append((caption, identity, Modality.TEXT, index))
    source, identity, modality, pair = zip(*rows, strict=True) if rows else [()] * 4
    return SampleTable(
        np.array(source, object), np.array(identity), None, np.array(modality, int), {PAIR: np.array(pair, int)}
    )


def build_text_protocols(table: SampleTable, directions: Directions = "text_to_image", fold: int = 0) -> list[Protocol]:
    """Build protocols in which any image of a caption's identity matches. `fold` is the image count of a trial."""
    captions, images = table.find_rows(Modality.TEXT), table.find_rows(*IMAGE_MODALITIES)
    group = table.extras[PAIR] // fold if fold else np.zeros(len(table))
    row_pairs = [(captions[group[captions] == index], images[group[images] == index]) for index in np.unique(group)]
    trials = {
        "text_to_image": [Trial(*pair) for pair in row_pairs],
        "image_to_text": [Trial(*pair[::-1]) for pair in row_pairs],
    }
    return [
        Protocol(name, direction_trials, Junk())
        for name, direction_trials in trials.items()
        if directions in (name, "both")
    ]


def add_phrases(dataset: Dataset, file: Path) -> Dataset:
    """Mark the captions' noun phrases. `file` is JSON that maps each caption to [start, end) character spans."""
    spans = read_json(file)

    def mark_phrases(caption: str) -> str:
        pieces, position = [], 0
        for start, end in sorted(spans.get(caption, ())):
            if not position <= start < end <= len(caption):
                raise ValueError(f"[{start}, {end}] overlaps another or lies outside {caption!r}")
            pieces += [caption[position:start], PHRASE_START, caption[start:end], PHRASE_END]
            position = end
        return "".join([*pieces, caption[position:]])

    try:
        train, test = (
            replace(table, source=np.array([mark_phrases(text) for text in table.source], object))
            for table in (dataset.train, dataset.test)
        )
    except (ValueError, TypeError, AttributeError) as error:
        raise ReidError(f'{file} should be like {{"a man in red": [[0, 5], [9, 12]]}}: {error}.') from None
    marked_counts = [
        int((new.source != old.source).sum()) for new, old in ((train, dataset.train), (test, dataset.test))
    ]
    if not any(marked_counts):
        raise ReidError(f"{file} has phrases for none of {dataset.name}'s captions. Its keys must be their exact text.")
    caption_counts = [len(table.find_rows(Modality.TEXT)) for table in (train, test)]
    if marked_counts != caption_counts:
        log.warning(
            "%s covers %s of %s training and test captions. The others are split by rule.",
            file,
            marked_counts,
            caption_counts,
        )
    return replace(dataset, train=train, test=test, variant=", ".join(filter(None, [dataset.variant, "given phrases"])))
