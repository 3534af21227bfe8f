"""The file that `reidzoo embed` writes: a NumPy `.npz` with `features`, `paths` and a description of the model."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import numpy as np

from reidzoo.core.errors import ReidError
from reidzoo.core.image_hashes import TrainingHashes, serialize_training_hashes
from reidzoo.core.samples import DatasetInfo
from reidzoo.runtime.checksums import read_npz
from reidzoo.runtime.files import write_atomically
from reidzoo.zoo.checkpoint import ModelFingerprint

FORMAT = 1


class Features(NamedTuple):
    """The content of a features file.

    Attributes:
        features: `[n, embedding_dim]` float32.
        paths: Each row's image path or sentence.
        model: The fingerprint of the model that computed the features.
        modality: `"visible"`, `"infrared"` or `"text"`.
        digests: Each image file's digest when it was encoded. Empty for sentences, and in files from release 0.5.0.
    """

    features: np.ndarray
    paths: Sequence[str]
    model: ModelFingerprint
    modality: str
    digests: Sequence[int] = ()

    def write(self, file: Path, trained_on: DatasetInfo | None = None, training_hashes: TrainingHashes = ()) -> None:
        """Write `file` atomically. With the model's training data, `evaluate features=` can keep it out of a test."""
        descriptions: dict[str, Any] = {"model": asdict(self.model)}
        if trained_on:
            descriptions["trained_on"] = {key: getattr(trained_on, key) for key in ("name", "identities", "trial")}
        if training_hashes:
            descriptions["training_hashes"] = serialize_training_hashes(training_hashes)
        arrays: dict[str, Any] = {
            "features": self.features,
            "paths": np.array(self.paths, str),
            "digests": np.array(self.digests, np.uint64),
            "modality": self.modality,
            "format": FORMAT,
            **{key: json.dumps(description) for key, description in descriptions.items()},
        }
        with write_atomically(file) as temporary_path, temporary_path.open("wb") as output:
            np.savez(output, **arrays)

    @classmethod
    def read(cls, file: Path) -> "Features":
        """Read `file`, and raise `ReidError` if it is damaged or has another format."""
        try:
            arrays = read_npz(file)
            if arrays["format"] != FORMAT:
                raise ValueError(f"it has format {arrays['format']}, and this reidzoo reads {FORMAT}")
            model = ModelFingerprint(**json.loads(str(arrays["model"])))
            paths, digests = arrays["paths"].tolist(), np.asarray(arrays.get("digests", ())).tolist()
            if len(digests) not in (0, len(paths)):
                raise ValueError(f"it has {len(paths):,} paths and {len(digests):,} digests")
            return cls(arrays["features"], paths, model, str(arrays["modality"]), digests)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ReidError(f"cannot read {file} ({error}). Pass a file that `reidzoo embed` wrote.") from None


def write_temporary_rows(chunks: Iterable[np.ndarray], embedding_dim: int, directory: Path) -> np.ndarray:
    """Concatenate float32 `chunks` into an array that is memory-mapped from an unnamed file in `directory`."""
    with TemporaryFile(dir=directory) as file:
        for chunk in chunks:
            file.write(chunk.tobytes())
        file.flush()
        if not file.tell():  # an empty file cannot be mapped
            return np.empty((0, embedding_dim), np.float32)
        return np.memmap(file, np.float32, "r").reshape(-1, embedding_dim)
