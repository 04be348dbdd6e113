"""The one-call activations.

Each takes `x` of shape `[..., 2 * width]` if it is gated, else `[..., width]`, and returns `out` of shape
`[..., width]`: a new tensor unless one is given. Options and errors are those of `ActivationForward`.

Each also takes its `quantize`, `scales_out`, `scale` and `counts`. With a format it returns the codes and the scales.
With `counts` it is masked.
"""

from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from rope_kernels.ops.activation.binding import QuantizeOptions, activate
from rope_kernels.quantization.function import may_quantize


@may_quantize
def silu_and_mul(
    x: Tensor, up: Tensor | None = None, *, out: Tensor | None = None,
    round_activation: bool = False, pdl: bool = True, **more: Unpack[QuantizeOptions],
) -> Any:  # fmt: skip
    """SiLU of the first half of each row, times the second half.

    Examples:
        >>> rk.silu_and_mul(torch.randn(3, 16)).shape
        torch.Size([3, 8])
    """
    return activate(x, up, out, True, ("silu_and_mul", round_activation, pdl), more)


@may_quantize
def mul_and_silu(
    x: Tensor, up: Tensor | None = None, *, out: Tensor | None = None,
    round_activation: bool = False, pdl: bool = True, **more: Unpack[QuantizeOptions],
) -> Any:  # fmt: skip
    """The first half of each row, times SiLU of the second half.

    Examples:
        >>> rk.mul_and_silu(torch.randn(3, 16)).shape
        torch.Size([3, 8])
    """
    return activate(x, up, out, True, ("mul_and_silu", round_activation, pdl), more)


@may_quantize
def gelu_and_mul(
    x: Tensor, up: Tensor | None = None, *, out: Tensor | None = None,
    round_activation: bool = False, pdl: bool = True, **more: Unpack[QuantizeOptions],
) -> Any:  # fmt: skip
    """GELU (by erf) of the first half of each row, times the second half.

    Examples:
        >>> rk.gelu_and_mul(torch.randn(3, 16)).shape
        torch.Size([3, 8])
    """
    return activate(x, up, out, True, ("gelu_and_mul", round_activation, pdl), more)


@may_quantize
def gelu_tanh_and_mul(
    x: Tensor, up: Tensor | None = None, *, out: Tensor | None = None,
    round_activation: bool = False, pdl: bool = True, **more: Unpack[QuantizeOptions],
) -> Any:  # fmt: skip
    """GELU (by tanh) of the first half of each row, times the second half.

    Examples:
        >>> rk.gelu_tanh_and_mul(torch.randn(3, 16)).shape
        torch.Size([3, 8])
    """
    return activate(x, up, out, True, ("gelu_tanh_and_mul", round_activation, pdl), more)


@may_quantize
def fatrelu_and_mul(
    x: Tensor, up: Tensor | None = None, *, threshold: float = 0.0, out: Tensor | None = None,
    round_activation: bool = False, pdl: bool = True, **more: Unpack[QuantizeOptions],
) -> Any:  # fmt: skip
    """The first half of each row where it exceeds `threshold`, else 0, times the second half.

    Examples:
        >>> rk.fatrelu_and_mul(torch.randn(3, 16)).shape
        torch.Size([3, 8])
    """
    return activate(x, up, out, True, ("fatrelu_and_mul", round_activation, pdl, threshold), more)


@may_quantize
def silu_and_mul_with_clamp(
    x: Tensor, up: Tensor | None = None, *, limit: float, alpha: float = 1.0, beta: float = 0.0,
    out: Tensor | None = None, round_activation: bool = False, pdl: bool = True, **more: Unpack[QuantizeOptions],
) -> Any:  # fmt: skip
    """SwiGLU with the gate capped at `limit`, and the second half clamped to ±`limit` and raised by `beta`.

    Examples:
        >>> rk.silu_and_mul_with_clamp(torch.randn(3, 16), limit=7.0).shape
        torch.Size([3, 8])
    """
    return activate(x, up, out, True, ("silu_and_mul_with_clamp", round_activation, pdl, limit, alpha, beta), more)


