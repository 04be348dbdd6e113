"""The alternative keys under which configs store the same value."""

from rope_kernels.configs.section import Section

HEADS = ("num_attention_heads", "n_head", "n_heads")
KV_HEADS = ("num_key_value_heads", "num_kv_heads")
HIDDEN_SIZE = ("hidden_size", "n_embd", "d_model")
CONTEXT = ("max_position_embeddings", "n_positions")
THETA = ("rope_theta", "rotary_emb_base")
FRACTION = ("partial_rotary_factor", "rotary_pct")
EPS = ("rms_norm_eps", "norm_eps")
ROPE_DICTS = ("rope_parameters", "rope_scaling")
SCALING_TYPE = ("rope_type", "type", "scaling_rope_type", "scaling_type")
ORIGINAL_CONTEXT = "original_max_position_embeddings"

# Aliases above must agree with each other. These rarer ones are read, in this order, only if those are absent.
_FALLBACKS = {
    HEADS: ("decoder_num_attention_heads",),
    KV_HEADS: ("n_kv_heads", "n_head_kv", "num_query_groups", "num_attention_groups", "decoder_num_key_value_heads"),
    ("head_dim",): ("attention_head_dim", "kv_channels"),
    CONTEXT: ("max_seq_len", "model_max_length"),
    FRACTION: ("rope_pct", "rotary_emb_fraction", "rotary_percent", "rotary_percentage"),
    ("rotary_dim",): ("rope_dim", "rotary_emb_dim"),
    EPS: ("layer_norm_eps",),
}


def with_standard_keys(section: Section) -> Section:
    """Return the section with fallback keys renamed. One that contradicts its standard key stays, to be reported."""
    for standard, fallbacks in _FALLBACKS.items():
        for key in filter(section.has, fallbacks):
            stated = next(filter(section.has, standard), None)
            if stated is None:
                section = section.updated(section.renamed(**{standard[0]: key}))
            if stated is None or section.values[stated] == section.values[key]:
                section = section.without(key)
    return section
