"""Puts a hook around a function of vLLM, or around the kernel of one of its torch ops."""

import pkgutil
import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch

from rope_kernels.integrations.engines.seams import Hook

# A kernel is registered for as long as its library lives.
_libraries: list[torch.library.Library] = []


def wrap(target: str, hook: Hook) -> Callable[[], None]:
    """Check a function's dotted name or an op's whole schema, and return what puts the hook there."""
    if "::" not in target:
        return partial(_wrap_function, target, pkgutil.resolve_name(target), hook)

    from vllm.platforms import current_platform

    namespace, name = target.partition("(")[0].split("::")
    op = getattr(getattr(torch.ops, namespace), name).default
    if op._schema != torch._C.parse_schema(target):
        raise ValueError(f"the schema has changed to {op._schema}")
    key = current_platform.dispatch_key
    return partial(_wrap_kernel, op, key, torch.library.get_kernel(op, key), hook)


def _wrap_function(target: str, theirs: Callable[..., Any], hook: Hook) -> None:
    @wraps(theirs)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(theirs, *args, **kwargs)

    owner, _, name = target.rpartition(".")
    modules = [module for key, module in sys.modules.copy().items() if key.startswith("vllm.") and module]
    importers = [module for module in modules if vars(module).get(name) is theirs]
    for holder in [pkgutil.resolve_name(owner), *importers]:
        setattr(holder, name, wrapper)


def _wrap_kernel(op: Any, key: str, theirs: Any, hook: Hook) -> None:
    """The op keeps its name and schema, so vLLM's graphs and fusion passes stay as they are."""

    def kernel(keys: Any, *args: Any) -> Any:
        return hook(partial(theirs.call_boxed, keys), *args)

    library = torch.library.Library(op.namespace, "IMPL")
    library.impl(op, kernel, key, with_keyset=True, allow_override=True)
    _libraries.append(library)
