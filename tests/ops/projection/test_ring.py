"""What only the SM90 mainloop has: tiles of any size, clusters that split K, and tensor maps."""

import threading

import pytest
import torch

from tests.ops.projection.geometries import BF16, GAPS, SMALL, SMALL_FP8
from tests.support.calls import OUT_OF_PLACE, OWN_TABLE
from tests.support.geometries import COLUMNS, activation, fused
from tests.support.projection_calls import projection
from tests.support.schedules import on_ring

pytestmark = pytest.mark.gpu

# Long enough to go round the ring several times, and with a last tile and a last K block that are not full.
PLAIN, GATED = projection(5000, 600, bias=True), projection(5000, activation("silu_and_mul", 304))
NORMED = projection(5000, fused(3, 1, 64, cache_dtype=BF16, **OWN_TABLE))
W8A16 = GATED.but(in_features=5008, weight_format="fp8_block")
W8A8 = PLAIN.but(in_features=4992, weight_format="fp8_block", x_format=COLUMNS, constant_weights=True)
WIDE = NORMED.but(constant_weights=True)

TILES = [(32, 1), (64, 7), (96, 3), (128, 2), (192, 4), (224, 1), (256, 5)]
CASES = {
    f"{name}-{rows}x{split_k}": (geometry, rows, split_k)
    for name, geometry in {
        "plain": PLAIN,
        "gated": GATED,
        "normed": NORMED,
        "w8a16": W8A16,
        "w8a8": W8A8,
        "wide": WIDE,
    }.items()
    for rows, split_k in TILES
    if name not in ("normed", "wide") or rows % 64 == 0
}


@pytest.mark.parametrize(("geometry", "rows", "split_k"), CASES.values(), ids=CASES)
def test_every_tile(geometry, rows, split_k):
    with on_ring(rows, split_k):
        op = geometry.construct().prepare()
    for tokens, layout in [(1, GAPS), (13, OUT_OF_PLACE), (30, GAPS), (op.max_tokens, OUT_OF_PLACE)]:
        geometry.call(tokens, "cuda", layout, op).check()


def test_rows_that_overlap_and_a_lone_row_with_any_stride():
    with on_ring(32, 1):
        op = projection(256, 64).construct().prepare()
    weight, values = (torch.randint(-3, 4, shape, device="cuda").bfloat16() for shape in [(64, 256), (1024,)])
    for tokens, stride in [(5, 0), (5, 8), (1, 3)]:
        x, out = values.as_strided((tokens, 256), (stride, 1)), values.new_empty(tokens, 64)
        op.execute(x, weight, out=out)
        assert torch.equal(out, (x.double() @ weight.double().T).bfloat16())


@pytest.mark.parametrize("geometry", [SMALL["gated"], SMALL_FP8["block"]], ids=["bf16", "fp8"])
def test_a_thread_that_has_never_called_cuda(geometry):
    with on_ring():
        call = geometry.call(4, "cuda")

    def run():
        thread = threading.Thread(target=call.execute)
        thread.start()
        thread.join()

    call.check(run)
