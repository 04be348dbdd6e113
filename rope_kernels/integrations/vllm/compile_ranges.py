"""Has vLLM compile a graph for each range of tokens in which another choice of our code and its own is the fastest.

Where no CUDA graph replays a step, each op of ours costs the host a trip through Python, which only a long prefill
hides. A traced layer runs both ways, and the pass here keeps one.
"""

from bisect import bisect_left
from math import inf
from typing import Any

import torch
from torch import Tensor, fx, nn
from vllm.compilation.passes.inductor_pass import InductorPass, get_pass_context
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.utils.torch_utils import direct_register_custom_op

import rope_kernels as rk
from rope_kernels.integrations.engines.plugin import FUSION
from rope_kernels.integrations.engines.token_limits import NORM_LIMIT, gpu_bound_tokens
from rope_kernels.integrations.vllm.norm_pass import CHECKED_NORMS, NormPass

# It runs before vLLM's own passes, some of which look for a GEMM.
PASS_KEY = "post_grad_custom_pre_pass"
# How far an op of ours gains: with the tokens that a projection takes, in any CUDA graph, or in long prefills too.
FEW_TOKENS, GRAPHS, PREFILLS = range(3)


def add_pass(config: Any) -> None:
    """Add our pass, unless the user has one there. Call it before the model is built, which copies the options."""
    compilation = config.compilation_config
    if compilation.mode == CompilationMode.VLLM_COMPILE and compilation.backend == "inductor":  # no other has ranges
        compilation.inductor_compile_config.setdefault(PASS_KEY, ChooseByRange(config))


def our_pass(config: Any) -> "ChooseByRange | None":
    found = config.compilation_config.inductor_compile_config.get(PASS_KEY)
    return found if isinstance(found, ChooseByRange) else None


def fuses_communication(config: Any) -> bool:
    """Whether vLLM's passes join an all-reduce with the norm, the quantizer or the GEMM beside it."""
    passes = config.compilation_config.pass_config
    return config.parallel_config.tensor_parallel_size > 1 and bool(passes.fuse_allreduce_rms or passes.enable_sp)


def is_eager(config: Any) -> bool:
    compilation = config.compilation_config
    return (compilation.mode, compilation.cudagraph_mode) == (CompilationMode.NONE, CUDAGraphMode.NONE)


def split_range(config: Any, model: nn.Module) -> None:
    """Split vLLM's compile range where our graphs would differ, and only there: each takes time to compile."""
    fusions = [getattr(module, FUSION) for module in model.modules() if hasattr(module, FUSION)]
    if (chooser := our_pass(config)) and fusions:
        ends = config.compilation_config.compile_ranges_endpoints
        projected = max([NORM_LIMIT, *(getattr(fusion, "max_tokens", 0) for fusion in fusions)])
        own = {max(projected, end) for end in (0, chooser.replayed, chooser.host_bound)}
        config.compilation_config.compile_ranges_endpoints = sorted({*ends, *(end for end in own if end < max(ends))})


class ChooseByRange(InductorPass):  # type: ignore[misc]
    """Picks our code or vLLM's for a compile range.

    Attributes:
        replayed: The most tokens that CUDA graphs replay in any kind of step, and at least those of a short decode.
        host_bound: The most at which the host holds up a step that they do not replay.
    """

    def __init__(self, config: Any) -> None:
        compilation, model, parallel = config.compilation_config, config.model_config, config.parallel_config
        replays_prefills = compilation.cudagraph_mode.mixed_mode() != CUDAGraphMode.NONE
        self.replayed = max(compilation.max_cudagraph_capture_size if replays_prefills else 0, NORM_LIMIT)
        heads = model.get_num_attention_heads(parallel) + 2 * model.get_num_kv_heads(parallel)
        qkv_weights = max(1, model.get_hidden_size() * heads * model.get_head_size())
        self.host_bound = max(self.replayed, gpu_bound_tokens(qkv_weights) - 1)
        self.has_graphs = compilation.cudagraph_mode != CUDAGraphMode.NONE
        self.fuses_communication = fuses_communication(config)

    def uuid(self) -> str:
        return str(self.hash_source(self, NormPass, rk.__version__, repr([vars(self), list(CHECKED_NORMS)])))

    def __call__(self, graph: fx.Graph) -> None:
        fewest_tokens = get_pass_context().compile_range.start
        needed = (GRAPHS, inf, PREFILLS)[bisect_left([self.replayed, self.host_bound], fewest_tokens)]
        for node in graph.find_nodes(op="call_function", target=torch.ops.vllm.rope_kernels_either.default):
            ours, theirs, max_tokens, reach = node.args
            node.replace_all_uses_with(ours if fewest_tokens <= max_tokens or reach >= needed else theirs)
            graph.erase_node(node)
        graph.eliminate_dead_code()
        NormPass(graph, fewest_tokens <= NORM_LIMIT and self.has_graphs, self.fuses_communication).run()


def _either(ours: Tensor, theirs: Tensor, max_tokens: int, reach: int) -> Tensor:
    """Marks two ways to one result, for the pass to choose from."""
    return ours.clone()


direct_register_custom_op("rope_kernels_either", _either, fake_impl=lambda ours, *_: torch.empty_like(ours))
