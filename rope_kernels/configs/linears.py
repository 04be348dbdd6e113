"""Reads the shapes of a model's dense linear layers, as vLLM and SGLang join them and divide them among ranks."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from rope_kernels.checks.options import flag
from rope_kernels.configs import geometry, recurrent_linears
from rope_kernels.configs.aliases import HIDDEN_SIZE
from rope_kernels.configs.layers import Layer
from rope_kernels.configs.recurrent_linears import Shape
from rope_kernels.configs.section import Section, count, list_of, text

EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
SHARED_EXPERTS = ("n_shared_experts", "num_shared_experts")
EXPERT_WIDTH = ("moe_intermediate_size", "expert_intermediate_size", "expert_hidden_dim")
UNFUSED_ACTIVATIONS = {"situ": "situ_and_mul", "relu2": "relu_squared"}  # No projection has these as its epilogue.


class Linear(NamedTuple):
    """One rank's weight of `[rows, columns]`."""

    role: Literal["qkv", "gate_up", "down", "other"]
    rows: int
    columns: int
    has_bias: bool = False


def hidden_size(config: Section) -> int:
    if (size := config.get(count, *HIDDEN_SIZE)) is None:
        raise ValueError(f"config has no {config.path(HIDDEN_SIZE[0])}")
    return size


def activation_name(config: Section) -> str:
    """Our name for the MLP's activation."""
    keys = filter(config.has, ("hidden_activation", "mlp_hidden_act", "hidden_act"))
    stated = next((config.get(text, key) for key in keys), None) or "silu"
    if stated in UNFUSED_ACTIVATIONS:
        return UNFUSED_ACTIVATIONS[stated]
    return "gelu_and_mul" if stated == "gelu" else "gelu_tanh_and_mul" if "gelu" in stated else "silu_and_mul"


