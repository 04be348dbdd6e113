"""Tells whether an installed engine has the code that a plugin was written against."""

import ast
import hashlib
import importlib.util
import inspect
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from typing import Any

from packaging.version import Version

# Of a class, these are the methods that count: those that a batch passes through.
FORWARD_METHODS = ("forward", "apply_", "self_attention", "_prepare_qkv")
_COSMETIC_FIELDS = ("annotation", "returns", "type_comment", "kind", "ctx")


class EngineChanged(Exception):
    """The engine is not as the plugin knows it."""


@dataclass(frozen=True)
class Releases:
    """What a plugin knows of its engine's releases.

    Attributes:
        tested: Oldest first. A newer release is served wherever its fingerprints match and the start-up checks pass.
        fingerprints: Those of each function or class that we reproduce and cannot check, with a space between them.
    """

    package: str
    tested: tuple[str, ...]
    fingerprints: Mapping[str, str]

    def require_recent(self) -> None:
        installed = metadata.version(self.package)
        if Version(installed).release < Version(self.tested[0]).release:
            raise EngineChanged(f"it needs {self.package} {self.tested[0]} or newer, got {installed}")

    def require_unchanged(self, name: str) -> None:
        if (found := fingerprint(syntax_tree(resolve(name)))) not in self.fingerprints[name].split():
            raise EngineChanged(
                f"{name} has changed since {self.package} {self.tested[-1]}: its fingerprint is {found}"
            )


def resolve(name: str) -> Any:
    """As `pkgutil.resolve_name`, which would report a module that fails to import as a missing attribute."""
    first, *others = name.split(".")
    found: Any = importlib.import_module(first)
    for word in others:
        is_submodule = hasattr(found, "__path__") and importlib.util.find_spec(f"{found.__name__}.{word}")
        found = importlib.import_module(f"{found.__name__}.{word}") if is_submodule else getattr(found, word)
    return found


@cache
def syntax_tree(code: Any) -> ast.Module:
    """A function, or a class's forward methods with those that it inherits, without docstrings."""
    functions = [inspect.unwrap(getattr(code, "fn", code))]  # a Triton kernel holds its function
    if isinstance(code, type):
        functions = [inspect.unwrap(getattr(code, name)) for name in dir(code) if name.startswith(FORWARD_METHODS)]
    body = [_definition(inspect.getsource(function)) for function in functions]
    return ast.Module(body, type_ignores=[])


def fingerprint(tree: ast.AST) -> str:
    """A hash of the code that ignores comments, annotations, line breaks and the version of Python."""
    return hashlib.sha256(repr(_structure(tree)).encode()).hexdigest()[:8]


def _definition(source: str) -> ast.stmt:
    # A method stays indented, since a string in it may reach the margin.
    block: Any = ast.parse(f"if True:\n{source if source[0].isspace() else textwrap.indent(source, ' ')}").body[0]
    definition: ast.FunctionDef = block.body[0]
    if ast.get_docstring(definition) is not None:
        definition.body = definition.body[1:] or [ast.Pass()]
    return definition


def _structure(node: Any) -> Any:
    if isinstance(node, list):
        return [_structure(each) for each in node]
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, value) for name, value in ast.iter_fields(node) if value not in (None, [])]
    return type(node).__name__, [(name, _structure(value)) for name, value in fields if name not in _COSMETIC_FIELDS]
