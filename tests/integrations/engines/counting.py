from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import rope_kernels as rk
from rope_kernels.integrations.engines import fallbacks

OPS = {
    "rope": rk.RoPEForward,
    "fused": rk.FusedRoPEForward,
    "latent": rk.LatentRoPEForward,
    "indexer": rk.IndexerRoPEForward,
    "tail": rk.TailRoPEForward,
    "vision": rk.VisionRoPEForward,
    "activation": rk.ActivationForward,
    "norm": rk.NormForward,
    "projection": rk.ProjectionForward,
}


@contextmanager
def count_launches():
    """Counts the calls of `execute` that succeed, but for those of the checks at start-up."""
    launches = Counter()

    def counted(name, execute):
        def call(*args, **kwargs):
            execute(*args, **kwargs)
            if not fallbacks._is_checking:
                launches[name] += 1

        return call

    with ExitStack() as stack:
        for name, op in OPS.items():
            stack.enter_context(mock.patch.object(op, "execute", counted(name, op.execute)))
        yield launches
