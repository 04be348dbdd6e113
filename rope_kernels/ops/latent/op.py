"""The latent op's options and tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

import torch
from torch import Tensor
from typing_extensions import Self

from rope_kernels.checks.options import flag, integer, not_negative, one_of
from rope_kernels.checks.tensors import Heads, Scale, TensorSpec, Weight, checked_padding_slot, slots_spec
from rope_kernels.configs import ConfigSource, latent_options
from rope_kernels.dtypes import FLOAT_DTYPES, STORAGE_TYPES
from rope_kernels.ops.indexer import IndexerRoPEForward
from rope_kernels.ops.indexer.spec import PREFIX, ROLES
from rope_kernels.ops.latent import reference
from rope_kernels.ops.latent.cache import CacheFormat, cache_spec, checked_cache_format
from rope_kernels.ops.latent.spec import PACKED_ROTARY_DIM, PACKED_ROWS, WARP_VALUES, LatentSpec, NormSpan, PackedRow
from rope_kernels.ops.rope.rotary import MAX_HEAD_DIM, MAX_HEADS
from rope_kernels.ops.rope.text import TextRotaryForward, text_options
from rope_kernels.quantization.formats import StaticFP8
from rope_kernels.runtime.devices import Stream
from rope_kernels.spec import DType, FmaOrder
from rope_kernels.tables.frequencies import Frequencies

COMPRESS_RATIOS = tuple(2**power for power in range(8))


class LatentRoPEForward(TextRotaryForward):
    """The prologue of latent attention (MLA): rotates `q_pe` and `k_pe`, and caches each token's [latent | `k_pe`].

    The norm and the rotation are FP32, with one rounding to `dtype`, and a quantizer takes that result. The options
    that are not described here are those of `RoPEForward`.

    Args:
        num_heads: Heads of Q, or 0 for the cache write alone.
        latent_dim: Channels in the latent: the config's `kv_lora_rank`.
        rotary_dim: Channels in `k_pe` and in a head of `q_pe`, all of which rotate. With 0 there is neither.
        nope_dim: Channels in a head of `q_nope`, which goes before `q_pe` in `q_out`. With 0 there is none.
        rotate: `False` for a layer without RoPE (NoPE), where `q_pe` and `k_pe` pass through unrotated. The op then
            builds no table, even with `frequencies`, and `execute` takes no `positions` and no `cos_sin`.
        norm: An RMSNorm with a weight: of the `"latent"`, or of the whole `"row"` before `k_pe` rotates.
        q_norm: An RMSNorm with no weight over each head of Q, before it rotates. `q_pe` is then the whole head.
        eps: Added to the mean square.
        padded_heads: The heads of `q_out`, of which those past `num_heads` are zeroed.
        q_format: `StaticFP8()` for a `q_out` in FP8.
        cache_format: `None` for rows in `dtype`, `StaticFP8()`, or FlashMLA's packed rows `"v3.2"`, `"v4"`, `"v4.1"`
            or `"v4.1-fp4"`. Those need BF16, a `rotary_dim` of 64 (for the first, or 0), and a `latent_dim` of 512 for
            the first and 448 for the others. The last two need adjacent pairs.
        reciprocal_q_scale: `q_scale` is a factor to multiply by, and not a divisor.
        reciprocal_cache_scale: Likewise for `cache_scale`.
        compress_ratio: The tokens that a row stands for, a power of two, where there is no Q. Only the last of them
            is cached, and it turns by the position of the first.
        indexer: An op with no table, whose work joins this launch and takes its positions, angles and alignment.
        short_slots: Accept fewer slots than tokens. The tokens past them are padding, and are not cached.
        padding_slot: A token with this slot is not cached, like one with a negative slot.
        table_dtype: As in `RoPEForward`, or `torch.complex64` for a `cos_sin` of `[max_positions, rotary_dim / 2]`.

    Raises:
        TypeError: An option is of the wrong kind.
        ValueError: The geometry is impossible, or is not the cache format's.

    Examples:
        >>> mla = rk.LatentRoPEForward(
        ...     num_heads=16, norm="latent", frequencies=rk.Frequencies(), max_positions=4096
        ... ).prepare("cpu")
        >>> q_pe = torch.randn(4, 16, 64, dtype=torch.bfloat16)
        >>> latent, k_pe = torch.randn(4, 576, dtype=torch.bfloat16).split([512, 64], dim=1)
        >>> cache, weight = rk.latent_cache(10, 16, device="cpu"), torch.ones(512, dtype=torch.bfloat16)
        >>> mla.execute(
        ...     q_pe, latent, k_pe, positions=torch.arange(4), q_out=q_pe, weight=weight,
        ...     cache=cache, slots=torch.tensor([16, 17, 18, -1]),
        ... )
        >>> torch.equal(cache[1, 0, 512:], k_pe[0])
        True
    """

    _FEWEST_HEADS = _NARROWEST_ROTARY_DIM = 0

    def __init__(
        self,
        *,
        num_heads: int,
        latent_dim: int = 512,
        rotary_dim: int = 64,
        nope_dim: int = 0,
        rotate: bool = True,
        interleaved: bool = True,
        norm: NormSpan | None = None,
        q_norm: bool = False,
        eps: float = 1e-6,
        padded_heads: int | None = None,
        q_format: StaticFP8 | None = None,
        cache_format: CacheFormat = None,
        reciprocal_q_scale: bool = False,
        reciprocal_cache_scale: bool = False,
        compress_ratio: int = 1,
        indexer: IndexerRoPEForward | None = None,
        short_slots: bool = False,
        padding_slot: int | None = None,
        table_dtype: torch.dtype = torch.float32,
        mrope_section: Sequence[int] | None = None,
        mrope_interleaved: bool = False,
        frequencies: Frequencies | None = None,
        max_positions: int | None = None,
        inverse: bool = False,
        fma_order: FmaOrder = "cos",
        dtype: torch.dtype = torch.bfloat16,
        alignment: int = 16,
        pdl: bool = True,
    ) -> None:
        one_of("table_dtype", table_dtype, (*FLOAT_DTYPES, torch.complex64))
        k_pe_head: dict[str, Any] = {
            "num_kv_heads": 1,
            # With no rotary channels, a width that no vector is too long for.
            "head_dim": integer("rotary_dim", rotary_dim, minimum=0, maximum=MAX_HEAD_DIM, multiple_of=2) or 32,
            "table_dtype": torch.float32 if table_dtype is torch.complex64 else table_dtype,
        }
        super().__init__(**text_options(locals()) | k_pe_head)
        self._latent_dim = integer("latent_dim", latent_dim, maximum=MAX_HEAD_DIM)
        self._nope_dim = integer("nope_dim", nope_dim, minimum=0, maximum=MAX_HEAD_DIM)
        self._rotate = flag("rotate", rotate)
        self._norm: NormSpan | None = one_of("norm", norm, (None, *get_args(NormSpan)))
        self._q_norm = flag("q_norm", q_norm)
        self._padded_heads = padded_heads
        if padded_heads is not None:
            self._padded_heads = integer("padded_heads", padded_heads, minimum=self._q_heads, maximum=MAX_HEADS)
        self._reciprocal_q_scale = flag("reciprocal_q_scale", reciprocal_q_scale)
        self._reciprocal_cache_scale = flag("reciprocal_cache_scale", reciprocal_cache_scale)
        self._compress_ratio = one_of("compress_ratio", integer("compress_ratio", compress_ratio), COMPRESS_RATIOS)
        self._indexer = indexer
        self._eps = not_negative("eps", eps)
        self._q_format = one_of("q_format", q_format, (None, StaticFP8()))
        self._cache_format = checked_cache_format(cache_format)
        self._short_slots = flag("short_slots", short_slots)
        self._padding_slot = checked_padding_slot(padding_slot)
        if table_dtype is torch.complex64:
            if frequencies is not None:
                raise ValueError(f"a complex table is the caller's, so frequencies must be None, got {frequencies}")
            self._angles, self._table_dtype = replace(self._angles, storage="complex"), table_dtype
            self._table_width = self._rotation.pairs
        self._check_q()
        self._check_row()
        self._check_indexer()

    def _check_q(self) -> None:
        width = self._nope_dim + self._rotation.rotary_dim
        names = "nope_dim", "q_format", "q_norm", "padded_heads"
        if not self._q_heads and (given := [name for name in names if getattr(self, f"_{name}")]):
            raise ValueError(f"num_heads is 0, so there is no Q for {' and '.join(given)} to describe")
        if self._q_heads and not width:
            raise ValueError(f"num_heads must be 0 with neither nope_dim nor rotary_dim, got {self._q_heads}")
        if self._q_norm and width > WARP_VALUES:
            raise ValueError(f"nope_dim + rotary_dim must be at most {WARP_VALUES} with q_norm, got {width}")
        if self._reciprocal_q_scale and not self._q_format:
            raise ValueError("reciprocal_q_scale needs a q_format, got None")

    def _check_row(self) -> None:
        latent_dim, rotary_dim, cache_format = self._latent_dim, self._rotation.rotary_dim, self._cache_format
        if self._norm and latent_dim + rotary_dim > WARP_VALUES:
            raise ValueError(
                f"latent_dim + rotary_dim must be at most {WARP_VALUES} with a norm, got {latent_dim} + {rotary_dim}"
            )
        if self._reciprocal_cache_scale and not isinstance(cache_format, StaticFP8):
            raise ValueError(f"reciprocal_cache_scale needs a cache_format of StaticFP8(), got {cache_format!r}")
        if self._compress_ratio > 1 and (self._q_heads or not self._rotates or self._angles.sections):
            raise ValueError(
                f"compress_ratio must be 1 with heads, with MRoPE or with no rotation, got {self._compress_ratio}"
            )
        if isinstance(cache_format, str):
            row = PACKED_ROWS[cache_format]
            needed = (
                row.latent_dim,
                0 if (cache_format, rotary_dim) == ("v3.2", 0) else PACKED_ROTARY_DIM,
                torch.bfloat16,
            )
            if (given := (latent_dim, rotary_dim, self._dtype)) != needed:
                raise ValueError(f"latent_dim, rotary_dim and dtype must be {needed} for {cache_format=}, got {given}")
            if not (row.plain_dim or self._rotation.interleaved):
                raise ValueError(f"interleaved must be True for {cache_format=}, got False")

    def _check_indexer(self) -> None:
        if (indexer := self._indexer) is None:
            return
        if not isinstance(indexer, IndexerRoPEForward):
            raise TypeError(f"indexer must be an IndexerRoPEForward or None, got {indexer!r}")
        if not self._rotates or self._angles.sections or indexer._frequencies is not None:
            raise ValueError(
                "an indexer takes this op's table, which must rotate by one position, and has no frequencies"
            )
        ours, theirs = ((op._rotation.rotary_dim, op._dtype) for op in (self, indexer))
        if ours != theirs:
            raise ValueError(f"the indexer's rotary_dim and dtype must be {ours}, got {theirs}")

    @classmethod
    def from_config(
        cls, config: ConfigSource, *, layer_type: str | None = None, tp_size: int = 1, **overrides: Any
    ) -> Self:
        """Construct the op, with the model's norm. The arguments are those of `RoPEForward.from_config`."""
        return cls(**latent_options(config, layer_type, overrides, tp_size))

    def execute(
        self,
        q_pe: Tensor | None,
        latent: Tensor,
        k_pe: Tensor | None,
        *,
        positions: Tensor | None = None,
        q_out: Tensor | None,
        cache: Tensor,
        slots: Tensor,
        q_nope: Tensor | None = None,
        weight: Tensor | None = None,
        latent_out: Tensor | None = None,
        k_pe_out: Tensor | None = None,
        q_scale: Tensor | None = None,
        cache_scale: Tensor | None = None,
        cos_sin: Tensor | None = None,
        index_q: Tensor | None = None,
        index_weights: Tensor | None = None,
        index_k: Tensor | None = None,
        index_q_out: Tensor | None = None,
        index_weights_out: Tensor | None = None,
        index_k_weight: Tensor | None = None,
        index_k_bias: Tensor | None = None,
        index_cache: Tensor | None = None,
        index_slots: Tensor | None = None,
        index_topk_out: Tensor | None = None,
        stream: Stream = None,
    ) -> None:
        """Check the arguments and launch one kernel. Errors are those of `RoPEForward.execute`.

        Args:
            q_pe: `[T, num_heads, rotary_dim]` or flat, with any token and head strides. `None` with no heads or
                no rotary channels. With `q_norm` its heads are `nope_dim + rotary_dim` wide.
            latent: `[T, latent_dim]` or `[T, 1, latent_dim]`, with any token stride.
            k_pe: Likewise with `rotary_dim`, or `None` if that is 0.
            positions: As in `RoPEForward.execute`. A token at a negative one does not rotate, and is still cached.
                `None` with `rotate=False`.
            q_out: Like `q_pe`, with heads of `nope_dim + rotary_dim`. It shares no element with any other argument,
                or is exactly `q_pe` if it has that shape and dtype.
            cache: `[pages, page_size, ·]`, as `latent_cache` makes it, with any page stride, and except for `"v4"` any
                row stride. A quantized one may be held as uint8 or as float8_e4m3fn.
            slots: As in `FusedRoPEForward.execute`. One outside the cache skips that write, and nothing else.
            q_nope: With `nope_dim` and no `q_norm`, like `q_pe` with heads that wide.
            weight: With a norm, one value in `dtype` for each channel that it covers.
            latent_out: If given, it gets the latent that the cache holds or quantizes. It may be exactly `latent`.
            k_pe_out: Likewise for `k_pe`.
            q_scale: With `q_format`, an FP32 tensor of one element: 0, or from 1e-20 to 1e20. `q_out` holds Q divided
                by it.
            cache_scale: Likewise for a cache in `StaticFP8`.
            cos_sin: As in `RoPEForward.execute`.
            index_q: With an `indexer`, the `q` of its `execute`.
            index_weights: Its `weights`.
            index_k: Its `k`.
            index_q_out: Its `q_out`.
            index_weights_out: Its `weights_out`.
            index_k_weight: Its `k_weight`.
            index_k_bias: Its `k_bias`.
            index_cache: Its `cache`.
            index_slots: Its `slots`.
            index_topk_out: Its `topk_out`.
            stream: A `torch.Stream`, a `CUstream` or a handle. By default torch's current stream.
        """
        tensors = {
            "latent": latent, "k_pe": k_pe, "q_pe": q_pe, "q_nope": q_nope, "positions": positions, "cos_sin": cos_sin,
            "q_out": q_out, "weight": weight, "cache": cache, "slots": slots, "latent_out": latent_out,
            "k_pe_out": k_pe_out, "q_scale": q_scale, "cache_scale": cache_scale, "index_q": index_q,
            "index_weights": index_weights, "index_k": index_k, "index_q_out": index_q_out,
            "index_weights_out": index_weights_out, "index_k_weight": index_k_weight, "index_k_bias": index_k_bias,
            "index_cache": index_cache, "index_slots": index_slots, "index_topk_out": index_topk_out,
        }  # fmt: skip
        self._execute(tensors, stream)

    def _tensors(self, mode: bool) -> Mapping[str, TensorSpec]:
        spec, heads, rotary_dim = self._spec(self._alignment, mode), self._q_heads, self._rotation.rotary_dim
        latent = Heads(self._dtype, 1, self._latent_dim, vector=spec.row_vector)
        k_pe = replace(latent, head_dim=rotary_dim).only_if(rotary_dim, "rotary_dim is 0")
        q = Heads(self._dtype, heads, spec.q_head_dim, vector=spec.widest_vector).only_if(heads, "num_heads is 0")
        q_pe = q if self._q_norm else replace(q, head_dim=rotary_dim).only_if(rotary_dim, "rotary_dim is 0")
        q_nope = replace(q, head_dim=self._nope_dim).only_if(not self._q_norm, "q_norm takes whole heads as q_pe")
        q_out = q.output(heads=heads + spec.zero_heads, option="q_format")
        if self._q_format:
            q_out = q_out.output(dtype=torch.float8_e4m3fn, narrowing=self._dtype.itemsize)
        elif q_pe.head_dim == q.head_dim and not spec.zero_heads:
            q_out = q_out.output("q_pe")
        angles = self._positions_and_table()
        return {
            "latent": latent,
            "k_pe": k_pe,
            **{name: each.only_if(self._rotate, "rotate is False") for name, each in angles.items()},
            "slots": slots_spec(self._short_slots),
            "cache": cache_spec(spec),
            "weight": Weight(self._dtype, spec.normed_width, vector=spec.row_vector).only_if(spec.norm, "norm is None"),
            "cache_scale": Scale().only_if(spec.cache is DType.FP8, "cache_format is not StaticFP8"),
            "q_pe": q_pe,
            "q_out": q_out,
            "q_nope": q_nope.only_if(self._nope_dim, "nope_dim is 0"),
            "q_scale": Scale().only_if(self._q_format, "q_format is None"),
            "latent_out": latent.output("latent", optional=True),
            "k_pe_out": k_pe.output("k_pe", optional=True),
            **self._indexer_tensors(),
        }

    def _indexer_tensors(self) -> dict[str, TensorSpec]:
        if self._indexer is None:
            return dict.fromkeys(ROLES, Scale().only_if(False, "indexer is None"))
        return {PREFIX + name: each for name, each in self._indexer._own_tensors(self._alignment).items()}

    def _mode(self, given: Mapping[str, Any]) -> bool:
        """Whether the row goes anywhere but the cache."""
        return "latent_out" in given or "k_pe_out" in given

    def _spec(self, access: int, mode: bool) -> LatentSpec:
        dtype, indexer = STORAGE_TYPES[self._dtype], self._indexer
        return LatentSpec(
            **vars(super()._spec(access, False)),
            latent_dim=self._latent_dim,
            nope_dim=self._nope_dim,
            norm=self._norm,
            eps=self._eps,
            q_dtype=DType.FP8 if self._q_format else dtype,
            cache=self._packed_row() or (DType.FP8 if self._cache_format else dtype),
            has_row_outputs=mode,
            padding_slot=self._padding_slot,
            rotate=self._rotates,
            q_norm=self._q_norm,
            zero_heads=(self._padded_heads or self._q_heads) - self._q_heads,
            reciprocal_q_scale=self._reciprocal_q_scale,
            reciprocal_cache_scale=self._reciprocal_cache_scale,
            compress_ratio=self._compress_ratio,
            indexer=replace(indexer._spec(access, False), angles=self._angles) if indexer else None,
        )

    @property
    def _rotates(self) -> bool:
        return self._rotate and self._rotation.rotary_dim > 0

    def _packed_row(self) -> PackedRow | None:
        if not isinstance(self._cache_format, str):
            return None
        row = PACKED_ROWS[self._cache_format]
        return row if self._rotation.rotary_dim else row.without_k_pe()

    def _build_table(self, device: torch.device) -> Tensor | None:
        return super()._build_table(device) if self._rotate else None

    def _reference(self, tensors: Any) -> None:
        reference.run(self._spec(self._alignment, False), tensors)
