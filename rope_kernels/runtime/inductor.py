"""Works around the ways in which Inductor miscompiles the code around an op that writes its arguments.

Importing it imports Inductor. It changes only graphs that hold the op.
"""

import functools
import operator
from typing import Any
from weakref import WeakSet

import torch
from torch import fx

from rope_kernels.torch_private import (
    MemoryDep,
    Scheduler,
    StorageBox,
    decompose_auto_functionalized,
    fusable_weak_dep,
    inductor_state,
    lowerings,
    make_fallback,
    mark_buffer_mutated,
    post_grad,
    tree_map,
)

_graphs_with_writes: "WeakSet[Any]" = WeakSet()


@functools.cache
def register_writer(op: Any) -> None:
    """Lower `op` as any custom op is, but so that each reader of a buffer that it writes sees the right values."""
    make_fallback(op, warn=False)
    lower = lowerings[op]

    def lower_after_readers(*args: Any, **kwargs: Any) -> Any:
        graph = inductor_state.graph
        _graphs_with_writes.add(graph)
        sources = _written(op, graph.current_node.args, graph.current_node.kwargs)
        for buffer, source in zip(_written(op, args, kwargs), sources, strict=True):
            # A pointwise reader is only a formula so far, which Inductor would compute just after the write.
            buffer.realize()
            mark_buffer_mutated(graph, buffer.get_name())
            # If it made a copy for the traced strides, it will put that in the original's box, under all its views.
            if (original := graph.env[source]) is not buffer and isinstance(original.data, StorageBox):
                original.data = StorageBox(original.data.data)
        return lower(*args, **kwargs)

    def decompose_and_mend(graph: fx.Graph) -> None:
        writes = [node for node in graph.nodes if node.args and node.args[0] is op]
        for node in writes:
            if node.meta.get("only_clone_these_tensors"):
                _drop_stale_offsets(node)
        decompose_auto_functionalized(graph)
        if writes:
            _restore_lost_clones(graph)

    lowerings[op], Scheduler.fusable_weak_dep = lower_after_readers, _can_fuse_reader_with_writer
    post_grad.decompose_auto_functionalized = decompose_and_mend


def _drop_stale_offsets(node: fx.Node) -> None:
    """Where an argument starts its storage in Inductor's graph, make its eager value do so too.

    They differ after a write by torch. Inductor copies a written buffer by the eager offset, so it would read past the
    buffer's end, or fail an assertion if that offset is symbolic.
    """

    def without_stale_offset(argument: Any, eager: Any) -> Any:
        if not isinstance(eager, torch.Tensor):
            return eager
        offset = argument.meta["val"].storage_offset()
        return eager.as_strided(eager.shape, eager.stride(), 0) if isinstance(offset, int) and offset == 0 else eager

    if "eager_input_vals" in node.meta:
        args, kwargs = node.meta["eager_input_vals"]
        node.meta["eager_input_vals"] = args, tree_map(without_stale_offset, dict(node.kwargs), dict(kwargs))


def _written(op: Any, args: Any, kwargs: Any) -> list[Any]:
    parameters = op._schema.arguments
    given = dict(zip((each.name for each in parameters), args, strict=False), **kwargs)
    return [given[each.name] for each in parameters if each.is_write and given.get(each.name) is not None]


def _restore_lost_clones(graph: fx.Graph) -> None:
    """Inductor may drop the clone of an input, and so return memory that the graph overwrites last. Return a copy."""
    output = graph.output_node()

    def view_again(node: Any, base: fx.Node) -> fx.Node:
        if node.op == "placeholder":
            return base
        viewed = view_again(node.args[0], base)
        return graph.node_copy(node, lambda argument: viewed if argument is node.args[0] else argument)

    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        target, source = node.args[:2]
        returned = [each for each in output.all_input_nodes if _viewed(each) is target]
        if returned and target.op == "placeholder" and _viewed(source) is not target:
            with graph.inserting_before(node):
                clone = graph.call_function(torch.ops.aten.clone.default, (target,))
                clone.meta["val"] = target.meta["val"].clone()
            with graph.inserting_before(output):
                for each in returned:
                    output.replace_input_with(each, view_again(each, clone))


def _viewed(node: Any) -> Any:
    """The node whose memory this one is a view of, or itself."""
    while node.target is operator.getitem or getattr(node.target, "is_view", False):
        node = node.args[0]
    return node


def _can_fuse_reader_with_writer(scheduler: Any, dependency: Any, reader: Any, writer: Any) -> bool:
    """One loop may do both only if it reads just where it writes.

    Inductor checks that, but a write renames its buffer, and before torch 2.16 it may miss the reads after ours.
    """
    if not fusable_weak_dep(scheduler, dependency, reader, writer):
        return False
    if inductor_state.graph not in _graphs_with_writes:
        return True
    first_names = scheduler.mutation_real_name
    (write,) = (each for each in writer.read_writes.writes if each.name == dependency.mutating_buf)
    reads = [read for node in reader.get_nodes() for read in node.read_writes.reads]
    return all(
        not isinstance(read, MemoryDep) or (read.index, read.size) == (write.index, write.size)
        for read in reads
        if first_names.get(read.name) == first_names[write.name]
    )
