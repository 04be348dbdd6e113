"""Every kind of variant compiles without a GPU, and its PTX has the shape that makes it fast."""

import io
import re
import struct

import pytest
import torch
from elftools.elf.elffile import ELFFile

from tests.support import oracle, quantized_oracle
from tests.support.geometries import COMPILED, ENGINE_FORMS, LATENT, MODEL_FORMS, NARROW, QUANTIZED, WIDE, activation
from tests.support.parameters import over


def widest(ptx, instruction):
    """The widest global access, in bits."""
    accesses = re.findall(rf"\b{instruction}\.global\S*?(?:\.v(\d))?\.[bufs](\d+)\s", ptx)
    return max(int(count or 1) * int(bits) for count, bits in accesses)


def stack_bytes(cubin):
    """The local memory that the assembler gave the kernel, as when it spills registers. The PTX does not show it."""
    attributes = ELFFile(io.BytesIO(cubin)).get_section_by_name(".nv.info").data()
    frames = re.findall(rb"\x04\x11\x08\x00.{4}(.{4})", attributes, re.DOTALL)  # EIATTR_FRAME_SIZE
    return max(struct.unpack("I", size)[0] for size in frames)


def compiled(geometry, arch):
    artifacts = geometry.construct().compile(arch)
    assert artifacts
    for artifact in artifacts:
        assert f".target {arch}" in artifact.ptx
        assert artifact.cubin.startswith(b"\x7fELF")
        assert ".local" not in artifact.ptx
    return [artifact.ptx for artifact in artifacts]


@over("geometry", WIDE)
@pytest.mark.parametrize(
    ("arch", "alignment", "bits"), [("sm_90a", 16, 128), ("sm_100a", 16, 128), ("sm_100a", 32, 256)]
)
def test_wide_accesses(geometry, arch, alignment, bits):
    """Small launches may spread over more threads, with shorter vectors. The largest never do."""
    geometry = geometry.but(alignment=alignment)
    variants, op = compiled(geometry, arch), geometry.construct()
    specs = [op._spec(alignment, mode) for mode in op._modes()]
    vectors = [8 * spec.dtype.itemsize * tiling.vector for spec in specs for tiling in spec.tilings()]
    for instruction in ("ld", "st"):
        widths = [widest(ptx, instruction) for ptx in variants]
        assert max(widths) == widths[-1] == bits
        assert all(width >= vector for width, vector in zip(widths, vectors, strict=True))


@over("geometry", NARROW)
@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_narrow_geometries(geometry, arch):
    assert all(widest(ptx, "st") < 128 for ptx in compiled(geometry, arch))


@over("geometry", ENGINE_FORMS)
@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_engine_forms(geometry, arch):
    assert all(".entry rk_fused_bf16" in ptx for ptx in compiled(geometry, arch))


@over("geometry", QUANTIZED)
@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_quantizers(geometry, arch):
    in_hardware = arch == "sm_100a" and quantized_oracle.is_fp4(geometry.options["quantize"])
    for artifact in geometry.construct().compile(arch):
        assert ("e2m1x2" in artifact.ptx) == in_hardware
        assert not re.search(r"\b(ld|st)\.global", artifact.ptx.split("griddepcontrol.wait")[0])
        assert ".local" not in artifact.ptx
        assert stack_bytes(artifact.cubin) == 0


@over("geometry", {name: each for name, each in LATENT.items() if name not in MODEL_FORMS})
@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_latent_forms(geometry, arch):
    for artifact in geometry.construct().compile(arch):
        assert ".entry rk_latent_" in artifact.ptx
        assert ".nc" not in artifact.ptx
        assert stack_bytes(artifact.cubin) == 0


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        *((name, "sm_90a") for name in ("form-v4", "form-kimi-k3", "form-glm-5-next", "form-v4.1-fp4", "indexer-v4")),
        *((name, "sm_100a") for name in ("form-v3.2-indexer", "form-v4.1", "form-v4.1-fp4")),
    ],
)
def test_the_options_of_one_model(name, arch):
    for artifact in COMPILED[name].construct().compile(arch):
        assert ".nc" not in artifact.ptx
        assert stack_bytes(artifact.cubin) == 0


