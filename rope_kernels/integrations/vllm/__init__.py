"""The vLLM plugin. vLLM calls `register` in each of its processes."""

from rope_kernels.integrations.engines.plugin import Plugin
from rope_kernels.integrations.vllm.wrapping import wrap

# Each is a module of this package, with a `SEAM`.
SEAMS = (
    "prologue", "rope", "mrope", "mla_rope", "norm_rope", "moonvit", "vision", "activations", "quantizers",
    "mla_cache", "kimi_mla", "deepseek_v4",
)  # fmt: skip

plugin = Plugin(__name__, SEAMS, wrap)
register = plugin.register
