"""Which of cuBLAS's calls a product gets, and the releases on which each is kept away."""

from dataclasses import replace

import checker
import numpy as np
import pytest
from arrays import convert
from checker import BF16, C64, F16, F32, F64
from devices import H100, OTHERS
from experts import error, inputs, reference
from harness import FORMS, Runner, fetch, integers
from processes import python

import cublas_grouped as cg
from cublas_grouped._backends import select
from cublas_grouped._backends.cublas import releases
from cublas_grouped._core.dtypes import BFLOAT16, EXACT, FLOAT64
from cublas_grouped._cuda import install
from cublas_grouped._cuda.cublas import Shape
from cublas_grouped._cuda.device import probe
from cublas_grouped._cuda.install import Component

pytestmark = pytest.mark.fakeable

B200, RTX_5090 = OTHERS[3], OTHERS[5]
GROUPED_GEMM, GROUPED_BATCHED = "cuBLASLt's grouped GEMM for all", "cublasGemmGroupedBatchedEx for"


def with_cublas(device, *version):
    return replace(device, cublas=lambda: Component(version))


@pytest.fixture
def cublas(no_plans):
    return Runner("cublas")


@pytest.fixture
def new_cublas(cublas):
    """Is a runner for a card and a release on which cuBLASLt's grouped GEMM may run."""
    if reason := releases.grouped_gemm_refusal(probe(0)):
        pytest.skip(reason)
    return cublas


@pytest.fixture
def old_cublas(cublas, monkeypatch):
    """Is a runner that takes cuBLAS for a release with faulty GEMMs and no grouped one."""
    monkeypatch.setattr(install, "cublas", lambda: Component((13, 1, 0)))
    releases.sound_algorithm.cache_clear()
    return cublas


def explained(function, *arguments, **options):
    """Returns what `explain` says of cuBLAS's calls."""
    lines = repr(cg.explain(function, *arguments, backend="cublas", **options)).splitlines()
    return [line.removeprefix("cuBLAS:").strip() for line in lines if line.startswith("cuBLAS:")]


# ---- Releases


@pytest.mark.parametrize(
    ("device", "sound", "unsound"),
    [
        (H100, [(13, 8, 0), (13, 11, 0), (14, 0, 0)], [(12, 9, 1), (13, 4, 1), (13, 7, 0)]),
        (B200, [(13, 4, 0), (13, 8, 1), (13, 11, 0)], [(13, 2, 0), (13, 7, 0), (13, 8, 0)]),
        (replace(B200, compute_capability=(11, 0)), [(13, 11, 0)], [(13, 7, 0)]),
        (OTHERS[0], [], [(13, 11, 0)]),
        (RTX_5090, [], [(13, 11, 0)]),
    ],
    ids=["Hopper", "Blackwell", "Thor", "Ampere", "GeForce"],
)
def test_the_grouped_gemm_runs_only_on_sound_releases(device, sound, unsound):
    versions = sound + unsound
    taken = [x for x in versions if not releases.grouped_gemm_refusal(with_cublas(device, *x))]
    assert taken == sound


def test_which_single_gemms_are_checked():
    versions = (12, 6, 1), (12, 6, 3), (13, 7, 0), (13, 8, 0)
    checked = [releases.has_faulty_gemms(EXACT[BFLOAT16], with_cublas(H100, *x)) for x in versions]
    assert checked == [False, True, True, False]
    assert not releases.has_faulty_gemms(EXACT[FLOAT64], H100)
    assert not releases.has_faulty_gemms(EXACT[BFLOAT16], OTHERS[0])


@pytest.mark.fake_gpu
@pytest.mark.real_card
@pytest.mark.parametrize(("k", "parts"), [(192, 3), (193, 1), (194, 2), (196, 3)])
def test_an_old_release_never_splits_k_badly(old_cublas, fake, monkeypatch, k, parts):
    monkeypatch.setattr(fake.cublas_lt, "algorithm", (66, 3))
    old_cublas.check_list([(8, 8, k)], BF16)
    assert fake.cublas_lt.chosen[-1] == (66, parts)


@pytest.mark.gpu
@pytest.mark.real_card
@pytest.mark.fakeable(False)
@pytest.mark.parametrize("shape", [(344, 200, 35841), (96, 88, 9411), (416, 208, 2625)], ids=str)
def test_the_end_of_a_long_k_is_summed(cublas, shape):
    """On an H200, cuBLAS 13.1 by itself leaves out the last steps of the first two shapes.

    For the third, each of cuBLASLt's first eight proposals splits k in a way that may do so.
    """
    n, m, k = shape
    x, dy = np.zeros((k, m), BF16), np.ones((k, n), BF16)
    x[:40] = x[-40:] = 1
    (dw,) = cublas.grouped([cublas.put(x).T], [cublas.put(dy)])
    assert (fetch(dw) == 80).all()


