"""Visits each model as it is built."""

import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.utils import is_cuda

from rope_kernels.integrations.engines.seams import Seam
from rope_kernels.integrations.sglang import plugin

if not is_cuda():
    raise RuntimeError("SGLang is not running on CUDA")

_logger = logging.getLogger("rope_kernels")


def _visit_model(initialize_model: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    model = initialize_model(*args, **kwargs)
    _logger.info("%s", plugin.fuse_layers(model, RadixAttention))
    return model


SEAM = Seam({"sglang.srt.model_loader.loader._initialize_model": _visit_model})
