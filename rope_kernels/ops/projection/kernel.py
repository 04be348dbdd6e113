"""A projection: a GEMM, whose epilogue is the stand-alone op's own kernel."""

from typing import Any

from cutlass import Float32, Uint32, cute

from rope_kernels.dsl.cluster import ClusterSum
from rope_kernels.dsl.fragments import Fragment, fragment, round_into
from rope_kernels.dsl.kernel import Kernel, Thread
from rope_kernels.dsl.memory import offset, store
from rope_kernels.dsl.select import Condition, where
from rope_kernels.ops.activation.kernel import ActivationKernel, Vector
from rope_kernels.ops.fused.kernel import FusedKernel
from rope_kernels.ops.fused.spec import FusedSpec
from rope_kernels.ops.projection.product import Product
from rope_kernels.spec import Index, Tiling


class ProjectionKernel(Kernel):
    tiling: Any

    def __init__(self, spec: Any, tiling: Any, *others: Any) -> None:
        super().__init__(spec, tiling, *others)
        kind = FusedEpilogue if isinstance(spec.then, FusedSpec) else ActivationEpilogue
        self.epilogue: Any = kind(spec.then, Tiling(tiling.vector), *others)

    @property
    def name(self) -> str:
        return f"projection_{self.epilogue.name}"

    @cute.jit
    def distribute(self, arguments: Any, tokens: Index, prefetching: Index) -> None:
        tiling, thread = self.tiling, Uint32(cute.arch.thread_idx()[0])
        product = Product(self.spec, tiling, arguments)
        squares = ClusterSum(tiling.cluster, min(tiling.lanes, self.tiles.outputs.summed_lanes), tiling.max_tokens)
        if thread < self.tiles.multiplying_threads:
            self._multiply(product, thread, Uint32(tokens))
        if thread >= self.tiles.first_finisher:
            self._finish(arguments, product, squares, thread - self.tiles.first_finisher, Uint32(tokens))

    def _multiply(self, product: Product, thread: Uint32, tokens: Uint32) -> None:
        """Apart from `distribute`, where the DSL would take a call on `product` for a change to it."""
        product.multiply(thread, tokens, self.pdl)

    def _finish(self, arguments: Any, product: Product, squares: ClusterSum, thread: Uint32, tokens: Uint32) -> None:
        """A spare thread keeps to the barriers. It loads what the first one does, and stores nothing."""
        squares.wait_for_peers(thread == 0)
        token, lane = thread // self.tiling.lanes, thread % self.tiling.lanes
        tile = product.first_lane + lane
        has_token, has_tile = token < tokens, tile < self.tiles.outputs.lanes
        place = where(has_token, token, Uint32(0)), where(has_tile, tile, Uint32(0))
        self.epilogue.products = Products(product, squares, token, lane)
        self.epilogue.work(arguments, Thread(*place, False, tokens, has_token & has_tile))


class Products:
    """One thread's inputs, in the place of the fused kernel's `HeadInputs`."""

    def __init__(self, product: Product, squares: ClusterSum, token: Uint32, lane: Uint32) -> None:
        self.product, self.squares, self.lane = product, squares, lane
        tiling, tiles = product.tiling, product.tiles
        self.has_sums = (
            tiling.lanes * tiling.max_tokens == tiles.threads - tiles.first_finisher or token < tiling.max_tokens
        )
        self.token = where(self.has_sums, token, Uint32(0))

    def start_loads(self) -> None:
        self.biases = self.product.load_bias(self.lane)

    def finish_loads(self, targets: list[Fragment]) -> None:
        """Rounded, as a GEMM would have stored them."""
        values = self.product.take(self.token, self.lane, self.biases)
        size = len(values) // len(targets)
        for place, target in enumerate(targets):
            round_into(target, values[place * size :][:size])

    def head_sum(self, value: Float32) -> Float32:
        return self.squares(value, self.token, self.lane, self.has_sums)

    def is_out_of_place(self, address: Index) -> Condition:
        return True


class FusedEpilogue(FusedKernel):
    """`work` has no argument for its `products`, so they are set before it is traced."""

    products: Products

    def inputs(self, *_: Any) -> Any:
        return self.products

    def head_sum(self, value: Float32) -> Float32:
        return self.products.head_sum(value)


class ActivationEpilogue(ActivationKernel):
    products: Products

    def work(self, arguments: Any, thread: Thread) -> None:
        spec, out, column = self.spec, arguments.out, thread.tile * self.tiling.vector
        target = offset(out.address, (thread.token, out.row_stride), (column, spec.dtype.itemsize))
        self.pdl.wait(target)
        self.products.start_loads()

        count = 2 if spec.gating == "halves" else 1
        inputs = [fragment(spec.dtype, self.tiles.bytes_read // spec.dtype.itemsize // count) for _ in range(count)]
        self.products.finish_loads(inputs)
        result = self.result(Vector(column, thread.exists, [(None, each) for each in inputs]))
        store(target, result, spec.access, thread.exists)
