"""Decides whether the op that `from_config` builds does what the model's own code was seen to do."""

import copy
import warnings
from dataclasses import dataclass

import torch

import rope_kernels as rk
from rope_kernels.configs import ConfigWarning, fused_options, rope_options
from rope_kernels.tables.frequencies import table_amplitude
from tests.configs.defaults import levels
from tests.configs.probe import STEP, ProbeError, norm_weight, probe

OPS = {"rope": (rk.RoPEForward, rope_options), "fused": (rk.FusedRoPEForward, fused_options)}
ROWS = 128
# Of a head's largest value. FP32 sums in another order, and Ergo's float64 angles, stay below it.
TOLERANCE = 1e-5

_sightings = {}


@dataclass(frozen=True)
class Verdict:
    outcome: str  # "right", "wrong", "warned", "refused" or "not judged".
    detail: str = ""


def sightings_of(config):
    text = levels(config)[-1]
    key = type(text), repr(text.to_dict())
    if key not in _sightings:
        try:
            _sightings[key] = probe(copy.deepcopy(text))  # Some models write to their config.
        except ProbeError as error:
            _sightings[key] = str(error)
    if isinstance(_sightings[key], str):
        raise ProbeError(_sightings[key])
    return _sightings[key]


def turns(sighting):
    k = sighting.raw_qkv[1]
    return not torch.equal(k, k[:1].expand_as(k))


def judge(config, op_name, **overrides):
    """Judge the call without a layer type, and one for each type that the model's layers have."""
    overrides = {"dtype": torch.float32, "max_positions": ROWS} | overrides
    if op_name == "fused":
        overrides["cache_dtype"] = torch.float32
    layer_types = dict.fromkeys([None, *(getattr(levels(config)[-1], "layer_types", None) or ())])
    built = {layer_type: build(config, *OPS[op_name], layer_type, overrides) for layer_type in layer_types}
    if all(isinstance(result, Verdict) for result in built.values()):
        return max(built.values(), key=lambda verdict: verdict.outcome == "warned")
    try:
        sightings = sightings_of(config)
    except ProbeError as error:
        return Verdict("not judged", str(error))

    verdicts = []
    for sighting in sightings:
        own, general = built[sighting.layer_type], built[None]
        if isinstance(own, Verdict):
            if turns(sighting) or op_name == "fused" or own.outcome == "warned":
                verdicts.append(own)
        elif sighting.layer_type is not None or turns(sighting):
            verdicts.append(_compare(*own, sighting))
        # With no layer type, the op is that of the layers that turn.
        if general is not own and not isinstance(general, Verdict) and turns(sighting):
            verdicts.append(_compare(*general, sighting))
    if not any(map(turns, sightings)) and not isinstance(built[None], Verdict):
        verdicts.append(_compare(*built[None], sightings[0]))
    order = ["wrong", "refused", "warned", "right"]
    return min(verdicts, key=lambda verdict: order.index(verdict.outcome), default=Verdict("refused", "no RoPE"))


def build(config, op_class, read_options, layer_type, overrides):
    is_fused = op_class is rk.FusedRoPEForward
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConfigWarning)
        try:
            options = read_options(config, layer_type, overrides)
            op = op_class(**options)
            # The raw run has no norm, which in some models cancels the amplitude.
            plain = read_options(config, layer_type, overrides | {"qk_norm": False}) if is_fused else options
        except (TypeError, ValueError) as error:
            return Verdict("refused", str(error))
    ours = [str(warning.message) for warning in caught if warning.category is ConfigWarning]
    return Verdict("warned", " ".join(ours)) if ours else (op, options, plain.get("frequencies"))


def _compare(op, options, frequencies, sighting):
    try:
        _assert_same(op.prepare("cpu"), options, frequencies, sighting)
    except AssertionError as error:
        return Verdict("wrong", f"layer_type {sighting.layer_type}: {error}")
    return Verdict("right")


