"""A folder of kernels that was built elsewhere."""

import os
import re
import shlex
from importlib import metadata
from unittest import mock

import pytest
import torch

import rope_kernels as rk
from rope_kernels import source
from rope_kernels.runtime import compiler, devices, driver, entries, prebuilt
from tests.support.geometries import activation
from tests.support.processes import run_python

GELU = activation("gelu_new", 4)


def forget(monkeypatch):
    monkeypatch.setattr(compiler, "_artifacts", {})
    monkeypatch.setattr(compiler, "_compiled_here", set())
    monkeypatch.setattr(entries, "unloadable", {})
    prebuilt._log_once.cache_clear()
    prebuilt._require_true_keys.cache_clear()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """It has the one kernel of `GELU`, and the cache is off."""
    forget(monkeypatch)
    monkeypatch.setenv("ROPE_KERNELS_CACHE", str(tmp_path / "kernels"))
    GELU.construct().compile("sm_90a")
    forget(monkeypatch)
    monkeypatch.setenv("ROPE_KERNELS_CACHE", "")
    monkeypatch.setenv("ROPE_KERNELS_PREBUILT", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


@pytest.fixture
def compiles(monkeypatch):
    spy = mock.Mock(return_value=(".entry fresh", b"fresh"))
    monkeypatch.setattr(compiler, "_compile", spy)
    return spy


@pytest.fixture
def loads(monkeypatch):
    """An op on the CPU is prepared as on an H100, as far as this stand-in for the driver's load."""
    monkeypatch.setattr(devices, "resolve_backend", lambda device, backend: "cute")
    monkeypatch.setattr(devices, "architecture", lambda device: compiler.Architecture.named("sm_90a"))
    monkeypatch.setattr(devices, "sm_count", lambda device: 132)
    monkeypatch.setattr(driver, "library", mock.Mock())
    monkeypatch.setattr(driver, "load", mock.Mock())
    return driver.load


def without_dsl(monkeypatch):
    monkeypatch.setattr(metadata, "version", mock.Mock(side_effect=metadata.PackageNotFoundError("nvidia-cutlass-dsl")))
    monkeypatch.setattr(entries, "dsl_versions", lambda: [[]])


def entry_in(folder):
    (entry,) = folder.glob("*.kernel")
    return entry


def test_it_serves_under_any_owner_and_dsl_and_is_not_written(folder, compiles, monkeypatch, caplog):
    assert all(path.stat().st_mode & 0o004 for path in (folder, entry_in(folder)))
    folder.chmod(0o777)
    before = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    monkeypatch.setattr(entries, "dsl_versions", lambda: [["9.9"]])
    (artifact,) = GELU.construct().compile("sm_90a")
    assert (artifact.cubin[:4], compiles.called, caplog.text) == (b"\x7fELF", False, "")
    GELU.but(width=2).construct().compile("sm_90a")
    assert {path: path.stat().st_mtime_ns for path in folder.iterdir()} == before


def test_a_program_runs_from_it_with_no_dsl_and_no_temporary_folder(folder, device):
    program = (
        "import sys, tempfile, torch, rope_kernels as rk\n"
        "sys.modules['cutlass'], tempfile.tempdir = None, '/no/such/folder'\n"
        f"op, x = rk.ActivationForward('gelu_new', width=4), torch.full((1, 4), 8.0, device={device!r}).bfloat16()\n"
        "op.prepare(x.device).execute(x, out=(out := torch.zeros_like(x)))\n"
        "print(len(op.compile('sm_90a')), out.sum().item())"
    )
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the folder is for SM90")
    assert run_python("-c", program).split() == ["1", "32.0"]


def damage(folder, monkeypatch):
    entry_in(folder).write_bytes(entry_in(folder).read_bytes()[:-1])


@pytest.mark.parametrize(
    ("spoil", "arch", "cause"),
    [
        (lambda folder, _: folder.rename(folder.with_name("gone")), "sm_90a", "it cannot be read (No such file"),
        (lambda folder, _: entry_in(folder).unlink(), "sm_90a", "it has no kernels"),
        (lambda _, patch: patch.setattr(source, "digest", lambda: "f" * 64), "sm_90a", "by another release"),
        (lambda _, patch: patch.setattr(source, "is_as_imported", lambda: False), "sm_90a", "has changed since"),
        (lambda *_: None, "sm_100a", "it was not built for sm_100a"),
        (lambda _, patch: patch.setitem(GELU.options, "width", 2), "sm_90a", "for other ops or options"),
        (damage, "sm_90a", "an entry is damaged"),
    ],
    ids=["missing", "empty", "release", "edited", "architecture", "options", "damaged"],
)
def test_a_miss_is_logged_once_with_its_cause(spoil, arch, cause, folder, compiles, monkeypatch, caplog):
    spoil(folder, monkeypatch)
    for _ in range(2):
        compiler._artifacts.clear()
        assert GELU.construct().compile(arch)[0].cubin == b"fresh"
    (message,) = caplog.messages
    assert (cause in message, str(folder) in message) == (True, True), message


@pytest.mark.parametrize(
    "construct",
    [
        GELU.but(width=2).construct,
        lambda: rk.ProjectionForward(in_features=64, then=rk.ActivationForward("silu_and_mul", width=64)),
    ],
)
def test_a_miss_with_no_dsl_names_the_op_and_a_command_that_builds_it(construct, folder, loads, monkeypatch):
    with monkeypatch.context() as patches:
        without_dsl(patches)
        assert GELU.construct().prepare("cpu").backend == "cute"
        with pytest.raises(rk.NotServedError, match=re.escape(repr(construct()))) as error:
            construct().prepare("cpu")
    run_python(*shlex.split(str(error.value).partition(": python ")[2].replace("FOLDER", str(folder))))
    without_dsl(monkeypatch)
    assert construct().prepare("cpu").backend == "cute"


def test_with_no_dsl_the_cache_serves_too(folder, monkeypatch):
    monkeypatch.delenv("ROPE_KERNELS_PREBUILT")
    monkeypatch.setenv("ROPE_KERNELS_CACHE", str(folder))
    monkeypatch.setattr(entries, "is_dsl_as_installed", lambda: True)
    without_dsl(monkeypatch)
    assert GELU.construct().compile("sm_90a")


@pytest.mark.parametrize("variable", ["ROPE_KERNELS_PREBUILT", "ROPE_KERNELS_CACHE"])
def test_code_that_the_driver_refuses_is_compiled_again(variable, folder, compiles, loads, monkeypatch, caplog):
    monkeypatch.delenv("ROPE_KERNELS_PREBUILT")
    monkeypatch.setenv(variable, str(folder))
    loads.side_effect = [driver.UnloadableError("too new"), "a kernel"]
    GELU.construct().prepare("cpu")
    assert [call.args[0][:4] for call in loads.call_args_list] == [b"\x7fELF", b"fres"]
    assert "too new" in caplog.text


def test_fresh_code_that_the_driver_refuses_is_an_error(folder, compiles, loads):
    loads.side_effect = driver.UnloadableError("too new")
    with pytest.raises(RuntimeError, match="too new"):
        GELU.construct().prepare("cpu")
    assert (loads.call_count, compiles.call_count) == (2, 1)


@pytest.mark.gpu
def test_the_real_driver_refuses_what_is_no_cubin(folder, caplog):
    ptx, _ = entries.read(entry_in(folder))
    entries.write(entry_in(folder), (ptx, b"no machine code"))
    GELU.call(4, "cuda").check()
    assert "could not load a kernel" in caplog.text