def linears(layer: Layer) -> list[Linear]:
    """Those of one layer type. Where a config does not tell whether a linear has a bias, it is listed both ways."""
    config, hidden = layer.config, hidden_size(layer.config)
    found = [*_mlps(layer), *_beside_experts(layer)]
    shapes = [*recurrent_linears.gated_delta_net(layer, hidden), *recurrent_linears.delta_attention(layer, hidden)]
    if geometry.rotates_last_channels(layer):
        shapes += [*(_v4_attention if layer.is_deepseek_v4 else _latent_attention)(layer), *_indexer(layer)]
    else:
        found += _attention(layer)
    if width := config.size("hidden_size_per_layer_input"):  # Gemma's embeddings for each layer
        of_all = width * config.size("num_hidden_layers")
        shapes += [(width, hidden), (hidden, width), (of_all, hidden), (of_all // layer.tp_size, hidden)]
    if config.size("shared_expert_intermediate_size", "attn_res_block_size"):  # Qwen's gate, or Kimi K3's score
        shapes.append((1, hidden))
    found += [Linear("other", *shape) for shape in shapes]
    has_bias = bool(config.get(flag, "use_bias"))
    found += [Linear("other", *shape, has_bias) for shape in recurrent_linears.mamba(layer, hidden)]
    return [each for each in dict.fromkeys(found) if each.rows and each.columns]


def expert_widths(layer: Layer) -> set[int]:
    """The width of a routed expert, whole and divided among the ranks."""
    width = layer.config.size(*EXPERTS) and layer.config.size(*EXPERT_WIDTH, "intermediate_size")
    return {width, width // layer.tp_size} - {0}


def _attention(layer: Layer) -> Iterator[Linear]:
    config, hidden, head_dim = layer.config, hidden_size(layer.config), geometry.head_dim(layer)
    heads, kv_heads = geometry.num_heads(layer), geometry.num_kv_heads(layer, {})
    v_dim = geometry.v_head_dim(layer) or head_dim
    q_rows, kv_rows = heads * head_dim * (2 if geometry.has_gated_q(layer) else 1), head_dim + v_dim
    for has_bias in [False] if config.get(flag, "attention_bias") is False else [False, True]:
        yield Linear("qkv", q_rows + kv_heads * kv_rows, hidden, has_bias)
        yield Linear("other", hidden, heads * v_dim, has_bias)
        if config.size("num_kv_shared_layers"):
            yield Linear("other", q_rows, hidden, has_bias)
        if config.values.get("attention_projection_layout") == "fused_qkv":  # vLLM pads MiMo's to whole FP8 blocks
            yield Linear("other", q_rows + kv_heads * (kv_rows + -kv_rows % 128), hidden, has_bias)


def _latent_attention(layer: Layer) -> Iterator[Shape]:
    config, heads = layer.config, geometry.num_heads(layer)
    keys = "q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"
    hidden, (q_rank, kv_rank, rotary, nope, v_dim) = hidden_size(config), map(config.size, keys)
    latents = q_rank + kv_rank + rotary
    yield latents, hidden
    yield heads * (nope + rotary), q_rank or hidden
    yield heads * (nope + v_dim), kv_rank
    yield hidden, heads * v_dim
    if config.get(flag, "mla_use_output_gate"):  # Kimi K3's, which vLLM joins to the latents
        yield from ((rows, hidden) for rows in (latents + heads * v_dim, heads * v_dim))


def _v4_attention(layer: Layer) -> Iterator[Shape]:
    config, heads, head_dim = layer.config, geometry.num_heads(layer), geometry.head_dim(layer)
    hidden, q_rank, index_dim = hidden_size(config), config.size("q_lora_rank"), config.size("index_head_dim")
    yield from ((rows, hidden) for rows in (q_rank + head_dim, q_rank, head_dim))
    yield heads * head_dim, q_rank
    if groups := config.size("o_groups") // layer.tp_size:
        yield groups * config.size("o_lora_rank"), heads * head_dim // groups
        yield hidden, groups * config.size("o_lora_rank")
    # A compressor has a value and a score for each channel, and two of each where its windows overlap.
    yield from ((rows, hidden) for rows in (2 * head_dim, 4 * head_dim, 4 * index_dim))
    yield index_dim, head_dim


def _indexer(layer: Layer) -> Iterator[Shape]:
    config = layer.config
    heads, head_dim = config.size("index_n_heads"), config.size("index_head_dim")
    yield heads * head_dim, config.size("q_lora_rank")
    yield from ((rows, hidden_size(config)) for rows in (heads, head_dim, heads + head_dim))


def _mlps(layer: Layer) -> Iterator[Linear]:
    config, hidden, name = layer.config, hidden_size(layer.config), activation_name(layer.config)
    shared = config.size("moe_shared_expert_intermediate_size", *EXPERT_WIDTH) * config.size(*SHARED_EXPERTS)
    has_bias = bool(config.get(flag, "mlp_bias"))
    for width in (*_mlp_widths(config), shared, config.size("shared_expert_intermediate_size")):
        share = width // layer.tp_size
        if name in UNFUSED_ACTIVATIONS.values():
            yield Linear("other", share if name == "relu_squared" else 2 * share, hidden, has_bias)
        else:
            yield Linear("gate_up", 2 * share, hidden, has_bias)
        yield Linear("down", hidden, share, has_bias)


def _mlp_widths(config: Section) -> tuple[int, ...]:
    if isinstance(config.values.get("intermediate_size"), list):  # one for each layer
        return config.get(list_of(count), "intermediate_size") or ()
    width = config.size("intermediate_size")
    return (width, 2 * width) if config.get(flag, "use_double_wide_mlp") else (width,)


def _beside_experts(layer: Layer) -> Iterator[Linear]:
    """The router, and the two linears around experts that are narrower than the model."""
    config, hidden = layer.config, hidden_size(layer.config)
    yield Linear("other", config.size(*EXPERTS), hidden, layer.model_type == "gpt_oss")
    width, has_bias = config.size("moe_latent_size", "routed_expert_hidden_size"), bool(config.get(flag, "mlp_bias"))
    yield Linear("other", width, hidden, has_bias)
    yield Linear("other", hidden, width, has_bias)
