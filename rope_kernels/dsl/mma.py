"""One warp's matrix product on the tensor cores, from registers."""

from cutlass import Float32, Int32, cute

from rope_kernels.dsl.fragments import Fragment
from rope_kernels.spec import DType


def multiply_add(dtype: DType, sums: Fragment, upper: Fragment, lower: Fragment, columns: Fragment) -> None:
    """Add the products of 16 rows and 8 columns, each of 32 values, to `sums`.

    Lane 4g + t has the t-th eight values of rows g and g + 8 and of column g. That is not the instruction's own
    order, but a sum only needs both sides to agree. Its sums are of those rows with columns 2t and 2t + 1.
    """
    a, b, c = (cute.recast_tensor(each, Int32) for each in (upper, lower, columns))
    name = "bf16" if dtype is DType.BF16 else "f16"
    for word in (0, 2):
        operands = a[word], b[word], a[word + 1], b[word + 1], c[word], c[word + 1]
        results = cute.arch.inline_ptx(
            f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 {{ {{$w0}}, {{$w1}}, {{$w2}}, {{$w3}} }}, "
            "{ {$r0}, {$r1}, {$r2}, {$r3} }, { {$r4}, {$r5} }, { {$r6}, {$r7}, {$r8}, {$r9} };",
            write_only_types=[Float32] * 4,
            read_only_args=[*operands, *(sums[place] for place in range(4))],
        )
        for place, result in enumerate(results):
            sums[place] = result
