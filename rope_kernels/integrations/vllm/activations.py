"""The kernels behind vLLM's activation layers, which its MoE experts also call."""

from torch import Tensor

from rope_kernels.integrations.engines.calls import activate
from rope_kernels.integrations.engines.hooks import Hook, HookSet, Swap

SWIGLUSTEP = "vllm.model_executor.layers.activation.swiglustep_and_mul_triton"


def _kernel(name: str, output: str, *parameters: str, rounds: bool = False) -> tuple[str, Hook]:
    """An op's schema and its hook. `rounds` says that vLLM rounds the activated gate before the multiply."""
    split = [parameter.partition("=") for parameter in parameters]
    names = [key for key, _, _ in split]
    defaults = {key: float(value) for key, _, value in split if value}

    def activation(out: Tensor, x: Tensor, *values: float) -> None:
        # The dispatcher drops trailing values that equal their defaults.
        activate(name, x, out, round_activation=rounds, **defaults | dict(zip(names, values, strict=False)))

    activation.__name__ = name
    arguments = ", ".join([f"Tensor! {output}", "Tensor input", *(f"float {parameter}" for parameter in parameters)])
    return f"_C::{name}({arguments}) -> ()", Swap(activation)


def swiglustep_and_mul(output: Tensor, input: Tensor, limit: float = 7.0) -> None:
    activate("swiglustep_and_mul", input, output, limit=limit)


KERNELS = [
    _kernel("silu_and_mul", "result", rounds=True),
    _kernel("mul_and_silu", "out", rounds=True),
    _kernel("gelu_and_mul", "out", rounds=True),
    _kernel("gelu_tanh_and_mul", "out", rounds=True),
    _kernel("silu_and_mul_with_clamp", "result", "limit", "alpha=1.0", "beta=0.0", rounds=True),
    _kernel("fatrelu_and_mul", "out", "threshold"),
    _kernel("swigluoai_and_mul", "out", "alpha=1.702", "limit=7.0"),
    _kernel("situ_and_mul", "out", "beta=1.0", "linear_beta=-1.0"),
    *(_kernel(name, "out") for name in ("gelu_new", "gelu_fast", "gelu_quick", "relu_squared")),
]

HOOKS = HookSet({**dict(KERNELS), SWIGLUSTEP: Swap(swiglustep_and_mul)})
