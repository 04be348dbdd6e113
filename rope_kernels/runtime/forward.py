"""The life cycle that every op shares: construct, prepare, execute."""

import inspect
import shlex
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from types import MappingProxyType
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch.compiler import is_dynamo_compiling
from typing_extensions import Self

from rope_kernels.checks.declaration import CheckedCall, Declaration
from rope_kernels.checks.errors import LayoutError
from rope_kernels.checks.options import flag, integer, one_of
from rope_kernels.checks.overlap import require_separate
from rope_kernels.checks.tensors import TensorSpec
from rope_kernels.checks.views import View, views_of
from rope_kernels.dtypes import FLOAT_DTYPES
from rope_kernels.runtime import compiler, devices, tracing
from rope_kernels.runtime.compiler import Architecture, Artifact, Variant
from rope_kernels.runtime.description import describe, name_of, resolve, restore
from rope_kernels.runtime.devices import Backend, Stream
from rope_kernels.runtime.launcher import Launcher
from rope_kernels.runtime.plan import Launch, Plans, Tensors
from rope_kernels.spec import Gpu, Spec, Tiling
from rope_kernels.torch_private import mark_written

Op = TypeVar("Op", bound="Forward")

# The name under which an op that builds a table declares it.
OWN_TABLE = "the op's table"

