"""An op from outside the package, made by the recipe in docs/contributing.md."""

import pickle
from dataclasses import dataclass

import pytest
import torch

import rope_kernels as rk
from rope_kernels.ops.rope.kernel import RopeKernel
from rope_kernels.ops.rope.spec import RopeSpec
from tests.support.geometries import rope
from tests.support.memory import assert_same_bits
from tests.support.toy import AddForward


@pytest.mark.parametrize("tokens", [0, 1, 3000])
def test_it_prepares_and_runs(tokens, device):
    op = AddForward(width=40).prepare(device)
    a, b, out = torch.randn(3, tokens, 40, device=device).bfloat16()
    op.execute(a, b, out=out)
    assert_same_bits(out, a + b)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_it_compiles(arch):
    (artifact,) = AddForward(width=40).compile(arch)
    assert ".entry rk_add_bf16" in artifact.ptx


def test_it_gets_the_checks_tracing_and_pickles(device):
    op = pickle.loads(pickle.dumps(AddForward(width=40))).prepare(device)
    assert repr(op) == "AddForward(width=40, dtype=torch.bfloat16, alignment=16, pdl=True)"
    a, b = torch.randn(2, 5, 40, device=device).bfloat16()
    with pytest.raises(ValueError, match="out overlaps b"):
        op.execute(a, b, out=b)
    expected = a + b
    torch.compile(op.execute, fullgraph=True, backend="aot_eager")(a, b, out=a)
    assert_same_bits(a, expected)


class RenamedKernel(RopeKernel):
    name = "renamed"


def test_a_subclassed_spec_compiles_its_own_kernel():
    @dataclass(frozen=True)
    class RenamedSpec(RopeSpec):
        kernel = f"{__name__}:RenamedKernel"

    class RenamedForward(rk.RoPEForward):
        def _spec(self, access, mode):
            return RenamedSpec(**vars(super()._spec(access, mode)))

    geometry = rope(1, 0, 16, interleaved=True)
    assert ".entry rk_rope_bf16" in geometry.construct().compile("sm_90a")[0].ptx
    assert ".entry rk_renamed_bf16" in RenamedForward(**geometry.options).compile("sm_90a")[0].ptx
