"""The vLLM plugin. vLLM calls `register` in each of its processes."""

from rope_kernels.integrations.engines.plugin import Plugin
from rope_kernels.integrations.vllm.releases import RELEASES
from rope_kernels.integrations.vllm.wrapping import wrap

# Each is a module of this package, with a `HOOKS`.
PARTS = (
    "prologue", "projections", "norms", "rope", "mrope", "mla_rope", "norm_rope", "moonvit", "vision",
    "activations", "quantizers", "mla_cache", "kimi_mla", "deepseek_v32", "deepseek_v4", "graph_loads",
)  # fmt: skip

plugin = Plugin(__name__, PARTS, RELEASES, wrap)
register, report = plugin.register, plugin.report
