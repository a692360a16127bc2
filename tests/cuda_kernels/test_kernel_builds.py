"""Every kernel variant builds with NVRTC, and its machine code is sound. Neither needs a GPU."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import cycle, permutations, product

import machine_code
import pytest
from devices import H20, H100, OTHERS
from experts import ACTIVATIONS, SWIGLU
from processes import ROOT

from cublas_grouped._backends.common import (
    blend,
    convert_gpu,
    list_staging,
    passes,
    ragged_launch,
)
from cublas_grouped._backends.cublas import fill, group_pointers
from cublas_grouped._backends.hopper import OLDEST_NVRTC, fp8, gated
from cublas_grouped._backends.hopper import lists as hopper_list
from cublas_grouped._backends.hopper import ragged as hopper
from cublas_grouped._backends.portable import few_rows, small_lists
from cublas_grouped._backends.portable import lists as portable_list
from cublas_grouped._backends.portable import ragged as portable
from cublas_grouped._backends.portable.ragged import Reading
from cublas_grouped._backends.portable.tiles import choose, decoding, large
from cublas_grouped._core.dtypes import (
    BFLOAT16,
    EXACT,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT64,
    TYPES,
    Arithmetic,
    accumulator,
    promote,
)
from cublas_grouped._core.problem import Form
from cublas_grouped._cuda import compiler, install, program
from cublas_grouped._quant.formats import FORMATS, PACKED

pytestmark = pytest.mark.skipif(bool(install.nvrtc().error), reason="needs NVRTC")

HALF, SINGLE = EXACT[FLOAT16], EXACT[FLOAT32]
ARITHMETIC = [each for each in Arithmetic if each is not HALF]  # which has the tiles of bfloat16
DECODERS = "fp8_e4m3_blocks", "fp6_e3m2", "mxfp4", "nvfp4", "fp8_e4m3_columns"
DECODERS += "fp8_e4m3_32", "int8_64_zeros", "int4_32_zeros"
SIDES = 16, 32, 64, 128
# Rows, columns and k, with None for the ragged one.
LAYERS = [
    *product([None], SIDES, [*SIDES, 4096]),
    *product([16], [16, 32], [*SIDES, 4096]),
    *product(SIDES, SIDES, [None]),
]
FEW_LAYERS = [(None, 128, 4096), (None, 16, 16), (16, 32, 4096), (128, 128, None), (16, 16, None)]


def assert_clean_builds(variants, architecture, spill_bytes=0):
    def build(variant):
        binary, report = compiler.build(variant, architecture)
        assert binary.startswith(b"\x7fELF")
        frame, stores, loads = map(int, re.findall(r"(\d+) bytes (?:stack frame|spill)", report))
        assert frame <= spill_bytes and (spill_bytes or stores == loads == 0), (variant, report)
        assert not re.search("serialized|Performance Loss|ignored|warning", report), report
        if variant.name.startswith("hopper"):
            code = machine_code.disassemble(binary)
            assert not machine_code.overtaking_signals(*code), variant
            assert not machine_code.overwritten_operands(*code), variant

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        assert list(pool.map(build, set(variants)))


@pytest.mark.parametrize("form", Form, ids=lambda form: form.value)
@pytest.mark.exhaustive
def test_hopper_neither_spills_nor_serialises(form):
    types = [(half, half, overlapped) for half in (BFLOAT16, FLOAT16) for overlapped in (0, 1)]
    types += [(BFLOAT16, FLOAT32, 0), (FLOAT16, FLOAT32, 0)]
    types += [] if form is Form.K else [(FLOAT32, FLOAT32, 0)]
    variants = [
        hopper.variant(operand, result, form, k_major, overlapped)
        for operand, result, overlapped in types
        for k_major in ([False] if form is Form.K else [False, True])
    ]
    assert_clean_builds(variants, "sm_90a")


@pytest.mark.parametrize("format", DECODERS)
@pytest.mark.exhaustive
def test_each_decoder_neither_spills_nor_serialises(format):
    kinds = [(BFLOAT16, BFLOAT16, Form.ROWS, True, 1), (FLOAT16, FLOAT16, Form.BATCH, True, 1)]
    kinds += [(BFLOAT16, FLOAT32, Form.ROWS, True, 0)]
    shapes = hopper.SHORT, hopper.TALL
    variants = [hopper.variant(*kind, shape, FORMAT=format) for kind in kinds for shape in shapes]
    variants += (hopper.variant(*kind, FORMAT=format, TRANSPOSED=1) for kind in kinds[:2])
    assert_clean_builds(variants, "sm_90a", 16 * (format in DECODERS[4:]))  # for their scales


@pytest.mark.exhaustive
def test_adapters_neither_spill_nor_serialise():
    kind, macros = (BFLOAT16, BFLOAT16, Form.ROWS, True, 1), passes.activation_macros(SWIGLU)
    others = {}, {"GATHERED": 1}, {"FORMAT": "int4_64"}, {"FORMAT": "nvfp4", "TRANSPOSED": 1}
    variants = [hopper.variant(*kind, LOW_RANK=1, **more) for more in others]
    variants += (gated.variant(BFLOAT16, LOW_RANK=1, **macros, **more) for more in others[:2])
    for shape in hopper.SHORT, hopper.TALL:
        own = macros | {"LOW_RANK": 1, "FORMAT": "mxfp4"}
        variants.append(hopper.activating_variant(BFLOAT16, True, SWIGLU, shape, **own))
    assert_clean_builds(variants, "sm_90a")


@pytest.mark.exhaustive
def test_two_stacks_neither_spill_nor_serialise():
    macros = passes.activation_macros(SWIGLU) | {"TWO_STACKS": 1}
    variants = [fp8.variant(BFLOAT16, FLOAT32, False, SWIGLU, FORMAT=DECODERS[0], **macros)]
    for k_major, more in (False, {}), (True, {"GATHERED": 1}), (True, {"FORMAT": "nvfp4"}):
        variants.append(hopper.activating_variant(BFLOAT16, k_major, SWIGLU, **macros, **more))
    for k_major, more in (False, {}), (True, {"FORMAT": "int4_64", "TRANSPOSED": 1}):
        variants.append(
            hopper.variant(BFLOAT16, BFLOAT16, Form.ROWS, k_major, 1, TWO_STACKS=1, **more)
        )
    assert_clean_builds(variants, "sm_90a")
    tall, aligned = large(choose(HALF, None, 4096, 4096, H100), H100), Reading(True, 16)
    kind = FLOAT32, Form.ROWS, replace(tall, panels=2), aligned, aligned
    assert_clean_builds([portable.variant(*kind, **macros)], "sm_90a", PORTABLE_SPILL)


def test_an_operand_that_is_decoded_over_a_running_product_is_found(monkeypatch):
    """With one product left running, the next unit is decoded into the registers that it reads."""
    variant = hopper.variant(BFLOAT16, BFLOAT16, Form.ROWS, True, 1, hopper.TALL, FORMAT="mxfp4")
    wait = "stage = stages.acquire(kTallBytes);\n      wgmma_wait<"
    edited = compiler.source(variant.name).replace(f"{wait}0>", f"{wait}1>")
    monkeypatch.setattr(compiler, "source", lambda name: edited)
    binary, _ = compiler.build(variant, "sm_90a")
    assert machine_code.overwritten_operands(*machine_code.disassemble(binary))


def fp8_variant(result=BFLOAT16, name=None, format="fp8_e4m3_blocks"):
    activation = name and ACTIVATIONS[name]
    macros = passes.activation_macros(activation) if name else {}
    return fp8.variant(BFLOAT16, result, result.size == 2, activation, FORMAT=format, **macros)


@pytest.mark.exhaustive
def test_fp8_neither_spills_nor_serialises():
    variants = [fp8_variant(), fp8_variant(FLOAT32), fp8_variant(format="fp8_e4m3_columns")]
    variants += (fp8_variant(FLOAT32, name) for name in ("gated-silu", "gpt-oss"))
    assert_clean_builds(variants, "sm_90a")
    assert_clean_builds([fp8_variant(FLOAT32, "limit")], "sm_90a", 32)  # within its epilogue


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90a"])
@pytest.mark.exhaustive
def test_conversions_build(architecture):
    variants = []
    for format in map(FORMATS.get, DECODERS):
        variants.append(convert_gpu.variant(format, "Coded", "Repacked"))
        checkpoint = f"Checkpoint<{'PowerOfTwo' if format.name == 'mxfp4' else 'float32'}>"
        for other in ["Plain<bfloat16>", checkpoint, "Plain<float64>"][
            : 1 + 2 * (format in PACKED)
        ]:
            variants += (convert_gpu.variant(format, *x) for x in permutations([other, "Repacked"]))
    assert_clean_builds(variants, architecture, spill_bytes=32)


def portable_variants(arithmetic, layers, device, load_bytes=16, b_k_major=False, **macros):
    for rows, columns, k in layers:
        tile, form = choose(arithmetic, rows, columns, k, device), Form.ROWS if k else Form.K
        a, b = Reading(k is not None, load_bytes), Reading(b_k_major, load_bytes)
        yield portable.variant(tile.operand, form, tile, a, b, **macros)


def fused_variants(device, formats=DECODERS):
    """Those that decode, fetch ahead or activate, and that for a short ragged k."""
    aligned, macros = Reading(True, 16), passes.activation_macros(SWIGLU)
    tall = large(choose(EXACT[BFLOAT16], None, 4096, 4096, device), device)
    tiles = [decoding(BFLOAT16, FORMATS[x], k, 1, device) for x in formats for k in (256, None)]
    for tile in tall, *tiles:
        yield portable.variant(BFLOAT16, Form.ROWS, tile, aligned, aligned)
    for format, k in zip(formats, cycle([None, 256])):
        tile = decoding(BFLOAT16, FORMATS[format], k, 1, device, is_transposed=True)
        yield portable.variant(BFLOAT16, Form.ROWS, tile, aligned, aligned, TRANSPOSED=1)
    yield portable.variant(BFLOAT16, Form.K, tall, Reading(False, 16), Reading(False, 16))
    shallow, across = portable.shallow_tile(EXACT[BFLOAT16], device), Reading(False, 16)
    yield portable.variant(BFLOAT16, Form.K, shallow, across, across, FEW_GROUPS=1)
    for tile in replace(tall, panels=2), decoding(BFLOAT16, FORMATS["mxfp4"], 256, 2, device):
        yield portable.variant(FLOAT32, Form.ROWS, tile, aligned, aligned, **macros)


def list_variants(device, which=slice(None), kinds=((portable_list.ANY_LAYOUT, False),)):
    for arithmetic in ARITHMETIC:
        yield portable_list.reducer_variant(arithmetic.operand, arithmetic.operand)
        for has_chains in False, True:
            yield small_lists.variant(arithmetic.operand, arithmetic.operand, has_chains)
        yield list_staging.variant(arithmetic.operand, FLOAT16)
        for tile, kind in product(portable_list.tiles(arithmetic, device)[which], kinds):
            yield portable_list.variant(tile.operand, tile, *kind)


# Spilling a few addresses is faster than giving up a block. Spilled sums would take far more.
PORTABLE_SPILL = 96


@pytest.mark.parametrize("arithmetic", ARITHMETIC, ids=str)
@pytest.mark.exhaustive
def test_every_portable_tile_on_hopper(arithmetic):
    assert_clean_builds(portable_variants(arithmetic, LAYERS, H100), "sm_90a", PORTABLE_SPILL)


@pytest.mark.exhaustive
def test_nested_sizes():
    forms = Form.ROWS, Form.K
    variants = [hopper.variant(BFLOAT16, BFLOAT16, form, False, True, NESTED=1) for form in forms]
    variants += portable_variants(SINGLE, FEW_LAYERS, H100, NESTED=1)
    variants.append(ragged_launch.sum_variant(FLOAT32, FLOAT32, NESTED=1))
    assert_clean_builds(variants, "sm_90a", PORTABLE_SPILL)


@pytest.mark.exhaustive
def test_every_list_tile_on_hopper():
    kinds = (portable_list.ANY_LAYOUT, False), (1 << 1, False), (1 << 0, True)
    assert_clean_builds(list_variants(H100, kinds=kinds), "sm_90a", PORTABLE_SPILL)


@pytest.mark.exhaustive
def test_hopper_lists_neither_spill_nor_serialise():
    variants = [
        hopper_list.variant(BFLOAT16, BFLOAT16, {1}),
        hopper_list.variant(FLOAT16, FLOAT16, {0, 1, 2, 3}),
        hopper_list.variant(BFLOAT16, FLOAT32, {2}),
        hopper_list.variant(FLOAT32, FLOAT32, {1, 3}),
    ]
    assert_clean_builds(variants, "sm_90a")


@pytest.mark.parametrize("device", [H100, *OTHERS[:4], OTHERS[5]], ids=lambda device: device.name)
@pytest.mark.exhaustive
def test_portable_on_each_architecture(device):
    variants = [
        *portable_variants(HALF, FEW_LAYERS[:1], device, load_bytes=2),
        *portable_variants(SINGLE, FEW_LAYERS[:2], device, load_bytes=4),
        *portable_variants(SINGLE, FEW_LAYERS[:1], device, b_k_major=True),
        *(v for kind in ARITHMETIC for v in portable_variants(kind, FEW_LAYERS, device)),
        *(ragged_launch.sum_variant(operand, operand) for operand in TYPES),
        *list_variants(device, slice(1)),
        *fused_variants(device, DECODERS[:1] + DECODERS[2:4] + DECODERS[-1:]),
    ]
    spill = PORTABLE_SPILL if device.multiprocessor_shared_bytes > 100 << 10 else 0
    assert_clean_builds(variants, "sm_{}{}".format(*device.compute_capability), spill)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_86", "sm_89", "sm_100", "sm_120"])
@pytest.mark.exhaustive
def test_what_surrounds_the_products_on_each_architecture(architecture):
    variants = [*pass_variants([SWIGLU]), few_rows.variant(INT64, BFLOAT16, BFLOAT16, False)]
    variants += [fill.variant(BFLOAT16, BFLOAT16)]
    variants += [blend.variant(BFLOAT16, BFLOAT16), group_pointers.VARIANT, program.WRITER]
    assert_clean_builds(variants, architecture)
    conversions = (convert_gpu.variant(x, "Repacked", "Plain<bfloat16>") for x in PACKED)
    assert_clean_builds(conversions, architecture, spill_bytes=32)


@pytest.mark.parametrize("device", [H100, H20, *OTHERS], ids=lambda device: device.name)
def test_every_portable_tile_fits_in_shared_memory(device):
    for arithmetic, layer in product(ARITHMETIC, LAYERS):
        tile = choose(arithmetic, *layer, device)
        assert fits(tile, device)
    for format, k, panels in product(FORMATS.values(), (128, 256, None), (1, 2)):
        tile = decoding(BFLOAT16, format, k, panels, device)
        assert fits(tile, device) and fits(tile.gathering(device), device), tile
    tile = large(choose(HALF, None, 4096, 4096, device), device)
    assert fits(tile, device) and tile.fetches_ahead == (
        device.multiprocessor_shared_bytes > 1 << 17
    )


def fits(tile, device):
    return 0 < tile.blocks * (tile.shared_bytes + 1024) <= device.multiprocessor_shared_bytes


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90a"])
@pytest.mark.exhaustive
def test_helpers_build(architecture):
    casts = {(promote(*types), types[0]) for types in product(TYPES, TYPES)}
    blends = (blend.variant(*types) for types in [*casts, (FLOAT16, FLOAT32), (BFLOAT16, FLOAT32)])
    fills = (fill.variant(*types) for types in casts if types[0] is types[1] or FLOAT32 in types)
    assert_clean_builds([group_pointers.VARIANT, *blends, *fills], architecture)


def pass_variants(activations, dtype=BFLOAT16, count=8):
    variant = compiler.Variant.of
    wide = accumulator(dtype)
    for has_two_digits in 0, 1:
        yield variant("sort_slots", ID="i64", TWO_DIGITS=has_two_digits)
    yield variant("find_offsets", ID="i64")
    yield variant("check_sizes")
    for of_tokens in 0, 1:
        types = {"ROW": dtype, "WEIGHT": dtype, "BIAS": wide, "RESULT": dtype, "WIDE": wide}
        yield variant("bias_gradient", **types, COUNT=count, OF_TOKENS=of_tokens)
    yield variant("sort_few_rows", ID="u8", PIECE="uint4")
    yield variant("spread_rows", PIECE="uint4")
    yield variant("spread_weighted_rows", ROW=dtype, WEIGHT=FLOAT32, COUNT=count)
    if dtype.size == 2:
        yield variant("narrow_factors", RESULT=dtype)
    yield variant("convert_rows", SOURCE=dtype, TARGET="u8")
    yield variant("convert_rows", SOURCE="u8", TARGET=dtype)
    for batch in 2, 8:
        types = {"ROW": dtype, "WEIGHT": FLOAT32, "RESULT": dtype, "WIDE": wide}
        yield variant("sum_slots", **types, COUNT=count, BATCH=batch)
    for macros in map(passes.activation_macros, activations):
        yield variant("activate_rows", RESULT=dtype, COUNT=min(count, 4), **macros)
        yield variant(
            "activation_gradient",
            ROW=dtype,
            WEIGHT=dtype,
            DOT=dtype,
            WIDE=wide,
            COUNT=count,
            **macros,
        )


def gated_variant(dtype, name="gated-silu", **macros):
    return gated.variant(dtype, **passes.activation_macros(ACTIVATIONS[name]), **macros)


def activating_variant(name, shape=hopper.TALL, **macros):
    macros |= passes.activation_macros(activation := ACTIVATIONS[name])
    return hopper.activating_variant(BFLOAT16, "FORMAT" in macros, activation, shape, **macros)


@pytest.mark.exhaustive
def test_activations_and_gathers_in_a_product():
    variants = [activating_variant(name) for name in ("gated-silu", "gpt-oss", "gelu")]
    variants += [
        activating_variant("gated-silu", hopper.SHORT, FORMAT=name) for name in DECODERS[:4]
    ]
    variants += [
        hopper.variant(BFLOAT16, BFLOAT16, form, False, True, GATHERED=role)
        for form, role in ((Form.ROWS, 1), (Form.K, 1), (Form.K, 2))
    ]
    variants.append(hopper.variant(FLOAT16, FLOAT32, Form.ROWS, False, False, GATHERED=1))
    variants += [
        hopper.variant(BFLOAT16, FLOAT32, Form.K, False, False, ADDS_IN_CACHE=1, **gathered)
        for gathered in ({}, {"GATHERED": 1}, {"GATHERED": 2})
    ]
    assert_clean_builds(variants, "sm_90a")
    variants = [few_rows.variant(INT64, x, x, k) for x in (FLOAT16, FLOAT32) for k in (False, True)]
    assert_clean_builds(variants, "sm_80")


@pytest.mark.exhaustive
def test_the_passes_and_the_gated_epilogue():
    assert_clean_builds(pass_variants(ACTIVATIONS.values()), "sm_90a")
    assert_clean_builds(pass_variants([SWIGLU], FLOAT32, 1), "sm_75")
    assert_clean_builds(pass_variants([SWIGLU], FLOAT16), "sm_90a")
    in_float64 = pass_variants([SWIGLU, ACTIVATIONS["limit"]], FLOAT64, 2)
    assert_clean_builds(in_float64, "sm_90a", 16)  # around a call of the slow division
    assert_clean_builds([gated_variant(half) for half in (BFLOAT16, FLOAT16)], "sm_90a")
    assert_clean_builds([gated_variant(BFLOAT16, "limit")], "sm_90a", PORTABLE_SPILL)


@pytest.mark.exhaustive
def test_one_of_each_family():
    """CI runs this with CUDA 12 too, whose spills are no fault of the source."""
    half = BFLOAT16, BFLOAT16
    variants = [
        *(hopper.variant(*half, form, False, True) for form in (Form.ROWS, Form.K)),
        hopper.variant(FLOAT32, FLOAT32, Form.BATCH, False, False),
        *(
            hopper.variant(*half, Form.ROWS, True, True, shape, FORMAT=format)
            for format, shape in zip(DECODERS, cycle([hopper.SHORT, hopper.TALL]))
        ),
        hopper_list.variant(FLOAT16, FLOAT16, {1, 3}),
        *(v for kind in ARITHMETIC for v in portable_variants(kind, FEW_LAYERS[::3], H100)),
        *list_variants(H100, slice(-1, None), [(1 << 1, True)]),
        ragged_launch.sum_variant(*half, NESTED=1),
        *portable_variants(HALF, FEW_LAYERS[1:2], H100, GROUP_RANGE=1),
        convert_gpu.variant(FORMATS["fp8_e4m3_blocks"], "Plain<bfloat16>", "Repacked"),
        convert_gpu.variant(FORMATS["mxfp4"], "Repacked", "Checkpoint<PowerOfTwo>"),
        blend.variant(*half),
        fill.variant(*half),
        gated_variant(BFLOAT16, GATHERED=1),
        fp8_variant(FLOAT32, "gated-silu"),
        *fused_variants(H100, DECODERS[:1]),
        activating_variant("gpt-oss"),
        hopper.variant(*half, Form.K, False, True, GATHERED=2),
        few_rows.variant(INT64, *half, False),
        *pass_variants([SWIGLU]),
        group_pointers.VARIANT,
        compiler.Variant("check_sizes"),
        program.WRITER,
    ]
    families = {path.stem for path in (ROOT / "cublas_grouped/_kernels").glob("*.cu")}
    assert {variant.name for variant in variants} == families
    if install.nvrtc().version < OLDEST_NVRTC:
        variants = [variant for variant in variants if "hopper" not in variant.name]
    assert_clean_builds(variants, "sm_90a", spill_bytes=256)
    assert_clean_builds(portable_variants(HALF, FEW_LAYERS[:1], OTHERS[0]), "sm_80", 256)


@pytest.mark.exhaustive
def test_no_kernel_that_overlaps_another_reads_through_the_cache_for_constants():
    """PTX allows ld.global.nc only for what nothing writes while the kernel runs."""
    for variant in pass_variants([SWIGLU]):
        assert b"ld.global.nc" not in compiler.build(variant, "compute_90")[0], variant


@pytest.mark.parametrize("role", [1, 2])
def test_a_proxy_fence_stands_between_gathered_rows_and_wgmma(role):
    variant = hopper.variant(BFLOAT16, BFLOAT16, Form.K, False, True, GATHERED=role)
    before_the_products = compiler.build(variant, "compute_90a")[0].partition(b"wgmma.mma_async")[0]
    assert b"fence.proxy.async" in before_the_products.rpartition(b"mbarrier.try_wait")[2]
