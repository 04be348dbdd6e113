"""Gates straight to FP8 and FP4. A chain is a peer's plain gate and then its quantizer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor

import rope_kernels as rk
from benchmark import peers
from benchmark.suites.activation import FORMULAS
from benchmark.suites.quantized.common import Quantized
from benchmark.workload import DTYPE, Buffers, Call, Provider, random, returning, unwritten

# vLLM's quantizers take the floor, and the range of the codes.
VLLM_LIMITS = (1e-10, -448.0, 448.0)


@dataclass(frozen=True, kw_only=True)
class QuantizedGate(Quantized):
    name: ClassVar[str] = "silu_and_mul"
    parameters: ClassVar[dict[str, Any]] = {}
    width: int

    def construct(self) -> rk.Forward:
        return rk.ActivationForward(self.name, width=self.width, quantize=self.format, pdl=self.pdl, **self.parameters)

    def buffers(self, tokens: int, device: str) -> Buffers:
        codes, scales = self.format.allocate((tokens, self.width), device)
        x, y = random(tokens, 2 * self.width, device=device), unwritten(tokens, self.width, device=device)
        return Buffers(x=x, y=y, codes=codes, scales=scales, counts=None)

    def bytes_moved(self, tokens: int) -> int:
        return tokens * (4 * self.width + self.output_bytes(self.width))

    def formula_inputs(self, buffers: Buffers) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        scale = self.scale(buffers.x.device)
        return [], [] if scale is None else [scale]

    def formula(self, x: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        y = FORMULAS[self.name](*x.float().chunk(2, dim=-1), *self.parameters.values())
        return self.quantized(y.to(DTYPE), *inputs)

    def ours(self, buffers: Buffers) -> Call:
        x = buffers.x
        more = {"scales_out": buffers.scales, "scale": self.scale(x.device), "counts": buffers.counts}
        return returning(_outputs(buffers), self.op(x.device).execute, x, out=buffers.codes, **more)

    def peers(self) -> dict[str, Provider]:
        return {}

    def vllm_gate(self, buffers: Buffers) -> Callable[[], object]:
        return partial(getattr(peers.vllm_ops(), self.name), buffers.y, buffers.x, *self.parameters.values())

    def sglang_gate(self, buffers: Buffers) -> Callable[[], object]:
        return partial(peers.sglang("activation.activation").silu_and_mul, buffers.x, buffers.y)

    def sglang_groups(self, x: Tensor, codes: Tensor, scales: Tensor, **options: Any) -> Call:
        quantize = peers.sglang("quantization.per_token_group_quant").per_token_group_quant
        sizes = self.format.group, self.format.power_of_two
        return returning([codes, scales], quantize, x, codes, scales, *sizes, **options)

    def sglang(self, buffers: Buffers, **options: Any) -> Call:
        return self.sglang_groups(buffers.x, buffers.codes, buffers.scales, fuse_silu_and_mul=True, **options)

    def vllm_group_chain(self, buffers: Buffers) -> Call:
        ops, tensors = peers.vllm_ops(), (buffers.y, buffers.codes, buffers.scales)
        if self.format.layout == "packed":
            quantize = partial(ops.per_token_group_fp8_quant_packed, *tensors, 128, *VLLM_LIMITS)
        else:
            quantize = partial(ops.per_token_group_fp8_quant, *tensors, 128, *VLLM_LIMITS, False, False, False)
        return _chain(buffers, self.vllm_gate(buffers), quantize)


class Groups(QuantizedGate):
    def peers(self) -> dict[str, Provider]:
        found: dict[str, Provider] = {
            "vLLM Triton": self.vllm_triton,
            "vLLM chain": self.vllm_group_chain,
            "SGLang": self.sglang,
            "SGLang chain": self.sglang_chain,
        }
        if self.format.layout == "packed":
            return found
        return found | {"vLLM": self.vllm, "SGLang dense": partial(self.sglang, silu_and_mul_mode="dense")}

    def vllm(self, buffers: Buffers) -> Call:
        kernel = peers.vllm_ops().silu_and_mul_per_block_quant
        # It takes the columns' stride to be the token count.
        scales = buffers.scales.new_zeros(buffers.scales.shape[::-1]).T
        return returning([buffers.codes, scales], kernel, buffers.codes, buffers.x, scales, 128, None, True)

    def vllm_triton(self, buffers: Buffers) -> Call:
        kernels = peers.module("vllm.model_executor.layers.quantization.utils.fp8_utils")
        if self.format.layout == "packed":
            return partial(kernels.silu_mul_quant_fp8_packed_triton, buffers.x, 128, buffers.codes)
        if len(buffers.x) % 128:
            raise NotImplementedError
        return partial(kernels.silu_mul_per_token_group_quant_fp8_colmajor, buffers.x, buffers.codes, use_ue8m0=False)

    def sglang_chain(self, buffers: Buffers) -> Call:
        return _chain(buffers, self.sglang_gate(buffers), self.sglang_groups(buffers.y, buffers.codes, buffers.scales))


class Masked(QuantizedGate):
    """The tokens are the live rows of all the experts. The formula has no counts, and computes every row."""

    experts, room = 32, 512

    def construct(self) -> rk.Forward:
        return rk.ActivationForward(self.name, width=self.width, quantize=self.format, masked=True, pdl=self.pdl)

    def buffers(self, tokens: int, device: str) -> Buffers:
        counts, most = _counts(tokens, self.experts, self.room, device)
        codes, scales = self.format.allocate((self.experts, self.room, self.width), device)
        x = torch.zeros(self.experts, self.room, 2 * self.width, dtype=DTYPE, device=device)
        x[:, :most].normal_()
        return Buffers(x=x, codes=codes, scales=scales, counts=counts)

    def values(self, outputs: Sequence[Tensor], buffers: Buffers) -> Tensor:
        live = torch.arange(self.room, device=buffers.counts.device) < buffers.counts[:, None]
        return super().values([outputs[0].view(torch.uint8)[live].view(outputs[0].dtype), outputs[1][live]], buffers)

    def peers(self) -> dict[str, Provider]:
        return {
            "vLLM": self.vllm,
            "SGLang": lambda buffers: self.sglang(buffers, masked_m=buffers.counts),
            "SGLang with a hint": self.sglang_hinted,
            "SGLang clamped": self.sglang_clamped,
        }

    def vllm(self, buffers: Buffers) -> Call:
        kernel = peers.vllm_ops().persistent_masked_m_silu_mul_quant
        return returning(_outputs(buffers), kernel, buffers.x, buffers.counts, buffers.codes, buffers.scales, False)

    def sglang_hinted(self, buffers: Buffers) -> Call:
        return self.sglang(buffers, masked_m=buffers.counts, expected_m=-(-int(buffers.counts.sum()) // self.experts))

    def sglang_clamped(self, buffers: Buffers) -> Call:
        """DeepSeek V4's kernel, with scales in rows. These inputs never reach its limit."""
        kernel, scales = peers.sglang("moe.dsv4").silu_and_mul_masked_post_quant, buffers.scales.contiguous()
        tensors = buffers.x, buffers.codes, scales
        return returning(tensors[1:], kernel, *tensors, 128, buffers.counts, topk=self.experts, swiglu_limit=10.0)


