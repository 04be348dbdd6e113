"""A call of a projection on inputs whose sums are exact, checked as the op that it ends in would be."""

import torch

import rope_kernels as rk
from tests.support.calls import Call, Geometry
from tests.support.memory import assert_same_bits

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
        self.arguments = {"x": self.strided(self.tokens, columns), "weight": self.strided(rows, columns, gaps=2)}
        if options["bias"]:
            self.arguments["bias"] = self.strided(rows)
        self.then = then and then.call(
            self.tokens, self.device, self.layout, then.construct().prepare(self.device, backend="torch")
        )
        if self.then:
            self.inputs = [self.then.arguments[name] for name in INPUTS[then.kind]]
            self.arguments |= {
                name: each for name, each in self.then.arguments.items() if name not in INPUTS[then.kind]
            }
            self.outputs = self.then.outputs
        else:
            self.outputs = [self.arguments.setdefault("out", self.strided(self.tokens, rows, gaps=3))]

    def refresh(self):
        if self.then:
            self.then.refresh()
        for name, unit in (("x", 1 / 2), ("weight", 1 / 32), ("bias", 1 / 8)):
            if name in self.arguments:
                self.arguments[name].random_(-3, 4).mul_(unit)

    def product(self, before):
        return torch.nn.functional.linear(
            *(before[name].double() for name in ("x", "weight", "bias") if name in before)
        )

    def compare(self, before):
        y = self.product(before).to(self.dtype)
        if not self.then:
            return assert_same_bits(self.outputs[0], y)
        parts = y.split([each.shape[1:].numel() for each in self.inputs], dim=1)
        inputs = [part.reshape(each.shape) for part, each in zip(parts, self.inputs, strict=True)]
        return self.then.compare(before | dict(zip(INPUTS[self.options["then"].kind], inputs, strict=True)))
