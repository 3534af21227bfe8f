"""Salted hashes of a training set's images, which a checkpoint stores instead of their names."""

import hashlib
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

# 64 bits: VERI-Wild's 278,000 training and 139,000 test images collide with a probability of 2e-9.
_HASH_TYPE = np.dtype("<u8")


@dataclass(frozen=True)
class ImageHashes:
    """The hashes of one training run's images.

    The fields hold the stored text, so that opening a checkpoint decodes nothing.
    """

    salt: str
    hashes: str = field(repr=False)  # sorted, in base64

    @classmethod
    def from_digests(cls, digests: np.ndarray) -> Self:
        """Hash the nonzero file `digests`. The salt derives from them, so that the result is deterministic."""
        digests = np.unique(digests[digests != 0]).astype(_HASH_TYPE)
        salt = hashlib.sha256(digests.tobytes()).hexdigest()[:32]
        return cls(salt, b64encode(np.sort(_hash_digests(digests, salt)).tobytes()).decode())

    def match_digests(self, digests: np.ndarray) -> np.ndarray:
        """Return a mask that is True for the file `digests` that are in the set."""
        return np.isin(_hash_digests(digests, self.salt), np.frombuffer(b64decode(self.hashes), _HASH_TYPE))


TrainingHashes = tuple[ImageHashes, ...]  # one entry per run that trained the weights, earliest first


def parse_training_hashes(description: Mapping[str, Any]) -> TrainingHashes:
    """Read the `training_hashes` key of a stored JSON object. A missing key gives no hashes."""
    entries: Iterable[Mapping[str, str]] = description.get("training_hashes", ())
    return tuple(ImageHashes(entry["salt"], entry["hashes"]) for entry in entries)


def serialize_training_hashes(training_hashes: TrainingHashes) -> dict[str, Any]:
    """Return the JSON object that `parse_training_hashes` reads."""
    return {"training_hashes": [vars(entry) for entry in training_hashes]}


def _hash_digests(digests: np.ndarray, salt: str) -> np.ndarray:
    prefix = salt.encode()
    hashes = (
        hashlib.sha256(prefix + digest.to_bytes(8)).digest()[: _HASH_TYPE.itemsize] for digest in digests.tolist()
    )
    return np.frombuffer(b"".join(hashes), _HASH_TYPE)
