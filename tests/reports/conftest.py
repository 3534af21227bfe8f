import csv
import json
from html.parser import HTMLParser
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from reidzoo import report
from reidzoo.config.compose import compose
from reidzoo.config.overrides import nest_keys


@pytest.fixture
def skip_charts(monkeypatch):
    """Charts and FLOP counts take most of a report's time, and have their own tests."""
    monkeypatch.setattr("reidzoo.jobs.reporting.build_charts", lambda *_: [])
    monkeypatch.setattr("reidzoo.reports.tables.count_gigaflops", lambda _: None)


@pytest.fixture
def write_run():
    """Write a run directory below runs/, in which 50 identities all have the same score."""
    numbers = count()

    def write(score, seed=0, model="gltt", dataset="market1501", settings=(), label=None, record=(), **metrics):
        number = next(numbers)
        (directory := Path("runs", str(number))).mkdir(parents=True)
        overrides = {"model.name": model, "dataset.name": dataset, "seed": seed, **dict(settings)}
        scores = dict.fromkeys(("rank1", "rank5", "rank10", "mAP", "mINP"), score)
        scores |= {"cmc": [score] * 50, "queries": 3368}
        defaults = {
            "protocol": "cross_camera",
            "other_protocols": [],
            "variant": "",
            "ap": "plain",
            "unmatched": "skip",
        }
        defaults |= {"model": model, "dataset": dataset, "checkpoint": "last", "precision": "fp32"}
        if "reranked" in metrics:
            metrics["reranked"] = scores | {"mAP": metrics["reranked"], "rerank": {"name": "aqe", "k": 5}}
        if "euclidean" in metrics:
            metrics["euclidean"] = scores | {"mAP": metrics["euclidean"]}
        base_record = {"format": 1, "started": f"2027-01-02T00:{number:02d}:00+00:00", "settings": overrides}
        base_record |= {"device": "cpu", "threads": 1, "precision": "fp32", "versions": {"reidzoo": "0.5.0"}}
        base_record |= {"data": {"train": f"{dataset} train", "test": f"{dataset} test"}}
        files = {"metrics.json": scores | defaults | metrics, "run.json": base_record | dict(record)}
        for name, content in (files | ({"sweep.json": {"label": label}} if label else {})).items():
            (directory / name).write_text(json.dumps(content))
        # JSON is valid YAML, and is faster to write.
        (directory / "config.yaml").write_text(compose(nest_keys(overrides)).model_dump_json())
        np.savez(directory / "identities.npz", cross_camera=np.outer([1, score, score], np.full(50, 1 / 50)))
        return directory

    return write


@pytest.fixture
def read_rows():
    """Write the report on runs/, and return the rows of its CSV file."""
    return lambda **settings: [*csv.DictReader(report("runs", **settings).with_suffix(".csv").read_text().splitlines())]


@pytest.fixture
def parse_page():
    class Page(HTMLParser):
        def __init__(self, file):
            super().__init__()
            self.tags, self.texts = [], []
            self.feed(Path(file).read_text())

        def handle_starttag(self, tag, attributes):
            self.tags.append((tag, dict(attributes)))

        def handle_data(self, text):
            self.texts.append(text)

    return Page
