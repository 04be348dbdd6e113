"""The activation op's options and tensors."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from rope_kernels.checks.options import flag, integer, one_of
from rope_kernels.checks.tensors import Counts, ExpertRows, Rows, Table, TensorSpec
from rope_kernels.dtypes import STORAGE_TYPES
from rope_kernels.ops.activation import reference
from rope_kernels.ops.activation.formulas import ACTIVATIONS
from rope_kernels.ops.activation.language import Formula
from rope_kernels.ops.activation.spec import ActivationSpec
from rope_kernels.quantization import layouts
from rope_kernels.quantization.formats import Format, checked_format, has_byte_option
from rope_kernels.quantization.tensors import codes_spec, scale_specs
from rope_kernels.runtime.devices import Stream
from rope_kernels.runtime.forward import Forward

MAX_WIDTH = 2**30
# The bits of a mode: the call has `up`, and it chooses bytes for its scales.
SEPARATE, AS_BYTES = 1, 2


def modes_within(bits: int) -> list[int]:
    return [mode for mode in range(bits + 1) if mode & bits == mode]


class ActivationForward(Forward):
    """Applies an activation to each row, in FP32.

    g is the first half of a row and u the second, σ is the logistic function, and h is min(g, limit).

    | Name | Parameters | Value |
    |---|---|---|
    | `silu_and_mul` | | gσ(g)·u |
    | `mul_and_silu` | | g·uσ(u) |
    | `gelu_and_mul` | | `gelu`(g)·u |
    | `gelu_tanh_and_mul` | | `gelu_new`(g)·u |
    | `fatrelu_and_mul` | `threshold=0.0` | (g if g > threshold else 0)·u |
    | `silu_and_mul_with_clamp` | `limit`, `alpha=1.0`, `beta=0.0` | hσ(alpha·h)·(clamp(u, ±limit) + beta) |
    | `swigluoai_and_mul` | `alpha=1.702`, `limit=7.0` | The same with beta = 1, but g and u alternate, g first |
    | `swiglustep_and_mul` | `limit=7.0` | min(gσ(g), limit)·clamp(u, ±limit) |
    | `situ_and_mul` | `beta=1.0`, `linear_beta=None` | beta·tanh(g/beta)·σ(g)·(u, capped likewise by linear_beta) |
    | `gelu` | | ½x(1 + erf(x/√2)) |
    | `gelu_new`, `gelu_fast` | | ½x(1 + tanh(√(2/π)(x + 0.044715x³))) |
    | `gelu_quick` | | xσ(1.702x) |
    | `relu_squared` | | max(x, 0)² |

    Args:
        name: One of the above, or a function that `activation` made of your own formula.
        width: Outputs in a row. A gated activation reads twice as many inputs.
        round_activation: Round the activated gate to `dtype` before the multiply, as eager PyTorch does. It changes
            nothing in a plain activation.
        quantize: A `Format`. The outputs are then its codes and scales of what the plain op would have stored.
        masked: The tensors have a leading expert axis, and `counts` says how many of each expert's rows are live.
        dtype: See `Forward`.
        alignment: See `Forward`.
        pdl: See `Forward`.
        **parameters: The activation's own, which are compiled in.

    Raises:
        TypeError: A parameter is missing, or belongs to another activation.
        ValueError: The name is unknown, or a value is out of range, or the format does not take the width.

    Examples:
        >>> silu = rk.ActivationForward("silu_and_mul", width=14336).prepare("cpu")
        >>> x = torch.randn(4, 2 * 14336, dtype=torch.bfloat16)
        >>> silu.execute(x, out=torch.empty(4, 14336, dtype=torch.bfloat16))
    """

    _custom: Formula | None = None  # a user's own

    def __init__(
        self,
        name: str | Callable[..., Any] | Formula,
        *,
        width: int,
        round_activation: bool = False,
        quantize: Format | None = None,
        masked: bool = False,
        dtype: torch.dtype = torch.bfloat16,
        alignment: int = 16,
        pdl: bool = True,
        **parameters: float | None,
    ) -> None:
        super().__init__(dtype=dtype, alignment=alignment, pdl=pdl)
        if isinstance(name, Formula) or hasattr(name, "definition"):
            if isinstance(name, Formula) and parameters:
                raise TypeError(f"{name.name} has its parameters already, got {', '.join(parameters)}")
            self._custom = name if isinstance(name, Formula) else name.definition.formula(parameters)
        else:
            self._name = ACTIVATIONS[one_of("name", name, ACTIVATIONS)].name  # type: ignore[index]
            self._parameters = tuple(ACTIVATIONS[self._name].parameters(parameters).items())
        formula = self._formula()
        self._width = integer("width", width, maximum=MAX_WIDTH)
        self._round_activation = flag("round_activation", round_activation) and formula.gating != "plain"
        if self._round_activation and len(formula.results) == 1:
            raise ValueError(f"round_activation needs {formula.name} to return its gate and its multiplier apart")
        self._quantize, self._masked = checked_format(quantize, "width", self._width), flag("masked", masked)

    def execute(
        self,
        x: torch.Tensor,
        up: torch.Tensor | None = None,
        *,
        out: torch.Tensor,
        scales_out: torch.Tensor | None = None,
        scale: torch.Tensor | None = None,
        counts: torch.Tensor | None = None,
        stream: Stream = None,
    ) -> None:
        """Check the arguments and launch one kernel. Errors are those of `RoPEForward.execute`.

        Args:
            x: `[..., 2 * width]` if gated, else `[..., width]`, with one stride between all its rows. With
                `quantize` it has two axes. With `masked` it has three, `[E, M, ·]`, and any strides on the first two.
            up: If gated, u as a tensor of its own. Then `x` is g alone, and both are `[..., width]`.
            out: `[..., width]`, likewise. It shares no element with an input, or is exactly one of its width. With
                `quantize` it gets the codes.
            scales_out: The scales of a format that has them, in its layout. The format's `allocate` makes both outputs.
            scale: For `StaticFP8` and `NVFP4`, an FP32 tensor of one element, or with `masked` one for each expert.
            counts: With `masked`, int32 or int64 `[E]`, read on the device and clamped to [0, M]. A row at or past its
                count is neither read nor written.
            stream: A `torch.Stream`, a `CUstream` or a handle. By default torch's current stream.
        """
        tensors = {"x": x, "up": up, "out": out, "scales_out": scales_out, "scale": scale, "counts": counts}
        self._execute(tensors, stream)

    def _formula(self) -> Formula:
        return self._custom or ACTIVATIONS[self._name].formula(dict(self._parameters))

    def _options(self) -> dict[str, Any]:
        return super()._options() | ({} if self._custom else dict(self._parameters))

    def _derived_options(self) -> dict[str, Any]:
        return {"name": self._custom or self._name}

    def _modes(self) -> list[int]:
        return modes_within(SEPARATE * (self._formula().gating != "plain") | AS_BYTES * has_byte_option(self._quantize))

    def _mode(self, given: Mapping[str, Any]) -> int:
        """Of those that the op has, so that the checks name a tensor that it does not take."""
        wanted = SEPARATE * ("up" in given) | AS_BYTES * layouts.are_bytes(given.get("scales_out"))
        allowed: int = max(self._declarations)
        return wanted & allowed

    def _tensors(self, mode: int) -> Mapping[str, TensorSpec]:
        spec = self._spec(self._alignment, mode)
        row = self._rows(self._dtype, self._width, spec.widest_vector)
        out = row.output("x", "up")
        packed = self._rows(self._dtype, 2 * self._width, row.vector * (2 if spec.gating == "alternating" else 1))
        if quantizer := spec.quantizer:
            codes = self._rows(layouts.codes_dtype(quantizer), quantizer.code_bytes(self._width))
            out = codes_spec(codes, spec, quantizer, self._width)
        return {
            "x": row if spec.gating in ("plain", "separate") else packed,
            "out": out,
            "up": row.only_if(spec.gating == "separate", "the activation is not gated"),
            **scale_specs(quantizer, self._width, masked=self._masked),
            "counts": Counts().only_if(self._masked, "masked is False"),
        }

    def _rows(self, dtype: torch.dtype, width: int, vector: int = 1) -> TensorSpec:
        if self._masked:
            return ExpertRows(dtype, width, vector=vector)
        return Table(dtype, "tokens", width, vector=vector) if self._quantize else Rows(dtype, width, vector=vector)

    def _spec(self, access: int, mode: int) -> ActivationSpec:
        formula = self._formula()
        return ActivationSpec(
            STORAGE_TYPES[self._dtype],
            access,
            formula,
            "separate" if mode & SEPARATE else formula.gating,
            self._width,
            self._round_activation,
            self._quantize._quantizer()._replace(as_bytes=bool(mode & AS_BYTES)) if self._quantize else None,
            self._masked,
        )

    def _reference(self, tensors: Any) -> None:
        reference.run(self._spec(self._alignment, False), tensors)