@pytest.mark.fake_gpu
@pytest.mark.real_card
def test_an_old_release_keeps_large_pitches_from_the_faulty_kernels(old_cublas, fake, monkeypatch):
    def chosen(pitch):
        shape, types = Shape(0, 0, 8, 2, 8, 8, pitch, 8), (EXACT[BFLOAT16], BFLOAT16)
        return releases.sound_algorithm(probe(0), *types, shape, (16, 16, 16)).setting("ID")

    assert (chosen((1 << 30) - 8), chosen(1 << 30)) == (66, 21)
    monkeypatch.setattr(fake.cublas_lt, "unaligned", (66, 1))
    with pytest.raises(cg.BackendError, match=r"Install cuBLAS 13\.8"):
        chosen((1 << 30) + 8)


@pytest.mark.gpu
@pytest.mark.real_card
@pytest.mark.fakeable(False)
def test_a_pitch_of_two_gibibytes(old_cublas):
    import cupy

    (x, w), memory = integers([(2, 64), (64, 128)], F16), cupy.empty((2, 1 << 30), F16)
    memory[:, :64] = cupy.asarray(x)
    (y,) = old_cublas.grouped([memory[:, :64]], [cupy.asarray(w)])
    checker.assert_exact(y.get(), x.astype(F64) @ w)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_single_gemms_on_an_old_release(old_cublas, dtype):
    shapes = [(64, 64, 16385), (3, 200, 72), (130, 1, 4097)]
    old_cublas.check_list(shapes, dtype, precision="tf32", alpha=[1, 2, -1], trans_a=True)
    old_cublas.check_list(shapes, dtype, precision="tf32", a="offset", out="column", beta=2)
    old_cublas.check_ragged([8193, 0, 40], 64, 32, dtype, form="k", precision="tf32")


def test_the_package_is_imported_without_nvmath():
    program = "import sys, cublas_grouped; print('nvmath' in sys.modules)"
    assert python(program).strip() == "False"


# ---- cuBLASLt's grouped GEMM

OPTIONS = [
    {},
    {"b": "column", "host_sizes": True},
    {"first": 5, "after": 9, "alpha": -2},
    {"first": 5, "after": 9, "out": "padded", "beta": 2},
    {"after": 70, "bias": "plain"},
    {"first": 1, "bias": "strided", "out": "plain", "beta": -1},
    {"after": 3, "result": F32, "bias": "plain"},
    {"a": "strided", "out": "reversed"},
]


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_every_form_on_the_grouped_gemm(new_cublas, fake, form, options):
    if form == "k" and options.get("b") == "column":
        options = {"b": "padded"}
    for dtype in F16, BF16:
        sizes = [131] * 3 if form == "batch" else [0, 131, 1, 0, 0, 300, 0]
        if fake:
            fake.log.clear()
        new_cublas.check_ragged(sizes, 72, 136, dtype, form=form, **options)
        if fake and form != "columns":  # whose new result is contiguous along the ragged axis
            assert "cublasLtMatmul, grouped" in fake.log and "cuMemcpyDtoHAsync" not in fake.log


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["rows", "k"])
@pytest.mark.parametrize("groups", [1, 254, 255, 3000])
def test_any_number_of_groups_on_the_grouped_gemm(new_cublas, form, groups):
    sizes = new_cublas.rng.integers(0, 4, groups).tolist()
    new_cublas.check_ragged([*sizes[1:], 2], 8, 8, BF16, form=form, first=2, after=1)
    new_cublas.check_ragged([0] * groups, 8, 8, BF16, form=form, after=5, bias="plain")


@pytest.mark.gpu
def test_what_keeps_a_product_from_the_grouped_gemm(new_cublas):
    def calls(dtype=BF16, k=16, layout="plain"):
        x, w = integers([(8, k), (2, k, 8)], dtype)
        arrays = new_cublas.put(x, layout), new_cublas.put(w), new_cublas.put([3, 5])
        syncs = cg.explain(cg.ragged_matmul, *arrays, backend="cublas").syncs
        return syncs, explained(cg.ragged_matmul, *arrays)[-1]

    assert calls() == (False, f"{GROUPED_GEMM} 2 products, with their shapes on the GPU")
    for changes, reason in [
        ({"dtype": F32}, "it takes float16 and bfloat16, and not float32"),
        ({"layout": "column"}, "a is contiguous along the ragged axis"),
        ({"layout": "offset"}, "the lines of a do not start and end on 16-byte boundaries"),
        ({"layout": "padded", "k": 12}, "the lines of a do not start and end on 16-byte bound"),
    ]:
        syncs, last = calls(**changes)
        assert syncs and last.startswith(f"not cuBLASLt's grouped GEMM, as {reason}")


