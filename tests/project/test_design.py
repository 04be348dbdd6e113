"""Imports run one way, and no name is public by accident."""

import ast
import inspect
import re

import pytest
import torch

import rope_kernels as rk
from tests.support.processes import ROOT, run_python

PACKAGE = ROOT / "rope_kernels"
# A part may import only those after it.
ORDER = [
    "__main__", "commands", "demo", "integrations", "__init__", "ops", "configs", "tables", "quantization",
    "runtime", "checks", "torch_private", "dtypes", "dsl", "tiling", "arguments", "spec", "source",
]  # fmt: skip
KERNEL_FILES = {
    "kernel.py", "quantizing.py", "outputs.py", "mainloop.py", "operands.py", "epilogue_kernels.py", "device_math.py",
    "compiler.py", "pipeline.py", "scale_tables.py", "scales.py",
}  # fmt: skip


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", sorted(PACKAGE.rglob("*.py")), ids=lambda path: str(path.relative_to(PACKAGE)))
def test_imports_run_one_way(path):
    layer = ORDER.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
    for name in imports(path):
        package, part, *_ = [*name.split("."), "__init__"]
        assert package != "rope_kernels" or ORDER.index(part if part in ORDER else "__init__") >= layer, name
        is_device_code = ORDER[layer] == "dsl" or path.name in KERNEL_FILES
        assert package != "torch" or not (is_device_code or layer > ORDER.index("dsl")), name
        assert is_device_code or (package != "cutlass" and (package, part) != ("rope_kernels", "dsl")), name


@pytest.mark.parametrize("path", sorted(PACKAGE.rglob("*.py")), ids=lambda path: str(path.relative_to(PACKAGE)))
def test_private_parts_of_torch_are_named_in_one_module(path):
    tree = ast.parse(path.read_text(encoding="utf-8"))
    names = [*imports(path), *(ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))]
    # Under torch.ops are other libraries' names, such as vLLM's `_C`.
    private = [name for name in names if re.match(r"torch(?!\.ops\._C\b)(\.\w+)*\._[^_]", name)]
    assert bool(private) == (path.name == "torch_private.py"), private


@pytest.mark.parametrize("name", ["torch._C._increment_version", "torch.autograd.forward_ad._current_level"])
def test_a_private_part_of_torch_that_has_gone_is_named(name):
    program = f"import torch\ndel {name}\ntry:\n import rope_kernels\nexcept ImportError as error:\n print(error)"
    assert f"rope_kernels needs {name}, which torch {torch.__version__} does not have" in run_python("-c", program)


def test_public_names():
    exported = {name for name, value in vars(rk).items() if not name.startswith("_") and not inspect.ismodule(value)}
    assert exported == set(rk.__all__)
    for op in (getattr(rk, name) for name in exported - {"Forward"} if name.endswith("Forward")):
        members = {name for name in dir(op) if not name.startswith("_")}
        assert members - {"from_config", "max_tokens"} == {
            "backend",
            "table",
            "options",
            "prepare",
            "compile",
            "execute",
            "refill_table",
        }
