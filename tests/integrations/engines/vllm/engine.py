"""Builds vLLM's real config and models, and steps them as its runner does."""

import tempfile
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from unittest import mock

import torch

from tests.integrations.engines.formulas import Sequence
from tests.integrations.engines.vllm import stand_ins

# isort: split
import vllm.ir
from vllm.config import ModelConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel, parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import activation, rotary_embedding
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader import get_model
from vllm.utils.torch_utils import set_default_torch_dtype

PAGES, PAGE_SIZE = 8, 16


@contextmanager
def configured(model, **arguments):
    """vLLM's defaults, but for what needs a GPU. Making the arguments loads the plugins."""
    # vLLM shares these layers between models, and each keeps the mode that it was built in.
    activation._ACTIVATION_AND_MUL_REGISTRY._dict.clear()
    rotary_embedding._ROPE_DICT.clear()
    compilation = {"cudagraph_mode": "NONE", "inductor_compile_config": {"combo_kernels": False}}
    compilation |= arguments.pop("compilation_config", {})
    arguments = EngineArgs(
        str(model),
        skip_tokenizer_init=True,
        max_model_len=PAGES * PAGE_SIZE,
        compilation_config=compilation,
        **arguments,
    )
    config = arguments.create_engine_config()
    config.kernel_config.ir_op_priority.set_default()
    vllm.ir.set_default_torch_wrap(config.compilation_config.ir_enable_torch_wrap)
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype), torch.inference_mode():
        _start_one_rank()
        yield config


@contextmanager
def capturing():
    """The context in which vLLM warms up and captures its CUDA graphs, less its streams."""
    group = mock.Mock(graph_capture=nullcontext)
    with ExitStack() as stack:
        with mock.patch.multiple(parallel_state, **{f"get_{name}_group": lambda: group for name in ("tp", "pp", "dp")}):
            stack.enter_context(parallel_state.graph_capture("cpu", stream=mock.Mock()))
        yield


@cache
def _start_one_rank():
    init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
    with mock.patch.object(ModelConfig, "is_moe", True):  # or a later model with experts would lack their group
        initialize_model_parallel()


def attention_layers(config):
    layers = config.compilation_config.static_forward_context
    return {name: layer for name, layer in layers.items() if isinstance(layer, AttentionLayerBase)}


def bind_caches(config):
    for attn in attention_layers(config).values():
        shape = (PAGES, attn.num_kv_heads, PAGE_SIZE, attn.head_size + attn.head_size_v)
        attn.kv_cache = torch.zeros(shape, dtype=attn.kv_cache_torch_dtype)


def step(config, sequence, slots):
    """The context of one forward pass. With no sequence it is the pass in which vLLM measures its memory."""
    return set_forward_context(sequence, config, slot_mapping=dict.fromkeys(attention_layers(config), slots))


def generate(config, prompt, count, forced=None):
    """Greedy tokens, and their logits. It goes on with the `forced` token if there is one.

    Every batch has a row of padding, with position 0 and slot -1.
    """
    model = get_model(vllm_config=config)
    stand_ins.launches.clear()  # of the loader
    with step(config, None, None):
        model(torch.zeros(32, dtype=torch.int32), torch.arange(32))
    bind_caches(config)
    slots = torch.randperm(PAGES * PAGE_SIZE, generator=torch.Generator().manual_seed(0))
    tokens, seen, logits = list(prompt), 0, []
    while len(tokens) < len(prompt) + count:
        new = len(tokens) - seen
        with step(config, Sequence(slots[: len(tokens)], new), torch.tensor([*slots[seen : len(tokens)], -1])):
            ids, positions = torch.tensor([*tokens[seen:], 0], dtype=torch.int32), [*range(seen, len(tokens)), 0]
            hidden = model(ids, torch.tensor(positions))
        seen = len(tokens)
        logits.append(model.compute_logits(hidden[new - 1 : new])[0])
        tokens.append(forced or int(logits[-1].argmax()))
    return tokens[len(prompt) :], torch.stack(logits)
