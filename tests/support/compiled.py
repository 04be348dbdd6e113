"""Compares a function under torch.compile with itself in eager mode."""

import re

import torch
from torch._inductor.utils import run_and_get_code

from tests.support.memory import assert_same_bits
from tests.support.parameters import over

both_sizes = over("dynamic", {"static": False, "dynamic": True})


def random(*shape, device):
    return torch.randn(shape, device=device).bfloat16()


def assert_as_eager(function, make, dynamic, **options):
    """`make(tokens)` gives the arguments, and then the buffers that they are views of. Returns Inductor's code."""
    compiled, codes = torch.compile(function, fullgraph=True, dynamic=dynamic, **options), []
    for tokens in (6, 10, 22) if dynamic else (6,):
        outcomes = []
        for run in (compiled, function):
            torch.manual_seed(tokens)
            arguments, buffers = make(tokens)
            if codes:
                results = run(*arguments)
            else:
                results, codes = run_and_get_code(run, *arguments)
            outcomes.append([*(results or ()), *buffers])
        for actual, expected in zip(*outcomes, strict=True):
            assert_same_bits(actual, expected)
    return codes[0]


def assert_no_copy(code):
    assert not re.findall(r"(?:cpp|triton_\w+)_fused\w*(?:clone|copy|as_strided|scatter)\w*|\.copy_\(", code)
