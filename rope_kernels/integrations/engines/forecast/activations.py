"""The activations that take the place of an engine's kernel in its CUDA graphs, as in its experts."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import rope_kernels as rk
from rope_kernels.checks.options import finite
from rope_kernels.configs import linears
from rope_kernels.configs.section import Section
from rope_kernels.integrations.engines.forecast.case import Case, Prepare
from rope_kernels.integrations.engines.gemms import GROUPS, VLLM_FLOOR
from rope_kernels.ops.projection.spec import SCALE_BLOCK

Options = dict[str, Any]
BY_COLUMN, PACKED = (rk.FP8(SCALE_BLOCK, power_of_two=True, layout=layout) for layout in ("columns", "packed"))


def ops(case: Case) -> Iterator[Prepare]:
    experts = linears.expert_widths(case.layer)
    dense = {each.columns for each in linears.linears(case.layer) if each.role == "down"}
    for width in sorted(experts | dense):
        for options in (_vllm if case.is_vllm else _sglang)(case, width in experts):
            yield case.prepare(rk.ActivationForward, width=width, **options)


def _vllm(case: Case, has_experts: bool) -> Iterator[Options]:
    config = case.layer.config
    name, limit = linears.activation_name(config), config.get(finite, "swiglu_limit")
    if name == "situ_and_mul":
        yield _situ(config, no_linear_beta=-1.0)
        return
    yield {"name": name, "round_activation": True}
    if case.layer.model_type == "gpt_oss":
        yield {"name": "swigluoai_and_mul"}
    clamped: list[Options] = [] if limit is None else [{"name": "silu_and_mul_with_clamp", "limit": limit}]
    yield from (each | {"round_activation": True} for each in clamped)
    if case.weights == "fp8_static":
        yield {"name": name, "quantize": rk.StaticFP8(), "round_activation": True}
    if case.weights == "fp8_block":
        yield from ({"name": name, "quantize": rk.FP8(floor=VLLM_FLOOR, layout=each)} for each in ("rows", "columns"))
        for gate, quantize in product([{"name": name}, *clamped], (GROUPS, BY_COLUMN, PACKED)) if has_experts else ():
            yield gate | {"quantize": quantize, "masked": True}


def _sglang(case: Case, has_experts: bool) -> Iterator[Options]:
    config = case.layer.config
    name = linears.activation_name(config)
    if name == "situ_and_mul":  # also beside experts in FP4, so with any weights
        for quantize in (rk.FP8(SCALE_BLOCK, layout="rows"), PACKED) if has_experts else ():
            yield _situ(config, no_linear_beta=None) | {"quantize": quantize, "masked": True}
    elif case.weights == "fp8_block":
        for quantize, masked, rounds in product((GROUPS, PACKED), {False, has_experts}, (False, True)):
            yield {"name": name, "quantize": quantize, "masked": masked, "round_activation": rounds}


def _situ(config: Section, no_linear_beta: float | None) -> Options:
    beta, linear_beta = (config.get(finite, f"activation_situ_{key}") for key in ("beta", "linear_beta"))
    return {"name": "situ_and_mul", "beta": beta or 1.0, "linear_beta": linear_beta or no_linear_beta}
