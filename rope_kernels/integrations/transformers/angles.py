"""The model's own cos and sin, as the table that the fused op reads. So every scaling and MRoPE stay the model's."""

import copy
import inspect
from contextlib import suppress
from functools import cache
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from rope_kernels.integrations.dependencies import Dependencies, method_itself
from rope_kernels.integrations.guards import is_hooked, is_inference, is_intercepted, is_plain
from rope_kernels.integrations.transformers.edits import is_edited, unedited
from rope_kernels.integrations.transformers.probing import BATCH, TOKENS, LeftAlone, device_of, noise, probing
from rope_kernels.integrations.transformers.rewiring import Swap, subclass
from rope_kernels.integrations.transformers.static_cache import Reservation, materialized

# Where a row of cos holds each angle for the second time.
Repeat = Literal["halves", "neighbours", "nowhere"]


class Layout(NamedTuple):
    repeat: Repeat
    rotary_dim: int
    dtype: torch.dtype


Layouts = dict[str | None, Layout]  # by layer type, or under None for every layer


class Angles(tuple[Tensor, Tensor]):
    """The `(cos, sin)` that a model hands to all its layers, with what they can share for one step."""

    layout: Layout | None = None
    tokens: tuple[int, int]
    table: Tensor
    positions: Tensor
    reservations: list[Reservation] | None

    def has_table(self, layout: Layout) -> bool:
        """Whether it has a table of this layout that still holds the values of cos and sin."""
        return self.layout == layout and not (is_edited(self[0]) or is_edited(self[1]))


def with_table(cos: Tensor, sin: Tensor, repeat: Repeat, batch: int) -> Angles:
    """`cos` and `sin`, which are `[batch or 1, length, width]`, with their table."""
    rows, length = cos.shape[:2]
    angles = Angles((cos, sin))
    angles.table = materialized(torch.cat([_distinct(cos, repeat), _distinct(sin, repeat)], dim=-1)).flatten(0, 1)
    angles.layout = Layout(repeat, angles.table.shape[1], cos.dtype)
    angles.tokens = (batch, length)
    angles.positions = materialized(torch.arange(rows * length, device=cos.device).repeat(batch // rows))
    # An eager caller can keep the angles past their step, and change the cache meanwhile.
    angles.reservations = [] if torch.compiler.is_dynamo_compiling() else None
    return angles


def with_table_if_usable(embedding: nn.Module, hidden: Tensor, cos: Tensor, sin: Tensor, repeat: Repeat) -> Any:
    """An embedding's result for `hidden`, with its table in the calls whose layers could read one."""
    if is_inference(embedding, cos.device) and cos.dim() == 3 and cos.numel():
        return with_table(cos, sin, repeat, hidden.shape[0] if cos.shape[0] == 1 else cos.shape[0])
    return cos, sin


def random_angles(layout: Layout, device: torch.device, batch: int = BATCH, tokens: int = TOKENS) -> Angles:
    """Angles for a check. Real ones would hide a mistake in the slow channels, which hardly rotate."""
    radians = 3 * noise(batch, tokens, layout.rotary_dim // 2, seed=1)
    cos, sin = (_repeated(part, layout.repeat).to(device, layout.dtype) for part in (radians.cos(), radians.sin()))
    return with_table(unedited(cos), unedited(sin), layout.repeat, batch)


def plan_embedding(embedding: nn.Module, dtype: torch.dtype) -> tuple[Swap, Layouts]:
    """The swap that adds a table to a rotary embedding's results, and the layouts of those tables."""
    stock: type = type(embedding)
    repeat, layouts = find_layouts(embedding, dtype)
    return Swap(_embedding_class(stock, repeat, method_itself(stock, "forward")), "a table of its cos and sin"), layouts


def find_layouts(embedding: nn.Module, dtype: torch.dtype) -> tuple[Repeat, Layouts]:
    """How a rotary embedding repeats its angles, and the layout of its tables."""
    with probing(embedding):
        typed = "layer_type" in inspect.signature(embedding.forward).parameters
        config: Any = getattr(embedding, "config", None)
        layer_types = set(config.layer_types) if typed else {None}
        samples = {name: sample for name in layer_types if (sample := _samples(embedding, dtype, name))}
    if not samples:
        raise LeftAlone("it gives no cos and sin of shape [batch, length, width]")
    parts = [part for sample in samples.values() for part in sample]
    repeat: Repeat = next(
        repeat
        for repeat in get_args(Repeat)
        if all(torch.equal(_repeated(_distinct(x, repeat), repeat), x) for x in parts)
    )
    layouts = {
        name: Layout(repeat, 2 * _distinct(cos, repeat).shape[-1], cos.dtype) for name, (cos, *_) in samples.items()
    }
    return repeat, layouts


def _samples(embedding: nn.Module, dtype: torch.dtype, layer_type: str | None) -> list[Tensor]:
    """Its cos and sin for each form of positions that it takes: text, or three or four axes that differ."""
    device = device_of(embedding)
    x = noise(BATCH, TOKENS, 8).to(device, dtype)
    samples: list[Tensor] = []
    for axes in ((), (3,), (4,)):
        positions = (100 * noise(*axes, BATCH, TOKENS)).abs().long().to(device)
        with suppress(RuntimeError, LookupError, ValueError, AttributeError):
            # A copy, since dynamic scalings remember the positions that they have seen.
            result = copy.deepcopy(embedding).forward(x, positions, *([layer_type] if layer_type else []))
            if isinstance(result, tuple) and [part.shape[:-1] for part in result] == [(BATCH, TOKENS)] * 2:
                samples += result
    return samples


@cache
def _embedding_class(stock: type[nn.Module], repeat: Repeat, code: Dependencies) -> type[nn.Module]:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = stock.forward(self, *args, **kwargs)
        if type(self) is not new_class or not code.are_unchanged() or is_hooked(self) or is_intercepted():
            return result
        cos, sin = result
        if not (is_plain(cos) and is_plain(sin) and is_inference(self, cos.device)):
            return result
        return with_table_if_usable(self, (*args, *kwargs.values())[0], unedited(cos), unedited(sin), repeat)

    new_class = subclass(stock, forward=forward)
    return new_class


def _distinct(x: Tensor, repeat: Repeat) -> Tensor:
    """The columns that hold each angle once."""
    if repeat == "halves":
        return x[..., : x.shape[-1] // 2]
    return x[..., ::2] if repeat == "neighbours" else x


def _repeated(x: Tensor, repeat: Repeat) -> Tensor:
    if repeat == "halves":
        return torch.cat([x, x], dim=-1)
    return x.repeat_interleave(2, dim=-1) if repeat == "neighbours" else x