@over("geometry", {"fused": ENGINE_FORMS["padding-slot"], "latent": LATENT["latent-padding-slot"]})
def test_the_padding_slot_is_compared_in_64_bits(geometry):
    for ptx in compiled(geometry.but(padding_slot=2**31 + 5), "sm_90a"):
        assert re.search(rf"setp\.(ne|eq)\.[bsu]64\s.*, {2**31 + 5};", ptx)


@pytest.mark.parametrize("rotate", [False, True])
def test_only_a_latent_kernel_that_rotates_multiplies(rotate):
    for ptx in compiled(LATENT["deepseek-absorbed"].but(rotate=rotate), "sm_90a"):
        assert bool(re.search(r"\b(fma|mul)\.(rn\.)?f32", ptx)) == rotate
        assert "griddepcontrol.launch_dependents" in ptx


@pytest.mark.parametrize("name", [*oracle.GATED, *oracle.PLAIN])
@pytest.mark.parametrize(("arch", "dtype"), [("sm_90a", torch.bfloat16), ("sm_100a", torch.float32)])
def test_every_activation(name, arch, dtype):
    geometry = activation(name, 4096, dtype=dtype, **dict(oracle.ACTIVATIONS)[name])
    assert widest(compiled(geometry, arch)[-1], "st") == 128


@over("geometry", {name: WIDE[name] for name in ("neox", "fused", "gated")})
@pytest.mark.parametrize(("arch", "pdl"), [("sm_80", False), ("sm_89", False), ("sm_103a", True), ("sm_120a", True)])
def test_other_architectures(geometry, arch, pdl):
    assert all(("griddepcontrol" in ptx) == pdl for ptx in compiled(geometry, arch))


@over("geometry", WIDE)
def test_nothing_is_read_before_the_pdl_wait(geometry):
    for ptx in compiled(geometry, "sm_90a"):
        before, after = ptx.split("griddepcontrol.wait")
        assert "griddepcontrol.launch_dependents" in after
        assert not re.search(r"\b(ld|st)\.(global|relaxed)", before)
        assert ".nc" not in ptx


@pytest.mark.parametrize(("head_dim", "lines"), [(64, 1), (128, 2)])
def test_one_prefetch_for_each_line_of_a_head(head_dim, lines):
    assert {ptx.count("prefetch.global") for ptx in compiled(WIDE["neox"].but(head_dim=head_dim), "sm_90a")} == {lines}


def test_pdl_can_be_turned_off():
    assert not any("griddepcontrol" in ptx for ptx in compiled(WIDE["neox"].but(pdl=False), "sm_90a"))


def test_alignment_lowers_the_accesses():
    assert all(
        widest(ptx, "ld") == widest(ptx, "st") == 32 for ptx in compiled(WIDE["neox"].but(alignment=4), "sm_90a")
    )


def test_fp8_needs_sm_89():
    assert "e4m3x2" in compiled(WIDE["fused-fp8"], "sm_89")[0]
    with pytest.raises(RuntimeError, match="sm_89 or later, got sm_80"):
        WIDE["fused-fp8"].construct().compile("sm_80")
    with pytest.raises(RuntimeError, match="sm_89 or later, got sm_80"):
        QUANTIZED["silu-nvfp4-rows"].construct().compile("sm_80")


@pytest.mark.parametrize(("arch", "in_hardware"), [("sm_80", False), ("sm_100", False), ("sm_120a", True)])
def test_fp4_is_converted_in_software_where_the_target_lacks_it(arch, in_hardware):
    assert all(("e2m1x2" in ptx) == in_hardware for ptx in compiled(QUANTIZED["silu-mxfp4-rows"], arch))


@pytest.mark.parametrize(
    ("arch", "error"), [("sm_75", ValueError), ("sm_999", ValueError), ("hopper", ValueError), (90, TypeError)]
)
def test_bad_architecture(arch, error):
    with pytest.raises(error, match=f"arch must .*{arch}"):
        WIDE["neox"].construct().compile(arch)
