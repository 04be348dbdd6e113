"""Makes a call cheap without leaving out a check.

The full checks run on a call's first appearance, with symbols for its addresses and for each size or stride that has
been seen to change. Their transcript becomes a plan: a small function that launches any call on which the checks would
take the same path, and declines the rest. It holds no address and no token count, so it costs the same on every call.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import torch

from rope_kernels.checks.symbols import Transcript, concrete
from rope_kernels.checks.views import View, memory_of, require_tensor
from rope_kernels.runtime.devices import Stream
from rope_kernels.spec import Index
from rope_kernels.torch_private import (
    TensorGuards,
    count_dispatch_modes,
    is_in_dual_level,
    is_jit_tracing,
    mark_written,
)

Tensors = Mapping[str, Any]
# Takes the tensors, and the stream or a function's options. Returns whether it served the call.
Plan = Callable[[Tensors, Any], bool]
# For a tensor's name and rank, its sizes and then its strides, each None once it has changed.
Layouts = dict[tuple[str, int], list[int | None]]

MAX_PLANS = 16


class Launch(NamedTuple):
    """A checked call: what launches it, its tokens, its kernel arguments and the tensors that it writes."""

    run: Callable[[Stream, int, tuple[int, ...]], None]
    tokens: Index
    words: tuple[Index, ...]
    written: Sequence[str]

    def now(self, tensors: Tensors, stream: Stream = None) -> None:
        self.run(stream, concrete(self.tokens), concrete(self.words))
        mark_written([tensors[name] for name in self.written])


class Plans:
    """The plans of one op, or of one geometry of a function. A caller tries each of `known`, and then `add`."""

    def __init__(self) -> None:
        self.known: tuple[Plan, ...] = ()
        self._layouts: Layouts = {}
        self._lock = threading.Lock()

    def add(
        self,
        tensors: Tensors,
        check: Callable[[dict[str, View]], Launch | None],
        *,
        stream: Stream = None,
        options: Sequence[object] | None = None,
    ) -> None:
        """Check and launch a call, and keep its plan. A plan takes `options` in place of a stream, if there are any."""
        if is_jit_tracing():
            raise RuntimeError("torch.jit.trace cannot record a kernel's launch: use torch.export or torch.compile")
        reader = _Reader(self._layouts)
        launch = check(reader.views(tensors))
        plan = reader.plan(launch, options)
        with self._lock:
            # Those made before a size changed are for that size alone.
            outdated = any(self._layouts.get(key, layout) != layout for key, layout in reader.layouts.items())
            self._layouts = self._layouts | reader.layouts
            self.known = (plan, *(() if outdated else self.known[: MAX_PLANS - 1]))
        if launch:
            launch.now(tensors, stream)


class _Reader:
    """Makes symbolic views of a call's tensors, and records the lines with which a plan reads the same values."""

    def __init__(self, earlier: Layouts) -> None:
        self.layouts: Layouts = {}
        self._earlier, self._transcript = earlier, Transcript()
        self._variables: dict[str, str] = {}
        self._untracked: set[str] = set()
        self._counts: dict[int, Index] = {}

    def views(self, tensors: Tensors) -> dict[str, View]:
        transcript, firsts, distinct = self._transcript, {}, {}
        for name, tensor in tensors.items():
            if tensor is None:
                transcript.require(f"tensors[{name!r}] is None")
                continue
            first = firsts[name] = next(other for other, earlier in tensors.items() if earlier is tensor)
            if first == name:
                distinct[name] = require_tensor(name, tensor)
                self._variables[name] = transcript.assign(f"tensors[{name!r}]")
                if torch.is_inference_mode_enabled() and tensor.is_inference():  # the guards see to both
                    self._untracked.add(self._variables[name])
            else:
                self._variables[name] = self._variables[first]
                transcript.require(f"tensors[{name!r}] is {self._variables[first]}")
        self._guard(distinct)
        views = {name: self._view(name, tensor) for name, tensor in distinct.items()}
        return {name: views[first]._replace(name=name) for name, first in firsts.items()}

    def plan(self, launch: Launch | None, options: Sequence[object] | None) -> Plan:
        transcript, source_of = self._transcript, self._transcript.source_of
        for place, option in enumerate(options or ()):  # they are equal already, but so are 1 and True
            if isinstance(option, bool):
                transcript.require(f"extra[{place}] is {option}")
            elif not isinstance(option, str | None):
                transcript.require(f"type(extra[{place}]) is {source_of(type(option))}")
        if launch:
            stream, written = "extra" if options is None else "None", {self._variables[name] for name in launch.written}
            transcript.lines.append(
                f"{source_of(launch.run)}({stream}, {source_of(launch.tokens)}, {source_of(launch.words)})"
            )
            if tracked := sorted(written - self._untracked):
                transcript.lines.append(f"{source_of(mark_written)}(({', '.join(tracked)},))")
        source = "\n    ".join(["def plan(tensors, extra):", *transcript.lines, "return True"])
        scope: dict[str, Any] = dict(transcript.objects)
        exec(compile(source, "<rope_kernels plan>", "exec"), scope)
        plan: Plan = scope.pop("plan")
        plan.__doc__ = source
        return plan

    def _guard(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Record one native check of the types, dtypes and devices, and of the sizes and strides that are constant."""
        sizes: list[Any] = []
        strides: list[Any] = []
        for name, tensor in tensors.items():
            now, key = [*tensor.shape, *tensor.stride()], (name, tensor.dim())
            pairs = zip(now, self._earlier.get(key, now), strict=True)
            layout = self.layouts[key] = [value if value == earlier else None for value, earlier in pairs]
            sizes.append(layout[: tensor.dim()])
            strides.append(layout[tensor.dim() :])
        if tensors:
            guards = TensorGuards(*tensors.values(), dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
            variables = ", ".join(self._variables[name] for name in tensors)
            self._transcript.require(f"{self._transcript.source_of(guards.check)}({variables})")
        if any(tensor.requires_grad for tensor in tensors.values()):
            self._transcript.require(f"not {self._transcript.source_of(torch.is_grad_enabled)}()")
        # The guards see neither a tracer's dispatch mode nor a tangent.
        self._transcript.require(f"not {self._transcript.source_of(count_dispatch_modes)}()")
        if not torch.is_inference_mode_enabled():
            self._transcript.require(f"not {self._transcript.source_of(is_in_dual_level)}()")

    def _count(self, elements: str, row: int, value: int) -> Index:
        """The size of a tensor's one changing axis. Tensors that agree on it, as on the tokens, share its symbol."""
        if value in self._counts:
            self._transcript.require(f"{elements} == {self._transcript.source_of(self._counts[value] * row)}")
        else:
            name = self._transcript.assign(f"{elements} // {row}" if row > 1 else elements)
            self._counts[value] = self._transcript.symbol(name, value)
        return self._counts[value]

    def _view(self, name: str, tensor: torch.Tensor) -> View:
        transcript, variable, rank = self._transcript, self._variables[name], tensor.dim()
        layout = self.layouts[name, rank]

        def read(source: str, value: int) -> Index:
            return transcript.symbol(transcript.assign(source), value)

        def read_all(source: str, constants: Sequence[int | None], values: Sequence[int]) -> tuple[Index, ...]:
            whole = transcript.assign(source) if None in constants else ""
            pairs = enumerate(zip(constants, values, strict=True))
            return tuple(read(f"{whole}[{axis}]", value) if known is None else value for axis, (known, value) in pairs)

        sizes = layout[:rank]
        row = prod(size for size in sizes if size is not None)
        if sizes.count(None) == 1 and row:  # cheaper than its shape
            count = self._count(f"{variable}.numel()", row, tensor.numel() // row)
            shape = tuple(count if size is None else size for size in sizes)
        else:
            shape = read_all(f"{variable}.shape", sizes, tensor.shape)
        strides = read_all(f"{variable}.stride()", layout[rank:], tensor.stride())
        address, offset, capacity = memory_of(name, tensor)
        return View.placed(
            name,
            tensor,
            shape,
            strides,
            read(f"{variable}.data_ptr()", address),
            transcript.symbol(f"{variable}.storage_offset()", offset),
            transcript.symbol(f"{variable}.untyped_storage().nbytes()", capacity),
        )
