"""Stubs for the GPU libraries that the engines import."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Stub(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*_, **__):
            raise NotImplementedError(f"{self.__name__}.{name} is a stub")

        return type(name, (), {"__new__": refuse})


def stub(*names):
    """Any name imports from these modules, and fails when it is called."""
    for name in names:
        module = sys.modules[name] = _Stub(name)
        module.__spec__, module.__path__ = ModuleSpec(name, None), []
