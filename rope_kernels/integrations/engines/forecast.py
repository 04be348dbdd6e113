"""The ops that the plugins will prepare for a model, from its config alone. No engine is imported.

It names too many where only a loaded engine could tell. The engines' tests hold it to what their real models ask for.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch

import rope_kernels as rk
from rope_kernels.configs import ConfigSource, fused_options, geometry, linears, rope_options
from rope_kernels.configs.aliases import EPS
from rope_kernels.configs.layers import Layer
from rope_kernels.configs.norm import OtherNormError
from rope_kernels.configs.section import Section
from rope_kernels.integrations.engines import projections
from rope_kernels.integrations.engines.calls import prepared
from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.engines.gemms import FP8, GROUPS, VLLM_FLOOR, Gemm
from rope_kernels.integrations.engines.norms import norm_op
from rope_kernels.integrations.engines.token_limits import takes_16_bits
from rope_kernels.ops.projection.epilogues import IDENTITY
from rope_kernels.ops.projection.spec import SCALE_BLOCK, WeightFormat

ENGINES = ("vllm", "sglang")
META = torch.device("meta")
# By the name of a form of weights: the scales that an engine may give them as it loads, and the formats of `x`.
WEIGHTS: dict[str, tuple[list[WeightFormat | None], dict[str, list[rk.Format | None]]]] = {
    "plain": ([None], {"vllm": [None], "sglang": [None]}),
    "fp8": (["fp8_tensor", "fp8_channel"], {"vllm": [rk.FP8(None, floor=VLLM_FLOOR)], "sglang": [rk.FP8(None)]}),
    "fp8_static": (["fp8_tensor", "fp8_channel"], {"vllm": [rk.StaticFP8()], "sglang": [rk.StaticFP8()]}),
    "fp8_block": (
        ["fp8_block"],
        {"vllm": [GROUPS, rk.FP8(SCALE_BLOCK, power_of_two=True, layout="columns")], "sglang": [GROUPS]},
    ),
}

Prepare = Callable[[], rk.Forward]


@dataclass(frozen=True)
class Forecast:
    """One type of a model's layers, as one engine serves it.

    Attributes:
        weights: A key of `WEIGHTS`.
        projects: Whether projections and norms will be on.
    """

    engine: str
    config: ConfigSource
    layer: Layer
    dtype: torch.dtype
    cache_dtype: torch.dtype
    weights: str
    projects: bool

    def ops(self) -> Iterator[rk.Forward]:
        for prepare in (*self._attention(), *self._activations(), *(self._dense_layers() if self.projects else ())):
            with suppress(Unsupported):  # the plugin would leave it to the engine
                yield prepare()

    def _prepare(self, kind: type[rk.Forward], **options: Any) -> Prepare:
        return partial(prepared, kind, torch.empty(0, dtype=self.dtype, device=META), **options)

    def _attention(self) -> Iterator[Prepare]:
        for caches in (False, True):
            yield from (self._prepare(rk.FusedRoPEForward, **each) for each in self._prologues(caches))
        if self.engine == "vllm" and self.layer.rotates:  # in the place of its own kernel, where a layer is not fused
            options = rope_options(self.config, self.layer.name, {"frequencies": None}, self.layer.tp_size)
            for table_dtype in (self.dtype, torch.float32):
                yield self._prepare(rk.RoPEForward, **options, table_dtype=table_dtype, fma_order="complex")

    def _prologues(self, caches: bool) -> Iterator[dict[str, Any]]:
        """The options of the fused op, for each table and each dtype of Q that a backend may want."""
        if geometry.rotates_last_channels(self.layer) or not self.layer.has_rope:
            return
        given = {"frequencies": None, "cache_dtype": self.cache_dtype if caches else None}
        try:
            options = fused_options(self.config, self.layer.name, given, self.layer.tp_size)
        except OtherNormError:  # the model's own code applies it
            options = fused_options(self.config, self.layer.name, given | {"qk_norm": False}, self.layer.tp_size)
        options |= {"short_slots": caches}
        if self.engine == "sglang":
            options |= {"padding_slot": 0} if caches else {}
        else:
            options |= {"per_head_scales": True}
        quantizes_q = self.engine == "vllm" and self.cache_dtype != self.dtype
        for table_dtype, q_dtype in product((self.dtype, torch.float32), [None, FP8] if quantizes_q else [None]):
            yield options | {"table_dtype": table_dtype, "q_dtype": q_dtype}
            if self.layer.nope:
                yield options | {"rotary_dim": 0, "interleaved": False, "q_dtype": q_dtype}

    def _activations(self) -> Iterator[Prepare]:
        """Those that take the place of an engine's kernel in its CUDA graphs, as in its experts."""
        name, experts = linears.gate_name(self.layer.config), linears.expert_widths(self.layer)
        dense = {each.columns for each in linears.linears(self.layer) if each.role == "down"}
        for width in sorted(experts | dense):
            activation = partial(self._prepare, rk.ActivationForward, name=name, width=width)
            if self.engine == "vllm":
                yield activation(round_activation=True)
            if self.weights == "fp8_static" and self.engine == "vllm":
                yield activation(quantize=rk.StaticFP8(), round_activation=True)
            if self.weights == "fp8_block":
                yield from (activation(**each) for each in self._block_quantizers(width in experts))

    def _block_quantizers(self, has_experts: bool) -> Iterator[dict[str, Any]]:
        by_power = [rk.FP8(SCALE_BLOCK, power_of_two=True, layout=layout) for layout in ("columns", "packed")]
        if self.engine == "vllm":
            yield from ({"quantize": rk.FP8(floor=VLLM_FLOOR, layout=layout)} for layout in ("rows", "columns"))
            yield from ({"quantize": each, "masked": True} for each in (GROUPS, *by_power) if has_experts)
        else:
            for quantize, masked, rounds in product((GROUPS, by_power[1]), {False, has_experts}, (False, True)):
                yield {"quantize": quantize, "masked": masked, "round_activation": rounds}

    def _dense_layers(self) -> Iterator[Prepare]:
        weight_formats, x_formats = WEIGHTS[self.weights]
        for x_format in x_formats[self.engine]:
            yield from self._norms(x_format)
            for linear, weight_format in product(linears.linears(self.layer), weight_formats):
                gemm = Gemm("", linear.rows, linear.columns, self.dtype, projections.multiply, weight_format, x_format)
                yield from self._linear(linear, gemm)

    def _norms(self, quantize: rk.Format | None) -> Iterator[Prepare]:
        config = self.layer.config
        norm = partial(partial, norm_op, self.dtype, META, width=linears.hidden_size(config))
        for eps, each in product(_norm_epsilons(config), {None, quantize}):
            yield norm(eps=eps, residual=True, quantize=each)
            for offset, adds in product((0.0, 1.0), (False, True)) if self.engine == "vllm" else ():
                yield norm(eps=eps, weight_offset=offset, residual=adds, residual_out=adds, quantize=each)

    def _linear(self, linear: linears.Linear, gemm: Gemm) -> Iterator[Prepare]:
        """Its projections with each epilogue and each format of `x`, and what runs beside the engine's own GEMM."""
        is_per_token = isinstance(gemm.x_format, rk.FP8) and gemm.x_format.group is None
        x_formats = [gemm.x_format, *[None] * takes_16_bits(gemm.rows, gemm.columns)]
        x_formats += [GROUPS] if linear.role == "down" and is_per_token else []
        epilogues: list[Callable[[], Any]] = [lambda: None]
        if linear.role == "qkv":
            epilogues += [self._prepare(rk.FusedRoPEForward, **each) for each in self._prologues(True)]
        if linear.role == "gate_up":
            gate = partial(partial, projections.activation_op, linears.gate_name(self.layer.config), gemm.rows // 2)
            epilogues += [gate(each, self.dtype, META) for each in (None, GROUPS if is_per_token else gemm.x_format)]
            yield from (gate(each, self.dtype, META) for each in (None, gemm.x_format))
        if gemm.x_format:
            yield partial(projections.activation_op, IDENTITY, gemm.columns, gemm.x_format, self.dtype, META)
        for x_format, then in product(x_formats, epilogues):
            yield partial(_projection, gemm, x_format, linear.has_bias, then)


def _projection(gemm: Gemm, x_format: rk.Format | None, has_bias: bool, then: Callable[[], Any]) -> rk.Forward:
    return projections.projection_op(gemm, x_format, has_bias, then(), META)


def _norm_epsilons(config: Section) -> list[float]:
    return [config.values[key] for key in (*EPS, "layer_norm_epsilon", "layernorm_epsilon") if config.has(key)]
