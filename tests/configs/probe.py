"""Runs a transformers model's own code, at full size and with no weights, and records what reaches its attention.

Every projection is replaced by a ramp that is the same for each token, so Q and K differ between tokens only by the
rotation. A layer stops when its attention is reached, and hands its input on.
"""

import contextlib
import functools
import importlib
import inspect
import math
import re
from dataclasses import dataclass
from unittest import mock

import torch
import transformers
from torch.overrides import TorchFunctionMode
from transformers.initialization import no_init_weights

STEP = 2.0**-22  # Of a ramp. Its values are small enough for a norm's eps to matter.
POSITIONS = torch.tensor([0, 1, 2, 7, 30, 127])
MROPE_POSITIONS = torch.stack([POSITIONS, POSITIONS[[0, 4, 5, 1, 2, 3]], POSITIONS[[0, 3, 1, 4, 5, 2]]])
ATTENTION_CLASS = re.compile(r"Attention|Attn|MLA")
NOT_ATTENTION = re.compile(r"linear|mamba|conv|recurrent")
COUNTS_ITS_OWN_POSITIONS = {"csm_depth_decoder_model"}  # It takes position_ids and replaces them.


class ProbeError(Exception):
    """The model's code cannot be run in this way."""


@dataclass
class Sighting:
    """One attention call. Tensors are `[T, H, D]`, and the raw ones come from a run without the norms."""

    layer_type: str | None
    positions: torch.Tensor
    qkv: tuple
    raw_qkv: tuple
    q_norm_widths: list[int]  # Of the weighted norms that are not K's alone.
    row: torch.Tensor | None  # In MLA, [T, ·] as it is projected.
    latent: torch.Tensor | None  # What K and V are expanded from.


def norm_weight(shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)) + 0.5


def modeling_code(config):
    try:
        return importlib.import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
    except ImportError as error:
        if type(config) not in transformers.MODEL_MAPPING:
            raise ProbeError(repr(error)) from error
        return inspect.getmodule(transformers.MODEL_MAPPING[type(config)])  # It runs on another type's code.


def probe(config):
    """Return a sighting for each kind of layer in the model of this text config."""
    code, failures = modeling_code(config), []
    for model_class in _model_classes(code, config):
        try:
            return _Harness(code, model_class, config).sightings()
        except Exception as error:  # Model code fails in any way, and the next class may do.
            failures.append(f"{model_class.__name__}: {error!r:.400}")
    raise ProbeError("; ".join(failures) or "no model class takes this config")


def _model_classes(code, config):
    def takes_config(cls):
        annotation = getattr(inspect.signature(cls.__init__).parameters.get("config"), "annotation", None)
        return annotation is type(config) or cls.config_class is type(config)

    classes = [
        cls
        for cls in vars(code).values()
        if inspect.isclass(cls) and issubclass(cls, transformers.PreTrainedModel) and cls.__module__ == code.__name__
    ]
    classes = [cls for cls in classes if cls.forward is not torch.nn.Module.forward and takes_config(cls)]
    if not classes and type(config) in transformers.MODEL_MAPPING:
        return [transformers.MODEL_MAPPING[type(config)]]
    return sorted(classes, key=lambda cls: ("For" in cls.__name__, "Decoder" not in cls.__name__))[:3]


class _NoStorage(TorchFunctionMode):
    """Puts large weights on the meta device, and leaves tables such as inv_freq real."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.empty, torch.zeros, torch.ones, torch.randn, torch.rand) and args:
            shape = args if isinstance(args[0], int) else args[0]
            if len(shape) > 1 and math.prod(shape) > 2**16:
                kwargs = kwargs | {"device": "meta"}
            elif func is torch.empty:
                func = torch.zeros
        return func(*args, **kwargs)


class _Reached(BaseException):
    """Carries Q, K and V out of a layer."""


class _FirstProduct(TorchFunctionMode):
    """For older models, which have no attention function to replace."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("matmul", "__matmul__") and args[0].dim() == args[1].dim() == 4:
            raise _Reached(args[0], args[1].mT, None)
        if func is torch.baddbmm:
            raise _Reached(args[1][None], args[2].mT[None], None)
        return func(*args, **(kwargs or {}))


