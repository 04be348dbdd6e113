"""The ways to run a layer. All have the same residual norms, and all but our projections have cuBLAS's GEMMs."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

import rope_kernels as rk
from benchmark import peers
from benchmark.layer.models import HEAD_DIM, Batch, Model, Weights
from benchmark.suites.fused import EPS
from benchmark.workload import DTYPE, OURS, TABLE_ROWS, WITHOUT_PDL, as_heads, rotated

VLLM, SGLANG, PROJECTIONS, FREE = "vLLM", "SGLang", "projections", "no prologue or gate"
PARTS = {"qkv": "QKV and the prologue", "output": "Output", "gate_up": "Gate and up, and SiLU", "down": "Down"}


class Eager:
    """The formulas, which every column but `Free` must agree with."""

    def __init__(self, model: Model, device: str) -> None:
        self.model, self.device = model, device
        self.table: Any = fused_op(model).prepare(device, backend="torch").table
        self.norm: Callable[..., Any] = _residual_norm if device == "cpu" else _compiled(_residual_norm, model)

    def layer(self, hidden: Tensor, residual: Tensor, weights: Weights, batch: Batch) -> Sequence[Tensor]:
        """Q stands in for the attention's output."""
        x, residual = self.norm(hidden, residual, weights.norms[0])
        hidden = self.linear(self.qkv(x, weights, batch), weights.output)
        x, residual = self.norm(hidden, residual, weights.norms[1])
        return self.linear(self.gate_up(x, weights, batch), weights.down), residual

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return torch.mm(x, weight.T)

    def qkv(self, x: Tensor, weights: Weights, batch: Batch) -> Tensor:
        return self.prologue(self.linear(x, weights.qkv), weights, batch)

    def gate_up(self, x: Tensor, weights: Weights, batch: Batch) -> Tensor:
        return self.gate(self.linear(x, weights.gate_up))

    def prologue(self, qkv: Tensor, weights: Weights, batch: Batch) -> Tensor:
        q, k = _norm_and_rope(qkv, batch.positions, self.table, weights.head_norms, self.model)
        for paged, rows in ((batch.k_cache, k), (batch.v_cache, self.split(qkv)[2])):
            paged.flatten(0, 1)[batch.slots] = as_heads(rows, HEAD_DIM)
        return q

    def gate(self, gate_up: Tensor) -> Tensor:
        return _silu_and_mul(gate_up)

    def split(self, qkv: Tensor) -> Sequence[Tensor]:
        return torch.split(qkv, self.model.widths, dim=1)


class Vllm(Eager):
    """Its default: Inductor's kernels, with a table in the model's dtype, and its own cache write."""

    def __init__(self, model: Model, device: str) -> None:
        super().__init__(model, device)
        self.narrow_table, self.one = self.table.to(DTYPE), torch.ones(1, device=device)

    def prologue(self, qkv: Tensor, weights: Weights, batch: Batch) -> Tensor:
        kernels = _compiled(_norm_and_rope, self.model)
        turned: Sequence[Tensor] = kernels(qkv, batch.positions, self.narrow_table, weights.head_norms, self.model)
        self.write(turned[1], self.split(qkv)[2], batch)
        return turned[0]

    def gate(self, gate_up: Tensor) -> Tensor:
        result: Tensor = _compiled(_silu_and_mul, self.model)(gate_up)
        return result

    def write(self, k: Tensor, v: Tensor, batch: Batch) -> None:
        rows = as_heads(k, HEAD_DIM), as_heads(v, HEAD_DIM)
        write = peers.vllm_ops("_C_cache_ops").reshape_and_cache_flash
        write(*rows, batch.k_cache, batch.v_cache, batch.slots, "auto", self.one, self.one)


class Sglang(Vllm):
    """Without a norm, its RoPE kernel can write the cache. With one, vLLM's write stands in for its own."""

    def prologue(self, qkv: Tensor, weights: Weights, batch: Batch) -> Tensor:
        q, k, v = self.split(qkv)
        if self.model.qk_norm:
            kernel = peers.sglang("attention.qk_norm_rope").qk_norm_rope
            q = kernel(q, k, *weights.head_norms, self.table, batch.positions, HEAD_DIM, EPS)
            self.write(k, v, batch)
        else:
            heads = [as_heads(each, HEAD_DIM) for each in (q, k, v)]
            rows = [paged.flatten(0, 1).flatten(1) for paged in (batch.k_cache, batch.v_cache)]
            kernel = peers.sglang("attention.rope").apply_rope_inplace_with_kvcache
            kernel(*heads, *rows, self.table, batch.positions, batch.slots, is_neox=True)
        return q.flatten(1)

    def gate(self, gate_up: Tensor) -> Tensor:
        out = gate_up.new_empty(len(gate_up), self.model.intermediate)
        peers.sglang("activation.activation").silu_and_mul(gate_up, out)
        return out


