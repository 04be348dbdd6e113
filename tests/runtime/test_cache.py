"""The disk cache of compiled kernels, and what the DSL and the driver can do wrong."""

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from unittest import mock

import pytest

import rope_kernels as rk
from rope_kernels import source
from rope_kernels.runtime import cache, compiler, driver, entries
from tests.support.processes import ROOT, run_python

CODE = ("the PTX", b"\x7fELF\0code")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ROPE_KERNELS_CACHE", str(tmp_path / "kernels"))
    monkeypatch.setattr(compiler, "_artifacts", {})
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "rope_kernels")
        yield tmp_path / "kernels"


def files(folder):
    return [path for path in folder.iterdir() if path.name != cache.LOCK_FILE]


def builds(variant="variant"):
    """Whether fetching it had to build it."""
    build = mock.Mock(return_value=CODE)
    assert cache.fetch(entries.Key(variant, "sm_90a"), build) == CODE
    return build.called


def test_a_second_process_needs_no_dsl(folder, device):
    program = (
        "import sys\n"
        "from tests.support.geometries import EVERY_OP\n"
        f"EVERY_OP['activation'].call(4, {device!r}).check()\n"
        "print(hash(tuple(len(each.cubin) for each in EVERY_OP['activation'].construct().compile('sm_90a'))))\n"
        "print('cutlass' in sys.modules)"
    )
    (first, compiled), (second, compiled_again) = (run_python("-c", program).split() for _ in range(2))
    assert (second, compiled, compiled_again) == (first, "True", "False")
    assert folder.stat().st_mode & 0o777 == 0o755


def test_eight_ranks_start_at_once(folder):
    """Each stores and reads the same entries, over and over, and must never see a part of one."""
    program = (
        "import importlib.util as util, sys\n"  # without torch, which is slow to import
        "sys.modules['rope_kernels'] = util.module_from_spec(util.find_spec('rope_kernels'))\n"
        "from rope_kernels.runtime import cache, entries\n"
        "code = ('ptx' * 50000, b'cubin' * 50000)\n"
        "for turn in range(100):\n"
        "    assert cache.fetch(entries.Key(str(turn), ''), lambda: code) == code\n"
        "    assert cache.fetch(entries.Key(str(turn), ''), lambda: None) == code"
    )
    ranks = [subprocess.Popen([sys.executable, "-W", "error", "-c", program], cwd=ROOT) for _ in range(8)]
    assert [rank.wait(300) for rank in ranks] == [0] * 8
    assert [path.suffix for path in files(folder)] == [".kernel"] * 100


def test_a_process_killed_in_mid_write_leaves_no_entry(folder):
    program = (
        "import os, pathlib\n"
        "from rope_kernels.runtime import cache, entries\n"
        "write = pathlib.Path.write_bytes\n"
        "pathlib.Path.write_bytes = lambda path, data: (write(path, data[:40]), os.kill(os.getpid(), 9))\n"
        "cache.fetch(entries.Key('variant', 'sm_90a'), lambda: ('other', b'code' * 100))"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == -9
    assert [path.suffix for path in files(folder)] == [".partial"]
    assert (builds(), builds()) == (True, False)


def test_what_a_killed_writer_left_is_removed_and_nothing_else(folder):
    builds()
    abandoned, recent, foreign = (
        folder / name for name in (f"{'a' * 40}.{'0' * 16}.partial", f"{'b' * 40}.{'0' * 16}.partial", "notes.partial")
    )
    for path in (abandoned, recent, foreign):
        path.touch()
    for path in (abandoned, foreign):
        os.utime(path, (0, 0))
    builds("another")
    assert [path.exists() for path in (abandoned, recent, foreign)] == [False, True, True]


def test_past_its_bound_it_drops_what_was_used_longest_ago(folder, monkeypatch):
    for age, name in enumerate(("old but used", "old", "recent")):
        builds(name)
        os.utime(folder / entries.Key(name, "sm_90a").own_name, (age, age))
    monkeypatch.setattr(cache, "MAX_BYTES", sum(path.stat().st_size for path in files(folder)))
    assert (builds("old but used"), builds("new"), len(files(folder))) == (False, True, 3)
    assert [builds(name) for name in ("old but used", "recent", "new", "old")] == [False, False, False, True]


def test_a_read_only_folder_is_read_and_warns_only_when_it_misses(folder, monkeypatch):
    """The refusals are mocks, since root can write anywhere."""
    builds()
    refusal = mock.Mock(side_effect=OSError(30, "Read-only file system"))
    for name in ("os.open", "os.utime", "pathlib.Path.touch"):
        monkeypatch.setattr(name, refusal)
    assert not builds()
    with pytest.warns(UserWarning, match="Read-only file system"):
        assert builds("another")
    assert not builds()


def test_ranks_that_start_together_compile_each_kernel_once(folder, tmp_path):
    program = (
        "import importlib.util as util, sys, time\n"
        "sys.modules['rope_kernels'] = util.module_from_spec(util.find_spec('rope_kernels'))\n"
        "from rope_kernels.runtime import cache, entries\n"
        "for name in 'abc':\n"
        "    cache.fetch(entries.Key(name, ''), lambda: (print(name, end=''), time.sleep(0.5), 'ptx', b'')[2:])"
    )
    ranks = [
        subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, stdout=subprocess.PIPE, text=True) for _ in range(6)
    ]
    assert sorted("".join(rank.communicate(timeout=300)[0] for rank in ranks)) == ["a", "b", "c"]


