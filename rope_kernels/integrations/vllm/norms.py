"""Checks a model's residual norms, and has the torch op that `norm_pass` puts in their place."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.utils.torch_utils import direct_register_custom_op

from rope_kernels.integrations.engines import start_check
from rope_kernels.integrations.engines.fallbacks import Unsupported, served
from rope_kernels.integrations.engines.gemms import GEMMS, allocate
from rope_kernels.integrations.engines.hooks import HookSet, Swap
from rope_kernels.integrations.engines.norms import add_and_normalize, norm_op
from rope_kernels.integrations.engines.token_limits import timed_gpu
from rope_kernels.integrations.vllm.compile_ranges import our_pass
from rope_kernels.integrations.vllm.norm_pass import CHECKED_NORMS, CheckedNorm


@dataclass(frozen=True)
class FusedNorm:
    def describe(self) -> str:
        return "add + norm + any FP8 quantizer in one launch, where a compiled graph gains by it"


def is_residual_norm(config: Any, module: nn.Module) -> bool:
    """In a compiled model. Any other runs vLLM's kernel, which is swapped in CUDA graphs."""
    is_norm = isinstance(module, RMSNorm | GemmaRMSNorm) and our_pass(config) is not None
    return is_norm and module.weight.shape == (config.model_config.get_hidden_size(),)


def fuse(config: Any, layer: Any) -> FusedNorm:
    weight, eps, offset = layer.weight.data, layer.variance_epsilon, float(isinstance(layer, GemmaRMSNorm))
    if not getattr(layer, "has_weight", True) or getattr(layer, "variance_size_override", None):
        raise Unsupported("it has no weight, or normalizes by a part of its row")
    if weight.dtype not in (torch.bfloat16, torch.float16) or weight.device.type != config.device_config.device.type:
        raise Unsupported(f"its weight is {weight.dtype}, on {weight.device.type}")
    timed_gpu(weight.device)
    _require_same_norm(layer, weight, eps, offset)
    CHECKED_NORMS[CheckedNorm(len(weight), eps, offset, weight.dtype)] = None
    return FusedNorm()


@start_check.once_per_kind
def _require_same_norm(layer: Any, weight: Tensor, eps: float, offset: float) -> start_check.Results:
    x, residual = start_check.noise(2, start_check.FEW_TOKENS, len(weight), like=weight)
    ours = norm(x, residual, weight, eps, offset, None, None)
    yield from zip(("norm", "residual"), ours, layer.forward_native(x, residual), strict=True)


def norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    weight_offset: float,
    gemm: str | None,
    input_scale: Tensor | None,
) -> list[Tensor]:
    """The result, its scales if it has any of its own, and the sum if there is one. It quantizes for `gemm`."""
    outputs, quantize, adds = (
        _outputs(x, residual, gemm, input_scale),
        gemm and GEMMS[gemm].x_format,
        residual is not None,
    )
    arithmetic = {"eps": eps, "weight_offset": weight_offset, "residual": adds, "residual_out": adds}
    op = norm_op(x.dtype, x.device, width=x.shape[-1], quantize=quantize, **arithmetic)
    tensors = {"x": x, "residual": residual, **outputs}
    if x.dim() != 2:
        tensors = {name: each if each is None else each.view(-1, each.shape[-1]) for name, each in tensors.items()}
    op.execute(weight=weight, scale=input_scale, **tensors)  # type: ignore[arg-type]
    served["norm"] += 1
    return list(outputs.values())


def _outputs(x: Tensor, residual: Tensor | None, gemm: str | None, input_scale: Tensor | None) -> dict[str, Tensor]:
    if gemm:
        _, outputs = allocate(x.view(-1, x.shape[-1]), x.shape[-1], x.dtype, GEMMS[gemm].x_format, input_scale)
        outputs.pop("scale", None)
    else:
        outputs = {"out": x.new_empty(x.shape)}
    return outputs if residual is None else outputs | {"residual_out": x.new_empty(x.shape)}


def _fake(x: Tensor, residual: Tensor | None, *arguments: Any) -> list[Tensor]:
    return list(_outputs(x, residual, *arguments[-2:]).values())


direct_register_custom_op("rope_kernels_norm", norm, fake_impl=_fake)

SCHEMA = "_C::fused_add_rms_norm(Tensor! input, Tensor! residual, Tensor? weight, float epsilon) -> ()"
HOOKS = HookSet({SCHEMA: Swap(add_and_normalize)})
