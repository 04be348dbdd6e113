"""What both plugins do: install their hooks once, fuse each model's layers when it has loaded, and report."""

import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn

import rope_kernels as rk
from rope_kernels.integrations.engines import fallbacks, settings, start_check
from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.engines.hooks import HookSet, Swap, Wrap
from rope_kernels.integrations.engines.releases import EngineChanged, Releases
from rope_kernels.integrations.engines.report import Calls, Report, summary

# The attribute of a fused module. Its `describe()` says what runs there now, or raises `Unsupported`.
FUSION = "rope_kernels_fusion"
# The fused modules whose projection no step runs outside a CUDA graph.
graphs_only: WeakSet[nn.Module] = WeakSet()


class Fuser(NamedTuple):
    """A kind of fusion. For a module that `matches`, `fuse` returns its fusion, or raises and changes nothing."""

    matches: Callable[[nn.Module], bool]
    fuse: Callable[[Any], Any]


class Plugin:
    """One engine's plugin. `package` has a module `startup` and one for each of `parts`, each with a `HOOKS`."""

    def __init__(self, package: str, parts: Sequence[str], releases: Releases, wrap: Wrap) -> None:
        self.installed: list[str] = []
        self._package, self._parts, self._releases, self._wrap = package, parts, releases, wrap
        self._registered = False
        self._left: dict[str, str] = {}
        # Each module's name, and why it was left if it was.
        self._modules: WeakKeyDictionary[nn.Module, tuple[str, str | None]] = WeakKeyDictionary()

    def register(self) -> None:
        """Install the hooks if `ROPE_KERNELS_PLUGIN` is `1` or `strict`. A second call does nothing."""
        if self._registered or settings.mode() == "0":
            return
        settings.require_known(settings.DISABLE, [*self._parts, settings.PDL, settings.FINER_INPUTS])
        settings.require_known(settings.ENABLE, ["projections"])
        self._registered = True
        try:
            if settings.mode() not in ("1", "strict"):
                raise ValueError(f"{settings.SWITCH} must be 0, 1 or strict, got {settings.mode()!r}")
            self._releases.require_recent()
            # First, since it checks the platform, and no graph may change unless vLLM's cache can tell it from others.
            self._install(self._hooks("startup"))
        except Exception as error:  # another release of an engine can fail in any way
            self._left["plugin"] = reason(error)
            return fallbacks.unplanned(f"rope_kernels is off: {reason(error)}", error)
        failures: dict[str, str] = {}
        for part in self._parts:
            if part in settings.names_in(settings.DISABLE):
                self._left[part] = f"it is in {settings.DISABLE}"
            else:
                failures |= self._install_part(part)
        self._note(failures)

    def install_late(self, part: str, hooks: HookSet) -> bool:
        """Install hooks of a part that wait for their model to load, and return whether the engine took them all."""
        failures = self._install_each(part, hooks)
        self._note(failures)
        return not failures

    def visit(self, model: nn.Module, fusers: Iterable[Fuser], pinned_by: str | None = None) -> None:
        """Fuse what can be fused.

        Args:
            pinned_by: The setting under which the engine must give its own bits, if one is on.
        """
        fusers, failures = list(fusers), {}
        Swap.suspended = pinned_by is not None
        start_check.passed.clear()
        # A draft model may have the same names as its target.
        prefix = type(model).__name__ if self._modules else ""
        for name, module in model.named_modules(prefix=prefix):
            fuser = next((each for each in fusers if each.matches(module)), None)
            if fuser is None or module in self._modules:
                continue
            try:
                if pinned_by:
                    raise Unsupported(f"{pinned_by} asks for the engine's own bits")
                # The engine compiles nothing for a check.
                with fallbacks.checking(), torch.inference_mode(), torch.compiler.set_stance("force_eager"):
                    setattr(module, FUSION, fuser.fuse(module))
                self._modules[module] = name, None
            except Exception as error:  # a model's own code can fail in any way
                self._modules[module] = name, reason(error)
                if not isinstance(error, Unsupported):
                    failures[name], cause = reason(error), error
        if failures:
            fallbacks.unplanned(f"rope_kernels cannot fuse these layers: {'; '.join(summary(failures))}", cause)

    def log_line(self) -> str:
        report = self.report()
        fused, left = ("; ".join(summary(outcomes)) or "nothing" for outcomes in (report.fused, report.left))
        return f"rope_kernels {rk.__version__}. Fused: {fused}. Left to the engine: {left}."

    def report(self) -> Report:
        """What the plugin does in this process: `fused` and `left` by module name, and `calls` by hook."""
        fused, left = {}, dict(self._left)
        if not self._registered:
            left["plugin"] = f"{settings.SWITCH} is off, or the engine has not loaded its plugins in this process"
        for module, (name, why) in list(self._modules.items()):
            try:
                if why:
                    raise Unsupported(why)
                fused[name] = getattr(module, FUSION).describe() + ", in CUDA graphs only" * (module in graphs_only)
            except Unsupported as refusal:
                left[name] = str(refusal)
        hooks = sorted({*fallbacks.served, *fallbacks.passed_on})
        return Report(fused, left, {name: Calls(fallbacks.served[name], fallbacks.passed_on[name]) for name in hooks})

    def _note(self, failures: dict[str, str]) -> None:
        self._left |= failures
        if failures:
            fallbacks.unplanned(f"rope_kernels cannot install these hooks: {'; '.join(summary(failures))}")

    def _hooks(self, part: str) -> HookSet:
        hooks: HookSet = importlib.import_module(f"{self._package}.{part}").HOOKS
        return hooks

    def _install_part(self, part: str) -> dict[str, str]:
        try:
            whole = self._hooks(part)
        except Exception as error:
            return {part: reason(error)}
        return self._install_each(part, whole)

    def _install_each(self, part: str, whole: HookSet) -> dict[str, str]:
        """Install as many of the hooks as the engine can take, and return why the others cannot be."""
        sets, failures = {part: whole}, {}
        if whole.hooks and not whole.all_or_none:
            sets = {
                name.partition("(")[0]: HookSet({name: hook}, whole.relies_on) for name, hook in whole.hooks.items()
            }
        for name, hooks in sets.items():
            try:
                self._install(hooks)
            except Exception as error:
                failures[name] = reason(error)
        if len(failures) < len(sets) and part not in self.installed:
            self.installed.append(part)
        return failures

    def _install(self, hooks: HookSet) -> None:
        for name in [*hooks.relies_on, *(name for name in hooks.hooks if name in self._releases.fingerprints)]:
            self._releases.require_unchanged(name)
        for apply in [self._wrap(target, hook) for target, hook in hooks.hooks.items()]:
            apply()


def reason(error: Exception) -> str:
    """An error as text for the report. One that we did not raise on purpose keeps its type's name."""
    is_ours = isinstance(error, (EngineChanged, *fallbacks.REFUSALS))
    return str(error) if is_ours else f"{type(error).__name__}: {error}"
