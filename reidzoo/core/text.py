"""Splits captions into normalized words."""

import unicodedata

from reidzoo.core.errors import ReidError

MAX_CAPTION_LENGTH = 10_000
PHRASE_START, PHRASE_END = "\u27e6", "\u27e7"  # white square brackets, which mark a caption's precomputed phrases


class _TranslationTable(dict[int, str]):
    """A `str.translate` table that computes each character's replacement on first use."""

    def __missing__(self, code_point: int) -> str:
        character = chr(code_point)
        if 0x300 <= code_point < 0x370 or character in "'\u2019":  # accents and apostrophes
            self[code_point] = ""
        elif unicodedata.name(character, "").startswith("CJK"):  # written without spaces
            self[code_point] = f" {character} "
        else:
            self[code_point] = character if unicodedata.category(character)[0] in "LMN" else " "
        return self[code_point]


_TRANSLATION_TABLE = _TranslationTable()


def split_words(text: str) -> list[str]:
    """Split `text` into lowercase words, without accents or punctuation. Each CJK character is a word."""
    return unicodedata.normalize("NFKD", text).casefold().translate(_TRANSLATION_TABLE).split()


def parse_caption(caption: str) -> list[str]:
    """Split `caption` into words, and raise `ReidError` if it has none or exceeds `MAX_CAPTION_LENGTH`."""
    if len(caption) > MAX_CAPTION_LENGTH:
        raise ReidError(
            f"the caption {caption[:40]!r}... exceeds the limit of {MAX_CAPTION_LENGTH:,} characters. Shorten it."
        )
    if not (words := split_words(caption)):
        raise ReidError(
            f"the caption {caption!r} is empty: it has no words. Describe the image, or remove the caption."
        )
    return words
