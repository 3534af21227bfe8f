"""Planning the changes that bring a gallery up to date with a directory.

Files are compared with rows by content digest, so that only new content is encoded and moved files keep their rows.
"""

import os
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from reidzoo.core.digests import compute_file_digests
from reidzoo.core.errors import ReidError, format_items, make_unknown_name_error
from reidzoo.core.samples import parse_image_modality
from reidzoo.retrieval.gallery_rows import Rows
from reidzoo.retrieval.image_listing import UNKNOWN_DIGEST, ImageListing
from reidzoo.retrieval.new_rows import NamedRows
from reidzoo.runtime.files import is_generated_figure, is_image_name

MissingPolicy = Literal["error", "drop", "keep"]


@dataclass(frozen=True)
class SyncPlan:
    """The changes to make to a gallery. Listed files that it does not mention are up to date.

    Attributes:
        indices_to_encode: Indices into the listing's paths of files with new content.
        copied_rows: Rows for files whose content the gallery already has, copied from the existing rows.
        names_to_remove: Names of rows whose files have changed, moved or been dropped.
    """

    indices_to_encode: list[int]
    copied_rows: NamedRows
    names_to_remove: set[str]


def plan_sync(
    listing: ImageListing, digests: np.ndarray, rows: Rows, modality: str, missing: MissingPolicy
) -> SyncPlan:
    """Compare a directory's files with a gallery's rows.

    Args:
        listing: The directory's images.
        digests: The content digest of each listed file.
        rows: The gallery's rows, which are not modified.
        modality: The files' modality. Rows of another modality are not reused.
        missing: What to do with the rows of files that no longer exist.
    """
    if missing not in get_args(MissingPolicy):
        raise make_unknown_name_error("value of missing", missing, get_args(MissingPolicy))
    row_digests, row_modalities = (rows.columns.get(name, np.empty(0, np.uint64)) for name in ("digest", "modality"))
    stored = dict(zip(rows.names, row_digests.tolist(), strict=True))
    listed = dict(zip(listing.paths, digests.tolist(), strict=True))
    is_reusable = (row_modalities == parse_image_modality(modality)) & (row_digests != UNKNOWN_DIGEST)
    reusable_rows = {rows.names[row]: row for row in np.flatnonzero(is_reusable).tolist()}
    row_by_digest = {stored[name]: row for name, row in reusable_rows.items()}
    indices_to_encode, source_rows = [], {}
    for index, (path, digest) in enumerate(listed.items()):
        if digest not in row_by_digest:
            indices_to_encode.append(index)
        elif not (path in reusable_rows and stored[path] == digest):
            source_rows[path] = row_by_digest[digest]
    copied_columns = {
        name: column[list(source_rows.values())] for name, column in rows.columns.items() if name != "codes"
    }
    # A changed file loses its row even if it cannot be decoded, or its name would match the former image.
    changed_names = {path for path, digest in listed.items() if _is_changed(digest, stored.get(path, UNKNOWN_DIGEST))}
    obsolete_names = _find_obsolete_names(listing.root, listed, stored, missing)
    return SyncPlan(indices_to_encode, (list(source_rows), copied_columns), changed_names | obsolete_names)


def find_changed_files(digests_by_path: dict[str, int]) -> list[str]:
    """Return the paths whose content no longer has the stated digest. Unreadable files are not included."""
    digests = compute_file_digests(digests_by_path).tolist()
    return [
        path
        for path, digest in zip(digests_by_path, digests, strict=True)
        if _is_changed(digest, digests_by_path[path])
    ]


def _is_changed(digest: int, stored_digest: int) -> bool:
    return digest != stored_digest and UNKNOWN_DIGEST not in (digest, stored_digest)


def _find_obsolete_names(root: str, listed: dict[str, int], stored: dict[str, int], missing: MissingPolicy) -> set[str]:
    """Return the former names of moved files, and the names of missing files if `missing` is "drop"."""
    # `listed` and `stored` map names to digests.
    unlisted = {
        name: digest
        for name, digest in stored.items()
        if name not in listed and os.path.isabs(name) and (digest != UNKNOWN_DIGEST or is_image_name(name))  # noqa: PTH117
    }
    # A file counts as missing only below `root` or a former name of it. Other directories' rows are not touched.
    prefixes = tuple(
        directory.rstrip(os.sep) + os.sep for directory in {root, *_find_former_roots(root, listed, unlisted)}
    )
    listed_digests = set(listed.values()) - {UNKNOWN_DIGEST}
    file_ids = {
        name: _get_file_id(name)
        for name, digest in unlisted.items()
        if digest in listed_digests or name.startswith(prefixes)
    }
    listed_file_ids = set(map(_get_file_id, listed)) if any(file_ids.values()) else set()
    # A moved file's former name may already belong to another image.
    obsolete_names = set(
        find_changed_files({name: unlisted[name] for name in file_ids if unlisted[name] in listed_digests})
    )
    missing_names = []
    for name, file_id in file_ids.items():
        if file_id is None and unlisted[name] not in listed_digests:
            missing_names.append(name)
        elif file_id is None or file_id in listed_file_ids or is_generated_figure(name):
            obsolete_names.add(name)
    if missing_names and missing == "error":
        raise ReidError(
            f"{len(missing_names):,} indexed files no longer exist: {format_items(missing_names)}. "
            "Nothing was changed. Restore them, or add missing=drop to remove their rows, or missing=keep to keep them."
        )
    return obsolete_names.union(missing_names if missing == "drop" else ())


def _find_former_roots(root: str, listed: dict[str, int], unlisted: dict[str, int]) -> set[str]:
    """Return directories that had the listed files at the same relative paths, and are gone or link to `root`."""
    candidates = set()
    for name, digest in unlisted.items():
        end = len(name)
        while (end := name.rfind(os.sep, 0, end)) > 0:
            if (path := root + name[end:]) in listed and digest in (UNKNOWN_DIGEST, listed[path]):
                candidates.add(name[:end])
    return {directory for directory in candidates if _get_file_id(directory) in (None, _get_file_id(root))}


def _get_file_id(path: str) -> tuple[int, int] | None:
    """Return the device and inode, which all names of a file share, or None if it does not exist."""
    try:
        status = os.stat(path)  # noqa: PTH116  (a Path per image is slow)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_dev, status.st_ino
