"""The one-call activations.

Each takes `x` of shape `[..., 2 * width]` if it is gated, else `[..., width]`, and returns `out` of shape
`[..., width]`: a new tensor unless one is given. Options and errors are those of `ActivationForward`.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rope_kernels.checks.views import require_floats, require_shape, require_tensor, show
from rope_kernels.ops.activation.formulas import ACTIVATIONS
from rope_kernels.ops.activation.op import ActivationForward
from rope_kernels.runtime import tracing
from rope_kernels.runtime.description import restore
from rope_kernels.runtime.dispatch import Binding, function


def silu_and_mul(
    x: Tensor, up: Tensor | None = None, *, out: Tensor | None = None, round_activation: bool = False, pdl: bool = True
) -> Tensor:
    """SiLU of the first half of each row, times the second half.

    Examples:
        >>> rk.silu_and_mul(torch.randn(3, 16)).shape
        torch.Size([3, 8])
    """
    return activate(x, up, out, True, ("silu_and_mul", round_activation, pdl))


def mul_and_silu(
    x: Tensor, up: Tensor | None = None, *, out: Tensor | None = None, round_activation: bool = False, pdl: bool = True
) -> Tensor:
    """The first half of each row, times SiLU of the second half.

    Examples:
        >>> rk.mul_and_silu(torch.randn(3, 16)).shape
        torch.Size([3, 8])
    """
    return activate(x, up, out, True, ("mul_and_silu", round_activation, pdl))


def gelu_and_mul(
    x: Tensor, up: Tensor | None = None, *, out: Tensor | None = None, round_activation: bool = False, pdl: bool = True
) -> Tensor:
    """GELU (by erf) of the first half of each row, times the second half.

    Examples:
        >>> rk.gelu_and_mul(torch.randn(3, 16)).shape
        torch.Size([3, 8])
    """
    return activate(x, up, out, True, ("gelu_and_mul", round_activation, pdl))


def gelu_tanh_and_mul(
    x: Tensor, up: Tensor | None = None, *, out: Tensor | None = None, round_activation: bool = False, pdl: bool = True
) -> Tensor:
    """GELU (by tanh) of the first half of each row, times the second half.

    Examples:
        >>> rk.gelu_tanh_and_mul(torch.randn(3, 16)).shape
        torch.Size([3, 8])
    """
    return activate(x, up, out, True, ("gelu_tanh_and_mul", round_activation, pdl))


def fatrelu_and_mul(
    x: Tensor,
    up: Tensor | None = None,
    *,
    threshold: float = 0.0,
    out: Tensor | None = None,
    round_activation: bool = False,
    pdl: bool = True,
) -> Tensor:
    """The first half of each row where it exceeds `threshold`, else 0, times the second half.

    Examples:
        >>> rk.fatrelu_and_mul(torch.randn(3, 16)).shape
        torch.Size([3, 8])
    """
    return activate(x, up, out, True, ("fatrelu_and_mul", round_activation, pdl, threshold))


def silu_and_mul_with_clamp(
    x: Tensor,
    up: Tensor | None = None,
    *,
    limit: float,
    alpha: float = 1.0,
    beta: float = 0.0,
    out: Tensor | None = None,
    round_activation: bool = False,
    pdl: bool = True,
) -> Tensor:
    """SwiGLU with the gate capped at `limit`, and the second half clamped to ±`limit` and raised by `beta`.

    Examples:
        >>> rk.silu_and_mul_with_clamp(torch.randn(3, 16), limit=7.0).shape
        torch.Size([3, 8])
    """
    return activate(x, up, out, True, ("silu_and_mul_with_clamp", round_activation, pdl, limit, alpha, beta))


def swigluoai_and_mul(
    x: Tensor,
    up: Tensor | None = None,
    *,
    alpha: float = 1.702,
    limit: float = 7.0,
    out: Tensor | None = None,
    round_activation: bool = False,
    pdl: bool = True,
) -> Tensor:
    """The clamped SwiGLU of gpt-oss, whose gates and multipliers alternate in each row.

    Examples:
        >>> rk.swigluoai_and_mul(torch.randn(3, 16)).shape
        torch.Size([3, 8])
    """
    return activate(x, up, out, True, ("swigluoai_and_mul", round_activation, pdl, alpha, limit))


def swiglustep_and_mul(
    x: Tensor,
    up: Tensor | None = None,
    *,
    limit: float = 7.0,
    out: Tensor | None = None,
    round_activation: bool = False,
    pdl: bool = True,
) -> Tensor:
    """SiLU of the first half of each row capped at `limit`, times the second half clamped to ±`limit`.

    Examples:
        >>> rk.swiglustep_and_mul(torch.randn(3, 16)).shape
        torch.Size([3, 8])
    """
    return activate(x, up, out, True, ("swiglustep_and_mul", round_activation, pdl, limit))


def situ_and_mul(
    x: Tensor,
    up: Tensor | None = None,
    *,
    beta: float = 1.0,
    linear_beta: float | None = None,
    out: Tensor | None = None,
    round_activation: bool = False,
    pdl: bool = True,
) -> Tensor:
    """Kimi K3's SiTU: tanh soft-caps the gate at `beta`, and the second half at `linear_beta` if given.

    Examples:
        >>> rk.situ_and_mul(torch.randn(3, 16)).shape
        torch.Size([3, 8])
    """
    return activate(x, up, out, True, ("situ_and_mul", round_activation, pdl, beta, linear_beta))


def gelu_new(x: Tensor, *, out: Tensor | None = None, pdl: bool = True) -> Tensor:
    """GELU by tanh.

    Examples:
        >>> rk.gelu_new(torch.randn(3, 16)).shape
        torch.Size([3, 16])
    """
    return activate(x, None, out, False, ("gelu_new", False, pdl))


def gelu_fast(x: Tensor, *, out: Tensor | None = None, pdl: bool = True) -> Tensor:
    """The same as `gelu_new`.

    Examples:
        >>> rk.gelu_fast(torch.randn(3, 16)).shape
        torch.Size([3, 16])
    """
    return activate(x, None, out, False, ("gelu_fast", False, pdl))


def gelu_quick(x: Tensor, *, out: Tensor | None = None, pdl: bool = True) -> Tensor:
    """x times the logistic function of 1.702x.

    Examples:
        >>> rk.gelu_quick(torch.randn(3, 16)).shape
        torch.Size([3, 16])
    """
    return activate(x, None, out, False, ("gelu_quick", False, pdl))


def relu_squared(x: Tensor, *, out: Tensor | None = None, pdl: bool = True) -> Tensor:
    """The square of max(x, 0).

    Examples:
        >>> rk.relu_squared(torch.randn(3, 16)).shape
        torch.Size([3, 16])
    """
    return activate(x, None, out, False, ("relu_squared", False, pdl))


def activate(x: Tensor, up: Tensor | None, out: Tensor | None, gated: bool, options: tuple[Any, ...]) -> Tensor:
    """`options` are a name or a described formula, `round_activation`, `pdl`, and the parameters in order."""
    if out is None:
        out = _new_output(x, gated and up is None)
    _activation.call({"x": x, "up": up, "out": out}, options)
    return out


def _new_output(x: Tensor, packed: bool) -> Tensor:
    if not isinstance(x, Tensor):
        require_tensor("x", x)
    return x.new_empty(*_output_shape(x.shape, packed))  # twice as fast as with a tuple


def _output_shape(shape: Sequence[int], packed: bool) -> tuple[int, ...]:
    if not shape:
        raise ValueError("x must have at least one axis, got a scalar")
    *leading, inputs = shape
    if packed and inputs % 2:
        raise ValueError(f"x must have an even last axis for a gated activation, got shape {show(shape)}")
    return (*leading, inputs // 2 if packed else inputs)


@function("x", {"out": ("x", "up")}, optional=["up"])
def _activation(views: Any, name: str, round_activation: bool, pdl: bool, *values: float | None) -> Binding | None:
    built_in = name in ACTIVATIONS
    formula = ACTIVATIONS[name] if built_in else restore(name)
    dtype, gated = require_floats(views.x, views.up, views.out), formula.gating != "plain"
    shape = _output_shape(views.x.shape, gated and not views.up)
    if views.up and not gated:
        raise ValueError(f"up must be None for {formula.name}, which is not gated, got a Tensor")
    for view in filter(None, (views.up, views.out)):
        require_shape(view, shape)
    if not shape[-1]:
        return None
    options = {"name": name, **dict(zip(formula.defaults, values, strict=True))} if built_in else {"name": formula}
    options |= {"width": int(shape[-1]), "round_activation": round_activation, "dtype": dtype, "pdl": pdl}
    return Binding(formula.name, ActivationForward, options, {"x": "x", "up": "up", "out": "out"})


def _define(name: str) -> None:
    gated, defaults = ACTIVATIONS[name].gating != "plain", ACTIVATIONS[name].defaults.items()
    options = ", ".join(["bool round_activation", *(f"float{'?' * (value is None)} {key}" for key, value in defaults)])
    tracing.define_op(
        f"{name}(Tensor x, {options}) -> Tensor",
        lambda x, rounded, *values: activate(x, None, None, gated, (name, rounded, True, *values)),
        lambda x, *_: _new_output(x, gated),
    )
    tracing.define_writer(
        f"{name}_into(Tensor x, Tensor(a!) out, {options}) -> ()",
        lambda x, out, rounded, *values: _activation.trace(
            {"x": x, "up": None, "out": out}, (name, rounded, True, *values)
        ),
    )


for _name in ACTIVATIONS:
    _define(_name)
