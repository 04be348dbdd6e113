"""An MLA layer's norm, RoPE and cache write as one launch, in the CUDA graphs of decode steps.

The layer prepares its step with neither the norm nor RoPE. Its row is then written early, through the pool's own
routing, and the pool's last step runs all three in place.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from sglang.kernels.fused_op import get_fused_op_backend
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from sglang.srt.model_executor.forward_context import get_token_to_kv_pool
from sglang.srt.model_executor.runner_utils.capture_mode import get_is_capture_mode
from torch import Tensor, nn

from rope_kernels.integrations.engines import start_check
from rope_kernels.integrations.engines.calls import SGLANG_PADDING
from rope_kernels.integrations.engines.fallbacks import REFUSALS, Unsupported, fall_back, passed_on, served
from rope_kernels.integrations.engines.hooks import HookSet, inherits
from rope_kernels.integrations.engines.latent import STATIC, cache_latent, unit_scale
from rope_kernels.integrations.engines.releases import resolve
from rope_kernels.integrations.guards import CheckedParts
from rope_kernels.integrations.sglang.releases import (
    MLA_BACKENDS,
    MLA_LAYERS,
    MLA_METHODS,
    MLA_MIXIN,
    MLA_POOL,
    MLA_POOLS,
    RELEASES,
)
from rope_kernels.ops.latent.cache import CacheFormat
from rope_kernels.runtime.tracing import is_compiling

NAME = "mla_prologue"


@dataclass
class Step:
    """A row that still lacks its norm and RoPE. A layer with no RoPE may write it before there is a `q_pe`."""

    layer: Any
    positions: Tensor
    q_pe: Tensor | None = None
    is_done: bool = False
    refusal: str | None = None

    @property
    def norm(self) -> Any:
        """The module, which is hidden while the layer prepares."""
        return self.layer._modules["kv_a_layernorm"]

    def launch(self, rows: Tensor, slots: Tensor, cache_format: CacheFormat, latent: Tensor, k_pe: Tensor) -> None:
        rope, norm, tail = self.layer.rotary_emb, self.norm, k_pe if k_pe.shape[-1] else None
        options = {"norm": "latent", "eps": norm.variance_epsilon, **SGLANG_PADDING}
        turning: dict[str, Any] = {}
        if rope is not None:
            options["interleaved"] = not rope.is_neox_style
            turning = {"positions": self.positions, "table": rope.cos_sin_cache, "k_pe_out": k_pe}
            turning |= {"q_pe": self.q_pe, "q_out": self.q_pe}
        scale = unit_scale(latent.device) if cache_format is STATIC else None
        outputs = {"weight": norm.weight, "cache_scale": scale, "latent_out": latent}
        cache_latent(latent, tail, rows, slots, cache_format, options=options, **outputs, **turning)

    def run_layers(self, latent: Tensor, k_pe: Tensor) -> None:
        """SGLang's own norm and RoPE, in place."""
        latent[:, 0] = self.norm(latent[:, 0])
        if (rope := self.layer.rotary_emb) is not None:
            assert self.q_pe is not None
            self.q_pe[:], k_pe[:] = rope(self.positions, self.q_pe, k_pe)


_step: ContextVar[Step | None] = ContextVar("step", default=None)


class FusedLatentAttention:
    def __init__(self, device: torch.device, layer: Any) -> None:
        _check_layer(layer)
        self.layer, self.parts = layer, CheckedParts(layer, "kv_a_layernorm", "rotary_emb")
        if change := self.parts.change():
            raise Unsupported(change)
        _require_same_results(device, layer)
        self.refusal: str | None = None
        layer.forward_absorb_prepare = self.prepare

    def describe(self) -> str:
        if why := self.parts.change() or self.refusal:
            raise Unsupported(why)
        turns = self.layer.rotary_emb is not None
        return f"in CUDA graphs of decode steps, norm{' + RoPE' * turns} + KV write in one launch"

    def prepare(self, positions: Tensor, hidden_states: Any, forward_batch: Any, *args: Any, **kwargs: Any) -> Any:
        layer = self.layer
        theirs = partial(type(layer).forward_absorb_prepare, layer, positions, hidden_states, forward_batch)
        if is_compiling() or not self._serves(forward_batch):
            return theirs(*args, **kwargs)
        outer = _step.set(step := Step(layer, positions))
        try:
            state = _without_norm_and_rope(layer, partial(theirs, *args, **kwargs))
            step.q_pe, k_pe, _, latent = state[:4]
            if not layer._kv_cache_saved_early:
                get_token_to_kv_pool().set_mla_kv_buffer(
                    layer.attn_mqa, KVWriteLoc.for_batch(forward_batch), latent, k_pe
                )
        finally:
            _step.reset(outer)
        # A pool with a write of its own got the row too soon, so the backend writes it again.
        layer._kv_cache_saved_early, self.refusal = step.is_done, step.refusal
        if not step.is_done:
            self._refuse("its pool has a write of its own")
            step.run_layers(latent, k_pe)
        return state

    def _serves(self, batch: Any) -> bool:
        layer, mode = self.layer, batch.forward_mode
        backend, pool = layer.current_attention_backend, type(get_token_to_kv_pool()).__name__
        is_decode = mode.is_decode() or (mode.is_target_verify() and backend == "dsa")
        if not (is_decode and get_is_capture_mode()) or self.parts.change():
            passed_on[NAME] += 1
            return False
        if backend not in MLA_BACKENDS or layer._fuse_rope_for_trtllm_mla(batch):
            self._refuse(f"the {backend} backend writes its cache in its own way")
        elif pool not in MLA_POOLS:
            self._refuse(f"its pool is a {pool}")
        return self.refusal is None

    def _refuse(self, why: str) -> None:
        self.refusal = why
        fall_back(NAME, Unsupported(why))


