"""The SGLang plugin. SGLang calls `register` in each of its processes, and then applies the hooks."""

import pkgutil
from collections.abc import Callable
from functools import partial

from rope_kernels.integrations.engines.seams import Hook, install, switched_on

# Each is a module of this package, with a `SEAM`.
SEAMS = ("prologue", "rope", "mrope", "vision", "activations", "quantizers")

installed: list[str] = []
_registered = False


def register() -> None:
    """Swap in our kernels if `ROPE_KERNELS_PLUGIN=1`. A second call does nothing."""
    global _registered
    if _registered or not switched_on():
        return
    _registered = True
    if install(__name__, ["startup"], _wrap):
        installed.extend(install(__name__, SEAMS, _wrap))


def _wrap(target: str, hook: Hook) -> Callable[[], None]:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    pkgutil.resolve_name(target)  # SGLang would find out later, and only log it
    return partial(HookRegistry.register, target, hook, HookType.AROUND)
