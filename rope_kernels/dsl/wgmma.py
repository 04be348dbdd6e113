"""A warpgroup's matrix products on SM90's tensor cores, from tiles that TMA has swizzled.

Each function waits for its products. They are one block of PTX, so that the compiler puts nothing between them.
Lane 4g + t of warp w has the sums of rows 16w + g and 16w + g + 8, with tokens 2t and 2t + 1 of each eight.
"""

from collections.abc import Sequence
from typing import NamedTuple

from cutlass import Float32, Int32, Uint32

from rope_kernels.dsl.shared import ptx
from rope_kernels.spec import DType

# One instruction takes this many bytes of each row.
STEP_BYTES = 32
_TYPES = {DType.BF16: "k16.f32.bf16.bf16", DType.FP16: "k16.f32.f16.f16", DType.FP8: "k32.f32.e4m3.e4m3"}
# A descriptor's upper word: the 128-byte swizzle, and 1024 bytes between groups of eight rows.
_LAYOUT = 1 << 30 | 1024 >> 4


class Step(NamedTuple):
    """One instruction: the accumulator that it adds to, and its operands' offsets in bytes.

    Attributes:
        rows: An offset, or the four registers of a 16-bit MMA fragment.
    """

    accumulator: int
    rows: int | Sequence[Int32]
    tokens: int


def multiply(
    dtype: DType,
    tokens: int,
    starts: tuple[Uint32, Uint32],
    steps: Sequence[Step],
    initial: Sequence[Sequence[Float32]] | None = None,
) -> list[list[Float32]]:
    """Each accumulator's sums, from `initial` or from zero. `starts` are the addresses of the rows and the tokens."""
    size, count = tokens // 2, 1 + max(step.accumulator for step in steps)
    operands: list[object] = []
    row_start, token_start = ((start & 0x3FFFF) >> 4 | 1 << 16 for start in starts)
    setup, products, started = [f".reg .b32 low; .reg .b64 a<{len(steps)}>, b<{len(steps)}>;"], [], set()

    def operand(value: object) -> str:
        """Only what the text names may be passed, or the DSL misnumbers the rest."""
        operands.append(value)
        return f"{{$r{len(operands) - 1}}}"

    def descriptor(name: str, start: Uint32, offset: int) -> str:
        setup.append(f"add.u32 low, {operand(start)}, {offset >> 4}; mov.b64 {name}, {{ low, {_LAYOUT} }};")
        return name

    for place, value in enumerate(value for sums in initial or () for value in sums):
        setup.append(f"mov.b32 {{$w{place}}}, {operand(value)};")
    for index, step in enumerate(steps):
        sums = ", ".join(f"{{$w{step.accumulator * size + place}}}" for place in range(size))
        if isinstance(step.rows, int):
            rows, transposes = descriptor(f"a{index}", row_start, step.rows), ", 0, 0" * (dtype is not DType.FP8)
        else:
            rows, transposes = f"{{ {', '.join(map(operand, step.rows))} }}", ", 0"
        adds = int(initial is not None or step.accumulator in started)
        started.add(step.accumulator)
        products.append(
            f"wgmma.mma_async.sync.aligned.m64n{tokens}{_TYPES[dtype]} {{ {sums} }}, {rows}, "
            f"{descriptor(f'b{index}', token_start, step.tokens)}, {adds}, 1, 1{transposes};"
        )
    ending = "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
    text = "\n".join(["{", *setup, "wgmma.fence.sync.aligned;", *products, ending, "}"])
    results = ptx(text, *operands, results=[Float32] * (count * size))
    return [list(results[first : first + size]) for first in range(0, count * size, size)]
