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
from rope_kernels.ops.latent import reference
from rope_kernels.ops.latent.cache import CacheFormat, cache_spec, checked_cache_format
from rope_kernels.ops.latent.spec import PACKED_ROTARY_DIM, PACKED_ROWS, WARP_VALUES, LatentSpec, NormSpan
from rope_kernels.ops.rope.rotary import MAX_HEAD_DIM
from rope_kernels.ops.rope.text import TextRotaryForward, text_options
from rope_kernels.quantization.formats import StaticFP8
from rope_kernels.runtime.devices import Stream
from rope_kernels.spec import DType, FmaOrder
from rope_kernels.tables.frequencies import Frequencies


class LatentRoPEForward(TextRotaryForward):
    """The prologue of latent attention (MLA): rotates `q_pe` and `k_pe`, and caches each token's [latent | `k_pe`].

    The norm and the rotation are FP32, with one rounding to `dtype`, and a quantizer takes that result. The options
    that are not described here are those of `RoPEForward`.

    Args:
        num_heads: Heads of Q, or 0 for the cache write alone.
        latent_dim: Channels in the latent: the config's `kv_lora_rank`.
        rotary_dim: Channels in `k_pe` and in a head of `q_pe`, all of which rotate.
        nope_dim: Channels in a head of `q_nope`, which goes before `q_pe` in `q_out`. With 0 there is none.
        rotate: `False` for a layer without RoPE (NoPE), where `q_pe` and `k_pe` pass through unrotated. The op then
            builds no table, even with `frequencies`, and `execute` takes no `positions` and no `cos_sin`.
        norm: An RMSNorm with a weight: of the `"latent"`, or of the whole `"row"` before `k_pe` rotates.
        eps: Added to the mean square.
        q_format: `StaticFP8()` for a `q_out` in FP8.
        cache_format: `None` for rows in `dtype`, `StaticFP8()`, or FlashMLA's packed rows `"v3.2"` or `"v4"`. Those
            need BF16, a `rotary_dim` of 64, and a `latent_dim` of 512 or 448.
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

    _FEWEST_HEADS = 0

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
        eps: float = 1e-6,
        q_format: StaticFP8 | None = None,
        cache_format: CacheFormat = None,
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
            "head_dim": integer("rotary_dim", rotary_dim, minimum=2, maximum=MAX_HEAD_DIM, multiple_of=2),
            "table_dtype": torch.float32 if table_dtype is torch.complex64 else table_dtype,
        }
        super().__init__(**text_options(locals()) | k_pe_head)
        self._latent_dim = integer("latent_dim", latent_dim, maximum=MAX_HEAD_DIM)
        self._nope_dim = integer("nope_dim", nope_dim, minimum=0, maximum=MAX_HEAD_DIM)
        self._rotate = flag("rotate", rotate)
        self._norm: NormSpan | None = one_of("norm", norm, (None, *get_args(NormSpan)))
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
        if not num_heads and (nope_dim or q_format):
            raise ValueError(f"nope_dim and q_format describe Q, but num_heads is 0, got {nope_dim} and {q_format}")
        if norm and latent_dim + rotary_dim > WARP_VALUES:
            raise ValueError(
                f"latent_dim + rotary_dim must be at most {WARP_VALUES} with a norm, got {latent_dim} + {rotary_dim}"
            )
        if isinstance(cache_format, str):
            needed = PACKED_ROWS[cache_format].latent_dim, PACKED_ROTARY_DIM, torch.bfloat16
            if (given := (latent_dim, rotary_dim, dtype)) != needed:
                raise ValueError(f"latent_dim, rotary_dim and dtype must be {needed} for {cache_format=}, got {given}")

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
        k_pe: Tensor,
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
        stream: Stream = None,
    ) -> None:
        """Check the arguments and launch one kernel. Errors are those of `RoPEForward.execute`.

        Args:
            q_pe: `[T, num_heads, rotary_dim]` or flat, with any token and head strides. `None` with no heads.
            latent: `[T, latent_dim]` or `[T, 1, latent_dim]`, with any token stride.
            k_pe: Likewise with `rotary_dim`.
            positions: As in `RoPEForward.execute`. A token at a negative one does not rotate, and is still cached.
                `None` with `rotate=False`.
            q_out: Like `q_pe`, with heads of `nope_dim + rotary_dim`. It shares no element with any other argument,
                or with neither `nope_dim` nor `q_format` is exactly `q_pe`.
            cache: `[pages, page_size, ·]`, as `latent_cache` makes it, with any page stride, and except for `"v4"` any
                row stride. A quantized one may be held as uint8 or as float8_e4m3fn.
            slots: As in `FusedRoPEForward.execute`. One outside the cache skips that write, and nothing else.
            q_nope: With `nope_dim`, like `q_pe` with heads that wide.
            weight: With a norm, one value in `dtype` for each channel that it covers.
            latent_out: If given, it gets the latent that the cache holds or quantizes. It may be exactly `latent`.
            k_pe_out: Likewise for `k_pe`.
            q_scale: With `q_format`, an FP32 tensor of one element: 0, or from 1e-20 to 1e20. `q_out` holds Q divided
                by it.
            cache_scale: Likewise for a cache in `StaticFP8`.
            cos_sin: As in `RoPEForward.execute`.
            stream: A `torch.Stream`, a `CUstream` or a handle. By default torch's current stream.
        """
        tensors = {
            "latent": latent, "k_pe": k_pe, "q_pe": q_pe, "q_nope": q_nope, "positions": positions, "cos_sin": cos_sin,
            "q_out": q_out, "weight": weight, "cache": cache, "slots": slots, "latent_out": latent_out,
            "k_pe_out": k_pe_out, "q_scale": q_scale, "cache_scale": cache_scale,
        }  # fmt: skip
        self._execute(tensors, stream)

    def _tensors(self, mode: bool) -> Mapping[str, TensorSpec]:
        spec, heads, rotary_dim = self._spec(self._alignment, mode), self._q_heads, self._rotation.rotary_dim
        latent = Heads(self._dtype, 1, self._latent_dim, vector=spec.row_vector)
        k_pe = replace(latent, head_dim=rotary_dim)
        q_pe = Heads(self._dtype, heads, rotary_dim, vector=spec.widest_vector).only_if(heads, "num_heads is 0")
        q_out = q_pe.output("q_pe", option="q_format")
        if self._nope_dim:
            q_out = q_out.output(head_dim=self._nope_dim + rotary_dim)
        if self._q_format:
            q_out = q_out.output(dtype=torch.float8_e4m3fn, narrowing=self._dtype.itemsize)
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
            "q_nope": replace(q_pe, head_dim=self._nope_dim).only_if(self._nope_dim, "nope_dim is 0"),
            "q_scale": Scale().only_if(self._q_format, "q_format is None"),
            "latent_out": latent.output("latent", optional=True),
            "k_pe_out": k_pe.output("k_pe", optional=True),
        }

    def _mode(self, given: Mapping[str, Any]) -> bool:
        """Whether the row goes anywhere but the cache."""
        return "latent_out" in given or "k_pe_out" in given

    def _spec(self, access: int, mode: bool) -> LatentSpec:
        dtype, cache_format = STORAGE_TYPES[self._dtype], self._cache_format
        return LatentSpec(
            **vars(super()._spec(access, False)),
            latent_dim=self._latent_dim,
            nope_dim=self._nope_dim,
            norm=self._norm,
            eps=self._eps,
            q_dtype=DType.FP8 if self._q_format else dtype,
            cache=PACKED_ROWS[cache_format] if isinstance(cache_format, str) else DType.FP8 if cache_format else dtype,
            has_row_outputs=mode,
            padding_slot=self._padding_slot,
            rotate=self._rotate,
        )

    def _build_table(self, device: torch.device) -> Tensor | None:
        return super()._build_table(device) if self._rotate else None

    def _reference(self, tensors: Any) -> None:
        reference.run(self._spec(self._alignment, False), tensors)
