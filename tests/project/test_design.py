"""Imports run one way, and no name is public by accident."""

import ast
import inspect

import pytest

import rope_kernels as rk
from tests.support.processes import ROOT

PACKAGE = ROOT / "rope_kernels"
# A part may import only those after it.
ORDER = [
    "__main__", "demo", "integrations", "__init__", "ops", "configs", "tables", "quantization", "runtime", "checks",
    "dtypes", "dsl", "tiling", "arguments", "spec",
]  # fmt: skip
KERNEL_FILES = {"kernel.py", "quantizing.py", "outputs.py", "product.py", "device_math.py", "compiler.py"}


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
