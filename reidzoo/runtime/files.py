"""File helpers: listing directories, reading UTF-8 text and JSON, atomic writes, and the cache directory."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from filelock import FileLock, Timeout

from reidzoo.core.errors import ReidError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".pgm", ".ppm", ".avif")
_SYSTEM_FILE_NAMES = {"__macosx", "thumbs.db", "desktop.ini"}
FIGURE_SOFTWARE = "reidzoo figure"  # the Software field of every PNG file that reidzoo draws
_PNG_HEADER_BYTES = 128  # the field directly follows the image's size
# 0.5.0 wrote Matplotlib's field, as `imsave` does for users' crops, so its figures are also recognized by name.
_UNMARKED_FIGURE_NAME = re.compile(
    r"(\bpictures[/\\](cmc|ranked_lists|maps|distances|tsne|attention)|\.calibration\.\w+|\binspect-[\w-]+|\bmatches)"
    r"\.png$"
)


def list_files(directory: str, _ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the files below `directory` recursively, sorted by name, following symbolic links.

    Hidden files, file managers' files and figures that reidzoo drew are skipped.
    """
    if (real_path := os.path.realpath(directory)) in _ancestors:
        return
    with os.scandir(directory) as listing:
        entries = sorted((entry.path, entry.is_dir()) for entry in listing if not is_system_file(entry.name))
    for path, is_directory in entries:
        if is_directory:
            yield from list_files(path, (*_ancestors, real_path))
        elif not is_generated_figure(path):
            yield path


def is_generated_figure(path: str) -> bool:
    """Return whether `path` is a chart or contact sheet that reidzoo drew. Only PNG files are opened."""
    if not path.lower().endswith(".png"):
        return False
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123  (a Path per image is slow)
            software = file.read(_PNG_HEADER_BYTES).partition(b"tEXtSoftware\0")[2]
    except OSError:  # the decoder reports it
        return False
    if software.startswith(b"Matplotlib"):
        return bool(_UNMARKED_FIGURE_NAME.search(path))
    return software.startswith(FIGURE_SOFTWARE.encode())


def is_system_file(name: str) -> bool:
    """Return whether `name` is a hidden file or one that a file manager creates."""
    return name.startswith(".") or name.lower() in _SYSTEM_FILE_NAMES


def is_image_name(path: str) -> bool:
    """Return whether `path` has an image file extension."""
    return path.lower().endswith(IMAGE_SUFFIXES)


def is_safetensors_file(path: Path) -> bool:
    """Return whether the file starts with a safetensors header."""
    with path.open("rb") as file:
        return file.read(9).endswith(b"{")  # its JSON header follows an 8-byte length


def require_not_overwritten(path: Path, original_status: os.stat_result) -> None:
    """Raise if the file was modified in place since `original_status`. Replacing or deleting it is harmless."""
    with suppress(FileNotFoundError):
        status = path.stat()
        is_changed = (status.st_size, status.st_mtime_ns) != (original_status.st_size, original_status.st_mtime_ns)
        if is_changed and os.path.samestat(status, original_status):
            raise ReidError(f"{path} was overwritten while it was in use. Open it again, or repeat the command.")


def read_text(path: Path) -> str:
    """Read a UTF-8 file, with or without a byte order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ReidError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except OSError as error:
        raise ReidError(f"cannot read {path}: {error.strerror}.") from None


def read_json(file: Path) -> Any:
    """Read a JSON file, raising `ReidError` if it is unreadable or invalid."""
    try:
        return json.loads(read_text(file))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ReidError(f"{file} is not valid JSON: {error}.") from None


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write. When the block succeeds, the file is synced and renamed to `path`."""
    # A directory, since safetensors creates temporary files too. Its name is fixed, so killed writes do not accumulate.
    temporary_path = path.with_name(f".{path.name}.writing") / path.name
    shutil.rmtree(temporary_path.parent, ignore_errors=True)
    temporary_path.parent.mkdir(0o700, exist_ok=True)
    try:
        temporary_path.touch()
        mode = (path if path.exists() else temporary_path).stat().st_mode
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.chmod(mode)  # safetensors writes a file that only its owner can read, whatever the umask
        temporary_path.replace(path)
    finally:
        shutil.rmtree(temporary_path.parent, ignore_errors=True)


def require_new_file(output: str | os.PathLike[str]) -> Path:
    """Return `output` as a path, after checking that it does not exist and can be written."""
    if (path := Path(output).expanduser()).exists():
        raise ReidError(f"{path} already exists. Remove it, or choose another output=.")
    require_writable(path)
    return path


def require_writable(file: Path) -> None:
    """Create the directory of `file` and raise unless it is writable, so that a job fails before it does its work."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=file.parent).close()
    except OSError as error:
        raise ReidError(f"cannot write to {file.parent}: {error.strerror}. Choose another output=.") from None


def acquire_lock(lock_file: Path, message: str) -> AbstractContextManager[object]:
    """Lock `lock_file` until the returned context exits. If another process holds it, raise `ReidError(message)`."""
    try:
        return FileLock(lock_file).acquire(timeout=0)
    except Timeout:
        raise ReidError(message) from None


@contextmanager
def claim_new_file(output: str | os.PathLike[str]) -> Iterator[Path]:
    """Like `require_new_file`, and lock the path against other processes until the block ends."""
    path = require_new_file(output)
    lock_file = path.with_name(f".{path.name}.claim")
    with acquire_lock(lock_file, f"another job is writing {path}. Wait for it, or choose another output=."):
        try:
            yield require_new_file(path)  # another job may have finished since the first check
        finally:
            with suppress(OSError):  # Windows cannot delete an open file
                lock_file.unlink()


def write_bytes(path: Path, data: bytes) -> None:
    """Write `data` to `path` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def escape_formula(text: str) -> str:
    """Prefix an apostrophe where a spreadsheet would evaluate `text` as a formula. Distinct texts stay distinct."""
    return f"'{text}" if text.startswith(("\t", "\r", "'")) or text.lstrip().startswith(("=", "+", "-", "@")) else text


def write_json(path: Path, content: Any) -> None:
    """Write `content` to `path` atomically, as indented JSON."""
    write_text(path, json.dumps(content, indent=2) + "\n")


def get_cache_directory() -> Path:
    """Return $REIDZOO_CACHE, or ~/.cache/reidzoo."""
    return Path(os.environ.get("REIDZOO_CACHE") or "~/.cache/reidzoo").expanduser()


def generate_cached_directory(name: str, fill: Callable[[Path], None]) -> Path:
    """Return the cache's subdirectory `name`. If it is missing, `fill(directory)` creates its contents, atomically."""
    cache = get_cache_directory()
    directory, temporary_path = cache / name, cache / f"{name}.partial"
    if directory.exists():  # without the lock, so that a read-only cache works
        return directory.resolve()
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / f"{name}.lock"):
        if not directory.exists():
            shutil.rmtree(temporary_path, ignore_errors=True)
            temporary_path.mkdir()
            fill(temporary_path)
            temporary_path.rename(directory)
    return directory.resolve()
