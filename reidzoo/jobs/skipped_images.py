"""Recording the images that `embed` and `index` skip because they cannot be decoded."""

import logging

from reidzoo.core.errors import ReidError
from reidzoo.loading.decode import UnreadableImage

log = logging.getLogger(__name__)


class SkippedImages:
    """An `unreadable=` callback that logs each file.

    Attributes:
        reasons: Why each file could not be decoded, by path.
    """

    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}

    def __call__(self, _index: int, error: UnreadableImage) -> None:
        self.reasons[error.path] = error.reason
        log.warning("skipped %s: %s", error.path, error.reason)


def require_no_skipped_images(reasons: dict[str, str], image_count: int) -> None:
    """Raise if any of `image_count` images were skipped."""
    if reasons:
        raise ReidError(
            f"{len(reasons):,} of {image_count:,} images could not be read, and were skipped. Replace or remove them."
        )