def _assert_same(op, options, frequencies, sighting):
    is_fused = isinstance(op, rk.FusedRoPEForward)
    seen, raw = (sighting.qkv if is_fused else sighting.raw_qkv), sighting.raw_qkv
    width = options["head_dim"]
    is_latent = "rotary_offset" in options and raw[1].shape[-1] > width
    if is_latent:  # The op has the end of each head, and the rest must not turn.
        for x in raw[:2]:
            rest = x[..., :-width]
            assert_close("the channels before the slice", rest, rest[:1].expand_as(rest), any_scale=x is raw[0])
        seen, raw = ([qkv[0][..., -width:], qkv[1][..., -width:], None] for qkv in (seen, raw))

    heads = _distinct_heads(raw[1])
    shapes = (raw[0].shape[1], len(heads), raw[1].shape[2])
    assert shapes == (options["num_heads"], options["num_kv_heads"], width), f"the model has heads and width {shapes}"
    q, k = (_without_amplitude(x[0], options, frequencies) for x in (raw[0], raw[1][:, heads]))
    # Some models move the pairs to the two halves of both Q and K, which attention scores do not notice.
    order = k[0].argsort()
    q, k = q[:, order], k[:, order]
    # A factor on all of Q, or the same root of it on Q and K, is the softmax scale. Any other is a wrong amplitude.
    k_factor = min((1, width**-0.25), key=lambda factor: abs(factor - _ramp_factor(k)))
    assert abs(_ramp_factor(k) / k_factor - 1) < 1e-3, f"K at position 0 is off by a factor of {_ramp_factor(k):.4g}"
    q, k = q / _ramp_factor(q), k / k_factor

    positions = sighting.positions
    if options.get("rotary_dim") == 0:
        positions = positions[0] if positions.dim() == 2 else positions
    assert (positions.dim() == 2) == bool(options["mrope_section"]), f"the model's positions are {positions.dim()}-D"
    q, k = (x.repeat(positions.shape[-1], 1, 1) for x in (q, k))
    q_out, k_out = torch.empty_like(q), torch.empty_like(k)
    tensors = {"positions": positions, "q_out": q_out, "k_out": k_out}
    if is_fused:
        v = torch.ones_like(k) if raw[2] is None else raw[2][:, heads].contiguous()
        assert v.shape[-1] == options.get("v_head_dim", width), f"the model's V has width {v.shape[-1]}"
        v_cache = torch.empty_like(v)[None]
        caches = {"k_cache": torch.empty_like(k)[None], "v_cache": v_cache, "slots": torch.arange(len(k))}
        op.execute(q, k, v, **tensors, **caches, **_weights(options, sighting))
        if seen[2] is not None and not torch.equal(raw[2], raw[1]):  # Where V is K, it has no write of its own.
            assert_close("V", v_cache[0], seen[2][:, heads])
    else:
        op.execute(q, k, **tensors)
    assert_close("K", k_out * k_factor, seen[1][:, heads][..., order])
    assert_close("Q", q_out, seen[0][..., order], any_scale=True)


def _distinct_heads(k):
    """Each head has its own part of the ramp, so equal ones are copies for grouped attention."""
    firsts = k[0, :, 0].tolist()
    return [firsts.index(value) for value in dict.fromkeys(firsts)]


def _ramp_factor(x):
    return float(x[0, -1] - x[0, 0]) / (x.shape[1] - 1) / STEP


def _without_amplitude(x, options, frequencies):
    x = x.clone()
    if frequencies is not None:
        start = options.get("rotary_offset", 0)
        x[:, start : start + options["rotary_dim"]] /= table_amplitude(frequencies)
    return x


def _weights(options, sighting):
    if not (options["qk_norm"] and options["norm_weights"]):
        return {}
    weight = norm_weight((options["head_dim"],))
    q_weight = weight if len(weight) in sighting.q_norm_widths else torch.ones_like(weight)
    return {"q_weight": q_weight, "k_weight": weight}


def assert_close(name, actual, expected, any_scale=False):
    if any_scale:
        actual, expected = (x / x.norm(dim=(1, 2), keepdim=True) for x in (actual, expected))
    error = ((actual - expected).abs() / expected.abs().amax(-1, keepdim=True)).max()
    assert error < TOLERANCE, f"{name} differs by {error:.2g}"
