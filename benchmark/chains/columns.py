"""The ways to run a layer. A peer's GEMMs have our own small kernels between them, which flatters its engine."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

import rope_kernels as rk
from benchmark import peers
from benchmark.chains.layers import GROUPS, X_FORMATS, Layer, Operand, dequantized
from benchmark.layer.columns import fused_op, prologue_arguments
from benchmark.layer.models import Batch
from benchmark.workload import DTYPE

OURS, NOT_CONSTANT, UNQUANTIZED = "projections", "without constant_weights", "with 16-bit x"
LIMIT, GEMV = "limit", "SGLang's GEMV"


@rk.activation
def identity(m: Any, x: Any) -> Any:
    return x


class Chain:
    """With GEMMs in FP32, which every other column must agree with."""

    def __init__(self, layer: Layer, device: str) -> None:
        self.layer, self.model, self.device, self.x_format = layer, layer.model, device, self.format_of_x(layer)
        self.static_scale = torch.full((1,), 2**-5, device=device)
        self.norm = rk.NormForward(width=self.model.hidden, residual=True, quantize=self.x_format).prepare(device)
        self.prologue = fused_op(self.model).prepare(device)
        self.silu = rk.ActivationForward("silu_and_mul", width=self.model.intermediate, quantize=self.x_format)
        self.quantizer = rk.ActivationForward(identity, width=self.model.widths[0], quantize=self.x_format)

    def format_of_x(self, layer: Layer) -> rk.Format | None:
        return X_FORMATS[layer.weight_format]

    def serves(self, tokens: int) -> bool:
        return True

    def run(self, hidden: Tensor, residual: Tensor, weights: Any, batch: Batch) -> Tensor:
        """A negation of Q stands in for attention, as a kernel that has no PDL."""
        attended = self.qkv(self.normed(hidden, residual, weights.norms[0]), weights, batch).neg()
        hidden = self.output(attended, weights.output)
        return self.mlp(self.normed(hidden, residual, weights.norms[1]), weights)

    def linear(self, x: Operand, weight: Operand) -> Tensor:
        values = x.values.float()
        if x.scale is not None:
            values = (values.view(len(values), x.scale.shape[-1], -1) * x.scale[..., None]).flatten(1)
        return (values @ dequantized(self.layer.weight_format, weight).T).to(DTYPE)

    def normed(self, hidden: Tensor, residual: Tensor, weight: Tensor) -> Operand:
        result, outputs = self.allocate(self.x_format, *hidden.shape)
        self.norm.execute(hidden, weight=weight, residual=residual, **outputs)
        return result

    def qkv(self, x: Operand, weights: Any, batch: Batch) -> Tensor:
        parts: Sequence[Tensor] = self.linear(x, weights.qkv).split(self.model.widths, dim=1)
        self.prologue.execute(*parts, q_out=parts[0], **prologue_arguments(self.model, weights, batch))
        return parts[0]

    def output(self, attended: Tensor, weight: Operand) -> Tensor:
        return self.linear(self.activated(self.quantizer, attended) if self.x_format else Operand(attended), weight)

    def mlp(self, x: Operand, weights: Any) -> Tensor:
        return self.linear(self.activated(self.silu, self.linear(x, weights.gate_up)), weights.down)

    def activated(self, op: rk.ActivationForward, x: Tensor) -> Operand:
        result, outputs = self.allocate(op.options["quantize"], len(x), op.options["width"])
        op.prepare(self.device).execute(x, **outputs)
        return result

    def allocate(self, quantize: rk.Format | None, *shape: int) -> tuple[Operand, dict[str, Any]]:
        """An op's result, with no kernel to zero it, and the arguments by which the op writes it."""
        if quantize is None:
            out = torch.empty(shape, dtype=DTYPE, device=self.device)
            return Operand(out), {"out": out}
        codes, scales = (
            like
            if like is None
            else torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=self.device)
            for like in quantize.allocate(shape, "meta")
        )
        assert codes is not None
        if scales is None:
            return Operand(codes, self.static_scale), {"out": codes, "scale": self.static_scale}
        return Operand(codes, scales), {"out": codes, "scales_out": scales}


class Cublas(Chain):
    def linear(self, x: Operand, weight: Operand) -> Tensor:
        return torch.mm(x.values, weight.values.T)


class Cutlass(Chain):
    def linear(self, x: Operand, weight: Operand) -> Tensor:
        out = x.values.new_empty(len(x.values), len(weight.values), dtype=DTYPE)
        peers.vllm_ops().cutlass_scaled_mm(out, x.values, weight.values.T, x.scale, weight.scale, None)
        return out


class DeepGemm(Chain):
    def linear(self, x: Operand, weight: Operand) -> Tensor:
        out = x.values.new_empty(len(x.values), len(weight.values), dtype=DTYPE)
        library = peers.module("vllm.third_party.deep_gemm")
        library.set_pdl(True)
        library.fp8_gemm_nt(tuple(x), tuple(weight), out, disable_ue8m0_cast=True)
        return out


