"""Has vLLM load its cached graphs one at a time.

Our compile ranges have kernels in common. Where two threads load such a kernel at once, Inductor gives its stored code
to one alone. The other compiles it, after which Triton can miss its cache for all of vLLM's own kernels.
"""

import threading
from collections.abc import Callable
from typing import Any
from unittest import mock

from rope_kernels.integrations.engines.hooks import HookSet
from rope_kernels.torch_private import AOTCompiledArtifact


def _load_in_turn(load_all: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    turn, deserialize = threading.Lock(), AOTCompiledArtifact.deserialize

    def load(*args: Any, **kwargs: Any) -> Any:
        with turn:
            return deserialize(*args, **kwargs)

    with mock.patch.object(AOTCompiledArtifact, "deserialize", staticmethod(load)):
        load_all(*args, **kwargs)


HOOKS = HookSet({"vllm.compilation.caching.StandaloneCompiledArtifacts.load_all": _load_in_turn})