_PREPARED_STATE = ("_lock", "_table", "_launchers", "_plans", "_target", "_ignored", "_outputs", "_declarations")
_live: "WeakValueDictionary[int, Forward]" = WeakValueDictionary()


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
        >>> isinstance(op, rk.Forward), op.backend, op.table, op.options["width"]
        (True, 'torch', None, 8)
    """

    def __init__(self, *, dtype: torch.dtype, alignment: int, pdl: bool) -> None:
        self._dtype = one_of("dtype", dtype, FLOAT_DTYPES)
        alignments = [size for size in (2, 4, 8, 16, 32) if size >= dtype.itemsize]
        self._alignment = one_of("alignment", integer("alignment", alignment), alignments)
        self._pdl = flag("pdl", pdl)
        self._unprepare()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self._all_options().items())})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle keeps the geometry alone, and needs its own `prepare`."""
        state = {name: value for name, value in vars(self).items() if name not in _PREPARED_STATE}
        return {name: value for name, value in state.items() if not isinstance(value, MappingProxyType)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An option that is newer than the pickle gets its default."""
        vars(self).update(state)
        for name, default in _option_defaults(type(self)).items():
            if name not in self._derived_options():
                vars(self).setdefault(f"_{name}", default)
        self._unprepare()

    def _unprepare(self) -> None:
        self._lock = threading.Lock()
        self._device: torch.device | None = None
        self._backend: Backend | None = None
        self._table: torch.Tensor | None = None
        self._launchers: dict[Any, Launcher] = {}
        self._plans = Plans()
        self._target = ""
        self._ignored: tuple[str, ...] = ()
        self._outputs: tuple[str, ...] = ()
        _live[id(self)] = self

    @cached_property
    def options(self) -> Mapping[str, Any]:
        """Every option, read-only. `type(op)(**op.options)` is the same op, unprepared."""
        return MappingProxyType(self._all_options())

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
                self._prepare(target, chosen)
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
        return tuple(map(compiler.artifact, self._distinct_variants(Architecture.named(arch))))

    def refill_table(self) -> None:
        """Write the table again at its address, after its memory was wiped. An op with no table does nothing.

        Raises:
            RuntimeError: The op is not prepared, a graph is being captured, or the table's memory has been freed.
        """
        self._require_prepared("refill_table")
        if self._table is not None:
            self._refill_table(self._table)

    @abstractmethod
    def _tensors(self, mode: Any) -> Mapping[str, TensorSpec]:
        """The tensors that `execute` passes to `_execute`, in the order of the kernel's arguments."""

    @abstractmethod
    def _spec(self, access: int, mode: Any) -> Spec:
        """What the kernel computes, with accesses of up to `access` bytes."""

    @abstractmethod
    def _reference(self, tensors: Any) -> None:
        """Run a checked call in plain PyTorch. `tensors` has the attributes that the kernel's arguments have."""

    def _spec_on(self, gpu: Gpu, access: int, mode: Any) -> Spec:
        """`_spec`, for an op that fits its kernel to the GPU."""
        return self._spec(access, mode)

    def _all_options(self) -> dict[str, Any]:
        return {**self._options(), "dtype": self._dtype, "alignment": self._alignment, "pdl": self._pdl}

    def _options(self) -> dict[str, Any]:
        """The values of the constructor's options. The op keeps each as `_name`, unless it is a derived one."""
        names, derived = _option_defaults(type(self)), self._derived_options()
        return {name: derived[name] if name in derived else getattr(self, f"_{name}") for name in names}

    def _derived_options(self) -> dict[str, Any]:
        """The values of the options that the op keeps in another shape."""
        return {}

    def _modes(self) -> Sequence[Any]:
        """The kinds of call that each need a kernel of their own, such as in place and not."""
        return (False,)

    def _mode(self, given: Mapping[str, View]) -> Any:
        """A call's mode, if there are several. Its tensors have not been checked yet."""
        raise NotImplementedError

    def _build_table(self, device: torch.device) -> torch.Tensor | None:
        return None

    def _refill_table(self, table: torch.Tensor) -> None:
        raise NotImplementedError

    @cached_property
    def _declarations(self) -> dict[Any, Declaration]:
        return {mode: Declaration(self._tensors(mode)) for mode in self._modes()}

    @property
    def _declaration(self) -> Declaration:
        """Any one mode's declaration, for what all share: the tensors' names and roles, and which are outputs."""
        return next(iter(self._declarations.values()))

    def _check(self, views: Mapping[str, View], device: torch.device) -> tuple[Any, CheckedCall]:
        """The call's mode, and the call checked for all but overlap."""
        mode = self._mode(views) if len(self._declarations) > 1 else next(iter(self._declarations))
        return mode, self._declarations[mode].check(views, device, self._alignment)

    def _variants(self, arch: Architecture, sm_count: int | None = None) -> dict[Any, dict[Tiling, Variant]]:
        variants, pdl = {}, self._pdl and arch.has_pdl
        for mode, declaration in self._declarations.items():
            spec = self._spec_on(arch.gpu(sm_count), min(self._alignment, arch.widest_access), mode)
            parameters = declaration.parameters(spec.unused())
            variants[mode] = {tiling: Variant(spec, tiling, parameters, pdl, arch) for tiling in spec.tilings()}
        return variants

    def _distinct_variants(self, arch: Architecture, sm_count: int | None = None) -> list[Variant]:
        by_mode = self._variants(arch, sm_count).values()
        return list(dict.fromkeys(each for variants in by_mode for each in variants.values()))

    def _prepare(self, device: torch.device, backend: Backend) -> None:
        variants = self._variants(devices.architecture(device), devices.sm_count(device)) if backend == "cute" else {}
        table = self._build_table(device)
        target = tracing.target(_traced, name_of(type(self)), backend, describe(self._all_options()))
        try:
            self._launchers = {mode: Launcher(each, device) for mode, each in variants.items()}
        except compiler.NoCompilerError as error:
            gpu = f"--arch {devices.architecture(device).name} --sms {devices.sm_count(device)}"
            raise compiler.NoCompilerError(
                f"{error}, and none is stored for {self!r}. Where the DSL is installed, this adds it to a folder for "
                f"ROPE_KERNELS_PREBUILT: python -m rope_kernels build {gpu} --out FOLDER "
                f"--op {shlex.quote(describe(self))}"
            ) from None
        self._table, self._backend, self._device = table, backend, device
        # What a traced call reads, as constants.
        self._ignored, self._outputs = tuple(self._declaration.ignored), tuple(self._declaration.outputs)
        self._target = target

    def _require_prepared(self, method: str) -> None:
        if not self._target:
            raise RuntimeError(f"this {type(self).__name__} is not prepared: call prepare() before {method}()")

    def _execute(self, tensors: dict[str, Any], stream: Stream, in_graph: bool = False) -> None:
        for name in self._ignored:
            tensors[name] = None
        # The cheaper test comes first. Under the other tracers no plan takes their tensors.
        if not is_dynamo_compiling():
            if self._table is not None:
                tensors[OWN_TABLE] = self._table
            for plan in self._plans.known:
                if plan(tensors, stream):
                    return
        self._require_prepared("execute")
        if in_graph or not tracing.is_traced():
            self._check_and_run(tensors, stream)
            return
        tensors.pop(OWN_TABLE, None)
        if stream is None:
            tracing.emit(self._target, tensors, self._outputs)
        elif tracing.is_compiling():
            raise ValueError("stream must be None under torch.compile, which chooses the stream")
        else:
            assert self._device is not None
            with devices.on_stream(devices.stream_handle(stream, self._device), self._device):
                tracing.emit(self._target, tensors, self._outputs)

    def _check_and_run(self, tensors: Tensors, stream: Stream) -> None:
        device = self._device
        assert device is not None
        handle = None if stream is None else devices.stream_handle(stream, device)

        def check(views: Mapping[str, View]) -> tuple[Any, CheckedCall]:
            mode, call = self._check(views, device)
            if call.tokens:
                require_separate(views, self._declaration.outputs)
            return mode, call

        if self._launchers:
            self._plans.add(tensors, lambda views: self._launch(*check(views)), stream=stream)
        elif check(views_of(tensors))[1].tokens:
            with devices.on_stream(handle, device):
                self._run_in_torch(tensors)

    def _launch(self, mode: Any, call: CheckedCall) -> Launch:
        for view in call.views.values():
            if view.lazy:  # the torch backend applies the sign
                raise LayoutError(f"{view.name} must not be a lazily negated view: call resolve_neg()")
        launcher, written = self._launchers[mode], filter(call.views.get, self._outputs)
        words = tuple(launcher.words(call.records))
        return Launch(launcher.launch, call.tokens, words, [call.views[name].name for name in written])

    def _run_in_torch(self, tensors: Tensors) -> None:
        if next(iter(tensors.values())).is_meta:
            return
        # Outside inference mode, torch would refuse a write to an inference tensor, after making it.
        with torch.inference_mode():
            self._reference(self._declaration.by_role(tensors))
        mark_written([tensors[name] for name in self._declaration.outputs if tensors.get(name) is not None])


@cache
def _option_defaults(kind: type) -> dict[str, Any]:
    """An op's options and their defaults, from the class that declares its tensors.

    A user's subclass may have a constructor of its own.
    """
    declaring: Any = next(each for each in kind.__mro__ if "_tensors" in vars(each))
    parameters = inspect.signature(declaring).parameters.values()
    return {each.name: each.default for each in parameters if each.kind is not each.VAR_KEYWORD}


def _traced(kind: str, backend: Backend, options: str) -> Callable[[dict[str, Any]], None]:
    """The function that a compiled graph calls. It never frees its op, whose table a CUDA graph may hold."""
    ops: dict[torch.device, Forward] = {}

    def run(tensors: dict[str, Any]) -> None:
        device = next(iter(tensors.values())).device
        if device not in ops:
            wanted = tracing.target(_traced, kind, backend, options), device
            live = next((op for op in list(_live.values()) if (op._target, op._device) == wanted), None)
            ops[device] = live or prepare_outside_pools(resolve(kind)(**restore(options)), device, backend)
            # A graph from an earlier release may name fewer tensors, so newer ones must not share its op's plans.
            ops[device]._target = wanted[0]
        ops[device]._execute(tensors, None, in_graph=True)

    return run


def live_op(key: str | int) -> Forward:
    """The op with this `id`, or one with this `_target`. All those are equal."""
    return _live[key] if isinstance(key, int) else next(op for op in list(_live.values()) if op._target == key)


def prepare_outside_pools(op: Op, device: torch.device, backend: Backend | None = None) -> Op:
    """Prepare on another thread. While a CUDA graph warms up, this one allocates from that graph's pool."""
    if devices.is_capturing(device):  # only this thread can tell, and refuse to build a table
        return op.prepare(device, backend=backend)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(op.prepare, device, backend=backend).result()
