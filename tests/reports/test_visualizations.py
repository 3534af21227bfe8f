import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from reidzoo import build_dataset, report, train


@pytest.mark.parametrize(
    ("name", "overrides", "last_file"),
    [
        ("gltt", {"rerank": "aqe"}, "tsne"),
        ("gle", {"test.metric": "euclidean"}, "tsne"),
        ("galm", {"dataset.directions": "image_to_text"}, "attention"),
        ("gna_rnn", {"model.max_words": 5}, "attention"),
    ],
)
def test_every_visualization_is_drawn(name, overrides, last_file, tiny_run, device):
    train(tiny_run(name, pictures=True, device=device, **overrides, **{"train.max_steps": 1}))
    images = {file.stem: np.asarray(Image.open(file)) for file in Path("run/pictures").iterdir()}
    assert set(images) == {"cmc", "distances", "ranked_lists", "maps", last_file}
    assert all(pixels.std() > 10 for pixels in images.values())


def test_page_embeds_visualizations_of_captions_with_special_characters(tiny_run, parse_page):
    images = build_dataset("demo", identities=8, shots=2).train
    with Path("table.csv").open("w") as file:
        rows = [(*row, "=<b> $a^$ & _5% |") for row in zip(images.source, images.identity, strict=True)]
        csv.writer(file).writerows([("path", "identity", "caption"), *rows])
    dataset = {"name": "table", "root": "table.csv"}
    train(tiny_run("dual_path", dataset=dataset, pictures=True, **{"train.max_steps": 1}))
    report("run")
    image_names = {attributes.get("alt") for _, attributes in parse_page("run/report.html").tags}
    assert {"ranked lists", "tsne", "Training loss, one line per run"} <= image_names
    report("run", pictures=False)
    assert "ranked lists" not in Path("run/report.html").read_text()
