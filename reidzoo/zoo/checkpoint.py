"""Read and write checkpoints. reidzoo's is one safetensors file whose header describes the model and its training data.

This module does not import torch, except to read another project's checkpoint.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from reidzoo.core.arrays import Arrays, convert_to_array
from reidzoo.core.errors import ReidError
from reidzoo.core.image_hashes import parse_training_hashes, serialize_training_hashes
from reidzoo.core.plugins import describe_plugins
from reidzoo.core.registry import MODELS
from reidzoo.core.samples import DatasetInfo
from reidzoo.datasets.leakage import read_training_hashes
from reidzoo.runtime.files import is_safetensors_file
from reidzoo.runtime.run_files import CHECKPOINT_FORMAT, MODEL
from reidzoo.runtime.tensor_files import read_arrays, read_tensors, write_tensors
from reidzoo.zoo.download import HUB_PREFIX, download_repository
from reidzoo.zoo.weights import Weights

if TYPE_CHECKING:
    from reidzoo.core.model import ReidModel

IMAGENET_CLASS_COUNT = 1000
_FOREIGN_CLASSIFIER_KEYS = ("classifier.weight", "heads.weight", "heads.classifier.weight")


def extract_weights(model: "ReidModel") -> Weights:
    """Return the weights of `model`, with all of its options. The tensors share the model's memory."""
    statistics = {"mean": list(model.preprocessing.mean), "std": list(model.preprocessing.std)}
    options = model.options.model_dump(mode="json", exclude=set(model.options.pretrained_file_options)) | statistics
    return Weights(
        {"name": model.name, **options},
        model.state_dict(),
        model.trained_on,
        trained_before=model.trained_before,
        file=model.checkpoint,
        training_hashes=model.training_hashes,
        plugins=tuple(describe_plugins([(MODELS, model.name)] if model.name in MODELS.list_summaries() else [])),
    )


def describe_weights(weights: Weights) -> dict[str, Any]:
    """Return the JSON-serializable description that a checkpoint's header stores."""
    return {
        "model": weights.model,
        "trained_on": asdict(weights.trained_on),
        "trained_before": weights.trained_before,
        **serialize_training_hashes(weights.training_hashes),
        **({"plugins": weights.plugins} if weights.plugins else {}),
    }


def describe_model(model: "ReidModel") -> dict[str, Any]:
    """Return the description that a checkpoint of `model` would store."""
    return describe_weights(extract_weights(model))


def deserialize_weights(description: Mapping[str, Any], state: Arrays) -> Weights:
    """Combine a result of `describe_weights` with its state dict."""
    dataset = description["trained_on"]
    tuple_fields = {"cameras": tuple(dataset["cameras"]), "words": tuple(map(tuple, dataset.get("words", ())))}
    return Weights(
        dict(description["model"]),
        state,
        DatasetInfo(**dataset | tuple_fields),
        trained_before=tuple(description.get("trained_before", ())),
        training_hashes=parse_training_hashes(description),
        plugins=tuple(description.get("plugins", ())),
    )


def save_model(model: "ReidModel", path: str | Path) -> None:
    """Write a checkpoint of `model` to `path`, atomically."""
    save_weights(extract_weights(model), Path(path))


def save_weights(weights: Weights, path: Path) -> None:
    """Write `weights` to `path` as a checkpoint, atomically."""
    write_tensors(path, weights.state, CHECKPOINT_FORMAT, describe_weights(weights))


def resolve_weights_file(source: str) -> Path:
    """Return the checkpoint file that a value of `weights=` refers to, downloading it if it is on the Hub."""
    path = download_repository(source) if source.startswith(HUB_PREFIX) else Path(source).expanduser()
    if path.is_dir():
        path /= MODEL
    if not path.is_file():
        raise ReidError(f"there is no checkpoint at {path}. Pass a run directory, a checkpoint file or hf:owner/name.")
    return path


def open_weights(source: str) -> Weights:
    """Read a checkpoint.

    Args:
        source: A run directory, a checkpoint file of reidzoo or of a supported project, or `"hf:owner/name"`.

    Returns:
        The weights, with their training hashes even if the run stored those beside the checkpoint.
    """
    path = resolve_weights_file(source)
    is_safetensors = is_safetensors_file(path)
    state, description = read_arrays(path, CHECKPOINT_FORMAT) if is_safetensors else ({}, {})
    weights = _parse_checkpoint(path, description, state) if description else _import_checkpoint(path, is_safetensors)
    training_hashes = weights.training_hashes or read_training_hashes(weights.file)
    return replace(weights, source=source, training_hashes=training_hashes, has_all_options=False)


def _parse_checkpoint(path: Path, description: Mapping[str, Any], state: Arrays) -> Weights:
    if "gallery" in description and "model" not in description:
        raise ReidError(f"{path} holds a gallery. Pass it as gallery= instead.")
    if "model" not in description:
        raise ReidError(f"{path} holds training state. Pass its run directory instead.")
    try:
        return replace(deserialize_weights(description, state), file=path.absolute())
    except (LookupError, TypeError, ValueError):
        raise ReidError(f"{path} has a damaged description of its model. Copy or download it again.") from None


def _import_checkpoint(path: Path, is_safetensors: bool) -> Weights:
    from reidzoo.runtime.state_files import read_state_dict
    from reidzoo.zoo.importers.detect import import_state_dict

    state = read_tensors(path, CHECKPOINT_FORMAT)[0] if is_safetensors else read_state_dict(path)
    weights = import_state_dict(state, path)
    if len(state.get("classifier.weight", ())) == IMAGENET_CLASS_COUNT:  # not trained for re-identification
        return weights
    classifiers = (values for name, values in state.items() if name.removeprefix("module.") in _FOREIGN_CLASSIFIER_KEYS)
    trained_on = replace(weights.trained_on, identities=len(next(classifiers, ())))
    return replace(weights, trained_on=trained_on, file=path.absolute())


@dataclass(frozen=True)
class ModelFingerprint:
    """Identifies a model, so that features are only compared with features from the same one.

    Attributes:
        digest: A hash of the tensors.
        options: The model's name and options.
    """

    digest: str
    options: dict[str, Any]

    @classmethod
    def from_model(cls, model: "ReidModel | Weights") -> Self:
        """Compute the fingerprint of a model or of its weights."""
        weights, digest = model if isinstance(model, Weights) else extract_weights(model), hashlib.sha256()
        for name, value in sorted(weights.state.items()):
            if not name.endswith("num_batches_tracked"):
                digest.update(np.ascontiguousarray(convert_to_array(value)).data)
        return cls(digest.hexdigest()[:16], weights.model)

    def matches(self, other: Self) -> bool:
        """Compare the digests and the shared options. Any other option is a later release's, with a neutral default."""
        shared_keys = self.options.keys() & other.options.keys()
        return self.digest == other.digest and all(self.options[key] == other.options[key] for key in shared_keys)

    def __str__(self) -> str:
        return f"{self.options['name']} {self.digest[:8]} at {self.options['image_size']}"
