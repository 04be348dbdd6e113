"""Puts our norm into a compiled graph, with the add before it and the quantizer of the FP8 layer after it.

Only the graph shows who reads a norm's result, and whether Inductor would have joined the norm to its neighbours.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import fx

from rope_kernels.integrations.engines.gemms import GEMMS

aten = torch.ops.aten
VIEWS = (aten.view, aten.reshape, aten._unsafe_view, aten.unsqueeze, aten.squeeze, aten.alias)
# Inductor writes the kernels of these itself, but for the GEMMs.
INDUCTORS_OWN, GEMM_CALLS = ("aten", "prims", "vllm_ir"), (aten.mm, aten.addmm)
OUR_GEMMS = tuple(f"vllm.rope_kernels_{name}.default" for name in ("linear", "gated_linear", "fp8_mlp", "qkv"))
NORM, ADD_AND_NORM = "vllm_ir.rms_norm.default", "vllm_ir.fused_add_rms_norm.default"


class CheckedNorm(NamedTuple):
    width: int
    eps: float
    weight_offset: float
    dtype: torch.dtype


class Norm(NamedTuple):
    """A norm in the graph. With a residual, `sums` are the nodes that stand for the sum."""

    x: Any
    residual: Any
    weight: Any
    eps: float
    weight_offset: float
    results: list[fx.Node]
    sums: list[fx.Node]


# Those that have passed their check at start-up, in that order. vLLM has copied the pass by then.
CHECKED_NORMS: dict[CheckedNorm, None] = {}


@dataclass(frozen=True)
class NormPass:
    """The rewrite of one graph.

    Attributes:
        takes_plain_norms: The graph is replayed, and for so few tokens that a norm gains even with no quantizer.
        fuses_communication: vLLM will join an all-reduce with the norm that follows it.
    """

    graph: fx.Graph
    takes_plain_norms: bool
    fuses_communication: bool

    def run(self) -> None:
        for node in list(self.graph.nodes):
            if (norm := _read_norm(node)) and self._is_served(norm):
                readers = [reader for result in norm.results for reader in _readers(result)]
                fp8_layer = readers[0] if len(readers) == 1 and _takes_codes(readers[0], norm) else None
                has_own_launch = all(map(_is_stored, filter(None, (norm.x, norm.residual))))
                if fp8_layer or (self.takes_plain_norms and has_own_launch and all(map(_is_launch, readers))):
                    self._replace(node, norm, fp8_layer)
        self.graph.eliminate_dead_code()

    def _is_served(self, norm: Norm) -> bool:
        inputs = list(filter(None, (norm.x, norm.residual)))
        x, weight = _value(norm.x), _value(norm.weight)
        if self.fuses_communication and any("all_reduce" in str(_source(each).target) for each in inputs):
            return False
        kind = CheckedNorm(x.shape[-1], norm.eps, norm.weight_offset, x.dtype)
        is_checked = isinstance(kind.width, int) and kind in CHECKED_NORMS
        is_dense = all(_is_dense(_value(each), x) for each in inputs)
        return is_checked and is_dense and (weight.dtype, weight.shape) == (x.dtype, x.shape[-1:])

    def _replace(self, node: fx.Node, norm: Norm, fp8_layer: fx.Node | None) -> None:
        gemm, input_scale = (_argument(fp8_layer, name) if fp8_layer else None for name in ("gemm", "input_scale"))
        # The sum may be read before the norm is.
        with self.graph.inserting_before(min([node, *norm.sums])):
            arguments = norm.x, norm.residual, norm.weight, norm.eps, norm.weight_offset, gemm, input_scale
            ours = self._call(torch.ops.vllm.rope_kernels_norm.default, *arguments)
            y, *others = [self._call(getitem, ours, index) for index in range(len(_value(ours)))]
        for old in norm.sums:
            old.replace_all_uses_with(others[-1])
        if fp8_layer:
            _set_argument(fp8_layer, "x", y)
            _set_argument(fp8_layer, "x_scale", input_scale or others[0])
        else:
            for old in norm.results:
                old.replace_all_uses_with(y)

    def _call(self, target: Any, *arguments: Any) -> fx.Node:
        node = self.graph.call_function(target, arguments)
        node.meta["val"] = target(*fx.map_arg(arguments, _value))
        return node


def _read_norm(node: fx.Node) -> Norm | None:
    """Match one of vLLM's two norms. Its transformers backend has the add as a node of its own."""
    name = str(node.target)
    if name not in (NORM, ADD_AND_NORM) or node.kwargs:
        return None
    arguments: Any = node.args if name == ADD_AND_NORM else (node.args[0], None, *node.args[1:])
    x, residual, weight, eps, *others = arguments
    if weight is None or any(other is not None for other in others):
        return None
    offset = 0.0
    if weight.target is aten.add.Tensor and weight.args[1:] == (1,) and not weight.kwargs:  # Gemma's
        weight, offset = weight.args[0], 1.0
        weight = weight.args[0] if weight.target is torch.ops.prims.convert_element_type.default else weight
    if residual is not None:
        results, sums = ([user for user in node.users if user.args[1:] == (index,)] for index in (0, 1))
        return Norm(x, residual, weight, eps, offset, results, sums)
    is_sum = x.target is aten.add.Tensor and not x.kwargs and all(isinstance(each, fx.Node) for each in x.args)
    if is_sum and weight < x:
        return Norm(x.args[0], x.args[1], weight, eps, offset, [node], [x])
    return Norm(x, None, weight, eps, offset, [node], [])


