"""A call of the indexer's op, alone or inside the latent op, checked against the oracles."""

import torch

import rope_kernels as rk
from tests.support import oracle, quantized_oracle
from tests.support.calls import RotaryCall, draw_slots
from tests.support.memory import assert_same_bits, assert_within_ulps, awkward_values, bits, guarded

FP8 = torch.float8_e4m3fn
FORMAT = rk.FP8(128, power_of_two=True, floor=1e-4)


def key_places(cache, slots):
    """The index in `cache` of those slots' 128 codes, and then of the four bytes of their scales."""
    page_size, column = cache.shape[1], torch.arange(132, device=slots.device)
    page, row = slots[:, None] // page_size, slots[:, None] % page_size
    byte = torch.where(column < 128, 128 * row + column, 128 * page_size + 4 * row + column - 128)
    return page, byte // 132, byte % 132


def read_keys(cache, slots, cache_scales="fp32"):
    """The codes and the scales that the scoring kernel would take from those slots."""
    codes, word = (part.clone() for part in cache.view(torch.uint8)[key_places(cache, slots)].split([128, 4], dim=1))
    if cache_scales == "fp32":
        return codes.view(FP8), word.view(torch.float32)
    assert (word == word[:, :1]).all()
    return codes.view(FP8), (word[:, :1].int() << 23).view(torch.float32)


class IndexerPart:
    """The indexer's tensors in a call, which has them under `prefix`."""

    page_size = 7

    def __init__(self, call, options, prefix=""):
        self.call, self.options, self.prefix, tokens = call, options, prefix, call.tokens
        heads, topk = options["num_heads"], options.get("topk")
        given = {"q": call.heads(heads, head_dim=128), "weights": call.strided(tokens, heads)}
        outputs = {
            "q_out": call.heads(heads, 2, FP8, 128),
            "weights_out": call.strided(tokens, heads, dtype=torch.float32),
        }
        if options.get("cache_scales"):
            given |= {name: call.strided(128, dtype=torch.float32) for name in ("k_weight", "k_bias")}
            given["k"] = call.strided(tokens, 128)
            given["slots"] = call.indices(tokens * 2 // 3 if options.get("short_slots") else tokens)
            shape, strides = (tokens // self.page_size + 2, self.page_size, 132), (self.page_size * 132 + 4, 132, 1)
            outputs["cache"] = guarded(shape, torch.uint8, call.device, strides)
        if topk:
            outputs["topk_out"] = call.strided(tokens, topk, dtype=torch.int32)
        self.tensors = given | outputs
        call.arguments |= {prefix + name: tensor for name, tensor in self.tensors.items()}
        call.outputs += outputs.values()

    def refresh(self):
        given = self.tensors
        awkward_values(given["q"])
        given["q"][1::5] *= 1e-7  # down to the floor of a scale
        given["weights"].normal_()
        if "k" in given:
            given["k"].normal_(3, 2)
            given["k_weight"].normal_(1, 0.3)
            given["k_bias"].normal_(0, 0.3)
            draw_slots(given["slots"], given["cache"].shape[:2].numel())

    def compare(self, everything_before, angles):
        options, now = self.options, self.tensors
        before = {name: everything_before[self.prefix + name] for name in now}
        rotation = {"offset": options.get("rotary_offset", 0), "interleaved": options.get("interleaved", False)}
        rotation["fma_order"] = options.get("fma_order", "cos")
        q = oracle.rotate(before["q"].reshape(self.call.tokens, options["num_heads"], 128), *angles, **rotation)
        expected = quantized_oracle.quantize(FORMAT, q.flatten(1))
        quantized_oracle.assert_codes(FORMAT, now["q_out"], expected)
        weights = before["weights"].float() * expected.scales * options.get("weight_scale", 1.0)
        assert_same_bits(now["weights_out"], weights)
        if "topk_out" in now:
            assert (now["topk_out"] == -1).all()
        if "k" in now:
            centered = before["k"].double() - before["k"].double().mean(dim=1, keepdim=True)
            normed = oracle.rms_norm(centered, options.get("eps", 1e-6), before["k_weight"]) + before["k_bias"]
            self.compare_cache(before, oracle.rotate(normed[:, None], *angles, **rotation)[:, 0])

    def compare_cache(self, before, exact):
        cache, slots = self.tensors["cache"], before["slots"].long()
        kept = (slots >= 0) & (slots < cache.shape[:2].numel())
        slots, exact = slots[kept], exact[: len(slots)][kept]
        codes, scales = read_keys(cache, slots, self.options["cache_scales"])
        finite = exact.isfinite().all(dim=1)
        assert scales[~finite].isinf().all()
        codes, scales, exact = codes[finite], scales[finite], exact[finite]
        largest = exact.abs().amax(dim=1, keepdim=True) / scales
        assert (torch.frexp(scales).mantissa == 0.5).all()
        assert ((largest > 224 * (1 - 2**-8)) & (largest <= 448 * (1 + 2**-8))).all()
        assert_within_ulps(codes, exact / scales)
        expected, where = before["cache"].clone(), key_places(cache, slots)
        expected[where] = cache[where]
        assert torch.equal(bits(cache), bits(expected)), "the cache changed outside the slots"


class IndexerCall(RotaryCall):
    def allocate(self):
        self.pairs, self.vision, self.rotated = self.options.get("rotary_dim", 64) // 2, False, []
        self.indexer = IndexerPart(self, self.options)
        self.allocate_angles(tail=False)

    def refresh(self):
        super().refresh()
        self.indexer.refresh()

    def compare(self, before):
        self.indexer.compare(before, self.angles(before))
