"""Compiled kernels on disk. An entry is written aside and then renamed, so processes share a folder with no lock."""

import functools
import hashlib
import os
import secrets
import stat
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from rope_kernels import source
from rope_kernels.runtime import driver

# A kernel's PTX and its machine code.
Code = tuple[str, bytes]

DSL_PACKAGES = tuple(f"nvidia-cutlass-dsl{part}" for part in ("", "-libs-base", "-libs-cu12", "-libs-cu13"))
# The DSL's other settings may change the code.
HARMLESS_SETTINGS = ("CUTE_DSL_ARCH", "CUTE_DSL_LIBS", "CUTE_DSL_CACHE_DIR")
DIGEST_BYTES = 32

_refused: set[Path] = set()


def fetch(variant: str, build: Callable[[], Code]) -> Code:
    """The code that `variant` describes, from the folder if it is there whole, else built and stored."""
    folder = _folder()
    if folder is None or not _is_as_installed():
        return build()
    settings = sorted(item for item in os.environ.items() if item[0].startswith("CUTE_DSL_"))
    key = repr((variant, _installation(), [item for item in settings if item[0] not in HARMLESS_SETTINGS]))
    path = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:40]}.kernel"
    if stored := _read(path):
        return stored
    code = build()
    if _is_as_installed():
        try:
            _write(path, code)
        except OSError as error:
            _refuse(folder, f"it cannot be written ({error.strerror})")
    return code


def _folder() -> Path | None:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rope_kernels")
    name = os.environ.get("ROPE_KERNELS_CACHE", default)
    folder = Path(os.path.abspath(os.path.expanduser(name)))
    if not name or folder in _refused:
        return None
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(folder.stat()):
            _refuse(folder, "other users can write to it, and the GPU would run what they put there")
        elif not os.access(folder, os.W_OK | os.X_OK):
            _refuse(folder, "it cannot be written")
    except OSError as error:
        _refuse(folder, f"it cannot be written ({error.strerror})")
    return None if folder in _refused else folder


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _refuse(folder: Path, reason: str) -> None:
    _refused.add(folder)
    warnings.warn(
        f"rope_kernels does not keep compiled kernels in {folder}: {reason}. "
        "Set ROPE_KERNELS_CACHE to a folder of your own, or to nothing to turn the cache off.",
        stacklevel=1,
    )


def _read(path: Path) -> Code | None:
    """An entry's code, or None if it is missing, damaged or not private.

    An entry is a checksum of its name and the rest, then the PTX, a zero byte and the machine code.
    """
    with suppress(OSError), path.open("rb") as file:
        # The file itself is checked, since the folder may have been swapped since it was.
        if _is_private(os.fstat(file.fileno())):
            checksum, body = file.read(DIGEST_BYTES), file.read()
            if checksum == _checksum(path, body):
                ptx, cubin = body.split(b"\0", 1)
                return ptx.decode(), cubin
    return None


def _write(path: Path, code: Code) -> None:
    body, aside = code[0].encode() + b"\0" + code[1], path.with_suffix(f".{secrets.token_hex(8)}.partial")
    try:
        aside.touch(mode=0o600, exist_ok=False)
        aside.write_bytes(_checksum(path, body) + body)
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def _checksum(path: Path, body: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + body).digest()


@functools.cache
def _installation() -> str:
    """This package's source, the DSL's version, and what picks the DSL's CUDA flavour: its builds and the driver."""
    return f"{source.digest()} {_dsl_versions()} {driver.major_version()}"


@functools.cache
def _dsl_versions() -> list[list[str]]:
    return [[found.version for found in metadata.distributions(name=name)][:1] for name in DSL_PACKAGES]


def _is_as_installed() -> bool:
    """Whether a key names the code that this process runs, which it may not after an edit or an upgrade."""
    loaded = sys.modules.get("cutlass")
    return source.is_as_imported() and (loaded is None or [loaded.__version__] == _dsl_versions()[0])
