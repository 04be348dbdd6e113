"""The SGLang plugin. SGLang calls `register` in each of its processes, and then applies the hooks."""

from collections.abc import Callable
from functools import partial

from rope_kernels.integrations.engines.fallbacks import PluginError
from rope_kernels.integrations.engines.hooks import Hook
from rope_kernels.integrations.engines.plugin import Plugin
from rope_kernels.integrations.engines.releases import resolve
from rope_kernels.integrations.sglang.releases import RELEASES

# Each is a module of this package, with a `HOOKS`.
PARTS = ("prologue", "projections", "norms", "mrope", "vision", "quantizers", "mla", "mla_cache", "deepseek_v4")


def _wrap(target: str, hook: Hook) -> Callable[[], None]:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    resolve(target)  # SGLang would find out later, and only log it
    return partial(HookRegistry.register, target, hook, HookType.AROUND)


plugin = Plugin(__name__, PARTS, RELEASES, _wrap)
report = plugin.report


def register() -> None:
    """Install the hooks if `ROPE_KERNELS_PLUGIN` is `1` or `strict`. A second call does nothing."""
    try:
        plugin.register()
    except (PluginError, ValueError) as error:
        raise SystemExit(str(error)) from error  # SGLang logs any other exception of a plugin, and goes on
