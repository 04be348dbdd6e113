"""Puts a hook around a function of vLLM, or around the kernel of one of its torch ops."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import torch

from rope_kernels.integrations.engines.fallbacks import Unsupported, fall_back
from rope_kernels.integrations.engines.hooks import Hook
from rope_kernels.integrations.engines.releases import EngineChanged, resolve
from rope_kernels.torch_private import parse_schema

# Each op with its dispatch key and our kernel.
_kernels: list[tuple[Any, str, Callable[..., Any]]] = []
_is_swapped = False


def wrap(target: str, hook: Hook) -> Callable[[], None]:
    """Check a function's dotted name or an op's schema, and return what puts the hook there."""
    if "::" not in target:
        return partial(_wrap_function, target, resolve(target), hook)

    from vllm.platforms import current_platform

    namespace, name = target.partition("(")[0].split("::")
    op, key = getattr(getattr(torch.ops, namespace), name).default, current_platform.dispatch_key
    known = parse_schema(target)
    _require_compatible(op._schema, known)
    return partial(_kernels.append, (op, key, partial(_kernel, op, known, torch.library.get_kernel(op, key), hook)))


@contextmanager
def swapped_kernels() -> Iterator[None]:
    """Give the ops our kernels, for as long as CUDA graphs are captured.

    Outside a graph, the trip through Python would cost the host more than a kernel saves the GPU. An op keeps its
    name and schema, so vLLM's compiled graphs and fusion passes stay as they are.
    """
    global _is_swapped
    libraries = {op.namespace: torch.library.Library(op.namespace, "IMPL") for op, _, _ in _kernels}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for op, key, kernel in _kernels:
                libraries[op.namespace].impl(op, kernel, key, with_keyset=True, allow_override=True)
        _is_swapped = True
        yield
    finally:
        _is_swapped = False
        for library in libraries.values():
            library._destroy()


def are_kernels_swapped() -> bool:
    """Whether vLLM is warming up or capturing CUDA graphs, for a function that gains only there."""
    return _is_swapped


def _wrap_function(target: str, theirs: Callable[..., Any], hook: Hook) -> None:
    @wraps(theirs)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(theirs, *args, **kwargs)

    owner, _, name = target.rpartition(".")
    modules = [module for key, module in sys.modules.copy().items() if key.startswith("vllm.") and module]
    importers = [module for module in modules if vars(module).get(name) is theirs]
    for holder in [resolve(owner), *importers]:
        setattr(holder, name, wrapper)


def _require_compatible(schema: Any, known: Any) -> None:
    """Raise unless the schema has the known arguments. They may have moved, and new ones need defaults."""

    def described(argument: Any) -> tuple[Any, ...]:
        kind = argument.type.getElementType() if isinstance(argument.type, torch.OptionalType) else argument.type
        return str(kind), argument.is_write, argument.default_value

    now, then = ({argument.name: argument for argument in each.arguments} for each in (schema, known))
    kept = all(name in now and described(now[name]) == described(argument) for name, argument in then.items())
    added = [argument for name, argument in now.items() if name not in then]
    returns_alike = [*map(described, schema.returns)] == [*map(described, known.returns)]
    if not (kept and returns_alike and all(argument.has_default_value() for argument in added)):
        raise EngineChanged(f"the schema has changed to {schema}")


def _kernel(op: Any, known: Any, theirs: Any, hook: Hook, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An op's kernel that calls the hook with the known arguments. A call that uses a newer one stays vLLM's."""

    def original(*_: Any) -> Any:
        return theirs.call_boxed(keys, *args, **kwargs)

    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
    values = [given.pop(argument.name) for argument in known.arguments]
    if newer := [name for name, value in given.items() if isinstance(value, torch.Tensor) or value != defaults[name]]:
        fall_back(op._opname, Unsupported(f"it sets {', '.join(newer)}, which we do not know"))
        return original()
    return hook(original, *values)
