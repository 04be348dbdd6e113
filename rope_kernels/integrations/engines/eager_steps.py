"""Takes the plugin out of a model's layers, for as long as the host holds its steps up.

They would mostly run the engine's code anyway, but deciding that in every layer costs such a step up to 12%.
"""

import sys
from typing import Any

from torch import Tensor, nn

from rope_kernels.integrations.engines import proxy
from rope_kernels.integrations.engines.fallbacks import passed_on
from rope_kernels.integrations.engines.plugin import FUSION, graphs_only


class EagerSwitch:
    """Switches all of a model's fusions at once. They are right in both states, so another thread may see either.

    Attributes:
        host_bound: From the first limit of a fused layer's projection, to where the GPU sets the pace. If attention
            has none, it starts at one token: only the launches saved there pay for the host's time in the others.
            If attention is not fused at all, it has no end.
    """

    def __init__(self, model: nn.Module) -> None:
        parts = [part for part in model.modules() if hasattr(vars(part).get(FUSION), "set_aside")]
        self._fusions = [vars(part)[FUSION] for part in parts]
        bounds = [each.host_bound for each in self._fusions if isinstance(each, proxy.FusedLayer)]
        bounds = bounds or [range(1, sys.maxsize if parts else 0)]
        self.host_bound = range(min(each.start for each in bounds), min(each.stop for each in bounds))
        self._layers, self._is_aside = len(bounds), False
        if 1 in self.host_bound:
            graphs_only.update(part for part in parts if getattr(vars(part)[FUSION], "max_tokens", 0))

    def before_step(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], is_warm_up: bool = False, has_epilogue: bool = True
    ) -> None:
        """Takes the model's arguments.

        Args:
            is_warm_up: The runs that warm a graph up must prepare the ops that it will capture.
            has_epilogue: Whether attention's projection can have one in this kind of step.
        """
        host_bound = self.host_bound if has_epilogue else range(1, self.host_bound.stop)
        positions: Any = args[1] if len(args) > 1 else kwargs.get("positions")
        is_within = isinstance(positions, Tensor) and positions.shape[-1] in host_bound
        is_aside = is_within and not is_warm_up and proxy.is_launched_by_the_host(positions)
        if is_aside:
            passed_on["eager"] += self._layers
        if is_aside != self._is_aside:
            self._is_aside = is_aside
            for fusion in self._fusions:
                fusion.set_aside(is_aside)
