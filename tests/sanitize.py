"""Runs every kernel under each tool of compute-sanitizer, and fails on a finding.

    python tests/sanitize.py

Each array has an allocation of its own, with no pool to hide a stray access in.
"""

import copy
import sys
from ctypes import c_char, c_uint32, c_uint64
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen

ROOT = Path(__file__).parent.parent
TOOLS = "memcheck", "racecheck", "synccheck", "initcheck"
SIZES = [3, 0, 270, 9]


def workload():
    import cupy
    import numpy as np
    import reports
    from checker import BF16, C128, F16, F32, F64

    import cublas_grouped as cg
    from cublas_grouped import compat
    from cublas_grouped._backends.common import dequantizing
    from cublas_grouped._core.layer import (
        FirstGradientSpec,
        GradientArrays,
        GradientSpec,
        LayerArrays,
        LayerSpec,
    )
    from cublas_grouped._cuda import launch, program
    from cublas_grouped._cuda.device import probe
    from cublas_grouped._ops import FIRST_GRADIENT, LAYER, LAYER_GRADIENT

    cupy.cuda.set_allocator(None)
    dequantizing._SCRATCH_BYTES = 1
    loaded, build = set(), launch.cubin
    launch.cubin = lambda variant, *rest: loaded.add(variant.name) or build(variant, *rest)
    has_hopper = "hopper" in cg.capabilities().backends

    def ones(dtype, *shape):
        return cupy.asarray(np.ones(shape, dtype))

    def expect(y, value):
        assert np.allclose(y.get().astype(C128), value, rtol=0.01), (y, value)

    def layer(backend, dtype, k, n, has_gradient=True, **options):
        options["backend"], rows, sizes = backend, sum(SIZES), cupy.asarray(SIZES)
        x, bias = ones(dtype, rows, k), ones(dtype, 4, n)
        for w in ones(dtype, 4, k, n), ones(dtype, 4, n, k).swapaxes(1, 2):
            expect(cg.ragged_matmul(x, w, sizes, bias=bias, **options), k + 1)
        expect(cg.ragged_matmul(x, w, SIZES, out=ones(dtype, rows, n), beta=1, **options), k + 1)
        expect(cg.ragged_matmul(ones(dtype, 4, 5, k), w, **options), k)
        for lengths in [SIZES, [3, 9], [2500, 1]] * has_gradient:  # the last is split along k
            x, dy = (ones(dtype, sum(lengths), width) for width in (k, n))
            dw = cg.ragged_matmul(x.T, dy, cupy.asarray(lengths), **options)
            expect(dw, np.reshape(lengths, (-1, 1, 1)))

    def pairs(backend, dtype, step):
        shapes = (np.random.default_rng(0).integers(0, 12, (26, 3)) * step).tolist()
        lefts, rights = ([ones(dtype, s[i], s[j]) for s in shapes] for i, j in ((0, 2), (2, 1)))
        for count in 3, 26:  # a table that travels as a parameter, and one that is uploaded
            results = cg.grouped_gemm(lefts[:count], rights[:count], backend=backend)
            for y, shape in zip(results, shapes, strict=False):
                expect(y, shape[2])
        x, out = ones(dtype, 16, 16), ones(dtype, 16, 16)
        expect(cg.grouped_gemm([x, x], [x, x], out=[out, out], beta=1, backend=backend)[0], 33)

    def partial_sums(dtype):
        x, out, tall = ones(dtype, 9, 7), ones(dtype, 9, 9), ones(dtype, 5000, 11)
        expect(cg.grouped_gemm([x] * 140, x.T, out=[out] * 140, beta=1)[0], 981)
        expect(cg.plan([tall, x], [tall, x], trans_a=True).run()[0], 5000)
        wide = ones(dtype, 5000, 70)  # which is too wide for the kernel of small blocks
        planned = cg.plan([wide, x], [wide, x], trans_a=True, backend="portable")
        expect(planned.run()[0], 5000)

    def small_blocks(dtype):
        x, vector = ones(dtype, 90, 5, 37), ones(F16, 37)  # which is cast
        expect(cg.plan(x, x, trans_b=True).run(), 37)
        for y in cg.plan(x, vector, sum_into=np.arange(90) % 3).run():
            expect(y, 30 * 37)

    def experts(dtype, tokens, hidden, inner):
        ids = cupy.asarray(np.arange(3 * tokens).reshape(tokens, 3) % 3 * 2 - 1)  # one is padding
        x, weights = ones(dtype, tokens, hidden), ones(F32, tokens, 3)
        w_in, w_out = ones(dtype, 4, 2 * inner, hidden), ones(dtype, 4, hidden, inner)
        options = {"activation": "reglu", "trans_b": True}
        expect(cg.moe(x, w_in, w_out, ids, weights, **options), 2 * inner * hidden**2)

        # CuPy has no autograd, so the two halves of the backward pass are called as it would.
        settings = (
            "relu",
            True,
            False,
            1.0,
            None,
            False,
            0.0,
            True,
            None,
            "auto",
            None,
            None,
            (0,) * 4,
        )
        bias = cupy.zeros((4, hidden), dtype)
        arrays = LayerArrays(x, w_in, w_out, None, bias, *[None] * 4, ids, weights)
        _, h, *routing = LAYER.run(arrays, LayerSpec(0, *settings, keeps=True))
        spec = GradientSpec(*settings, *["float32"] * 4, wants_dh=True, is_dw_transposed=True)
        _, dots, dw_out, dbias, dh = LAYER_GRADIENT.run(
            GradientArrays(x, w_out, w_in, bias, weights, h, *routing, *[None] * 6), spec
        )
        expect(dots, [0, inner * hidden**3, inner * hidden**3])
        expect(dw_out[1], tokens * hidden**2), expect(dbias[1], tokens)
        spec = FirstGradientSpec(None, "auto", "float32", "float32", is_dw_transposed=True)
        for gradient in FIRST_GRADIENT.run((x, dh, *routing, None), spec):
            expect(gradient[0], 0), expect(gradient[1], tokens * hidden**2)
        by_rows = ones(dtype, 4, hidden, 2 * inner), ones(dtype, 4, inner, hidden)
        expect(cg.moe(x, *by_rows, ids, weights, activation="reglu"), 2 * inner * hidden**2)
        adapted = cg.LoRA(by_rows[1], ones(F32, 4, inner, 16), ones(F32, 4, 16, hidden), 1 / 16)
        y = cg.moe(x, by_rows[0], adapted, ids, weights, activation="reglu")
        expect(y, 4 * inner * hidden**2)

    def picked(dtype, rows, k, n, groups=4):
        ids = np.arange(rows) % (groups + 1) - 1
        for b in ones(dtype, groups, k, n), ones(dtype, groups, n, k).swapaxes(1, 2):
            y = cg.gather_matmul(ones(dtype, rows, k), b, cupy.asarray(ids))
            expect(y, k * (ids[:, None] >= 0))

    experts(BF16, 700, 328, 40), experts(BF16, 5, 72, 40), experts(F32, 700, 7, 3)
    experts(F16, 5, 8, 8)
    picked(BF16, 9, 72, 40), picked(F64, 300, 9, 17), picked(F64, 2500, 3, 2, groups=1500)
    for dtype, k, n in (F16, 72, 136), (BF16, 33, 7), (F32, 16, 11), (F64, 40, 72), (C128, 9, 17):
        layer("portable", dtype, k, n)
    layer("portable", BF16, 136, 136)  # which fetches ahead
    layer("portable", F32, 40, 72, precision="tf32")
    pairs("portable", F16, 7), pairs("portable", C128, 7)
    partial_sums(F16), partial_sums(F64)
    small_blocks(F16), small_blocks(C128)
    if has_hopper:
        layer("hopper", BF16, 584, 136)  # enough stages to go round the ring
        layer("hopper", F32, 292, 72, has_gradient=False, precision="tf32")
        pairs("hopper", BF16, 8)

    for format in "fp8_e4m3", "fp6_e3m2", "mxfp4", "nvfp4", "int4":
        weights = copy.deepcopy(cg.quantize(ones(BF16, 4, 900, 70), format))  # as a pickle would
        expect(weights.dequantize(), 1)
        short, tall = [1, 0, 40, 2], [3, 0, 370, 9]
        for backend, sizes in ("auto", short), ("auto", SIZES), ("auto", tall), ("portable", SIZES):
            x = ones(BF16, sum(sizes), 900)
            expect(cg.ragged_matmul(x, weights, cupy.asarray(sizes), backend=backend), 900)

    for block in None, (-1, 1):
        weights, x = (
            cg.quantize(ones(BF16, 4, 900, 328), "fp8_e4m3", block=block),
            ones(BF16, sum(SIZES), 900),
        )
        for backend, result in ("auto", BF16), ("auto", F32), ("portable", BF16):
            options = {"out_dtype": result, "backend": backend}
            expect(
                cg.ragged_matmul(x, weights, cupy.asarray(SIZES), precision="fp8", **options), 900
            )
        expect(cg.ragged_matmul(cg.quantize_rows(x), weights, SIZES), 900)
    packed = [cg.quantize(ones(BF16, 4, *shape), "fp8_e4m3") for shape in ((144, 384), (192, 144))]
    ids = cupy.asarray(np.arange(2100).reshape(700, 3) % 3 - 1)
    for options in {"precision": "fp8"}, {"backend": "portable"}:
        y = cg.moe(
            ones(BF16, 700, 144), *packed, ids, ones(F32, 700, 3), activation="reglu", **options
        )
        expect(y, 2 * 192 * 144**2)

    x, w, wild = ones(F32, 12, 6), ones(F32, 2, 6, 4), cupy.asarray([-5, 2**40])
    expect(compat.ragged_dot(x, w, cupy.asarray([0, 0, 12]), group_offset=cupy.asarray([1])), 6)
    for backend in "portable", "cublas":
        expect(cg.ragged_matmul(x, w, wild, backend=backend), 6)
        assert reports.take()
    expect(cg.ragged_matmul(x, w, [5, 7], bias=ones(F32, 2, 4), backend="cublas"), 7)
    assert cg.ragged_matmul(x[:0], w, wild).size == 0 and reports.take()
    if has_hopper:
        expect(cg.ragged_matmul(ones(BF16, 12, 8), ones(BF16, 2, 8, 8), wild, backend="hopper"), 8)
        assert reports.take()

    table = cupy.zeros(16, "uint8")
    parameters = (c_char * 3968)(1), c_uint64(table.data.ptr), c_uint32(16)
    launch.Launcher(program.WRITER, probe(0), parameters, 1, 248).launch(0)
    expect(table[:1], 1)

    families = {path.stem for path in (ROOT / "cublas_grouped/_kernels").glob("*.cu")}
    missed = {name for name in families - loaded if has_hopper or "hopper" not in name}
    assert not missed, missed


def main():
    # cuda.bindings probes for functions that a driver may lack, which counts as an API error.
    options = "--error-exitcode", "1", "--report-api-errors", "no", "--show-backtrace", "no"
    program = sys.executable, __file__, "workload"
    commands = {tool: ["compute-sanitizer", "--tool", tool, *options, *program] for tool in TOOLS}
    running = {
        tool: Popen(c, stdout=PIPE, stderr=STDOUT, text=True) for tool, c in commands.items()
    }
    for tool, process in running.items():
        print(f"{tool}:\n{process.communicate()[0]}", flush=True)
    failed = [tool for tool, process in running.items() if process.returncode]
    sys.exit(f"Findings from {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    workload() if sys.argv[1:] == ["workload"] else main()
