"""The torch backend's half of a quantized op: from the plain result to the outputs."""

from torch import Tensor

from rope_kernels.quantization import arithmetic, layouts
from rope_kernels.spec import Quantizer


def quantize_into(
    quantizer: Quantizer, y: Tensor, out: Tensor, scales_out: Tensor | None, scale: Tensor | None, *, padding: bool
) -> None:
    """Write the codes and scales of `y`. With `padding`, zero the rows of tiled scales past those of `y`."""
    quantizer = layouts.for_scales(quantizer, scales_out)
    codes, stored = arithmetic.encode(quantizer, y, scale)
    out.copy_(codes.view(out.shape))
    if scales_out is not None and stored is not None:
        layouts.write(quantizer, scales_out, stored, padding=padding)


def round_trip(quantizer: Quantizer, y: Tensor, scale: Tensor | None) -> Tensor:
    return arithmetic.decode(quantizer, *arithmetic.encode(quantizer, y, scale), scale)
