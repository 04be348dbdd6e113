"""The only door to the DSL. It is imported only for a variant that is neither in memory nor on disk."""

import logging
import os
import re
import tempfile
import threading
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from packaging.version import Version

from rope_kernels.arguments import Parameters
from rope_kernels.checks.errors import DeviceError
from rope_kernels.runtime import cache, entries, prebuilt
from rope_kernels.spec import Gpu, Spec, Tiling

OLDEST_DSL = "4.7.0"
# The SMs of each architecture's most common GPU, for a compile with no device.
USUAL_SM_COUNTS = {80: 108, 86: 84, 89: 142, 90: 132, 100: 148}


@dataclass(frozen=True)
class Artifact:
    """One compiled variant of an op, as `compile` returns it.

    Attributes:
        ptx: The PTX text.
        cubin: The machine code, an ELF image.

    Examples:
        >>> artifact = rk.ActivationForward("silu_and_mul", width=4096).compile("sm_90a")[0]
        >>> ".target sm_90a" in artifact.ptx
        True
    """

    ptx: str = field(repr=False)
    cubin: bytes = field(repr=False)


class NoCompilerError(DeviceError):
    pass


class ArchitectureError(ValueError):
    def __str__(self) -> str:
        return f"arch must be sm_80 or later and known to the DSL, such as 'sm_90a', got {self.args[0]!r}"


class Architecture(NamedTuple):
    name: str
    number: int

    @classmethod
    def named(cls, arch: object) -> "Architecture":
        if not isinstance(arch, str):
            raise TypeError(f"arch must be a string such as 'sm_90a', got {arch!r}")
        match = re.fullmatch(r"sm_(\d+)[af]?", arch)
        if not match or int(match[1]) < 80:
            raise ArchitectureError(arch)
        return cls(arch, int(match[1]))

    @classmethod
    def of_gpu(cls, number: int) -> "Architecture":
        """A GPU looks for its kernels under one name, which from SM90 ends in `a`."""
        return cls.named(f"sm_{number}{'a' if number >= 90 else ''}")

    @property
    def widest_access(self) -> int:
        return 32 if self.number >= 100 else 16

    @property
    def has_pdl(self) -> bool:
        return self.number >= 90

    @property
    def has_fp4(self) -> bool:
        """Whether it has the FP4 conversions, which only the targets with a suffix do."""
        return self.number >= 100 and self.name[-1] in "af"

    def gpu(self, sm_count: int | None = None) -> Gpu:
        return Gpu(sm_count or USUAL_SM_COUNTS.get(self.number, 148), has_wgmma=self.name == "sm_90a")


class Variant(NamedTuple):
    spec: Spec
    tiling: Tiling
    parameters: Parameters
    pdl: bool
    arch: Architecture

    @property
    def layout(self) -> str:
        """The kernel's parameters as a `struct` format: the tokens, the blocks that prefetch, and the records."""
        words = sum(len(record._fields) for _, record in self.parameters)
        return ("I" if self.tiling.max_threads_per_sm else "Q") + "I" + "Q" * words

    @property
    def key(self) -> entries.Key:
        return entries.Key(repr(self), self.arch.name)

    def require_supported(self) -> None:
        if self.spec.needs_fp8() and self.arch.number < 89:
            raise DeviceError(f"FP8 needs sm_89 or later, got {self.arch.name}")
        if self.tiling.cluster > 1 and self.arch.number < 90:
            raise DeviceError(
                f"a projection with a norm or a group this wide needs sm_90 or later, got {self.arch.name}"
            )


# The DSL has no lock of its own before 4.9.
_lock = threading.Lock()
_artifacts: dict[Variant, Artifact] = {}
_compiled_here: set[Variant] = set()


