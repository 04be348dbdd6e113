"""The projection's options and tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from rope_kernels.checks.errors import LayoutError
from rope_kernels.checks.options import flag, integer, one_of
from rope_kernels.checks.tensors import Matrix, Sizes, Table, TensorSpec, Weight
from rope_kernels.checks.views import View
from rope_kernels.dtypes import STORAGE_TYPES
from rope_kernels.ops.activation import ActivationForward
from rope_kernels.ops.activation.language import Formula
from rope_kernels.ops.fused import FusedRoPEForward
from rope_kernels.ops.projection.epilogues import ActivationEpilogue, FusedEpilogue
from rope_kernels.ops.projection.spec import MAX_TOKENS, ProjectionSpec
from rope_kernels.runtime.devices import Stream
from rope_kernels.runtime.forward import OWN_TABLE, Forward

MAX_FEATURES = 2**24
HALF_DTYPES = (torch.bfloat16, torch.float16)
IDENTITY = Formula("plain", "plain", (), (0,))
EPILOGUES: dict[type, Any] = {FusedRoPEForward: FusedEpilogue, ActivationForward: ActivationEpilogue}


class ProjectionForward(Forward):
    """A GEMM for up to `max_tokens` tokens, with another op as its epilogue, so that op costs no launch.

    The product is summed in FP32, the bias is added, and the result is rounded to `dtype`, as a GEMM would store it.
    Then comes the arithmetic of `then`. The order of each sum depends on the geometry alone, never on the batch.

    Args:
        in_features: Columns of `x` and of the weight: a multiple of 8.
        out_features: Rows of the weight. `then` implies it.
        then: A `FusedRoPEForward` with a cache, an `ActivationForward` that neither quantizes nor is masked, or `None`
            for the GEMM alone. It need not be prepared.
        bias: `execute` takes a bias.
        dtype: `torch.bfloat16` or `torch.float16`. By default that of `then`, or BF16.
        alignment: See `Forward`. By default that of `then`, or 16.
        pdl: See `Forward`.

    Attributes:
        max_tokens: 32. For more, run your own GEMM and then the `then` op.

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
        self._then = self._checked(then) if then else None
        self._epilogue: Any = self._then or ActivationForward(
            IDENTITY, width=integer("out_features", out_features), dtype=self._dtype, alignment=self._alignment
        )
        inputs = self._spec(self._alignment, False).epilogue.inputs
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
        stream: Stream = None,
        **arguments: Tensor | None,
    ) -> None:
        """Check the arguments and launch one kernel. Errors are those of `RoPEForward.execute`.

        Args:
            x: `[T, in_features]`, with any row stride. More than `max_tokens` rows are a `NotServedError`.
            weight: `[out_features, in_features]` as `nn.Linear` holds it, with any row stride. Its rows are those of Q,
                K and V in that order, or those that the activation reads.
            bias: With that option, `[out_features]` in `dtype`.
            stream: A `torch.Stream`, a `CUstream` or a handle. By default torch's current stream.
            **arguments: Those of `then.execute`, less its inputs. With no `then`, `out` of `[T, out_features]`.
                An output shares no element with any other argument.
        """
        tensors = {"x": x, "weight": weight, "bias": bias}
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

    def _tensors(self, mode: bool) -> Mapping[str, TensorSpec]:
        tensor_specs = {
            name: replace(declared, replaces=()) for name, declared in self._epilogue._tensors(False).items()
        }
        if out := tensor_specs.get("out"):
            tensor_specs["out"] = Table(self._dtype, "tokens", out.width, vector=out.vector).output()
        return {
            "x": DecodeRows(self._dtype, "tokens", self._in_features, vector=8),
            "weight": Matrix(self._dtype, self._out_features, self._in_features, vector=8, hint=_WEIGHT_HINT),
            "bias": Weight(self._dtype, self._out_features).only_if(self._bias, "the option bias is False"),
            **{name: declared for name, declared in tensor_specs.items() if name in (*self._argument_names, OWN_TABLE)},
        }

    def _spec(self, access: int, mode: bool) -> ProjectionSpec:
        then, kind = self._epilogue._spec(access, False), EPILOGUES[type(self._epilogue)]
        return ProjectionSpec(STORAGE_TYPES[self._dtype], access, self._in_features, then, kind, self._bias)

    def _reference(self, tensors: Any) -> None:
        """In float64, so that no bit depends on the batch or on torch's settings, short of a tie."""
        product = (tensors.x.double() @ tensors.weight.double().T).float()
        y = (product if tensors.bias is None else product + tensors.bias.float()).to(self._dtype)
        widths = self._spec(self._alignment, False).epilogue.inputs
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
    def describe(self, view: View, sizes: Sizes) -> Any:
        words = super().describe(view, sizes)
        if sizes["tokens"] > MAX_TOKENS:
            raise LayoutError(
                f"{view.name} must have at most {MAX_TOKENS} tokens, got {sizes['tokens']}: "
                "run your own GEMM, and then the op that follows it"
            )
        return words
