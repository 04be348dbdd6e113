"""Saves graphs as a release exports them. Run it in that release's checkout, after `record`, on the same folder."""

import io
import lzma
import sys
import zipfile
from pathlib import Path

import torch

import rope_kernels as rk
from tests.released.record import OPS

# An exported graph holds `call`. A decomposed one holds `write`, as do those in a compiler's cache.
FORMS = {"exported": lambda program: program, "decomposed": lambda program: program.run_decompositions()}


class Wrapper(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, arguments):
        return self.function(**arguments)


@rk.activation
def capped_gate(m, g, u, *, cap=5.0):
    return m.minimum(g, cap), u


def functions(x, positions, angles):
    """Each kind of one-call function, on views of one buffer."""
    y = x * 2
    q, k, v, gate = y.split(32, dim=1)
    cos, sin = angles[: len(x)].chunk(2, dim=1)
    rk.rotary_embedding(positions, q, k, 16, angles, True)
    rk.tail_rope(v, cos, sin, out=v, inverse=True)
    rk.fatrelu_and_mul(v, threshold=0.5, out=gate[:, 16:])
    heads = q.unflatten(1, (2, 16))
    rotated = rk.apply_rotary_pos_emb(heads[None], heads[None, :, :1], angles[None, :6], angles[None, :6], 2)
    codes, scales = rk.relu_squared(y, quantize=rk.FP8(128))
    vision = rk.vision_rope(heads, heads, torch.complex(cos, sin))
    return y, *rotated, *vision, capped_gate(y, cap=3.0), codes.view(torch.uint8), scales


def function_arguments():
    x, angles = (torch.arange(768.0).view(6, 128) % 7 - 3).bfloat16(), torch.arange(128.0).view(8, 16) % 5 / 4
    return {"x": x, "positions": torch.arange(6).flip(0), "angles": angles}


def patched_mlp():
    """With weights for which every order of a sum is exact."""
    from transformers import Qwen3Config, Qwen3Model

    from rope_kernels.integrations.transformers import patch

    config = Qwen3Config(num_hidden_layers=1, hidden_size=16, intermediate_size=8, vocab_size=8, head_dim=8)
    model = Qwen3Model(config).bfloat16().eval().requires_grad_(False)
    mlp = model.layers[0].mlp
    for index, weight in enumerate(mlp.parameters()):
        weight.copy_(torch.eye(*weight.shape).roll(index, 1))
    patch(model, projections=True)
    return mlp


def other_calls():
    """Those that are not an op's `execute`."""
    arguments = function_arguments()
    return {"functions": (functions, arguments), "patch": (patched_mlp(), {"x": arguments["x"][:, :16].clone()})}


@torch.no_grad()
def main(folder):
    calls = other_calls()
    for name, entry in torch.load(folder / "pickles.pt")["ops"].items():
        calls[name] = OPS[name].construct().prepare("cpu").execute, entry["arguments"]
    # Stored and then compressed as a whole, since the graphs are much alike.
    files = io.BytesIO()
    with zipfile.ZipFile(files, "w") as archive:
        for name, (function, arguments) in calls.items():
            for form, convert in FORMS.items():
                program = convert(torch.export.export(Wrapper(function), (arguments,)))
                program.example_inputs = None
                for node in program.graph.nodes:
                    node.meta.pop("stack_trace", None)  # it holds paths
                saved = io.BytesIO()
                torch.export.save(program, saved)
                archive.writestr(f"{name}-{form}", saved.getvalue())
    (folder / "graphs.zip.xz").write_bytes(lzma.compress(files.getvalue()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