@may_quantize
def swigluoai_and_mul(
    x: Tensor, up: Tensor | None = None, *, alpha: float = 1.702, limit: float = 7.0, out: Tensor | None = None,
    round_activation: bool = False, pdl: bool = True, **more: Unpack[QuantizeOptions],
) -> Any:  # fmt: skip
    """The clamped SwiGLU of gpt-oss, whose gates and multipliers alternate in each row.

    Examples:
        >>> rk.swigluoai_and_mul(torch.randn(3, 16)).shape
        torch.Size([3, 8])
    """
    return activate(x, up, out, True, ("swigluoai_and_mul", round_activation, pdl, alpha, limit), more)


@may_quantize
def swiglustep_and_mul(
    x: Tensor, up: Tensor | None = None, *, limit: float = 7.0, out: Tensor | None = None,
    round_activation: bool = False, pdl: bool = True, **more: Unpack[QuantizeOptions],
) -> Any:  # fmt: skip
    """SiLU of the first half of each row capped at `limit`, times the second half clamped to ±`limit`.

    Examples:
        >>> rk.swiglustep_and_mul(torch.randn(3, 16)).shape
        torch.Size([3, 8])
    """
    return activate(x, up, out, True, ("swiglustep_and_mul", round_activation, pdl, limit), more)


@may_quantize
def situ_and_mul(
    x: Tensor, up: Tensor | None = None, *, beta: float = 1.0, linear_beta: float | None = None,
    out: Tensor | None = None, round_activation: bool = False, pdl: bool = True, **more: Unpack[QuantizeOptions],
) -> Any:  # fmt: skip
    """Kimi K3's SiTU: tanh soft-caps the gate at `beta`, and the second half at `linear_beta` if given.

    Examples:
        >>> rk.situ_and_mul(torch.randn(3, 16)).shape
        torch.Size([3, 8])
    """
    return activate(x, up, out, True, ("situ_and_mul", round_activation, pdl, beta, linear_beta), more)


@may_quantize
def gelu(x: Tensor, *, out: Tensor | None = None, pdl: bool = True, **more: Unpack[QuantizeOptions]) -> Any:
    """GELU by erf, as `torch.nn.GELU()` is.

    Examples:
        >>> rk.gelu(torch.randn(3, 16)).shape
        torch.Size([3, 16])
    """
    return activate(x, None, out, False, ("gelu", False, pdl), more)


@may_quantize
def gelu_new(x: Tensor, *, out: Tensor | None = None, pdl: bool = True, **more: Unpack[QuantizeOptions]) -> Any:
    """GELU by tanh.

    Examples:
        >>> rk.gelu_new(torch.randn(3, 16)).shape
        torch.Size([3, 16])
    """
    return activate(x, None, out, False, ("gelu_new", False, pdl), more)


@may_quantize
def gelu_fast(x: Tensor, *, out: Tensor | None = None, pdl: bool = True, **more: Unpack[QuantizeOptions]) -> Any:
    """The same as `gelu_new`.

    Examples:
        >>> rk.gelu_fast(torch.randn(3, 16)).shape
        torch.Size([3, 16])
    """
    return activate(x, None, out, False, ("gelu_fast", False, pdl), more)


@may_quantize
def gelu_quick(x: Tensor, *, out: Tensor | None = None, pdl: bool = True, **more: Unpack[QuantizeOptions]) -> Any:
    """x times the logistic function of 1.702x.

    Examples:
        >>> rk.gelu_quick(torch.randn(3, 16)).shape
        torch.Size([3, 16])
    """
    return activate(x, None, out, False, ("gelu_quick", False, pdl), more)


@may_quantize
def relu_squared(x: Tensor, *, out: Tensor | None = None, pdl: bool = True, **more: Unpack[QuantizeOptions]) -> Any:
    """The square of max(x, 0).

    Examples:
        >>> rk.relu_squared(torch.randn(3, 16)).shape
        torch.Size([3, 16])
    """
    return activate(x, None, out, False, ("relu_squared", False, pdl), more)
