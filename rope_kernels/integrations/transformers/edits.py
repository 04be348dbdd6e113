"""Tells whether a tensor has been written in place, in eager code and under torch.compile."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rope_kernels.torch_private import AttrSource, GuardBuilder, comptime, constant_when_traced, install_guard

_traced_answer = [False]


def unedited(x: Tensor) -> Tensor:
    """`x`, or a copy of it, for which `is_edited` is false until the next write."""
    if not is_edited(x):
        return x
    if is_dynamo_compiling():
        return x.clone()
    with torch.inference_mode(False):
        return x.clone().data  # `data` starts a new count


def is_edited(x: Tensor) -> bool:
    """Whether `x` or a view of it may have been written since it was made. An inference tensor counts no writes."""
    if not is_dynamo_compiling():
        return x.is_inference() or x._version != 0
    # Dynamo lets no branch depend on `_version`, so this asks while it traces.
    comptime(_trace_is_edited)
    return bool(_last_answer())


def _trace_is_edited(context: Any) -> None:
    """Writes within the graph show on the fake tensor, and those before it on the graph's real input."""
    x = context.get_local("x")
    _traced_answer[0] = x.as_fake()._version != 0
    if (argument := x.as_proxy().node.meta.get("grapharg")) is None:
        return
    if argument.example.is_inference():
        _traced_answer[0] = True
    else:
        _traced_answer[0] |= argument.example._version != 0
        install_guard(AttrSource(argument.source, "_version").make_guard(GuardBuilder.EQUALS_MATCH))


@constant_when_traced
def _last_answer() -> Any:
    return _traced_answer[0]
