"""Importing, preparing and dropping ops."""

import copy
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from unittest import mock

import pytest
import torch

import rope_kernels as rk
from rope_kernels.runtime import compiler
from rope_kernels.tables import cos_sin
from tests.support.calls import IN_PLACE, OWN_TABLE
from tests.support.geometries import COMPILED, EVERY_OP, activation, rope, tail
from tests.support.parameters import every_op, over
from tests.support.processes import run_python


def test_importing_and_constructing_load_neither_the_dsl_nor_cuda():
    program = (
        "import sys, torch\n"
        "before = set(sys.modules)\n"
        "from tests.support.geometries import EVERY_OP\n"
        "[geometry.construct() for geometry in EVERY_OP.values()]\n"
        "heavy = {'cutlass', 'cuda', 'tvm_ffi', 'transformers', 'triton'}\n"
        "loaded = [name for name in set(sys.modules) - before if name.split('.')[0] in heavy]\n"
        "print(loaded, torch.cuda.is_initialized())"
    )
    assert run_python("-c", program).strip() == "[] False"


def test_an_old_dsl_is_declined_before_it_is_imported(monkeypatch):
    monkeypatch.setenv("ROPE_KERNELS_CACHE", "")
    program = (
        "import sys, importlib.metadata, rope_kernels as rk\n"
        "importlib.metadata.version = lambda name: '4.6.3'\n"
        "try: rk.ActivationForward('gelu_new', width=8).compile('sm_90a')\n"
        "except RuntimeError as error: print(error, 'cutlass' in sys.modules, 'rope_kernels.dsl' in sys.modules)"
    )
    output = run_python("-c", program)
    assert "nvidia-cutlass-dsl 4.7.0 or newer, got 4.6.3" in output
    assert output.endswith("False False\n")


def test_a_missing_dsl_is_named(monkeypatch):
    monkeypatch.setenv("ROPE_KERNELS_CACHE", "")
    monkeypatch.setattr("rope_kernels.runtime.compiler._artifacts", {})
    missing = mock.patch.object(metadata, "version", side_effect=metadata.PackageNotFoundError("nvidia-cutlass-dsl"))
    with missing, pytest.raises(RuntimeError, match="nvidia-cutlass-dsl, which is not installed"):
        EVERY_OP["rope"].construct().compile("sm_90a")


def test_import_then_fork(device):
    program = (
        "import multiprocessing\n"
        "from tests.support.geometries import EVERY_OP\n"
        f"def work(): EVERY_OP['rope'].call(4, {device!r}).check(); EVERY_OP['rope'].construct().compile('sm_90a')\n"
        "child = multiprocessing.get_context('fork').Process(target=work)\n"
        "child.start(); child.join(); print(child.exitcode)"
    )
    assert run_python("-c", program).strip() == "0"


@every_op
def test_prepare(geometry, device):
    op = geometry.construct()
    assert (op.backend, op.table) == (None, None)
    with pytest.raises(RuntimeError, match=r"call prepare\(\) before execute\(\)"):
        op.execute(**geometry.call(2, device).arguments)
    assert op.prepare(device) is op
    assert op.backend == ("cute" if device == "cuda" else "torch")
    assert (op.table is not None) == ("frequencies" in geometry.options)
    with mock.patch.object(compiler, "artifact") as launcher, mock.patch.object(op, "_build_table") as build:
        assert op.prepare(device) is op
    assert launcher.call_count == build.call_count == 0
    with pytest.raises(RuntimeError, match="construct another op"):
        op.prepare("meta")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"device": "cpu", "backend": "cute"}, ValueError, "needs a CUDA device, got cpu"),
        ({"device": "cpu", "backend": "triton"}, ValueError, "'cute', 'torch'"),
        ({"device": "gpu"}, ValueError, "device must name a device"),
        ({"device": "xpu"}, RuntimeError, "cannot use"),
        ({"device": 1.5}, TypeError, "device must be"),
        ({"device": "cuda:99"}, RuntimeError, "CUDA device"),
    ],
)
def test_bad_prepare(arguments, error, message):
    with pytest.raises(error, match=message):
        EVERY_OP["rope"].construct().prepare(**arguments)


def test_an_old_gpu_is_declined_without_a_fallback():
    op = EVERY_OP["rope"].construct()
    with (
        mock.patch("rope_kernels.runtime.devices.resolve_device", return_value=torch.device("cuda", 0)),
        mock.patch("torch.cuda.get_device_capability", return_value=(7, 5)),
        pytest.raises(RuntimeError, match="cuda:0 is sm_75"),
    ):
        op.prepare()
    assert op.backend is None


