"""Generates the demo's captions from a person's attributes, with random wording and order."""

from collections.abc import Sequence

from numpy.random import Generator

TEMPLATES = (
    "{who} wearing {clothes}, with {hair}{carrying}.",
    "{who} with {hair} is dressed in {clothes}{carrying}.",
    "{who} in {clothes} walks by{carrying}, and has {hair}.",
    "This is {who}{carrying}, who has {hair} and wears {clothes}.",
    "Dressed in {clothes}, {who} with {hair} is walking{carrying}.",
)


def describe_person(who: str, hair: str, clothes: Sequence[str], carried: Sequence[str], random: Generator) -> str:
    """Return one sentence. `who`, `clothes` and `carried` include their articles. `a|b` marks synonyms."""
    carrying = f" carrying|holding|with {_join_shuffled(carried, random)}" if carried else ""
    text = random.choice(TEMPLATES).format(
        who=who, hair=hair, clothes=_join_shuffled(clothes, random), carrying=carrying
    )
    words = [_sample_synonym(word, random) for word in text.split()]
    return " ".join([words[0].capitalize(), *words[1:]])


def _sample_synonym(word: str, random: Generator) -> str:
    stem = word.rstrip(",.")
    return str(random.choice(stem.split("|"))) + word[len(stem) :]


def _join_shuffled(items: Sequence[str], random: Generator) -> str:
    *others, last = random.permutation(items).tolist()
    return f"{', '.join(others)} and {last}" if others else last
