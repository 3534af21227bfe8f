"""Row labels: a sweep's label or the model's name, with the settings that tell its methods apart."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from reidzoo.reports.runs import Run

MAX_NAMED_DIFFERENCES = 3  # a label names more only where rows would otherwise have equal labels


class Label(NamedTuple):
    """The parts of a label such as "bot train.epochs=3 (trained on msmt17)"."""

    name: str
    differences: str
    variant: str

    def __str__(self) -> str:
        return " ".join(filter(None, [self.name, self.differences, self.variant and f"({self.variant})"]))


def build_labels(runs: Sequence[Run]) -> dict[Run, Label]:
    """Label `runs`, so that on one test set two runs have equal labels only if they have the same method."""
    groups, trained_models = defaultdict(list), {run.metrics["model"] for run in runs if run.is_training_run}
    for run in runs:
        source = f"trained on {run.source_dataset}" if run.source_dataset and not run.source else ""
        variant = ", ".join(filter(None, [run.metrics.get("model_variant"), source]))
        if not (run.is_training_run or run.origin or run.source or variant) and run.metrics["model"] in trained_models:
            variant = "as given"  # weights of unknown origin, beside runs that trained the same model
        name = run.sweep_label or run.metrics.get("label") or run.metrics["model"]
        data = (run.source, run.digests["test"]) if run.trial is None else run.source and run.source.name
        groups[name, variant, run.metrics["dataset"], data].append(run)
    labels = {}
    for (name, variant, *_), members in groups.items():
        runs_by_method = {str(run.method): run for run in members}
        # The user's own overrides are the most readable, but the difference may be in the recipes.
        texts = describe_differences([run.overrides for run in runs_by_method.values()])
        if len(set(texts)) < len(texts):
            texts = describe_differences([run.method for run in runs_by_method.values()], absent_text="off")
        for run in members:
            index = list(runs_by_method).index(str(run.method))
            number = f" #{index + 1}" if texts.count(texts[index]) > 1 else ""
            labels[run] = Label(name, f"{texts[index]}{number}".strip(), variant)
    return labels


def list_differing_keys(methods: Sequence[Mapping[str, str]]) -> list[str]:
    """List the keys whose value is not the same in all `methods`."""
    keys = dict.fromkeys(key for method in methods for key in method)
    return [key for key in keys if len({method.get(key) for method in methods}) > 1]


def describe_differences(methods: Sequence[Mapping[str, str]], absent_text: str = "") -> list[str]:
    """Return `key=value` words that distinguish each of `methods`. An absent key has `absent_text`, or no word."""

    def count_groups(keys: list[str]) -> int:
        return len({tuple(map(method.get, keys)) for method in methods})

    keys: list[str] = []
    for key in sorted(list_differing_keys(methods), key=lambda key: key != "preset"):  # it explains most others
        if len(keys) < MAX_NAMED_DIFFERENCES or count_groups([*keys, key]) > count_groups(keys):
            keys.append(key)
    return [
        " ".join(f"{key}={method.get(key, absent_text)}" for key in keys if key in method or absent_text)
        for method in methods
    ]
