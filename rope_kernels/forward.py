"""The life cycle that every op shares: construct, prepare, execute."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from typing_extensions import Self

from rope_kernels import compiler, devices
from rope_kernels.checks.call import CheckedCall
from rope_kernels.checks.options import flag, integer, one_of
from rope_kernels.checks.tensors import Operand, TensorChecks
from rope_kernels.compiler import Architecture, Artifact, Variant
from rope_kernels.devices import Backend, Stream
from rope_kernels.dtypes import FLOAT_DTYPES
from rope_kernels.plan import MAX_LAYOUTS, KernelPlan, Kernels, Plan, Tensors, TorchPlan, remember, signature
from rope_kernels.schedule import tilings
from rope_kernels.spec import Spec


class Forward(ABC):
    """The base class of every op. Construct an op with its geometry, `prepare` it once, and `execute` it often.

    An op must outlive the CUDA graphs that captured it and the work that it has queued, since they read its table.

    Args:
        dtype: `torch.bfloat16`, `torch.float16` or `torch.float32`.
        alignment: The widest memory access in bytes: a power of two from the element size to 32. Addresses and
            strides must be multiples of it, or of the narrower access that the geometry allows.
        pdl: Use programmatic dependent launch where the device has it.

    Examples:
        >>> op = rk.ActivationForward("gelu_new", width=8).prepare("cpu")
        >>> isinstance(op, rk.Forward), op.backend, op.table
        (True, 'torch', None)
    """

    # Places in the tuple of tensors that `execute` passes on: each output with the input it may replace, and the table.
    _OUTPUTS: ClassVar[Mapping[int, int | None]]
    _TABLE: ClassVar[int]

    def __init__(self, *, dtype: torch.dtype, alignment: int, pdl: bool) -> None:
        self._dtype = one_of("dtype", dtype, FLOAT_DTYPES)
        alignments = [size for size in (2, 4, 8, 16, 32) if size >= dtype.itemsize]
        self._alignment = one_of("alignment", integer("alignment", alignment), alignments)
        self._pdl = flag("pdl", pdl)
        self._unprepare()

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle keeps the geometry alone, and needs its own `prepare`."""
        return {
            name: value for name, value in vars(self).items() if name not in ("_lock", "_table", "_kernels", "_plans")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._unprepare()

    def _unprepare(self) -> None:
        self._lock = threading.Lock()
        self._device: torch.device | None = None
        self._backend: Backend | None = None
        self._table: torch.Tensor | None = None
        self._kernels: Kernels | None = None
        self._plans: dict[Hashable, Plan] = {}

    @property
    def backend(self) -> Backend | None:
        """`"cute"` or `"torch"`, or `None` before `prepare`."""
        return self._backend

    @property
    def table(self) -> torch.Tensor | None:
        """The table that `prepare` built, or `None`. Ops with equal tables share it, so do not write to it."""
        return self._table

    def prepare(self, device: torch.device | str | int = "cuda", *, backend: Backend | None = None) -> Self:
        """Build the table, then compile and load every variant that `execute` can need. Calling it again is free.

        Args:
            device: Where the op runs. `"cuda"` is the current CUDA device.
            backend: `"cute"` for the kernels, the default on CUDA, or `"torch"` for plain PyTorch, which allocates.

        Returns:
            The op.

        Raises:
            RuntimeError: The device or the DSL is unusable, the table does not fit, a table must be built during a
                graph capture, or the op is prepared for another device or backend. A failed call can be retried.
        """
        target = devices.resolve_device(device)
        chosen = devices.resolve_backend(target, backend)
        with self._lock:
            if self._device is None:
                arch = devices.architecture(target) if chosen == "cute" else None
                table = self._build_table(target)
                self._kernels = self._load(arch, target) if arch else None
                self._table, self._backend, self._device = table, chosen, target
            elif target != self._device or backend not in (None, self._backend):
                raise RuntimeError(
                    f"this op is prepared for {self._device} with backend {self._backend!r}, "
                    f"got {target} with {chosen!r}: construct another op"
                )
        return self

    def compile(self, arch: str) -> Sequence[Artifact]:
        """Compile every variant for an architecture, with or without a GPU. The op's state does not change.

        Args:
            arch: Such as `"sm_90a"` or `"sm_100a"`.

        Raises:
            ValueError: The architecture is unknown, or older than `sm_80`.
            RuntimeError: The DSL is missing or too old, or the architecture lacks FP8 and the op needs it.
        """
        return tuple(map(compiler.artifact, self._variants(Architecture.named(arch))))

    @abstractmethod
    def _spec(self, access: int, in_place: bool) -> Spec:
        """What the kernel computes, with accesses of up to `access` bytes."""

    @abstractmethod
    def _describe(self, checks: TensorChecks, *tensors: Any) -> Sequence[Operand | None]:
        """Check a call's tensors, and describe them in the order of the kernel's arguments."""

    @abstractmethod
    def _reference(self, *tensors: Any) -> None:
        """Run a checked call in plain PyTorch."""

    def _build_table(self, device: torch.device) -> torch.Tensor | None:
        return None

    def _specs(self, arch: Architecture) -> dict[bool, Spec]:
        access = min(self._alignment, arch.widest_access)
        return {in_place: self._spec(access, in_place) for in_place in (False, True)}

    def _variants(self, arch: Architecture) -> list[Variant]:
        specs = dict.fromkeys(self._specs(arch).values())
        return [Variant(spec, tiling, self._pdl and arch.has_pdl, arch) for spec in specs for tiling in tilings(spec)]

    def _load(self, arch: Architecture, device: torch.device) -> Kernels:
        launchers = {(variant.spec, variant.tiling): compiler.launcher(variant) for variant in self._variants(arch)}
        # During a capture these launches would join the graph, so there the first real one loads the code.
        if not devices.is_capturing(device):
            with torch.cuda.device(device):
                # An idle launch does not wait for the kernel before it. This ordinary one does, so later ones are safe.
                torch.zeros(1, device=device)
                for launcher in launchers.values():
                    launcher.launch_idle(devices.current_stream(device.index))
        return Kernels(self._specs(arch), launchers, device)

    def _execute(self, tensors: Tensors, stream: Stream) -> None:
        layout, addresses = signature(tensors)
        plan = self._plans.get(layout)
        if plan is None:
            plan = remember(self._plans, layout, self._plan(tensors), MAX_LAYOUTS)
        plan.run(self, tensors, addresses, stream)

    def _check(self, tensors: Tensors, device: torch.device) -> CheckedCall:
        checks = TensorChecks(device, self._alignment)
        operands = self._describe(checks, *tensors)
        return CheckedCall(checks.tokens, operands, self._OUTPUTS)

    def _plan(self, tensors: Tensors) -> Plan:
        if self._device is None:
            raise RuntimeError(f"this {type(self).__name__} is not prepared: call prepare() before execute()")
        call = self._check(tensors, self._device)
        pinned = {} if self._table is None else {self._TABLE: self._table.data_ptr()}
        if self._kernels is None:
            return TorchPlan(call, self._device, pinned)
        return KernelPlan(call, self._device, pinned, self._kernels)
