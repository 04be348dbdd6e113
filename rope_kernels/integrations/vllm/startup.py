"""Keys vLLM's cache of compiled graphs by the plugin, and visits each model as it is built."""

from collections.abc import Callable
from typing import Any

from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform

import rope_kernels as rk
from rope_kernels.integrations.engines.seams import SWITCH, Seam
from rope_kernels.integrations.vllm import plugin

if not current_platform.is_cuda():
    raise RuntimeError("vLLM is not running on CUDA")

# vLLM shows only the loggers under its own.
_logger = init_logger("vllm.rope_kernels")


def _add_to_cache_key(compile_factors: Callable[[], dict[str, object]]) -> dict[str, object]:
    return compile_factors() | {SWITCH: " ".join([rk.__version__, *plugin.installed])}


def _visit_model(initialize_model: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    model = initialize_model(*args, **kwargs)
    _logger.info_once("%s", plugin.fuse_layers(model, Attention))
    return model


SEAM = Seam(
    {
        "vllm.envs.compile_factors": _add_to_cache_key,
        "vllm.model_executor.model_loader.utils.initialize_model": _visit_model,
    },
    sources={"vllm.compilation.caching.compute_env_and_config_hashes": "24ea727d"},
)
