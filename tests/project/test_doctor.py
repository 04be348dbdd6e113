"""`python -m rope_kernels doctor`. Each engine's own tests check its section."""

import torch

import rope_kernels as rk
from rope_kernels import source
from rope_kernels.commands import doctor, main
from rope_kernels.runtime import entries


def test_it_names_the_versions_and_says_what_each_folder_holds(tmp_path, monkeypatch, capsys):
    paths = [tmp_path / entries.Key(name, "sm_90a").own_name for name in "abc"]
    for path in [*paths, tmp_path / paths[0].name.replace(source.digest()[:12], "0" * 12)]:
        entries.write(path, ("ptx", b"code"))
    paths[0].write_bytes(b"damaged")
    monkeypatch.setenv("ROPE_KERNELS_PREBUILT", str(tmp_path))
    monkeypatch.setenv("ROPE_KERNELS_CACHE", str(tmp_path / "absent"))
    monkeypatch.setattr(doctor, "ENGINES", {"no-such-engine": "its.plugins"})
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    for part in (
        f"rope_kernels {rk.__version__}",
        f"torch {torch.__version__.partition('+')[0]}",
        torch.cuda.get_device_name() if torch.cuda.is_available() else "GPUs:\n  none",
        f"ROPE_KERNELS_PREBUILT={tmp_path}",
        "2 for sm_90a",
        "1 where an entry is damaged",
        "1 from another release",
        "absent: it cannot be read (No such file",
        "no-such-engine:\n  It is not installed.",
    ):
        assert part in output
    assert not (tmp_path / "absent").exists()


def test_it_says_when_the_cache_is_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ROPE_KERNELS_CACHE", str(tmp_path))
    monkeypatch.setattr(doctor, "ENGINES", {})
    for mode, is_refused in ((0o755, False), (0o777, True)):
        tmp_path.chmod(mode)
        main(["doctor"])
        assert ("The cache is not used: other users can write to it" in capsys.readouterr().out) == is_refused
