"""The least that a layer could take: one launch that only reads its weights."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

# Words that one program reads.
BLOCK = 8192


@triton.jit  # type: ignore[untyped-decorator]
def _read(words: tl.tensor, results: tl.tensor, BLOCK: tl.constexpr) -> None:
    program = tl.program_id(0).to(tl.int64)
    values = tl.load(words + program * BLOCK + tl.arange(0, BLOCK), eviction_policy="evict_first")
    tl.store(results + program, tl.max(values))


def reader(size: int) -> Callable[[], object]:
    """A call that reads that many bytes, rounded down to whole blocks."""
    programs = size // (4 * BLOCK)
    words = torch.randint(2**31, (programs * BLOCK,), dtype=torch.int32, device="cuda")
    results = words.new_empty(programs)
    _read[(programs,)](words, results, BLOCK, num_warps=8)
    return lambda: _read[(programs,)](words, results, BLOCK, num_warps=8)
