"""Visits each model as it is built."""

import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.utils import is_cuda

from rope_kernels.integrations.engines.seams import Seam
from rope_kernels.integrations.engines.summary import swap_layers
from rope_kernels.integrations.sglang import installed

if not is_cuda():
    raise RuntimeError("SGLang is not running on CUDA")

_logger = logging.getLogger("rope_kernels")


def _visit_model(initialize_model: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    model = initialize_model(*args, **kwargs)
    layers = [layer for layer in model.modules() if any(isinstance(part, RadixAttention) for part in layer.children())]
    _logger.info("%s", swap_layers(layers, _fuse, installed))
    return model


def _fuse(layer: Any) -> None:
    if "prologue" not in installed:
        raise ValueError("the seam has moved")
    from rope_kernels.integrations.sglang.layers import fuse

    fuse(layer)


SEAM = Seam({"sglang.srt.model_loader.loader._initialize_model": _visit_model})
