"""A `StaticCache` as a paged cache: each sequence of the batch is one page."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, StaticCache, StaticLayer

from rope_kernels.integrations.dependencies import Dependencies, method_itself
from rope_kernels.integrations.guards import is_plain
from rope_kernels.torch_private import foreach_add


class Reservation(NamedTuple):
    """Where a layer's new tokens go, and its length once they are there."""

    layer: Any
    slots: Tensor
    length: Tensor


def skipped_code() -> Dependencies:
    """The methods that a fused cache write stands in for."""
    return method_itself(Cache, "update") + method_itself(StaticLayer, "update")


def only_delegates(cache: Any) -> bool:
    """Whether this cache's `update` does nothing but call its layer's."""
    if type(cache) not in (StaticCache, Cache) or type(cache).update is not Cache.update or "update" in cache.__dict__:
        return False
    return not cache.offloading and cache.layer_class_to_replicate is None


def can_write(layer: Any, k: Tensor) -> bool:
    """Whether it is an allocated layer that never slides, for keys and values like this `[B, H, S, D]` one."""
    if type(layer) is not StaticLayer or not layer.is_initialized or "update" in layer.__dict__:
        return False
    shape = (k.shape[0], k.shape[1], layer.max_cache_len, k.shape[3])
    return all(_is_like(part, shape, k) for part in (layer.keys, layer.values))


def take_slots(cache: Any, layer: Any, k: Tensor, reservations: list[Reservation] | None) -> Tensor:
    """The slots for these keys in one layer, whose length grows by their number.

    In a compiled decode step the first layer fills `reservations` for all, so that the rest launch nothing. A prefill
    does not: Inductor would build every layer's mask before the lengths grow, and those masks are large.
    """
    tokens = k.shape[2]
    if reservations is None or tokens > 1:
        slots = _slots(layer.cumulative_length.view(1), layer.keys, tokens)
        layer.cumulative_length.add_(tokens)
        return slots[0]
    if not any(reservation.layer is layer for reservation in reservations):
        alike = [other for other in cache.layers if can_write(other, k) and other.max_cache_len == layer.max_cache_len]
        reservations[:] = _reserve(alike, tokens)
    mine = reservations.pop([reservation.layer is layer for reservation in reservations].index(True))
    layer.cumulative_length.copy_(mine.length)
    return mine.slots


def materialized(x: Tensor) -> Tensor:
    """The same values, which Inductor must now keep in memory. Else it computes them anew for each op of ours."""
    x = x.contiguous()
    return x.as_strided([*x.shape], x.stride())  # vLLM's compiler would spread a torch.Size over the arguments


def _is_like(part: Any, shape: tuple[int, ...], k: Tensor) -> bool:
    return bool(is_plain(part) and part.shape == shape and part.dtype == k.dtype and part.device == k.device)


def _reserve(layers: list[Any], tokens: int) -> list[Reservation]:
    lengths = [layer.cumulative_length for layer in layers]
    slots = materialized(_slots(torch.stack(lengths), layers[0].keys, tokens))
    # Inductor makes one kernel of a foreach op, where a loop would give one for each layer.
    grown = foreach_add(lengths, tokens)
    return [Reservation(layer, slots[index], grown[index]) for index, layer in enumerate(layers)]


def _slots(lengths: Tensor, keys: Tensor, tokens: int) -> Tensor:
    """The slots of new tokens after each of these lengths, as `[len(lengths), batch * tokens]`."""
    batch, _, capacity, _ = keys.shape
    rows = lengths[:, None] + torch.arange(tokens, device=keys.device)
    every_slot = torch.arange(batch * capacity, device=keys.device).view(batch, capacity)
    # A look-up fails on a full cache, as the stock write does. A sum would spill into the next sequence.
    slots = every_slot.index_select(1, rows.flatten())
    return slots.view(batch, -1, tokens).transpose(0, 1).flatten(1)
