"""Attention over the rows that the op caches, in a prefill and then in decode steps, against DeepSeek's own layer."""

import functools

import pytest
import torch
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention, DeepseekV3RotaryEmbedding

import rope_kernels as rk
from tests.support.contract import captured
from tests.support.latent_calls import read_rows

HIDDEN, HEADS, LATENT, ROTARY, HEAD = 256, 4, 512, 64, 32
PROMPTS, STEPS, PAGE_SIZE, PAGES_EACH = (37, 14, 3), 6, 8, 6
# Of the norm of a token's output. A format's largest rounding error is 2**-8 in BF16 and 2**-4 in E4M3, and its RMS is
# 0.4 of that. Scores near 1 pass it on at about its size. BF16 rounds Q, K and V twice each, for 0.4 * sqrt(6) = 1, and
# FP8 rounds K and V, for 0.6. The worst token may have three times that mean. A position off by one gives 0.3.
TOLERANCES = {None: 3 * 2**-8, rk.StaticFP8(): 1.8 * 2**-4, "v3.2": 1.8 * 2**-4}


def deepseek_layer():
    yarn = {"factor": 8.0, "original_max_position_embeddings": 64, "mscale": 1.0, "mscale_all_dim": 0.5}
    config = DeepseekV3Config(
        hidden_size=HIDDEN,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS,
        q_lora_rank=None,
        kv_lora_rank=LATENT,
        qk_rope_head_dim=ROTARY,
        qk_nope_head_dim=HEAD,
        v_head_dim=HEAD,
        max_position_embeddings=512,
        rope_parameters={"rope_type": "yarn", "rope_theta": 1e4, **yarn},
        attn_implementation="eager",
    )
    layer = DeepseekV3Attention(config, layer_idx=0).eval().requires_grad_(False)
    for weight in layer.parameters():
        if weight.dim() == 2:
            weight.normal_(0, weight.shape[1] ** -0.5)
    layer.kv_a_proj_with_mqa.weight[:LATENT] *= 3  # So that the norm has work to do.
    layer.kv_a_layernorm.weight.copy_(torch.empty(LATENT).uniform_(0.5, 1.5).bfloat16())
    return layer


def own_output(layer, hidden):
    """The layer's FP32 output for a whole sequence, each token of which sees only those before it."""
    length = len(hidden)
    angles = DeepseekV3RotaryEmbedding(layer.config)(hidden, torch.arange(length)[None])
    mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
    return layer(hidden_states=hidden[None], position_embeddings=angles, attention_mask=mask)[0][0]


class Engine:
    """The layer in its absorbed form, over a paged cache. A token is a pair of a sequence and a position."""

    def __init__(self, layer, hidden, cache_format, device):
        self.layer, self.hidden, self.cache_format, self.device = layer, hidden, cache_format, device
        self.op = rk.LatentRoPEForward.from_config(layer.config, nope_dim=LATENT, cache_format=cache_format)
        self.op.prepare(device)
        self.key_weight, self.value_weight = layer.kv_b_proj.weight.view(HEADS, 2 * HEAD, LATENT).chunk(2, dim=1)
        pages = torch.randperm(len(hidden) * PAGES_EACH).view(len(hidden), -1, 1)
        self.slots = (pages * PAGE_SIZE + torch.arange(PAGE_SIZE)).flatten(1)
        self.constants = {
            "cache": rk.latent_cache(pages.numel(), PAGE_SIZE, cache_format=cache_format, device=device),
            "weight": layer.kv_a_layernorm.weight.to(device, torch.bfloat16),
        }
        if cache_format == rk.StaticFP8():
            self.constants["cache_scale"] = torch.tensor([0.03], device=device)  # It holds values up to 13.

    def inputs(self, tokens):
        sequences, positions = torch.tensor(tokens).T.contiguous()
        hidden = self.hidden[sequences, positions]
        q_nope, q_pe = self.layer.q_proj(hidden).view(-1, HEADS, HEAD + ROTARY).split([HEAD, ROTARY], dim=2)
        q_nope = torch.einsum("thd,hdl->thl", q_nope, self.key_weight)
        values = {"q_nope": q_nope, "q_pe": q_pe, "row": self.layer.kv_a_proj_with_mqa(hidden)}
        values["q_out"] = torch.full((len(tokens), HEADS, LATENT + ROTARY), torch.nan)
        indices = {"positions": positions, "slots": self.slots[sequences, positions]}
        tensors = {name: x.bfloat16() for name, x in values.items()} | indices
        return {name: x.contiguous().to(self.device) for name, x in tensors.items()}

    def prologue(self, *, q_pe, row, **tensors):
        self.op.execute(q_pe, *row.split([LATENT, ROTARY], dim=1), **tensors, **self.constants)

    def attend(self, q, sequence, position):
        slots = self.slots[sequence, : position + 1].to(self.device)
        rows = read_rows(self.cache_format, self.constants["cache"], slots, self.constants.get("cache_scale")).cpu()
        mixed = (q.cpu().float() @ rows.T * self.layer.scaling).softmax(1) @ rows[:, :LATENT]
        return self.layer.o_proj(torch.einsum("hl,hdl->hd", mixed, self.value_weight).flatten())


@pytest.mark.parametrize("cache_format", TOLERANCES, ids=["bf16", "static", "v3.2"])
def test_a_prefill_and_decode_steps_match_deepseeks_layer(cache_format, device):
    layer, hidden = deepseek_layer(), torch.randn(len(PROMPTS), max(PROMPTS) + STEPS, HIDDEN)
    expected = [own_output(layer, sequence) for sequence in hidden]
    engine = Engine(layer, hidden, cache_format, device)

    def check(tokens, q_out):
        for q, (sequence, position) in zip(q_out, tokens, strict=True):
            wanted = expected[sequence][position]
            error = (engine.attend(q, sequence, position) - wanted).norm() / wanted.norm()
            assert error < TOLERANCES[cache_format], f"sequence {sequence} is off by {error:.3g} at {position}"

    tokens = [(sequence, position) for sequence, length in enumerate(PROMPTS) for position in range(length)]
    prefill = engine.inputs(tokens)
    engine.prologue(**prefill)
    check(tokens, prefill["q_out"])

    buffers = {name: torch.zeros_like(tensor[: len(PROMPTS)]) for name, tensor in prefill.items()}
    decode = functools.partial(engine.prologue, **buffers)
    if device == "cuda":
        decode = captured(decode).replay
    for step in range(STEPS):
        # The sequences change rows, as they do in a server's batches.
        tokens = [(sequence, PROMPTS[sequence] + step) for sequence in torch.randperm(len(PROMPTS)).tolist()]
        for name, tensor in engine.inputs(tokens).items():
            buffers[name].copy_(tensor)
        decode()
        check(tokens, buffers["q_out"])