class Ours(Eager):
    pdl = True

    def __init__(self, model: Model, device: str) -> None:
        super().__init__(model, device)
        self.fused = fused_op(model, self.pdl).prepare(device)
        self.silu = rk.ActivationForward("silu_and_mul", width=model.intermediate, pdl=self.pdl).prepare(device)

    def prologue(self, qkv: Tensor, weights: Weights, batch: Batch) -> Tensor:
        q, k, v = self.split(qkv)
        self.fused.execute(q, k, v, q_out=q, **self.arguments(weights, batch))
        return q

    def gate(self, gate_up: Tensor) -> Tensor:
        out = gate_up.new_empty(len(gate_up), self.model.intermediate)
        self.silu.execute(gate_up, out=out)
        return out

    def arguments(self, weights: Weights, batch: Batch) -> dict[str, Any]:
        return prologue_arguments(self.model, weights, batch)


class WithoutPdl(Ours):
    pdl = False


class Projections(Ours):
    """All four GEMMs are ours."""

    def __init__(self, model: Model, device: str) -> None:
        super().__init__(model, device)
        self.with_prologue, self.with_gate = (
            rk.ProjectionForward(in_features=model.hidden, then=then).prepare(device)
            for then in (self.fused, self.silu)
        )
        self.plain = {
            columns: rk.ProjectionForward(in_features=columns, out_features=model.hidden).prepare(device)
            for columns in (model.widths[0], model.intermediate)
        }

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        out = x.new_empty(len(x), len(weight))
        self.plain[x.shape[1]].execute(x, weight, out=out)
        return out

    def qkv(self, x: Tensor, weights: Weights, batch: Batch) -> Tensor:
        q = x.new_empty(len(x), self.model.widths[0])
        self.with_prologue.execute(x, weights.qkv, q_out=q, **self.arguments(weights, batch))
        return q

    def gate_up(self, x: Tensor, weights: Weights, batch: Batch) -> Tensor:
        out = x.new_empty(len(x), self.model.intermediate)
        self.with_gate.execute(x, weights.gate_up, out=out)
        return out


class Free(Eager):
    """The limit of any stand-alone kernel. Its result is wrong, of course."""

    def prologue(self, qkv: Tensor, weights: Weights, batch: Batch) -> Tensor:
        return self.split(qkv)[0]

    def gate(self, gate_up: Tensor) -> Tensor:
        return gate_up[:, : self.model.intermediate]


COLUMNS = {VLLM: Vllm, SGLANG: Sglang, OURS: Ours, WITHOUT_PDL: WithoutPdl, PROJECTIONS: Projections, FREE: Free}


def prologue_arguments(model: Model, weights: Weights, batch: Batch) -> dict[str, Any]:
    norms = dict(zip(("q_weight", "k_weight"), weights.head_norms, strict=True)) if model.qk_norm else {}
    return {name: getattr(batch, name) for name in ("positions", "slots", "k_cache", "v_cache")} | norms


def fused_op(model: Model, pdl: bool = True) -> rk.FusedRoPEForward:
    return rk.FusedRoPEForward(
        num_heads=model.q_heads,
        num_kv_heads=model.k_heads,
        head_dim=HEAD_DIM,
        qk_norm=model.qk_norm,
        eps=EPS,
        cache_dtype=DTYPE,
        frequencies=rk.Frequencies(1e6),
        max_positions=TABLE_ROWS,
        pdl=pdl,
    )


@cache
def _compiled(function: Callable[..., Any], model: Model) -> Callable[..., Any]:
    """As vLLM compiles: for one model, with a dynamic token count, and with kernels combined where they can be."""
    compiled = torch.compile(function, fullgraph=True, options={"combo_kernels": True})

    def call(*arguments: Any) -> Any:
        for tensor in arguments[:2]:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(*arguments)

    return call


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + EPS) * weight


def _residual_norm(hidden: Tensor, residual: Tensor, weight: Tensor) -> Sequence[Tensor]:
    total = hidden.float() + residual
    return _rms_norm(total, weight).to(DTYPE), total.to(DTYPE)


def _norm_and_rope(qkv: Tensor, positions: Tensor, table: Tensor, norms: Tensor, model: Model) -> Sequence[Tensor]:
    (cos, sin), results = table[positions].chunk(2, dim=1), []
    for x, weight in zip(torch.split(qkv, model.widths, dim=1)[:2], norms.unbind(), strict=True):
        heads = as_heads(x, HEAD_DIM).float()
        results.append(rotated(_rms_norm(heads, weight) if model.qk_norm else heads, cos, sin, False).flatten(1))
    return results


def _silu_and_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=1)
    return (torch.nn.functional.silu(gate) * up).to(DTYPE)