class Situ(QuantizedGate):
    name = "situ_and_mul"
    parameters: ClassVar[dict[str, Any]] = {"beta": 4.0, "linear_beta": 25.0}

    def peers(self) -> dict[str, Provider]:
        return {"vLLM": self.vllm, "vLLM chain": self.vllm_group_chain}

    def vllm(self, buffers: Buffers) -> Call:
        kernel, outputs = peers.vllm_ops().situ_and_mul_quant, _outputs(buffers)
        return returning(outputs, kernel, *outputs, buffers.x, *self.parameters.values(), 128)


class PerToken(QuantizedGate):
    def peers(self) -> dict[str, Provider]:
        return {"vLLM Triton": self.vllm_triton, "vLLM chain": self.vllm_chain, "SGLang chain": self.sglang_chain}

    def vllm_triton(self, buffers: Buffers) -> Call:
        kernel = peers.module("vllm.model_executor.layers.fused_moe.silu_mul_token_quant").silu_mul_token_quant
        return partial(kernel, buffers.x, out=(buffers.codes, buffers.scales))

    def vllm_chain(self, buffers: Buffers) -> Call:
        quantize = peers.vllm_ops().dynamic_per_token_scaled_fp8_quant
        return _chain(
            buffers, self.vllm_gate(buffers), partial(quantize, buffers.codes, buffers.y, buffers.scales, None)
        )

    def sglang_chain(self, buffers: Buffers) -> Call:
        quantize = peers.sglang("quantization.per_token_quant_fp8").per_token_quant_fp8
        return _chain(buffers, self.sglang_gate(buffers), partial(quantize, buffers.y, buffers.codes, buffers.scales))


class Static(QuantizedGate):
    def peers(self) -> dict[str, Provider]:
        return {"vLLM": self.vllm, "vLLM chain": self.vllm_chain}

    def vllm(self, buffers: Buffers) -> Call:
        kernel = peers.vllm_ops().silu_and_mul_quant
        return returning([buffers.codes], kernel, buffers.codes, buffers.x, self.scale("cuda"))

    def vllm_chain(self, buffers: Buffers) -> Call:
        quantize = partial(peers.vllm_ops().static_scaled_fp8_quant, buffers.codes, buffers.y, self.scale("cuda"))
        return _chain(buffers, self.vllm_gate(buffers), quantize)


class MXFP8(QuantizedGate):
    def peers(self) -> dict[str, Provider]:
        return {"SGLang Triton": self.sglang_tiled, "SGLang": self.sglang_rows}

    def sglang_tiled(self, buffers: Buffers) -> Call:
        return partial(peers.sglang("activation.swiglu_mxfp8_swizzled").silu_mul_mxfp8, buffers.x)

    def sglang_rows(self, buffers: Buffers) -> Call:
        """Its scales are bytes in rows, which need no padding."""
        scales = buffers.x.new_zeros(len(buffers.x), self.width // 128, dtype=torch.int32)
        return self.sglang_groups(buffers.x, buffers.codes, scales, fuse_silu_and_mul=True)


def _outputs(buffers: Buffers) -> list[Tensor]:
    return [buffers.codes] if buffers.scales is None else [buffers.codes, buffers.scales]


def _chain(buffers: Buffers, gate: Callable[[], object], quantize: Callable[[], object]) -> Call:
    return returning(_outputs(buffers), lambda: (gate(), quantize()))


@cache
def _counts(tokens: int, experts: int, room: int, device: str) -> tuple[Tensor, int]:
    """Each token takes a free row at random. With the largest count."""
    rows = torch.randperm(experts * room, generator=torch.Generator().manual_seed(0))[:tokens]
    counts = torch.bincount(rows // room, minlength=experts)
    return counts.int().to(device), int(counts.max())
