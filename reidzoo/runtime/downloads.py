"""Recording the weight files that building a model fetches, for `reidzoo download` and for a sweep's plan."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from reidzoo.core.errors import ReidError

WeightFiles = dict[str, Path | None]  # the cached file of each remote source, or None if the cache lacks it

_recording: ContextVar[tuple[WeightFiles, bool]] = ContextVar("recording")


class DownloadError(ReidError):
    """A weight file that is neither in the cache nor available from its source."""


@contextmanager
def record_weight_files(is_dry_run: bool) -> Iterator[WeightFiles]:
    """Yield a dict that receives each `report_weight_file` call in the block.

    With `is_dry_run`, backbones report their files without downloading or loading them.
    """
    files: WeightFiles = {}
    token = _recording.set((files, is_dry_run))
    try:
        yield files
    finally:
        _recording.reset(token)


def is_download_dry_run() -> bool:
    """Return whether the caller is inside `record_weight_files(is_dry_run=True)`."""
    return _recording.get(({}, False))[1]


def report_weight_file(source: str, path: Path | None) -> None:
    """Add a file to the active recording, if any. `path` is None if the cache lacks it."""
    _recording.get(({}, False))[0][source] = path


def find_cached_hub_file(repository: str, filename: str, revision: str | None = None) -> Path | None:
    """Return a file's path in the Hugging Face cache, or None. It makes no request."""
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(repository, filename, revision=revision)
    return Path(path) if isinstance(path, str) else None


def find_cached_url(url: str) -> Path | None:
    """Return the path of a file in torch's cache, where torchvision and timm store a URL's content, or None."""
    from torch.hub import get_dir

    return path if (path := Path(get_dir(), "checkpoints", url.rpartition("/")[2])).is_file() else None
