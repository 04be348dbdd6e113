"""One line that puts the kernels into a transformers model."""

from rope_kernels.integrations.transformers.patching import Patch, patch

__all__ = ["Patch", "patch"]