def require_dsl() -> None:
    """Raise unless a usable DSL is installed. It reads metadata alone, since an old DSL fails on import."""
    try:
        installed = metadata.version("nvidia-cutlass-dsl")
    except metadata.PackageNotFoundError as missing:
        raise NoCompilerError(f"the CUDA kernels need {missing.name}, which is not installed") from None
    if Version(installed).release < Version(OLDEST_DSL).release:
        raise DeviceError(
            f"the CUDA kernels need nvidia-cutlass-dsl {OLDEST_DSL} or newer, got {installed}: "
            "upgrade it, or prepare with backend='torch'"
        )


def artifact(variant: Variant, waits: bool = True) -> Artifact:
    """From memory, the prebuilt folder, the cache or the DSL, in that order. `waits` is that of `cache.fetch`."""
    variant.require_supported()
    with _lock:
        if variant not in _artifacts:
            _artifacts[variant] = Artifact(*_find_or_compile(variant, waits))
        return _artifacts[variant]


def prebuild(folder: Path, variant: Variant) -> None:
    """Compile a variant into a prebuilt folder, which has no bound on its size."""
    entries.write(folder / variant.key.own_name, _compile(variant))


def reject(variant: Variant, refused: Artifact, error: Exception) -> bool:
    """Pass over stored code that the driver cannot load. Returns false if this process compiled it itself."""
    with _lock:
        if variant in _compiled_here and _artifacts.get(variant) == refused:
            return False
        if str(error) not in entries.unloadable.values():
            logging.getLogger("rope_kernels").warning(f"A stored kernel is passed over, since {error}")
        entries.unloadable[refused.cubin] = str(error)
        _artifacts.pop(variant, None)
        return True


def _find_or_compile(variant: Variant, waits: bool) -> entries.Code:
    def build() -> entries.Code:
        require_dsl()
        code = _compile(variant)
        _compiled_here.add(variant)
        return code

    # A key knows this package's source alone, so another's kernel could go stale under it.
    if not type(variant.spec).__module__.startswith("rope_kernels."):
        return build()
    key = variant.key
    return prebuilt.find(key) or cache.fetch(key, build, waits)


def _compile(variant: Variant) -> entries.Code:
    try:
        ptx, cubin = _run_dsl(variant)
    except ArchitectureError:
        raise
    except Exception as error:
        raise RuntimeError(
            f"nvidia-cutlass-dsl could not compile a kernel for {variant.arch.name}. Check that its CUDA version suits "
            f"the driver and that the temporary folder has room, or prepare with backend='torch'. It said: {error}"
        ) from error
    declared = "".join(re.findall(r"\.param \.[usb](\d+) \w+_param_\d+", ptx)).replace("32", "I").replace("64", "Q")
    if declared != variant.layout:
        raise RuntimeError(
            f"this nvidia-cutlass-dsl gives a kernel the parameters {declared}, not {variant.layout}: "
            "install a version that the manual lists"
        )
    return ptx, cubin


def _run_dsl(variant: Variant) -> entries.Code:
    from cutlass import Uint64, cute
    from cutlass.base_dsl import Arch

    spec, tiling, parameters, pdl, arch = variant
    if arch.name not in Arch.__members__:
        raise ArchitectureError(arch.name)
    kernel = resolve_name(spec.kernel)(spec, tiling, parameters, pdl, arch.has_fp4)
    name = re.sub(r"\W", "_", f"rk_{kernel.name}_{spec.dtype.name.lower()}", flags=re.ASCII)
    kernel.kernel.set_name_prefix(name, remove_cutlass_symbol=True, keep_mangled_name=False)
    with tempfile.TemporaryDirectory() as folder:
        # The DSL pastes the folder's name between quotes, so it gets a name that needs none.
        handle = os.open(folder, os.O_RDONLY)
        try:
            options = f"--gpu-arch {arch.name} --keep-ptx --keep-cubin --dump-dir /proc/self/fd/{handle}"
            cute.compile(kernel, tuple(Uint64(0) for _ in variant.layout), options=options, no_jit_engine=True)
        finally:
            os.close(handle)
        (ptx,), (cubin,) = Path(folder).glob("*.ptx"), Path(folder).glob("*.cubin")
        return ptx.read_text().rstrip("\0"), cubin.read_bytes()
