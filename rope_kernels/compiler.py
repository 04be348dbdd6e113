"""The only door to the DSL: its version check, the compile lock and the in-process cache."""

import re
import shlex
import tempfile
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from packaging.version import Version

from rope_kernels.arguments import Grid, word_counts
from rope_kernels.spec import ActivationSpec, DType, FusedSpec, Spec
from rope_kernels.tiling import WARP, Tiling

OLDEST_DSL = "4.7.0"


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


class Architecture(NamedTuple):
    name: str
    number: int

    @classmethod
    def named(cls, arch: object) -> "Architecture":
        if not isinstance(arch, str):
            raise TypeError(f"arch must be a string such as 'sm_90a', got {arch!r}")
        require_dsl()
        from cutlass.base_dsl import Arch

        match = re.fullmatch(r"sm_(\d+)[af]?", arch)
        if not match or int(match[1]) < 80 or arch not in Arch.__members__:
            raise ValueError(f"arch must be sm_80 or later and known to the DSL, such as 'sm_90a', got {arch!r}")
        return cls(arch, int(match[1]))

    @property
    def widest_access(self) -> int:
        return 32 if self.number >= 100 else 16

    @property
    def has_pdl(self) -> bool:
        return self.number >= 90


class Variant(NamedTuple):
    spec: Spec
    tiling: Tiling
    pdl: bool
    arch: Architecture


class Launcher(NamedTuple):
    """A compiled kernel. Call it as `launch(pack(addresses), pack(words), stream)`."""

    launch: Callable[[object, object, int], None]
    pack: Callable[[Sequence[int]], object]
    word_counts: Sequence[int]

    def launch_idle(self, stream: int) -> None:
        """Launch one warp on zero tokens, which loads the code and touches no memory."""
        counts = self.word_counts
        self.launch(self.pack([0] * len(counts)), self.pack([*Grid(WARP, 1, 0, 0), *[0] * sum(counts)]), stream)


# The DSL has no lock of its own before 4.9. Entries are never evicted, since a CUDA graph may hold their code.
_lock = threading.Lock()
_launchers: dict[Variant, Launcher] = {}
_artifacts: dict[Variant, Artifact] = {}


def require_dsl() -> None:
    """Raise unless a usable DSL is installed. It reads metadata alone, since an old DSL fails on import."""
    try:
        installed = metadata.version("nvidia-cutlass-dsl")
        metadata.version("apache-tvm-ffi")
    except metadata.PackageNotFoundError as missing:
        raise RuntimeError(f"the CUDA kernels need {missing.name}, which is not installed") from None
    if Version(installed).release < Version(OLDEST_DSL).release:
        raise RuntimeError(
            f"the CUDA kernels need nvidia-cutlass-dsl {OLDEST_DSL} or newer, got {installed}: "
            "upgrade it, or prepare with backend='torch'"
        )


def launcher(variant: Variant) -> Launcher:
    with _lock:
        if variant not in _launchers:
            import tvm_ffi

            compiled, counts = _compile(variant)
            # The FFI's own entry point, without the DSL's Python wrapper around it.
            _launchers[variant] = Launcher(compiled.__tvm_ffi_object__(), tvm_ffi.Array, counts)
        return _launchers[variant]


def artifact(variant: Variant) -> Artifact:
    with _lock:
        if variant not in _artifacts:
            with tempfile.TemporaryDirectory() as folder:
                _compile(variant, f"--keep-ptx --keep-cubin --dump-dir {shlex.quote(folder)}")
                (ptx,), (cubin,) = Path(folder).glob("*.ptx"), Path(folder).glob("*.cubin")
                _artifacts[variant] = Artifact(ptx.read_text().rstrip("\0"), cubin.read_bytes())
        return _artifacts[variant]


def _compile(variant: Variant, options: str = "") -> tuple[Any, list[int]]:
    """The compiled function, and how many words it takes for each tensor."""
    from cutlass import Uint64, cute

    from rope_kernels.kernels.activation import ActivationKernel
    from rope_kernels.kernels.fused import FusedKernel
    from rope_kernels.kernels.launch import Kernel
    from rope_kernels.kernels.rope import RopeKernel

    spec, tiling, pdl, arch = variant
    kernel: Kernel
    if isinstance(spec, ActivationSpec):
        kernel = ActivationKernel(spec, tiling, pdl)
    elif isinstance(spec, FusedSpec):
        if spec.cache_dtype is DType.FP8 and arch.number < 89:
            raise RuntimeError(f"an FP8 cache needs sm_89 or later, got {arch.name}")
        kernel = FusedKernel(spec, tiling, pdl)
    else:
        kernel = RopeKernel(spec, tiling, pdl)
    counts = word_counts(kernel.Arguments)
    compiled = cute.compile(
        kernel,
        tuple(Uint64(0) for _ in counts),
        tuple(Uint64(0) for _ in range(len(Grid._fields) + sum(counts))),
        cute.runtime.make_fake_stream(),
        options=f"--enable-tvm-ffi --gpu-arch {arch.name} {options}",
    )
    return compiled, counts
