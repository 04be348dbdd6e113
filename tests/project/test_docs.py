"""The code in the README, the manual and the docstrings runs."""

import doctest
import re

import pytest
import torch

import rope_kernels as rk
from tests.support.processes import ROOT

PAGES = {
    path.name: blocks
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", path.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE))
}


@pytest.mark.parametrize("page", PAGES)
def test_page(page, device, tmp_path, monkeypatch):
    """A page's blocks share their variables. Without a GPU, each runs on the CPU up to its first graph."""
    monkeypatch.chdir(tmp_path)
    scope = {}
    for block in PAGES[page]:
        if device == "cpu":
            block = block.split("graph = torch.cuda.CUDAGraph()")[0].replace('"cuda"', '"cpu"')
        exec(compile(block, page, "exec"), scope)
    assert any(isinstance(value, rk.Forward) for value in scope.values())


@pytest.mark.parametrize("name", rk.__all__)
def test_docstring_example(name):
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(getattr(rk, name), name, globs={"rk": rk, "torch": torch}):
        runner.run(test)
    assert runner.tries
    assert not runner.failures


def test_the_reference_lists_the_public_names():
    listed = re.findall(
        r"^::: rope_kernels\.(\w+)$", (ROOT / "docs" / "api.md").read_text(encoding="utf-8"), re.MULTILINE
    )
    assert sorted(listed) == sorted(rk.__all__)