def test_a_failed_prepare_can_be_retried(device):
    geometry = rope(4, 2, 64, frequencies=rk.Frequencies(123.0), max_positions=64)
    op = geometry.construct()
    for failing in [(cos_sin, "_fill"), *[(compiler, "artifact")] * (device == "cuda")]:
        with mock.patch.object(*failing, side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            op.prepare(device)
        assert (op.backend, op.table) == (None, None)
    geometry.call(4, device, op=op.prepare(device)).check()
    assert op.table[0, 0] == 1


def test_threads_prepare_at_once(device):
    geometries = [rope(heads, 1, 48, frequencies=rk.Frequencies(99.0), max_positions=512) for heads in (1, 2, 3)]
    ops = [geometry.construct() for geometry in geometries]
    with ThreadPoolExecutor(6) as pool:
        tables = list(pool.map(lambda op: op.prepare(device).table, ops * 2))
    assert all(table is tables[0] for table in tables)
    for geometry, op in zip(geometries, ops, strict=True):
        geometry.call(4, device, op=op).check()


def test_threads_compile_at_once():
    ops = [activation("relu_squared", width).construct() for width in (40, 48, 56)]
    with ThreadPoolExecutor(6) as pool:
        artifacts = list(pool.map(lambda op: op.compile("sm_90a"), ops * 2))
    assert artifacts[:3] == artifacts[3:]
    assert len(set(artifacts)) == 3


def test_equal_tables_are_shared_and_freed_with_the_last_op(device):
    table = {"frequencies": rk.Frequencies(31.0), "max_positions": 512}
    first, second = (
        rope(4, 2, 64, **table).construct().prepare(device),
        tail(2, 128, **table).construct().prepare(device),
    )
    assert first.table is second.table
    assert rope(4, 2, 64, **OWN_TABLE).construct().prepare(device).table is not first.table
    rope(4, 2, 64, **table).call(4, device, op=first).execute()
    alive = weakref.ref(first.table)
    gc.disable()
    try:
        del first
        assert alive() is not None
        del second
        assert alive() is None
    finally:
        gc.enable()


def test_global_torch_state_does_not_change_a_table(device):
    geometry = rope(1, 0, 128, frequencies=rk.Frequencies(10_000.0), max_positions=131_073)
    expected = geometry.construct().prepare("cpu").table.clone()
    torch.set_default_dtype(torch.bfloat16)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.device("meta"), torch.autocast(device, torch.bfloat16), torch.inference_mode():
            table = geometry.construct().prepare(device).table
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(table.cpu(), expected)
    assert table[257, 0].item() == pytest.approx(0.8193055, abs=1e-7)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda op: pickle.loads(pickle.dumps(op))])
@every_op
def test_a_copy_needs_its_own_prepare(geometry, duplicate, device):
    call = geometry.call(4, device)
    call.execute()
    call.op = duplicate(call.op)
    with pytest.raises(RuntimeError, match="not prepared"):
        call.execute()
    call.op.prepare(device)
    call.refresh()
    call.check()


def all_options(op):
    """An option may itself be an op."""
    return {name: all_options(value) if isinstance(value, rk.Forward) else value for name, value in op.options.items()}


@over("geometry", COMPILED | EVERY_OP)
def test_an_op_describes_itself(geometry):
    op = geometry.construct()
    assert op.options.keys() >= inspect.signature(type(op)).parameters.keys() - {"parameters"}
    for name, value in geometry.options.items():
        assert op.options[name] == (tuple(value) if isinstance(value, list) else value), name
    for same in (type(op)(**op.options), eval(repr(op), vars(rk) | {"torch": torch})):
        assert (all_options(same), same._spec(16, False)) == (all_options(op), op._spec(16, False))
    with pytest.raises(TypeError):
        op.options["pdl"] = False


def test_inference_tensors_outside_inference_mode(device):
    with torch.inference_mode():
        call = EVERY_OP["rope"].call(4, device, IN_PLACE)
        call.check(torch.inference_mode(False)(call.execute))


def test_grid_positions():
    assert rk.grid_positions([(2, 1, 2), (1, 2, 1)]).tolist() == [[0, 0], [0, 1], [0, 0], [0, 1], [0, 0], [1, 0]]
    merged = rk.grid_positions(torch.tensor([[1, 2, 4]]), merge_size=2)
    assert merged.tolist() == [[0, 0], [0, 1], [1, 0], [1, 1], [0, 2], [0, 3], [1, 2], [1, 3]]
    assert rk.grid_positions([]).shape == (0, 2)
    assert rk.grid_positions([(1, 1, 1)], device="meta").is_meta
    for grids, message in [([(1, 3, 4)], "height"), ([(1, 2)], "frames, height, width"), ([(0, 2, 2)], "frames")]:
        with pytest.raises(ValueError, match=message):
            rk.grid_positions(grids, merge_size=2)
