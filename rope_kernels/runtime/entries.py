"""A compiled kernel as a file: its name, and its checksummed content. The cache and a prebuilt folder hold the same."""

import functools
import hashlib
import os
import re
import secrets
import sys
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from rope_kernels import source

# A kernel's PTX and its machine code.
Code = tuple[str, bytes]

SUFFIX, PARTIAL_SUFFIX = ".kernel", ".partial"
DSL_PACKAGES = tuple(f"nvidia-cutlass-dsl{part}" for part in ("", "-libs-base", "-libs-cu12", "-libs-cu13"))
# The DSL's other settings may change the code.
HARMLESS_SETTINGS = ("CUTE_DSL_ARCH", "CUTE_DSL_LIBS", "CUTE_DSL_CACHE_DIR")
DIGEST_BYTES, RELEASE_DIGITS = 32, 12

# The machine code that this process's driver has refused, with its error.
unloadable: dict[bytes, str] = {}


class Miss(Exception):
    """Why an entry cannot be used."""


class Key(NamedTuple):
    """What a kernel is, on any machine. An entry's name adds which compiler made it, since any one's will serve."""

    variant: str
    arch: str

    @property
    def prefixes(self) -> tuple[str, str, str]:
        """How the names start of this release's entries, of this architecture's among them, and of this kernel's."""
        release, kernel = f"{source.digest()[:RELEASE_DIGITS]}-", _hash(source.digest() + self.variant)[:32]
        return release, f"{release}{self.arch}-", f"{release}{self.arch}-{kernel}-"

    @property
    def own_name(self) -> str:
        """The name that this process would store it under."""
        settings = sorted(item for item in os.environ.items() if item[0].startswith("CUTE_DSL_"))
        compiler = dsl_versions(), [item for item in settings if item[0] not in HARMLESS_SETTINGS]
        return f"{self.prefixes[-1]}{_hash(repr(compiler))[:8]}{SUFFIX}"

    def among(self, names: list[str]) -> list[str]:
        """The names of this kernel's entries by any compiler, with this process's own first."""
        prefix, own = self.prefixes[-1], self.own_name
        return sorted((name for name in names if name.startswith(prefix) and name.endswith(SUFFIX)), key=own.__ne__)


def read(path: Path, is_trusted: Callable[[os.stat_result], bool] = lambda status: True) -> Code:
    """An entry is a checksum of its name and the rest, then the PTX, a zero byte and the machine code."""
    try:
        with path.open("rb") as file:
            # The file itself is checked, since its folder may have been swapped since that was.
            status, checksum, body = os.fstat(file.fileno()), file.read(DIGEST_BYTES), file.read()
    except OSError as error:
        raise Miss(f"an entry cannot be read ({error.strerror})") from None
    if not is_trusted(status):
        raise Miss("other users can write to an entry")
    if checksum != _checksum(path, body):
        raise Miss("an entry is damaged")
    ptx, cubin = body.split(b"\0", 1)
    if cubin in unloadable:
        raise Miss(unloadable[cubin])
    return ptx.decode(), cubin


def write(path: Path, code: Code) -> None:
    """Aside and then renamed, so that no reader sees a part. Others may read it, if the umask lets them."""
    body, aside = code[0].encode() + b"\0" + code[1], path.with_suffix(f".{secrets.token_hex(8)}{PARTIAL_SUFFIX}")
    try:
        aside.touch(mode=0o644, exist_ok=False)
        aside.write_bytes(_checksum(path, body) + body)
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def is_ours(path: Path) -> bool:
    """Whether it is named as an entry is, or as one that `write` has not finished."""
    return bool(re.fullmatch(r"[0-9a-f]{12}[-\w]*(\.kernel|\.[0-9a-f]{16}\.partial)", path.name))


@functools.cache
def dsl_versions() -> list[list[str]]:
    return [[found.version for found in metadata.distributions(name=name)][:1] for name in DSL_PACKAGES]


def is_dsl_as_installed() -> bool:
    """Whether `own_name` names the DSL that this process runs, which it may not after an upgrade."""
    loaded = sys.modules.get("cutlass")
    return loaded is None or [loaded.__version__] == dsl_versions()[0]


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _checksum(path: Path, body: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + body).digest()
