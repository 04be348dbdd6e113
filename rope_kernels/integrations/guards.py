"""The rule of every integration: the model's own, current code runs whenever anything could see the difference.

A kernel stands in for code that was checked once. These tests say, for each call, whether it still may. They run in
eager layers, so they are cheap, and torch.compile traces them into guards that add nothing to a graph.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as torch_module

from rope_kernels.integrations.dependencies import Dependencies, comparable, dependencies_of, settings_of
from rope_kernels.torch_private import (
    DeviceContext,
    are_transforms_active,
    constant_when_traced,
    count_dispatch_modes,
    function_modes,
    has_function_modes,
    is_in_dual_level,
    is_jit_tracing,
)


def is_inference(module: nn.Module, device: torch.device) -> bool:
    """Whether a call is in eval mode, with no gradients and no autocast."""
    return not (module.training or torch.is_grad_enabled() or torch.is_autocast_enabled(device.type))


def is_intercepted() -> bool:
    """Whether a mode, a transform or a tracer other than Dynamo expects to see each of torch's operations."""
    if is_in_dual_level() or _is_transformed():
        return True
    if not is_dynamo_compiling() and (count_dispatch_modes() or is_jit_tracing()):
        return True
    if not has_function_modes():
        return False
    # A default device is a mode too, but it only places new tensors.
    return any(type(mode) is not DeviceContext for mode in function_modes())


@constant_when_traced
def _is_transformed() -> Any:
    """Whether a `torch.func` transform is active. Dynamo guards on that itself, and would put the call in its graph."""
    return are_transforms_active()


def is_plain(x: Any) -> bool:
    """Whether `x` is a tensor of no subclass, so that its memory holds its values and it overrides no operation."""
    return type(x) is Tensor or type(x) is nn.Parameter


def is_hooked(module: nn.Module) -> bool:
    """Whether a call of this module runs more than its class's `forward`."""
    has_global_hook = torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks
    return bool(has_global_hook or module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__)


class CheckedParts:
    """The parts of an engine's layer that a launch stands for, as the plugin found them."""

    def __init__(self, layer: nn.Module, *names: str) -> None:
        self._parts: list[tuple[nn.Module, str, nn.Module, Any]] = []
        for name in names:
            if (part := layer._modules.get(name)) is not None:
                self.add(layer, name, part)

    def add(self, owner: nn.Module, name: str, part: nn.Module) -> None:
        self._parts.append((owner, name, part, vars(part).get("quant_method")))
        if (inner := part._modules.get("act")) is not None:  # an activation in a wrapper
            self.add(part, "act", inner)

    def change(self) -> str | None:
        """Why the parts themselves must run now, if they must."""
        # `is_hooked`, written out: an engine's eager steps are host-bound, and a call for each part would show.
        if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
            return "every module has a forward hook"
        for owner, name, part, quant_method in self._parts:
            if owner._modules.get(name) is not part or part.__dict__.get("quant_method") is not quant_method:
                return f"its {name} has been replaced"
            if part._forward_hooks or part._forward_pre_hooks or "forward" in part.__dict__:
                return f"its {name} has a hook"
        return None


@dataclass(frozen=True)
class CheckedModule:
    """The class, code and settings of a module that a kernel stands in for, as they were checked.

    It holds no module, so that equal layers share one, and with it a compiled graph.
    """

    checked_class: type[nn.Module]
    code: Dependencies
    settings: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, module: nn.Module) -> "CheckedModule":
        code = dependencies_of(type(module), "forward")
        return cls(type(module), code, settings_of(module, code.names))

    def matches(self, module: Any) -> bool:
        """Whether a call of `module` would run the checked code, and nothing else."""
        if type(module) is not self.checked_class or is_hooked(module):
            return False
        for name, value in self.settings:
            if comparable(getattr(module, name, None)) != value:
                return False
        return self.code.are_unchanged()
