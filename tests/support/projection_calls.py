"""A call of a projection on inputs whose sums are exact, checked as the op that it ends in would be."""

import math

import torch

import rope_kernels as rk
from tests.support import quantized_oracle as formats
from tests.support.calls import Call, Geometry
from tests.support.memory import assert_same_bits, guarded

INPUTS = {rk.FusedRoPEForward: ("q", "k", "v"), rk.ActivationForward: ("x",)}


class Projection(Geometry):
    """Its option `then` is a `Geometry` too."""

    def construct(self):
        then = self.options.get("then")
        return self.kind(**self.options | {"then": then and then.construct()})


def projection(in_features, then, **options):
    """`then` is a geometry, or the output width of a plain GEMM."""
    given = {"out_features": then} if isinstance(then, int) else {"then": then}
    return Projection(rk.ProjectionForward, ProjectionCall, {"in_features": in_features, **given, **options})


class ProjectionCall(Call):
    def allocate(self):
        options, then = self.op.options, self.options.get("then")
        self.dtype, rows, columns = options["dtype"], options["out_features"], options["in_features"]
        self.weight_format, self.x_format = options["weight_format"], options["x_format"]
        x_dtype, weight_dtype = (torch.float8_e4m3fn if each else None for each in (self.x_format, self.weight_format))
        self.arguments = {
            "x": self.strided(self.tokens, columns, dtype=x_dtype),
            "weight": self.strided(rows, columns, gaps=2, dtype=weight_dtype),
        }
        if options["bias"]:
            self.arguments["bias"] = self.strided(rows)
        self.allocate_scales(rows, columns)
        self.has_weights = False
        # Codes are compared with those of the plain op, whose last bits differ between the backends.
        backend = self.op.backend if then and then.options.get("quantize") else "torch"
        self.then = then and then.call(
            self.tokens, self.device, self.layout, then.construct().prepare(self.device, backend=backend)
        )
        if self.then:
            self.inputs = [self.then.arguments[name] for name in INPUTS[then.kind]]
            self.arguments |= {
                name: each for name, each in self.then.arguments.items() if name not in INPUTS[then.kind]
            }
            self.outputs = self.then.outputs
        else:
            self.outputs = [self.arguments.setdefault("out", self.strided(self.tokens, rows, gaps=3))]

    def allocate_scales(self, rows, columns):
        blocks = math.ceil(rows / 128), math.ceil(columns / 128)
        if shape := {"fp8_tensor": (1,), "fp8_channel": (rows, 1), "fp8_block": blocks}.get(self.weight_format):
            self.arguments["weight_scale"] = self.strided(*shape, dtype=torch.float32)
        if isinstance(self.x_format, rk.StaticFP8):
            self.arguments["x_scale"] = guarded((1,), torch.float32, self.device)
        elif self.x_format:
            (height, width), dtype = formats.scales_form(self.x_format, self.tokens, columns)
            strides = (1, height + 1) if self.x_format.layout in ("columns", "packed") else None
            self.arguments["x_scale"] = guarded((height, width), dtype, self.device, strides)

    def refresh(self):
        """Small integers times powers of two. Constant weights are drawn only once."""
        if self.then:
            self.then.refresh()
        is_kept, self.has_weights = self.has_weights, self.options.get("constant_weights", False)
        for name, unit in (("x", 1 / 2), ("weight", 1 / 32), ("bias", 1 / 8)):
            if (tensor := self.arguments.get(name)) is not None and not (is_kept and name == "weight"):
                tensor.copy_(torch.randint(-3, 4, tensor.shape, device=self.device, dtype=torch.bfloat16) * unit)
        if self.weight_format and not is_kept:
            self.arguments["weight_scale"].random_(-2, 2).exp2_()
        if self.x_format:
            self.draw_x_scales(lambda steps: steps.random_(-1, 2).exp2_())

    def roughen(self):
        """Inputs whose sums depend on their order."""
        x, weight = self.arguments["x"], self.arguments["weight"]
        x.copy_(torch.randn(x.shape, device=self.device))
        weight.copy_(torch.randn(weight.shape, device=self.device) * (1 if self.weight_format else x.shape[1] ** -0.5))
        if self.weight_format:
            self.arguments["weight_scale"].uniform_(0.005, 0.03)
        if self.x_format and not getattr(self.x_format, "power_of_two", False):
            self.draw_x_scales(lambda steps: steps.uniform_(0.3, 3))

    def draw_x_scales(self, draw):
        scales = self.arguments["x_scale"]
        if scales.dtype is torch.float32:
            draw(scales)
        else:
            exponents = 127 + draw(torch.empty(self.tokens, self.arguments["x"].shape[1] // 128)).log2()
            scales.copy_(formats.laid_out(self.x_format, exponents.byte().to(self.device), scales))

    def product(self, before):
        x, weight = before["x"].double(), before["weight"].double()
        if self.weight_format == "fp8_block":
            rows, columns = (torch.arange(size, device=self.device) // 128 for size in weight.shape)
            weight *= before["weight_scale"][rows][:, columns]
        elif self.weight_format:
            weight *= before["weight_scale"]
        if isinstance(self.x_format, rk.StaticFP8):
            x *= before["x_scale"]
        elif self.x_format:
            x *= self.x_format.dequantize(torch.ones_like(x).to(before["x"].dtype), before["x_scale"])
        return torch.nn.functional.linear(x, weight, before["bias"].double() if "bias" in before else None)

    def compare(self, before):
        y = self.product(before).to(self.dtype)
        if not self.then:
            return assert_same_bits(self.outputs[0], y)
        parts = y.split([each.shape[1:].numel() for each in self.inputs], dim=1)
        inputs = [part.reshape(each.shape) for part, each in zip(parts, self.inputs, strict=True)]
        return self.then.compare(before | dict(zip(INPUTS[self.options["then"].kind], inputs, strict=True)))
