"""The SGLang plugin. SGLang calls `register` in each of its processes, and then applies the hooks."""

import pkgutil
from collections.abc import Callable
from functools import partial

from rope_kernels.integrations.engines.plugin import Plugin
from rope_kernels.integrations.engines.seams import Hook

# Each is a module of this package, with a `SEAM`.
SEAMS = ("prologue", "rope", "mrope", "vision", "activations", "quantizers", "mla_cache", "deepseek_v4")


def _wrap(target: str, hook: Hook) -> Callable[[], None]:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    pkgutil.resolve_name(target)  # SGLang would find out later, and only log it
    return partial(HookRegistry.register, target, hook, HookType.AROUND)


plugin = Plugin(__name__, SEAMS, _wrap)
register = plugin.register
