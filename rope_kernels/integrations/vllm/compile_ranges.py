"""Has vLLM compile a graph of its own for the batches that no CUDA graph replays, with its own code back in place.

There each op of ours costs the host a trip through Python, which only a long prefill hides.

| Tokens | Linears | Norm, RoPE and KV write |
|---|---|---|
| Up to the widest CUDA graph | Our ops | Ours |
| Until the GPU hides the host | vLLM's | vLLM's |
| Above | vLLM's | Ours |
"""

from functools import partial
from typing import Any

from torch import Tensor, fx, nn
from torch.nn import functional
from vllm.compilation.passes.inductor_pass import InductorPass, get_pass_context
from vllm.config import CompilationMode, CUDAGraphMode

from rope_kernels.integrations.engines.plugin import FUSION
from rope_kernels.integrations.engines.token_limits import HIGHEST_LIMIT
from rope_kernels.torch_private import CallFunctionVarArgs

# It runs before vLLM's own passes, some of which look for a GEMM.
PASS_KEY = "post_grad_custom_pre_pass"
LINEARS = ("vllm.rope_kernels_linear.default", "vllm.rope_kernels_gated_linear.default")
EITHER = "vllm.rope_kernels_either.default"
ACTIVATIONS = {
    "silu_and_mul": functional.silu,
    "gelu_and_mul": functional.gelu,
    "gelu_tanh_and_mul": partial(functional.gelu, approximate="tanh"),
}


def add_pass(config: Any) -> None:
    """Add our pass, unless the user has one there. Call it before the model is built, which copies the options."""
    if config.mode == CompilationMode.VLLM_COMPILE and config.backend == "inductor":  # nothing else has ranges
        replays_prefills = config.cudagraph_mode.mixed_mode() != CUDAGraphMode.NONE
        replayed = config.max_cudagraph_capture_size if replays_prefills else 0
        config.inductor_compile_config.setdefault(PASS_KEY, ChooseByRange(replayed))


def has_pass(config: Any) -> bool:
    return isinstance(config.inductor_compile_config.get(PASS_KEY), ChooseByRange)


def split_range(config: Any, model: nn.Module) -> None:
    """Split vLLM's compile range where our graphs would differ, and only there: each takes time to compile."""
    if not (has_pass(config) and any(hasattr(module, FUSION) for module in model.modules())):
        return
    replayed = max(config.inductor_compile_config[PASS_KEY].replayed, HIGHEST_LIMIT)
    prologues = filter(None, (vars(module).get("rope_kernels_prologue") for module in model.modules()))
    host_bound = max([replayed, *(prologue.gpu_bound_tokens - 1 for prologue in prologues)])
    ends = config.compile_ranges_endpoints
    config.compile_ranges_endpoints = sorted({*ends, *(end for end in (replayed, host_bound) if end < max(ends))})


class ChooseByRange(InductorPass):  # type: ignore[misc]
    """Picks our code or vLLM's for a compile range. CUDA graphs replay batches of up to `replayed` tokens."""

    def __init__(self, replayed: int) -> None:
        self.replayed = replayed

    def uuid(self) -> str:
        return f"{super().uuid()}-{self.replayed}"

    def __call__(self, graph: fx.Graph) -> None:
        fewest_tokens = get_pass_context().compile_range.start
        for node in list(graph.nodes):
            if str(node.target) in LINEARS:
                x, weight, bias, max_tokens, *gate = node.args
                if fewest_tokens > max_tokens:
                    match: Any = CallFunctionVarArgs(node.target).match(node)
                    match.replace_by_example(partial(in_torch, *gate or [None]), [x, weight, bias])
            elif str(node.target) == EITHER:
                ours, theirs, max_tokens, gpu_bound_tokens = node.args
                is_host_bound = max(self.replayed, max_tokens) < fewest_tokens < gpu_bound_tokens
                node.replace_all_uses_with(theirs if is_host_bound else ours)
                graph.erase_node(node)
        graph.eliminate_dead_code()


def in_torch(gate: str | None, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = functional.linear(x, weight, bias)
    if gate is None:
        return product
    gates, ups = product.chunk(2, -1)
    result: Tensor = ACTIVATIONS[gate](gates) * ups  # type: ignore[operator]
    return result
