"""A call of the latent op, checked byte by byte against the oracles."""

import torch

import rope_kernels as rk
from tests.support import oracle, quantized_oracle
from tests.support.calls import RotaryCall, draw_slots
from tests.support.indexer_calls import IndexerPart
from tests.support.memory import assert_same_bits, assert_within_ulps, awkward_values, bits, guarded

FP8 = torch.float8_e4m3fn
# The latent's format, and a token's bytes.
PACKED = {
    "v3.2": (rk.FP8(128, power_of_two=True, floor=0.0448), 656),
    "v4": (rk.FP8(64, power_of_two=True, floor=1e-4, layout="packed"), 584),
}
# Likewise where `k_pe` is quantized too.
WHOLLY_PACKED = {
    "v4.1": (rk.FP8(32, power_of_two=True, floor=1e-4, layout="packed"), 528),
    "v4.1-fp4": (rk.NVFP4(), 288),
}


def places(cache_format, cache, slots):
    """The index in `cache` of each element of those slots' rows. A "v4" row is given in the order of a "v3.2" one."""
    page_size, width = cache.shape[1:]
    page, row, column = slots[:, None] // page_size, slots[:, None] % page_size, torch.arange(width).to(slots.device)
    if cache_format != "v4":
        return page, row, column
    scale = 576 * page_size + 8 * row + column - 448
    byte = torch.where(column < 448, 576 * row + column, torch.where(column < 456, scale, 576 * row + column - 8))
    return page, byte // width, byte % width


