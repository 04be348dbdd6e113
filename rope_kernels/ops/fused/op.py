"""The fused op's options and tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from typing_extensions import Self

from rope_kernels.checks.options import finite, flag, integer, not_negative, one_of
from rope_kernels.checks.tensors import Pages, Scale, Scales, TensorSpec, Weight, checked_padding_slot, slots_spec
from rope_kernels.configs import ConfigSource, fused_options
from rope_kernels.dtypes import FLOAT_DTYPES, FP8_DTYPES, STORAGE_TYPES
from rope_kernels.ops.fused import reference
from rope_kernels.ops.fused.spec import FusedSpec
from rope_kernels.ops.rope.text import TextRotaryForward, text_options
from rope_kernels.runtime.devices import Stream
from rope_kernels.spec import FmaOrder, Norm
from rope_kernels.tables.frequencies import Frequencies

# A thread keeps its share of a normalized head in registers.
MAX_NORMED_HEAD_DIM = 1024


class FusedRoPEForward(TextRotaryForward):
    """Normalizes each Q and K head, rotates it, and writes K and V to a paged cache, reading each input once.

    The norm is `x * rsqrt(mean(x²) + eps) * (weight + weight_offset)`. It and the rotation are FP32, with one
    rounding at the end. The options that are not described here are those of `RoPEForward`.

    Args:
        rotary_dim: As in `RoPEForward`, or 0 for a layer without RoPE, which ignores its positions and table.
        qk_norm: Apply RMSNorm to Q and K. Without it, the results have the bits of `RoPEForward`.
        norm_weights: The norm of Q and K has weights.
        v_norm: Also normalize V, with no weight, on its way to the cache.
        eps: Added to the mean square.
        weight_offset: Added to each weight: 1 for Gemma-3, Qwen3.5 and MiniMax M3.
        weight_dtype: That of the norm's weights: FP32, BF16 or FP16. By default `dtype`.
        cache_dtype: `None` for no cache write, else `dtype`, `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        v_head_dim: Channels in a head of V, if it has fewer than K.
        v_multiplier: Multiplies V, after any norm and with a rounding of its own, as MiMo V2 does.
        v_out: `execute` takes a tensor for V too. Without this or a cache, V is not read and has no options.
        q_gate: Each head of Q is followed by its gate, as in Qwen3.5. The gates are copied to `gate_out`.
        short_slots: Accept fewer slots than tokens. The tokens past them are padding, and are not cached.
        padding_slot: A token with this slot is not cached, like one with a negative slot. SGLang's is 0.
        q_dtype: That of `q_out`: `dtype`, the default, or `torch.float8_e4m3fn`.
        per_head_scales: An FP8 scale may have a value for each head.
        spare_scales: Accept and ignore the scale of a tensor that is not FP8, as an engine passes it.

    Raises:
        TypeError: An option is of the wrong kind.
        ValueError: The geometry is impossible, or the options contradict each other.

    Examples:
        >>> fused = rk.FusedRoPEForward(
        ...     num_heads=32, num_kv_heads=8, head_dim=128, cache_dtype=torch.bfloat16,
        ...     frequencies=rk.Frequencies(1e6), max_positions=4096,
        ... ).prepare("cpu")
        >>> q, k, v = torch.randn(4, 48, 128, dtype=torch.bfloat16).split([32, 8, 8], dim=1)
        >>> q_weight, k_weight = torch.ones(2, 128, dtype=torch.bfloat16)
        >>> k_cache, v_cache = torch.zeros(2, 10, 16, 8, 128, dtype=torch.bfloat16)
        >>> fused.execute(
        ...     q, k, v, positions=torch.arange(4), q_out=q, q_weight=q_weight, k_weight=k_weight,
        ...     k_cache=k_cache, v_cache=v_cache, slots=torch.tensor([16, 17, 18, -1]),
        ... )
        >>> torch.equal(v_cache[1, :3], v[:3])
        True
    """

    _NARROWEST_ROTARY_DIM = 0

    def __init__(
        self,
        *,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        rotary_dim: int | None = None,
        rotary_offset: int = 0,
        interleaved: bool = False,
        table_dtype: torch.dtype = torch.float32,
        mrope_section: Sequence[int] | None = None,
        mrope_interleaved: bool = False,
        frequencies: Frequencies | None = None,
        max_positions: int | None = None,
        inverse: bool = False,
        fma_order: FmaOrder = "cos",
        qk_norm: bool = True,
        norm_weights: bool = True,
        v_norm: bool = False,
        eps: float = 1e-6,
        weight_offset: float = 0.0,
        weight_dtype: torch.dtype | None = None,
        cache_dtype: torch.dtype | None = None,
        v_head_dim: int | None = None,
        v_multiplier: float = 1.0,
        v_out: bool = False,
        q_gate: bool = False,
        short_slots: bool = False,
        padding_slot: int | None = None,
        q_dtype: torch.dtype | None = None,
        per_head_scales: bool = False,
        spare_scales: bool = False,
        dtype: torch.dtype = torch.bfloat16,
        alignment: int = 16,
        pdl: bool = True,
    ) -> None:
        super().__init__(**text_options(locals()))
        weighted = flag("qk_norm", qk_norm) & flag("norm_weights", norm_weights)
        self._norm = Norm(
            qk_norm, flag("v_norm", v_norm), weighted, not_negative("eps", eps), finite("weight_offset", weight_offset)
        )
        self._cache_dtype = one_of("cache_dtype", cache_dtype, (None, dtype, *FP8_DTYPES))
        self._weight_dtype = one_of("weight_dtype", weight_dtype, (None, *FLOAT_DTYPES))
        self._q_dtype = one_of("q_dtype", q_dtype, (None, dtype, torch.float8_e4m3fn))
        self._v_head_dim = None if v_head_dim is None else integer("v_head_dim", v_head_dim, maximum=head_dim)
        self._short_slots = flag("short_slots", short_slots)
        self._padding_slot = checked_padding_slot(padding_slot)
        self._per_head_scales = flag("per_head_scales", per_head_scales)
        self._spare_scales = flag("spare_scales", spare_scales)
        self._v_multiplier = finite("v_multiplier", v_multiplier)
        self._v_out, self._q_gate = flag("v_out", v_out), flag("q_gate", q_gate)
        is_narrow = self._v_head_dim not in (None, self._rotation.head_dim)
        for name, is_set in {"v_norm=True": v_norm, "v_head_dim": is_narrow, "v_multiplier": v_multiplier != 1}.items():
            if is_set and cache_dtype is None and not v_out:
                raise ValueError(f"{name} needs a cache_dtype or v_out, since V is written nowhere else, got neither")
        if padding_slot is not None and cache_dtype is None:
            raise ValueError("padding_slot needs a cache_dtype, since only a cache has slots, got None")
        if (cache_dtype is not None or v_out) and not self._k_heads:
            raise ValueError(f"{'v_out' if v_out else 'a cache'} needs num_kv_heads of at least 1, got 0")
        if (qk_norm or v_norm) and self._rotation.head_dim > MAX_NORMED_HEAD_DIM:
            raise ValueError(
                f"head_dim must be at most {MAX_NORMED_HEAD_DIM} with a norm, got {self._rotation.head_dim}"
            )

    @classmethod
    def from_config(
        cls, config: ConfigSource, *, layer_type: str | None = None, tp_size: int = 1, **overrides: Any
    ) -> Self:
        """Construct the op, with the model's norm. The arguments are those of `RoPEForward.from_config`."""
        return cls(**fused_options(config, layer_type, overrides, tp_size))

    def execute(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None = None,
        v: torch.Tensor | None = None,
        *,
        positions: torch.Tensor | None = None,
        q_out: torch.Tensor,
        k_out: torch.Tensor | None = None,
        v_out: torch.Tensor | None = None,
        gate_out: torch.Tensor | None = None,
        q_weight: torch.Tensor | None = None,
        k_weight: torch.Tensor | None = None,
        k_cache: torch.Tensor | None = None,
        v_cache: torch.Tensor | None = None,
        slots: torch.Tensor | None = None,
        k_scale: torch.Tensor | None = None,
        v_scale: torch.Tensor | None = None,
        q_scale: torch.Tensor | None = None,
        cos_sin: torch.Tensor | None = None,
        stream: Stream = None,
    ) -> None:
        """Check the arguments and launch one kernel. Errors are those of `RoPEForward.execute`.

        Args:
            q: `[T, num_heads, head_dim]` or `[T, num_heads * head_dim]`, with any token and head strides. With
                `q_gate` it has twice the heads, and every second one is a gate.
            k: Likewise with `num_kv_heads`.
            v: With a cache or `v_out`, shaped like `k` but with `v_head_dim`.
            positions: As in `RoPEForward.execute`. A padding row is still normalized, and cached if its slot is valid.
            q_out: In `q_dtype`: exactly `q`, or a tensor that shares no element with any other argument. With
                `q_gate` it has `num_heads` heads, and so cannot be `q`.
            k_out: Likewise for `k`. With a cache, `None` sends K to the cache alone.
            v_out: With that option, likewise for `v`.
            gate_out: With `q_gate`, a separate tensor in `dtype`, shaped like `q_out`.
            q_weight: With a weighted norm, `[head_dim]` in `weight_dtype`.
            k_weight: Likewise.
            k_cache: With a cache, `[pages, page_size, num_kv_heads, head_dim]` in `cache_dtype`, with any strides on
                the first three axes. A permuted view gives the head-major layout. An FP8 cache may be held as uint8.
            v_cache: Likewise, with `v_head_dim`.
            slots: With a cache, int32 or int64 `[T]`: page `slot // page_size`, row `slot % page_size`. One that is
                negative, past the cache or `padding_slot` writes nothing. Tokens that share a slot leave a mix of
                their values.
            k_scale: With an FP8 cache, an FP32 tensor on the device, of one element or with `per_head_scales` also
                `[num_kv_heads]`. The cache holds K divided by it. The host cannot check that it is 0 or lies between
                1e-20 and 1e20, and for any other value the bytes written are undefined.
            v_scale: Likewise for V.
            q_scale: Likewise for an FP8 Q. With `per_head_scales` it may be `[num_heads]` or `[num_kv_heads]`.
            cos_sin: As in `RoPEForward.execute`.
            stream: A `torch.Stream`, a `CUstream` or a handle. By default torch's current stream.
        """
        tensors = {
            "q": q, "k": k, "v": v, "positions": positions, "cos_sin": cos_sin, "q_out": q_out, "k_out": k_out,
            "q_weight": q_weight, "k_weight": k_weight, "k_cache": k_cache, "v_cache": v_cache, "slots": slots,
            "k_scale": k_scale, "v_scale": v_scale, "q_scale": q_scale, "v_out": v_out, "gate_out": gate_out,
        }  # fmt: skip
        self._execute(tensors, stream)

    def _derived_options(self) -> dict[str, Any]:
        norm = self._norm
        flags = {"qk_norm": norm.of_qk, "norm_weights": norm.weighted or not norm.of_qk, "v_norm": norm.of_v}
        return super()._derived_options() | vars(norm) | flags

    def _tensors(self, mode: bool) -> Mapping[str, TensorSpec]:
        spec, cache_dtype = self._spec(self._alignment, False), self._cache_dtype or self._dtype
        vector, head_dim, cached = (
            spec.widest_vector,
            self._rotation.head_dim,
            (spec.cache_dtype, "cache_dtype is None"),
        )
        q, k = self._heads(self._q_heads), self._heads(self._k_heads)
        weight = Weight(self._weight_dtype or self._dtype, head_dim, vector=vector, option="weight_dtype")
        weight = weight.only_if(self._norm.weighted, "qk_norm or norm_weights is False")
        cache_dtypes = (cache_dtype, torch.uint8) if spec.quantizes_cache else cache_dtype
        cache = Pages(cache_dtypes, self._k_heads, head_dim, vector=vector, option="cache_dtype").only_if(*cached)
        v = replace(k, head_dim=spec.v_head_dim, hint="For a narrower V, set v_head_dim.")
        return {
            "q": self._heads(spec.heads[0], hint="Each gate counts as a head." * self._q_gate),
            "q_out": q.output(*["q"] * (not self._q_gate), dtype=self._q_dtype or self._dtype, option="q_dtype"),
            "k": k,
            "k_out": k.output("k", optional=bool(spec.cache_dtype)),
            **self._positions_and_table(),
            "v": v.only_if(spec.reads_v, "cache_dtype is None and the option v_out is False"),
            "q_weight": weight,
            "k_weight": weight.only_if(self._k_heads, "num_kv_heads is 0"),
            "k_cache": cache.output(),
            "v_cache": cache.output(head_dim=spec.v_head_dim),
            "slots": slots_spec(self._short_slots).only_if(*cached),
            "k_scale": self._scale(spec.quantizes_cache, "the cache", self._k_heads),
            "v_scale": self._scale(spec.quantizes_cache, "the cache", self._k_heads),
            "q_scale": self._scale(spec.quantizes_q, "q_dtype", self._q_heads),
            "v_out": v.output("v").only_if(self._v_out, "the option v_out is False"),
            "gate_out": q.output().only_if(self._q_gate, "q_gate is False"),
        }

    def _scale(self, needed: bool, owner: str, heads: int) -> TensorSpec:
        counts = tuple(count for count in (self._k_heads, heads) if count and heads % count == 0)
        declared = Scales(counts=counts) if self._per_head_scales else Scale(hint="For more, set per_head_scales=True.")
        if self._spare_scales and not needed:
            return replace(declared, ignored=True)
        return declared.only_if(needed, f"{owner} is not FP8 and spare_scales is False")

    def _modes(self) -> tuple[bool, ...]:
        """One kernel serves in place and not, and skips what is unchanged."""
        return (False,)

    def _spec(self, access: int, mode: bool) -> FusedSpec:
        quantizes = {self._cache_dtype, self._q_dtype} & {*FP8_DTYPES}
        return FusedSpec(
            **vars(super()._spec(access, False)),
            norm=self._norm,
            weight_dtype=STORAGE_TYPES[self._weight_dtype or self._dtype],
            q_dtype=STORAGE_TYPES[self._q_dtype or self._dtype],
            cache_dtype=STORAGE_TYPES[self._cache_dtype] if self._cache_dtype else None,
            v_head_dim=self._v_head_dim or self._rotation.head_dim,
            per_head_scales=self._per_head_scales and bool(quantizes),
            padding_slot=self._padding_slot,
            q_gate=self._q_gate,
            v_multiplier=self._v_multiplier,
            v_out=self._v_out,
        )

    def _reference(self, tensors: Any) -> None:
        reference.run(self._spec(self._alignment, False), tensors)
