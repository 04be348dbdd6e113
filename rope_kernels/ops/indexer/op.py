"""The indexer op's options and tensors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, get_args

import torch
from torch import Tensor

from rope_kernels.checks.options import finite, flag, integer, not_negative, one_of
from rope_kernels.checks.tensors import Heads, TensorSpec, Weight, slots_spec
from rope_kernels.ops.indexer import reference
from rope_kernels.ops.indexer.spec import HEAD_DIM, K_CELL, PREFIX, QUANTIZER, ROW_BYTES, IndexerSpec, KeyScales
from rope_kernels.ops.pages import FP8_STORAGE, WholePages
from rope_kernels.ops.rope.text import TextRotaryForward, text_options
from rope_kernels.runtime.devices import Stream
from rope_kernels.spec import FmaOrder
from rope_kernels.tables.frequencies import Frequencies

MAX_TOPK = 2**20


class IndexerRoPEForward(TextRotaryForward):
    """The prologue of sparse attention's indexer, whose heads have 128 channels.

    It rotates Q, rounds it to `dtype`, and quantizes each head to `FP8(128, power_of_two=True, floor=1e-4)`. The
    head's scale goes into its weight. The options that are not described here are those of `RoPEForward`.

    Args:
        num_heads: Heads of Q.
        rotary_dim: How many channels of a head turn: a multiple of 16.
        rotary_offset: The first of them, a multiple of 8: 0 in DeepSeek V3.2, and 64 in V4.
        weight_scale: A further factor of each weight.
        cache_scales: With one, K gets a LayerNorm, the rotation and the quantizer, and is cached. Its scale is an
            `"fp32"`, or four equal `"ue8m0"` bytes.
        eps: Added to the variance of K.
        topk: The width of `topk_out`. With 0 there is none.
        short_slots: Accept fewer slots than tokens. The tokens past them are padding, and are not cached.

    Raises:
        TypeError: An option is of the wrong kind.
        ValueError: The geometry is impossible.

    Examples:
        >>> indexer = rk.IndexerRoPEForward(num_heads=4, frequencies=rk.Frequencies(), max_positions=4096)
        >>> q, weights = torch.full((1, 4, 128), 896, dtype=torch.bfloat16), torch.ones(1, 4, dtype=torch.bfloat16)
        >>> codes, scaled = torch.empty(1, 4, 128, dtype=torch.float8_e4m3fn), torch.empty(1, 4)
        >>> indexer.prepare("cpu").execute(q, weights, positions=torch.tensor([0]), q_out=codes, weights_out=scaled)
        >>> codes[0, 0, 0].item(), scaled[0, 0].item()
        (448.0, 2.0)
    """

    def __init__(
        self,
        *,
        num_heads: int,
        rotary_dim: int = 64,
        rotary_offset: int = 0,
        interleaved: bool = False,
        weight_scale: float = 1.0,
        cache_scales: KeyScales | None = None,
        eps: float = 1e-6,
        topk: int = 0,
        short_slots: bool = False,
        table_dtype: torch.dtype = torch.float32,
        frequencies: Frequencies | None = None,
        max_positions: int | None = None,
        fma_order: FmaOrder = "cos",
        dtype: torch.dtype = torch.bfloat16,
        alignment: int = 16,
        pdl: bool = True,
    ) -> None:
        integer("rotary_dim", rotary_dim, multiple_of=16)
        integer("rotary_offset", rotary_offset, minimum=0, multiple_of=8)
        super().__init__(**text_options(locals()), num_kv_heads=0, head_dim=HEAD_DIM)
        self._weight_scale = finite("weight_scale", weight_scale)
        self._cache_scales: KeyScales | None = one_of("cache_scales", cache_scales, (None, *get_args(KeyScales)))
        self._eps = not_negative("eps", eps)
        self._topk = integer("topk", topk, minimum=0, maximum=MAX_TOPK)
        self._short_slots = flag("short_slots", short_slots)

    def execute(
        self,
        q: Tensor,
        weights: Tensor,
        k: Tensor | None = None,
        *,
        positions: Tensor,
        q_out: Tensor,
        weights_out: Tensor,
        k_weight: Tensor | None = None,
        k_bias: Tensor | None = None,
        cache: Tensor | None = None,
        slots: Tensor | None = None,
        topk_out: Tensor | None = None,
        cos_sin: Tensor | None = None,
        stream: Stream = None,
    ) -> None:
        """Check the arguments and launch one kernel. Errors are those of `RoPEForward.execute`.

        Args:
            q: `[T, num_heads, 128]` or flat, with any token and head strides.
            weights: `[T, num_heads]` in `dtype`, with any token stride.
            k: With `cache_scales`, `[T, 128]`, with any token stride.
            positions: As in `RoPEForward.execute`. A token at a negative one does not rotate, and is still cached.
            q_out: Like `q`, in float8_e4m3fn.
            weights_out: Like `weights`, in FP32. It gets each weight times its head's scale and `weight_scale`.
            k_weight: With `cache_scales`, the LayerNorm's 128 values in FP32.
            k_bias: Likewise.
            cache: With `cache_scales`, uint8 or float8_e4m3fn `[pages, page_size, 132]` with any page stride. A page
                is one run of bytes: all its rows' codes, and then their scales.
            slots: As in `FusedRoPEForward.execute`. They go with `cache_scales`.
            topk_out: With `topk`, int32 `[T, topk]`. It is filled with -1, for the selection that follows.
            cos_sin: As in `RoPEForward.execute`.
            stream: A `torch.Stream`, a `CUstream` or a handle. By default torch's current stream.
        """
        tensors = {
            "q": q, "weights": weights, "k": k, "positions": positions, "cos_sin": cos_sin, "q_out": q_out,
            "weights_out": weights_out, "k_weight": k_weight, "k_bias": k_bias, "cache": cache, "slots": slots,
            "topk_out": topk_out,
        }  # fmt: skip
        self._execute(tensors, stream)

    def _tensors(self, mode: bool) -> Mapping[str, TensorSpec]:
        return self._own_tensors(self._alignment) | self._positions_and_table()

    def _own_tensors(self, alignment: int) -> dict[str, TensorSpec]:
        """All but the angles, which a latent op that runs this one supplies."""
        spec, dtype, narrowing = self._spec(alignment, False), self._dtype, self._dtype.itemsize
        q, weights = Heads(dtype, self._q_heads, HEAD_DIM, vector=spec.widest_vector), Heads(dtype, 1, self._q_heads)
        code_vector = min(spec.widest_vector, spec.code_access(QUANTIZER))
        affine = Weight(torch.float32, HEAD_DIM, vector=spec.vector(K_CELL))
        of_k = {
            "k": Heads(dtype, 1, HEAD_DIM, vector=spec.vector(K_CELL)),
            "k_weight": affine,
            "k_bias": affine,
            "cache": WholePages(FP8_STORAGE[::-1], ROW_BYTES, vector=4).output(),
            "slots": slots_spec(self._short_slots),
        }
        topk = Heads(torch.int32, 1, self._topk, vector=spec.tiles(spec.tilings()[0]).topk.vector // 4)
        declared = {
            "q": q,
            "q_out": q.output(dtype=torch.float8_e4m3fn, vector=code_vector, narrowing=narrowing),
            "weights": weights,
            "weights_out": weights.output(dtype=torch.float32),
            **{name: each.only_if(self._cache_scales, "cache_scales is None") for name, each in of_k.items()},
            "topk_out": topk.output().only_if(self._topk, "topk is 0"),
        }
        return {name: replace(each, role=PREFIX + name) for name, each in declared.items()}

    def _modes(self) -> tuple[bool, ...]:
        return (False,)

    def _spec(self, access: int, mode: bool) -> IndexerSpec:
        return IndexerSpec(
            **vars(super()._spec(access, False)),
            weight_scale=self._weight_scale,
            cache_scales=self._cache_scales,
            eps=self._eps,
            topk=self._topk,
        )

    def _reference(self, tensors: Any) -> None:
        reference.run(self._spec(self._alignment, False), tensors)
