"""Gives the layers of an eager model their own `forward` back, for as long as the host holds its steps up.

They would run it anyway, but deciding that in every layer costs the host 1% or 2% of a step.
"""

from collections import defaultdict
from functools import partial
from typing import Any

from torch import Tensor, nn
from vllm.config import CompilationMode, CUDAGraphMode

from rope_kernels.integrations.engines import proxy
from rope_kernels.integrations.engines.fallbacks import passed_on
from rope_kernels.integrations.engines.plugin import FUSION

ByHostBound = dict[range, list[proxy.FusedLayer]]


def spare_the_host(config: Any, model: nn.Module) -> None:
    """Install the switch, but not under torch.compile or CUDA graphs, which would keep its first state."""
    groups: ByHostBound = defaultdict(list)
    for module in model.modules():
        if isinstance(fusion := vars(module).get(FUSION), proxy.FusedLayer):
            groups[fusion.host_bound].append(fusion)
    if groups and config.mode == CompilationMode.NONE and config.cudagraph_mode == CUDAGraphMode.NONE:
        model.register_forward_pre_hook(partial(_before_step, groups), with_kwargs=True)


def _before_step(groups: ByHostBound, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Switch the layers for this step. They are right in both states, so another thread may see either."""
    positions = args[1] if len(args) > 1 else kwargs.get("positions")
    tokens = positions.shape[-1] if isinstance(positions, Tensor) and proxy.is_launched_by_the_host(positions) else 0
    for host_bound, fusions in groups.items():
        if is_host_bound := tokens in host_bound:
            passed_on["eager"] += len(fusions)
        if is_host_bound != fusions[0].is_aside:
            for fusion in fusions:
                fusion.set_aside(is_host_bound)
