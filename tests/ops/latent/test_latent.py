"""The MLA prologue against the oracles, and against the ops that it fuses."""

import pytest
import torch

import rope_kernels as rk
from tests.support.calls import IN_PLACE, OUT_OF_PLACE, OWN_TABLE, Layout
from tests.support.geometries import LATENT, latent
from tests.support.latent_calls import PACKED, places, read_rows
from tests.support.memory import POISON, assert_same_bits, bits
from tests.support.parameters import over
from tests.support.schedules import forced

STATIC = rk.StaticFP8()
LAYOUTS = {
    "in-place": IN_PLACE,
    "out-of-place": OUT_OF_PLACE,
    "gaps": Layout(in_place=(True, False), flat=True, gap=16, offset=16, index_dtype=torch.int32),
}
CACHES = {
    "plain": latent(2, **OWN_TABLE),
    "static": latent(2, cache_format=STATIC, **OWN_TABLE),
    "v3.2": latent(2, cache_format="v3.2", **OWN_TABLE),
    "v4": latent(2, latent_dim=448, cache_format="v4", **OWN_TABLE),
}


def one_row(geometry, device, fill):
    """The bytes that a token with that latent gets in slot 0."""
    call = geometry.call(1, device)
    fill(call.arguments["latent"].zero_()[0])
    call.arguments["slots"].zero_()
    call.check()
    cache = call.arguments["cache"]
    return cache[places(geometry.options["cache_format"], cache, call.arguments["slots"])][0].cpu()


@over("geometry", LATENT)
def test_real_and_odd_geometries(geometry, device):
    op = geometry.construct().prepare(device)
    for layout in LAYOUTS.values():
        for tokens in (0, 1, 37, *[700] * (device == "cuda")):
            geometry.call(tokens, device, layout, op).check()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["form-v3.2-indexer", "form-v4", "form-v4.1", "form-v4.1-fp4"])
def test_the_narrowest_accesses(name):
    LATENT[name].but(alignment=2).call(37, "cuda", Layout(gap=1, offset=1)).check()


@pytest.mark.gpu
@over("geometry", LATENT)
def test_every_tiling_gives_the_same_bits(geometry):
    call = geometry.call(150, "cuda")
    call.execute()
    caches = [name for name in call.arguments if name.endswith("cache")]
    for tiling in call.op._widest.tilings():
        outputs = {name: tensor.clone() for name, tensor in call.arguments.items() if name.endswith("_out")}
        outputs = {name: bits(tensor).zero_().view(tensor.dtype) for name, tensor in outputs.items()}
        expected = {name: call.arguments[name].clone() for name in (*outputs, *caches)}
        for name in caches:
            call.arguments[name].view(torch.uint8).fill_(POISON)
        with forced(tiling):
            call.op = geometry.construct().prepare()
        call.execute(**outputs)
        for name, wanted in expected.items():
            assert torch.equal(bits((call.arguments | outputs)[name]), bits(wanted)), name


@over("geometry", CACHES)
@pytest.mark.parametrize("q_format", [None, STATIC], ids=["q", "fp8-q"])
@pytest.mark.parametrize("fma_order", ["cos", "complex"])
def test_it_is_rope_and_then_the_formats_quantizer(geometry, q_format, fma_order, device):
    call = geometry.but(nope_dim=32, q_format=q_format, fma_order=fma_order).call(64, device)
    given, cache_format = call.arguments, geometry.options.get("cache_format")
    given["positions"].random_(OWN_TABLE["max_positions"])
    given["slots"].copy_(torch.randperm(64))
    call.execute()

    rope = rk.RoPEForward(num_heads=2, num_kv_heads=1, head_dim=64, interleaved=True, fma_order=fma_order, **OWN_TABLE)
    q, k = given["q_pe"].clone(), given["k_pe"].clone()
    rope.prepare(device).execute(q, k, positions=given["positions"], q_out=q, k_out=k)
    q, row = torch.cat([given["q_nope"], q], dim=2).flatten(1), torch.cat([given["latent"], k], dim=1)
    assert_same_bits(given["q_out"], q_format.quantize(q, given["q_scale"])[0] if q_format else q)
    if cache_format in PACKED:
        codes, scales = PACKED[cache_format][0].quantize(given["latent"])
        row = torch.cat([part.contiguous().view(torch.uint8) for part in (codes, scales, k)], dim=1)
    elif cache_format:
        row = cache_format.quantize(row, given["cache_scale"])[0]
    assert torch.equal(bits(given["cache"])[places(cache_format, given["cache"], given["slots"])], bits(row))


