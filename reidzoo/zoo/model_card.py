"""Render a published model's README: its usage, its metrics, its training, and the terms of its training data."""

import re
from collections.abc import Mapping
from typing import Any

import yaml

from reidzoo.core.model import ReidModel

_AGREEMENT = (
    "Its owners release it for research under an agreement. Check that yours lets you share or use these weights."
)
TERMS = {
    "market1501": "Its owners allow research only, and forbid redistribution and commercial use.",
    "cuhk03": "Its owners allow academic research only.",
    "dukemtmc": "Its owners withdrew it over consent and privacy. Do not use or share these weights.",
    "coco": "Its captions are CC BY 4.0, and each image keeps its own Flickr license.",
    "rstpreid": f"It is cut from MSMT17. {_AGREEMENT}",
    "demo": "It is synthetic, drawn by reidzoo and free to use. A model trained on it does not work on photographs.",
} | dict.fromkeys(
    ["msmt17", "sysu", "regdb", "llcm", "veri776", "vehicleid", "veri_wild", "cuhk_pedes", "icfg_pedes", "flickr30k"],
    _AGREEMENT,
)
UNKNOWN_TERMS = "Some of that data's terms were not stated. Ask the publisher before you use these weights."
USAGE = """\
```python
from reidzoo import Gallery

gallery = Gallery({source!r})
gallery.add(["a.jpg", "b.jpg"])
print(gallery.search({query}))
```"""
WITH_HASHES = (
    "The checkpoint holds a salted 64-bit hash of each training image file, and no file names, so that reidzoo keeps "
    "those images out of a test. Anyone who has an exact copy of a file can tell whether it was trained on."
)
WITHOUT_HASHES = "The checkpoint holds no hashes of its training images, so reidzoo cannot keep them out of a test."
NO_TRAINING_RECORD = (
    "These weights are not the unchanged result of a recorded run, so no command is known to give them."
)
CAUTION = "Re-identification can track people. Use it only where the law and the people filmed allow it."


def render_model_card(
    model: ReidModel,
    metrics: Mapping[str, Any] | None,
    training: Mapping[str, Any] | None,
    source: str,
    terms: str | None,
    has_training_hashes: bool,
) -> str:
    """Return the model card as Markdown with the Hub's YAML header.

    Args:
        model: The published model.
        metrics: The content of its run's `metrics.json`, or None.
        training: The content of its `training.json`, or None.
        source: The value of `weights=` in the card's example.
        terms: The publisher's statement of the training data's terms, or None.
        has_training_hashes: Whether the published checkpoint contains hashes of the training images.
    """
    height, width = model.preprocessing.size
    header: dict[str, Any] = {
        "library_name": "reidzoo",
        "pipeline_tag": "image-feature-extraction",
        "tags": ["re-identification", model.name],
        "license": "other",
        "license_name": "terms-of-the-training-data",
    }
    known = get_training_terms(model)
    header |= {"datasets": list(known)} if known else {}
    header |= {"metrics": ["rank-1", "mAP"]} if metrics else {}
    history = [model.trained_on.name, *reversed(model.trained_before)]
    names = (_escape_markdown(name or "data that its checkpoint does not name") for name in history)
    all_known = all(name in TERMS for stage in history for name in str(stage).split("+"))
    backbone = getattr(model.options, "backbone", None)
    parts = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {_escape_markdown(model.name)}",
        f"A re-identification model for reidzoo. It reads RGB crops, resized to {height} high and {width} wide.",
        USAGE.format(source=source, query='text="a red coat"' if model.trained_on.words else '"query.jpg"'),
        "## Results",
        _render_results(metrics) if metrics else "No metrics were recorded for these weights.",
        "## Training it again",
        _render_training(training) if training else NO_TRAINING_RECORD,
        "## Terms",
        f"It was trained on {', and before that on '.join(names)}.",
        *known.values(),
        _escape_markdown(terms) if terms else not all_known and UNKNOWN_TERMS,
        backbone and f"If it started from pretrained weights of {_escape_markdown(backbone)}, their terms apply too.",
        model.trained_on.words and "The checkpoint lists the words of its training captions.",
        WITH_HASHES if has_training_hashes else WITHOUT_HASHES,
        CAUTION,
    ]
    return "\n\n".join(part for part in parts if part) + "\n"


def get_training_terms(model: ReidModel) -> dict[str, str]:
    """Return the terms of each dataset in `TERMS` that the model was ever trained on, by dataset name."""
    names = (name for stage in (model.trained_on.name, *model.trained_before) for name in str(stage).split("+"))
    return {name: f"{_escape_markdown(name)}: {TERMS[name]}" for name in names if name in TERMS}


def _render_results(metrics: Mapping[str, Any]) -> str:
    variants = ", ".join(filter(None, [metrics["variant"], metrics.get("model_variant")]))
    synthetic = " The data are synthetic." if metrics["dataset"] == "demo" else ""
    lines = [
        f"Measured by the training run on the test split of {_escape_markdown(metrics['dataset'])}"
        f"{variants and f' ({_escape_markdown(variants)})'}, without re-ranking.{synthetic}\n",
        "| Protocol | Queries | Gallery | Rank-1 | mAP |\n| --- | --- | --- | --- | --- |",
    ]
    for row in (metrics, *metrics["other_protocols"]):
        cells = f"{row['queries']:,} | {row['gallery_size']:,} | {100 * row['rank1']:.2f} | {100 * row['mAP']:.2f}"
        lines.append(f"| {_escape_markdown(row['protocol'])} | {cells} |")
    return "\n".join(lines)


def _render_training(training: Mapping[str, Any]) -> str:
    plugins = {plugin["distribution"] or plugin["module"]: plugin["version"] for plugin in training["plugins"]}
    versions = (f"{name} {version or '(no version)'}" for name, version in (training["versions"] | plugins).items())
    requirements = {
        "Versions": ", ".join(versions),
        "Device": ", with ".join(filter(None, [training["device"], training.get("cpu_capability")])),
        "Processes": training["processes"],
        "Threads per process": training["threads"],
        "Precision": training["precision"],
        "Seed": training["seed"],
        "Digest of the training data": training["content"].get("train", "not recorded"),
        **{f"SHA-256 of {key}": digest for key, digest in training["starting_files"].items()},
    }
    caveats = "\n".join(f"- {_escape_markdown(caveat)}" for caveat in training["caveats"])
    rows = "".join(f"\n| {_escape_markdown(key)} | {_escape_markdown(value)} |" for key, value in requirements.items())
    parts = [
        "In a copy of this directory, with any public dataset below `$REIDZOO_DATA`, run:",
        f"```sh\n{training['command']}\n```",
        caveats and f"**This command alone may not give these weights.**\n\n{caveats}",
        "The same weights, bit for bit, need all of the following. To check, compare the new run's `run.json` with "
        "`training.json`, which also has digests of the code.",
        f"| Requirement | Value |\n| --- | --- |{rows}",
    ]
    return "\n\n".join(filter(None, parts))


def _escape_markdown(text: object) -> str:
    return re.sub(r"([\\`*_\[\]<>|#&~$])", r"\\\1", " ".join(str(text).split()))
