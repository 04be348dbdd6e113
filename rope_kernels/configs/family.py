"""The facts about a model's attention that are in its code and not in its config."""

from dataclasses import dataclass
from enum import Enum, auto


class Norm(Enum):
    """The norm of Q and K before RoPE."""

    NONE = auto()
    WEIGHT = auto()  # RMS norm of each head, times the weight.
    ONE_PLUS_WEIGHT = auto()
    WEIGHTLESS = auto()
    K_ONLY = auto()  # The fused op normalizes both or neither, so this one is the caller's.
    UNSUPPORTED = auto()  # Across heads, a layer norm, or weighted after the rotation: not the fused op's.


@dataclass(frozen=True)
class Family:
    """Model types with the same RoPE and QK-norm. The defaults describe Llama."""

    # Which layers rotate.
    has_rope: bool = True
    rope_switch: tuple[str, object] | None = None  # There is RoPE only if this key has this value.
    nope_global_layers: bool = False  # Global layers are NoPE, and only those with a window rotate.
    window_key: str | None = None  # If this key is null, the global layers rotate too.
    dense_layers_rotate: bool = False  # Layers with a dense MLP rotate even if they are global.

    # Heads.
    latent: bool = False  # MLA: only a slice of each Q head rotates, and all heads share one slice of K.
    optional_mla: bool = False  # A config may disable MLA, and then has Llama's attention.
    explicit_heads: bool = False  # Absent head_dim and num_key_value_heads do not follow from the other keys.
    wide_global_heads: bool = False  # Global layers have global_head_dim.
    global_kv_switch: str | None = "attention_k_eq_v"  # Without it, num_global_key_value_heads has no effect.
    sliding_kv_factor: int = 1  # Sliding layers have this many times the K heads.
    gated_q: bool = False  # Each Q head is followed by its gate, unless attn_output_gate is false.

    # The rotation.
    interleaved: bool = False
    reads_rope_interleave: bool = False  # Whether that key may change the pairing.
    inverse: bool = False
    rotary_fraction: float | None = None  # For a config that states no width.
    mrope_section: tuple[int, int, int] | None = None  # For a config that states none.
    mrope_interleaved: bool = False
    mrope_shares: tuple[float, float, float] | None = None  # Of the pairs, where the section follows from head_dim.
    unsupported_mrope: bool = False  # Neither chunked nor interleaved.
    unsupported_mrope_if_stated: bool = False  # Likewise, but only in a config with an mrope_section.
    image_rope_2d: bool = False  # Image tokens rotate by row and column, and text as usual.
    mrope_counts_seconds: bool = False  # The time axis counts seconds, so positions can exceed the token count.

    # Frequencies.
    theta: float | None = None  # For a model that has no key for it.
    layer_theta_is_flag: bool = False  # layer_rope_theta only says which layers rotate.
    learned_frequencies: bool = False
    yarn_means_longrope: bool = False
    layer_scheme: str | None = None  # A key of schemes.SCHEMES.
    has_default_rope_dict: bool = False  # transformers gives a config with no dict a scaling or several thetas.

    # The norm.
    norm: Norm = Norm.NONE
    norm_switch: str | None = None  # The key that enables the norm.
    norm_needs_rope: bool = False  # A layer that does not rotate is not normalized either.
    norm_after_rotation: bool = False  # Only for a norm without weights, which the rotation commutes with.
    v_norm: bool = False
    latent_scale_switch: str | None = None  # Unless this key is false, a factor follows the latent's norm.

    ignored_keys: tuple[str, ...] = ()  # In the model's files, and without effect on it.
