"""Seeded random programs that mix torch's writes and ours, on views of one input and of values made from it.

Every step is exact in FP32, so a compiled program must have the bits of the eager one.
"""

import random
from dataclasses import dataclass

import torch

import rope_kernels as rk
from tests.support.memory import assert_same_bits

WIDTH, BLOCK = 64, 16
# How the input `x`, of `tokens` by WIDTH, lies in `whole`, of three times as many rows and twice the width.
PLACEMENTS = (
    "whole.view(-1, 64)[:tokens]",
    "whole.view(-1, 64)[tokens : 2 * tokens]",
    "whole[:tokens, :64]",
    "whole[:tokens, 64:]",
    "whole[tokens : 2 * tokens, 32:96]",
    "whole[::3, :64]",
    "whole.resize_(tokens, 64)",
)
ROWS = ("", "", ":half", "half:")


@rk.activation
def mirror(m, x):
    return 3 - x


@rk.activation
def difference(m, g, u):
    return g - u


@dataclass(frozen=True)
class Program:
    lines: tuple[str, ...]
    placement: str
    dynamic: bool
    functionalization_v2: bool

    @property
    def source(self):
        return "\n    ".join(["def program(x, positions, table):", *self.lines])

    def __str__(self):
        return f"x = {self.placement}, dynamic={self.dynamic}, v2={self.functionalization_v2}\n{self.source}"

    def function(self):
        scope = {"rk": rk, "torch": torch, "mirror": mirror, "difference": difference}
        exec(self.source, scope)
        return scope["program"]

    def run(self, function, tokens, device):
        """All that it returns, and the buffer around its input."""
        whole = torch.randint(-9, 10, (3 * tokens, 2 * WIDTH), generator=torch.Generator().manual_seed(tokens))
        whole = whole.to(device, torch.float32)
        quarter_turns = torch.tensor([[0.0] * (BLOCK // 2) + [1.0] * (BLOCK // 2)], device=device)
        x = eval(self.placement, {"whole": whole, "tokens": tokens})
        return *function(x, torch.zeros(tokens, dtype=torch.int64, device=device), quarter_turns), whole

    def check(self, device):
        torch._dynamo.reset()
        eager = self.function()
        compiled = torch.compile(eager, fullgraph=True, dynamic=self.dynamic)
        with torch._inductor.config.patch(enable_auto_functionalized_v2=self.functionalization_v2):
            for tokens in (6, 10) if self.dynamic else (6,):
                for actual, expected in zip(*(self.run(f, tokens, device) for f in (compiled, eager)), strict=True):
                    assert_same_bits(actual, expected)


def random_program(seed):
    draw = random.Random(seed)
    buffers, lines = ["x"], ["half = len(x) // 2"]

    def views(count, rows):
        """No two overlap. The input is the likeliest buffer, since most can go wrong there."""
        places = [(name, start) for name in buffers for start in range(0, WIDTH, BLOCK)]
        chosen = draw.sample(places[:4] if draw.random() < 0.3 else places, count)
        return [view(f"{name}[{rows or ':'}, {start}:{start + BLOCK}]") for name, start in chosen]

    def view(text):
        return text + draw.choice([""] * 6 + [".detach()", ".unflatten(1, (2, -1)).flatten(1)"])

    def new_value():
        a, b = draw.choice(buffers), draw.choice(buffers)
        value = draw.choice([f"{a} + 1", f"{a} + 1", f"{a}.clone()", f"{a} - 2 * {b}", f"mirror({a})", f"{a}.flip(0)"])
        buffers.append(f"v{len(buffers)}")
        return f"{buffers[-1]} = {value}"

    def torch_write():
        (a, b), whole = views(2, draw.choice(ROWS)), draw.choice(buffers)
        return draw.choice([f"{a}.add_(1)", f"{a}.copy_({b})", f"{a}.sub_({b})", f"{a}.fill_(5)", f"{whole}.mul_(2)"])

    def our_write():
        rows = draw.choice(ROWS)
        a, b, c = views(3, rows)
        return draw.choice(
            [
                f"mirror({a}, out={b})",
                f"view = {a}; mirror(view, out=view)",
                f"difference({a}, {b}, out={c})",
                f"mirror({view(draw.choice(buffers))}, out={view(draw.choice(buffers))})",
                f"rk.rotary_embedding(positions[{rows or ':'}], {a}, {b}, {BLOCK}, table, True)",
            ]
        )

    steps = [our_write, *draw.choices([new_value, torch_write, our_write], k=draw.randint(1, 6))]
    draw.shuffle(steps)
    lines += [step() for step in steps]
    results = [draw.choice([name, f"{name} + 0.5", f"{name}[:, 8:24]"]) for name in buffers if draw.random() < 0.7]
    lines.append(f"return [{', '.join(results)}]")
    return Program(tuple(lines), draw.choice(PLACEMENTS), dynamic=bool(seed & 1), functionalization_v2=bool(seed & 2))
