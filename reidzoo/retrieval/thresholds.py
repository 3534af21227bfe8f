"""Selecting the score threshold for a search from a gallery's calibrations."""

import logging
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from reidzoo.core.errors import ReidError, format_items
from reidzoo.core.samples import Modality, parse_image_modality
from reidzoo.retrieval.gallery_rows import Rows
from reidzoo.zoo.calibration_file import Calibrations, Threshold, format_search_type

log = logging.getLogger(__name__)

ThresholdSetting = float | Literal["auto", "none"] | None


@dataclass
class ThresholdSelector:
    """Picks the calibration that fits a query's modality and the gallery's modalities and size.

    Attributes:
        calibrations: By search type, such as `"infrared to visible"`.
    """

    calibrations: Calibrations
    _warned_modalities: set[str] = field(default_factory=set)

    def find_threshold(self, rows: Rows, query_modality: str) -> Threshold | None:
        """Return the highest threshold that applies, or None if a modality of `rows` is not calibrated."""
        if not (self.calibrations and rows.names) or self._list_uncalibrated_types(rows, query_modality):
            return None
        search_types = self.calibrations.keys() & _list_search_types(rows, query_modality)
        return max(self.calibrations[search_type].threshold(len(rows.names)) for search_type in search_types)

    def resolve_min_score(self, threshold: ThresholdSetting, rows: Rows, query_modality: str) -> float:
        """Convert a search's `threshold` argument to the score that a match must exceed."""
        if threshold != "auto":
            return _parse_score(threshold)
        if not (self.calibrations and rows.names):
            return -np.inf
        if (calibrated := self.find_threshold(rows, query_modality)) is None:
            raise ReidError(
                f"the gallery is calibrated for {format_items(self.calibrations)}, and has no threshold for "
                f"{query_modality} queries ({format_items(self._list_uncalibrated_types(rows, query_modality))}). "
                "Calibrate it on such data, or pass threshold=none to list the nearest images."
            )
        requested_rate = max(calibration.rate for calibration in self.calibrations.values())
        if calibrated.rate > 1.5 * requested_rate and query_modality not in self._warned_modalities:
            self._warned_modalities.add(query_modality)
            log.warning(
                "With %s gallery images the false-match rate is %.2g, above rate=%.2g. Calibrate on more identities.",
                f"{len(rows.names):,}",
                calibrated.rate,
                requested_rate,
            )
        return calibrated.score

    def _list_uncalibrated_types(self, rows: Rows, query_modality: str) -> list[str]:
        # Each modality has its own score distribution, so one's threshold does not hold for another's rows.
        combined, *per_modality = _list_search_types(rows, query_modality)
        return [] if combined in self.calibrations else [name for name in per_modality if name not in self.calibrations]


def _list_search_types(rows: Rows, query_modality: str) -> list[str]:
    """Return the search type against all rows, followed by the type against each modality's rows."""
    query = [Modality.TEXT if query_modality == "text" else parse_image_modality(query_modality)]
    modalities = rows.list_modalities()
    return [format_search_type(query, group) for group in (modalities, *([modality] for modality in modalities))]


def _parse_score(threshold: float | str | None) -> float:
    if threshold is None or threshold == "none":
        return -np.inf
    try:
        score = float(threshold)
    except (TypeError, ValueError):
        score = np.nan
    if np.isnan(score) or isinstance(threshold, bool):
        raise ReidError(f"threshold must be a score, auto or none, got {threshold}.")
    return score