@pytest.mark.gpu
def test_a_small_gradient_with_sizes_on_the_host_may_split_k(new_cublas):
    def first_call(width, sizes):
        x = new_cublas.put(np.ones((5000, width), BF16))
        return explained(cg.ragged_matmul, x.T, x, sizes)[0]

    assert first_call(64, [2500, 2500]).startswith("cublasGemmEx for each of 2")
    assert first_call(64, new_cublas.put([2500, 2500])).startswith(GROUPED_GEMM)
    assert first_call(1280, [2500, 2500]).startswith(GROUPED_GEMM)


@pytest.mark.gpu
@pytest.mark.fakeable(False)
def test_a_graph_follows_the_sizes(new_cublas):
    import cupy

    x, w, dy, bias = integers([(400, 64), (3, 64, 72), (400, 72), (3, 72)], BF16)
    arrays, sizes = list(map(new_cublas.put, (x, w, dy, bias))), new_cublas.put([1, 2, 3])

    def products(x, w, dy, bias):
        return new_cublas.ragged(x, w, sizes, bias=bias), new_cublas.ragged(x.T, dy, sizes)

    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()  # with no call before it
        y, dw = products(*arrays)
        graph = stream.end_capture()
    for values in [[128, 272, 0], [0, 0, 399], [0, 0, 0], [7, 200, 9]] * 2:
        sizes.set(np.array(values))
        graph.launch()
        offsets = np.cumsum([0, *values])
        checker.assert_exact(y.get(), checker.ragged_reference(x, w, offsets, bias=bias)[0])
        checker.assert_exact(dw.get(), checker.gradient_reference(x, dy, offsets)[0])


