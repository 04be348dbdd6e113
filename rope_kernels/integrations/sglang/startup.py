"""Visits each model when it has loaded."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_exec
from sglang.srt.utils import is_cuda

from rope_kernels.integrations.engines.fallbacks import Unsupported, logger
from rope_kernels.integrations.engines.hooks import HookSet
from rope_kernels.integrations.engines.plugin import Fuser
from rope_kernels.integrations.sglang import plugin

if not is_cuda():
    raise Unsupported("SGLang is not running on CUDA")


def _fusers(device: torch.device) -> Iterator[Fuser]:
    """The fusers of the installed parts. Each is imported late, as a part that failed may not import."""
    if "mla" in plugin.installed:
        from rope_kernels.integrations.sglang import mla

        yield Fuser(mla.is_mla_layer, partial(mla.FusedLatentAttention, device))
    if "deepseek_v4" in plugin.installed:
        from rope_kernels.integrations.sglang import deepseek_v4

        yield Fuser(deepseek_v4.is_v4_layer, deepseek_v4.FusedV4Attention)
    if "prologue" in plugin.installed:
        from rope_kernels.integrations.sglang import attention

        yield Fuser(attention.is_attention_layer, partial(attention.fuse, device))
    if "projections" in plugin.installed:
        from rope_kernels.integrations.sglang import projections

        yield Fuser(projections.has_dual_gemm, partial(projections.ProjectedGate, device))
        yield Fuser(projections.is_linear, partial(projections.fuse_linear, device))


def _pinned_by() -> str | None:
    deterministic = get_exec().deterministic
    if deterministic.enable_deterministic_inference or envs.SGLANG_ENABLE_DETERMINISTIC_INFERENCE.get():
        return "--enable-deterministic-inference"
    return "--rl-on-policy-target" if deterministic.rl_on_policy_target else None


def _load_and_visit(load_model: Callable[..., Any], *, device: str, **arguments: Any) -> Any:
    loaded = load_model(device=device, **arguments)
    logger.info("%s", plugin.visit(loaded.model, _fusers(torch.device(device)), _pinned_by()))
    return loaded


LOADER = "sglang.srt.model_executor.model_runner_components.load_model_utils.load_model_with_memory_saver"
HOOKS = HookSet({LOADER: _load_and_visit})
