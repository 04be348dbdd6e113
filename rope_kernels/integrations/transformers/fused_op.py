"""`FusedRoPEForward` for a model's tensors, which need not be aligned."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

import rope_kernels as rk
from rope_kernels.checks.errors import AlignmentError
from rope_kernels.runtime import tracing

ALIGNMENT = 16
OUTPUTS = ("q_out", "k_out", "k_cache", "v_cache")


class FusedOp:
    """The op with wide accesses, and one with narrow accesses that is compiled when a call first needs it."""

    def __init__(self, device: torch.device, options: dict[str, Any]) -> None:
        self._device, self._options = device, options
        self._wide = prepared(device, alignment=ALIGNMENT, **options)
        self._target = tracing.target(_traced, options)

    def launch(self, tensors: dict[str, Any]) -> None:
        """Run `execute` with these arguments, or under torch.compile trace it."""
        if is_dynamo_compiling():
            tracing.emit(self._target, tensors, OUTPUTS)
        else:
            self.run(tensors)

    def run(self, tensors: dict[str, Any]) -> None:
        """Run `execute`. A compiled graph calls this too, since only real tensors show their alignment."""
        q_weight, k_weight = tensors["q_weight"], tensors["k_weight"]
        # A refusal is slow, and weights would meet one in every call.
        if q_weight is None or not (q_weight.data_ptr() | k_weight.data_ptr()) % ALIGNMENT:
            try:
                return self._wide.execute(**tensors)
            except AlignmentError:
                pass
        return prepared(self._device, alignment=self._options["dtype"].itemsize, **self._options).execute(**tensors)


@cache
def fused_op(device: torch.device, **options: Any) -> FusedOp:
    """The one `FusedOp` with these options."""
    return FusedOp(device, options)


@cache
def prepared(device: torch.device, **options: Any) -> rk.FusedRoPEForward:
    """The op with these options. It holds no table and is kept for good, as a captured graph may outlive its patch."""
    return rk.FusedRoPEForward(**options).prepare(device)


def _traced(options: dict[str, Any]) -> Callable[[dict[str, Any]], None]:
    op_on = cache(lambda device: fused_op(device, **options))
    return lambda tensors: op_on(tensors["q"].device).run(tensors)