@over("geometry", CACHES)
@pytest.mark.parametrize("absent", [["latent_out"], ["k_pe_out"], ["latent_out", "k_pe_out"]], ids="+".join)
def test_the_cache_does_not_depend_on_the_optional_outputs(geometry, absent, device):
    call = geometry.but(norm="row").call(37, device)
    snapshot = call.snapshot()
    call.execute(**dict.fromkeys(absent))
    cache = call.arguments["cache"].clone()
    snapshot.assert_unchanged(but=[out for out in call.outputs if all(out is not call.arguments[n] for n in absent)])
    call.check()
    assert torch.equal(bits(cache), bits(call.arguments["cache"]))


@over("geometry", CACHES)
def test_a_cached_row_has_the_same_bits_alone_and_in_a_batch(geometry, device):
    call = geometry.but(norm="row").call(6000 if device == "cuda" else 40, device)
    call.execute()
    cache = call.arguments["cache"].clone()
    per_token = {name: tensor for name, tensor in call.arguments.items() if name not in ("cache", "weight")}
    for token in (0, 22, 36):
        call.execute(**{name: tensor[token : token + 1] for name, tensor in per_token.items() if len(tensor) > 1})
    assert torch.equal(bits(cache), bits(call.arguments["cache"]))


def test_a_skipped_slot_skips_the_cache_write_alone(device):
    call = CACHES["v4"].call(1, device, IN_PLACE)
    call.arguments["slots"].fill_(-1)
    call.arguments["positions"].fill_(5)
    before = {name: call.arguments[name].clone() for name in ("q_pe", "k_pe", "cache")}
    call.check()
    assert [torch.equal(call.arguments[name], old) for name, old in before.items()] == [False, False, True]


def test_negative_positions_leave_a_model_without_rope_unturned(device):
    call = CACHES["plain"].but(nope_dim=512).call(4, device)
    given = call.arguments
    given["positions"].fill_(-1)
    given["slots"].copy_(torch.arange(4))
    call.execute()
    assert_same_bits(given["q_out"], torch.cat([given["q_nope"], given["q_pe"]], dim=2))
    assert_same_bits(given["cache"][0, :4], torch.cat([given["latent"], given["k_pe"]], dim=1))


def test_a_latent_of_zeros_gets_the_least_scales(device):
    row = one_row(CACHES["v3.2"], device, lambda latent: None)
    assert not row[:512].any()
    assert row[512:528].view(torch.float32).tolist() == [2**-13] * 4
    row = one_row(CACHES["v4"], device, lambda latent: None)
    assert not row[:448].any()
    assert row[448:456].tolist() == [105] * 7 + [0]


def test_a_scale_is_the_least_power_of_two_that_fits_and_a_nan_spoils_one_group(device):
    def fill(latent):
        latent[:512:128] = torch.tensor([336, -448, 450, torch.nan])

    assert one_row(CACHES["v3.2"], device, fill)[512:528].view(torch.float32).tolist() == [1, 1, 2, torch.inf]


