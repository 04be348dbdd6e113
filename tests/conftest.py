import fcntl
import os
import tempfile

import pytest
import torch

pytest.register_assert_rewrite("tests.support")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail the GPU tests instead of skipping them")
    parser.addoption("--draws", type=int, help="draws of each property test (default: 200, and 1000 on a GPU)")
    parser.addoption("--programs", type=int, default=20, help="random programs to compile")


def pytest_configure(config):
    if "PYTEST_XDIST_WORKER" not in os.environ:  # the workers inherit it
        kernels = tempfile.TemporaryDirectory()
        config.add_cleanup(kernels.cleanup)
        os.environ["ROPE_KERNELS_CACHE"] = kernels.name
        # Inductor's cache does not know this package's source, so a graph from another checkout would hide a fault.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(kernels.name, "inductor")
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


def pytest_collection_modifyitems(items):
    # Last, since each waits for all the other GPU tests, and holds up its worker meanwhile.
    items.sort(key=lambda item: item.get_closest_marker("alone") is not None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        if item.config.getoption("--require-gpu"):
            pytest.fail("--require-gpu is set, but torch sees no CUDA device", pytrace=False)
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The torch backend on the CPU, and the kernels on a GPU."""
    return request.param


@pytest.fixture
def launches(monkeypatch):
    """Ops on the CPU take the kernels' path, as far as a driver that adds each launch to this list."""
    from tests.support.recording import record_launches

    return record_launches(monkeypatch)


@pytest.fixture
def fresh_dynamo():
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()


@pytest.fixture(params=[True, False], ids=["v2", "v1"])
def functionalization(request):
    """vLLM compiles with the second."""
    with torch._inductor.config.patch(enable_auto_functionalized_v2=request.param):
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _share_gpu(request, tmp_path_factory):
    if not request.node.get_closest_marker("gpu"):
        yield
        return
    with (tmp_path_factory.getbasetemp().parent / "rope_kernels_gpu.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if request.node.get_closest_marker("alone") else fcntl.LOCK_SH)
        yield
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
