"""The arguments that select and run a trained model, which `embed`, `index`, `search` and `calibrate` share."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reidzoo.core.errors import ReidError
from reidzoo.inference.extractor import Extractor
from reidzoo.retrieval.gallery import Gallery, resolve_extractor
from reidzoo.runtime.files import require_writable

if TYPE_CHECKING:
    from reidzoo.zoo.build import ModelSource

PathArgument = str | os.PathLike[str]
ModelSettings = str | Mapping[str, Any] | None  # a model's name, or its `model.*` settings
_EXTRACTOR_OPTIONS = ("device", "precision", "compile", "keypoints")


@dataclass(frozen=True)
class ModelArguments:
    """Builds an extractor, or opens a gallery, from a command's arguments. `embed_images` documents the fields."""

    weights: "ModelSource | Extractor | None"
    model: ModelSettings
    device: str = "auto"
    precision: str = "auto"
    compile: bool = True
    keypoints: PathArgument = "coco"

    def build_extractor(self, expected_images: int) -> Extractor:
        """Build an extractor that will encode about `expected_images` images."""
        return resolve_extractor(self._load_source(), **self._get_extractor_options(expected_images))

    def open_gallery(self, path: PathArgument, expected_images: int, read_only: bool = False) -> Gallery:
        """Open a gallery with the model in `weights`, or with its stored model if `weights` is None."""
        if self.model and self.weights is None:
            raise ReidError(f"model.* settings cannot change the model in {path}. Remove them, or add weights=.")
        source = None if self.weights is None else self._load_source()
        return Gallery.open(path, source, read_only=read_only, **self._get_extractor_options(expected_images))

    def _load_source(self) -> "ModelSource | Extractor":
        if self.weights is None:
            raise ReidError("weights= is required. Name a trained model, as in weights=runs/my_run.")
        if not self.model:
            return self.weights
        if not isinstance(self.weights, str | os.PathLike):
            raise ReidError(f"model= applies only when weights is a path, got a {type(self.weights).__name__}.")
        from reidzoo.zoo.build import build_model

        settings: Mapping[str, Any] = {"name": self.model} if isinstance(self.model, str) else self.model
        return build_model(weights=self.weights, **settings)

    def _get_extractor_options(self, expected_images: int) -> dict[str, Any]:
        # Defaults are left out, because an existing Extractor rejects every option.
        values = vars(self) | {"keypoints": os.fspath(self.keypoints)}
        options = {name: values[name] for name in _EXTRACTOR_OPTIONS if values[name] != getattr(ModelArguments, name)}
        return options if isinstance(self.weights, Extractor) else options | {"expected_images": expected_images}


def reject_unused_modality(modality: str | None, accepted: tuple[str, ...], reason: str) -> None:
    """Raise if `modality` is set to a value outside `accepted`, in a call where it would have no effect."""
    if modality is not None and modality not in accepted:
        raise ReidError(f"modality={modality} has no effect here, since {reason}. Remove it.")


def require_writable_gallery(gallery: PathArgument) -> Path:
    """Return the path of a gallery that is about to be changed. Raise before any work if it could not be saved."""
    if (path := Path(gallery).expanduser()).exists():
        require_writable(path.resolve())
    return path
