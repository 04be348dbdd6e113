"""Visits each model when it has loaded, swaps kernels in CUDA graphs, and keys vLLM's compile cache by the plugin."""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.logger import init_logger
from vllm.platforms import current_platform

from rope_kernels import source
from rope_kernels.integrations.engines.eager_steps import EagerSwitch
from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.engines.hooks import HookSet
from rope_kernels.integrations.engines.plugin import Fuser
from rope_kernels.integrations.engines.settings import SWITCH
from rope_kernels.integrations.vllm import mla_layers, plugin
from rope_kernels.integrations.vllm.wrapping import swapped_kernels

if not current_platform.is_cuda():
    raise Unsupported("vLLM is not running on CUDA")

# vLLM shows only the loggers under its own.
_logger = init_logger("vllm.rope_kernels")


def _fusers(config: Any, model: Any) -> Iterator[Fuser]:
    """The fusers of the installed parts. Each is imported late, as a part that failed may not import."""
    yield from mla_layers.fusers()
    if "prologue" in plugin.installed:
        from rope_kernels.integrations.vllm import attention

        yield Fuser(attention.is_attention_layer, partial(attention.fuse, config, model))
    if "projections" in plugin.installed:
        from rope_kernels.integrations.vllm import linears, mlp

        yield Fuser(mlp.is_gated_mlp, partial(mlp.fuse, config))
        yield Fuser(linears.is_linear, partial(linears.fuse, config))
    if "norms" in plugin.installed:
        from rope_kernels.integrations.vllm import norms

        yield Fuser(partial(norms.is_residual_norm, config), partial(norms.fuse, config))


def _visit_models(get_model_loader: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    loader = get_model_loader(*args, **kwargs)
    loader.load_model = partial(_load_and_visit, loader.load_model)
    return loader


def _load_and_visit(load_model: Callable[..., Any], vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
    from rope_kernels.integrations.vllm import compile_ranges  # only a worker needs Inductor

    compile_ranges.add_pass(vllm_config)
    model = load_model(vllm_config, *args, **kwargs)
    pinned_by = "VLLM_BATCH_INVARIANT" if envs.VLLM_BATCH_INVARIANT else None
    plugin.visit(model, _fusers(vllm_config, model), pinned_by)
    compile_ranges.split_range(vllm_config, model)
    if compile_ranges.is_eager(vllm_config):  # torch.compile or a CUDA graph would keep the switch's first state
        _spare_the_host(model)
    _logger.info_once("%s", plugin.log_line())
    # vLLM trusts whatever it finds in a folder that the user names.
    if folder := vllm_config.compilation_config.cache_dir:
        named = re.sub(r"/rope_kernels-\w+$", "", folder)
        vllm_config.compilation_config.cache_dir = str(Path(named, f"rope_kernels-{_graph_key()}"))
    return model


def _spare_the_host(model: Any) -> None:
    if (switch := EagerSwitch(model)).host_bound:
        model.register_forward_pre_hook(lambda _, args, kwargs: switch.before_step(args, kwargs), with_kwargs=True)


def _add_to_cache_key(compile_factors: Callable[[], dict[str, object]]) -> dict[str, object]:
    return compile_factors() | {SWITCH: _graph_key()}


def _graph_key() -> str:
    """All that decides which of our ops a traced model calls, and with which limits."""
    return hashlib.sha256(repr((source.digest(), plugin.report().fused)).encode()).hexdigest()[:16]


@contextmanager
def _capture_our_kernels(graph_capture: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
    """Swap our kernels in while vLLM captures graphs. It warms them up there too, which compiles the kernels."""
    with graph_capture(*args, **kwargs) as context, swapped_kernels():
        yield context


HOOKS = HookSet(
    {
        "vllm.envs.compile_factors": _add_to_cache_key,
        "vllm.model_executor.model_loader.get_model_loader": _visit_models,
        "vllm.distributed.parallel_state.graph_capture": _capture_our_kernels,
    },
    relies_on=["vllm.compilation.caching.compute_env_and_config_hashes"],
    all_or_none=True,
)
