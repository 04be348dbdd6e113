"""A call of any op on guarded buffers, which can check its own result against the oracle."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

import rope_kernels as rk
from tests.support import oracle
from tests.support.memory import Snapshot, assert_same_bits, assert_within_ulps, awkward_values, bits, guarded

TABLE_ROWS = 512
OWN_TABLE = {"frequencies": rk.Frequencies(), "max_positions": TABLE_ROWS}


@dataclass(frozen=True)
class Layout:
    """`gap` and `offset` are in elements: between heads and between tokens, and before the first element."""

    in_place: tuple[bool, bool] = (False, False)
    flat: bool = False
    gap: int = 0
    offset: int = 0
    index_dtype: torch.dtype = torch.int64


IN_PLACE, OUT_OF_PLACE = Layout(in_place=(True, True)), Layout()


@dataclass(frozen=True)
class Geometry:
    """An op's class and options, and the `Call` that checks it."""

    kind: type
    new_call: Callable
    options: dict

    def __repr__(self):
        return f"{self.kind.__name__}({self.options})"

    def but(self, **options):
        return replace(self, options=self.options | options)

    def construct(self):
        return self.kind(**self.options)

    def call(self, tokens, device, layout=OUT_OF_PLACE, op=None):
        return self.new_call(op or self.construct().prepare(device), self.options, tokens, device, layout)


class Call:
    """`arguments` are the keywords of `execute`, and `outputs` the tensors that it may write."""

    def __init__(self, op, options, tokens, device, layout):
        self.op, self.options, self.tokens, self.device, self.layout = op, options, tokens, device, layout
        self.dtype = options.get("dtype", torch.bfloat16)
        self.arguments, self.outputs = {}, []
        self.allocate()
        self.refresh()

    def execute(self, **changes):
        return self.op.execute(**self.arguments | changes)

    def snapshot(self):
        return Snapshot(*self.arguments.values())

    def check(self, run=None):
        """Run, compare with the oracle, and see that no other byte changed."""
        snapshot = self.snapshot()
        (run or self.execute)()
        self.compare({name: snapshot.before(tensor) for name, tensor in self.arguments.items()})
        snapshot.assert_unchanged(but=self.outputs)

    def strided(self, *shape, dtype=None, gaps=1):
        strides = [1]
        for size in reversed(shape[1:]):
            strides.insert(0, strides[0] * size + gaps * self.layout.gap)
        return guarded(shape, dtype or self.dtype, self.device, strides, self.layout.offset)

    def indices(self, *shape):
        """With a gap, a slice of a wider buffer."""
        if self.layout.gap:
            return guarded((*shape, 3), self.layout.index_dtype, self.device)[..., 1]
        return guarded(shape, self.layout.index_dtype, self.device)


class ActivationCall(Call):
    def allocate(self):
        width, gated = self.options["width"], self.options["name"] in oracle.GATED
        x = self.strided(self.tokens, width * (1 + gated))
        self.outputs = [x if self.layout.in_place[0] and not gated else self.strided(self.tokens, width, gaps=2)]
        self.arguments = {"x": x, "out": self.outputs[0]}

    def refresh(self):
        self.arguments["x"].normal_(std=3)

    def compare(self, before):
        own = ("width", "dtype", "alignment", "pdl")
        options = {key: value for key, value in self.options.items() if key not in own}
        for x, out in zip(before["x"].split(1024), self.outputs[0].split(1024), strict=True):
            assert_within_ulps(out, oracle.activate(x=x, **options), 32 if self.dtype is torch.float32 else 1, 1e-6)


