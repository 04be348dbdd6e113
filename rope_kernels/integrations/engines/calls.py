"""Our ops, for callers that know a geometry only from their tensors. Each raises one of `REFUSALS` or launches."""

from functools import cache
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

import rope_kernels as rk
from rope_kernels.integrations.engines import settings
from rope_kernels.integrations.engines.fallbacks import Unsupported

Op = TypeVar("Op", bound=rk.Forward)

# The slot of a batch's padding rows, which SGLang keeps clean.
SGLANG_PADDING = {"padding_slot": 0}


def prepared(kind: type[Op], like: Tensor, **options: Any) -> Op:
    """The op with these options, for the dtype and device of `like`. It is kept, as a CUDA graph may capture it."""
    op = _prepare(kind, like.device, like.dtype, **options)
    if isinstance(op, Exception):
        raise type(op)(*op.args)
    return cast(Op, op)


def count_heads(x: Tensor | None, head_dim: int) -> int:
    if x is None:
        return 0
    return x.shape[-2] if x.dim() == 3 else x.shape[-1] // head_dim


def mrope_options(layer: Any) -> dict[str, Any]:
    """Our options for an MRoPE layer, whose attributes have the same names in both engines."""
    if not getattr(layer, "mrope_section", None):
        return {}
    return {"mrope_section": tuple(layer.mrope_section), "mrope_interleaved": bool(layer.mrope_interleaved)}


def rotate(
    positions: Tensor,
    q: Tensor,
    k: Tensor | None,
    q_out: Tensor,
    k_out: Tensor | None,
    head_dim: int,
    table: Tensor,
    is_neox: bool,
    **options: Any,
) -> None:
    if positions.dim() != 1 and "mrope_section" not in options:  # or each length would pass for a new head count
        raise Unsupported(f"positions must have one axis, got {list(positions.shape)}")
    op = prepared(rk.RoPEForward, q, **_geometry(q, k, head_dim, table, is_neox), **options)
    op.execute(q, k, positions=positions, q_out=q_out, k_out=k_out, cos_sin=table)


def fused(q: Tensor, k: Tensor, head_dim: int, table: Tensor | None, is_neox: bool, **options: Any) -> Any:
    """The fused op for these heads. With no table it rotates nothing."""
    return prepared(rk.FusedRoPEForward, q, **_geometry(q, k, head_dim, table, is_neox), **options)


def activate(name: str, x: Tensor, out: Tensor, **options: Any) -> Tensor:
    prepared(rk.ActivationForward, x, name=name, width=out.shape[-1], **options).execute(x, out=out)
    return out


def activate_quantized(
    name: str,
    quantize: rk.Format,
    x: Tensor,
    out: Tensor,
    scales_out: Tensor | None = None,
    *,
    scale: Tensor | None = None,
    counts: Tensor | None = None,
    **options: Any,
) -> None:
    """Run a gated activation that quantizes to FP8."""
    if out.dtype is not torch.float8_e4m3fn:
        raise Unsupported(f"no format has codes of {out.dtype}")
    geometry = {"width": x.shape[-1] // 2, "quantize": quantize, "masked": counts is not None}
    op = prepared(rk.ActivationForward, x, name=name, **geometry, **options)
    op.execute(x, out=out, scales_out=scales_out, scale=scale, counts=counts)


def rotate_patches(q: Tensor, k: Tensor, q_out: Tensor, k_out: Tensor, freqs_cis: Tensor, **options: Any) -> None:
    _, heads, head_dim = q.shape
    op = prepared(rk.VisionRoPEForward, q, num_heads=heads, head_dim=head_dim, **options)
    op.execute(q, k, q_out=q_out, k_out=k_out, freqs_cis=freqs_cis)


def _geometry(q: Tensor, k: Tensor | None, head_dim: int, table: Tensor | None, is_neox: bool) -> dict[str, Any]:
    return {
        "num_heads": count_heads(q, head_dim),
        "num_kv_heads": count_heads(k, head_dim),
        "head_dim": head_dim,
        "rotary_dim": 0 if table is None else table.shape[-1],
        "table_dtype": torch.float32 if table is None else table.dtype,
        "interleaved": not is_neox,
    }


@cache
def _prepare(kind: Any, device: torch.device, dtype: torch.dtype, **options: Any) -> object:
    """The op, or the refusal that every call will get. Any other error may pass, so it is raised and not kept."""
    try:
        op = kind(dtype=dtype, pdl=settings.PDL not in settings.names_in(settings.DISABLE), **options)
    except ValueError as geometry:
        return Unsupported(str(geometry))
    try:
        return op.prepare(device)
    except rk.NotServedError as refusal:
        return refusal.with_traceback(None)
