"""The `torch.library` ops that stand for the one-call functions under torch.compile. Eager calls skip them."""

from collections.abc import Callable
from typing import Any

import torch

from rope_kernels.checks.tensors import require_tensor

NAMESPACE = "rope_kernels"


def register(name: str, schema: str, run: Callable[..., Any], allocate: Callable[..., Any] = lambda *_: None) -> None:
    """`allocate` makes the outputs that `run` would return, which is all that tracing needs."""
    arguments = torch._C.parse_schema(name + schema).arguments
    mutated = [argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write]
    torch.library.custom_op(f"{NAMESPACE}::{name}", run, mutates_args=mutated, schema=schema).register_fake(allocate)


def trace(name: str, *arguments: object) -> Any:
    """Put an op in the graph. It will run with grad mode off, so its check for gradients happens here."""
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            require_tensor(f"an argument of {name}", argument)
    return getattr(getattr(torch.ops, NAMESPACE), name)(*arguments)
