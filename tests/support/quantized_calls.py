"""Calls that quantize or are masked. Each must equal its plain op, followed by the oracle's quantizer."""

import math

import torch

import rope_kernels as rk
from tests.support import oracle
from tests.support import quantized_oracle as formats
from tests.support.calls import Call, RotaryCall
from tests.support.memory import assert_same_bits, bits, guarded


def varied_groups(tensor):
    """Runs of 32 values of very different sizes, among them zeros and denormals, with a few NaNs and infinities."""
    device, width, tiny = tensor.device, tensor.shape[-1], torch.finfo(tensor.dtype).tiny
    sizes = torch.tensor([1.0] * 4 + [0.0, tiny / 4, 1e-4, 0.03, 8.0, 60.0], device=device)
    runs = torch.randint(len(sizes), (*tensor.shape[:-1], math.ceil(width / 32)), device=device)
    # Some whole rows are alike too, so that long groups get every size.
    runs = torch.where(torch.randint_like(runs[..., :1], 3) == 0, runs[..., :1], runs)
    values = torch.randn(tensor.shape, device=device) * sizes[runs].repeat_interleave(32, -1)[..., :width]
    chance = torch.rand(tensor.shape, device=device) * max(width, 256)
    for place, special in enumerate((math.nan, math.inf, -math.inf), start=1):
        values.masked_fill_((chance < 0.08 * place) & (chance >= 0.08 * (place - 1)), special)
    tensor.copy_(values)


class Quantizing(Call):
    """What the two ops' calls share."""

    def prepare_plain(self):
        self.format = self.options.get("quantize")
        plain = {
            name: value
            for name, value in self.options.items()
            if name not in ("quantize", "masked", "round_trip", "out_groups")
        }
        self.plain = type(self.op)(**plain).prepare(self.device, backend=self.op.backend)

    def code_form(self, width):
        if self.format is None or self.options.get("round_trip"):
            return width, self.dtype
        return (width // 2, torch.uint8) if formats.is_fp4(self.format) else (width, torch.float8_e4m3fn)

    def allocate_scales(self, experts, rows, width):
        if isinstance(self.format, rk.StaticFP8 | rk.NVFP4):
            self.arguments["scale"] = guarded(experts or (1,), torch.float32, self.device)
        if self.format is None or isinstance(self.format, rk.StaticFP8) or self.options.get("round_trip"):
            return
        (height, columns), dtype = formats.scales_form(self.format, rows, width)
        gap = 0 if self.format.layout == "tiled" else 3 * bool(self.layout.gap)
        strides = (1, height + gap) if self.format.layout in ("columns", "packed") else (columns + gap, 1)
        expert_stride = (height + gap) * (columns + gap) + 16 * bool(self.layout.gap)
        shape, strides = (*experts, height, columns), (*[expert_stride] * len(experts), *strides)
        self.arguments["scales_out"] = guarded(shape, dtype, self.device, strides, offset=gap)
        self.outputs.append(self.arguments["scales_out"])

    def refresh_scale(self):
        if "scale" in self.arguments:
            self.arguments["scale"].uniform_(-9, 1).exp_()

    def compare_rows(self, y, out, scales, scales_before, scale):
        if self.format is None:
            return assert_same_bits(out, y)
        expected = formats.quantize(self.format, y, scale)
        if self.options.get("round_trip"):
            return assert_same_bits(out, expected.values.to(self.dtype))
        if scales is not None:
            wanted = formats.laid_out(self.format, expected.scales, scales_before, not self.options.get("masked"))
            assert torch.equal(bits(scales), bits(wanted)), "the scales differ"
        return formats.assert_codes(self.format, out, expected)


class QuantizedActivationCall(Quantizing):
    """Masked, each of `experts` has room for `tokens` rows."""

    experts = 5

    def allocate(self):
        self.prepare_plain()
        self.width, gated = self.options["width"], self.options["name"] not in oracle.PLAIN
        experts = (self.experts,) if self.options.get("masked") else ()
        code_width, code_dtype = self.code_form(self.width)
        self.outputs = [self.strided(*experts, self.tokens, code_width, dtype=code_dtype, gaps=2)]
        self.arguments = {"x": self.strided(*experts, self.tokens, self.width * (1 + gated)), "out": self.outputs[0]}
        self.allocate_scales(experts, self.tokens, self.width)
        if experts:
            self.arguments["counts"] = self.indices(*experts)

    def refresh(self):
        varied_groups(self.arguments["x"])
        self.refresh_scale()
        if "counts" in self.arguments:
            counts = self.arguments["counts"]
            far = [2**32 + 1, 1 - 2**32] if counts.dtype is torch.int64 else [2**31 - 1, -(2**31)]
            edges = torch.tensor([0, 1, self.tokens, self.tokens + 1, -1, *far], dtype=counts.dtype, device=self.device)
            unusual = edges[torch.randint_like(counts, len(edges))]
            counts.random_(self.tokens + 1).copy_(torch.where(torch.randint_like(counts, 2) == 0, unusual, counts))
            counts[-1] = (self.tokens + 1) // 2

    def plain_result(self, x):
        y = x.new_empty(len(x), self.width)
        self.plain.execute(x, out=y)
        return y

    def compare(self, before):
        out, scales = self.arguments["out"], self.arguments.get("scales_out")
        if "counts" not in before:
            y = self.plain_result(before["x"])
            return self.compare_rows(y, out, scales, before.get("scales_out"), before.get("scale"))
        for expert, count in enumerate(before["counts"].clamp(0, self.tokens).tolist()):
            assert torch.equal(bits(out[expert, count:]), bits(before["out"][expert, count:])), "a dead row changed"
            scale = before["scale"].expand(self.experts)[expert] if "scale" in before else None
            own = (None, None) if scales is None else (scales[expert], before["scales_out"][expert])
            self.compare_rows(self.plain_result(before["x"][expert, :count]), out[expert, :count], *own, scale)
        return None


class QuantizedTailCall(Quantizing, RotaryCall):
    def allocate(self):
        self.prepare_plain()
        super().allocate()
        heads = self.options["num_heads"]
        if not self.options.get("round_trip"):
            (code_width, code_dtype), runs = self.code_form(self.head_dim), self.options.get("out_groups", heads)
            self.outputs[0] = self.arguments["out"] = self.heads(runs, 2, code_dtype, heads // runs * code_width)
        self.allocate_scales((), self.tokens, heads * self.head_dim)

    def refresh(self):
        super().refresh()
        varied_groups(self.arguments["x"])
        self.refresh_scale()

    def compare(self, before):
        y = torch.empty_like(before["x"], memory_format=torch.contiguous_format)
        angles = {name: before[name] for name in ("positions", "cos", "sin", "cos_sin") if name in before}
        self.plain.execute(before["x"], out=y, **angles)
        out, scales = self.arguments["out"], self.arguments.get("scales_out")
        self.compare_rows(y.flatten(1), out, scales, before.get("scales_out"), before.get("scale"))
