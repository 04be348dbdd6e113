"""Counts what a step would launch on a GPU: torch's own kernels, the engine's and ours."""

import sys
import unittest
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import rope_kernels as rk

_PACKAGE, _TESTS = Path(rk.__file__).parent, Path(__file__).parents[2]
# Frames that only pass a call on.
_BETWEEN = (str(Path(torch.__file__).parent), str(Path(unittest.__file__).parent), __file__)


class Launches(TorchDispatchMode):
    """A call of one of our ops, or of a stand-in for a kernel, is one launch however PyTorch computes it here."""

    def __init__(self):
        super().__init__()
        self.names, self._kernels = [], set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace not in ("aten", "rope_kernels", "_C", "_C_cache_ops"):  # Python, which may launch several
            with self:
                return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        result = op(*args, **kwargs)
        inputs = {x.untyped_storage().data_ptr() for x in _tensors((args, kwargs))}
        is_new = any(x.untyped_storage().data_ptr() not in inputs for x in _tensors(result))
        if (is_new and "empty" not in op.__name__) or op._schema.is_mutable:
            self._count(op)
        return result

    def _count(self, op):
        frames, frame = [], sys._getframe()
        while frame:
            frames += [] if frame.f_code.co_filename.startswith(_BETWEEN) else [frame]
            frame = frame.f_back
        if not any("/models/" in each.f_code.co_filename for each in frames):  # the test is still setting up
            return
        depth = next(place for place, each in enumerate(frames) if not _is_in_a_kernel(each))
        if not depth:
            self.names.append(op.__name__)
        elif (kernel := frames[depth - 1]) not in self._kernels:
            self._kernels.add(kernel)
            self.names.append(f"{kernel.f_code.co_name} in {frames[depth].f_code.co_name}")


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and x.numel()]


def _is_in_a_kernel(frame):
    path = Path(frame.f_code.co_filename)
    return path.is_relative_to(_TESTS) or (path.is_relative_to(_PACKAGE) and "integrations" not in path.parts)
