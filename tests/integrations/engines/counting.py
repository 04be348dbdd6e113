from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import rope_kernels as rk

OPS = {
    "rope": rk.RoPEForward,
    "fused": rk.FusedRoPEForward,
    "latent": rk.LatentRoPEForward,
    "vision": rk.VisionRoPEForward,
    "activation": rk.ActivationForward,
}


@contextmanager
def count_launches():
    """Counts the calls of `execute` that succeed."""
    launches = Counter()

    def counted(name, execute):
        def call(*args, **kwargs):
            execute(*args, **kwargs)
            launches[name] += 1

        return call

    with ExitStack() as stack:
        for name, op in OPS.items():
            stack.enter_context(mock.patch.object(op, "execute", counted(name, op.execute)))
        yield launches
