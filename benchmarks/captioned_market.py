"""Write a `table` of captions generated from Market-1501's published attribute labels.

The labels are market_attribute.mat, by Lin et al., "Improving Person Re-identification by Attribute and Identity
Learning", Pattern Recognition 2019. Say of every figure from it that the captions are generated, and give the
ceiling that this prints: identities with equal attributes get captions that nothing can tell apart.
"""

import argparse
import csv
from collections import Counter
from pathlib import Path

import numpy as np
from numpy.random import Generator
from scipy.io import loadmat

from reidzoo import build_dataset
from reidzoo.datasets.synthetic.sentences import describe_person

TEST_IMAGES, TEST_CAPTIONS = 3, 2  # for each identity: about CUHK-PEDES's three images
SUBJECTS = {  # by age, then gender
    1: ("a small boy", "a small girl"),
    2: ("a young man|guy", "a young woman|lady"),
    3: ("an adult man|guy", "an adult woman|lady"),
    4: ("an old|elderly man", "an old|elderly woman"),
}
Attributes = tuple[str, str, tuple[str, ...], tuple[str, ...]]  # the arguments of `describe_person`


def read_attributes(file: str) -> dict[int, Attributes]:
    """Fields are read by name: their order differs between the splits. 1 is no or the first choice, and 2 the other."""
    attributes = {}
    for split in loadmat(file, simplify_cells=True)["market_attribute"].values():
        for index, identity in enumerate(split["image_index"]):
            flags = {name: int(values[index]) == 2 for name, values in split.items() if name != "image_index"}
            up, down = (
                " ".join(sorted(name.removeprefix(part) for name in flags if flags[name] and name.startswith(part)))
                for part in ("up", "down")
            )
            top = f"a {up} {'short' if flags['up'] else 'long'}-sleeved shirt|top"
            if flags["clothes"]:
                bottom = f"{down} {'shorts' if flags['down'] else 'trousers|pants'}"
            else:
                bottom = f"a {'short' if flags['down'] else 'long'} {down} dress|skirt"
            clothes = (" ".join(top.split()), " ".join(bottom.split()), *["a hat|cap"] * flags["hat"])
            carried = tuple(f"a {name}" for name in ("backpack", "bag", "handbag") if flags[name])
            subject, hair = (
                SUBJECTS[int(split["age"][index])][flags["gender"]],
                "long hair" if flags["hair"] else "short hair",
            )
            attributes[int(identity)] = subject, hair, clothes, carried
    return attributes


def build_table_rows(market: str, attributes: dict[int, Attributes], random: Generator) -> list[list[object]]:
    dataset = build_dataset("market1501", market)
    rows: list[list[object]] = []
    for path in dataset.train.source:
        identity = int(Path(path).name[:4])
        rows.append([path, identity, "train", describe_person(*attributes[identity], random)])
    gallery = dataset.test.take(dataset.protocols[0].trials[0].gallery)
    for images in gallery.group_rows_by_identity()[1:]:  # identity 0 is the distractors
        identity = int(gallery.identity[images[0]])
        rows += [[gallery.source[row], identity, "gallery", ""] for row in random.permutation(images)[:TEST_IMAGES]]
        rows += [["", identity, "query", describe_person(*attributes[identity], random)] for _ in range(TEST_CAPTIONS)]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("market", help="the directory that holds bounding_box_train")
    parser.add_argument("attributes", help="market_attribute.mat")
    parser.add_argument("output", type=Path, help="a new directory")
    arguments, random = parser.parse_args(), np.random.default_rng(0)
    attributes = read_attributes(arguments.attributes)
    rows = build_table_rows(arguments.market, attributes, random)
    queries = [row for row in rows if row[2] == "query"]
    others = iter(random.permutation([row[3] for row in queries]))
    shuffled = [[*row[:3], next(others)] if row[2] == "query" else row for row in rows]

    arguments.output.mkdir(parents=True)
    # A table's file name is its variant in every result, so the label travels with the figures.
    for name, table in {"generated_captions.csv": rows, "generated_captions_shuffled.csv": shuffled}.items():
        with (arguments.output / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([["path", "identity", "split", "caption"], *table])
        print(arguments.output / name)
    description_counts = Counter(attributes[identity] for identity in {row[1] for row in queries})
    print(f"{description_counts.total()} test identities have {len(description_counts)} distinct descriptions.")
    chance = 1 / description_counts.total()
    print(f"Rank-1: chance is {chance:.2%}, and the ceiling {len(description_counts) * chance:.1%}.")


if __name__ == "__main__":
    main()
