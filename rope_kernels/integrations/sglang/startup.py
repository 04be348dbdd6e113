"""Visits each model when it has loaded."""

from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, check_cuda_graph_backend
from sglang.srt.runtime_context import get_exec
from sglang.srt.utils import is_cuda

from rope_kernels.integrations.engines.eager_steps import EagerSwitch
from rope_kernels.integrations.engines.fallbacks import Unsupported, logger
from rope_kernels.integrations.engines.hooks import HookSet
from rope_kernels.integrations.engines.plugin import Fuser
from rope_kernels.integrations.sglang import plugin
from rope_kernels.integrations.sglang.capture import is_building_graphs
from rope_kernels.runtime.tracing import is_compiling

if not is_cuda():
    raise Unsupported("SGLang is not running on CUDA")


def _fusers(device: torch.device, hidden_size: int) -> Iterator[Fuser]:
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
    if "norms" in plugin.installed:
        from rope_kernels.integrations.sglang import norms

        yield Fuser(partial(norms.is_residual_norm, hidden_size), partial(norms.FusedNorm, device))


def _pinned_by() -> str | None:
    deterministic = get_exec().deterministic
    if deterministic.enable_deterministic_inference or envs.SGLANG_ENABLE_DETERMINISTIC_INFERENCE.get():
        return "--enable-deterministic-inference"
    return "--rl-on-policy-target" if deterministic.rl_on_policy_target else None


def _load_and_visit(load_model: Callable[..., Any], *, device: str, model_config: Any, **arguments: Any) -> Any:
    loaded = load_model(device=device, model_config=model_config, **arguments)
    plugin.visit(loaded.model, _fusers(torch.device(device), model_config.hidden_size), _pinned_by())
    # A compiled prefill would be traced again at each switch.
    if not check_cuda_graph_backend(Phase.PREFILL, Backend.TC_PIECEWISE):
        _spare_the_host(loaded.model)
    logger.info("%s", plugin.log_line())
    return loaded


def _spare_the_host(model: torch.nn.Module) -> None:
    """At the stack of layers, whose `forward` every capture calls, past any hook, and no replay does."""
    for stack in model.modules():
        is_stack = isinstance(getattr(stack, "layers", None), torch.nn.ModuleList)
        if is_stack and (switch := EagerSwitch(stack)).host_bound:
            stack.forward = _switching(stack.forward, switch)


def _switching(forward: Callable[..., Any], switch: EagerSwitch) -> Callable[..., Any]:
    @wraps(forward)  # SGLang reads its signature
    def step(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            mode = getattr(args[2] if len(args) > 2 else kwargs.get("forward_batch"), "forward_mode", None)
            switch.before_step(args, kwargs, is_building_graphs(), has_epilogue=mode is None or mode.is_decode())
        return forward(*args, **kwargs)

    return step


LOADER = "sglang.srt.model_executor.model_runner_components.load_model_utils.load_model_with_memory_saver"
HOOKS = HookSet({LOADER: _load_and_visit})
