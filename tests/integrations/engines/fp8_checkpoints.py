"""FP8 weights in each form in which checkpoints have them."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.integrations.engines import formulas, models

_FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}
_BY_CHANNEL = {
    "targets": ["Linear"],
    "weights": {**_FLOAT8, "strategy": "channel", "dynamic": False},
    "input_activations": {**_FLOAT8, "strategy": "token", "dynamic": True},
}
CONFIGS = {
    "tensor": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    "static": {"quant_method": "fp8", "activation_scheme": "static"},
    "block": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "channel": {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": _BY_CHANNEL},
    },
}


def stored(form, weight):
    """A linear layer's tensors by name, and the values that they stand for. No two scales of a weight are alike."""
    rows, columns = weight.shape
    shape = {"block": (rows // 128, columns // 128), "channel": (rows, 1)}.get(form, (1, 1))
    # Layers that an engine stacks have one scale, or it would quantize them again.
    scale = torch.full(shape, 2**-10, dtype=torch.float32)
    if shape != (1, 1):
        scale *= 1 + torch.rand(shape, generator=torch.Generator().manual_seed(rows), dtype=torch.float32)
    codes = (weight / formulas.dequantize(torch.ones_like(weight), scale)).clamp(-448, 448).to(torch.float8_e4m3fn)
    tensors = {"weight": codes, "weight_scale_inv" if form == "block" else "weight_scale": scale}
    if form in ("tensor", "static"):
        tensors["weight_scale"] = scale.reshape(())
    if form == "static":
        tensors["input_scale"] = torch.tensor(0.07, dtype=torch.float32)
    return tensors, formulas.dequantize(codes, scale)


def fill(layer, form):
    """Random values for a layer that an engine has made for that form. They are the same every time."""
    torch.manual_seed(0)
    for part in layer.modules():
        weight = part._parameters.get("weight")
        if weight is not None and weight.dtype == torch.float8_e4m3fn:
            values = torch.randn(weight.shape, dtype=torch.float32) * weight.shape[1] ** -0.5
            for key, tensor in stored(form, values)[0].items():
                getattr(part, key).data.copy_(tensor)
        else:
            for each in part.parameters(recurse=False):
                models.draw(each)
    return layer


def save_tiny(folder, form, model_type="qwen3", **settings):
    """Save a tiny model in that form, and return it in FP32."""
    exact = models.save_tiny(folder, model_type, intermediate_size=256, **settings).float()
    tensors = load_file(folder / "model.safetensors")
    for name, layer in exact.named_modules():
        if name.endswith("_proj"):
            own, values = stored(form, layer.weight.data)
            tensors |= {f"{name}.{key}": tensor for key, tensor in own.items()}
            layer.weight.data = values.float()
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": CONFIGS[form]}))
    return exact