class RotaryCall(Call):
    def allocate(self):
        options, tail = self.options, isinstance(self.op, rk.TailRoPEForward)
        self.vision = isinstance(self.op, rk.VisionRoPEForward)
        self.head_dim = options["head_dim"]
        self.pairs = options.get("rotary_dim", 64 if tail else self.head_dim) // 2
        self.rotation = {
            "offset": self.head_dim - 2 * self.pairs if tail else options.get("rotary_offset", 0),
            "interleaved": options.get("interleaved", tail or (self.vision and options.get("layout") != "qwen_vl")),
            **{key: options[key] for key in ("inverse", "fma_order") if key in options},
        }
        self.k_heads = options["num_heads"] if self.vision else options.get("num_kv_heads", 0)
        self.rotated = [("x", "out")] if tail else [("q", "q_out"), ("k", "k_out")][: 1 + bool(self.k_heads)]
        for place, (source, target) in enumerate(self.rotated):
            heads = self.k_heads if place else options["num_heads"]
            self.arguments[source] = x = self.heads(heads, gaps=1 + place)
            dtype = options.get(f"{source}_dtype")
            in_place = self.layout.in_place[place] and not dtype
            self.arguments[target] = x if in_place else self.heads(heads, gaps=2 - place, dtype=dtype)
            self.outputs.append(self.arguments[target])
        self.allocate_angles(tail)

    def allocate_angles(self, tail):
        tokens, own, given_dtype = self.tokens, "frequencies" in self.options, self.options.get("cos_sin_dtype")
        if not self.pairs:
            return
        tail = tail and not self.options.get("takes_table")
        if own or not (tail or self.vision):
            shape = (tokens, 2) if self.vision else (3, tokens) if self.options.get("mrope_section") else (tokens,)
            self.arguments["positions"] = self.indices(*shape)
        if own:
            return
        if self.vision and not given_dtype:
            self.arguments["freqs_cis"] = self.strided(tokens, self.pairs, dtype=torch.complex64)
        elif tail or given_dtype:
            self.arguments["cos"] = self.strided(tokens, self.pairs, dtype=given_dtype or torch.float32)
            self.arguments["sin"] = self.strided(tokens, self.pairs, dtype=given_dtype or torch.float32, gaps=2)
        else:
            dtype = self.options.get("table_dtype", torch.float32)
            self.arguments["cos_sin"] = self.strided(TABLE_ROWS, (2 - dtype.is_complex) * self.pairs, dtype=dtype)

    def heads(self, count, gaps=1, dtype=None, head_dim=None):
        head_dim = head_dim or self.head_dim
        shape = (count * head_dim,) if self.layout.flat else (count, head_dim)
        return self.strided(self.tokens, *shape, gaps=gaps, dtype=dtype)

    def refresh(self):
        for source, _ in self.rotated:
            awkward_values(self.arguments[source])
        for name in ("cos_sin", "cos", "sin", "freqs_cis"):
            if name in self.arguments:
                table = self.arguments[name]
                (torch.view_as_real(table) if table.is_complex() else table).uniform_(-1, 1)
        if "positions" in self.arguments:
            self.draw_positions(self.arguments["positions"], self.options.get("max_positions", TABLE_ROWS))

    def draw_positions(self, positions, rows):
        """The first token is at the table's last row. One in ten of the others is on an edge or outside."""
        far = [2**31, 2**32 + 1, -(2**32), 2**63 - 1] if positions.dtype is torch.int64 else [2**31 - 1, -(2**31)]
        edges = torch.tensor([0, rows - 1, rows, -1, *far], dtype=positions.dtype, device=self.device)
        unusual = edges[torch.randint_like(positions, len(edges))]
        positions.random_(rows).copy_(torch.where(torch.randint_like(positions, 10) == 0, unusual, positions))
        positions[(..., slice(1)) if self.options.get("mrope_section") else slice(1)] = rows - 1

    def angles(self, before):
        none_padded = torch.zeros(self.tokens, dtype=torch.bool, device=self.device)
        if "freqs_cis" in before:
            return before["freqs_cis"].real, before["freqs_cis"].imag, none_padded
        if "cos" in before:
            return before["cos"], before["sin"], none_padded
        if not self.pairs:
            return *torch.zeros(2, self.tokens, 0, device=self.device), none_padded
        section, positions = self.options.get("mrope_section"), before["positions"]
        layout = self.options.get("layout", "moonvit") if self.vision else None
        sources = oracle.pair_sources(self.pairs, section, self.options.get("mrope_interleaved"), layout)
        positions = positions if self.vision else positions.T if section else positions[:, None]
        table = before.get("cos_sin", self.op.table)
        return oracle.gather(
            torch.cat([table.real, table.imag], 1) if table.is_complex() else table, positions, sources
        )

    def by_head(self, tensor):
        return tensor.unflatten(1, (-1, self.head_dim)) if tensor.dim() == 2 else tensor

    def compare(self, before):
        angles = self.angles(before)
        for source, target in self.rotated:
            tensors = (self.arguments[target], self.by_head(before[source]), *angles)
            for out, *inputs in zip(*(tensor.split(1024) for tensor in tensors), strict=True):
                self.compare_heads(out, inputs, before.get(f"{source}_weight"))

    def compare_heads(self, out, inputs, weight):
        assert_same_bits(out, oracle.rotate(*inputs, **self.rotation))


def draw_slots(slots, capacity, padding_slot=None):
    """Distinct ones, of which three in seven are outside the cache, and a fourth is any padding slot."""
    slots.copy_(torch.randperm(capacity)[: len(slots)])
    slots[2::7], slots[3::7] = -1, capacity
    slots[4::7] = 2**32 + 1 if slots.dtype is torch.int64 else 2**31 - 1
    if padding_slot is not None:
        slots[1::7] = padding_slot


