"""The one-call projection, for any number of tokens."""

import functools
import inspect
from collections.abc import Callable, Hashable
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from rope_kernels.checks.errors import NotServedError
from rope_kernels.checks.overlap import require_separate
from rope_kernels.checks.views import View, require_floats, require_shape, require_tensor, show
from rope_kernels.ops.activation import ActivationForward
from rope_kernels.ops.fused import FusedRoPEForward
from rope_kernels.ops.projection.direct.spec import BLOCK_TOKENS
from rope_kernels.ops.projection.op import ProjectionForward
from rope_kernels.runtime import dispatch, tracing
from rope_kernels.runtime.description import describe, restore
from rope_kernels.runtime.forward import live_op, prepare_outside_pools
from rope_kernels.runtime.plan import Plans
from rope_kernels.torch_private import constant_when_traced

Then = FusedRoPEForward | ActivationForward | None
OUTPUTS: dict[str, tuple[str, ...]] = dict.fromkeys(
    ("out", "q_out", "k_out", "v_out", "gate_out", "k_cache", "v_cache"), ()
)


def project(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    then: Then = None,
    out: Tensor | None = None,
    **arguments: Tensor | None,
) -> Tensor:
    """`F.linear(x, weight, bias)` followed by `then`, for any number of tokens.

    Up to 32 tokens it is one launch of `ProjectionForward`. With more tokens, on a CPU, or where that kernel
    does not serve the dtype, the layout or `in_features`, it is torch's GEMM and then the `then` op. The two can differ
    by a rounding. A weight shape's first call prepares both, so make one before capturing a CUDA graph.

    Args:
        x: `[..., in_features]`. Its leading axes are the tokens, which the `arguments` have on one axis.
        weight: `[out_features, in_features]`, as in `ProjectionForward.execute`.
        bias: `[out_features]`.
        then: As in `ProjectionForward`, but it may be FP32, and must not quantize. It need not be prepared.
        out: Where the result goes, sharing no element with any other argument. For Q it may also be named `q_out`.
            It must be contiguous unless `x` has two axes.
        **arguments: The other tensors of `then.execute`, less its inputs.

    Returns:
        `out`, or a new tensor: the product, its activation `[..., width]`, or Q as `[..., num_heads, head_dim]`.

    Raises:
        TypeError: An argument is missing, unknown, or of the wrong kind or dtype. Nothing was written.
        ValueError: A shape or a device is wrong, or an output overlaps another argument. Nothing was written.
        NotServedError: The `then` op does not serve the device, or the layout of one of its own tensors.

    Examples:
        >>> x, weight = torch.randn(100, 256, dtype=torch.bfloat16), torch.randn(2048, 256, dtype=torch.bfloat16)
        >>> rk.project(x, weight).shape
        torch.Size([100, 2048])
        >>> rk.project(x, weight, then=rk.ActivationForward("silu_and_mul", width=1024)).shape
        torch.Size([100, 1024])
    """
    if not isinstance(then, (FusedRoPEForward, ActivationForward, type(None))):
        raise TypeError(f"then must be a FusedRoPEForward, an ActivationForward or None, got {then!r}")
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor) and x.dim() and weight.dim() == 2):
        shapes = show(require_tensor("x", x).shape), show(require_tensor("weight", weight).shape)
        raise ValueError(f"x must have at least one axis and weight two, got shapes {shapes[0]} and {shapes[1]}")
    if is_traced := tracing.is_traced():
        # Dynamo guards on a string's value but on an object's identity, so equal ops share a graph once prepared.
        # Torch 2.11 cannot pass the op itself to a constant function.
        target, name, shape, dtype = _constants(then and (then._target or id(then)))
    else:
        projector = _projector_of(then)
        name, shape, dtype = projector.result
    if (given := arguments.pop(name, None)) is not None and out is not None:
        raise TypeError("out and q_out are the same argument, got both")
    if out is None and (out := given) is None:
        out = x.new_empty(*x.shape[:-1], *(shape or weight.shape[:1]), dtype=dtype)
    tensors = {"x": x, "weight": weight, "bias": bias, name: out, **arguments}
    if x.dim() != 2:
        tensors["x"], tensors[name] = _by_token(x, require_tensor(name, out))
    if is_traced:
        tracing.emit(target, tensors, OUTPUTS)
    else:
        projector.run(tensors)
    return out