def test_a_kernel_that_another_rank_compiles_is_left_for_last_and_its_death_frees_it(folder):
    program = (
        "from rope_kernels.runtime import cache, entries\n"
        "cache.fetch(entries.Key('variant', 'sm_90a'), lambda: (print(flush=True), input()))"
    )
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, stdin=-1, stdout=-1) as rank:
        rank.stdout.readline()
        with pytest.raises(cache.Busy):
            cache.fetch(entries.Key("variant", "sm_90a"), mock.Mock(), waits=False)
        assert cache.fetch(entries.Key("another", "sm_90a"), lambda: CODE, waits=False) == CODE
        rank.kill()
    assert builds()


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?", bytes.upper]
)
def test_a_damaged_entry_is_compiled_again(damage, folder):
    assert (builds(), builds()) == (True, False)
    (entry,) = files(folder)
    entry.write_bytes(damage(entry.read_bytes()))
    assert (builds(), builds()) == (True, False)


def test_an_entry_under_another_name_or_open_to_others_is_not_used(folder):
    builds("first")
    (first,) = files(folder)
    builds("second")
    (second,) = set(files(folder)) - {first}
    second.write_bytes(first.read_bytes())
    first.chmod(0o666)
    assert (builds("first"), builds("second")) == (True, True)


@pytest.mark.parametrize("fault", ["group", "world", "owner", "file", "full"])
def test_an_unfit_folder_is_not_used_and_warns_once(fault, folder, monkeypatch):
    folder.touch() if fault == "file" else folder.mkdir()
    folder.chmod({"group": 0o770, "world": 0o1707}.get(fault, 0o700))
    if fault == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    if fault == "full":
        monkeypatch.setattr("pathlib.Path.write_bytes", mock.Mock(side_effect=OSError(28, "No space left on device")))
    reason = "cannot be written" if fault in ("file", "full") else "other users can write"
    with pytest.warns(UserWarning, match=reason) as caught:
        assert [builds() for _ in range(3)] == [True] * 3
    assert len(caught) == 1
    assert fault == "file" or not files(folder)


