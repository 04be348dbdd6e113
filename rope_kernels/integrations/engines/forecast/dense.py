"""The projections of a model's dense linear layers, and the norms before them."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import rope_kernels as rk
from rope_kernels.configs import linears
from rope_kernels.configs.aliases import EPS
from rope_kernels.configs.section import Section
from rope_kernels.integrations.engines import projections
from rope_kernels.integrations.engines.forecast import attention
from rope_kernels.integrations.engines.forecast.case import META, Case, Prepare
from rope_kernels.integrations.engines.gemms import GROUPS, VLLM_FLOOR, Gemm
from rope_kernels.integrations.engines.norms import norm_op
from rope_kernels.integrations.engines.token_limits import takes_16_bits
from rope_kernels.ops.projection.epilogues import IDENTITY
from rope_kernels.ops.projection.spec import SCALE_BLOCK, WeightFormat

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


def ops(case: Case) -> Iterator[Prepare]:
    if not case.projects:
        return
    weight_formats, x_formats = WEIGHTS[case.weights]
    for x_format in x_formats[case.engine]:
        yield from _norms(case, x_format)
        for linear, weight_format in product(linears.linears(case.layer), weight_formats):
            gemm = Gemm("", linear.rows, linear.columns, case.dtype, projections.multiply, weight_format, x_format)
            yield from _linear(case, linear, gemm)


def _norms(case: Case, quantize: rk.Format | None) -> Iterator[Prepare]:
    config = case.layer.config
    norm = partial(partial, norm_op, case.dtype, META, width=linears.hidden_size(config))
    for eps, each in product(_norm_epsilons(config), {None, quantize}):
        yield norm(eps=eps, residual=True, quantize=each)
        for offset, adds in product((0.0, 1.0), (False, True)) if case.is_vllm else ():
            yield norm(eps=eps, weight_offset=offset, residual=adds, residual_out=adds, quantize=each)
        for key in filter(config.size, ("q_lora_rank", "kv_lora_rank")) if case.is_vllm else ():
            yield norm(width=config.size(key), eps=eps, residual=False, residual_out=False, quantize=each)


def _linear(case: Case, linear: linears.Linear, gemm: Gemm) -> Iterator[Prepare]:
    """Its projections with each epilogue and each format of `x`, and what runs beside the engine's own GEMM."""
    is_per_token = isinstance(gemm.x_format, rk.FP8) and gemm.x_format.group is None
    x_formats = [gemm.x_format, *[None] * takes_16_bits(gemm.rows, gemm.columns)]
    x_formats += [GROUPS] if linear.role == "down" and is_per_token else []
    epilogues: list[Callable[[], Any]] = [lambda: None]
    if linear.role == "qkv":
        epilogues += attention.epilogues(case)
    if linear.role == "gate_up":
        gate = partial(partial, projections.activation_op, linears.activation_name(case.layer.config), gemm.rows // 2)
        epilogues += [gate(each, case.dtype, META) for each in (None, GROUPS if is_per_token else gemm.x_format)]
        yield gate(gemm.x_format, case.dtype, META)
    yield from epilogues[1:]  # the plugins prepare each by itself too
    if gemm.x_format:
        yield partial(projections.activation_op, IDENTITY, gemm.columns, gemm.x_format, case.dtype, META)
    for x_format, then in product(x_formats, epilogues):
        yield partial(_projection, gemm, x_format, linear.has_bias, then)


def _projection(gemm: Gemm, x_format: rk.Format | None, has_bias: bool, then: Callable[[], Any]) -> rk.Forward:
    return projections.projection_op(gemm, x_format, has_bias, then(), META)


def _norm_epsilons(config: Section) -> list[float]:
    return [config.values[key] for key in (*EPS, "layer_norm_epsilon", "layernorm_epsilon") if config.has(key)]
