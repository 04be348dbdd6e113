"""A folder of kernels that is only read. It is trusted whoever owns it, since the operator has named it."""

import functools
import logging
import os
from pathlib import Path

from rope_kernels import source
from rope_kernels.runtime import entries
from rope_kernels.runtime.entries import Code, Key, Miss

VARIABLE = "ROPE_KERNELS_PREBUILT"


def named_folder() -> Path | None:
    return Path(os.path.expanduser(name)) if (name := os.environ.get(VARIABLE)) else None


def find(key: Key) -> Code | None:
    """The kernel's code, or None. Each cause of a miss is logged once."""
    try:
        return _read(folder, key) if (folder := named_folder()) else None
    except Miss as miss:
        _log_once(os.environ[VARIABLE], str(miss))
        return None


def has(folder: Path, key: Key) -> bool:
    try:
        return bool(_read(folder, key))
    except Miss:
        return False


def _read(folder: Path, key: Key) -> Code:
    _require_true_keys()
    try:
        names = os.listdir(folder)
    except OSError as error:
        raise Miss(f"it cannot be read ({error.strerror})") from None
    miss = None
    for name in key.among(names):
        try:
            return entries.read(folder / name)
        except Miss as error:
            miss = error
    raise miss or Miss(_why_absent(names, key))


@functools.cache
def _require_true_keys() -> None:
    """Keys have the source's digest, which is taken once. So one success holds, and spares each kernel the walk."""
    source.digest()
    if not source.is_as_imported():
        raise Miss("this package has changed since it was imported")


def _why_absent(names: list[str], key: Key) -> str:
    causes = {
        "": "it has no kernels",
        key.prefixes[0]: "it was built by another release of rope_kernels",
        key.prefixes[1]: f"it was not built for {key.arch}",
    }
    for prefix, cause in causes.items():
        if not any(name.startswith(prefix) and name.endswith(entries.SUFFIX) for name in names):
            return cause
    return "it was built for other ops or options"


@functools.cache
def _log_once(folder: str, cause: str) -> None:
    logging.getLogger("rope_kernels").warning(f"A kernel is missing from {VARIABLE}={folder}: {cause}.")