def test_where_the_folder_is(folder, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    monkeypatch.setenv("ROPE_KERNELS_CACHE", "")
    assert (builds(), builds(), folder.exists()) == (True, True, False)
    monkeypatch.delenv("ROPE_KERNELS_CACHE")
    assert (builds(), builds()) == (True, False)
    assert len(files(folder / "rope_kernels")) == 1


def test_the_key_follows_the_source_and_the_dsl(folder, monkeypatch):
    read = type(folder).read_bytes
    changes = [
        mock.patch("pathlib.Path.read_bytes", lambda path: read(path) + b"#" * (path.name == "pdl.py")),
        mock.patch("importlib.metadata.distributions", return_value=[mock.Mock(version="9.9")]),
        mock.patch.dict(os.environ, CUTE_DSL_LINEINFO="1"),
    ]
    for module, name in [(entries, "dsl_versions"), (source, "digest")]:
        monkeypatch.setattr(module, name, getattr(module, name).__wrapped__)
    monkeypatch.delitem(sys.modules, "cutlass", raising=False)
    builds()
    for change in changes:
        with change:
            assert (builds(), builds()) == (True, False)
    assert not builds()


def copy_of_the_package(place, edit=""):
    shutil.copytree(ROOT / "rope_kernels", place / "rope_kernels", ignore=shutil.ignore_patterns("__pycache__"))
    with (place / "rope_kernels" / "dsl" / "pdl.py").open("a") as file:
        file.write(edit)
    return place


def fetched_by(installed, text, before="", during="None", after=""):
    """What a process with that copy of the package gets from the cache, if it would build `text`."""
    program = f"""
import sys; sys.path.insert(0, {str(installed)!r})
import pathlib, rope_kernels
from rope_kernels.runtime import cache, entries
assert rope_kernels.__file__.startswith({str(installed)!r})
file = pathlib.Path(rope_kernels.__file__).with_name("dsl") / "pdl.py"
{before}
print(cache.fetch(entries.Key("variant", ""), lambda: ({during}, {text!r}, b"")[1:])[0])
{after}
"""
    return run_python("-c", program).strip()


@pytest.mark.parametrize("form", ["zip", "bytecode"])
def test_releases_that_are_not_folders_of_source_get_their_own_kernels(form, folder, tmp_path):
    def install(name):
        place = copy_of_the_package(tmp_path / name, f"{name} = 1")
        if form == "zip":
            return shutil.make_archive(str(place), "zip", place)
        run_python("-m", "compileall", "-q", "-b", str(place))
        for path in place.rglob("*.py"):
            path.unlink()
        return place

    old, new = install("old"), install("new")
    assert [fetched_by(old, "old"), fetched_by(new, "new"), fetched_by(old, "again")] == ["old", "new", "old"]


KEYED = 'cache.fetch(entries.Key("other", ""), lambda: ("", b"")); text = file.read_text()'
EDIT, UNDO = 'file.write_text(text + "#")', "file.write_text(text)"


@pytest.mark.parametrize(
    "steps",
    [
        {"before": f"{KEYED}; {EDIT}", "after": UNDO},
        {"before": KEYED, "during": f"({EDIT}, {UNDO})"},
        {"before": f"{KEYED}; sys.modules['cutlass'] = type(sys)('cutlass'); sys.modules['cutlass'].__version__ = '9'"},
    ],
    ids=["undone later", "undone while compiling", "the DSL is upgraded"],
)
def test_a_kernel_is_not_stored_under_the_key_of_other_code(steps, folder, tmp_path):
    place = copy_of_the_package(tmp_path)
    assert [fetched_by(place, "edited", **steps), fetched_by(place, "right")] == ["edited", "right"]


def test_a_users_formula_is_part_of_the_key(folder, monkeypatch):
    def scaled(factor):
        monkeypatch.setattr(compiler, "_artifacts", {})
        return rk.ActivationForward(rk.activation(lambda m, x: x * factor), width=4).compile("sm_90a")

    first, other = scaled(3.0), scaled(5.0)
    monkeypatch.setattr(compiler, "_compile", mock.Mock(side_effect=AssertionError("compiled again")))
    assert first == scaled(3.0) != other


def test_a_temporary_folder_with_an_apostrophe(folder, monkeypatch):
    awkward = folder.with_name("it's {a} folder")
    awkward.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(awkward))
    assert rk.ActivationForward("gelu_quick", width=4).compile("sm_90a")


@pytest.mark.parametrize("arch", ["sm_90", "sm_100a"])
def test_the_dsls_own_architecture_does_not_matter(arch, folder, device, monkeypatch):
    monkeypatch.setenv("CUTE_DSL_ARCH", arch)
    program = (
        "from tests.support.geometries import activation\n"
        f"activation('gelu_new', 4).call(4, {device!r}).check()\n"
        "print(activation('gelu_new', 4).construct().compile('sm_89')[0].ptx)"
    )
    assert ".target sm_89" in run_python("-c", program)


def test_the_dsls_errors_say_what_to_do_and_a_retry_works(folder):
    op = rk.ActivationForward("gelu_quick", width=4)
    with mock.patch("cutlass.cute.compile", side_effect=KeyError("inner")):
        with pytest.raises(RuntimeError, match=r"backend='torch'.*inner"):
            op.compile("sm_90a")
        assert not files(folder)
    assert op.compile("sm_90a")


def test_a_missing_driver_is_named():
    with mock.patch.object(ctypes, "CDLL", side_effect=OSError("not found")), pytest.raises(RuntimeError, match="path"):
        driver.library.__wrapped__()


@pytest.mark.gpu
def test_a_failed_load_says_what_to_do_and_a_retry_works(monkeypatch):
    from tests.support.geometries import activation

    geometry = activation("gelu_quick", 4321)
    op = geometry.construct()
    with mock.patch.object(driver.library(), "cuLibraryLoadData", return_value=driver.OUT_OF_MEMORY):
        with pytest.raises(RuntimeError, match=r"CUDA_ERROR_OUT_OF_MEMORY.*Free some GPU memory"):
            op.prepare()
        assert op.backend is None
    geometry.call(4, "cuda", op=op.prepare()).check()