class FusedCall(RotaryCall):
    page_size, head_major = 5, False

    def allocate(self):
        super().allocate()
        options, arguments = self.options, self.arguments
        self.qk_norm, self.cache_dtype = options.get("qk_norm", True), options.get("cache_dtype")
        self.v_head_dim = options.get("v_head_dim", self.head_dim)
        if self.qk_norm and options.get("norm_weights", True):
            dtype = options.get("weight_dtype")
            arguments |= {f"{source}_weight": self.strided(self.head_dim, dtype=dtype) for source, _ in self.rotated}
        if self.cache_dtype or options.get("v_out"):
            arguments["v"] = self.heads(self.k_heads, gaps=3, head_dim=self.v_head_dim)
        if self.cache_dtype:
            arguments["slots"] = self.indices(self.tokens * 2 // 3 if options.get("short_slots") else self.tokens)
            self.allocate_cache(self.page_size, self.head_major)
        if options.get("v_out"):
            separate = self.heads(self.k_heads, head_dim=self.v_head_dim)
            self.outputs.append(arguments.setdefault("v_out", arguments["v"] if self.layout.in_place[1] else separate))
        if options.get("q_gate"):
            arguments["q"] = self.heads(2 * options["num_heads"])
            self.outputs.append(arguments.setdefault("gate_out", self.heads(options["num_heads"], gaps=3)))
        quantized = {"q_scale": options["num_heads"]} if options.get("q_dtype") else {}
        if self.cache_dtype and self.cache_dtype.itemsize == 1:
            quantized |= {"k_scale": self.k_heads, "v_scale": self.k_heads}
        for name, heads in quantized.items():
            arguments[name] = guarded((heads if options.get("per_head_scales") else 1,), torch.float32, self.device)

    def allocate_cache(self, page_size, head_major):
        """K and V are the two halves of each page of one buffer."""
        rows = (self.k_heads, page_size) if head_major else (page_size, self.k_heads)
        cache = self.strided(self.tokens // page_size + 2, 2, *rows, self.head_dim, dtype=self.cache_dtype)
        k_cache, v_cache = (cache.transpose(2, 3) if head_major else cache).unbind(1)
        self.arguments |= {"k_cache": k_cache, "v_cache": v_cache[..., : self.v_head_dim]}
        self.outputs[2:] = [k_cache, self.arguments["v_cache"]]

    def refresh(self):
        super().refresh()
        for name, tensor in self.arguments.items():
            if name == "v":
                awkward_values(tensor)
            elif name.endswith("_weight"):
                tensor.normal_(1 - self.options.get("weight_offset", 0), 0.3)
            elif name.endswith("_scale"):
                tensor.uniform_(0.003, 0.3)
            elif name == "slots":
                draw_slots(tensor, self.arguments["k_cache"].shape[:2].numel(), self.options.get("padding_slot"))

    def compare_heads(self, out, inputs, weight):
        x, *angles = inputs
        scale = self.arguments["q_scale"] if out.element_size() == 1 else None
        if not self.qk_norm:
            exact = oracle.rotate(*inputs, **self.rotation)
            return assert_same_bits(out, exact if scale is None else oracle.quantize(exact, scale))
        normed = oracle.rms_norm(x, self.options.get("eps", 1e-6), weight, self.options.get("weight_offset", 0.0))
        return self.compare_normed(out, oracle.rotate(normed, *angles, **self.rotation), scale)

    def compare_normed(self, out, exact, scale):
        if scale is None:
            return assert_within_ulps(out, exact, 8 if self.dtype is torch.float32 else 1, 1e-5)
        largest = torch.finfo(out.dtype).max
        return assert_within_ulps(
            out, (exact / oracle.by_head(scale, exact.shape[1])).clamp(-largest, largest), 1, 1e-5
        )

    def compare(self, before):
        if self.options.get("q_gate"):
            q, gate = self.by_head(before["q"]).unflatten(1, (-1, 2)).unbind(2)
            assert_same_bits(self.by_head(self.arguments["gate_out"]), gate)
            before = before | {"q": q}
        super().compare(before)
        v_shape = self.tokens, self.k_heads, self.v_head_dim
        if "v_out" in before:
            self.compare_v(self.arguments["v_out"].reshape(v_shape), before["v"].reshape(v_shape), None)
        if self.cache_dtype:
            self.compare_cache("k", before, self.by_head(self.arguments["k_out"]))
            self.compare_cache("v", before, before["v"].reshape(v_shape))

    def compare_v(self, out, v, scale):
        multiplier = torch.tensor(self.options.get("v_multiplier", 1), dtype=torch.float32).item()
        if self.options.get("v_norm"):
            assert multiplier == 1, "a bound of one rounding does not hold for two"
            return self.compare_normed(out, oracle.rms_norm(v, self.options.get("eps", 1e-6)), scale)
        v = v if multiplier == 1 else (v.double() * multiplier).float().to(v.dtype)
        return assert_same_bits(out, v if scale is None else oracle.quantize(v, scale, out.dtype))

    def compare_cache(self, name, before, rows):
        cache, slots = self.arguments[f"{name}_cache"].view(self.cache_dtype), before["slots"].long()
        kept = (slots >= 0) & (slots < cache.shape[:2].numel()) & (slots != self.options.get("padding_slot", -1))
        where, rows = (slots[kept] // cache.shape[1], slots[kept] % cache.shape[1]), rows[: len(slots)][kept]
        stored = bits(cache)[where].view(cache.dtype)
        scale = before[f"{name}_scale"] if cache.element_size() == 1 else None
        if name == "v":
            self.compare_v(stored, rows, scale)
        else:
            assert_same_bits(stored, rows if scale is None else oracle.quantize(rows, scale, cache.dtype))
        expected = bits(before[f"{name}_cache"]).clone()
        expected[where] = bits(stored)
        assert torch.equal(bits(cache), expected), "the cache changed outside the slots"
