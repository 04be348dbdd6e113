"""Gated and plain activations."""

import inspect
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import torch

from rope_kernels.arguments import ActivationArguments, output_places
from rope_kernels.checks.options import finite, flag, integer, one_of, positive
from rope_kernels.checks.tensors import Operand, TensorChecks, require_tensor
from rope_kernels.devices import Stream
from rope_kernels.dtypes import STORAGE_TYPES
from rope_kernels.forward import Forward
from rope_kernels.reference.activations import ACTIVATIONS, activate
from rope_kernels.spec import ActivationSpec

MAX_WIDTH = 2**30


class ActivationForward(Forward):
    """Applies an activation to each row, in FP32.

    g is the first half of a row and u the second, σ is the logistic function, and h is min(g, limit).

    | Name | Parameters | Value |
    |---|---|---|
    | `silu_and_mul` | | gσ(g)·u |
    | `mul_and_silu` | | g·uσ(u) |
    | `gelu_and_mul` | | ½g(1 + erf(g/√2))·u |
    | `gelu_tanh_and_mul` | | `gelu_new`(g)·u |
    | `fatrelu_and_mul` | `threshold=0.0` | (g if g > threshold else 0)·u |
    | `silu_and_mul_with_clamp` | `limit`, `alpha=1.0`, `beta=0.0` | hσ(alpha·h)·(clamp(u, ±limit) + beta) |
    | `swigluoai_and_mul` | `alpha=1.702`, `limit=7.0` | The same with beta = 1, but g and u alternate, g first |
    | `swiglustep_and_mul` | `limit=7.0` | min(gσ(g), limit)·clamp(u, ±limit) |
    | `situ_and_mul` | `beta=1.0`, `linear_beta=None` | beta·tanh(g/beta)·σ(g)·(u, capped likewise by linear_beta) |
    | `gelu_new`, `gelu_fast` | | ½x(1 + tanh(√(2/π)(x + 0.044715x³))) |
    | `gelu_quick` | | xσ(1.702x) |
    | `relu_squared` | | max(x, 0)² |

    Args:
        name: One of the above.
        width: Outputs in a row. A gated activation reads twice as many inputs.
        round_activation: Round the activated gate to `dtype` before the multiply, as eager PyTorch does. It changes
            nothing in a plain activation.
        dtype: See `Forward`.
        alignment: See `Forward`.
        pdl: See `Forward`.
        **parameters: The activation's own, which are compiled in.

    Raises:
        TypeError: A parameter is missing, or belongs to another activation.
        ValueError: The name is unknown, or a value is out of range.

    Examples:
        >>> silu = rk.ActivationForward("silu_and_mul", width=14336).prepare("cpu")
        >>> x = torch.randn(4, 2 * 14336, dtype=torch.bfloat16)
        >>> silu.execute(x, out=torch.empty(4, 14336, dtype=torch.bfloat16))
    """

    _OUTPUTS = output_places(ActivationArguments, out="x")

    def __init__(
        self,
        name: str,
        *,
        width: int,
        round_activation: bool = False,
        dtype: torch.dtype = torch.bfloat16,
        alignment: int = 16,
        pdl: bool = True,
        **parameters: float | None,
    ) -> None:
        super().__init__(dtype=dtype, alignment=alignment, pdl=pdl)
        self._name = one_of("name", name, ACTIVATIONS)
        self._gating = ACTIVATIONS[name].gating
        self._width = integer("width", width, maximum=MAX_WIDTH)
        self._round_activation = flag("round_activation", round_activation) and self._gating != "plain"
        self._parameters = _checked_parameters(name, parameters)
        self._vector = self._spec(self._alignment, in_place=False).widest_vector

    def execute(self, x: torch.Tensor, *, out: torch.Tensor, stream: Stream = None) -> None:
        """Check the arguments and launch one kernel. Errors are those of `RoPEForward.execute`.

        Args:
            x: `[..., 2 * width]` if gated, else `[..., width]`, with one stride between all its rows.
            out: `[..., width]`, likewise. It shares no element with `x`, or for a plain activation is exactly `x`.
            stream: A `torch.cuda.Stream`, a `CUstream` or a handle. By default torch's current stream.
        """
        self._execute((x, out), stream)

    def _spec(self, access: int, in_place: bool) -> ActivationSpec:
        dtype = STORAGE_TYPES[self._dtype]
        return ActivationSpec(
            dtype, access, self._name, self._gating, self._parameters, self._width, self._round_activation
        )

    def _describe(self, checks: TensorChecks, *tensors: Any) -> Sequence[Operand | None]:
        x, out = tensors
        leading, vector = require_tensor("x", x).shape[:-1], self._vector
        checks.tokens = prod(leading)
        inputs = self._width if self._gating == "plain" else 2 * self._width
        return [
            checks.rows(
                "x", x, self._dtype, (*leading, inputs), 2 * vector if self._gating == "alternating" else vector
            ),
            checks.rows("out", out, self._dtype, (*leading, self._width), vector),
        ]

    def _reference(self, *tensors: Any) -> None:
        activate(self._spec(self._alignment, in_place=False), *tensors)


def _checked_parameters(name: str, given: Mapping[str, float | None]) -> tuple[tuple[str, float | None], ...]:
    defaults = ACTIVATIONS[name].defaults
    if foreign := [key for key in given if key not in defaults]:
        raise TypeError(f"{name} takes {', '.join(defaults) or 'no parameters'}, got {', '.join(foreign)}")
    checked: dict[str, float | None] = {}
    for key, value in {**defaults, **given}.items():
        if value is inspect.Parameter.empty:
            raise TypeError(f"{name} needs the parameter {key}")
        if key == "linear_beta" and value in (None, -1):  # vLLM spells "none" as -1
            checked[key] = None
        else:
            checked[key] = (positive if key == "limit" or name == "situ_and_mul" else finite)(key, value)
            if value and not 1e-37 < abs(value) < 1e37:
                raise ValueError(f"{key} must be within FP32's range, got {value}")
    return tuple(checked.items())
