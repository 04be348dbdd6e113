"""Finds how much of an attention layer's prologue the fused op can take, and checks that swap."""

from collections.abc import Mapping
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from rope_kernels.integrations.guards import CheckedModule, is_hooked, is_plain
from rope_kernels.integrations.transformers import static_cache
from rope_kernels.integrations.transformers.angles import Layout, random_angles
from rope_kernels.integrations.transformers.fused_op import fused_op, prepared
from rope_kernels.integrations.transformers.norm import formula_of
from rope_kernels.integrations.transformers.observing import CallRecorder, LayerProbe, RecordedCall, same_heads
from rope_kernels.integrations.transformers.probing import (
    BATCH,
    CPU,
    TOKENS,
    LeftAlone,
    hidden_states,
    noise,
    probing,
    require_same_results,
    same_formula,
)
from rope_kernels.integrations.transformers.prologue import ROTARY_FUNCTION, Norm, Prologue, fused_class, fused_forward
from rope_kernels.integrations.transformers.rewiring import Method, Swap, dependencies_of_swap, global_of

Options = Mapping[str, Any]


class NeverRotates(LeftAlone):
    """Raised for a layer that never calls its rotary function, so that no swap of it would run."""


def plan_prologue(layer: nn.Module, dtype: torch.dtype, layout: Layout, *, qk_norm: bool, cache_write: bool) -> Swap:
    """The swap of a layer's rotation, with its norms and its cache write where they are wanted and can be fused."""
    stock: type = type(layer)
    with probing(layer):
        hidden = hidden_states(layer, dtype)
        probe = LayerProbe(layer, hidden, random_angles(layout, hidden.device))
        trace = probe.trace()
        rotation = _only_rotation(trace, probe)
        head_axis, options = _rotation_options(global_of(probe.forward, ROTARY_FUNCTION), rotation, layout)
        norms, norm_options = _norms(layer, trace, dtype) if qk_norm else ((), {})
        caches = cache_write and head_axis == 1 and _goes_straight_to_cache(trace)
        options = {**options, **norm_options, "qk_norm": bool(norms), "dtype": dtype, "table_dtype": layout.dtype}
        code = dependencies_of_swap(stock, ROTARY_FUNCTION)
        prologue = Prologue(
            code + static_cache.skipped_code() if caches else code,
            hidden.device,
            dtype,
            layout,
            head_axis,
            (options["num_heads"], options["head_dim"], options["num_kv_heads"], options["head_dim"]),
            norms,
            op=fused_op(hidden.device, **options),
            caching_op=fused_op(hidden.device, cache_dtype=dtype, **options) if caches else None,
            cache_argument=probe.cache_argument if caches else None,
        )
        new_class = fused_class(stock, prologue)
        _check_whole_layer(probe, prologue, new_class)
    return Swap(new_class, " + ".join(["QK-norm"] * bool(norms) + ["RoPE"] + ["cache write"] * caches))


def _only_rotation(trace: CallRecorder, probe: LayerProbe) -> RecordedCall:
    if not trace.rotations:
        raise NeverRotates(f"it does not call {ROTARY_FUNCTION}")
    rotation, *others = trace.rotations
    if others or list(map(id, rotation.args[2:4])) != list(map(id, probe.angles)):
        raise LeftAlone("it does not rotate Q and K in one call, by the cos and sin that it is given")
    if any(x.dtype != probe.hidden.dtype for x in (*rotation.args[:2], *rotation.result)):
        raise LeftAlone("its Q and K are not in the model's dtype")
    return rotation


