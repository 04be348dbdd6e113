"""What the one-call functions share when they quantize."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, ParamSpec, Protocol, cast, overload

import torch
from torch import Tensor

from rope_kernels.quantization import layouts
from rope_kernels.quantization.formats import Format, require_format

Arguments = ParamSpec("Arguments")
Outputs = tuple[Tensor, Tensor | None]


class MayQuantize(Protocol[Arguments]):
    @overload
    def __call__(self, *args: Any, round_trip: Literal[True], **kwargs: Any) -> Tensor: ...
    @overload
    def __call__(self, *args: Any, quantize: Format, **kwargs: Any) -> Outputs: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Tensor: ...


def may_quantize(function: Callable[Arguments, Any]) -> MayQuantize[Arguments]:
    """Tells a type checker that the function returns a tensor, or with a format its codes and scales."""
    return cast(MayQuantize[Arguments], function)


def new_outputs(
    quantize: Format,
    x: Tensor,
    shape: Sequence[int],
    rows: Sequence[int],
    out: Tensor | None,
    scales_out: Tensor | None,
) -> Outputs:
    """The codes and scales for a result of `shape`, quantized as `rows`. Those not given are allocated."""
    quantizer = require_format(quantize)._quantizer()
    if out is None:
        out = torch.empty(layouts.codes_shape(quantizer, shape), dtype=layouts.codes_dtype(quantizer), device=x.device)
    if scales_out is None:
        # DeepGEMM checks the scales of an expert's dead rows too.
        scales_out = layouts.new_scales(quantizer, rows, x.device, zeroed=len(rows) == 3)
    return out, scales_out
