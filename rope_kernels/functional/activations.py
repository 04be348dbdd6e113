"""The one-call activations.

Each takes `x` of shape `[..., 2 * width]` if it is gated, else `[..., width]`, and returns `out` of shape
`[..., width]`: a new tensor unless one is given. Options and errors are those of `ActivationForward`.
"""

from functools import partial

from torch import Tensor
from torch.compiler import is_compiling

from rope_kernels.checks.tensors import require_tensor
from rope_kernels.functional.bindings import activation_shape, bind_activation
from rope_kernels.functional.dispatch import dispatch
from rope_kernels.functional.library import register, trace
from rope_kernels.reference.activations import ACTIVATIONS


def silu_and_mul(x: Tensor, *, out: Tensor | None = None, round_activation: bool = False) -> Tensor:
    """SiLU of the first half of each row, times the second half.

    Examples:
        >>> rk.silu_and_mul(torch.randn(3, 16)).shape
        torch.Size([3, 8])
    """
    return _call("silu_and_mul", x, out, round_activation)


def mul_and_silu(x: Tensor, *, out: Tensor | None = None, round_activation: bool = False) -> Tensor:
    """The first half of each row, times SiLU of the second half.

    Examples:
        >>> rk.mul_and_silu(torch.randn(3, 16)).shape
        torch.Size([3, 8])
    """
    return _call("mul_and_silu", x, out, round_activation)


def gelu_and_mul(x: Tensor, *, out: Tensor | None = None, round_activation: bool = False) -> Tensor:
    """GELU (by erf) of the first half of each row, times the second half.

    Examples:
        >>> rk.gelu_and_mul(torch.randn(3, 16)).shape
        torch.Size([3, 8])
    """
    return _call("gelu_and_mul", x, out, round_activation)


def gelu_tanh_and_mul(x: Tensor, *, out: Tensor | None = None, round_activation: bool = False) -> Tensor:
    """GELU (by tanh) of the first half of each row, times the second half.

    Examples:
        >>> rk.gelu_tanh_and_mul(torch.randn(3, 16)).shape
        torch.Size([3, 8])
    """
    return _call("gelu_tanh_and_mul", x, out, round_activation)


def fatrelu_and_mul(
    x: Tensor, *, threshold: float = 0.0, out: Tensor | None = None, round_activation: bool = False
) -> Tensor:
    """The first half of each row where it exceeds `threshold`, else 0, times the second half.

    Examples:
        >>> rk.fatrelu_and_mul(torch.randn(3, 16)).shape
        torch.Size([3, 8])
    """
    return _call("fatrelu_and_mul", x, out, round_activation, threshold)


def silu_and_mul_with_clamp(
    x: Tensor,
    *,
    limit: float,
    alpha: float = 1.0,
    beta: float = 0.0,
    out: Tensor | None = None,
    round_activation: bool = False,
) -> Tensor:
    """SwiGLU with the gate capped at `limit`, and the second half clamped to ±`limit` and raised by `beta`.

    Examples:
        >>> rk.silu_and_mul_with_clamp(torch.randn(3, 16), limit=7.0).shape
        torch.Size([3, 8])
    """
    return _call("silu_and_mul_with_clamp", x, out, round_activation, limit, alpha, beta)


def swigluoai_and_mul(
    x: Tensor, *, alpha: float = 1.702, limit: float = 7.0, out: Tensor | None = None, round_activation: bool = False
) -> Tensor:
    """The clamped SwiGLU of gpt-oss, whose gates and multipliers alternate in each row.

    Examples:
        >>> rk.swigluoai_and_mul(torch.randn(3, 16)).shape
        torch.Size([3, 8])
    """
    return _call("swigluoai_and_mul", x, out, round_activation, alpha, limit)


def swiglustep_and_mul(
    x: Tensor, *, limit: float = 7.0, out: Tensor | None = None, round_activation: bool = False
) -> Tensor:
    """SiLU of the first half of each row capped at `limit`, times the second half clamped to ±`limit`.

    Examples:
        >>> rk.swiglustep_and_mul(torch.randn(3, 16)).shape
        torch.Size([3, 8])
    """
    return _call("swiglustep_and_mul", x, out, round_activation, limit)


def situ_and_mul(
    x: Tensor,
    *,
    beta: float = 1.0,
    linear_beta: float | None = None,
    out: Tensor | None = None,
    round_activation: bool = False,
) -> Tensor:
    """Kimi K3's SiTU: tanh soft-caps the gate at `beta`, and the second half at `linear_beta` if given.

    Examples:
        >>> rk.situ_and_mul(torch.randn(3, 16)).shape
        torch.Size([3, 8])
    """
    return _call("situ_and_mul", x, out, round_activation, beta, linear_beta)


def gelu_new(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """GELU by tanh.

    Examples:
        >>> rk.gelu_new(torch.randn(3, 16)).shape
        torch.Size([3, 16])
    """
    return _call("gelu_new", x, out, False)


def gelu_fast(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The same as `gelu_new`.

    Examples:
        >>> rk.gelu_fast(torch.randn(3, 16)).shape
        torch.Size([3, 16])
    """
    return _call("gelu_fast", x, out, False)


def gelu_quick(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """x times the logistic function of 1.702x.

    Examples:
        >>> rk.gelu_quick(torch.randn(3, 16)).shape
        torch.Size([3, 16])
    """
    return _call("gelu_quick", x, out, False)


def relu_squared(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The square of max(x, 0).

    Examples:
        >>> rk.relu_squared(torch.randn(3, 16)).shape
        torch.Size([3, 16])
    """
    return _call("relu_squared", x, out, False)


def _call(name: str, x: Tensor, out: Tensor | None, *options: float | None) -> Tensor:
    """`options` are `round_activation`, then the activation's parameters in their declared order."""
    compiling = is_compiling()
    if out is None:
        result: Tensor = trace(name, x, *options) if compiling else _run(name, x, *options)
        return result
    if compiling:
        trace(name + "_into", x, out, *options)
    else:
        _run_into(name, x, out, *options)
    return out


def _run(name: str, x: Tensor, *options: float | None) -> Tensor:
    out = _allocate(name, x)
    _run_into(name, x, out, *options)
    return out


def _run_into(name: str, x: Tensor, out: Tensor, *options: float | None) -> None:
    dispatch(bind_activation, (x, out), name, *options)


def _allocate(name: str, x: Tensor, *_: float | None) -> Tensor:
    if not isinstance(x, Tensor):
        require_tensor("x", x)
    return x.new_empty(*activation_shape(name, x))


def _register(name: str) -> None:
    defaults = ACTIVATIONS[name].defaults.items()
    options = ", ".join(["bool round_activation", *(f"float{'?' * (value is None)} {key}" for key, value in defaults)])
    register(name, f"(Tensor x, {options}) -> Tensor", partial(_run, name), partial(_allocate, name))
    register(name + "_into", f"(Tensor x, Tensor(a!) out, {options}) -> ()", partial(_run_into, name))


for _name in ACTIVATIONS:
    _register(_name)