def _rotation_options(function: Method, rotation: RecordedCall, layout: Layout) -> tuple[int, Options]:
    """The axis of the heads, and the options with which the op equals the model's rotary function."""
    q, k = (noise(*x.shape, seed=seed) for seed, x in enumerate(rotation.args[:2], start=2))
    angles = random_angles(layout._replace(dtype=torch.float32), CPU)
    wanted = function(q, k, *angles, *rotation.args[4:], **rotation.kwargs)
    for axis, interleaved, inverse in product((1, 2), (False, True), (False, True)):
        if q.dim() != 4 or any(x.transpose(axis, 2).shape[:2] != (BATCH, TOKENS) for x in (q, k)):
            continue
        options = {
            "num_heads": q.shape[axis],
            "num_kv_heads": k.shape[axis],
            "head_dim": q.shape[3],
            "rotary_dim": layout.rotary_dim,
            "interleaved": interleaved,
            "inverse": inverse,
        }
        q_rows, k_rows, *wanted_rows = (x.transpose(axis, 2).flatten(0, 1).clone() for x in (q, k, *wanted))
        op = prepared(CPU, alignment=4, qk_norm=False, dtype=torch.float32, **options)
        op.execute(q_rows, k_rows, q_out=q_rows, k_out=k_rows, positions=angles.positions, cos_sin=angles.table)
        if all(map(same_formula, (q_rows, k_rows), wanted_rows)):
            return axis, options
    raise LeftAlone(f"its {ROTARY_FUNCTION} differs from the kernels' rotation")


def _norms(layer: nn.Module, trace: CallRecorder, dtype: torch.dtype) -> tuple[tuple[Norm, ...], Options]:
    """The norms of Q and K with the op's options for them, or neither if the op cannot take both."""
    norms, formulas = [], []
    for x in trace.rotations[0].args[:2]:
        if (name := _producing_child(trace, x)) is None:
            return (), {}
        module = getattr(layer, name)
        weight = getattr(module, "weight", None)
        norms.append(Norm(name, CheckedModule.of(module), None if weight is None else weight.dtype))
        # A launch would also skip the hooks of a norm's children.
        is_opaque = (
            is_hooked(module) or any(True for _ in module.children()) or not (weight is None or is_plain(weight))
        )
        formulas.append(None if is_opaque else formula_of(module, x.shape[-1]))
    weight_dtype = norms[0].weight_dtype
    if formulas[0] is None or formulas[0] != formulas[1] or weight_dtype != norms[1].weight_dtype:
        return (), {}
    return tuple(norms), {**formulas[0]._asdict(), "weight_dtype": weight_dtype or dtype}


def _producing_child(trace: CallRecorder, x: Tensor) -> str | None:
    """The child that made these heads from others like them, if it ran for nothing but the rotation."""
    rotation, names = trace.rotations[0], [name for name, _ in trace.children]
    for name, call in trace.children:
        if same_heads(call.result, x) and [getattr(arg, "shape", None) for arg in call.args] == [call.result.shape]:
            used_elsewhere = trace.is_read(x, call.stop, rotation.start) or trace.is_read(x, rotation.stop, None)
            return None if used_elsewhere or names.count(name) > 1 else name
    return None


def _goes_straight_to_cache(trace: CallRecorder) -> bool:
    """Whether the rotation can wait for the one `update`, which takes its K as it is, and a V like it."""
    if len(trace.updates) != 1 or len(trace.updates[0].args) < 3:
        return False
    rotation, update = trace.rotations[0], trace.updates[0]
    k, v = update.args[:2]
    used_before = any(trace.is_read(x, rotation.stop, update.start) for x in rotation.result)
    return k is rotation.result[1] and v is not k and (v.shape, v.dtype) == (k.shape, k.dtype) and not used_before


def _check_whole_layer(probe: LayerProbe, prologue: Prologue, new_class: type[nn.Module]) -> None:
    """Compare the swap with the layer on its own weights, device and dtype, and so with the kernels that will run."""
    layer, stock = probe.layer, type(probe.layer)
    wanted = list(probe.results(probe.forward))
    layer.__class__ = new_class
    try:
        got = list(probe.results(fused_forward(probe.forward, prologue)))
    finally:
        layer.__class__ = stock
    require_same_results(got, wanted, prologue.dtype)
