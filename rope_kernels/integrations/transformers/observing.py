"""Runs an attention layer on a few tokens, and records what flows between its norms, its rotation and its cache."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, StaticLayer

from rope_kernels.integrations.transformers.angles import Angles
from rope_kernels.integrations.transformers.probing import BATCH, TOKENS
from rope_kernels.integrations.transformers.prologue import ROTARY_FUNCTION, parameter_names
from rope_kernels.integrations.transformers.rewiring import Method, global_of, rewire
from rope_kernels.torch_private import TorchDispatchMode, tree_leaves

CACHE_ARGUMENTS = ("cache", "past_key_values", "layer_past")


class RecordedCall(NamedTuple):
    """A call of a child, the rotary function or `update`. `start` and `stop` count the reads before its two ends."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    start: int
    stop: int


class CallRecorder(TorchDispatchMode):  # type: ignore[misc]
    """A record of one run of a layer: the tensors that it reads, and its calls that a launch might stand in for."""

    def __init__(self) -> None:
        super().__init__()
        self.reads: list[Tensor] = []
        self.children: list[tuple[str, RecordedCall]] = []
        self.rotations: list[RecordedCall] = []
        self.updates: list[RecordedCall] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            self.reads += tensors_in((args, kwargs))
        return func(*args, **(kwargs or {}))

    def recording(self, function: Method, calls: list[RecordedCall]) -> Method:
        def recorded(*args: Any, **kwargs: Any) -> Any:
            start = len(self.reads)
            result = function(*args, **kwargs)
            calls.append(RecordedCall(args, kwargs, result, start, len(self.reads)))
            return result

        return recorded

    def is_read(self, x: Tensor, start: int, stop: int | None) -> bool:
        return any(_share_memory(x, read) for read in self.reads[start:stop])


class LayerProbe:
    """Calls a layer with no attention backend, so that no mask is needed and Q, K and V can be seen as it gets them."""

    def __init__(self, layer: nn.Module, hidden: Tensor, angles: Angles) -> None:
        self.layer, self.hidden, self.angles = layer, hidden, angles
        self.forward = rewire(type(layer).forward, scope={"ALL_ATTENTION_FUNCTIONS": self})
        self.cache_argument = next((name for name in parameter_names(self.forward) if name in CACHE_ARGUMENTS), None)
        self._attended: list[Tensor] = []

    def get_interface(self, *_: object) -> Method:
        return self._attend

    def trace(self) -> CallRecorder:
        trace, cache = CallRecorder(), self._new_cache()
        cache.update = trace.recording(cache.update, trace.updates)
        rotate = trace.recording(global_of(self.forward, ROTARY_FUNCTION), trace.rotations)
        with ExitStack() as stack:
            for name, child in self.layer.named_children():
                stack.enter_context(child.register_forward_hook(_child_hook(trace, name)))
            with trace:
                self._call(rewire(self.forward, scope={ROTARY_FUNCTION: rotate}), cache)
        return trace

    def results(self, forward: Method) -> Iterator[Tensor]:
        """All that it returns, attends to and caches: with no cache, a new static one, and that one again."""
        cache = self._new_cache()
        for given in (None, cache, cache):
            self._attended.clear()
            yield from tensors_in(self._call(forward, given))
            yield from self._attended
        for part in cache.layers:
            if part.is_initialized:
                yield from (part.keys, part.values, part.cumulative_length)

    def _attend(self, _layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
        self._attended += [q.clone(), k.clone(), v.clone()]
        return q.new_zeros(q.shape[0], q.shape[2], q.shape[1], v.shape[3]), None

    def _new_cache(self) -> Any:
        count = (getattr(self.layer, "layer_idx", None) or 0) + 1
        return Cache(layers=[StaticLayer(max_cache_len=2 * TOKENS + 1) for _ in range(count)])

    def _call(self, forward: Method, cache: Any) -> Any:
        first, *others = parameter_names(self.forward)
        parameters = inspect.signature(self.forward).parameters
        positions = torch.arange(TOKENS, device=self.hidden.device).expand(BATCH, -1)
        known = {"position_embeddings": self.angles, "position_ids": positions, self.cache_argument: cache}
        needed = [name for name in others if name in known or parameters[name].default is inspect.Parameter.empty]
        return forward(self.layer, **{first: self.hidden}, **{name: known.get(name) for name in needed})


def tensors_in(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def same_heads(a: Any, b: Tensor) -> bool:
    """Whether two tensors view the same rows, in any order."""
    return _share_memory(a, b) and (a.shape[-1], a.stride(-1), a.numel()) == (b.shape[-1], b.stride(-1), b.numel())


def _share_memory(a: object, b: object) -> bool:
    return type(a) is Tensor and type(b) is Tensor and a.untyped_storage() is b.untyped_storage()


def _child_hook(trace: CallRecorder, name: str) -> Callable[[nn.Module, Any, Any], None]:
    def note(_child: nn.Module, args: Any, result: Any) -> None:
        trace.children.append((name, RecordedCall(args, {}, result, len(trace.reads), len(trace.reads))))

    return note
