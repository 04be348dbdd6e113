"""`apply_rotary_pos_emb`."""

import pytest
import torch
from transformers.models.cohere import modeling_cohere
from transformers.models.llama import modeling_llama

import rope_kernels as rk
from rope_kernels.ops.batched.op import BatchedRoPEForward
from tests.support import oracle
from tests.support.memory import Snapshot, assert_same_bits, assert_within_ulps, awkward_values, guarded
from tests.support.parameters import every_dtype, over

pytestmark = pytest.mark.filterwarnings("error:rope_kernels")
both_pairings = over("interleaved", {"neox": False, "adjacent": True})

# Each makes [batch, heads, length, head_dim].
LAYOUTS = {
    "projected": lambda b, h, s, d, new: new(b, s, h, d).transpose(1, 2),
    "contiguous": lambda b, h, s, d, new: new(b, h, s, d),
    "sequence-first": lambda b, h, s, d, new: new(s, b, h, d).permute(1, 2, 0, 3),
    "sliced": lambda b, h, s, d, new: new(b + 1, s + 2, h + 3, d + 16)[1:, 1:-1, 2:-1, 8:-8].transpose(1, 2),
}


def theirs(q, k, cos, sin, interleaved):
    """transformers' own formula in float64, on the channels that turn."""
    width, half = cos.shape[-1], (modeling_cohere if interleaved else modeling_llama).rotate_half
    cos, sin = cos.double()[:, None], sin.double()[:, None]
    return [
        torch.cat([x[..., :width] * cos + half(x[..., :width]) * sin, x[..., width:]], -1)
        for x in (q.double(), k.double())
    ]


@over("layout", LAYOUTS)
@both_pairings
@pytest.mark.parametrize(("head_dim", "rotary_dim"), [(128, 128), (80, 20)])
@over(
    "dtypes",
    {
        "bf16": (torch.bfloat16,) * 2,
        "fp16-fp32": (torch.float16, torch.float32),
        "fp32-bf16": (torch.float32, torch.bfloat16),
    },
)
def test_it_has_the_bits_of_the_rotation(layout, interleaved, head_dim, rotary_dim, dtypes, device):
    def new(*shape):
        return awkward_values(guarded(shape, dtypes[0], device))

    for batch, angle_batch, length in [
        (1, 1, 1),
        (3, 1, 7),
        (3, 3, 1),
        (2, 2, 900 if device == "cuda" else 5),
        (2, 1, 0),
    ]:
        q, k = (layout(batch, heads, length, head_dim, new) for heads in (5, 2))
        once = torch.rand(2, angle_batch, length, rotary_dim // 2, device=device).to(dtypes[1])
        cos, sin = once.repeat_interleave(2, -1) if interleaved else once.repeat(1, 1, 1, 2)
        snapshot = Snapshot(q, k)
        outputs = rk.apply_rotary_pos_emb(q, k, cos, sin, interleaved=interleaved)
        by_token = rk.apply_rotary_pos_emb(q.transpose(1, 2), k.transpose(1, 2), cos, sin, 2, interleaved=interleaved)
        angles, padding = once.expand(-1, batch, -1, -1).flatten(1, 2), q.new_zeros(batch * length, dtype=torch.bool)
        for x, out, other in zip((q, k), outputs, by_token, strict=True):
            expected = oracle.rotate(x.transpose(1, 2).flatten(0, 1), *angles, padding, interleaved=interleaved)
            assert out.shape == x.shape
            assert_same_bits(out.transpose(1, 2), expected)
            assert_same_bits(other, expected)
        snapshot.assert_unchanged()


@both_pairings
@every_dtype
def test_values_and_gradients_are_transformers_for_any_cos_and_sin(interleaved, dtype, device):
    """A pair's two columns differ here, as in some vision models."""
    q, k = (torch.randn(2, 6, heads, 64, device=device).to(dtype).transpose(1, 2).requires_grad_() for heads in (4, 2))
    cos, sin = torch.rand(2, 2, 6, 48, device=device).to(dtype)
    wide = [x.detach().double().requires_grad_() for x in (q, k)]
    outputs, exact = (
        rk.apply_rotary_pos_emb(q, k, cos, sin, interleaved=interleaved),
        theirs(*wide, cos, sin, interleaved),
    )
    grads = [torch.randn_like(out) for out in outputs]
    torch.autograd.backward(outputs, grads)
    torch.autograd.backward(exact, [grad.double() for grad in grads])
    for actual, expected in zip((*outputs, q.grad, k.grad), (*exact, *(x.grad for x in wide)), strict=True):
        assert_within_ulps(actual.detach(), expected.detach(), floor=1e-6)


def test_first_and_second_derivatives():
    q, k = (torch.randn(1, 2, 3, 4, dtype=torch.float64, requires_grad=True) for _ in range(2))
    cos, sin = torch.rand(2, 1, 3, 4, dtype=torch.float64)
    assert torch.autograd.gradcheck(rk.apply_rotary_pos_emb, (q, k, cos, sin))
    assert torch.autograd.gradgradcheck(rk.apply_rotary_pos_emb, (q, k, cos, sin))


def test_training_under_torch_compile(device):
    def loss(x, cos, sin):
        q, k = rk.apply_rotary_pos_emb(*(x * 2).transpose(1, 2).split([4, 2], dim=1), cos, sin)
        return (q * 2).sum() + k.sum()

    torch._dynamo.reset()
    compiled = torch.compile(loss, fullgraph=True, dynamic=True)
    for length in (5, 9):
        x, angles = (
            torch.randn(2, length, 6, 64, device=device, requires_grad=True),
            torch.rand(2, 1, length, 64, device=device),
        )
        assert_same_bits(*(torch.autograd.grad(function(x, *angles), x)[0] for function in (compiled, loss)))


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_it_compiles_with_no_local_memory(arch):
    geometry = {"num_heads": 8, "num_kv_heads": 2, "head_dim": 128, "rotary_dim": 64, "interleaved": False}
    op = BatchedRoPEForward(**geometry, inverse=True, table_dtype=torch.float32, dtype=torch.bfloat16)
    (artifact,) = op.compile(arch)
    assert ".local" not in artifact.ptx
    assert "ld.global" not in artifact.ptx.split("griddepcontrol.wait")[0]


def test_errors(device):
    q, cos = torch.ones(2, 4, 3, 8, device=device), torch.ones(2, 3, 8, device=device)
    for arguments, error, message in [
        ((q, q, cos, cos, 2), ValueError, r"cos must have shape \[2, 4, rotary_dim\] or"),
        ((q, q, cos, cos, 0), ValueError, "unsqueeze_dim"),
        ((q[0], q, cos, cos), ValueError, "q must have shape"),
        ((q, q[:1], cos, cos), ValueError, "k must have shape"),
        ((q, q, cos, cos[:1]), ValueError, "sin must have shape"),
        ((q, q, cos[..., :3], cos[..., :3]), ValueError, "rotary_dim must be even"),
        ((q, q.half(), cos, cos), TypeError, "k must have dtype"),
        ((q, None, cos, cos), TypeError, "k must be a torch.Tensor"),
        ((q, q, cos.clone().requires_grad_(), cos), ValueError, "cos requires grad"),
        ((q.clone().requires_grad_(), q, cos, cos.clone().requires_grad_()), ValueError, "sin requires grad"),
    ]:
        with pytest.raises(error, match=message):
            rk.apply_rotary_pos_emb(*arguments)
