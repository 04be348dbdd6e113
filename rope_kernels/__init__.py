"""CuTe DSL kernels for rotary embeddings and gated activations. The names exported here are the public API."""

from rope_kernels import source  # noqa: F401
from rope_kernels.checks.errors import NotServedError
from rope_kernels.configs import ConfigWarning
from rope_kernels.ops.activation import ActivationForward
from rope_kernels.ops.activation.custom import activation
from rope_kernels.ops.activation.function import (
    fatrelu_and_mul,
    gelu,
    gelu_and_mul,
    gelu_fast,
    gelu_new,
    gelu_quick,
    gelu_tanh_and_mul,
    mul_and_silu,
    relu_squared,
    silu_and_mul,
    silu_and_mul_with_clamp,
    situ_and_mul,
    swigluoai_and_mul,
    swiglustep_and_mul,
)
from rope_kernels.ops.batched.function import apply_rotary_pos_emb
from rope_kernels.ops.fused import FusedRoPEForward
from rope_kernels.ops.indexer import IndexerRoPEForward
from rope_kernels.ops.latent import LatentRoPEForward
from rope_kernels.ops.latent.cache import latent_cache
from rope_kernels.ops.norm import NormForward
from rope_kernels.ops.norm.function import rms_norm
from rope_kernels.ops.projection import ProjectionForward
from rope_kernels.ops.projection.function import project
from rope_kernels.ops.rope import RoPEForward
from rope_kernels.ops.rope.function import rotary_embedding
from rope_kernels.ops.tail import TailRoPEForward
from rope_kernels.ops.tail.function import tail_rope
from rope_kernels.ops.vision import VisionRoPEForward, vision_rope
from rope_kernels.quantization.formats import FP8, MXFP4, NVFP4, Format, StaticFP8
from rope_kernels.runtime.compiler import Artifact
from rope_kernels.runtime.forward import Forward
from rope_kernels.tables.frequencies import Frequencies
from rope_kernels.tables.grid import grid_positions
from rope_kernels.tables.scalings import DynamicNTK, Linear, Llama3, LongRoPE, Proportional, YaRN

__version__ = "0.3.0"

__all__ = [
    "FP8",
    "MXFP4",
    "NVFP4",
    "ActivationForward",
    "Artifact",
    "ConfigWarning",
    "DynamicNTK",
    "Format",
    "Forward",
    "Frequencies",
    "FusedRoPEForward",
    "IndexerRoPEForward",
    "LatentRoPEForward",
    "Linear",
    "Llama3",
    "LongRoPE",
    "NormForward",
    "NotServedError",
    "ProjectionForward",
    "Proportional",
    "RoPEForward",
    "StaticFP8",
    "TailRoPEForward",
    "VisionRoPEForward",
    "YaRN",
    "activation",
    "apply_rotary_pos_emb",
    "fatrelu_and_mul",
    "gelu",
    "gelu_and_mul",
    "gelu_fast",
    "gelu_new",
    "gelu_quick",
    "gelu_tanh_and_mul",
    "grid_positions",
    "latent_cache",
    "mul_and_silu",
    "project",
    "relu_squared",
    "rms_norm",
    "rotary_embedding",
    "silu_and_mul",
    "silu_and_mul_with_clamp",
    "situ_and_mul",
    "swigluoai_and_mul",
    "swiglustep_and_mul",
    "tail_rope",
    "vision_rope",
]
