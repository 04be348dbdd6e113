"""The residual add and RMSNorm in CUDA graphs, with the quantizer of the FP8 layer that a model has linked to it."""

from collections.abc import Callable
from typing import Any

from sglang.srt.layers import layernorm
from sglang.srt.model_executor.runner_utils.capture_mode import get_is_capture_mode
from sglang.srt.runtime_context import get_lora
from torch import Tensor

from rope_kernels.integrations.engines import norms
from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.engines.gemms import allocate
from rope_kernels.integrations.engines.hooks import HookSet, Swap
from rope_kernels.integrations.engines.plugin import FUSION
from rope_kernels.integrations.sglang.fp8 import as_input

# With any of these, the layer does other arithmetic.
OPTIONS = ("cast_x_before_out_mul", "variance_size_override", "override_orig_dtype", "fp32_residual")


def add_and_normalize(
    norm: Any, x: Tensor, residual: Tensor, post_residual_addition: Tensor | None = None, quant_linear: Any = None
) -> tuple[Any, Tensor]:
    if post_residual_addition is not None or x.dim() != 2 or any(getattr(norm, option) for option in OPTIONS):
        raise Unsupported("it has a second addend, more axes or other roundings")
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


def _forward(theirs: Callable[..., Any], norm: Any, x: Tensor, residual: Any = None, *args: Any, **kwargs: Any) -> Any:
    """A norm with no residual is one launch already. Outside a graph, ours would cost the host more."""
    if residual is None or not get_is_capture_mode():
        return theirs(norm, x, residual, *args, **kwargs)
    return _with_residual(theirs, norm, x, residual, *args, **kwargs)


HOOKS = HookSet({"sglang.srt.layers.layernorm.RMSNorm.forward_cuda": _forward})
