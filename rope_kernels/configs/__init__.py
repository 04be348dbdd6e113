"""From a model's config to an op's constructor keywords. Nothing here imports transformers."""

from rope_kernels.configs.options import fused_options, latent_options, rope_options, tail_options
from rope_kernels.configs.source import ConfigSource
from rope_kernels.configs.warning import ConfigWarning

__all__ = ["ConfigSource", "ConfigWarning", "fused_options", "latent_options", "rope_options", "tail_options"]
