"""Describing how a run's model is trained again: its recipe, command and environment, without any private path."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from reidzoo.config.components import parse_stored_config
from reidzoo.config.effects import SCORE_EFFECTS, SettingEffects
from reidzoo.config.overrides import Settings
from reidzoo.config.recipes import read_settings
from reidzoo.config.schema import Config
from reidzoo.core.errors import ReidError
from reidzoo.core.options import Effect
from reidzoo.core.plugins import SCRIPT_MODULE
from reidzoo.runtime.files import read_json, read_text, write_json, write_text
from reidzoo.runtime.run_files import CONFIG, FORMAT, METRICS, read_record
from reidzoo.zoo.download import HUB_PREFIX, RECIPE, TRAINING, download_repository
from reidzoo.zoo.model_card import TERMS
from reidzoo.zoo.private_paths import format_placeholder, replace_paths
from reidzoo.zoo.starting_weights import (
    PRETRAINED_KEY,
    compute_starting_digests,
    list_pretrained_digests,
    select_starting_settings,
)

# The entries of run.json that can change the last bits of the weights. No other entry is published.
_ENVIRONMENT_KEYS = ("device", "cpu_capability", "processes", "threads", "precision", "versions", "code")
_COMMIT_LENGTH = 40


@dataclass(frozen=True)
class Reproduction:
    """What `save_pretrained` publishes about a model's training.

    Attributes:
        recipe: The text of `recipe.yaml`.
        description: The content of `training.json`.
        private_paths: The paths that were removed from the recipe. They are not published.
    """

    recipe: str
    description: dict[str, Any]
    private_paths: list[str] = field(default_factory=list)

    def write_files(self, directory: Path) -> None:
        """Write the recipe and the description to `directory`."""
        write_text(directory / RECIPE, self.recipe)
        write_json(directory / TRAINING, self.description)


def read_reproduction(directory: Path) -> Reproduction | None:
    """Describe the training of the model in a run directory or a published one. None if it has no record of that."""
    if (record := read_record(directory)).get("job") == "train" and (directory / CONFIG).is_file():
        return _describe_run(directory, record)
    if (directory / RECIPE).is_file() and (directory / TRAINING).is_file():
        match read_json(directory / TRAINING):
            case {"format": int(version), "command": str()} as description if version == FORMAT:
                return Reproduction(read_text(directory / RECIPE), dict(description))
    return None


def _describe_run(directory: Path, record: dict[str, Any]) -> Reproduction:
    settings, digests = read_settings(directory / CONFIG), record.get("starting_files", {})
    records = [record, *record.get("resumed", ())]
    if isinstance(settings.get("rerank"), str):  # release 0.5.0
        settings["rerank"] = {"name": settings["rerank"]}
    config = parse_stored_config(settings)
    effects, paths = SettingEffects(config), dict[str, str]()

    test_paths: dict[str, str] = {}
    test_datasets = [node for node in settings["test"].pop("datasets", None) or () if node["name"] not in TERMS]
    replace_paths(test_datasets, "test.datasets", (), test_paths)
    _remove_local_settings(settings, effects)
    settings |= {"device": record["device"].split()[0].partition(":")[0], "precision": record["precision"]}
    _name_starting_weights(settings, config, digests)
    settings = replace_paths(settings, "", select_starting_settings(config), paths)

    caveats = [
        *_list_history_caveats(records, effects),
        *_list_input_caveats(settings, paths, digests),
        *_list_plugin_caveats(record.get("plugins", ())),
    ]
    if not record.get("is_complete", (directory / METRICS).is_file()):
        caveats.insert(0, "The run stopped before its end, and the command does not.")
    if settings["device"] != "cpu" and not settings["train"].get("deterministic"):
        caveats.append("It was trained on a GPU without deterministic mode, so no two runs give the same weights.")
    description = {
        "format": FORMAT,
        "command": _format_command(record),
        "caveats": caveats,
        "seed": config.seed,
        **{key: record[key] for key in _ENVIRONMENT_KEYS if key in record},
        "plugins": record.get("plugins", []),
        "starting_files": digests,
        "content": record.get("content", {}),
    }
    comments = "".join(f"# {line}\n" for line in (description["command"], *caveats))
    return Reproduction(comments + OmegaConf.to_yaml(settings), description, [*paths.values(), *test_paths.values()])


def _remove_local_settings(settings: Settings, effects: SettingEffects) -> None:
    """Remove the output directory, the loggers, the roots of public datasets, and the files that only a test reads."""
    del settings["output"]
    settings["train"].pop("loggers", None)
    datasets = {f"train.datasets.{index}": node for index, node in enumerate(settings["train"].get("datasets") or ())}
    for key, node in (datasets | {"dataset": settings["dataset"]}).items():
        if node["name"] in TERMS:
            node.pop("root", None)
        paths: dict[str, str] = {}
        replace_paths(node, key, (), paths)
        for path_key in paths:
            if effects.get_effect(path_key) in SCORE_EFFECTS:
                node.pop(path_key.removeprefix(f"{key}."), None)


def _name_starting_weights(settings: Settings, config: Config, digests: Mapping[str, str]) -> None:
    """Replace a copy of the ImageNet weights by their name, and pin a Hub repository to the revision that was used."""
    if PRETRAINED_KEY in digests and digests[PRETRAINED_KEY] in list_pretrained_digests(config.model):
        settings["weights"], settings["model"]["pretrained"] = None, True
    elif (weights := config.weights) and weights.startswith(HUB_PREFIX) and "weights" in digests:
        with suppress(ReidError):
            snapshot = download_repository(weights, local_files_only=True)
            cached_digests = compute_starting_digests(config.model_copy(update={"weights": str(snapshot)}))
            if cached_digests.get("weights") == digests["weights"]:
                settings["weights"] = f"{weights.partition('@')[0]}@{snapshot.name}"


def _format_command(record: Mapping[str, Any]) -> str:
    process_count = record["processes"]
    program = f"torchrun --nproc-per-node {process_count} -m reidzoo" if process_count > 1 else "reidzoo"
    modules = [plugin["module"] for plugin in record.get("plugins", ()) if not plugin["distribution"]]
    plugins = ",".join(module for module in modules if module != SCRIPT_MODULE)
    return f"OMP_NUM_THREADS={record['threads']} {program} train model={RECIPE}{plugins and f' plugins={plugins}'}"


def _list_history_caveats(records: Sequence[Mapping[str, Any]], effects: SettingEffects) -> Iterator[str]:
    """`records` are those of the run's start and of each resume."""
    first, *later = records
    entry = "resumable_settings" if "resumable_settings" in first else "settings"  # release 0.5.0 stored only overrides
    changed_settings = {
        key
        for record in later
        for key, value in record.get(entry, {}).items()
        if effects.get_effect(key) is Effect.RESUMABLE and value != first.get(entry, {}).get(key)
    }
    if changed_settings:
        yield (
            f"The run was extended or changed on resume ({', '.join(sorted(changed_settings))}). The recipe has the "
            "last values, and one uninterrupted run with them can give other weights."
        )
    if changed_keys := [key for key in _ENVIRONMENT_KEYS if any(record.get(key) != first.get(key) for record in later)]:
        yield f"The run was resumed with a change in: {', '.join(changed_keys)}. The command repeats its start only."
    if hooks := sorted({hook for record in records for hook in record.get("callbacks", ())}):
        yield (
            f"The run had Python callbacks ({', '.join(hooks)}), which the command lacks. If one relabeled the "
            "training set, changed the model or the optimizer, or stopped training, the command gives other weights."
        )


def _list_input_caveats(settings: Settings, paths: Mapping[str, str], digests: Mapping[str, str]) -> Iterator[str]:
    for key, path in paths.items():
        content = "It started from private weights" if key in ("weights", PRETRAINED_KEY) else "It read private data"
        digest = f" (SHA-256 {digests[key]})" if key in digests else ""
        placeholder = format_placeholder(key, path)
        yield f"{content} ({key}). Get a copy{digest}, and replace {placeholder} in {RECIPE} by its path."
    for key, source in (("weights", settings["weights"]), (PRETRAINED_KEY, settings["model"]["pretrained"])):
        if str(source).startswith(HUB_PREFIX) and len(source.partition("@")[2]) != _COMMIT_LENGTH:
            yield f"It started from {source} ({key}), at an unknown revision. Another revision gives other weights."


def _list_plugin_caveats(plugins: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    for plugin in plugins:
        if plugin["module"] == SCRIPT_MODULE:
            yield "It used components of the publisher's script. Get them as a module, and add plugins=MODULE."
        elif not plugin["distribution"]:
            yield f"It used the plugin {plugin['module']}, which is not included. Get its code from the publisher."
