"""All of an op's tensors, and the check of a call against them."""

from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from rope_kernels import arguments
from rope_kernels.checks.errors import AlignmentError
from rope_kernels.checks.symbols import concrete
from rope_kernels.checks.tensors import Sizes, TensorSpec
from rope_kernels.checks.views import View, require_tensor
from rope_kernels.spec import Index


class CheckedCall(NamedTuple):
    """A call that passed its checks: the views by argument name, and the kernel's arguments by role."""

    tokens: Index
    views: Mapping[str, View]
    records: Mapping[str, Any]


class Declaration:
    """All of an op's tensors, by the names that `execute` gives them, in the order of the kernel's arguments.

    Attributes:
        outputs: For each output, the inputs that it may be.
    """

    def __init__(self, tensor_specs: Mapping[str, TensorSpec]) -> None:
        self.tensor_specs = {
            name: replace(declared, role=declared.role or name) for name, declared in tensor_specs.items()
        }
        self.outputs = {name: declared.replaces for name, declared in tensor_specs.items() if declared.written}
        self.ignored = [name for name, declared in tensor_specs.items() if declared.ignored]

    def parameters(self, unused: set[str]) -> arguments.Parameters:
        records = {declared.role: declared.record for declared in self.tensor_specs.values()}
        return tuple((role, record) for role, record in records.items() if role not in unused)

    def by_role(self, tensors: Mapping[str, Any]) -> SimpleNamespace:
        """The tensors as the torch backend reads them: an attribute for each role, None where not given."""
        given = {self.tensor_specs[name].role: tensor for name, tensor in tensors.items() if tensor is not None}
        return SimpleNamespace(**dict.fromkeys(declared.role for declared in self.tensor_specs.values()) | given)

    def check(self, views: Mapping[str, View], device: torch.device, alignment: int) -> CheckedCall:
        """Check dtypes, shapes, strides and alignment. Overlap is left to `require_separate`."""
        sizes: Sizes = {}
        records = {}
        for name, declared in self.tensor_specs.items():
            if name in views and declared.refused:
                raise ValueError(f"{name} must be None when {declared.refused}, got a Tensor")
            if name in views:
                records[declared.role] = declared.kernel_argument(views[name], sizes, device, alignment)
            elif not (declared.optional or declared.refused or declared.ignored):
                require_tensor(name, None)
        if sizes["tokens"]:
            for name, view in views.items():
                declared = self.tensor_specs[name]
                needed = declared.alignment(view, alignment)
                if view.end is not None and view.address % needed:
                    raise AlignmentError.of(
                        f"the address of {view.name}", needed, concrete(view.address), declared.narrowing
                    )
        return CheckedCall(sizes["tokens"], views, records)
