"""An engine in a process of its own, since a plugin changes the whole process."""

import importlib
import os
import random
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from operator import attrgetter
from pathlib import Path
from typing import Any

from benchmark.engines.models import Model

# CPython maps and unmaps its stack in chunks. A step that keeps crossing the end of one has hundreds of page faults,
# so one fixed depth would favour either engine. These frames span a whole chunk.
MAX_DEPTH = 170

_state: dict[str, Any] = {}
_depths = random.Random(0)


class Worker:
    """It starts to import its engine at once, and takes the GPU only in `load`. `folder` keeps the engine's caches."""

    def __init__(self, engine: str, plugin: bool, log: Path, folder: Path | None = None) -> None:
        self.log, self._temporary = log, tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._folder = folder or Path(self._temporary.name)
        self._process = ProcessPoolExecutor(1, get_context("spawn"))
        self._imported = self._process.submit(_import, engine, plugin, log)

    def load(self, model: Model, eager: bool, arguments: dict[str, Any]) -> Future[None]:
        self._imported.result()
        return self._process.submit(_load, model, eager, self._folder, arguments)

    def submit(self, method: str, *args: Any, **kwargs: Any) -> Future[Any]:
        """Call a method of its `Driver`."""
        return self._process.submit(_call, method, *args, **kwargs)

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.submit(method, *args, **kwargs).result()

    def close(self) -> None:
        """An engine can take long to shut down by itself. Its memory is free when this returns."""
        for process in (self._process._processes or {}).values():
            process.kill()
        self._process.shutdown(cancel_futures=True)
        self._temporary.cleanup()


def _import(engine: str, plugin: bool, log: Path) -> None:
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    os.environ["ROPE_KERNELS_PLUGIN"] = "strict" if plugin else "0"
    _state["module"] = importlib.import_module(f"benchmark.engines.{engine}")


def _load(*arguments: Any) -> None:
    _state["driver"] = _state["module"].Driver(*arguments)


def _call(method: str, *args: Any, **kwargs: Any) -> Any:
    return _at_depth(_depths.randrange(MAX_DEPTH), partial(attrgetter(method)(_state["driver"]), *args, **kwargs))


def _at_depth(depth: int, work: Callable[[], Any]) -> Any:
    return _at_depth(depth - 1, work) if depth else work()
