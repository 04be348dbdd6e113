"""The code in the README, the manual and the docstrings runs, and the pages agree with the source."""

import ast
import doctest
import functools
import re

import pytest
import torch

import rope_kernels as rk
from tests.support.processes import ROOT
from tools import api_reference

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


def test_every_page_is_under_250_lines():
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    lengths = {str(path.relative_to(ROOT)): len(path.read_text(encoding="utf-8").splitlines()) for path in pages}
    assert {page: lines for page, lines in lengths.items() if lines >= 250} == {}


def test_the_reference_is_written_from_the_docstrings():
    committed = [ROOT / "docs" / "api.md", *(ROOT / "docs" / "api").iterdir()]
    pages = {path: path.read_text(encoding="utf-8") for path in committed}
    assert pages == api_reference.documents(), "run python -m tools.api_reference"


def test_a_new_public_name_joins_the_reference(monkeypatch):
    def add(a, b=1):
        """The sum.

        Args:
            a: `[T, width]`, on
                two lines.
        """

    add.__module__ = "rope_kernels.ops.add.function"
    monkeypatch.setattr(rk, "add", add, raising=False)
    monkeypatch.setattr(rk, "__all__", [*rk.__all__, "add"])
    pages = {path.name: text for path, text in api_reference.documents().items()}
    assert "[add](api/add.md)" in pages["api.md"]
    assert "add(a, b=1)" in pages["add.md"]
    assert "| `a` | `[T, width]`, on two lines. |" in pages["add.md"]


@pytest.mark.parametrize("op", [name for name in rk.__all__ if api_reference.is_op(name) and name != "Forward"])
def test_the_reference_explains_every_argument_of_an_op(op):
    for name in (op, f"{op}.execute"):
        explained = [key.lstrip("*") for key in api_reference.arguments(name)]
        assert sorted(explained) == sorted(each.name for each in api_reference.parameters(name))
    assert "page_size" in api_reference.arguments(f"{op}.execute").get("slots", "page_size")


def quoted_messages():
    """The code spans in the first column of each table of messages."""
    page = (ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
    rows = "".join(re.findall(r"^\| Message \|.*\n((?:\|.*\n)+)", page, re.MULTILINE)).splitlines()
    return [message for row in rows for message in re.findall("`(.+?)`", row.split("|")[1])]


@functools.cache
def strings_in_the_source():
    """Without docstrings, and with … for each field of an f-string."""
    strings = []
    for path in (ROOT / "rope_kernels").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        statements = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.JoinedStr):
                strings.append("".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values))
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in statements:
                strings.append(node.value)
    return strings


def is_in_the_source(message):
    pattern = re.compile(".*".join(map(re.escape, message.split("…"))))
    return any(map(pattern.search, strings_in_the_source()))


def test_troubleshooting_quotes_the_sources_messages():
    messages = quoted_messages()
    assert len(messages) > 30
    assert [message for message in messages if not is_in_the_source(message)] == []


@pytest.mark.parametrize("message", ["… must have stride 2 on its last axis", "The base class of every op"])
def test_a_changed_message_or_a_docstring_is_not_found(message):
    assert not is_in_the_source(message)
