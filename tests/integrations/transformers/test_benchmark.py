"""The decode benchmark's verdicts, and that one failure does not lose the other variants."""

import multiprocessing
import os
import random
import time

import numpy as np
import pytest

from benchmark import decode

STOCK = {"logits": np.ones(4), "fp32_error": 0.01, "ms": [2.0, 0.0]}
SWAPS = ["swapped 2 × model.layers.*.mlp: silu_and_mul"]


@pytest.mark.parametrize(
    ("scale", "swaps", "fails"),
    [
        (1.015, SWAPS, False),
        (1.03, SWAPS, True),
        (np.nan, SWAPS, True),
        (1.0, ["nothing is swapped"], True),
        (1.0, [*SWAPS, "left 1 × model.layers.*.self_attn: a reason"], True),
        (1.0, [*SWAPS, "swapped 1 × model.layers.*.self_attn: the rotary function alone, since a reason"], True),
    ],
)
def test_verdict(scale, swaps, fails):
    verdict = decode.compare({"logits": scale * STOCK["logits"], "swaps": swaps, "ms": [1.6, 0.0]}, STOCK)
    assert verdict["speedup"] == 1.25
    assert ("failure" in verdict) == fails


def task(variant):
    if variant == "dies":
        os._exit(1)
    return {"process": os.getpid()}


def slow_task(_variant):
    time.sleep(600)


def test_a_dead_or_late_worker_is_dropped(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    # A spawned worker would spend its first half minute on imports.
    monkeypatch.setattr(decode, "get_context", lambda _: multiprocessing.get_context("fork"))
    team = decode.Team(["dies", "works"])
    assert team.together(task, 600).keys() == {"works"}
    assert team.in_turn(task, random.Random(0)).keys() == {"works"}
    assert not team.together(slow_task, 0.1)
    assert "BrokenProcessPool" in team.failures["dies"]
    assert team.failures["works"] == "it ran late"
