"""Extracts a caption's noun phrases without a parser, by splitting at punctuation and at common English words."""

import re
from itertools import groupby

from reidzoo.core.text import PHRASE_END, PHRASE_START, split_words

_CONJUNCTIONS = "and or but while as who that which also"
_PREPOSITIONS = "with without in on over under at by of to from into around across behind along"
_VERBS = (
    "is are was were be been has have had having wear wears wearing wore dressed carry carries carrying "
    "hold holds holding walk walks walking stand stands standing looks looking appears seems riding"
)
_PRONOUNS = "he she they it this there"
BOUNDARY_WORDS = frozenset(f"{_CONJUNCTIONS} {_PREPOSITIONS} {_VERBS} {_PRONOUNS}".split())


def extract_noun_phrases(caption: str) -> list[list[str]]:
    """Return each phrase's words. Marked phrases take precedence, and without any phrase the sentence is the phrase."""
    phrases = [split_words(phrase) for phrase in re.findall(f"{PHRASE_START}(.*?){PHRASE_END}", caption, re.DOTALL)]
    if not phrases:
        runs = (
            groupby(split_words(clause), BOUNDARY_WORDS.__contains__) for clause in re.split(r"[,.;:!?()]", caption)
        )
        phrases = [list(words) for clause in runs for is_boundary, words in clause if not is_boundary]
    return [phrase for phrase in phrases if phrase] or [split_words(caption)]
