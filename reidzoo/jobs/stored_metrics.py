"""Reading a run's metrics.json back into the `Metrics` that its job returned."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from reidzoo.core.samples import Dataset
from reidzoo.datasets.summary import format_protocol_title
from reidzoo.evaluation.metrics import EUCLIDEAN, EUCLIDEAN_LABEL, Metrics
from reidzoo.runtime.files import read_json
from reidzoo.runtime.run_files import METRICS

_SCALAR_KEYS = ("mAP", "mINP", "queries", "skipped_queries", "gallery_size", "median_rank")


def read_stored_metrics(directory: Path, dataset: Dataset) -> Metrics:
    """Return the metrics of the run in `directory`, which tested on `dataset`. They have no `per_query`."""
    record = read_json(directory / METRICS)
    variant = f" ({record['model_variant']})" if record.get("model_variant") else ""
    titles = {protocol.name: format_protocol_title(dataset, protocol) + variant for protocol in dataset.protocols}
    metrics = _parse_protocols(record, titles)
    for further in record.get("other_datasets", ()):
        name, protocols = further["name"], [entry["protocol"] for entry in (further, *further["other_protocols"])]
        titles = {protocol: f"{name}, {protocol}" if len(protocols) > 1 else name for protocol in protocols}
        metrics |= {f"{name}/{protocol}": scores for protocol, scores in _parse_protocols(further, titles).items()}
    (_, main_metrics), *other_metrics = metrics.items()
    return replace(main_metrics, departures=record.get("departures", []), others=dict(other_metrics))


def _parse_protocols(record: dict[str, Any], titles: dict[str, str]) -> dict[str, Metrics]:
    metrics, euclidean_metrics = {}, {}
    for entry in (record, *record["other_protocols"]):
        name, title = entry["protocol"], titles.get(entry["protocol"], "")
        metrics[name] = replace(_parse_scores(entry), title=title)
        if EUCLIDEAN in entry:
            title = ", ".join(filter(None, [title.strip(), EUCLIDEAN_LABEL]))
            euclidean_metrics[f"{name}.{EUCLIDEAN}"] = replace(_parse_scores(entry[EUCLIDEAN]), title=title)
    return metrics | euclidean_metrics


def _parse_scores(entry: dict[str, Any]) -> Metrics:
    """The inverse of `Metrics.to_dict`."""
    trials = [_parse_scores(trial) for trial in entry.get("trials", ())]
    metrics = Metrics(np.array(entry["cmc"]), trials=trials, **{key: entry[key] for key in _SCALAR_KEYS})
    if reranked := entry.get("reranked"):
        return replace(_parse_scores(reranked), rerank=reranked["rerank"], plain=metrics)
    return metrics
