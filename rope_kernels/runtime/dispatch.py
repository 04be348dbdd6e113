"""Runs a one-call function: on a prepared op, or in plain PyTorch where the kernels do not serve the call."""

import sys
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from rope_kernels.checks.errors import AlignmentError, DeviceError, DTypeError, NotServedError
from rope_kernels.checks.overlap import require_separate
from rope_kernels.checks.views import View, require_tensor, views_of
from rope_kernels.dtypes import FLOAT_DTYPES
from rope_kernels.runtime import tracing
from rope_kernels.runtime.description import resolve
from rope_kernels.runtime.forward import Forward
from rope_kernels.runtime.plan import Launch, Plans, Tensors
from rope_kernels.torch_private import constant_when_traced

Bind = Callable[..., "Binding | None"]

KERNEL_DEVICES = ("cuda",)


class Binding(NamedTuple):
    """How a checked call maps to an op.

    Attributes:
        function: The name that a warning gives.
        options: The constructor's arguments, less `alignment`.
        sources: For each of the op's tensors, the function's name for it.
        arrange: Gives one of the function's tensors, or its view, the axes that the op takes.
    """

    function: str
    op: type[Forward]
    options: dict[str, Any]
    sources: Mapping[str, str]
    arrange: Callable[[str, Any], Any] = lambda name, tensor: tensor


class Function:
    """The checks, plans and ops behind one public one-call function.

    Args:
        bind: Takes the tensors' views as attributes, and then the options. It raises every error of the caller's that
            the op's constructor does not, and returns None if there is nothing to do.
        first: A tensor whose last axis tells geometries apart, and does not vary with the tokens.
        outputs: For each output, the inputs that it may be.
        optional: The tensors that may be None.
    """

    def __init__(self, bind: Bind, first: str, outputs: Mapping[str, Sequence[str]], optional: Sequence[str]) -> None:
        self.bind, self.first, self.outputs, self.optional = bind, first, outputs, optional
        self.name = f"{bind.__module__}:{bind.__qualname__}"

    def call(self, tensors: dict[str, Any], options: tuple[Any, ...], in_graph: bool = False) -> None:
        """Run the call, or record it if it is being traced."""
        key = plans = None
        # The cheaper test comes first. Under the other tracers no plan takes their tensors.
        if not is_dynamo_compiling():
            try:
                key = (self, options, tensors[self.first].shape[-1])
                plans = _plans.get(key)
            except (AttributeError, IndexError, RuntimeError, TypeError):  # no tensor or no number: the checks name it
                key = None
            for plan in plans.known if plans else ():
                if plan(tensors, options):
                    return
        if in_graph or not tracing.is_traced():
            self._check_and_run(options, tensors, key, plans or Plans())
        else:
            self.trace(tensors, options)

    def trace(self, tensors: dict[str, Any], options: tuple[Any, ...]) -> None:
        tracing.emit(_target(self.name, *tracing.specialized(options)), tensors, self.outputs)

    def _check_and_run(self, options: Sequence[Any], tensors: Tensors, key: Hashable, plans: Plans) -> None:
        for name, tensor in tensors.items():
            if tensor is not None or name not in self.optional:
                require_tensor(name, tensor)
        bound: list[tuple[Binding, Forward]] = []

        def check(views: dict[str, View]) -> Launch | None:
            binding = self.bind(SimpleNamespace(**dict.fromkeys(tensors) | views), *options)
            if binding is None:
                return None
            bound.append((binding, _reference_op(binding)))
            device = common_device(views)
            require_separate(views, self.outputs)
            return _launch(binding, views, device)

        try:
            if key is not None and tensors[self.first].device.type in KERNEL_DEVICES:
                plans.add(tensors, check, options=options)
                _plans[key] = plans
            elif launch := check(views_of(tensors)):  # no plan can come of it, so it needs no symbols
                launch.now(tensors)
        except NotServedError as reason:
            _run_in_torch(*bound[0], tensors, str(reason))


def function(
    first: str, outputs: Mapping[str, Sequence[str]], optional: Sequence[str] = ()
) -> Callable[[Bind], Function]:
    """A decorator that makes a `Function` of a `bind`, which must be at the top level of its module."""
    return lambda bind: Function(bind, first, outputs, optional)


def new_like(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        require_tensor(name, tensor)
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


# Ops are never evicted, since a CUDA graph may have captured one.
_ops: dict[Hashable, Forward] = {}
_plans: dict[Hashable, Plans] = {}
_warned: set[str] = set()


def _launch(binding: Binding, views: Mapping[str, View], device: torch.device) -> Launch | None:
    """The launch by the op with the widest accesses that these tensors allow, or None with no tokens."""
    if device.type not in KERNEL_DEVICES:
        raise DeviceError(f"the kernels need a CUDA device, got {device}")
    for name, value in binding.options.items():
        if isinstance(value, torch.dtype) and value not in FLOAT_DTYPES:
            raise DTypeError(f"{name} must be one of {', '.join(map(str, FLOAT_DTYPES))}, got {value}")
    arranged = {name: binding.arrange(source, views[source]) for name, source in _sources(binding, views).items()}
    alignment = 16
    while True:
        op = binding.op(**binding.options, alignment=alignment)
        try:
            mode, call = op._check(arranged, device)
            break
        except AlignmentError:
            if (alignment := alignment // 2) < op._dtype.itemsize:
                raise
    if not call.tokens:
        return None
    return _ops.setdefault((binding.op, *op.options.items(), device), op).prepare(device)._launch(mode, call)


def _reference_op(binding: Binding) -> Forward:
    """An op for the torch backend. That follows its tensors' dtypes, so FP32 stands for the op's own."""
    options: dict[str, Any] = {
        name: torch.float32 if type(value) is torch.dtype else value for name, value in binding.options.items()
    }
    return binding.op(**options, alignment=4)


def _sources(binding: Binding, given: Mapping[str, object]) -> dict[str, str]:
    return {name: source for name, source in binding.sources.items() if given.get(source) is not None}


@torch.inference_mode()
def _run_in_torch(binding: Binding, op: Forward, tensors: Tensors, reason: str) -> None:
    first, sources = next(iter(tensors.values())), _sources(binding, tensors)
    if first.device.type not in ("cpu", "meta"):
        _warn_once(binding.function, reason)
    if first.numel():
        arranged = {source: binding.arrange(source, tensors[source]) for source in sources.values()}
        op._run_in_torch({name: arranged[source] for name, source in sources.items()})
        for out in (sources[name] for name in op._declaration.outputs if name in sources):
            if arranged[out].data_ptr() != tensors[out].data_ptr():  # arranging it took a copy
                tensors[out].copy_(arranged[out].view(tensors[out].shape))


def common_device(views: Mapping[str, View]) -> torch.device:
    first, *others = views.values()
    for view in others:
        if view.device != first.device:
            raise ValueError(f"{view.name} must be on {first.device}, as {first.name} is, got {view.device}")
    return first.device


def _warn_once(function: str, reason: str) -> None:
    if function not in _warned:
        _warned.add(function)
        frame, level = sys._getframe(), 1
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(("rope_kernels.", "torch.")):
            frame, level = frame.f_back, level + 1
        warnings.warn(f"rope_kernels.{function} falls back to plain PyTorch, which is slow: {reason}", stacklevel=level)


@constant_when_traced
def _target(name: str, *options: object) -> str:
    return tracing.target(_traced, name, options)


def _traced(name: str, options: tuple[Any, ...]) -> Callable[[dict[str, Any]], None]:
    return partial(resolve(name).call, options=options, in_graph=True)
