"""Checks that run before a job starts, for what would make it fail late or give misleading scores."""

import logging

import numpy as np

from reidzoo.config.effects import SettingEffects, is_under
from reidzoo.config.overrides import Settings
from reidzoo.config.schema import Config, TestOptions
from reidzoo.core.errors import ReidError, format_items
from reidzoo.core.model import ReidModel
from reidzoo.core.options import Effect
from reidzoo.core.registry import RERANKERS
from reidzoo.core.samples import IMAGE_MODALITIES, POSE, Dataset, Modality
from reidzoo.datasets.pedes import CUT_FROM
from reidzoo.datasets.summary import find_shared_identities, find_unmatched_queries
from reidzoo.inference.scoring import get_stored_centers
from reidzoo.runtime.devices import Runtime
from reidzoo.zoo.checkpoint import ModelFingerprint, describe_model
from reidzoo.zoo.weights import Weights

log = logging.getLogger(__name__)


def require_testable(model: ReidModel, dataset: Dataset, config: Config) -> None:
    """Raise `ReidError` if `model` cannot read `dataset`, or cannot be scored on it under `config`."""
    test_modalities = set(dataset.test.modality.tolist())
    unsupported_modalities = {*dataset.train.modality.tolist(), *test_modalities} - model.modalities
    if Modality.TEXT in unsupported_modalities:
        raise ReidError(f"{dataset.name} has captions, which {model.name} cannot read. Choose another model.")
    needs_captions = "embedding" not in model.output_shapes and Modality.TEXT in model.modalities
    if needs_captions and dataset.has_test_split and Modality.TEXT not in test_modalities:
        raise ReidError(
            f"{model.name} only scores captions against images, and the test split of {dataset.name} has no captions. "
            "Choose another model or dataset."
        )
    if model.uses_keypoints and POSE not in (dataset.test if dataset.has_test_split else dataset.train).extras:
        raise ReidError(
            f"{model.name} needs each image's keypoints. Write them with `reidzoo keypoints`, and set "
            f"dataset.keypoints=FILE. {model.missing_keypoints_hint}".strip()
        )
    if config.test.flip and not model.averages_mirror_images:
        raise ReidError(f"{model.name}'s outputs cannot be averaged with a flipped image's. Use test.flip=false.")
    model.check_captions(dataset.test.source[dataset.test.find_rows(Modality.TEXT)])
    if dataset.name in CUT_FROM and isinstance(config.model["pretrained"], str):
        message = "%s takes its images from %s. If model.pretrained=%s was trained there, it has seen the test images."
        log.warning(message, dataset.name, CUT_FROM[dataset.name], config.model["pretrained"])
    if unsupported_modalities:
        log.warning("%s has no infrared stem, so it encodes infrared images as it does visible ones.", model.name)
    _require_rerankable(model, dataset, config)
    for protocol in dataset.protocols:
        find_unmatched_queries(dataset.test, protocol)


def _require_rerankable(model: ReidModel, dataset: Dataset, config: Config) -> None:
    if (reranker := RERANKERS.build(config.rerank)) is None:
        return
    setting = f"rerank={config.rerank['name']}"
    if model.scorer is not None:
        raise ReidError(
            f"{setting} needs distances between gallery items, and {model.name} only scores pairs. Use rerank=none."
        )
    if reranker.needs_training_centers and not len(dataset.train) and get_stored_centers(model) is None:
        raise ReidError(
            f"{setting} needs training identities, and neither the weights nor the dataset has any. "
            "Use a dataset with a train split, or another rerank=."
        )


def require_trainable(dataset: Dataset, resuming: bool = False) -> None:
    """Raise `ReidError` if `dataset` has too few training identities, or an image in both its train and test splits."""
    if dataset.info.identities < 2:
        raise ReidError(f"training needs two identities or more, and the train split has {dataset.info.identities}.")
    if dataset.validation is not None:
        find_unmatched_queries(dataset.validation.test, dataset.validation.protocols[0])
    if not (dataset.is_custom or dataset.trained_as):
        return
    test_paths = set(dataset.test.source[dataset.test.find_rows(*IMAGE_MODALITIES)])
    if not resuming and (shared_paths := test_paths.intersection(dataset.train.source)):
        raise ReidError(
            f"{format_items(sorted(shared_paths))} would be both trained and tested on. List each in one split."
        )
    if dataset.trained_as and not dataset.is_closed_set and (shared_names := find_shared_identities(dataset)):
        log.warning(
            "These names occur in train.datasets and in the test, and count as different identities: %s.",
            format_items(shared_names),
        )


