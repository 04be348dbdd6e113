"""What a model's code can fix that its config does not say."""

from dataclasses import dataclass
from enum import Enum, auto


class Norm(Enum):
    """What happens to Q and K before they turn."""

    NONE = auto()
    WEIGHT = auto()  # RMS norm of each head, times the weight.
    ONE_PLUS_WEIGHT = auto()
    WEIGHTLESS = auto()
    K_ONLY = auto()  # The fused op normalizes both or neither, so this one is the caller's.
    OTHER = auto()  # Across heads, a layer norm, or weighted after the rotation: not the fused op's.


@dataclass(frozen=True)
class Family:
    """The defaults describe Llama."""

    # Which layers turn.
    has_rope: bool = True
    rope_switch: tuple[str, object] | None = None  # There is RoPE only if this key has this value.
    still_global_layers: bool = False  # Only the layers with a window turn.
    window_key: str | None = None  # If this is null, the global layers turn after all.
    dense_layers_turn: bool = False  # Even the global ones among them.

    # Heads.
    latent: bool = False  # MLA: only a slice of each Q head turns, and all heads share one slice of K.
    optional_mla: bool = False  # A config may turn MLA off, and then has Llama's attention.
    states_heads: bool = False  # Absent head_dim and num_key_value_heads do not follow from the other keys.
    wide_global_heads: bool = False
    global_kv_switch: str | None = "attention_k_eq_v"  # Without it, num_global_key_value_heads has no effect.
    sliding_kv_factor: int = 1  # Sliding layers have this many times the K heads.

    # The rotation.
    interleaved: bool = False
    reads_rope_interleave: bool = False  # Whether that key may change the pairing.
    inverse: bool = False
    rotary_fraction: float | None = None  # For a config that states no width.
    mrope_section: tuple[int, int, int] | None = None  # For a config that states none.
    mrope_interleaved: bool = False
    mrope_shares: tuple[float, float, float] | None = None  # Of the pairs, where the section follows from head_dim.
    other_mrope: bool = False  # Neither chunked nor interleaved.
    other_mrope_if_stated: bool = False  # Likewise, but only in a config with an mrope_section.
    two_axes: bool = False  # Image tokens turn by row and column, and text as usual.
    timed_video: bool = False  # The time axis counts seconds, so it can outrun the tokens.

    # Frequencies.
    theta: float | None = None  # For a model that has no key for it.
    one_theta: bool = False  # layer_rope_theta only says which layers turn.
    learned_frequencies: bool = False
    yarn_means_longrope: bool = False
    layer_scheme: str | None = None  # A key of schemes.SCHEMES.
    own_rope_dict: bool = False  # transformers gives a config with no dict a scaling or several thetas.

    # The norm.
    norm: Norm = Norm.NONE
    norm_switch: str | None = None  # The key that turns the norm on.
    norm_needs_rope: bool = False  # A layer that does not turn is not normalized either.
    norm_after_rotation: bool = False  # Only for a norm without weights, which the rotation commutes with.
    v_norm: bool = False
    latent_scale_switch: str | None = None  # Unless this key is false, a factor follows the latent's norm.

    ignored_keys: tuple[str, ...] = ()  # In the model's files, and without effect on it.
