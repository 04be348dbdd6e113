"""Inputs and comparisons for the checks that come before a swap."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rope_kernels.integrations.guards import is_intercepted, is_plain

BATCH, TOKENS = 2, 5
CPU = torch.device("cpu")


class LeftAlone(Exception):
    """Raised for a module that keeps its own code. The message says why."""


@contextmanager
def probing(module: nn.Module) -> Iterator[None]:
    """Run the block as plain inference, and turn each error in it into a reason to leave the module alone."""
    modes = [(part, part.training) for part in module.modules()]
    device_type = device_of(module).type
    try:
        if "forward" in vars(module):
            raise LeftAlone("another library has replaced its forward")
        if is_intercepted():
            raise LeftAlone("patch was called under a torch mode or transform, where no kernel runs")
        if device_type not in ("cpu", "cuda"):
            raise LeftAlone(f"its weights are on the {device_type} device")
        module.eval()
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(device_type, enabled=False):
            yield
    except LeftAlone:
        raise
    except Exception as error:
        raise LeftAlone(f"its check raised {error!r}") from error
    finally:
        for part, training in modes:
            part.training = training


def device_of(module: nn.Module) -> torch.device:
    return next((x.device for x in (*module.parameters(), *module.buffers())), CPU)


def is_dense(x: Any, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `x` is a plain, contiguous tensor of this device and dtype."""
    is_strided = is_plain(x) and x.layout == torch.strided and not x.is_nested
    return is_strided and x.device == device and x.dtype == dtype and x.is_contiguous()


def noise(*shape: int, seed: int = 0) -> Tensor:
    """Normal FP32 values on the CPU, drawn without moving the program's own generators."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device=CPU)


def hidden_states(module: nn.Module, dtype: torch.dtype) -> Tensor:
    """An input as wide as the module's config says, or else as its first linear layer's."""
    widths = [width for part in module.modules() if isinstance(width := getattr(part, "in_features", None), int)]
    if not widths:
        raise LeftAlone("it has no linear layer to give the width of its input")
    stated = getattr(getattr(module, "config", None), "hidden_size", 0)
    return noise(BATCH, TOKENS, stated if stated in widths else widths[0]).to(device_of(module), dtype)


def same_formula(ours: Tensor, stock: Tensor) -> bool:
    """Whether two FP32 results agree, element by element."""
    return (ours.shape, ours.dtype) == (stock.shape, stock.dtype) and torch.allclose(ours, stock, 2e-5, 5e-6)


def require_same_results(ours: list[Tensor], stock: list[Tensor], dtype: torch.dtype) -> None:
    """Raise unless the results agree in the model's dtype, where stock code rounds at each step and a kernel once."""
    # The floor is for FP32 projections, which TF32 can round to 10 bits.
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-3)
    for got, wanted in zip(ours, stock, strict=True):
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            raise LeftAlone(f"the swap gave {got.dtype} {list(got.shape)} for {wanted.dtype} {list(wanted.shape)}")
        error, size = (got.double() - wanted.double()).norm(), wanted.double().norm()
        if not error <= tolerance * size:
            raise LeftAlone(f"the swap's results differ from its own by {error / size:.2g} of their size")
