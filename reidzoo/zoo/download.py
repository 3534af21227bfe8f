"""Download weights from the Hugging Face Hub into its client's cache."""

import hashlib
from pathlib import Path
from typing import Any

from reidzoo.core.errors import ReidError
from reidzoo.runtime.downloads import DownloadError, report_weight_file
from reidzoo.runtime.run_files import METRICS, MODEL

HUB_PREFIX = "hf:"
RECIPE, TRAINING = "recipe.yaml", "training.json"
REPOSITORY_FILES = [MODEL, "model.calibration.json", METRICS, RECIPE, TRAINING]  # never code or a pickle


def download_repository(source: str, **keywords: Any) -> Path:
    """Return the local directory of `hf:owner/name[@revision]`. `keywords` are passed to `snapshot_download`."""
    from huggingface_hub import snapshot_download

    repository, _, revision = source.removeprefix(HUB_PREFIX).partition("@")
    keywords["revision"] = keywords.get("revision") or revision or None
    try:
        directory = Path(snapshot_download(repository, allow_patterns=REPOSITORY_FILES, **keywords))
    except Exception as error:  # the Hub client's errors and its HTTP library's share no base class
        hint = "Check its name and your connection. A private repository needs `hf auth login`."
        raise _build_download_error(repository, error, hint) from None
    report_weight_file(source, directory / MODEL)
    return directory


def download_verified_file(repository: str, filename: str, revision: str, sha256: str, hint: str) -> Path:
    """Return the cached path of one file, after checking its SHA-256. `hint` ends the error of a failed download."""
    from huggingface_hub import hf_hub_download

    try:
        path = Path(hf_hub_download(repository, filename, revision=revision))
    except Exception as error:
        raise _build_download_error(f"{repository}/{filename}", error, hint) from None
    with path.open("rb") as file:
        actual = hashlib.file_digest(file, "sha256").hexdigest()
    if actual != sha256:
        raise DownloadError(
            f"{repository}/{filename} has SHA-256 {actual}, expected {sha256}. "
            f"Delete {path.resolve()} to download it again. {hint}"
        )
    report_weight_file(f"{repository}/{filename}", path)
    return path


def _build_download_error(source: str, cause: Exception, hint: str) -> ReidError:
    reason = " ".join(str(cause).split())[:200]
    return DownloadError(f"cannot get {source} from the Hugging Face Hub ({reason}). {hint}")
