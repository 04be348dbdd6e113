"""What `prepare` and `execute` promise on a GPU: streams, graphs, threads and lifetimes."""

import ctypes
import gc
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import rope_kernels as rk
from tests.support import contract
from tests.support.calls import IN_PLACE, OWN_TABLE
from tests.support.geometries import EVERY_OP, activation, rope
from tests.support.parameters import every_op
from tests.support.processes import run_python

pytestmark = pytest.mark.gpu

PROMISES = [
    contract.allocates_nothing,
    contract.compiles_nothing,
    contract.does_not_synchronize,
    contract.replays_on_new_inputs,
    contract.uses_the_given_stream,
    contract.binds_its_device,
]


@every_op
@pytest.mark.parametrize("promise", PROMISES)
def test_promise(geometry, promise):
    promise(geometry.call(16, "cuda"))


@every_op
@pytest.mark.parametrize("tokens", [3, 4096])
def test_waits_for_a_producer_that_releases_early(geometry, tokens):
    contract.waits_for_its_producer(geometry.call(tokens, "cuda", IN_PLACE))


@every_op
def test_no_size_compiles_or_allocates(geometry):
    op = geometry.construct().prepare()
    for tokens in (1, 300, 65536, 163840):
        call = geometry.call(tokens, "cuda", IN_PLACE, op)
        contract.compiles_nothing(call)
        contract.allocates_nothing(call)


def generic(stream):
    return torch.Stream(stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type)


@every_op
def test_stream_spellings(geometry):
    from cuda.bindings.driver import CUstream

    contract.uses_the_given_stream(geometry.call(16, "cuda"), lambda stream: stream.cuda_stream)
    contract.uses_the_given_stream(geometry.call(16, "cuda"), lambda stream: CUstream(stream.cuda_stream))
    contract.uses_the_given_stream(geometry.call(16, "cuda"), generic)
    call = geometry.call(16, "cuda")
    call.check(lambda: call.execute(stream=0))


@every_op
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(("tokens", "kernels"), [(0, 0), (16, 1)])
def test_a_call_is_one_graph_node(geometry, tokens, kernels):
    from cuda.bindings import driver

    call, graph = geometry.call(tokens, "cuda"), torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        call.execute()
    assert driver.cuGraphGetNodes(driver.CUgraph(graph.raw_cuda_graph()))[-1] == kernels


@every_op
def test_without_pdl(geometry):
    contract.replays_on_new_inputs(geometry.but(pdl=False).call(16, "cuda"))


@every_op
def test_torch_backend_on_the_gpu(geometry):
    call = geometry.call(33, "cuda", op=geometry.construct().prepare("cuda", backend="torch"))
    assert call.op.backend == "torch"
    call.check()


def test_torch_backend_uses_the_given_stream():
    geometry = EVERY_OP["activation"]
    contract.uses_the_given_stream(geometry.call(16, "cuda", op=geometry.construct().prepare(backend="torch")))


def test_capture_as_the_first_call_of_a_process():
    program = (
        "from tests.support import contract, geometries\n"
        "for geometry in geometries.EVERY_OP.values():\n"
        "    contract.replays_on_new_inputs(geometry.call(16, 'cuda'))\n"
        "    print('replayed')"
    )
    assert run_python("-c", program).count("replayed") == len(EVERY_OP)


def test_prepare_during_a_capture_works_without_a_table():
    geometry = activation("gelu_quick", 1234)
    call = geometry.call(8, "cuda", op=geometry.construct())
    call.check(contract.captured(lambda: (call.op.prepare(), call.execute())).replay)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_prepare_during_a_capture_cannot_build_a_table():
    geometry = rope(4, 2, 64, frequencies=rk.Frequencies(4321.0), max_positions=64)
    op = geometry.construct()

    def prepare():
        with pytest.raises(RuntimeError, match="during a CUDA graph capture"):
            op.prepare()

    contract.captured(prepare)
    geometry.call(8, "cuda", op=op.prepare()).check()


def test_threads_execute_one_op_on_their_own_streams():
    geometry = rope(4, 2, 64, **OWN_TABLE)
    op = geometry.construct().prepare()

    def work(tokens):
        with torch.cuda.stream(torch.cuda.Stream()):
            for extra in range(20):
                geometry.call(tokens + extra, "cuda", op=op).check()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(1, 80, 10)))


def test_a_thread_that_has_not_used_cuda():
    call = EVERY_OP["rope"].call(4, "cuda")
    with ThreadPoolExecutor(1) as pool:
        call.check(lambda: pool.submit(call.execute).result())


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_graph_follows_a_refilled_table():
    call = rope(4, 2, 64, frequencies=rk.Frequencies(31337.0), max_positions=512).call(4, "cuda")
    graph = contract.captured(call.execute)
    call.op.table.zero_()
    call.op.refill_table()
    assert call.op.table[0, 0] == 1
    call.check(graph.replay)

    def refill():
        with pytest.raises(RuntimeError, match="during a CUDA graph capture"):
            call.op.refill_table()

    contract.captured(refill)


def test_a_table_too_large_for_the_device():
    op = rope(1, 0, 8192, frequencies=rk.Frequencies(), max_positions=2**24).construct()
    with pytest.raises(RuntimeError, match=r"max_positions=16777216 by 8192 needs 512\.0 GiB"):
        op.prepare()


def test_dropping_the_last_op_frees_its_table():
    geometry = rope(4, 2, 128, frequencies=rk.Frequencies(777.0), max_positions=4096)
    gc.collect()
    before = torch.cuda.memory_allocated()
    first, second = geometry.construct().prepare(), geometry.construct().prepare()
    geometry.call(4, "cuda", op=first).execute()
    del first
    assert torch.cuda.memory_allocated() - before == second.table.nbytes
    del second
    assert torch.cuda.memory_allocated() == before


def resident_bytes():
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.mark.alone
def test_a_million_replays_leak_nothing():
    calls = [EVERY_OP[name].call(4, "cuda") for name in ("rope", "fused", "activation")]
    graph = contract.captured(lambda: [call.execute() for call in calls])

    def free_and_resident(replays):
        for index in range(replays):
            graph.replay()
            if index % 10 == 0:
                calls[0].execute()
        torch.cuda.synchronize()
        return torch.cuda.mem_get_info()[0], resident_bytes()

    (free, resident), (free_after, resident_after) = free_and_resident(20_000), free_and_resident(1_000_000)
    assert free_after >= free
    assert resident_after - resident < 2**20
    calls[0].check(graph.replay)
