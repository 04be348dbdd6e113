"""The ops that the plugins will prepare for a model, from its config alone. No engine is imported.

It names too many where only a loaded engine could tell. The engines' tests hold it to what their real models ask for.
"""

from collections.abc import Iterator
from contextlib import suppress

import rope_kernels as rk
from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.engines.forecast import activations, attention, dense, latent, vision
from rope_kernels.integrations.engines.forecast.case import ENGINES, Case
from rope_kernels.integrations.engines.forecast.dense import WEIGHTS

__all__ = ["ENGINES", "WEIGHTS", "Case", "plugin_ops"]


def plugin_ops(case: Case) -> Iterator[rk.Forward]:
    for part in (attention, latent, activations, dense, vision):
        for prepare in part.ops(case):
            with suppress(Unsupported):  # the plugin would leave it to the engine
                yield prepare()
