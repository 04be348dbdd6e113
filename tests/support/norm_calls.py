"""A call of the norm. Plain, it is held to float64. Quantizing, it must equal the plain op and then the oracle."""

import torch

from tests.support import oracle
from tests.support.memory import assert_same_bits, assert_within_ulps, awkward_values
from tests.support.quantized_calls import Quantizing, varied_groups


class NormCall(Quantizing):
    def allocate(self):
        self.prepare_plain()
        width = self.options["width"]
        code_width, code_dtype = self.code_form(width)
        x, in_place = self.strided(self.tokens, width), self.layout.in_place[0] and not self.format
        self.outputs = [x if in_place else self.strided(self.tokens, code_width, dtype=code_dtype, gaps=2)]
        self.arguments = {"x": x, "weight": self.strided(width), "out": self.outputs[0]}
        if self.options.get("residual"):
            self.outputs.append(self.arguments.setdefault("residual", self.strided(self.tokens, width, gaps=3)))
        if self.options.get("residual_out"):
            separate = self.strided(self.tokens, width, gaps=4)
            self.outputs[1] = self.arguments["residual_out"] = self.outputs[1] if self.layout.in_place[0] else separate
        self.allocate_scales((), self.tokens, width)

    def refresh(self):
        (varied_groups if self.format else awkward_values)(self.arguments["x"])
        self.arguments["weight"].normal_(1 - self.options.get("weight_offset", 0), 0.3)
        if "residual" in self.arguments:
            self.arguments["residual"].normal_()
        self.refresh_scale()

    def compare(self, before):
        r, out = before["x"], self.arguments["out"]
        if "residual" in before:
            r = (r.float() + before["residual"].float()).to(self.dtype)
            assert_same_bits(self.outputs[1], r)
        if self.format:
            y, residual = torch.empty_like(r), before["residual"].clone() if "residual" in before else None
            residuals = dict.fromkeys(before.keys() & {"residual", "residual_out"}, residual)
            self.plain.execute(before["x"], weight=before["weight"], out=y, **residuals)
            return self.compare_rows(
                y, out, self.arguments.get("scales_out"), before.get("scales_out"), before.get("scale")
            )
        eps, shift = self.options.get("eps", 1e-6), self.options.get("weight_offset", 0.0)
        for rows, results in zip(r.split(1024), out.split(1024), strict=True):
            exact = oracle.rms_norm(rows, eps, before["weight"], shift)
            assert_within_ulps(results, exact, 8 if self.dtype is torch.float32 else 1, 1e-36)
        return None
