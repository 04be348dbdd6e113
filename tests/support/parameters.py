"""Parametrizations that several test files share."""

import pytest
import torch

from tests.support.geometries import EVERY_OP


def over(name, cases):
    return pytest.mark.parametrize(name, cases.values(), ids=cases.keys())


every_op = over("geometry", EVERY_OP)
every_unmasked_op = over("geometry", {name: each for name, each in EVERY_OP.items() if "masked" not in each.options})
half_dtypes = over("dtype", {"bf16": torch.bfloat16, "fp16": torch.float16})
every_dtype = over("dtype", {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32})
