"""The models: their configs, and weights that every process can make for itself."""

import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


def _dense(kind: str, layers: int, hidden: int, mlp: int, heads: int, kv_heads: int, **more: Any) -> dict[str, Any]:
    return {
        "model_type": kind.lower(), "architectures": [f"{kind}ForCausalLM"], "num_hidden_layers": layers,
        "hidden_size": hidden, "intermediate_size": mlp, "num_attention_heads": heads, "num_key_value_heads": kv_heads,
        "head_dim": 128, "max_position_embeddings": 16384, "tie_word_embeddings": False, **more,
    }  # fmt: skip


_QWEN = {"vocab_size": 151936, "rms_norm_eps": 1e-6, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
_LLAMA_SCALING = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA: dict[str, Any] = {
    "vocab_size": 128256,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 5e5,
        "original_max_position_embeddings": 8192,
        **_LLAMA_SCALING,
    },
}
_PHI = {"vocab_size": 100352, "rope_parameters": {"rope_type": "default", "rope_theta": 2.5e5}}
_EXPERTS: dict[str, Any] = {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
MODELS = {
    "Qwen3-8B": _dense("Qwen3", 36, 4096, 12288, 32, 8, **_QWEN),
    "Qwen3-0.6B": _dense("Qwen3", 28, 1024, 3072, 16, 8, **_QWEN, tie_word_embeddings=True),
    "Llama-3.1-8B": _dense("Llama", 32, 4096, 14336, 32, 8, **_LLAMA),
    # The plugins' token limits were set without these. The first has biases.
    "Qwen2.5-7B": _dense("Qwen2", 28, 3584, 18944, 28, 4, **_QWEN),
    "Llama-3.2-3B": _dense("Llama", 28, 3072, 8192, 24, 8, **_LLAMA, tie_word_embeddings=True),
    "Phi-4": _dense("Phi3", 40, 5120, 17920, 40, 10, **_PHI, original_max_position_embeddings=16384),
    "Qwen3-14B": _dense("Qwen3", 40, 5120, 17408, 40, 8, **_QWEN),
    "Qwen3-30B-A3B": _dense("Qwen3Moe", 48, 2048, 6144, 32, 4, **_QWEN, **_EXPERTS) | {"model_type": "qwen3_moe"},
}
# For a router that is sure of itself. With flat scores, a last bit that swaps an expert would swamp every other error.
ROUTER_GAIN = 4
# As the engine quantizes them by default, or in blocks.
FP8_WEIGHTS = ("fp8", "block8")
OPTIONS = (
    "layers=N, fp8 or block8 for FP8 weights, kv8 for an FP8 cache, and noise to leave the plugin off on both sides"
)


@dataclass(frozen=True)
class Model:
    label: str
    config: dict[str, Any]
    fp8_weights: str | None = None
    fp8_cache: bool = False
    against_itself: bool = False

    @classmethod
    def parse(cls, text: str) -> "Model":
        """A name or the path of a config.json, and then options, with commas between them."""
        name, *options = text.split(",")
        if name not in MODELS and not Path(name).is_file():
            raise ValueError(f"a model is a config.json or one of {', '.join(MODELS)}, got {name!r}")
        config = dict(MODELS.get(name) or json.loads(Path(name).read_bytes()))
        if "quantization_config" in config or "num_hidden_layers" not in config:
            raise ValueError(f"{name} must be the config of an unquantized text model")
        for option in options:
            key, _, count = option.partition("=")
            if key == "layers" and count.isdigit() and 0 < int(count) <= config["num_hidden_layers"]:
                config["num_hidden_layers"] = int(count)
                if "layer_types" in config:
                    config["layer_types"] = config["layer_types"][: int(count)]
            elif option not in (*FP8_WEIGHTS, "kv8", "noise"):
                raise ValueError(f"a model's options are {OPTIONS}, got {option!r}")
        weights = next((option for option in options if option in FP8_WEIGHTS), None)
        return cls(text, config | {"dtype": "bfloat16"}, weights, "kv8" in options, "noise" in options)

    def save_config(self, folder: Path) -> str:
        (folder / "config.json").write_text(json.dumps(self.config), encoding="utf-8")
        return str(folder)

    def skeleton(self) -> Any:
        """transformers' model, with no memory behind its weights."""
        from transformers import AutoConfig, AutoModelForCausalLM

        with torch.device("meta"):
            config = AutoConfig.for_model(**self.config)
            # Its other ways to run experts may not take FP32.
            options = {"dtype": torch.float32} | (
                {"experts_implementation": "eager"} if "num_experts" in self.config else {}
            )
            return AutoModelForCausalLM.from_config(config, **options).eval()  # type: ignore[no-untyped-call]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(weight.shape) for name, weight in self.skeleton().named_parameters()}

    def head_dim(self) -> int:
        return int(self.config.get("head_dim") or self.config["hidden_size"] // self.config["num_attention_heads"])

    def heads(self) -> tuple[int, int]:
        """Of Q, and of K."""
        heads = self.config["num_attention_heads"]
        return heads, self.config.get("num_key_value_heads") or heads

    def cache_bytes(self, tokens: int) -> int:
        values: int = 2 * tokens * self.config["num_hidden_layers"] * self.heads()[1] * self.head_dim()
        return values * (1 if self.fp8_cache else 2)

    def weight_bytes(self) -> int:
        shapes = self.shapes().items()
        return sum(prod(shape) * (1 if self.fp8_weights and "layers" in name else 2) for name, shape in shapes)


def seeded(name: str, shape: tuple[int, ...], device: torch.device | str) -> Tensor:
    """At a trained model's scale. With an engine's own dummy weights, a wrong norm or rotation would not show."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    weight = torch.empty(shape, dtype=torch.bfloat16, device=device)
    if len(shape) > 1:
        gain = ROUTER_GAIN if name.endswith("mlp.gate.weight") else 1
        return weight.normal_(0, gain * shape[-1] ** -0.5, generator=generator)
    if name.endswith("bias"):
        return weight.normal_(0, 0.25, generator=generator)
    return weight.uniform_(0.5, 1.5, generator=generator)


def checkpoint(shapes: dict[str, tuple[int, ...]], device: torch.device | str) -> Iterator[tuple[str, Tensor]]:
    return ((name, seeded(name, shape, device)) for name, shape in shapes.items())
