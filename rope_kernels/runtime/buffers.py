"""A traced call's tensors as whole buffers and integers, from which the views are made again when the graph runs."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor

from rope_kernels.torch_private import from_input_symbols, is_alias_of, view_base

NO_BUFFER = -1


class BufferViews(NamedTuple):
    """A call's tensors, as a graph passes them to `write`.

    Attributes:
        buffers: The tensors that the outputs are views of.
        others: The inputs that lie in none of those.
        places: The buffers' strides. Then for each tensor `NO_BUFFER`, or its buffer's index, its offset there,
            its rank, its sizes and its strides. With none, the buffers and the others are the tensors themselves.
    """

    buffers: list[Tensor]
    others: list[Tensor]
    places: list[Any]

    @classmethod
    def of(cls, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> "BufferViews":
        buffers = list({id(tracked_base(out)): tracked_base(out) for out in outputs}.values())
        views = cls(buffers, [], [stride for buffer in buffers for stride in graph_value(buffer).stride()])
        for tensor in (*outputs, *inputs):
            index = next((index for index, buffer in enumerate(buffers) if buffer is tracked_base(tensor)), NO_BUFFER)
            if index == NO_BUFFER:
                views.others.append(tensor)
                views.places.append(NO_BUFFER)
            else:
                view = graph_value(tensor)
                offset = view.storage_offset() - graph_value(buffers[index]).storage_offset()
                views.places.extend([index, offset, view.dim(), *view.shape, *view.stride()])
        return views._replace(places=[from_input_symbols(number) for number in views.places])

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
            if index == NO_BUFFER:
                yield next(others)
                continue
            buffer, offset, rank = self.buffers[index], next(numbers), next(numbers)
            layout = tuple(islice(numbers, 2 * rank))
            key = (index, offset, *layout)
            if key not in views:
                views[key] = buffer.as_strided(layout[:rank], layout[rank:], buffer.storage_offset() + offset)
            yield views[key]


def graph_value(tensor: Any) -> Any:
    """What the graph holds for a traced tensor. After a write that is a new tensor, with a layout of its own."""
    return tensor.from_functional()


def tracked_base(tensor: Tensor) -> Any:
    """The tensor that this is a view of, if torch records that and the dtype is the same. Else itself."""
    whole = view_base(tensor)
    if whole is None or whole.dtype != tensor.dtype:
        return tensor
    return whole if is_alias_of(graph_value(tensor), graph_value(whole)) else tensor


def _require_strides(buffer: Tensor, traced: tuple[int, ...]) -> None:
    if traced != buffer.stride() and buffer.numel():
        for size, stride, expected in zip(buffer.shape, buffer.stride(), traced, strict=True):
            if size > 1 and stride != expected:
                raise RuntimeError(f"the compiler gave a tensor strides {buffer.stride()}, but traced it with {traced}")