class Projector:
    """The ops that run the calls with one `then`.

    Attributes:
        widths: The inputs of `then` that the product is split into.
        result: The name of the output that `project` returns, and a token's shape and dtype if `then` sets them.
    """

    def __init__(self, description: str) -> None:
        self.description, self.then = description, restore(description)
        self.widths: dict[str, int] = {}
        self.result: tuple[str, tuple[int, ...], torch.dtype | None] = "out", (), None
        self.names = {"x", "weight", "bias", "out"}
        self._ops: dict[Hashable, tuple[ProjectionForward | None, Any, Plans]] = {}
        if self.then:
            self._read_then(SimpleNamespace(**self.then.options))

    def run(self, tensors: dict[str, Any]) -> None:
        if not self.names.issuperset(tensors):
            raise TypeError(f"project got {', '.join(sorted(tensors.keys() - self.names))}, which then does not take")
        x, weight, bias = tensors["x"], tensors["weight"], tensors["bias"]
        key = weight.shape, x.dtype, x.device, bias is None
        op, then, plans = self._ops.get(key) or self._ops.setdefault(key, self._prepare(tensors))
        if op and x.shape[0] <= BLOCK_TOKENS:  # above that, its direct mainloop loses to cuBLAS
            try:
                return op.execute(**tensors)
            except NotServedError:
                pass
        self._check(tensors, plans)
        if not then:
            with torch.inference_mode():  # or torch would refuse an inference tensor, after writing it
                _gemm(x, weight, bias, tensors["out"])
            return
        product = _gemm(x, weight, bias, x.new_empty(x.shape[0], weight.shape[0]))
        inputs = product.split_with_sizes([*self.widths.values()], dim=1) if len(self.widths) > 1 else [product]
        then.execute(*inputs, **{name: each for name, each in tensors.items() if name not in ("x", "weight", "bias")})

    def _read_then(self, options: Any) -> None:
        if getattr(options, "quantize", None):
            raise ValueError(f"then must not quantize, got {self.then!r}: use ProjectionForward")
        # ProjectionForward refuses an op that cannot follow a GEMM, and knows its inputs. It takes no FP32 one.
        as_half = {name: torch.bfloat16 if value is torch.float32 else value for name, value in vars(options).items()}
        rows = ProjectionForward(in_features=8, then=type(self.then)(**as_half)).options["out_features"]
        if isinstance(self.then, FusedRoPEForward):
            q, k = (
                options.head_dim * heads for heads in (options.num_heads * (1 + options.q_gate), options.num_kv_heads)
            )
            self.widths = {"q": q, "k": k, "v": rows - q - k}
            self.result = "q_out", (options.num_heads, options.head_dim), options.q_dtype
        else:
            self.widths, self.result = {"x": rows}, ("out", (options.width,), None)
        taken = inspect.signature(self.then.execute).parameters.keys() - {*self.widths, "up", "stream"}
        self.names = {"x", "weight", "bias", *taken}

    def _prepare(self, tensors: dict[str, Any]) -> tuple[ProjectionForward | None, Any, Plans]:
        """The ops of both paths, and the plans that check the second."""
        self._check(tensors, plans := Plans())
        x, (rows, columns), has_bias = tensors["x"], tensors["weight"].shape, tensors["bias"] is not None
        then = self.then and prepare_outside_pools(restore(self.description), x.device)
        options = {"then": then, "bias": has_bias, "dtype": x.dtype, "pdl": then.options["pdl"] if then else True}
        return _fused_op(x.device, in_features=columns, out_features=rows, **options), then, plans

    def _check(self, tensors: dict[str, Any], plans: Plans) -> None:
        """Refuse what `ProjectionForward` would, and `then` cannot see."""
        seen = {name: tensors.get(name) for name in ("x", "weight", "bias", *OUTPUTS)}
        if not any(plan(seen, None) for plan in plans.known):
            plans.add(seen, self._check_views)

    def _check_views(self, views: dict[str, View]) -> None:
        x, weight, bias = views["x"], views["weight"], views.get("bias")
        dtype, out = require_floats(x, weight, bias), None if self.then else views["out"]
        if self.then and dtype != self.then.options["dtype"]:
            raise TypeError(f"x must have dtype {self.then.options['dtype']}, as then has, got {dtype}")
        dispatch.common_device(views)
        require_shape(weight, (sum(self.widths.values()) or weight.shape[0], x.shape[1]))
        if bias:
            require_shape(bias, weight.shape[:1])
        if out:
            require_floats(x, out)
            require_shape(out, (x.shape[0], weight.shape[0]))
        require_separate(views, OUTPUTS)


def _fused_op(device: torch.device, **options: Any) -> ProjectionForward | None:
    """The prepared op for a checked call, or None if the kernel lacks its sizes, its dtype or its device."""
    try:
        op = ProjectionForward(**options)
    except ValueError:
        return None
    try:
        return prepare_outside_pools(op, device) if device.type in dispatch.KERNEL_DEVICES else None
    except NotServedError:
        return None


def _gemm(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    """`F.linear` into `out`, which also keeps autocast from changing the dtype."""
    return torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)


def _by_token(x: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
    """Both with one axis of tokens."""
    leading = x.shape[:-1]
    if out.shape[: len(leading)] != leading or not out.is_contiguous():
        raise ValueError(f"out must be contiguous, with the leading axes {show(leading)} of x, got {show(out.shape)}")
    return x.reshape(leading.numel(), x.shape[-1]), out.view(leading.numel(), *out.shape[len(leading) :])


# Equal ops share a projector. None is evicted, since a CUDA graph may have captured its ops.
_projector = functools.cache(Projector)
_projectors: "WeakKeyDictionary[Any, Projector]" = WeakKeyDictionary()


def _projector_of(then: Any) -> Projector:
    if then is None:
        return _projector("null")
    if (projector := _projectors.get(then)) is None:
        kind = FusedRoPEForward if isinstance(then, FusedRoPEForward) else ActivationForward  # for a subclass
        projector = _projectors[then] = _projector(describe(kind(**then.options)))
    return projector


@constant_when_traced
def _constants(then: str | int | None) -> tuple[str, str, tuple[int, ...], torch.dtype | None]:
    projector = _projector_of(then and live_op(then))
    return tracing.target(_traced, projector.description), *projector.result


def _traced(description: str) -> Callable[[dict[str, Any]], None]:
    return _projector(description).run