def require_consistent_processes(config: Config, model: ReidModel, dataset: Dataset, runtime: Runtime) -> None:
    """Raise `ReidError` if the processes differ in their settings, model or data. Every process must call it."""
    if runtime.world.size == 1:
        return
    settings = SettingEffects(config).select(set(Effect) - {Effect.LOCAL})
    loaded_keys = "model", "weights", "dataset", "train.datasets", "test.datasets"  # compared by content, not path
    local = {
        "settings": {key: value for key, value in settings.items() if not is_under(key, *loaded_keys)},
        "precision (set precision=)": runtime.precision,
        "model": ModelFingerprint.from_model(model) if model.checkpoint else describe_model(model),
        "data": [table.compute_content_digest() for table in (dataset.train, dataset.test)],
        "queries": [len(trial.query) for protocol in dataset.protocols for trial in protocol.trials],
    }
    gathered = runtime.world.all_gather_object(local)
    if differing_keys := [key for key in local if any(other[key] != local[key] for other in gathered)]:
        raise ReidError(
            f"the machines differ in their {format_items(differing_keys)}. Give each the same command and files."
        )


def require_unseen_split(weights: Weights, dataset: Dataset) -> None:
    """Reject a test or validation split that `weights` were trained on, judging by their dataset's metadata."""
    trained_on = weights.trained_on
    is_same_dataset = dataset.name in str(trained_on.name).split("+")
    if is_same_dataset and dataset.trial is not None and trained_on.trial != dataset.trial:
        raise ReidError(
            f"the weights were trained on trial {trained_on.trial} of {dataset.name}, whose training identities are "
            f"among the test identities of trial {dataset.trial}. Use dataset.trial={trained_on.trial}."
        )
    if weights.training_hashes:  # these exclude the identities from the split instead
        return
    for setting, split in (("train.validation", dataset.validation), ("dataset.holdout", dataset)):
        if split and split.is_holdout and not split.is_custom and _is_trained_on_holdout(weights, split):
            raise ReidError(
                f"{weights.source} was trained on the identities of {dataset.name} that {setting} sets aside: it has "
                f"{trained_on.identities:,} training identities. Remove {setting}, or use weights trained without them."
            )


def _is_trained_on_holdout(weights: Weights, holdout: Dataset) -> bool:
    trained_on, training_count = weights.trained_on, holdout.info.identities
    if trained_on.name is None:  # another project's checkpoint, whose classifier has one row per training identity
        return trained_on.identities == training_count + len(np.unique(holdout.test.identity))
    if trained_on.name == holdout.info.name:
        return trained_on.identities > training_count
    return any(holdout.info.name in str(names).split("+") for names in (trained_on.name, *weights.trained_before))


def require_known_trial(weights: Weights | None, dataset: Dataset, overrides: Settings) -> None:
    """Require `dataset.trial` in `overrides` for another project's checkpoint, which does not record its trial."""
    if _is_imported(weights) and dataset.trial is not None and "trial" not in overrides.get("dataset", {}):
        raise ReidError(
            f"the weights do not record which trial of {dataset.name} they were trained on, and every other trial "
            "tests on its training identities. Set dataset.trial= to that trial, or to any for weights from other data."
        )


def require_known_further_trials(weights: Weights, config: Config, overrides: Settings) -> None:
    """Like `require_known_trial`, for the entries of `test.datasets` in `overrides`."""
    user_nodes = TestOptions.parse({"datasets": overrides.get("test", {}).get("datasets")}).datasets
    for user_node, node in zip(user_nodes or (), config.test.datasets or (), strict=False):
        if _is_imported(weights) and "trial" in node and "trial" not in user_node:
            raise ReidError(
                f"the weights do not record which trial of {node['name']} they were trained on. "
                f"Name it in test.datasets, as in [{{name: {node['name']}, trial: 1}}]."
            )


def _is_imported(weights: Weights | None) -> bool:
    return weights is not None and weights.file is not None and weights.trained_on.name is None
