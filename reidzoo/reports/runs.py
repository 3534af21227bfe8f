"""A finished run as reports see it: its scores, and the settings and inputs that define its method."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reidzoo.config.effects import WEIGHT_EFFECTS, SettingEffects, is_under
from reidzoo.config.schema import Config, Node
from reidzoo.core.options import Effect
from reidzoo.runtime.checksums import read_npz
from reidzoo.runtime.files import read_text
from reidzoo.runtime.run_files import BEST_EPOCH, IDENTITIES, LAST_EPOCH, LOG

log = logging.getLogger(__name__)

Scores = dict[str, Any]  # an entry of metrics.json, with rank1, mAP and so on
RESCHEDULED_LABEL = " (changed on resume)"
TRAINING_DATA = "training data"  # a key of `Run.method`


def select_method_settings(effects: SettingEffects) -> dict[str, str]:
    """Return the settings that are part of a run's method, as strings by dotted key."""
    return {key: str(value) for key, value in effects.settings.items() if _is_method_key(key, effects)}


def _is_method_key(key: str, effects: SettingEffects) -> bool:
    """A row averages over `seed`, and `dataset` selects the table."""
    return effects.get_effect(key) in {*WEIGHT_EFFECTS, Effect.SCORING} and not is_under(key, "seed", "dataset")


class Source(NamedTuple):
    """The dataset that a cross-domain result was trained on. `digest` is empty if the training run is unknown."""

    name: str
    digest: str