@pytest.mark.gpu("portable")
@pytest.mark.fakeable(False)
def test_a_graph_of_a_layers_step(new_cublas):
    torch = pytest.importorskip("torch")
    given = {
        name: convert(x, "torch", True)
        for name, x in inputs(BF16, (300,), 128, 64, biases=False).items()
    }
    leaves = [given[name].requires_grad_() for name in ("x", "w_in", "w_out")]

    def step():
        y = cg.moe(**given, backend="cublas")
        return [y.detach(), *torch.autograd.grad(y, leaves, y.detach())]

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    for _ in range(3):
        given["expert_ids"].copy_(given["expert_ids"].roll(1, 0) // 2)
        graph.replay()
        assert all(map(torch.equal, captured, step()))


@pytest.fixture
def as_on_blackwell(new_cublas, monkeypatch):
    """Has "auto" give cuBLASLt more than 100 rows, and `portable` the rest."""
    absent = select.GPU_BACKENDS["hopper"]._replace(unavailable_reason=lambda _: "not this card")
    monkeypatch.setitem(select.GPU_BACKENDS, "hopper", absent)
    monkeypatch.setattr(select, "_too_short_for_grouped_gemm", lambda *_: 100)


@pytest.mark.gpu("portable")
@pytest.mark.parametrize("biases", [False, True])
def test_a_layer_changes_to_cublas_as_it_grows(as_on_blackwell, biases):
    for tokens, backend in (5, "portable"), (900, "cublas"), (33, "portable"), (34, "cublas"):
        arrays = inputs(BF16, (tokens,), 128, 64, biases=biases)
        given = {name: convert(x, "numpy", True) for name, x in arrays.items()}
        how = cg.explain(cg.moe, **given)
        assert (how.backend, how.syncs) == (backend, False)
        assert any("h is stored" in copy for copy in how.copies) == (backend == "cublas")
        assert error(fetch(cg.moe(**given)), reference(**arrays)) < 0.01


@pytest.mark.gpu("portable")
def test_gathered_rows_change_to_cublas_as_they_grow(as_on_blackwell):
    put = Runner("auto").put
    for rows, backend in (90, "portable"), (9000, "cublas"), (100, "portable"):
        x, w = integers([(rows, 64), (3, 64, 256)], BF16)
        ids = np.arange(rows) % 3
        arrays = put(x), put(w), put(ids)
        assert cg.explain(cg.gather_matmul, *arrays).backend == backend
        exact = np.concatenate([x.astype(F64) @ matrix for matrix in w.astype(F64)])
        checker.assert_exact(fetch(cg.gather_matmul(*arrays)), exact[ids * rows + np.arange(rows)])


# ---- The calls that take their shapes on the host


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(("dtype", "k"), [(BF16, 24), (F16, 5), (F32, 6)], ids=str)
def test_every_form_on_the_older_grouped_call(old_cublas, form, options, dtype, k):
    sizes = [7] * 9 if form == "batch" else [0, 31, 1, 0, 0, 30, 0, 2, 3, 4, 5, 6, 7]
    old_cublas.check_ragged(sizes, k, 16, dtype, form=form, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("host_sizes", [False, True])
def test_long_groups_leave_the_grouped_call(cublas, fake, host_sizes):
    sizes = [3] * 40 + [90_000, 0] + [2] * 40
    if fake:
        fake.log.clear()
    cublas.check_ragged(sizes, 4, 8, F32, form="k", host_sizes=host_sizes)
    if fake:
        assert fake.log.count("cublasGemmEx") == fake.log.count("cublasGemmGroupedBatchedEx") == 2


@pytest.mark.gpu
def test_a_window_whose_columns_come_to_overlap(cublas):
    """A plan serves every length, but BLAS reads these strides only for up to 8 rows."""
    import cupy

    line, w = integers([100, (2, 4, 3)])
    on_gpu = cublas.put(line)
    for rows in 6, 8, 9, 40, 7:
        x = np.lib.stride_tricks.as_strided(line, (rows, 4), (4, 32))
        window = cupy.ndarray(x.shape, F32, on_gpu.data, x.strides)
        y = cublas.ragged(window, cublas.put(w), [2, rows - 2])
        checker.assert_exact(fetch(y), np.concatenate([x[:2] @ w[0], x[2:] @ w[1]]))


@pytest.mark.gpu
def test_a_list_is_one_grouped_call_but_for_what_explain_names(cublas, fake):
    shapes = [(5, 6, 8)] * 10 + [(2, 2, 20_000), (3, 4, 0)]
    lefts = integers([(m, k) for m, _, k in shapes], F64)
    rights = integers([(k, n) for _, n, k in shapes], F64)
    layouts = ["offset", "offset", *["plain"] * 10]
    arrays = list(map(cublas.put, lefts, layouts)), list(map(cublas.put, rights))
    assert explained(cg.grouped_gemm, *arrays) == [
        f"{GROUPED_BATCHED} 8 of 12 products",
        "cublasGemmEx for each of 2 of 12 products, as the grouped call would kill the CUDA context"
        " on their alignment",
        "cublasGemmEx for each of 1 of 12 products, as their k is long, and the grouped call never"
        " splits it",
    ]
    if fake:
        fake.log.clear()
    for y, a, b in zip(cublas.grouped(*arrays), lefts, rights, strict=True):
        checker.assert_exact(fetch(y), a @ b)
    if fake:
        calls = [name for name in fake.log if name.startswith("cublas")]
        assert calls == ["cublasGemmEx"] * 3 + ["cublasGemmGroupedBatchedEx"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "count", "reason"),
    [(C64, 20, "the grouped call has no complex64"), (F32, 1, "the grouped call would have no")],
    ids=["complex", "one"],
)
def test_explain_says_why_all_products_go_alone(cublas, dtype, count, reason):
    x = cublas.put(np.ones((4, 4), dtype))
    (line,) = explained(cg.grouped_gemm, [x] * count, [x] * count)
    assert line.startswith(f"cublasGemmEx for each of {count} of {count} products, as {reason}")


@pytest.mark.gpu
def test_real_pairs_beside_a_complex_beta(cublas):
    real, other = integers([(4, 4)])[0], integers([(4, 4)], C64)[0]
    arrays = [cublas.put(real)] * 40 + [cublas.put(other)]
    outs, targets = [cublas.put(real), cublas.put(other)], np.array([0] * 40 + [1])
    cublas.grouped(arrays, arrays, out=outs, beta=[2, 1j], sum_into=targets)
    checker.assert_exact(fetch(outs[0]), 2 * real + 40 * real @ real)
    checker.assert_exact(fetch(outs[1]), 1j * other + other @ other)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_a_long_list_takes_several_grouped_calls(cublas, fake, monkeypatch, dtype):
    monkeypatch.setattr("cublas_grouped._cuda.cublas.MOST_GROUPS", 4)
    shapes = [(2 + i, 12 - i, 4 + i) for i in range(10)]
    if fake:
        fake.log.clear()
    cublas.check_list(shapes, dtype, alpha=list(range(10)), beta=list(range(10)), out="plain")
    assert not fake or fake.log.count("cublasGemmGroupedBatchedEx") == 2 * 3
