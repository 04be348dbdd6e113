"""The one-call norm."""

from typing import Any

from torch import Tensor

from rope_kernels.checks.views import require_floats, require_shape, require_tensor, show
from rope_kernels.ops.norm.op import NormForward
from rope_kernels.quantization.formats import Format, format_from_tuple, format_to_tuple
from rope_kernels.quantization.function import may_quantize, new_outputs
from rope_kernels.quantization.tensors import require_codes, require_quantized
from rope_kernels.runtime.dispatch import Binding, function, new_like


@may_quantize
def rms_norm(
    x: Tensor,
    weight: Tensor,
    *,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out: Tensor | None = None,
    quantize: Format | None = None,
    scales_out: Tensor | None = None,
    scale: Tensor | None = None,
    pdl: bool = True,
) -> Any:
    """RMSNorm of each row of `x`, or of `x + residual`, with the arithmetic of `NormForward`.

    Args:
        x: `[..., width]`, with a width of up to 32768. With `quantize` it has two axes.
        weight: `[width]`, in the dtype of `x`.
        residual: Like `x`. It is overwritten with the sum.
        eps: See `NormForward`.
        weight_offset: See `NormForward`.
        out: Exactly `x`, or a separate tensor of its shape. With `quantize` it gets the codes. By default a new one.
        quantize: See `NormForward`.
        scales_out: See `NormForward.execute`. By default a new tensor.
        scale: See `NormForward.execute`.
        pdl: See `Forward`.

    Returns:
        `out`. With `quantize`, the codes in `out` and their scales.

    Raises:
        TypeError: An argument is of the wrong kind, or the dtypes differ.
        ValueError: Shapes or devices disagree, an output overlaps another argument, or a tensor requires grad.

    Examples:
        >>> x, residual = torch.full((1, 4), 1.0), torch.full((1, 4), 2.0)
        >>> rk.rms_norm(x, torch.ones(4), residual=residual), residual
        (tensor([[1.0000, 1.0000, 1.0000, 1.0000]]), tensor([[3., 3., 3., 3.]]))
    """
    if quantize is not None:
        if require_tensor("x", x).dim() != 2:
            raise ValueError(f"x must have two axes with quantize, got shape {show(x.shape)}")
        out, scales_out = new_outputs(quantize, x, x.shape, x.shape, out, scales_out)
    elif out is None:
        out = new_like("x", x)
    tensors = {"x": x, "weight": weight, "out": out, "residual": residual, "scales_out": scales_out, "scale": scale}
    _rms_norm.call(tensors, (eps, weight_offset, pdl, *format_to_tuple(quantize)))
    return out if quantize is None else (out, scales_out)


@function("x", {"out": ("x",), "residual": (), "scales_out": ()}, optional=["residual", "scales_out", "scale"])
def _rms_norm(views: Any, eps: float, weight_offset: float, pdl: bool, *format_tuple: Any) -> Binding:
    quantize, shape = format_from_tuple(*format_tuple), views.x.shape
    dtype = require_floats(views.x, views.weight, views.residual, None if quantize else views.out)
    if not shape:
        raise ValueError("x must have at least one axis, got a scalar")
    width = int(shape[-1])
    require_shape(views.weight, (width,))
    if views.residual:
        require_shape(views.residual, shape)
    quantizer = quantize._for_width("width", width) if quantize else None
    require_codes(quantizer, views.out, shape)
    require_quantized(quantizer, views, shape)
    arithmetic = {"width": width, "eps": eps, "weight_offset": weight_offset, "residual": bool(views.residual)}
    options = {**arithmetic, "quantize": quantize, "dtype": dtype, "pdl": pdl}
    return Binding("rms_norm", NormForward, options, {name: name for name in vars(views)})
