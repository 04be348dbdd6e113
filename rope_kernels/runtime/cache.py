"""The folder in which a user's processes keep the kernels that they compile."""

import errno
import fcntl
import os
import stat
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from rope_kernels import source
from rope_kernels.runtime import entries
from rope_kernels.runtime.entries import Code, Key, Miss

# Past this, the entries that were used longest ago are removed.
MAX_BYTES = 256 * 2**20
# A write takes milliseconds, so the writer of a partial file this old was killed.
ABANDONED_SECONDS = 600
LOCK_FILE = "compiling.lock"
NOT_PRIVATE = "other users can write to it, and the GPU would run what they put there"

_refused: set[Path] = set()


class Busy(Exception):
    """Another process is compiling that kernel."""


def fetch(key: Key, build: Callable[[], Code], waits: bool = True) -> Code:
    """The kernel's code, from the folder if it is there whole, else built and stored.

    Of the processes that want it at once, one builds it. The others wait for that, or without `waits` raise `Busy`.
    """
    folder = _folder()
    if folder is None or not _is_as_installed():
        return build()
    if stored := _find(folder, key):
        return stored
    with _claimed(folder, key, waits):
        if stored := _find(folder, key):
            return stored
        code = build()
        if _is_as_installed() and folder not in _refused:
            try:
                entries.write(folder / key.own_name, code)
                _trim(folder)
            except OSError as error:
                _refuse(folder, f"it cannot be written ({error.strerror})")
        return code


def named_folder() -> Path | None:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rope_kernels")
    name = os.environ.get("ROPE_KERNELS_CACHE", default)
    return Path(os.path.abspath(os.path.expanduser(name))) if name else None


def _folder() -> Path | None:
    """The folder if it may be read, whether or not it can be written."""
    if (folder := named_folder()) is None:
        return None
    try:
        folder.mkdir(mode=0o755, parents=True, exist_ok=True)
        if is_private(folder.stat()):
            return folder
        _refuse(folder, NOT_PRIVATE)
    except OSError as error:
        _refuse(folder, f"it cannot be written ({error.strerror})")
    return None


def _find(folder: Path, key: Key) -> Code | None:
    """With a DSL installed only its own entry counts, so that an upgrade takes effect."""
    with suppress(OSError):
        for name in [key.own_name] if entries.dsl_versions()[0] else key.among(os.listdir(folder)):
            with suppress(Miss):
                code = entries.read(folder / name, is_private)
                with suppress(OSError):
                    os.utime(folder / name)
                return code
    return None


@contextmanager
def _claimed(folder: Path, key: Key, waits: bool) -> Iterator[None]:
    """Lock the kernel's byte of the lock file. That ends with its process, and without it work is only repeated."""
    with ExitStack() as stack:
        with suppress(OSError):
            handle = os.open(folder / LOCK_FILE, os.O_WRONLY | os.O_CREAT, 0o644)
            stack.callback(os.close, handle)
            try:
                fcntl.lockf(handle, fcntl.LOCK_EX | fcntl.LOCK_NB * (not waits), 1, zlib.crc32(key.own_name.encode()))
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise Busy from None
        yield


def _trim(folder: Path) -> None:
    """Hold the entries to `MAX_BYTES`, and remove what killed writers left. Other files are not ours."""
    kept = []
    for path in filter(entries.is_ours, folder.iterdir()):
        with suppress(FileNotFoundError):  # another process has removed it
            if path.suffix == entries.SUFFIX:
                kept.append((path.stat(), path))
            elif path.stat().st_mtime < time.time() - ABANDONED_SECONDS:
                path.unlink()
    total = 0
    for status, path in sorted(kept, key=lambda each: -each[0].st_mtime_ns):
        total += status.st_size
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)


def is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _refuse(folder: Path, reason: str) -> None:
    if folder not in _refused:
        _refused.add(folder)
        warnings.warn(
            f"rope_kernels does not keep compiled kernels in {folder}: {reason}. "
            "Set ROPE_KERNELS_CACHE to a folder of your own, or to nothing to turn the cache off.",
            stacklevel=1,
        )


def _is_as_installed() -> bool:
    """Whether a key names the code that this process runs, which it may not after an edit or an upgrade."""
    return source.is_as_imported() and entries.is_dsl_as_installed()
