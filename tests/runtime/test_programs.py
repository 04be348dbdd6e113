"""A compiled program equals the eager one, however it mixes torch's writes and ours."""

import pytest
import torch

from tests.support.compiled import both_sizes
from tests.support.programs import Program, random_program

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")

# The input's place, and a body.
FAULTS = {
    "a value of the old input is an argument": ("whole[:tokens, :64]", "h = x + 1; mirror(h, out=x); return [h + 0.5]"),
    "a view of such a value is an argument": (
        "whole.view(-1, 64)[:tokens]",
        "h = x.flip(0); mirror(h[:half, :16], out=x[:half, 16:32]); return [h + 0.5]",
    ),
    "a value of an old intermediate": (
        "whole[:tokens, 64:]",
        "y = mirror(x); h = y + 1; mirror(h[:, :16], out=y[:, :16]); return [h + 0.5, y]",
    ),
    "torch writes in place after us, and reads other columns": (
        "whole[::3, :64]",
        "view = x[:, 48:]; mirror(view, out=view); x[:, 48:].detach().sub_(x[:, 32:48]); x[half:, 32:48].add_(1); "
        "return [x[:, 8:24]]",
    ),
    "an offset after torch's write": (
        "whole[:tokens, :64]",
        "x[:, 16:32].add_(1); mirror(x[half:, :16], out=x[half:, 48:]); return []",
    ),
    "an offset in an input that does not start its storage": (
        "whole[tokens : 2 * tokens, 32:96]",
        "v = x.clone(); x[:, :16].copy_(v[:, :16]); h = x + 1; mirror(x[half:, :16], out=x[half:, 48:]); return [h, v]",
    ),
    "a detached view after torch's write": (
        "whole[:tokens, :64]",
        "x[:, 16:32].add_(1); mirror(x[half:, 32:48].detach(), out=x[half:, 16:32]); return [x + 0.5]",
    ),
    "a detached view after writes through copies": (
        "whole[:tokens, :64]",
        "mirror(x[:half, :16], out=x[:half, 16:32].detach()); view = x[:, 16:32].detach(); mirror(view, out=view); "
        "h = x + 1; mirror(x[:, 32:48], out=x[:, :16].detach()); "
        "mirror(x[half:, 32:48].detach(), out=x[half:, 16:32]); return [x + 0.5, h]",
    ),
    "a copy of an input that does not start its storage, after torch's write": (
        "whole[tokens : 2 * tokens, 32:96]",
        "x[:, 32:48].fill_(5); h = x + 1; mirror(h[:, :16], out=x[:, 32:48]); return [h + 0.5, h.flip(0)]",
    ),
    "such a copy between two of our writes": (
        "whole[tokens : 2 * tokens, 32:96]",
        "x[half:, 16:32].fill_(5); mirror(x[:half, 32:48], out=x[:half, 16:32]); h = x + 1; "
        "h[:, :16].copy_(x[:, 16:32]); mirror(x[:, 16:32], out=x[:, 48:]); h[:, 16:32].fill_(5); return [x + 0.5, h]",
    ),
}


@both_sizes
@pytest.mark.parametrize(("placement", "body"), FAULTS.values(), ids=FAULTS)
def test_a_program_that_inductor_would_miscompile(placement, body, dynamic, functionalization, device):
    v2 = torch._inductor.config.enable_auto_functionalized_v2
    Program(("half = len(x) // 2", body), placement, dynamic, v2).check(device)


@both_sizes
@pytest.mark.parametrize("placement", ["whole.resize_(tokens, 64)", "whole.view(-1, 64)[tokens : 2 * tokens]"])
@pytest.mark.parametrize(
    "body",
    [
        "v = x.clone(); x.mul_(2); mirror(v[:, :16], out=v[:, 16:32]); return [v]",
        "v = x.clone(); x.fill_(2); mirror(v, out=v); return [v[:, 8:24]]",
    ],
)
def test_a_program_whose_clone_inductor_drops(body, placement, dynamic, functionalization, device):
    v2 = torch._inductor.config.enable_auto_functionalized_v2
    Program((body,), placement, dynamic, v2).check(device)


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("--programs")))


def test_a_random_program(seed, device):
    program = random_program(seed)
    print(program)
    program.check(device)