def _takes_codes(reader: fx.Node, norm: Norm) -> bool:
    if not _is_our_gemm(reader) or (gemm := GEMMS[_argument(reader, "gemm")]).x_format is None:
        return False
    input_scale = _argument(reader, "input_scale")
    is_known = input_scale is None or input_scale.op == "placeholder"
    return is_known and _source(_argument(reader, "x")) in norm.results and gemm.columns == len(_value(norm.weight))


def _is_our_gemm(node: fx.Node) -> bool:
    """An op that writes an argument lies inside a functional wrapper, and has its arguments by name."""
    return any(str(target) in OUR_GEMMS for target in (node.target, *node.args[:1]))


def _argument(node: Any, name: str) -> Any:
    return node.kwargs[name] if node.kwargs else node.args[_position(node, name)]


def _set_argument(node: fx.Node, name: str, value: fx.Node) -> None:
    if node.kwargs:
        node.update_kwarg(name, value)
    else:
        node.update_arg(_position(node, name), value)
    node.meta.pop("eager_input_vals", None)  # or Inductor would lay the codes out as the traced input was


def _position(node: Any, name: str) -> int:
    return [argument.name for argument in node.target._schema.arguments].index(name)


def _value(node: fx.Node) -> Any:
    return node.meta["val"]


def _is_dense(value: torch.Tensor, like: torch.Tensor) -> bool:
    is_alike = value.dtype == like.dtype and str(value.shape) == str(like.shape)  # as text, which adds no guard
    return is_alike and value.is_contiguous() and value.storage_offset() == 0


def _is_view(node: fx.Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in VIEWS and node.target is not aten.view.dtype


def _source(node: Any) -> Any:
    return _source(node.args[0]) if _is_view(node) else node


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _readers(user) if _is_view(user) else [user]


def _is_launch(node: Any) -> bool:
    """Whether Inductor cannot join the node to another: it is a call, or an end of the graph."""
    target = (node.args[0] if node.target is getitem else node).target
    return getattr(target, "namespace", None) not in INDUCTORS_OWN or target.overloadpacket in GEMM_CALLS


def _is_stored(node: fx.Node) -> bool:
    return len(node.users) > 1 or _is_launch(_source(node))