class Gemv(Cublas):
    """SGLang's kernel for one token, on the shapes for which SGLang chooses it."""

    def serves(self, tokens: int) -> bool:
        return tokens == 1

    def linear(self, x: Operand, weight: Operand) -> Tensor:
        kernels = peers.sglang("gemm.hopper_bf16_gemv")
        if not kernels.use_hopper_bf16_gemv(len(x.values), *weight.values.shape):
            return super().linear(x, weight)
        out: Tensor = kernels.hopper_bf16_gemv(x.values, weight.values)
        return out


class BlockGemv(DeepGemm):
    """The same for block FP8. It takes its scales by rows, and DeepGEMM by columns."""

    def __init__(self, layer: Layer, device: str) -> None:
        super().__init__(layer, device)
        model, width = self.model, self.model.widths[0]
        formats = [rk.FP8() if columns <= 4096 else GROUPS for columns in (model.hidden, width, model.intermediate)]
        self.x_format = formats[0]
        self.norm = rk.NormForward(width=model.hidden, residual=True, quantize=formats[0]).prepare(device)
        self.quantizer = rk.ActivationForward(identity, width=width, quantize=formats[1])
        self.silu = rk.ActivationForward("silu_and_mul", width=model.intermediate, quantize=formats[2])

    def serves(self, tokens: int) -> bool:
        return tokens <= 8

    def linear(self, x: Operand, weight: Operand) -> Tensor:
        kernels = peers.sglang("gemm.hopper_fp8_block_gemv")
        if not kernels.use_hopper_fp8_block_gemv(len(x.values), *weight.values.shape, (128, 128)):
            return super().linear(x, weight)
        out: Tensor = kernels.hopper_fp8_block_gemv(*x, *weight)
        return out


class Projections(Chain):
    """Attention's output stays in BF16, which saves its quantizer. The gate has no scale for each token, so groups."""

    constant_weights = True

    def __init__(self, layer: Layer, device: str) -> None:
        super().__init__(layer, device)
        model, self.gate_format = self.model, GROUPS if self.x_format == rk.FP8(None) else self.x_format
        gate = rk.ActivationForward("silu_and_mul", width=model.intermediate, quantize=self.gate_format)
        common: Any = {"weight_format": layer.weight_format, "constant_weights": self.constant_weights}
        options: dict[str, Any] = {
            "qkv": {"in_features": model.hidden, "then": self.prologue, "x_format": self.x_format},
            "output": {"in_features": model.widths[0], "out_features": model.hidden},
            "gate_up": {"in_features": model.hidden, "then": gate, "x_format": self.x_format},
            "down": {"in_features": model.intermediate, "out_features": model.hidden, "x_format": self.gate_format},
        }
        self.ops = {name: rk.ProjectionForward(**own, **common).prepare(device) for name, own in options.items()}

    def serves(self, tokens: int) -> bool:
        return all(tokens <= op.max_tokens for op in self.ops.values())

    def qkv(self, x: Operand, weights: Any, batch: Batch) -> Tensor:
        q = self.allocate(None, len(x.values), self.model.widths[0])[0].values
        self.project("qkv", x, weights.qkv, q_out=q, **prologue_arguments(self.model, weights, batch))
        return q

    def output(self, attended: Tensor, weight: Operand) -> Tensor:
        return self.to_hidden("output", Operand(attended), weight)

    def mlp(self, x: Operand, weights: Any) -> Tensor:
        gated, outputs = self.allocate(self.gate_format, len(x.values), self.model.intermediate)
        self.project("gate_up", x, weights.gate_up, **outputs)
        return self.to_hidden("down", gated, weights.down)

    def to_hidden(self, name: str, x: Operand, weight: Operand) -> Tensor:
        hidden, outputs = self.allocate(None, len(x.values), self.model.hidden)
        self.project(name, x, weight, **outputs)
        return hidden.values

    def project(self, name: str, x: Operand, weight: Operand, **arguments: Any) -> None:
        self.ops[name].execute(x.values, weight.values, weight_scale=weight.scale, x_scale=x.scale, **arguments)


class NotConstant(Projections):
    constant_weights = False


class Unquantized(Projections):
    def format_of_x(self, layer: Layer) -> None:
        return None


PEERS: dict[str | None, dict[str, type[Chain]]] = {
    None: {"cuBLAS": Cublas, GEMV: Gemv},
    "fp8_block": {"DeepGEMM": DeepGemm, GEMV: BlockGemv},
    "fp8_channel": {"vLLM's CUTLASS": Cutlass},
    "fp8_tensor": {"vLLM's CUTLASS": Cutlass},
}


@cache
def columns(layer: Layer, device: str) -> dict[str, Chain]:
    """Its peers, and then ours."""
    kinds: dict[str, type[Chain]] = {**PEERS[layer.weight_format], OURS: Projections, NOT_CONSTANT: NotConstant}
    if layer.weight_format:
        kinds[UNQUANTIZED] = Unquantized
    return {name: kind(layer, device) for name, kind in kinds.items()}