@over("geometry", CACHES)
@pytest.mark.parametrize("page_size", [1, 16, 64])
def test_the_cache_that_we_allocate_holds_the_rows(geometry, page_size, device):
    call, cache_format = geometry.call(70, device, IN_PLACE), geometry.options.get("cache_format")
    given = call.arguments
    cache = rk.latent_cache(70 // page_size + 1, page_size, cache_format=cache_format, device=device)
    assert not bits(cache).any()
    given["positions"].random_(100)
    given["slots"].copy_(torch.randperm(70))
    given["latent"].normal_()
    given["k_pe"].normal_()
    call.execute(cache=cache, cache_scale=given["cache_scale"].fill_(1 / 32) if "cache_scale" in given else None)
    rows = read_rows(cache_format, cache, given["slots"], given.get("cache_scale"))
    torch.testing.assert_close(rows, torch.cat([given["latent"], given["k_pe"]], 1).float(), rtol=1 / 16, atol=1e-4)


@pytest.mark.parametrize(("cache_format", "width", "error"), [("v4.1", 528, 2**-5), ("v4.1-fp4", 288, 2**-3)])
def test_v41_rows_decode_to_the_rotated_row(cache_format, width, error, device):
    call = CACHES["v4"].but(cache_format=cache_format).call(70, device, IN_PLACE)
    given, cache = call.arguments, rk.latent_cache(5, 16, cache_format=cache_format, device=device)
    given["positions"].random_(100)
    given["slots"].copy_(torch.randperm(70))
    row = torch.cat([given["latent"].normal_(), given["k_pe"].normal_()], dim=1)
    call.execute(cache=cache)
    assert cache.stride() == (16 * width, width, 1)
    assert not torch.equal(given["k_pe"], row[:, 448:])
    for read, wanted in zip(
        read_rows(cache_format, cache, given["slots"]).split(448, 1), ("latent", "k_pe"), strict=True
    ):
        assert (read - given[wanted]).norm() < error * given[wanted].float().norm()


def test_a_compressed_row_turns_by_its_first_position_and_is_cached_at_its_last(device):
    rows = []
    for ratio, positions in ((4, [6, 7, 8, 11]), (1, [4, 4, 8, 8])):
        torch.manual_seed(0)
        call = latent(0, compress_ratio=ratio, **OWN_TABLE).call(4, device)
        call.arguments["positions"].copy_(torch.tensor(positions))
        call.arguments["slots"].copy_(torch.tensor([0, 1, 2, 3] if ratio > 1 else [-1, 1, -1, 3]))
        call.execute()
        rows.append(call.arguments["cache"])
    assert_same_bits(*rows)


def test_a_v32_cache_of_512_channels_has_no_k_pe():
    assert rk.latent_cache(2, 16, cache_format="v3.2", width=512, device="cpu").shape == (2, 16, 528)


@pytest.mark.parametrize("pages", [1, 3])
def test_a_v4_page_stride_is_rounded_up_to_576(pages):
    assert rk.latent_cache(pages, 64, cache_format="v4", device="cpu").stride() == (37440, 584, 1)


@pytest.mark.parametrize("name", ["static", "v3.2", "v4"])
def test_a_quantized_cache_may_be_held_as_either_byte_type(name, device):
    call = CACHES[name].call(9, device)
    cache = call.arguments["cache"]
    call.check(lambda: call.execute(cache=cache.view(torch.uint8 if name == "static" else torch.float8_e4m3fn)))


def test_q_pe_can_turn_into_a_buffer_that_holds_q_nope_already(device):
    call = CACHES["plain"].call(9, device)
    whole = call.strided(9, 2, 576)
    call.arguments["q_out"] = call.outputs[0] = whole[..., 512:]
    call.check()


@pytest.mark.gpu
@pytest.mark.alone
@over("geometry", CACHES)
@pytest.mark.parametrize("slot", [3273604, 2**23 + 63])
def test_slots_past_two_and_four_gigabytes(geometry, slot):
    call, cache_format = geometry.call(1, "cuda"), geometry.options.get("cache_format")
    cache, slots = rk.latent_cache(slot // 64 + 1, 64, cache_format=cache_format), torch.tensor([slot], device="cuda")
    call.execute(cache=cache, slots=slots)
    call.check()
    where, small = places(cache_format, cache, slots), call.arguments["cache"]
    assert torch.equal(bits(cache)[where], bits(small)[places(cache_format, small, call.arguments["slots"])])
    bits(cache)[where] = 0
    assert not any(pages.any() for pages in bits(cache).split(2**13))


@over("geometry", CACHES)
@pytest.mark.parametrize("norm", [None, "latent", "row"])
def test_no_rotation_has_the_bits_of_negative_positions(geometry, norm, device):
    call = geometry.but(norm=norm).call(37, device)
    before = [out.clone() for out in call.outputs]
    call.execute(positions=torch.full((37,), -1, device=device))
    expected = [bits(out).clone() for out in call.outputs]
    for out, old in zip(call.outputs, before, strict=True):
        out.copy_(old)
    call.op = geometry.but(norm=norm, rotate=False).construct().prepare(device)
    call.execute(positions=None)
    assert call.op.table is None
    assert all(torch.equal(bits(out), wanted) for out, wanted in zip(call.outputs, expected, strict=True))
