"""The package's own source, as the disk cache names it. It is imported first, to see the files before any is loaded."""

import functools
import hashlib
import os
import zipfile
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

_PACKAGE: Any = resources.files("rope_kernels")


@functools.cache
def digest() -> str:
    """A hash of every module, in a folder or a zip file."""
    result = hashlib.sha256()
    for name, file in _modules(_PACKAGE):
        result.update(f"{name} {hashlib.sha256(file.read_bytes()).hexdigest()}\n".encode())
    return result.hexdigest()


def is_as_imported() -> bool:
    """Whether no file has been touched since. Kernels are imported late, so even an edit that was undone may count."""
    try:
        return _stamps() == _STAMPS_AT_IMPORT
    except OSError:
        return False


def _modules(folder: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.name.endswith((".py", ".pyc")) and entry.is_file():  # an editor's lock is a link to nothing
            yield prefix + entry.name, entry
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _modules(entry, f"{prefix}{entry.name}/")


def _stamps() -> list[tuple[int, int, int]]:
    is_zipped = isinstance(_PACKAGE, zipfile.Path)
    paths: list[Path] = [_PACKAGE.root.filename] if is_zipped else [file for _, file in _modules(_PACKAGE)]
    return [(status.st_ino, status.st_size, status.st_ctime_ns) for status in map(os.stat, paths)]


_STAMPS_AT_IMPORT = _stamps()
