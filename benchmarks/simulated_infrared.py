"""Turn your Market-1501 into a `table` whose cameras 3 and 6 are simulated infrared.

A simulated image is a function of the color one, which real infrared is not, so label every figure from it
as simulated. The images are derived from Market-1501: its terms apply to them.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
from PIL import Image

from reidzoo import build_dataset
from reidzoo.datasets.synthetic.people import simulate_infrared

INFRARED_CAMERAS = (3, 6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("market", help="the directory that holds bounding_box_train")
    parser.add_argument("output", type=Path, help="a new directory")
    arguments = parser.parse_args()
    market, random = build_dataset("market1501", arguments.market), np.random.default_rng(0)
    trial = market.protocols[0].trials[0]
    tables = {"train": market.train, "query": market.test.take(trial.query), "gallery": market.test.take(trial.gallery)}

    rows = []
    arguments.output.mkdir(parents=True)
    for split, table in tables.items():
        (arguments.output / split).mkdir()
        for path, camera in zip(table.source, table.camera, strict=True):
            name, modality, table_path = Path(path).name, "visible", path
            if camera in INFRARED_CAMERAS:
                modality, table_path = "infrared", f"{split}/{name}"
                simulate_infrared(Image.open(path).convert("RGB"), random).save(
                    arguments.output / table_path, quality=95
                )
            rows.append((table_path, name.partition("_")[0], camera, split, modality))

    # A table's file name is its variant in every result, so the label travels with the figures.
    for name, selected_rows in {
        "simulated_infrared.csv": rows,
        "simulated_infrared_visible_training.csv": [row for row in rows if row[3:] != ("train", "infrared")],
    }.items():
        with (arguments.output / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("path", "identity", "camera", "split", "modality"), *selected_rows])
        print(arguments.output / name)


if __name__ == "__main__":
    main()
