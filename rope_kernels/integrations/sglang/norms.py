"""The residual add and RMSNorm in CUDA graphs, with the quantizer of the FP8 layer that a model has linked to it."""

from types import MethodType
from typing import Any

import torch
from sglang.srt.layers import layernorm
from sglang.srt.runtime_context import get_lora
from torch import Tensor, nn

from rope_kernels.integrations.engines import norms
from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.engines.gemms import allocate
from rope_kernels.integrations.engines.hooks import HookSet, Swap, inherits
from rope_kernels.integrations.engines.plugin import FUSION
from rope_kernels.integrations.engines.replacement import Replacement
from rope_kernels.integrations.engines.token_limits import timed_gpu
from rope_kernels.integrations.sglang.capture import is_building_graphs
from rope_kernels.integrations.sglang.fp8 import as_input
from rope_kernels.runtime.tracing import is_compiling

# With any of these, the layer does other arithmetic.
OPTIONS = ("cast_x_before_out_mul", "variance_size_override", "override_orig_dtype", "fp32_residual")


def is_residual_norm(hidden_size: int, module: nn.Module) -> bool:
    return isinstance(module, layernorm.RMSNorm) and module.hidden_size == hidden_size


class FusedNorm:
    """Takes the place of one norm's kernel. A hook on the class could not be set aside, and costs eager steps 1%."""

    def __init__(self, device: torch.device, norm: Any) -> None:
        theirs = norm._forward_method or norm._resolve_forward_method()
        if not inherits(norm, layernorm.RMSNorm, "forward_cuda") or theirs != norm.forward_cuda:
            raise Unsupported("it does not run SGLang's CUDA kernel")
        _require_same_arithmetic(norm)
        timed_gpu(device)
        self.norm, norm._forward_method = norm, theirs
        self.set_aside = Replacement(norm, "_forward_method", MethodType(_forward, norm)).set_aside
        self.set_aside(False)

    def describe(self) -> str:
        _require_same_arithmetic(self.norm)
        return "in CUDA graphs, add + norm + any FP8 quantizer in one launch, where that gains"


def add_and_normalize(
    norm: Any, x: Tensor, residual: Tensor, post_residual_addition: Tensor | None = None, quant_linear: Any = None
) -> tuple[Any, Tensor]:
    if post_residual_addition is not None or x.dim() != 2:
        raise Unsupported("it has a second addend or more axes")
    _require_same_arithmetic(norm)
    linear = quant_linear or norm._quant_linear
    fusion = None if linear is None or get_lora().enable_lora else vars(linear).get(FUSION)
    if fusion is None and layernorm._fp8_static_input_scale(linear) is not None:
        raise Unsupported("it quantizes for a layer that we do not serve")
    # A projection takes 16-bit values, and only with those can QKV have its epilogue.
    if fusion is None or fusion.gemm.x_format is None or len(x) <= fusion.max_tokens:
        norms.add_and_normalize(x, residual, norm.weight.data, norm.variance_epsilon)
        return x, residual
    gemm = fusion.gemm
    result, outputs = allocate(x, gemm.columns, gemm.dtype, gemm.x_format, gemm.weights(linear, None).input_scale)
    norms.add_and_normalize(x, residual, norm.weight.data, norm.variance_epsilon, gemm.x_format, **outputs)
    return as_input(result, gemm), residual


_with_residual = Swap(add_and_normalize)


def _forward(norm: Any, x: Tensor, residual: Any = None, *args: Any, **kwargs: Any) -> Any:
    """A norm with no residual is one launch already. Outside a graph, ours would cost the host more."""
    if residual is None or is_compiling() or not is_building_graphs():
        return norm.forward_cuda(x, residual, *args, **kwargs)
    return _with_residual(type(norm).forward_cuda, norm, x, residual, *args, **kwargs)


def _require_same_arithmetic(norm: Any) -> None:
    if any(getattr(norm, option) for option in OPTIONS):
        raise Unsupported("it has other roundings, or normalizes by a part of its row")


# Each norm gets its own hook, when its model has loaded.
HOOKS = HookSet({}, relies_on=["sglang.srt.layers.layernorm.RMSNorm.forward_cuda"])