@dataclass(frozen=True, eq=False)
class Run:
    """A finished training or evaluation run.

    Attributes:
        directory: The run directory.
        config: Its config, with the defaults of the settings that it predates.
        record: Its run.json.
        metrics: Its metrics.json.
        sweep: Its sweep.json, with its row's `label` and index (`place`). Empty unless a sweep ran it.
        digests: What identifies its `train` and `test` data, its starting `weights`, its plugins' `code`, and
            the `source` dataset of its trained weights.
        main_run: For the result on an entry of `test.datasets`, the run itself. `config.dataset`, `metrics` and
            `digests` then describe that entry.
    """

    directory: Path
    config: Config
    record: dict[str, Any]
    metrics: dict[str, Any]
    sweep: dict[str, Any]
    digests: dict[str, str] = field(default_factory=dict)
    main_run: "Run | None" = None

    @property
    def records(self) -> list[dict[str, Any]]:
        """The record of its start, then one for each resume. The last one wrote its metrics."""
        return [self.record, *self.record.get("resumed", ())]

    @property
    def is_training_run(self) -> bool:
        """Whether it trained the model that it scored."""
        return self.metrics["checkpoint"] in (LAST_EPOCH, BEST_EPOCH)

    @property
    def origin(self) -> dict[str, Any]:
        """For an evaluation, the `seed`, `method` and `overrides` of the run that trained the weights, if known."""
        return self.metrics.get("origin") or {}

    @property
    def seed(self) -> int:
        """The seed of the training. Evaluating a checkpoint under another seed is not a new sample."""
        return self.config.seed if self.is_training_run else self.origin.get("seed", 0)

    @property
    def source_dataset(self) -> str | None:
        """The dataset that the weights were trained on, if it is not the one that they were scored on."""
        trained_on = self.metrics.get("trained_on")
        return None if trained_on == self.metrics["dataset"] else trained_on

    @property
    def source(self) -> Source | None:
        """The training dataset, if the run is a cross-domain result of `test.datasets` or of a sweep's weights.

        Such results have a table per source. Any other run names its `source_dataset` in its label instead.
        """
        is_grouped = self.main_run or "other_datasets" in self.metrics or self.origin.get("label")
        name, digest = self.metrics.get("trained_on"), self.digests["source"]
        is_cross_domain = self.source_dataset or digest not in ("", self.digests["test"])
        return Source(name, digest) if is_grouped and name and is_cross_domain else None

    @property
    def training_dataset(self) -> Node:
        """The `dataset` of the run that trained the weights. Empty if that run is unknown."""
        if self.is_training_run:
            return (self.main_run or self).config.dataset
        return self.origin.get("config", {}).get("dataset", {})

    @property
    def trial(self) -> int | None:
        """The trial that it was scored or else trained on, for a dataset whose score is the mean over trials."""
        return self.config.dataset.get("trial", self.training_dataset.get("trial"))

    @property
    def sweep_label(self) -> str | None:
        """The label of the sweep row that trained the weights, with any scoring setting that an evaluation changed."""
        if not self.origin:
            return self.sweep.get("label")
        scoring = {key: str(value) for key, value in self.effects.select({Effect.SCORING}).items()}
        words = [f"{key}={text}" for key, text in scoring.items() if self.origin["method"].get(key, text) != text]
        return self.origin.get("label") and " ".join([self.origin["label"], *words])

    def list_further_results(self) -> "list[Run]":
        """List its results on `test.datasets`. One that only repeats the run's own test is left out."""
        job_entries = {key: self.metrics.get(key) for key in ("checkpoint", "origin", "peak_memory_gb")}
        nodes, entries = self.config.test.datasets or (), self.metrics.get("other_datasets", ())
        return [
            replace(
                self,
                config=self.config.model_copy(update={"dataset": node}),
                metrics=job_entries | entry,
                digests=self.digests | {"test": entry["content"]},
                main_run=self,
            )
            for node, entry in zip(nodes, entries, strict=False)
            if entry["content"] != self.digests["test"]
            or any(entry[key] != self.metrics[key] for key in ("dataset", "variant"))
        ]

    @property
    def departures(self) -> list[str]:
        """How it departs from its model's paper."""
        return self.metrics["departures"]

    @cached_property
    def effects(self) -> SettingEffects:
        """Its settings, with the effect of each."""
        return SettingEffects(self.config, self.is_training_run)

    @cached_property
    def method(self) -> dict[str, str]:
        """The settings and inputs that are equal for runs that differ only by chance. Inputs' keys have a space."""
        if self.main_run:
            return self.main_run.method
        method = select_method_settings(self.effects)
        if self._is_rescheduled():
            method["train.epochs"] += RESCHEDULED_LABEL
        method |= {f"{name} digest": self.digests[name] for name in ("weights", "code") if self.digests[name]}
        if self.origin:
            # The checkpoints of one method are its seeds, whatever their paths. Loading one resets `model.pretrained`.
            method = self.origin["method"] | {
                key: text for key, text in method.items() if not key.startswith(("weights", "model.pretrained"))
            }
        if TRAINING_DATA in method or (self.is_training_run and self.trial is None):
            method[TRAINING_DATA] = self.digests["train"]
        return method | {"precision": self.metrics["precision"]}

    @cached_property
    def overrides(self) -> dict[str, str]:
        """The settings of its method that the user gave, as opposed to those of its recipe."""
        overrides = dict(self.origin.get("overrides", {}))
        unused_keys = ("resume", "weights") if self.origin else ("resume",)
        for key, value in (item for record in self.records for item in record.get("settings", {}).items()):
            is_inherited = key not in overrides and self.origin.get("method", {}).get(key) == str(value)
            if key not in unused_keys and not is_inherited and _is_method_key(key, self.effects):
                overrides[key] = str(value)
        for key in overrides.keys() & self.record.get("starting_files", ()):
            if self.effects.settings.get(key) is True:  # the path is a copy of a file that another run selected by name
                overrides[key] = "True"
        if overrides.get("model.name") == self.metrics["model"]:
            del overrides["model.name"]
        return overrides | ({"train.epochs": self.method["train.epochs"]} if self._is_rescheduled() else {})

    def _is_rescheduled(self) -> bool:
        """Return whether a resume changed `train.epochs`, so that earlier epochs followed another schedule."""
        first, *later = (record.get("settings", {}) for record in self.records)
        epoch_count = first.get("train.epochs")
        return any(settings.get("train.epochs", epoch_count) != epoch_count for settings in later)

    def get_protocol_scores(self, name: str) -> Scores:
        """Return the entry of metrics.json for the protocol `name`."""
        return next(entry for entry, _ in self.iter_scores() if entry["protocol"] == name)

    def iter_scores(self) -> Iterator[tuple[Scores, Scores]]:
        """Yield each protocol's entry paired with itself, and then with its re-ranked scores if it has any."""
        for entry in (self.metrics, *self.metrics["other_protocols"]):
            yield entry, entry
            if "reranked" in entry:
                yield entry, entry["reranked"]

    @cached_property
    def identity_scores(self) -> dict[str, np.ndarray]:
        """`Metrics.summarize_by_identity` for each result, as `[3, identities]`. Empty if the file is unreadable."""
        if self.main_run:
            prefix, items = f"{self.metrics['name']}/", self.main_run.identity_scores.items()
            return {key.removeprefix(prefix): scores for key, scores in items if key.startswith(prefix)}
        try:
            return read_npz(self.directory / IDENTITIES)
        except (OSError, ValueError):
            message = "%s has no readable %s, so its row gets no interval. Resume the run to write one."
            log.warning(message, self.directory, IDENTITIES)
            return {}

    def read_losses(self) -> list[tuple[int, float]]:
        """Read the (step, loss) pairs of its training log."""
        if not self.is_training_run:
            return []
        try:
            entries = [json.loads(line) for line in read_text(self.directory / LOG).splitlines()]
        except ValueError:
            log.warning("%s has no readable %s, so it gets no training curve.", self.directory, LOG)
            return []
        return [(entry["step"], entry["loss"]) for entry in entries if "loss" in entry]
