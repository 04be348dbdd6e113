"""The latent op, for the engines' MLA kernels. As in `calls`, each function raises one of `REFUSALS` or succeeds."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

import rope_kernels as rk
from rope_kernels.integrations.engines.calls import count_heads, prepared
from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.ops.latent.cache import CacheFormat, PackedFormat
from rope_kernels.ops.latent.spec import PACKED_ROTARY_DIM, PACKED_ROWS
from rope_kernels.runtime.devices import is_capturing

STATIC = rk.StaticFP8()


class Served(NamedTuple):
    """The fusion of a layer whose hooks are on the functions that it calls."""

    description: str

    def describe(self) -> str:
        return self.description


def cache_latent(
    latent: Tensor,
    k_pe: Tensor | None,
    pages: Tensor,
    slots: Tensor,
    cache_format: CacheFormat = None,
    *,
    positions: Tensor | None = None,
    table: Tensor | None = None,
    q_pe: Tensor | None = None,
    q_nope: Tensor | None = None,
    q_out: Tensor | None = None,
    q_scale: Tensor | None = None,
    options: Mapping[str, Any] = {},
    **tensors: Tensor | None,
) -> None:
    """With neither `positions` nor a `table`, nothing turns. `options` are the op's that no tensor's shape gives."""
    rotary_dim = _width(k_pe)
    if (positions is None) != (table is None):
        raise Unsupported("positions and a table go together")
    op = latent_op(
        latent,
        num_heads=count_heads(q_pe, rotary_dim),
        latent_dim=latent.shape[-1],
        rotary_dim=rotary_dim,
        nope_dim=_width(q_pe) - rotary_dim if options.get("q_norm") else _width(q_nope),
        q_format=None if q_scale is None else STATIC,
        cache_format=cache_format,
        table_dtype=None if table is None else table.dtype,
        **options,
    )
    op.execute(
        q_pe,
        latent,
        k_pe,
        positions=positions,
        cos_sin=table,
        q_out=q_out,
        cache=pages,
        slots=slots,
        q_nope=q_nope,
        q_scale=q_scale,
        **tensors,
    )


def latent_op(like: Tensor, table_dtype: torch.dtype | None, **options: Any) -> rk.LatentRoPEForward:
    """With no `table_dtype`, nothing turns."""
    options |= {"rotate": False} if table_dtype is None else {"table_dtype": table_dtype}
    return prepared(rk.LatentRoPEForward, like, fma_order="complex", **options)


def unit_scale(device: torch.device) -> Tensor:
    return constant(1.0, (), torch.float32, device)


def zero_k_pe(latent: Tensor) -> Tensor:
    """What a model with no `k_pe` keeps in a row that has room for one."""
    return constant(0.0, (PACKED_ROTARY_DIM,), latent.dtype, latent.device).expand(len(latent), -1)


@cache
def constant(value: float, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """It is kept, as a CUDA graph may capture it, and is ready for every stream on return."""
    if is_capturing(device):  # it would have its value only after a replay
        raise Unsupported("the first call came during the capture of a CUDA graph")
    return torch.full(shape, value, dtype=dtype, device="cpu").to(device)


def pages_of(size: int, pages: Tensor) -> Tensor:
    """The op takes the size of a page from the cache's shape, where the engines' kernels are told it."""
    if pages.dim() != 3 or pages.shape[1] != size:
        raise Unsupported(f"the cache must have pages of {size} rows, got shape {list(pages.shape)}")
    return pages


def v4_pages(size: int, pages: Tensor, cache_format: PackedFormat = "v4") -> Tensor:
    """A packed cache of DeepSeek V4 or V4.1, which may come as the bytes of each page, with padding after them."""
    width = PACKED_ROWS[cache_format].width
    if pages.dim() == 2 and pages.shape[1] >= size * width:
        pages = pages[:, : size * width].unflatten(1, (size, width))
    return pages_of(size, pages)


def v4_parts(x: Tensor) -> tuple[Tensor, Tensor]:
    """The channels of DeepSeek V4's row or Q that stay, and those that turn."""
    start = PACKED_ROWS["v4"].latent_dim
    return x[..., :start], x[..., start:]


def v4_query(q: Tensor, q_out: Tensor, eps: float | None, **options: Any) -> dict[str, Any]:
    """The arguments of `cache_latent` for DeepSeek V4's Q, which with no `eps` has no norm."""
    options["padded_heads"] = q_out.shape[1]
    if eps is not None:
        return {"q_pe": q, "q_out": q_out, "options": options | {"q_norm": True, "eps": eps}}
    q_nope, q_pe = v4_parts(q)
    return {"q_nope": q_nope, "q_pe": q_pe, "q_out": q_out, "options": options}


def _width(x: Tensor | None) -> int:
    return 0 if x is None else x.shape[-1]
