"""Tiny models with random weights, and ways to run and watch them."""

import copy
import sys
from collections import Counter
from contextlib import contextmanager

import torch
import transformers

import rope_kernels as rk

LAYERS = 2
SIZES = {
    "num_hidden_layers": LAYERS,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,  # so that attention is far from uniform, and a wrong angle shows
}
CACHE_LENGTH = 16


def config_of(model_type, **options):
    """An option of `...` is left at the config's own default."""
    return transformers.AutoConfig.for_model(model_type, **{k: v for k, v in (SIZES | options).items() if v is not ...})


def tiny(model_type, device, dtype=torch.float32, **options):
    model = transformers.AutoModelForCausalLM.from_config(config_of(model_type, **options), dtype=dtype)
    return unsettled(model).to(device)


@torch.no_grad()
def unsettled(model):
    """Norm weights start at 1 and biases at 0, which would hide their loss."""
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.add_(0.3 * torch.randn_like(parameter))
    return model.eval()


def twins(*arguments, **options):
    model = tiny(*arguments, **options)
    return model, copy.deepcopy(model)


def tokens(device, batch=2, length=9):
    return torch.randint(3, 128, (batch, length), generator=torch.Generator().manual_seed(1)).to(device)


def new_cache(model, kind, length=CACHE_LENGTH):
    if kind == "static":
        return transformers.StaticCache(model.config, max_cache_len=length)
    return transformers.DynamicCache(config=model.config)


@torch.no_grad()
def decode(model, cache, step=None, *, batch=2, chunks=(4, 3, 1, 1), padded=True):
    """The logits of the real tokens of a left-padded batch, fed in chunks. `step` takes all chunks but the first."""
    ids = tokens(model.device, batch, sum(chunks))
    mask = torch.ones(batch, max(CACHE_LENGTH, sum(chunks)), dtype=torch.long, device=model.device)
    mask[0, : 2 * padded] = 0
    positions, logits, start = (mask.cumsum(1) - 1).clamp(min=0), [], 0
    for length in chunks:
        stop = start + length
        padding = {
            "attention_mask": mask if cache.is_compileable else mask[:, :stop],
            "position_ids": positions[:, start:stop].clone(),
        }
        run = model if step is None or not start else step
        output = run(ids[:, start:stop].clone(), past_key_values=cache, **(padding if padded else {}))
        logits.append(output.logits.clone())
        start = stop
    return torch.cat(logits, dim=1)[mask[:, :start].bool()]


def assert_close(actual, expected):
    """For FP32 models."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=5e-5)


def assert_same_caches(actual, expected):
    for ours, stock in zip(actual.layers, expected.layers, strict=True):
        if getattr(stock, "keys", None) is not None:
            assert int(ours.get_seq_length()) == int(stock.get_seq_length())
            assert_close((ours.keys, ours.values), (stock.keys, stock.values))


@contextmanager
def our_calls():
    """Counts eager calls of the package's entry points. A mock would be a change that the patch might react to."""
    gated = (rk.silu_and_mul, rk.gelu_and_mul, rk.gelu_tanh_and_mul)
    kinds = {function.__code__: "gate" for function in gated}
    kinds |= {rk.apply_rotary_pos_emb.__code__: "rotation", rk.FusedRoPEForward.execute.__code__: "fused"}
    kinds[rk.ProjectionForward.execute.__code__] = "projection"
    kinds[rk.rms_norm.__code__] = "norm"
    calls = Counter()

    def note(frame, event, _):
        if event == "call" and (kind := kinds.get(frame.f_code)):
            calls[kind] += 1
            if kind == "fused":
                given = frame.f_locals
                calls.update(part for part in ("q_weight", "k_cache") if given[part] is not None)

    sys.setprofile(note)
    try:
        yield calls
    finally:
        sys.setprofile(None)


def our_ops(backend):
    """How many of the package's ops each graph of a counting backend has."""
    return [sum("rope_kernels" in str(node.target) for node in graph.graph.nodes) for graph in backend.graphs]


def kinds(entries, suffix):
    """The distinct texts of a report's modules whose names end so."""
    return {text for name, text in entries.items() if name.endswith(suffix)}
