"""Every private API of torch that the package uses. Each is looked up here, so one that has gone gets a clear error."""

import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError) as error:
        raise ImportError(
            f"rope_kernels needs {path.replace(':', '.')}, which torch {torch.__version__} does not have: "
            "upgrade rope_kernels, or install a version of torch that its manual lists"
        ) from error


FunctionalTensor = _find("torch._subclasses.functional_tensor:FunctionalTensor")
TensorGuards = _find("torch._C._dynamo.guards:TensorGuards")
is_alias_of = _find("torch._C:_is_alias_of")
parse_schema = _find("torch._C:parse_schema")
view_base: Callable[[torch.Tensor], torch.Tensor | None] = _find("torch:Tensor._base").__get__

# The public forms of these three cost several times as much. CPU builds of torch lack the last two.
mark_written = _find("torch._C:_increment_version")
current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)

count_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack")
_is_key_included = _find("torch._C:_dispatch_tls_is_dispatch_key_included")
_PRE_DISPATCH = _find("torch._C:DispatchKey.PreDispatch")
# These are read where they are needed, as a call would cost an eager layer too much.
for _path in (
    "torch.autograd.forward_ad:_current_level",
    "torch.nn.modules.module:_global_forward_hooks",
    "torch.nn.modules.module:_global_forward_pre_hooks",
    "torch:Tensor._version",
):
    _find(_path)

# Only the compiler or an integration needs these, and some are slow to import.
_ON_DEMAND = {
    "AOTCompiledArtifact": "torch._inductor.standalone_compile:AOTCompiledArtifact",
    "AttrSource": "torch._dynamo.source:AttrSource",
    "DeviceContext": "torch.utils._device:DeviceContext",
    "GuardBuilder": "torch._dynamo.guards:GuardBuilder",
    "MemoryDep": "torch._inductor.dependencies:MemoryDep",
    "Scheduler": "torch._inductor.scheduler:Scheduler",
    "StorageBox": "torch._inductor.ir:StorageBox",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "are_transforms_active": "torch._C:_are_functorch_transforms_active",
    "comptime": "torch._dynamo.comptime:comptime",
    "decompose_auto_functionalized": "torch._inductor.fx_passes.post_grad:decompose_auto_functionalized",
    "foreach_add": "torch:_foreach_add",
    "function_modes": "torch.overrides:_get_current_function_mode_stack",
    "fusable_weak_dep": "torch._inductor.scheduler:Scheduler.fusable_weak_dep",
    "has_function_modes": "torch._C:_is_torch_function_mode_enabled",
    "inductor_state": "torch._inductor.virtualized:V",
    "install_guard": "torch._dynamo.guards:install_guard",
    "is_jit_tracing": "torch._C:_is_tracing",
    "lowerings": "torch._inductor.lowering:lowerings",
    "make_fallback": "torch._inductor.lowering:make_fallback",
    "mark_buffer_mutated": "torch._inductor.graph:GraphLowering.mark_buffer_mutated",
    "post_grad": "torch._inductor.fx_passes.post_grad",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_map": "torch.utils._pytree:tree_map",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(name)
    return _find(_ON_DEMAND[name])


def is_dispatcher_watched() -> bool:
    """Whether a dispatch mode, such as a tracer, sees this thread's torch ops. It would not see a direct launch."""
    return bool(count_dispatch_modes() or _is_key_included(_PRE_DISPATCH))


def is_in_dual_level() -> bool:
    """Whether any tensor can have a forward-mode tangent."""
    return torch.autograd.forward_ad._current_level >= 0


def constant_when_traced(function: Callable[..., T]) -> Callable[..., T]:
    """`torch.compiler.assume_constant_result`, without importing Dynamo along with this package."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def from_input_symbols(number: Any) -> Any:
    """The same integer. If it is symbolic, a graph computes it from its inputs' sizes and strides alone.

    Otherwise the graph reads it from an intermediate tensor, and Inductor may have given that another layout by then.
    """
    if not isinstance(number, torch.SymInt):
        return number
    interpret = _find("torch.utils._sympy.interp:sympy_interp")
    arithmetic = _find("torch.utils._sympy.reference:PythonReferenceAnalysis")
    expression, shapes = number.node.expr, number.node.shape_env
    symbols = {symbol: shapes.create_symintnode(symbol, hint=None) for symbol in expression.free_symbols}
    return interpret(arithmetic, symbols, expression)
