"""Keys vLLM's cache of compiled graphs by the plugin, and visits each model as it is built."""

from collections.abc import Callable
from typing import Any

from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform

import rope_kernels as rk
from rope_kernels.integrations.engines.seams import SWITCH, Seam
from rope_kernels.integrations.engines.summary import swap_layers
from rope_kernels.integrations.vllm import installed

if not current_platform.is_cuda():
    raise RuntimeError("vLLM is not running on CUDA")

# vLLM shows only the loggers under its own.
_logger = init_logger("vllm.rope_kernels")


def _add_to_cache_key(compile_factors: Callable[[], dict[str, object]]) -> dict[str, object]:
    return compile_factors() | {SWITCH: " ".join([rk.__version__, *installed])}


def _visit_model(initialize_model: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    model = initialize_model(*args, **kwargs)
    layers = [layer for layer in model.modules() if any(isinstance(part, Attention) for part in layer.children())]
    _logger.info_once("%s", swap_layers(layers, _fuse, installed))
    return model


def _fuse(layer: Any) -> None:
    if "prologue" not in installed:
        raise ValueError("the seam has moved")
    from rope_kernels.integrations.vllm.layers import fuse

    fuse(layer)


SEAM = Seam(
    {
        "vllm.envs.compile_factors": _add_to_cache_key,
        "vllm.model_executor.model_loader.utils.initialize_model": _visit_model,
    },
    sources={"vllm.compilation.caching.compute_env_and_config_hashes": "24ea727d"},
)