def _stop(module, query, key, value, *args, **kwargs):
    raise _Reached(query, key, value)


def _ramp(x, weight, bias=None):
    return ((torch.arange(len(weight)) + 1024) * STEP).repeat(*x.shape[:-1], 1)


def _attentions(module):
    return [child for child in module.modules() if ATTENTION_CLASS.search(type(child).__name__)]


def _norms(layer):
    inside = {child for attention in _attentions(layer) for child in attention.modules()}
    return [child for child in inside if "Norm" in type(child).__name__]


def _fill_in(module):
    """Give a module's own parameters and buffers values, without memory."""
    for tensors in (module._parameters, module._buffers):
        for name, tensor in tensors.items():
            if tensor is not None and tensor.is_meta:
                tensors[name] = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
    if isinstance(module, torch.nn.Linear):
        module.forward = functools.partial(_ramp, weight=module.weight)
    elif isinstance(module, torch.nn.Embedding) and "Sinusoidal" not in type(module).__name__:
        module.forward = lambda ids, *args, **kwargs: torch.ones(*ids.shape, module.embedding_dim)


class _Harness:
    def __init__(self, code, model_class, config):
        self.code, self.config = code, config
        config._attn_implementation = "eager"
        if (getattr(config, "pad_token_id", None) or 0) >= (getattr(config, "vocab_size", None) or math.inf):
            config.pad_token_id = 0
        with _NoStorage(), no_init_weights(), mock.patch.object(transformers.PreTrainedModel, "post_init"):
            self.model = model_class(config).eval()
        for module in self.model.modules():
            _fill_in(module)
        stacks = [m for m in self.model.modules() if isinstance(m, torch.nn.ModuleList) and _attentions(m)]
        self.layers = list(getattr(self.model, "layers", None) or stacks[0])
        self.hidden = torch.ones(1, len(POSITIONS), config.hidden_size)
        self.layer_types = list(getattr(config, "layer_types", None) or [None] * len(self.layers))
        self.chosen = self._one_of_each_kind()
        self.norms = {index: _norms(self.layers[index]) for index in self.chosen}
        for norms in self.norms.values():
            for norm in norms:
                for name, weight in norm._parameters.items():
                    norm._parameters[name] = None if weight is None else norm_weight(weight.shape)
        self.rows, self.latents = {}, {}
        for index in self.chosen:
            self._watch_latent(index)

    def _watch_latent(self, index):
        def keep(store, x):
            store[index] = x.reshape(-1, x.shape[-1])

        for name, child in _attentions(self.layers[index])[0].named_children():
            if name in ("kv_a_proj_with_mqa", "kv_proj"):
                child.register_forward_hook(lambda module, args, output: keep(self.rows, output))
            elif name == "kv_b_proj":
                child.register_forward_pre_hook(lambda module, args: keep(self.latents, args[0]))

    def _one_of_each_kind(self):
        """The first layers, where a pattern shows, and any later one whose attention has other settings."""
        kinds = {}
        for index, layer in enumerate(self.layers):
            attentions = _attentions(layer)
            if (
                attentions
                and "Cross" not in type(attentions[0]).__name__
                and not NOT_ATTENTION.search(self.layer_types[index] or "")
            ):
                settings = [(k, v) for k, v in vars(attentions[0]).items() if isinstance(v, int) and "idx" not in k]
                kinds.setdefault((min(index, 4), self.layer_types[index], *settings), index)
        if not kinds:
            raise ProbeError("no layer has attention")
        return list(kinds.values())

    def sightings(self):
        failures = []
        for positions, run in self._ways_to_run():
            try:
                normed = run()
            except Exception as error:
                failures.append(repr(error))
                continue
            mla = {index: (self.rows.get(index), self.latents.get(index)) for index in self.chosen}
            with contextlib.ExitStack() as stack:
                for norm in {norm for norms in self.norms.values() for norm in norms}:
                    stack.enter_context(norm.register_forward_hook(lambda module, args, output: args[0]))
                raw = run()
            return [
                Sighting(
                    self.layer_types[index],
                    positions,
                    normed[index],
                    raw[index],
                    self._q_norm_widths(index),
                    *mla[index],
                )
                for index in self.chosen
            ]
        raise ProbeError(" / ".join(dict.fromkeys(failures)))

    def _q_norm_widths(self, index):
        named = self.layers[index].named_modules()
        norms = [norm for name, norm in named if norm in self.norms[index] and not re.search(r"\.k[^.]*$", name)]
        return [weight.numel() for norm in norms for weight in norm.parameters(recurse=False)]

    def _ways_to_run(self):
        """The whole model, which decides what each layer gets. For one that takes no tokens, its attention alone."""
        parameters = inspect.signature(self.model.forward).parameters
        has_axes = any(hasattr(module, "mrope_section") for module in self.model.modules())
        positions = MROPE_POSITIONS if has_axes else POSITIONS
        common = {"position_ids": positions.unsqueeze(-2), "use_cache": False}
        common = {name: value for name, value in common.items() if name in parameters}
        if self.config.model_type in COUNTS_ITS_OWN_POSITIONS:
            del common["position_ids"]
        tokens = {"input_ids": torch.ones(1, len(POSITIONS), dtype=torch.long), "inputs_embeds": self.hidden}
        for name in filter(parameters.__contains__, tokens):
            for extra_results in (0, 1):
                run = functools.partial(self._run_model, {name: tokens[name], **common}, extra_results)
                yield positions if "position_ids" in common else torch.arange(len(POSITIONS)), run
        yield positions, lambda: {index: self._run_attention(index, positions.unsqueeze(-2)) for index in self.chosen}

    def _run_model(self, inputs, extra_results):
        seen = {}

        def stand_in(index, *args, **kwargs):
            if index in self.chosen and index not in seen:
                seen[index] = self._until_attention(
                    type(self.layers[index]).forward, self.layers[index], *args, **kwargs
                )
            if len(seen) == len(self.chosen):
                raise _Reached
            hidden = args[0] if args else kwargs["hidden_states"]
            return (hidden, None) if extra_results else hidden

        for index, layer in enumerate(self.layers):
            layer.forward = functools.partial(stand_in, index)
        with torch.no_grad(), contextlib.suppress(_Reached):
            self.model(**inputs)
        if len(seen) < len(self.chosen):
            raise ProbeError("not every layer ran")
        return seen

    def _run_attention(self, index, position_ids):
        attention = _attentions(self.layers[index])[0]
        parameters = inspect.signature(attention.forward).parameters
        inputs = {"position_ids": position_ids, "attention_mask": None}
        if "position_embeddings" in parameters:
            rotary = next(module for module in self.model.modules() if "Rotary" in type(module).__name__)
            by_layer = [self.layer_types[index]] if "layer_type" in inspect.signature(rotary.forward).parameters else []
            inputs["position_embeddings"] = rotary(self.hidden, position_ids, *by_layer)
        inputs = {name: value for name, value in inputs.items() if name in parameters}
        return self._until_attention(attention, self.hidden, **inputs)

    def _until_attention(self, function, /, *args, **kwargs):
        # An imitation of the cache's number format is neither the rotation nor the norm.
        patches = {name: lambda x: x for name in vars(self.code) if name.endswith("fake_quantize")}
        watch = _FirstProduct()
        if hasattr(self.code, "eager_attention_forward"):
            patches["eager_attention_forward"], watch = _stop, contextlib.nullcontext()
        ramps = mock.patch.object(torch.nn.functional, "linear", _ramp)
        try:
            with torch.no_grad(), watch, ramps, mock.patch.dict(vars(self.code), patches):
                function(*args, **kwargs)
        except _Reached as reached:
            # Some models append compressed keys after the tokens'.
            return tuple(None if x is None else x[0].transpose(0, 1)[: len(POSITIONS)] for x in reached.args)
        raise ProbeError("a layer calls no attention")