def is_mla_layer(module: nn.Module) -> bool:
    return hasattr(type(module), "forward_absorb_prepare")


def _without_norm_and_rope(layer: Any, prepare: Callable[[], Any]) -> Any:
    """These attributes of the instance hide its module and its method."""
    stand_ins = {"kv_a_layernorm": lambda latent: latent, "prepare_mla_qkv": lambda _, *parts: parts[:4]}
    vars(layer).update(stand_ins)
    try:
        return prepare()
    finally:
        for name in stand_ins:
            del vars(layer)[name]


def _check_layer(layer: Any) -> None:
    if type(layer).__name__ not in MLA_LAYERS or not inherits(layer, resolve(MLA_MIXIN), *MLA_METHODS):
        raise Unsupported(f"{type(layer).__name__} is not among the served layers")
    for method in MLA_METHODS:
        RELEASES.require_unchanged(f"{MLA_MIXIN}.{method}")
    norm, attn = layer.kv_a_layernorm, layer.attn_mqa
    if get_fused_op_backend() is not None:
        raise Unsupported("SGLang is told which kernels to use")
    if layer.q_lora_rank is None:
        raise Unsupported("its Q has no latent")
    if layer.dcp_size > 1:
        raise Unsupported("its cache is spread over several ranks")
    if not layer.save_kv_cache or attn.sliding_window_size > 0:
        raise Unsupported("it has no whole cache of its own")
    if attn.k_scale is not None and attn.k_scale_float != 1.0:
        raise Unsupported("its cache has a scale")
    if not inherits(norm, RMSNorm, "forward", "forward_cuda") or norm.cast_x_before_out_mul:
        raise Unsupported("its latent has no plain norm")


def _require_same_results(device: torch.device, layer: Any) -> None:
    """Compare Q and the rows of a small pool with what the layer's own parts give."""
    tokens, widths = start_check.FEW_TOKENS, [layer.kv_lora_rank, layer.qk_rope_head_dim]
    like = layer.kv_a_layernorm.weight.to(device)
    rope_rows = 1 if layer.rotary_emb is None else len(layer.rotary_emb.cos_sin_cache)
    positions, slots = start_check.positions(tokens, rope_rows, 1, device), torch.arange(1, tokens + 1, device=device)
    ours, theirs = (
        Step(layer, positions, start_check.noise(tokens, layer.num_local_heads, widths[1], like=like)) for _ in range(2)
    )
    row, rows = start_check.noise(tokens, 1, sum(widths), like=like), like.new_zeros(tokens + 1, 1, sum(widths))
    ours.launch(rows, slots, None, *row.clone().split(widths, dim=2))
    theirs.run_layers(*row.split(widths, dim=2))
    start_check.require_same("row", rows[1:], row)
    if ours.q_pe is not None and theirs.q_pe is not None:
        start_check.require_same("Q", ours.q_pe, theirs.q_pe)


def _write(theirs: Callable[..., None], pool: Any, rows: Tensor, slots: Tensor, latent: Tensor, k_pe: Tensor) -> None:
    if is_compiling() or (step := _step.get()) is None or step.is_done:
        return theirs(pool, rows, slots, latent, k_pe)
    step.is_done = True
    try:
        step.launch(rows, slots, _format(pool, latent.dtype), latent, k_pe)
    except REFUSALS as refusal:
        fall_back(NAME, refusal)
        step.refusal = str(refusal)
        step.run_layers(latent, k_pe)
        return theirs(pool, rows, slots, latent, k_pe)
    served[NAME] += 1


def _format(pool: Any, dtype: torch.dtype) -> CacheFormat:
    if pool.dtype is torch.float8_e4m3fn:
        return "v3.2" if pool.dsa_kv_cache_store_fp8 else STATIC
    if pool.dtype is not dtype:
        raise Unsupported(f"no cache format has rows of {pool.dtype}")
    return None


HOOKS = HookSet({f"{MLA_POOL}._write_mla_kv_buffer": _write})
