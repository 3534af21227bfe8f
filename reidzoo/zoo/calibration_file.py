"""Calibrated match thresholds, and the JSON file that stores them beside a checkpoint."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reidzoo.core.errors import ReidError
from reidzoo.core.samples import Modality
from reidzoo.runtime.checksums import add_checksum, has_invalid_checksum
from reidzoo.runtime.files import read_json, write_json
from reidzoo.zoo.checkpoint import ModelFingerprint

log = logging.getLogger(__name__)

FORMAT = 1


class Threshold(NamedTuple):
    """The threshold for one gallery size.

    Attributes:
        score: The score that a match must exceed.
        rate: The estimated false-match rate: the fraction of searches for an absent identity that return a match.
    """

    score: float
    rate: float


@dataclass(frozen=True)
class Calibration:
    """Thresholds by gallery size, for one model, one domain and one search type.

    Attributes:
        rate: The false-match rate that was requested.
        sizes: Gallery sizes, ascending.
        scores: The threshold at each size.
        rates: The estimated false-match rate at each size. It exceeds `rate` where the labeled data was too small.
        dataset: The name of the labeled dataset.
        gallery_size: The number of labeled gallery images.
        true_match_rate: The fraction of queries whose true match passes the threshold in the labeled gallery,
            averaged over identities. None if no query has a true match.
        identities: The number of query identities. With few, all rates are rough.
        images_each: The number of images that each identity is assumed to have in a gallery.
        made: The creation time, as a Unix timestamp.

    Example:
        ```python
        calibration = calibrate("runs/my_run", "folder", root="my_crops")["visible to visible"]
        score, rate = calibration.threshold(gallery_size=10_000)
        ```
    """

    rate: float
    sizes: list[float]
    scores: list[float]
    rates: list[float]
    dataset: str = ""
    gallery_size: int = 0
    true_match_rate: float | None = None
    identities: int = 0
    images_each: float = 1
    made: float = 0

    def threshold(self, gallery_size: int) -> Threshold:
        """Return the threshold for a gallery of `gallery_size` images, interpolated on a logarithmic scale."""
        log_size, log_sizes = np.log(max(1, gallery_size)), np.log(self.sizes)
        return Threshold(*(float(np.interp(log_size, log_sizes, values)) for values in (self.scores, self.rates)))


Calibrations = dict[str, Calibration]  # by search type


def format_search_type(query_modalities: Iterable[int], gallery_modalities: Iterable[int]) -> str:
    """Return the key of a calibration, such as `"infrared to visible"`."""
    return " to ".join(
        " and ".join(Modality(modality).name.lower() for modality in sorted(set(modalities)))
        for modalities in (query_modalities, gallery_modalities)
    )


def serialize_calibrations(calibrations: Calibrations) -> dict[str, Any]:
    """Convert `calibrations` to a JSON object."""
    return {search_type: asdict(calibration) for search_type, calibration in calibrations.items()}


def deserialize_calibrations(stored: Mapping[str, Any]) -> Calibrations:
    """Invert `serialize_calibrations`."""
    return {search_type: Calibration(**fields) for search_type, fields in stored.items()}


def get_calibration_path(checkpoint: Path) -> Path:
    """Return the path of the calibration file that belongs to `checkpoint`."""
    return checkpoint.with_name(f"{checkpoint.name.removesuffix('.safetensors')}.calibration.json")


def write_calibrations(checkpoint: Path, fingerprint: ModelFingerprint, calibrations: Calibrations) -> None:
    """Write the calibration file of `checkpoint`, for the model that has `fingerprint`."""
    content = {"format": FORMAT, "model": asdict(fingerprint), "calibrations": serialize_calibrations(calibrations)}
    write_json(get_calibration_path(checkpoint), add_checksum(content))


def read_calibrations(checkpoint: Path | None, fingerprint: ModelFingerprint) -> Calibrations:
    """Read the calibration file of `checkpoint`. Return `{}` if it is absent, or is for another `fingerprint`."""
    if checkpoint is None or not (file := get_calibration_path(checkpoint)).is_file():
        return {}
    stored = read_json(file)
    try:
        if stored["format"] != FORMAT:
            raise ReidError(f"{file} has format {stored['format']}, and this reidzoo reads {FORMAT}. Upgrade reidzoo.")
        if has_invalid_checksum(stored):
            raise LookupError
        if fingerprint.matches(ModelFingerprint(**stored["model"])):
            return deserialize_calibrations(stored["calibrations"])
    except (LookupError, TypeError, AttributeError):
        raise ReidError(f"{file} is damaged. Remove it, and run `reidzoo calibrate` again.") from None
    log.warning("Ignoring %s, which was computed for other weights. Run `reidzoo calibrate` again.", file)
    return {}