def read_rows(cache_format, cache, slots, scale=None):
    """The FP32 values that an attention kernel would take from those slots."""
    rows = bits(cache)[places(cache_format, cache, slots)]
    if cache_format in WHOLLY_PACKED:
        return _read_v41(rows.view(torch.uint8))
    if cache_format not in PACKED:
        return rows.view(FP8).float() * scale if cache_format else rows.view(cache.dtype).float()
    latent_dim = 512 if cache_format == "v3.2" else 448
    codes, scales, k_pe = (part.clone() for part in rows.tensor_split([latent_dim, -128], dim=1))
    steps = scales.view(torch.float32) if cache_format == "v3.2" else (scales.view(torch.uint8)[:, :7] - 127.0).exp2()
    latent = codes.view(FP8).float() * steps.repeat_interleave(latent_dim // steps.shape[1], dim=1)
    return torch.cat([latent, k_pe.view(torch.bfloat16).float()], dim=1)


def _read_v41(rows):
    if rows.shape[1] == 528:
        return rows[:, :512].view(FP8).float() * (rows[:, 512:] - 127.0).exp2().repeat_interleave(32, dim=1)
    codes = torch.stack([rows[:, :256] & 15, rows[:, :256] >> 4], dim=2).flatten(1).long()
    values = torch.tensor(quantized_oracle.E2M1, device=rows.device)[codes % 8] * (1 - codes // 8 * 2)
    return values * rows[:, 256:].view(FP8).float().repeat_interleave(16, dim=1)


def scaled(y, scale, is_reciprocal):
    """The codes of `[tokens, heads, width]` values."""
    return (y.float() * scale).clamp(-448, 448).to(FP8) if is_reciprocal else oracle.quantize(y, scale)


class LatentCall(RotaryCall):
    """With a norm it has `latent_out` and `k_pe_out`, since only they tell the bits that the cache must hold."""

    page_size = 6

    def allocate(self):
        options, arguments, (q_in_place, row_in_place) = self.options, self.arguments, self.layout.in_place
        self.head_dim, self.latent_dim = options.get("rotary_dim", 64), options.get("latent_dim", 512)
        self.pairs, self.vision, self.cache_format = self.head_dim // 2, False, options.get("cache_format")
        self.rotation = {"interleaved": options.get("interleaved", True)}
        self.rotation |= {key: options[key] for key in ("inverse", "fma_order") if key in options}
        heads, nope_dim, norm = options["num_heads"], options.get("nope_dim", 0), options.get("norm")

        row = self.strided(self.tokens, self.latent_dim + self.head_dim)
        arguments["latent"], arguments["k_pe"] = row.split([self.latent_dim, self.head_dim], dim=1)
        self.rotated = [("latent", "latent_out"), ("k_pe", "k_pe_out")]
        if not self.head_dim:
            del arguments["k_pe"], self.rotated[1]
        for source, target in self.rotated if norm or row_in_place else ():
            shape = arguments[source].shape
            arguments[target] = arguments[source] if row_in_place else self.strided(*shape, gaps=2)
        if norm:
            arguments["weight"] = self.strided(self.latent_dim + self.head_dim * (norm == "row"))
        if heads:
            self.allocate_q(heads, nope_dim, q_in_place)
        for name in ("q", "cache"):
            if options.get(f"{name}_format") == rk.StaticFP8():
                arguments[f"{name}_scale"] = guarded((1,), torch.float32, self.device)
        arguments["slots"] = self.indices(self.tokens * 2 // 3 if options.get("short_slots") else self.tokens)
        self.allocate_cache(self.page_size)
        if options.get("rotate", True):
            self.allocate_angles(tail=False)
        self.indexer = options.get("indexer") and IndexerPart(self, options["indexer"].options, "index_")

    def allocate_q(self, heads, nope_dim, in_place):
        options, arguments, width = self.options, self.arguments, nope_dim + self.head_dim
        if options.get("q_norm") or self.head_dim:
            arguments["q_pe"] = arguments["q_out"] = self.heads(heads, head_dim=options.get("q_norm") and width)
        if nope_dim and not options.get("q_norm"):
            arguments["q_nope"] = self.heads(heads, gaps=3, head_dim=nope_dim)
        if "q_nope" in arguments or options.get("q_format") or options.get("padded_heads") or not in_place:
            arguments["q_out"] = self.heads(
                options.get("padded_heads", heads), 2, options.get("q_format") and FP8, width
            )

    def angles(self, before):
        if ratio := self.options.get("compress_ratio"):
            before = before | {"positions": before["positions"] // ratio * ratio}
        if self.options.get("rotate", True):
            return super().angles(before)
        all_padded = torch.ones(self.tokens, dtype=torch.bool, device=self.device)
        return *torch.zeros(2, self.tokens, self.pairs, device=self.device), all_padded

    def allocate_cache(self, page_size):
        shape = self.tokens // page_size + 2, page_size
        if isinstance(self.cache_format, str):
            width, gap = (
                (PACKED | WHOLLY_PACKED)[self.cache_format][1] - 128 * (not self.head_dim),
                self.layout.gap * 16,
            )
            row_stride = width + gap * (self.cache_format != "v4")
            strides = -(-page_size * row_stride // 16) * 16 + gap, row_stride, 1
            cache = guarded((*shape, width), torch.uint8, self.device, strides, 2 * self.layout.offset)
        else:
            cache = self.strided(*shape, self.latent_dim + self.head_dim, dtype=self.cache_format and FP8)
        self.arguments["cache"] = cache
        self.outputs = [tensor for name, tensor in self.arguments.items() if name.endswith("_out") or name == "cache"]

    def execute(self, **changes):
        return self.op.execute(**{"q_pe": None, "k_pe": None, "q_out": None} | self.arguments | changes)

    def refresh(self):
        super().refresh()
        for name, tensor in self.arguments.items():
            if name in ("q_pe", "q_nope"):
                awkward_values(tensor)
            elif name == "weight":
                tensor.normal_(1, 0.3)
            elif name.endswith("_scale"):
                tensor.uniform_(0.003, 0.3)
        draw_slots(self.arguments["slots"], self.arguments["cache"].shape[:2].numel(), self.options.get("padding_slot"))
        if self.indexer:
            self.indexer.refresh()

    def compare(self, before):
        angles = self.angles(before)
        if "q_out" in before:
            self.compare_q(before, angles)
        self.compare_cache(before, self.compare_row(before, angles))
        if self.indexer:
            self.indexer.compare(before, angles)

    def compare_q(self, before, angles):
        options, heads, nope_dim = self.options, self.options["num_heads"], self.options.get("nope_dim", 0)
        parts = [before[name] for name in ("q_nope", "q_pe") if name in before]
        q = torch.cat([x if x.dim() == 3 else x.unflatten(1, (heads, -1)) for x in parts], dim=2)
        if options.get("q_norm"):
            q = oracle.rms_norm(q, options.get("eps", 1e-6))
        q = oracle.rotate(q, *angles, offset=nope_dim, **self.rotation)
        out = self.arguments["q_out"].reshape(self.tokens, options.get("padded_heads", heads), q.shape[2])
        assert not bits(out[:, heads:]).any()
        scale, is_reciprocal = before.get("q_scale"), options.get("reciprocal_q_scale")
        if not options.get("q_norm"):
            assert_same_bits(out[:, :heads], q if scale is None else scaled(q, scale, is_reciprocal))
            return
        if scale is not None:
            q = (q * scale if is_reciprocal else q / scale).clamp(-448, 448)
        assert_within_ulps(out[:, :heads], q, 8 if out.dtype is torch.float32 else 1, 1e-5)

    def compare_row(self, before, angles):
        """Returns what the cache must hold or quantize."""
        norm, latent, k_pe = self.options.get("norm"), before["latent"], before.get("k_pe", before["latent"][:, :0])
        if norm:
            covered = torch.cat([latent, k_pe], dim=1) if norm == "row" else latent
            normed = oracle.rms_norm(covered, self.options.get("eps", 1e-6), before["weight"])
            latent, k_pe = normed[:, : self.latent_dim], normed[:, self.latent_dim :] if norm == "row" else k_pe
        parts = {"latent_out": latent, "k_pe_out": oracle.rotate(k_pe[:, None], *angles, **self.rotation)[:, 0]}
        for name, exact in parts.items():
            if not exact.shape[1]:
                parts[name] = exact.to(self.dtype)
            elif exact.dtype is torch.float64:
                assert_within_ulps(self.arguments[name], exact, 8 if self.dtype is torch.float32 else 1, 1e-5)
            elif name in self.arguments:
                assert_same_bits(self.arguments[name], exact)
        return torch.cat([self.arguments.get(name, exact) for name, exact in parts.items()], dim=1)

    def compare_cache(self, before, y):
        cache, slots = self.arguments["cache"], before["slots"].long()
        kept = (slots >= 0) & (slots < cache.shape[:2].numel()) & (slots != self.options.get("padding_slot", -1))
        if ratio := self.options.get("compress_ratio"):
            kept &= before["positions"][: len(slots)] % ratio == ratio - 1
        where, y = places(self.cache_format, cache, slots[kept]), y[: len(slots)][kept]
        stored = bits(cache)[where]
        if isinstance(self.cache_format, str):
            self.compare_packed(stored.view(torch.uint8), y)
        elif self.cache_format:
            assert_same_bits(
                stored.view(FP8), scaled(y[:, None], before["cache_scale"], self.options.get("reciprocal_cache_scale"))
            )
        else:
            assert_same_bits(stored.view(self.dtype), y)
        expected = bits(before["cache"]).clone()
        expected[where] = stored
        assert torch.equal(bits(cache), expected), "the cache changed outside the slots"

    def compare_packed(self, stored, y):
        fmt = (PACKED | WHOLLY_PACKED)[self.cache_format][0]
        width = y.shape[1] if self.cache_format in WHOLLY_PACKED else self.latent_dim
        ends = [width // (1 + quantized_oracle.is_fp4(fmt)), stored.shape[1] - 2 * (y.shape[1] - width)]
        codes, scales, k_pe = (part.clone() for part in stored.tensor_split(ends, dim=1))
        expected = quantized_oracle.quantize(fmt, y[:, :width], y.new_ones(1))
        quantized_oracle.assert_codes(fmt, codes, expected)
        wanted = expected.scales.contiguous().view(torch.uint8)
        assert torch.equal(scales, torch.nn.functional.pad(wanted, (0, scales.shape[1] - wanted.shape[1])))
        if width < y.shape[1]:
            assert_same_bits(k_pe.view(torch.bfloat16), y[:, width:])
