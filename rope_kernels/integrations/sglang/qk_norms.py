"""Has `apply_qk_norm`, to which SGLang's layers hand their norms, defer them while a fused layer runs.

A hook that stayed would cost every other eager step up to 1%.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.layers import qk_norm

from rope_kernels.integrations.engines.deferred import normed
from rope_kernels.integrations.engines.proxy import LayerProxy

NAME = "apply_qk_norm"
Namespace = dict[str, Any]


def namespaces_of(layer: Any) -> list[Namespace]:
    """Those in which the layer's code can look the function up."""
    modules = {qk_norm, *(sys.modules[kind.__module__] for kind in type(layer).__mro__)}
    return [vars(module) for module in modules if NAME in vars(module)]


def call_deferring(namespaces: list[Namespace], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    originals = [(namespace, namespace[NAME]) for namespace in namespaces]
    try:
        for namespace, theirs in originals:
            namespace[NAME] = partial(_defer, theirs)
        return forward(*args, **kwargs)
    finally:
        for namespace, theirs in originals:
            namespace[NAME] = theirs


def _defer(theirs: Callable[..., Any], q: Any, k: Any, q_norm: Any, k_norm: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(q_norm, LayerProxy):
        return normed(q, q_norm.layer), normed(k, k_norm.layer)
    return theirs(q, k, q_norm, k_norm, *args, **kwargs)
