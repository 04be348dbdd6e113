"""The projection's options and tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import gcd
from types import SimpleNamespace
from typing import Any, get_args

import torch
from torch import Tensor

from rope_kernels.checks.errors import LayoutError
from rope_kernels.checks.options import flag, integer, one_of
from rope_kernels.checks.tensors import Matrix, Rows, Sizes, Table, TensorSpec, Weight
from rope_kernels.checks.views import View
from rope_kernels.dtypes import STORAGE_TYPES, TORCH_TYPES
from rope_kernels.ops.activation import ActivationForward
from rope_kernels.ops.activation.op import AS_BYTES, modes_within
from rope_kernels.ops.fused import FusedRoPEForward
from rope_kernels.ops.projection import cost, fp8
from rope_kernels.ops.projection.direct.spec import DirectSpec
from rope_kernels.ops.projection.epilogues import IDENTITY, ActivationEpilogue, FusedEpilogue
from rope_kernels.ops.projection.spec import MAX_TOKENS, ProjectionSpec, WeightFormat
from rope_kernels.quantization import layouts
from rope_kernels.quantization.formats import Format, has_byte_option
from rope_kernels.runtime.devices import Stream
from rope_kernels.runtime.forward import OWN_TABLE, Forward
from rope_kernels.spec import Gpu

MAX_FEATURES = 2**24
HALF_DTYPES = (torch.bfloat16, torch.float16)
EPILOGUES: dict[type, Any] = {FusedRoPEForward: FusedEpilogue, ActivationForward: ActivationEpilogue}
# A mode's bit for a call whose `x_scale` is bytes. `AS_BYTES` is the same for its `scales_out`.
X_AS_BYTES = 2 * AS_BYTES


class ProjectionForward(Forward):
    """A GEMM for up to `max_tokens` tokens, with another op as its epilogue, so that op costs no launch.

    The product is summed in FP32, any scales multiply the sums, the bias is added, and the result is rounded to
    `dtype`, as a GEMM would store it. Then comes the arithmetic of `then`. The order of each sum depends on the options
    and the kind of GPU, never on the batch.

    Args:
        in_features: Columns of `x` and of the weight: a multiple of 8.
        out_features: Rows of the weight. `then` implies it.
        then: A `FusedRoPEForward` with a cache, an `ActivationForward` that is not masked and has no scale for each
            token, or `None` for the GEMM alone. It need not be prepared.
        bias: `execute` takes a bias.
        weight_format: `"fp8_tensor"`, `"fp8_channel"` or `"fp8_block"` for a weight of E4M3 codes, with one scale, one
            for each row, or one for each 128 by 128 block. It needs SM89 or later.
        x_format: With a `weight_format`, `StaticFP8()`, `FP8(None)` or `FP8(128)` in any layout, for an `x` of codes.
            By default `x` is in `dtype`, and is not quantized.
        constant_weights: A promise that no kernel in flight writes the weight or its scales, so that they may be read
            while earlier kernels still run. After writing them, synchronize once.
        dtype: `torch.bfloat16` or `torch.float16`. By default that of `then`, or BF16.
        alignment: See `Forward`. By default that of `then`, or 16.
        pdl: See `Forward`.

    Attributes:
        max_tokens: 64. With `constant_weights` it is 128 for 16-bit weights, and for FP8 with no `then` where `x` is
            codes and no scale changes along a row. For more, run your own GEMM and then the `then` op.

    Raises:
        TypeError: An option is of the wrong kind.
        ValueError: A size is impossible, or an option contradicts `then`.

    Examples:
        >>> silu = rk.ActivationForward("silu_and_mul", width=1024)
        >>> gate_up = rk.ProjectionForward(in_features=256, then=silu).prepare("cpu")
        >>> x, weight = torch.randn(4, 256, dtype=torch.bfloat16), torch.randn(2048, 256, dtype=torch.bfloat16)
        >>> gate_up.execute(x, weight, out=torch.empty(4, 1024, dtype=torch.bfloat16))
    """

    max_tokens = MAX_TOKENS

    def __init__(
        self,
        *,
        in_features: int,
        out_features: int | None = None,
        then: FusedRoPEForward | ActivationForward | None = None,
        bias: bool = False,
        weight_format: WeightFormat | None = None,
        x_format: Format | None = None,
        constant_weights: bool = False,
        dtype: torch.dtype | None = None,
        alignment: int | None = None,
        pdl: bool = True,
    ) -> None:
        if not isinstance(then, FusedRoPEForward | ActivationForward | None):
            raise TypeError(f"then must be a FusedRoPEForward, an ActivationForward or None, got {then!r}")
        if then is None and out_features is None:
            raise TypeError("out_features or then must be given, got neither")
        inherited: Mapping[str, Any] = then.options if then else {"dtype": torch.bfloat16, "alignment": 16}
        one_of("the dtype of then", inherited["dtype"], HALF_DTYPES)
        super().__init__(
            dtype=one_of("dtype", inherited["dtype"] if dtype is None else dtype, HALF_DTYPES),
            alignment=inherited["alignment"] if alignment is None else alignment,
            pdl=pdl,
        )
        self._in_features = integer("in_features", in_features, maximum=MAX_FEATURES, multiple_of=8)
        self._bias = flag("bias", bias)
        if weight_format is not None:
            one_of("weight_format", weight_format, get_args(WeightFormat))
        self._weight_format = weight_format
        self._x_format = fp8.checked_x_format(x_format, weight_format, self._in_features)
        self._constant_weights = flag("constant_weights", constant_weights)
        self._then = self._checked(then) if then else None
        self._epilogue: Any = self._then or ActivationForward(
            IDENTITY, width=integer("out_features", out_features), dtype=self._dtype, alignment=self._alignment
        )
        spec = self._spec(self._alignment, False)
        inputs, self.max_tokens = spec.epilogue.inputs, spec.token_tiles[-1]
        self._out_features = integer("out_features", sum(inputs.values()), maximum=MAX_FEATURES)
        if out_features is not None and integer("out_features", out_features) != self._out_features:
            raise ValueError(f"out_features must be {self._out_features}, which then reads, got {out_features}")
        tensor_specs = self._epilogue._tensors(False)
        self._argument_names = tuple(name for name in tensor_specs if name not in (*inputs, "up", OWN_TABLE))
        self._wanted = ", ".join(name for name in self._argument_names if not tensor_specs[name].refused)

    def execute(
        self,
        x: Tensor,
        weight: Tensor,
        *,
        bias: Tensor | None = None,
        weight_scale: Tensor | None = None,
        x_scale: Tensor | None = None,
        stream: Stream = None,
        **arguments: Tensor | None,
    ) -> None:
        """Check the arguments and launch one kernel. Errors are those of `RoPEForward.execute`.

        Args:
            x: `[T, in_features]`, with any row stride. More than `max_tokens` rows are a `NotServedError`.
            weight: `[out_features, in_features]` as `nn.Linear` holds it, with any row stride. Its rows are those of Q,
                K and V in that order, or those that the activation reads.
            bias: With that option, `[out_features]` in `dtype`.
            weight_scale: With a `weight_format`, FP32 with any strides: one element, `[N]` or `[N, 1]`, or
                `[⌈N/128⌉, ⌈K/128⌉]`, for a weight of `[N, K]`. It multiplies the codes.
            x_scale: With an `x_format`, the scales of `x` in its layout, or the one FP32 value of `StaticFP8`.
            stream: A `torch.Stream`, a `CUstream` or a handle. By default torch's current stream.
            **arguments: Those of `then.execute`, less its inputs. With no `then`, `out` of `[T, out_features]`.
                An output shares no element with any other argument.
        """
        tensors = {"x": x, "weight": weight, "bias": bias}
        tensors["weight_scale"], tensors["x_scale"] = weight_scale, x_scale
        for name in self._argument_names:
            tensors[name] = arguments.pop(name, None)
        if arguments:
            raise TypeError(f"execute takes {self._wanted} for then, got {', '.join(arguments)}")
        self._execute(tensors, stream)

    def _checked(self, then: Forward) -> Any:
        """A copy of `then`, with this op's alignment."""
        if then.options["dtype"] != self._dtype:
            raise ValueError(f"dtype must be {then.options['dtype']}, as that of then is, got {self._dtype}")
        kind = next(kind for kind in type(then).__mro__ if kind in EPILOGUES)
        EPILOGUES[kind].check(then)
        return kind(**{**then.options, "alignment": self._alignment})

    def _modes(self) -> list[int]:
        return modes_within(max(self._epilogue._modes()) & AS_BYTES | X_AS_BYTES * has_byte_option(self._x_format))

    def _mode(self, given: Mapping[str, Any]) -> int:
        of_out, of_x = (layouts.are_bytes(given.get(name)) for name in ("scales_out", "x_scale"))
        allowed: int = max(self._declarations)
        return (AS_BYTES * of_out | X_AS_BYTES * of_x) & allowed

    def _tensors(self, mode: int) -> Mapping[str, TensorSpec]:
        spec, rows, columns = self._spec(self._alignment, mode), self._out_features, self._in_features
        of_then = self._epilogue._tensors(mode & AS_BYTES)
        tensor_specs = {name: replace(declared, replaces=()) for name, declared in of_then.items()}
        if isinstance(out := tensor_specs.get("out"), Rows):
            tensor_specs["out"] = Table(self._dtype, "tokens", out.width, vector=out.vector).output()
        x, weight, vector = TORCH_TYPES[spec.x_dtype], TORCH_TYPES[spec.weight_dtype], gcd(16, columns)
        return {
            "x": DecodeRows(
                x, "tokens", columns, self.max_tokens, vector=vector, option="x_format" * bool(self._weight_format)
            ),
            "weight": Matrix(weight, rows, columns, vector=vector, hint=_WEIGHT_HINT, option="weight_format"),
            "bias": Weight(self._dtype, rows).only_if(self._bias, "the option bias is False"),
            **fp8.scale_specs(self._weight_format, spec.x_quantizer, rows, columns),
            **{name: declared for name, declared in tensor_specs.items() if name in (*self._argument_names, OWN_TABLE)},
        }

    def _spec_on(self, gpu: Gpu, access: int, mode: int) -> ProjectionSpec:
        return cost.fastest(replace(self._spec(access, mode), sm_count=gpu.sm_count), gpu)

    def _spec(self, access: int, mode: int) -> DirectSpec:
        then, kind = self._epilogue._spec(access, mode & AS_BYTES), EPILOGUES[type(self._epilogue)]
        of_x = self._x_format._quantizer()._replace(as_bytes=bool(mode & X_AS_BYTES)) if self._x_format else None
        operands = self._bias, self._weight_format, of_x, self._constant_weights
        return DirectSpec(STORAGE_TYPES[self._dtype], access, self._in_features, then, kind, *operands)

    def _reference(self, tensors: Any) -> None:
        """In float64, so that no bit depends on the batch or on torch's settings, short of a tie."""
        spec = self._spec(self._alignment, False)
        x = fp8.x_values(spec.x_quantizer, tensors.x, tensors.x_scale)
        product = (x @ fp8.weight_values(spec.weight_format, tensors.weight, tensors.weight_scale).T).float()
        y = (product if tensors.bias is None else product + tensors.bias.float()).to(self._dtype)
        widths = spec.epilogue.inputs
        inputs = dict(zip(widths, y.split(list(widths.values()), dim=1), strict=True))
        self._epilogue._reference(SimpleNamespace(**vars(tensors) | inputs, up=None))

    def _build_table(self, device: torch.device) -> Tensor | None:
        table: Tensor | None = self._epilogue._build_table(device)
        return table

    def _refill_table(self, table: Tensor) -> None:
        self._epilogue._refill_table(table)


_WEIGHT_HINT = "That is [out_features, in_features], as nn.Linear holds it."


@dataclass(frozen=True)
class DecodeRows(Table):
    max_tokens: int

    def describe(self, view: View, sizes: Sizes) -> Any:
        words = super().describe(view, sizes)
        if sizes["tokens"] > self.max_tokens:
            raise LayoutError(
                f"{view.name} must have at most {self.max_tokens} tokens, got {sizes['tokens']}: "
                "run your own GEMM, and then the op that follows it"
            )
        return words
