"""A model's rotary module, apply function and norms in transformers, called on their own."""

import functools
import importlib

import torch


class Oracle:
    """The pieces of transformers' model code for one layer type."""

    def __init__(self, config, layer_type):
        self.config = config.get_text_config()
        self.layer_type = layer_type
        self.code = importlib.import_module(type(self.config).__module__.replace(".configuration_", ".modeling_"))
        self.rotary = self.text_class("RotaryEmbedding")(self.config)

    def text_class(self, suffix):
        others = ("Vision", "ViT", "Audio", "DiT", "Talker", "Cross", "Linear", "Wav")
        names = [name for name in vars(self.code) if name.endswith(suffix) and not any(x in name for x in others)]
        return getattr(self.code, min(names, key=lambda name: ("Text" not in name, len(name))))

    def embeddings(self, positions):
        layer = {"layer_type": self.layer_type} if self.layer_type else {}
        return self.rotary(torch.zeros(1), positions.unsqueeze(-2), **layer)

    def table(self, positions, op):
        embeddings = self.embeddings(positions.expand(3, -1) if op.get("mrope_section") else positions)
        if isinstance(embeddings, torch.Tensor):
            return torch.cat([embeddings.real[0], embeddings.imag[0]], dim=-1)
        cos, sin = (values[0] for values in embeddings)
        if cos.shape[-1] == op["rotary_dim"]:  # Each angle is there twice, in the order that the model pairs in.
            once = slice(None, None, 2) if torch.equal(sin[:, ::2], sin[:, 1::2]) else slice(cos.shape[-1] // 2)
            cos, sin = cos[:, once], sin[:, once]
        return torch.cat([cos, sin], dim=-1)

    def rotate(self, x, positions):
        """Turn `[T, H, D]` as the model's attention does."""
        embeddings = self.embeddings(positions)
        heads_first = x.transpose(0, 1)[None]
        if isinstance(embeddings, torch.Tensor):
            if self.config.model_type == "llama4_text":
                return self.code.apply_rotary_emb(x[None], x[None], embeddings)[0][0]
            return self.code.apply_rotary_emb(heads_first, heads_first, embeddings)[0][0].transpose(0, 1)

        if hasattr(self.code, "apply_rotary_pos_emb_interleave"):
            # It writes all first members and then all second ones, which a dot product of Q and K does not notice.
            out = self.code.apply_rotary_pos_emb_interleave(heads_first, heads_first, *embeddings)[0]
            return torch.stack(out.chunk(2, dim=-1), dim=-1).flatten(-2)[0].transpose(0, 1)

        apply = self.code.apply_rotary_pos_emb
        # These models cut out the channels that turn before they call it.
        sliced = self.config.model_type in ("persimmon", "phi", "recurrent_gemma", "stablelm")
        width = embeddings[0].shape[-1] if sliced else x.shape[-1]
        turning, still = heads_first[..., :width], heads_first[..., width:]
        if self.config.model_type.startswith(("deepseek_v4", "gemma3n", "gemma4")):  # One tensor a call.
            out = apply(turning, *embeddings)
        else:
            out = apply(turning, turning, *embeddings)[0]
        return torch.cat([out, still], dim=-1)[0].transpose(0, 1)

    @functools.cached_property
    def attention(self):
        layer_types = getattr(self.config, "layer_types", None) or []
        index = layer_types.index(self.layer_type) if self.layer_type in layer_types else 0
        with torch.device("meta"):
            return self.text_class("Attention")(self.config, layer_idx=index)

    def norm(self, *names):
        """The attention's norm of one of these names, with random weights, or `None`."""
        module = next((getattr(self.attention, name) for name in names if hasattr(self.attention, name)), None)
        if module is not None:
            for weight in module.to_empty(device="cpu").requires_grad_(False).parameters():
                weight.uniform_(-1, 1)
        return module
