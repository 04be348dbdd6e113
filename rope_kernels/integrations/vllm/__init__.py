"""The vLLM plugin. vLLM calls `register` in each of its processes."""

from rope_kernels.integrations.engines.seams import install, switched_on
from rope_kernels.integrations.vllm.wrapping import wrap

# Each is a module of this package, with a `SEAM`.
SEAMS = ("prologue", "rope", "mrope", "mla_rope", "norm_rope", "moonvit", "vision", "activations", "quantizers")

installed: list[str] = []
_registered = False


def register() -> None:
    """Swap in our kernels if `ROPE_KERNELS_PLUGIN=1`. A second call does nothing."""
    global _registered
    if _registered or not switched_on():
        return
    _registered = True
    # First, since no graph may be changed unless vLLM's cache can tell it from the others.
    if install(__name__, ["startup"], wrap):
        installed.extend(install(__name__, SEAMS, wrap))
