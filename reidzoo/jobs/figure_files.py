"""Writing a report's figures into a directory that may also hold the user's files."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from reidzoo.core.errors import ReidError
from reidzoo.runtime.files import read_text, write_bytes, write_text

MANIFEST = ".reidzoo-figures"  # a line with the SHA-256 and the name of each file that the last report wrote


def replace_figures(directory: Path, files: Mapping[str, bytes]) -> None:
    """Replace the last report's figures in `directory` with `files`, by name.

    Any other file stays, and so does a figure that was edited or renamed. If one has the name of a new figure, this
    raises `ReidError` before it changes anything.
    """
    if directory.exists() and not directory.is_dir():
        raise ReidError(f"{directory} is not part of a reidzoo report. Move it, or choose another output=.")
    manifest = directory / MANIFEST
    old_lines = read_text(manifest).splitlines() if manifest.exists() else []
    old_names = {line.partition("  ")[2] for line in old_lines}
    old_files = [
        path
        for path in directory.glob("*")
        if path.name in old_names and path.is_file() and _format_line(path.name, path.read_bytes()) in old_lines
    ]
    for path in (directory / name for name in files):
        if path.exists(follow_symlinks=False) and path not in old_files:
            raise ReidError(
                f"{path} is not part of a reidzoo report, or was edited. Move it, or choose another output=."
            )

    directory.mkdir(parents=True, exist_ok=True)
    new_lines = [_format_line(name, data) for name, data in files.items()]
    write_text(manifest, "\n".join([*old_lines, *new_lines, ""]))  # so that an interrupted call leaves no unlisted file
    for name, data in files.items():
        write_bytes(directory / name, data)
    for path in old_files:
        if path.name not in files:
            path.unlink()
    write_text(manifest, "\n".join([*new_lines, ""]))


def _format_line(name: str, data: bytes) -> str:
    return f"{hashlib.sha256(data).hexdigest()}  {name}"
