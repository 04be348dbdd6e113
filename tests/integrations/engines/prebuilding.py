"""Holds what `build` compiles for a config to what the plugins run on its real model."""

from contextlib import contextmanager
from unittest import mock

import rope_kernels as rk
from rope_kernels.commands.model_ops import Serving, model_ops
from rope_kernels.runtime.compiler import Architecture


def kernels(op):
    return {repr(each) for mode in op._variants(Architecture.named("sm_90a")).values() for each in mode.values()}


@contextmanager
def recording_ops():
    """The ops that run, in the checks at start-up too, and their epilogues, which the plugins prepare as well."""
    ops, execute = set(), rk.Forward._execute

    def record(op, *args, **kwargs):
        ops.update(filter(None, [op, op.options.get("then")]))
        execute(op, *args, **kwargs)

    with mock.patch.object(rk.Forward, "_execute", record):
        yield ops


def not_built(ops, config, engine, **serving):
    built = set().union(*map(kernels, model_ops(config, Serving([engine], **serving))))
    return sorted(repr(op) for op in ops if not kernels(op) <= built)


def assert_built(ops, config, engine, **serving):
    assert ops
    assert not_built(ops, config, engine, **serving) == []
