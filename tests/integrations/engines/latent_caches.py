"""The engines' latent caches, written a token at a time as their kernels lay them out, and inputs for them."""

import torch

import rope_kernels as rk
from tests.integrations.engines import formulas
from tests.support import quantized_oracle
from tests.support.memory import assert_same_bits, guarded

FP8 = torch.float8_e4m3fn
PAGES, PAGE_SIZE, HEADS = 5, 4, 8
# Slot 0, the last slot, and a row of padding whose position is stale.
SLOTS = torch.tensor([6, 0, 19, -1, 9])
POSITIONS = torch.tensor([5, 0, 77, 31, 127])


def write_plain(cache, slots, rows, scale=None):
    """In FP8 if there is a scale."""
    rows = rows if scale is None else formulas.quantize(rows[:, None], scale, FP8)[:, 0].view(cache.dtype)
    for row, page, place in _placed(rows, slots, cache.shape[1]):
        cache[page, place] = row


def write_v32(cache, slots, rows):
    for row, page, place in _placed(rows, slots, cache.shape[1]):
        codes, exponents = _in_groups(row[:512], 128, least_scale=1e-4)
        stored = torch.cat([part.view(torch.uint8) for part in (codes, exponents.exp2(), row[512:])])
        cache[page, place] = torch.nn.functional.pad(stored, (0, cache.shape[2] - len(stored)))


def write_v4(cache, slots, rows, page_size, pads=True):
    """A page is a run of bytes, whatever its shape. Only vLLM writes the zero after a token's seven scales."""
    for row, page, place in _placed(rows, slots, page_size):
        codes, exponents = _in_groups(row[:448], 64, least_scale=1e-4 / 448)
        memory, start, scales = cache[page].view(-1), 576 * place, 576 * page_size + 8 * place
        memory[start : start + 576] = torch.cat([codes.view(torch.uint8), row[448:].view(torch.uint8)])
        memory[scales : scales + 7] = (exponents + 127).byte()
        if pads:
            memory[scales + 7] = 0


def write_v41(cache, slots, rows, page_size):
    for row, page, place in _placed(rows, slots, page_size):
        codes, exponents = _in_groups(row, 32, least_scale=1e-4 / 448)
        stored = torch.cat([codes.view(torch.uint8), (exponents + 127).byte()])
        cache[page].view(-1)[528 * place : 528 * (place + 1)] = stored


def write_v41_fp4(cache, slots, rows):
    for row, page, place in _placed(rows, slots, cache.shape[1]):
        codes, _, scales, _ = quantized_oracle.quantize(rk.NVFP4(), row[None], torch.ones(1))
        cache[page, place] = torch.cat([(codes[0, ::2] + 16 * codes[0, 1::2]).byte(), scales[0]])


def quantize_index(x):
    """The codes of the indexer's heads, and the scale of each."""
    codes, exponents = _in_groups(x.contiguous(), 128, least_scale=1e-4 / 448)
    return codes.view(x.shape), exponents.exp2().view(x.shape[:-1])


def write_index(cache, slots, rows):
    for row, page, place in _placed(rows, slots, cache.shape[1]):
        (codes, scale), memory = quantize_index(row), cache[page].view(-1)
        memory[128 * place : 128 * (place + 1)] = codes.view(torch.uint8)
        memory[128 * cache.shape[1] :].view(torch.float32)[place] = scale


def tail_turned(x, positions, table):
    """Adjacent pairs of the last 64 channels. With no positions, nothing turns."""
    if positions is None:
        return x
    return torch.cat([x[..., :-64], formulas.rope(x[..., -64:], positions, table, 64, is_neox=False).to(x.dtype)], -1)


def values(*shape, dtype=torch.bfloat16):
    """One token is too large for FP8, and one is small enough to meet the floor of a group's scale."""
    sizes = torch.tensor([1, 1e-6, 300, 1, 0.1], dtype=torch.float32).view(-1, *[1] * len(shape))
    return (torch.randn(len(SLOTS), *shape, dtype=torch.float32) * sizes).to(dtype)


def table(dtype=torch.float32, width=64):
    """Its values fit BF16, so that every product is exact, and the order of the arithmetic moves no bit."""
    angles = 7 * torch.rand(128, width // 2, dtype=torch.float32)
    return torch.cat([angles.cos(), angles.sin()], dim=1).bfloat16().to(dtype)


def cache(width, dtype=torch.uint8):
    """Poisoned, and with a gap after each page."""
    return guarded((PAGES, PAGE_SIZE, width), dtype, "cpu", (PAGE_SIZE * width + 64, width, 1))


def assert_does_as(stand_in, call, *arguments):
    """The two return the same, and leave the same bytes in and around each argument."""
    twins = _twins(arguments)
    expected, actual = stand_in(*twins), call(*arguments)
    if expected is not None:
        assert (actual.shape, actual.stride()) == (expected.shape, expected.stride())
        assert_same_bits(actual, expected)
    for place, (argument, twin) in enumerate(zip(arguments, twins, strict=True)):
        if isinstance(argument, torch.Tensor):
            assert torch.equal(_memory(argument), _memory(twin)), f"argument {place} differs"


def _placed(rows, slots, page_size):
    return [(row, *divmod(slot, page_size)) for row, slot in zip(rows, slots.tolist(), strict=False) if slot >= 0]


def _in_groups(x, group, least_scale):
    groups = x.double().view(-1, group)
    exponents = (groups.abs().amax(dim=1) / 448).clamp(min=least_scale).log2().ceil()
    return (groups / exponents.exp2()[:, None]).to(FP8).flatten(), exponents.float()


def _twins(arguments):
    """Copies in which views of one buffer are still that."""
    copies = {}

    def twin(x):
        storage = copies.setdefault(x.untyped_storage().data_ptr(), x.untyped_storage().clone())
        return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())

    return [twin(x) if isinstance(x, torch.Tensor) else x for x in arguments]


def _memory(x):
    return torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage())
