"""Replacing a file so that a failure or an interruption leaves the previous one whole, and no temporary file."""

import fcntl
import io
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .engine.errors import FileError

TEMPORARY_SUFFIX = ".tmp"


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield an empty file, which replaces `path` and takes its permissions once it is on the disk.

    If `path` is a symbolic link, its target is replaced.
    """
    if _is_special_file(path):
        raise FileError(f"cannot write {path}: it is not a regular file")
    target = Path(os.path.realpath(path))
    temporary_path = make_hidden_path(target, TEMPORARY_SUFFIX)
    try:
        remove_hidden_files(target, TEMPORARY_SUFFIX)
        exists = target.exists()
        with _create_file(temporary_path, 0o600 if exists else 0o666) as stream:
            with suppress(OSError):  # a file system without locks
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if exists:
                os.fchmod(stream.fileno(), target.stat().st_mode)
            yield stream
            if _is_anonymous(stream):
                duplicate(stream, temporary_path)
            else:
                _flush(stream)
            os.replace(temporary_path, target)
    except FileError:
        raise
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        discard(temporary_path)


@contextmanager
def open_output(path: Path) -> Iterator[BinaryIO]:
    """As `replacing`, but `path` may also be a pipe or a device, such as /dev/null."""
    if _is_special_file(path):
        yield (buffer := io.BytesIO())  # these cannot seek
        path.write_bytes(buffer.getbuffer())
    else:
        with replacing(path) as stream:
            yield stream


def make_hidden_path(target: Path, suffix: str) -> Path:
    """Return an unused path beside `target`, which `remove_hidden_files(target, suffix)` will find."""
    return target.with_name(f"{_get_hidden_prefix(target)}{os.urandom(8).hex()}{suffix}")


def remove_hidden_files(target: Path, suffix: str) -> None:
    """Remove what killed saves of `target` left. A running save holds a lock on its file, or has not yet written it."""
    for path in target.parent.glob(f"{_get_hidden_prefix(target)}*{suffix}"):
        with suppress(OSError), open(path, "rb") as stream:
            if path.stat().st_size:
                fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
                path.unlink()


def discard(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def duplicate(stream: BinaryIO, path: Path) -> None:
    """Put the contents of a `stream` from `replacing` on the disk under the new name `path`."""
    _flush(stream)
    source = f"/proc/self/fd/{stream.fileno()}" if _is_anonymous(stream) else stream.name
    try:
        os.link(source, path, src_dir_fd=stream.fileno())  # unused for an absolute path, but it selects linkat
    except OSError:  # a file system without hard links
        with _create_named_file(path, os.fstat(stream.fileno()).st_mode) as copy:
            stream.seek(0)
            shutil.copyfileobj(stream, copy)
            _flush(copy)


def _create_file(path: Path, mode: int) -> BinaryIO:
    """On most Linux file systems the file has no name yet, so the kernel frees it if the process is killed."""
    try:
        return open(os.open(path.parent, os.O_TMPFILE | os.O_RDWR, mode), "r+b")
    except (AttributeError, OSError):
        return _create_named_file(path, mode)


def _create_named_file(path: Path, mode: int) -> BinaryIO:
    return open(os.fspath(path), "x+b", opener=lambda name, flags: os.open(name, flags, mode))


def _is_anonymous(stream: BinaryIO) -> bool:
    return isinstance(stream.name, int)


def _is_special_file(path: Path) -> bool:
    return os.path.exists(path) and not os.path.isfile(path)


def _get_hidden_prefix(target: Path) -> str:
    return f".blockdnn-{zlib.crc32(os.fsencode(target.name)):08x}-"  # the name itself could exceed the length limit


def _flush(stream: BinaryIO) -> None:
    stream.flush()
    os.fsync(stream.fileno())
