"""Reads the shapes of the linears in linear attention and in Mamba, as one rank's rows and columns."""

from collections.abc import Iterator

from rope_kernels.checks.options import flag
from rope_kernels.configs.layers import Layer

Shape = tuple[int, int]


def gated_delta_net(layer: Layer, hidden: int) -> Iterator[Shape]:
    """Qwen3-Next's and Qwen3.5's."""
    size, ranks = layer.config.size, layer.tp_size
    value_heads = size("linear_num_value_heads")
    keys = size("linear_num_key_heads") * size("linear_key_head_dim") // ranks
    values = value_heads * size("linear_value_head_dim") // ranks
    yield 2 * (keys + values), hidden
    yield 2 * value_heads // ranks, hidden
    yield 2 * value_heads, hidden  # vLLM does not divide it beside some quantized weights
    yield hidden, values


def delta_attention(layer: Layer, hidden: int) -> Iterator[Shape]:
    """Kimi's and GLM-5 Next's. Which of its inputs' linears are joined depends on the engine and the weights."""
    config, own = layer.config, layer.config.child_if_mapping("linear_attn_config")
    heads = (own.size("num_heads") or config.size("linear_num_heads")) // layer.tp_size
    head_dim = own.size("head_dim") or config.size("linear_head_dim")
    if not (width := heads * head_dim):
        return
    if own.get(flag, "use_full_rank_gate"):
        joined = 4 * width + head_dim + heads
        inputs = [joined + -joined % 16, 4 * width, width]
    else:
        inputs = [3 * width + heads + head_dim, 3 * width + heads + 2 * head_dim]
    yield from ((rows, hidden) for rows in (*inputs, 3 * width, heads, head_dim))
    yield width, head_dim
    yield hidden, width


def mamba(layer: Layer, hidden: int) -> Iterator[Shape]:
    """Nemotron's Mamba 2. With fewer groups than ranks, each rank has a copy of one."""
    size, ranks = layer.config.size, layer.tp_size
    heads = size("mamba_num_heads") // ranks
    if width := heads * size("mamba_head_dim"):
        yield 2 * width + 2 * max(size("n_groups") // ranks, 1) * size("ssm_state_size") + heads, hidden
        yield hidden, width
