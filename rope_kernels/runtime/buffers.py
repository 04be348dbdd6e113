"""Spells a traced call's tensors as whole buffers and integers, and makes the views again when the graph runs."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor

from rope_kernels.torch_private import from_input_symbols, is_alias_of, view_base

APART = -1


class Spelling(NamedTuple):
    """What a graph passes on.

    Attributes:
        buffers: The tensors that the outputs are views of.
        others: The inputs that lie in none of those.
        places: The buffers' strides. Then for each tensor `APART`, or its buffer's index, its offset there, its rank,
            its sizes and its strides. With none, the buffers and the others are the tensors themselves.
    """

    buffers: list[Tensor]
    others: list[Tensor]
    places: list[Any]

    @classmethod
    def of(cls, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> "Spelling":
        buffers = list({id(base(out)): base(out) for out in outputs}.values())
        spelling = cls(buffers, [], [stride for buffer in buffers for stride in value(buffer).stride()])
        for tensor in (*outputs, *inputs):
            index = next((index for index, buffer in enumerate(buffers) if buffer is base(tensor)), APART)
            if index == APART:
                spelling.others.append(tensor)
                spelling.places.append(APART)
            else:
                view = value(tensor)
                offset = view.storage_offset() - value(buffers[index]).storage_offset()
                spelling.places.extend([index, offset, view.dim(), *view.shape, *view.stride()])
        return spelling._replace(places=[from_input_symbols(number) for number in spelling.places])

    def tensors(self) -> Iterator[Tensor]:
        """The outputs, and then the inputs. Equal views are one object, as they are in a call in place."""
        if not self.places:
            yield from (*self.buffers, *self.others)
            return
        numbers, others = iter(self.places), iter(self.others)
        for buffer in self.buffers:
            _require_strides(buffer, tuple(islice(numbers, buffer.dim())))
        views: dict[tuple[int, ...], Tensor] = {}
        for index in numbers:
            if index == APART:
                yield next(others)
                continue
            buffer, offset, rank = self.buffers[index], next(numbers), next(numbers)
            layout = tuple(islice(numbers, 2 * rank))
            key = (index, offset, *layout)
            if key not in views:
                views[key] = buffer.as_strided(layout[:rank], layout[rank:], buffer.storage_offset() + offset)
            yield views[key]


def value(tensor: Any) -> Any:
    """What the graph holds for a traced tensor. After a write that is a new tensor, with a layout of its own."""
    return tensor.from_functional()


def base(tensor: Tensor) -> Any:
    """What it is a view of, as far as torch records that and the elements are the same."""
    whole = view_base(tensor)
    if whole is None or whole.dtype != tensor.dtype:
        return tensor
    return whole if is_alias_of(value(tensor), value(whole)) else tensor


def _require_strides(buffer: Tensor, traced: tuple[int, ...]) -> None:
    if traced != buffer.stride() and buffer.numel():
        for size, stride, expected in zip(buffer.shape, buffer.stride(), traced, strict=True):
            if size > 1 and stride != expected:
                raise RuntimeError(f"the compiler gave a tensor strides {buffer.stride()}, but traced it with {traced}")
