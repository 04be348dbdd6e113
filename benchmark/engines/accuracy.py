"""The prompts whose logits are compared, the FP32 model that gives the right ones, and the verdict."""

import random
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from benchmark.engines.models import Model, seeded

# A row for each sequence and step, in the order of `batches`.
Logits = NDArray[np.float32]

# The lengths of the prompts that run together: within a projection's limit, padded to a graph's size, and past it.
BATCHES = [[7], [53], [1, 5, 16, 33, 100, 257, 700], list(range(4, 27)), list(range(3, 43))]
STEPS = 5
COLUMNS = list(range(10, 138))
# Of the engine's own error. A worst row is one sample, so it varies more.
MEAN_MARGIN, WORST_MARGIN = 1.1, 1.5


def tokens(length: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(10, 1000), k=length)


def batches() -> list[list[tuple[list[int], int]]]:
    """Each prompt with the token that it is made to go on with, so that no engine's choice matters."""
    return [[(tokens(length, length), 200 + length) for length in lengths] for lengths in BATCHES]


@torch.inference_mode()
def fp32_logits(model: Model, device: str) -> Logits:
    """By transformers' code, which holds one module's weights at a time."""
    network = model.skeleton()
    names = {weight: name for name, weight in network.named_parameters()}
    for module in network.modules():
        if list(module.buffers(recurse=False)):
            network._init_weights(module.to_empty(device=device, recurse=False))
        if own := {key: (names[weight], weight) for key, weight in module.named_parameters(recurse=False)}:
            _fill_while_it_runs(module, own, device)
    rows = []
    for batch in batches():
        sequences = [torch.tensor(prompt + [forced] * (STEPS - 1)) for prompt, forced in batch]
        padded = nn.utils.rnn.pad_sequence(sequences, batch_first=True).to(device)
        with network.get_output_embeddings().register_forward_pre_hook(partial(_last_steps, sequences)):
            rows.append(network(padded, use_cache=False).logits[..., COLUMNS].flatten(0, 1))
    result: Logits = torch.cat(rows).cpu().numpy()
    return result


def _last_steps(sequences: list[Tensor], head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """The head gets these alone, since every token's logits would take gigabytes."""
    return torch.stack([each[: len(sequence)][-STEPS:] for each, sequence in zip(*inputs, sequences, strict=True)])


def _fill_while_it_runs(module: nn.Module, own: dict[str, tuple[str, Any]], device: str) -> None:
    def fill(*_: Any) -> None:
        for key, (name, weight) in own.items():
            setattr(module, key, nn.Parameter(seeded(name, weight.shape, device).float(), requires_grad=False))

    def empty(*_: Any) -> None:
        for key, (_, weight) in own.items():  # type: ignore[assignment]
            setattr(module, key, weight)

    module.register_forward_pre_hook(fill)
    module.register_forward_hook(empty)


def plant_fault(network: nn.Module, model: Model) -> None:
    """Make the first layer's K as if the halves of each head had been swapped, in the engine's own weight."""
    weight = next(weight.data for name, weight in network.named_parameters() if name.endswith("qkv_proj.weight"))
    rows = (weight if weight.stride(1) == 1 else weight.T).view(torch.uint8)  # FP8 weights are held transposed
    (heads, kv_heads), head_dim = model.heads(), model.head_dim()
    halves = rows[heads * head_dim : (heads + kv_heads) * head_dim].unflatten(0, (kv_heads, 2, -1))
    halves.copy_(halves.flip(1))


def distance(found: Logits, wanted: Logits) -> list[float]:
    """The mean and the worst row's, relative to the row's spread. A constant added to a row changes nothing."""
    found, wanted = (rows - rows.mean(axis=1, keepdims=True) for rows in (found, wanted))
    by_row = np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    return [float(f"{figure:.3g}") for figure in (by_row.mean(), by_row.max())]


def judge(exact: Logits, off: Logits, control: Logits, on: Logits, faulty: Logits) -> dict[str, Any]:
    """`control` is the engine without the plugin in its other mode, and `faulty` is `on` with a planted fault."""
    runs = {"off": off, "control": control, "on": on, "faulty": faulty}
    errors = {name: distance(logits, exact) for name, logits in runs.items()}
    limits = np.maximum(errors["off"], errors["control"]) * [MEAN_MARGIN, WORST_MARGIN]
    return {
        "from_fp32": errors,
        "from_off": {name: distance(runs[name], off) for name in ("control", "on")},
        "passes": bool((errors["on"] <= limits).all()),
        "finds_the_fault": not (errors["faulty"] <= limits).all(),
    }
