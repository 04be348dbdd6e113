"""Puts any call that writes tensors into a torch.compile graph, as one launch with no copy.

Inductor miscompiles an op that writes a view: with either form of auto-functionalization it can lose the view's
offset. So `call`, which Dynamo records, turns into `write` while AOTAutograd traces it, and `write` is given the whole
buffers that the outputs are views of, with each view's place as integers.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rope_kernels.checks.views import require_tensor
from rope_kernels.runtime.buffers import BufferViews, graph_value, tracked_base
from rope_kernels.runtime.description import describe, name_of, resolve, restore
from rope_kernels.torch_private import FunctionalTensor, is_dispatcher_watched

NAMESPACE = "rope_kernels"
# Each is an argument of its own, since Inductor copies every tensor of a list if it must copy one.
MAX_BUFFERS = 8
COMPLEX_MARK = "*"
# Compilers key their caches by the graph, and not by this code. Raise it when the same call should compile differently.
REVISION = 2

_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)


def target(factory: Callable[..., Callable[[dict[str, Any]], None]], *arguments: object) -> str:
    """The text by which a graph names what it calls: `factory(*arguments)`, a function of a dict of tensors."""
    return describe((name_of(factory), arguments, REVISION))


def is_compiling() -> bool:
    """`torch.compiler.is_compiling` for this thread alone. Torch's is true for all threads while one compiles."""
    return is_dynamo_compiling() or (torch.compiler.is_compiling() and is_dispatcher_watched())


def is_traced() -> bool:
    """Whether a call must go through the dispatcher, for a compiler or any other tracer to see it."""
    return is_dynamo_compiling() or is_dispatcher_watched()


def specialized(options: Sequence[Any]) -> list[Any]:
    """The options as constants. They choose a kernel, so torch.compile must not make them dynamic."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    numbers = (int, float, torch.SymInt, torch.SymFloat)
    return [guard_scalar(option) if isinstance(option, numbers) else option for option in options]


def emit(called: str, tensors: Mapping[str, Any], outputs: Collection[str]) -> None:
    """Put a call of a `target` in the graph. It will run with grad mode off, so gradients are refused here."""
    given = {name: require_tensor(name, tensor) for name, tensor in tensors.items() if tensor is not None}
    written, read = [name for name in given if name in outputs], [name for name in given if name not in outputs]
    if not written:
        raise TypeError(f"{' or '.join(outputs)} must be a torch.Tensor, got None")
    absent = [name for name in tensors if name not in given]
    getattr(torch.ops, NAMESPACE).call(
        [given[name] for name in written], [given[name] for name in read], " ".join(written + read + absent), called
    )


def define_op(schema: str, run: Callable[..., Any], allocate: Callable[..., Any]) -> None:
    """Define a `torch.ops.rope_kernels` op that writes no argument. `allocate` makes its fake outputs."""
    name, bracket, rest = schema.partition("(")
    torch.library.custom_op(f"{NAMESPACE}::{name}", run, mutates_args=(), schema=bracket + rest).register_fake(allocate)


def define_writer(schema: str, trace: Callable[..., None]) -> None:
    """Define an op that writes its arguments. `trace` must do that through `emit`."""
    define_composite(schema, torch.no_grad()(trace))


def define_composite(schema: str, trace: Callable[..., Any]) -> None:
    """Define an op that a graph replaces by the ops that it calls."""
    _library.impl(_library.define(schema, tags=_TAGS), trace, "CompositeImplicitAutograd")


def _call(outputs: list[Tensor], inputs: list[Tensor], names: str, called: str) -> None:
    if not isinstance(outputs[0], FunctionalTensor):
        _emit_write([], BufferViews(outputs, inputs, []), names, called)
        return
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    # Inductor cannot lower a write that has a complex argument, so that travels as pairs of reals.
    marks = [COMPLEX_MARK * tensor.is_complex() for tensor in (*outputs, *inputs)]
    names = " ".join(name + mark for name, mark in zip_longest(names.split(), marks, fillvalue=""))
    inputs = [torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor for tensor in inputs]
    # A view whose base torch does not record, as after `detach` or a view as another dtype, is written through a copy.
    untracked = {id(out): out for out in outputs if not tracked_base(out).is_base_tensor()}
    copies = {key: out.clone() for key, out in untracked.items()}
    views = BufferViews.of(*([copies.get(id(each), each) for each in group] for group in (outputs, inputs)))
    for buffer in views.buffers:
        # Of two inputs of a graph that share a storage, Inductor would copy one, unless it has just been written.
        if not statically_known_true(graph_value(buffer).storage_offset() == 0):
            _emit_write([buffer], BufferViews([buffer], [], []), "", "")
    _emit_write(views.buffers, views, names, called)
    for key, out in untracked.items():
        out.copy_(copies[key])


def _emit_write(originals: list[Tensor], views: BufferViews, names: str, called: str) -> None:
    if len(views.buffers) > MAX_BUFFERS:
        raise ValueError(f"a traced call writes at most {MAX_BUFFERS} tensors, got {len(views.buffers)}")
    getattr(torch.ops, NAMESPACE).write(originals, views.others, views.places, names, called, *views.buffers)


def _write(
    originals: list[Tensor], others: list[Tensor], places: list[int], names: str, called: str, *written: Tensor | None
) -> None:
    """Run the `write` op. `written` are the `originals`, or copies of those whose old values the graph needs."""
    buffers = [buffer for buffer in written if buffer is not None]
    for buffer, original in zip(buffers, originals, strict=False):
        # Inductor makes such a copy from the wrong place if the original does not start its storage.
        if buffer.data_ptr() != original.data_ptr():
            buffer.copy_(original)
    if called:
        tensors = {}
        for name, tensor in zip_longest(names.split(), BufferViews(buffers, others, places).tensors()):
            tensors[name.rstrip(COMPLEX_MARK)] = torch.view_as_complex(tensor) if COMPLEX_MARK in name else tensor
        _callee(called)(tensors)


def _write_nothing(*_: object) -> None:
    """The fake `write`. It runs before Inductor lowers any graph that holds the op, so it sets Inductor up."""
    from rope_kernels.runtime.inductor import register_writer

    register_writer(getattr(torch.ops, NAMESPACE).write.default)


@functools.cache
def _callee(called: str) -> Any:
    factory, arguments, *_ = restore(called)
    return resolve(factory)(*arguments)


define_composite("call(Tensor(a!)[] outputs, Tensor[] inputs, str names, str called) -> ()", _call)
_BUFFERS = ", ".join(f"Tensor(a{index}!)? buffer{index}=None" for index in range(MAX_BUFFERS))
_library.define(
    f"write(Tensor[] originals, Tensor[] others, SymInt[] places, str names, str called, {_BUFFERS}) -> ()", tags=_TAGS
)
_library.impl("write", _write, "CompositeExplicitAutograd")
_library.impl("write", _write_nothing, "Meta")
