"""The drop-ins, against their originals where those are installed."""

import inspect
from functools import partial
from types import SimpleNamespace

import checker
import numpy as np
import pytest
import reports
from arrays import convert, to_numpy
from checker import BF16, F16, F32
from harness import FORMS, integers
from loops import SIZES, ragged_loop, shapes

from cublas_grouped import compat

LIBRARIES = ["numpy or cupy", "torch", "jax", "foreign"]
every_library = pytest.mark.parametrize("library", LIBRARIES)


def test_signatures():
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    for original in torch.nn.functional.grouped_mm, jax.lax.ragged_dot, jax.lax.ragged_dot_general:
        ours, theirs = (
            [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
            for f in (getattr(compat, original.__name__), original)
        )
        assert ours == theirs
    assert sorted(name for name in dir(compat) if name[0] != "_") == compat.__all__


@every_library
@pytest.mark.parametrize("sizes_on_host", [False, True])
def test_each_on_every_library(device, library, sizes_on_host):
    put = partial(convert, library=library, on_gpu=device == "cuda")
    cut = partial(convert, library=library, on_gpu=device == "cuda" and not sizes_on_host)
    host = x, w, bias, dy = integers([*shapes("rows"), (12, 4)], BF16)
    a, b, shift, gradient = map(put, host)
    x, w, bias, dy = (array.astype(F32) for array in host)
    y, dw = ragged_loop(np, x, w, SIZES), ragged_loop(np, x.T, dy, SIZES)
    sizes, ptr, ends = (
        cut(np.array(each, np.int32)) for each in (SIZES, [0, 3, 3, 8, 10], [3, 3, 8, 10])
    )
    for _ in range(2):  # the second time they are warm
        for got, expected in [
            (compat.gmm(a, b, sizes), y),
            (compat.gmm(gradient, b, sizes, True), ragged_loop(np, dy, w, SIZES, trans_b=True)),
            (compat.gmm(a, gradient, sizes, trans_a=True), dw),
            (compat.segment_matmul(a, ptr, b, shift), ragged_loop(np, x, w, SIZES, bias)),
            (compat.grouped_matmul([a] * 4, b, shift)[2], x @ w[2] + bias[2]),
            (compat.grouped_mm(a, b, offs=ends, out_dtype=F32), y),
            (compat.ragged_dot(a, b, sizes), y),
        ]:
            checker.assert_exact(to_numpy(got), expected)


def test_gmm_writes_into_c():
    x, w, _ = integers(shapes("rows"))
    c = np.full((12, 4), np.nan, F32)
    assert compat.gmm(x, w, SIZES, c=c) is c
    checker.assert_exact(c, ragged_loop(np, x, w, SIZES))


@pytest.mark.parametrize("form", FORMS)
def test_grouped_mm_against_pytorch(device, form):
    torch = pytest.importorskip("torch")
    base = shapes(form, 64, 16, 8)[:2] if form != "batch" else [(4, 8, 16), (4, 16, 8)]
    inputs = [convert(x, "torch", device == "cuda").requires_grad_() for x in integers(base, BF16)]
    offs = (
        None if form == "batch" else torch.tensor([8, 16, 48, 64], dtype=torch.int32, device=device)
    )

    def step(function):
        y = function(*inputs, offs=offs)
        return y, *torch.autograd.grad(y, inputs, torch.ones_like(y))

    torch.testing.assert_close(
        step(compat.grouped_mm), step(torch.nn.functional.grouped_mm), rtol=0, atol=0
    )


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_drop_ins_ignore_autocast_as_their_originals_do(device, dtype):
    torch = pytest.importorskip("torch")
    x, w = (convert(np.ones(s, dtype), "torch", device == "cuda") for s in [(8, 16), (2, 16, 8)])
    ends = torch.tensor([3, 8], dtype=torch.int32, device=device)
    for lower in torch.float16, torch.bfloat16:
        with torch.autocast(device, lower):
            results = [
                torch.nn.functional.grouped_mm(x, w, offs=ends),
                compat.grouped_mm(x, w, offs=ends),
                compat.segment_matmul(x, [0, 3, 8], w),
                compat.grouped_matmul([x], [w[0]])[0],
            ]
            assert {y.dtype for y in results} == {x.dtype}
            assert compat.gmm(x, w, [3, 5]).dtype == (x.dtype if dtype == BF16 else lower)
            assert compat.grouped_mm(x.half(), w, offs=ends).dtype == lower


def test_jax_drop_ins_take_numpy_operands_and_replicated_arrays(device):
    jax = pytest.importorskip("jax")
    x, w, _ = integers(shapes("rows"))
    devices, expected = jax.devices(device)[:2], ragged_loop(np, x, w, SIZES)
    everywhere = jax.NamedSharding(jax.sharding.Mesh(devices, "x"), jax.P())
    with jax.default_device(devices[0]):
        sizes, multiply = jax.numpy.array(SIZES), compat.ragged_dot
        results = [
            jax.jit(lambda x: multiply(x, w, sizes))(x),
            jax.jit(lambda w: multiply(x, w, SIZES))(w),
            jax.jit(lambda sizes: multiply(x, w.astype("float64"), sizes))(sizes),
            jax.vmap(lambda w: multiply(x, w, sizes))(w[None])[0],
            multiply(jax.numpy.array(x), w.astype("float64"), sizes),
            multiply(*jax.device_put((x, w, sizes), everywhere)),
            multiply(jax.device_put(x, everywhere), w, SIZES),
        ]
        checker.assert_exact(np.asarray(multiply(x, w, sizes)), expected)
    for y in results:
        assert isinstance(y, jax.Array) and y.dtype == F32
        checker.assert_exact(np.asarray(y), expected)


def test_every_precision_that_jax_spells(device):
    lax = pytest.importorskip("jax.lax")
    x, w = (convert(v, "torch", device == "cuda") for v in (X * (1 + 2.0**-12), W))

    def first(precision):
        return compat.ragged_dot(x, w, SIZES, precision)[0, 0].item()

    for precision in ["highest", "high"], lax.DotAlgorithm(F32, F32, F32), "BF16_BF16_F32_X6":
        assert first(precision) == 6 + 6 * 2.0**-12
    for precision in *lax.DotAlgorithmPreset, *lax.Precision, lax.DotAlgorithm(BF16, BF16, F32):
        assert first(precision) == pytest.approx(6, 1e-3)
    x[0, :3] = x.new_tensor([2.0**40, 1, -(2.0**40)])
    for precision in "F64_F64_F64", lax.DotAlgorithm(F32, F32, np.float64):
        assert first(precision) == pytest.approx(4, 1e-3)


def test_against_pyg_lib(device):
    ops = pytest.importorskip("pyg_lib").ops
    x, w, bias = (convert(x, "torch", device == "cuda") for x in integers(shapes("rows", 10)))
    ptr = convert(np.cumsum([0, *SIZES]), "torch", False)
    assert compat.segment_matmul(x, ptr, w, bias).equal(ops.segment_matmul(x, ptr, w, bias))
    arguments = [x] * 4, list(w), list(bias)
    assert compat.grouped_matmul(*arguments)[3].equal(ops.grouped_matmul(*arguments)[3])


@pytest.mark.gpu("portable")
def test_ends_on_the_gpu_are_clamped_and_cost_no_launch():
    torch = pytest.importorskip("torch")
    x, w = (
        torch.ones(8, 16, device="cuda"),
        torch.arange(1.0, 5, device="cuda")[:, None, None].repeat(1, 16, 8),
    )
    ends, first, held = (
        torch.tensor([3, -1, 5, 99], device="cuda"),
        torch.tensor([2], device="cuda"),
        w[:2],
    )

    def calls():
        by_sizes = compat.ragged_dot(x, held, ends, group_offset=first)  # which does not report
        return compat.grouped_mm(x, w, offs=ends), by_sizes

    calls()
    assert reports.take()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        by_ends, by_sizes = calls()
        torch.cuda.synchronize()
    assert [e.name for e in profile.events() if e.device_type.name == "CUDA"] == [
        "portable_gemm"
    ] * 2
    assert by_ends[:, 0].tolist() == [16] * 3 + [48] * 2 + [64] * 3
    assert by_sizes[:, 0].tolist() == [0] * 3 + [16] * 5
    assert "entry 1 was -1" in reports.take()


@every_library
@pytest.mark.parametrize("first", [0, 1, 3, 7, -1])
def test_group_offset(device, library, first):
    put = partial(convert, library=library, on_gpu=device == "cuda")
    x, w, _ = integers(shapes("rows"))
    whole, start = np.zeros((9, 6, 4), F32), max(first, 0)
    whole[start : start + 2] = w[:2]
    for offset in first, np.array([first]), put(np.array([first], np.int32)):
        for sizes in SIZES, put(np.array(SIZES, np.int32)):
            y = compat.ragged_dot(put(x), put(w[:2]), sizes, group_offset=offset)
            checker.assert_exact(to_numpy(y), ragged_loop(np, x, whole, SIZES))


def test_ragged_dot_clamps_on_the_host_too():
    x, w, _ = integers(shapes("rows"))
    checker.assert_exact(
        compat.ragged_dot(x, w, [4, -2, 6, 2**62]), ragged_loop(np, x, w, [4, 0, 6, 2])
    )


@pytest.mark.parametrize("library", LIBRARIES[:3])
@pytest.mark.parametrize(
    ("left", "right", "preferred", "result"),
    [
        (BF16, BF16, F32, F32),
        (F32, BF16, None, F32),
        (F32, F32, BF16, BF16),
        (F16, F16, BF16, BF16),
        (F32, F32, checker.C64, checker.C64),
    ],
    ids=str,
)
def test_mixed_types(library, left, right, preferred, result):
    x, w, _ = integers(shapes("rows"))
    operands = convert(x.astype(left), library, False), convert(w.astype(right), library, False)
    y = compat.ragged_dot(*operands, SIZES, "highest", preferred)
    assert result.name in str(y.dtype)
    checker.assert_exact(to_numpy(y), ragged_loop(np, x, w, SIZES))


# The shapes of lhs, rhs and the sizes, the contracting and batch axes, the ragged and group axes.
LAYOUTS = {
    "rows": ((11, 5), (3, 5, 7), (3,), ([1], [1]), ([], []), [0], [0]),
    "rows, transposed": ((5, 11), (7, 3, 5), (3,), ([0], [2]), ([], []), [1], [1]),
    "rows, batch": ((2, 11, 5), (3, 2, 5, 7), (2, 3), ([2], [2]), ([0], [1]), [1], [0]),
    "rows, batch first": ((4, 11, 5), (4, 3, 5, 7), (3,), ([2], [2]), ([0], [0]), [1], [1]),
    "rows, inner": ((2, 3, 11, 2, 5), (3, 2, 5, 7), (2, 3, 3), ([4], [2]), ([0], [1]), [2], [0]),
    "rows, two k": ((11, 5, 2), (3, 2, 5, 7, 2), (3,), ([1, 2], [2, 1]), ([], []), [0], [0]),
    "rows, empty batch": ((0, 11, 5), (3, 0, 5, 7), (3,), ([2], [2]), ([0], [1]), [1], [0]),
    "k": ((11, 5), (11, 7), (3,), ([0], [0]), ([], []), [0], []),
    "k, last": ((5, 11), (11, 7), (3,), ([1], [0]), ([], []), [1], []),
    "k, batch": ((2, 5, 11), (2, 11, 7), (2, 3), ([2], [1]), ([0], [0]), [2], []),
    "k, inner": ((2, 11, 3, 5), (2, 11, 3, 7), (2, 3), ([0, 1, 2], [0, 1, 2]), ([], []), [1], []),
    "batch": ((11, 5, 4), (11, 4, 7), (3,), ([2], [1]), ([0], [0]), [0], []),
    "batch, outer": ((2, 11, 5, 4), (2, 11, 7, 4), (2, 3), ([3], [3]), ([0, 1], [0, 1]), [1], []),
}  # fmt: skip


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.slow
def test_ragged_dot_general_against_jax(device, name):
    jax, torch = pytest.importorskip("jax"), pytest.importorskip("torch")
    *base, contracting, batch, ragged, group = LAYOUTS[name]
    numbers = jax.lax.RaggedDotDimensionNumbers((contracting, batch), ragged, group)
    lhs, rhs, sizes = integers(base)
    sizes = abs(sizes).astype(np.int32)

    with jax.default_device(jax.devices("cpu")[0]):
        original = jax.jit(
            partial(
                jax.lax.ragged_dot_general, group_sizes=sizes, ragged_dot_dimension_numbers=numbers
            )
        )
        y = np.asarray(original(lhs, rhs))
        # JAX has no gradient for most of these. But each is linear, so a direction gives one sum.
        (dy,), directions = integers([y.shape]), [x[..., ::-1].copy() for x in (lhs, rhs)]
        sums = [
            (np.asarray(original(*pair)) * dy).sum()
            for pair in [(directions[0], rhs), (lhs, directions[1])]
        ]

    def assert_gradients(gradients):
        assert [(to_numpy(g) * d).sum() for g, d in zip(gradients, directions, strict=True)] == sums

    def ours(lhs, rhs, sizes):
        return compat.ragged_dot_general(lhs, rhs, sizes, numbers, jax.lax.Precision.HIGHEST)

    def put(library, *arrays):
        return [convert(x, library, device == "cuda") for x in arrays]

    for library in LIBRARIES:
        checker.assert_exact(to_numpy(ours(*put(library, lhs, rhs, sizes))), y)
        checker.assert_exact(to_numpy(ours(*put(library, lhs, rhs), sizes.tolist())), y)
    inputs = [x.requires_grad_() for x in put("torch", lhs, rhs)]
    assert_gradients(
        torch.autograd.grad(ours(*inputs, *put("torch", sizes)), inputs, put("torch", dy))
    )
    pull = jax.jit(lambda lhs, rhs, sizes, dy: jax.vjp(partial(ours, sizes=sizes), lhs, rhs)[1](dy))
    assert_gradients(pull(*put("jax", lhs, rhs, sizes, dy)))
    twice = jax.vmap(ours, (None, 0, None))(*put("jax", lhs, np.stack([rhs, 2 * rhs]), sizes))
    checker.assert_exact(to_numpy(twice), np.stack([y, 2 * y]))


def numbers(contracting=([1], [1]), batch=([], []), ragged=(0,), group=(0,)):
    return SimpleNamespace(
        dot_dimension_numbers=(contracting, batch),
        lhs_ragged_dimensions=ragged,
        rhs_group_dimensions=group,
    )


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_large_batches_with_an_offset(device, dtype):
    """Past one window of the scheduler, with split groups, and wide enough for hopper."""
    rng, put = np.random.default_rng(0), partial(convert, library="torch", on_gpu=device == "cuda")
    x, w, dy = integers([(3, 2500, 72), (60, 3, 72, 136), (3, 2500, 136)], dtype)
    sizes = rng.integers(0, 5, (3, 100))
    sizes[:, 77] = 2100
    inputs = [put(array).requires_grad_() for array in (x, w)]
    y = compat.ragged_dot_general(
        *inputs, put(sizes), numbers(([2], [2]), ([0], [1]), [1]), group_offset=put(np.array([50]))
    )
    y.backward(put(dy))
    for batch, bounds in enumerate(np.insert(sizes, 0, 0, axis=1).cumsum(1)):
        offsets = [*bounds[50:], *[bounds[-1]] * 10]
        for got, (expected, _) in [
            (y.detach()[batch], checker.ragged_reference(x[batch], w[:, batch], offsets)),
            (inputs[1].grad[:, batch], checker.gradient_reference(x[batch], dy[batch], offsets)),
        ]:
            checker.assert_exact(to_numpy(got).astype(dtype), expected)


X, W, BIAS = (np.ones(shape, F32) for shape in shapes("rows"))
BAD = [
    (partial(compat.gmm, X, W, [1, 2]), r"batch_sizes has shape \(2,\), but b has 4 groups"),
    (partial(compat.gmm, X, W, SIZES, c=X), r"c has shape \(12, 6\)"),
    (partial(compat.gmm, X, X, SIZES), "b has shape .* must have 3 axes"),
    (partial(compat.gmm, X, X, SIZES, True, trans_a=True), "trans_a and trans_b are both set"),
    (partial(compat.segment_matmul, X, [0, 5, 3, 6, 7], W), r"ptr\[2\] is 3 after 5"),
    (
        partial(compat.segment_matmul, X, [0] * 5, W.swapaxes(1, 2)),
        "other has 4 rows but inputs has 6 columns.$",
    ),
    (partial(compat.segment_matmul, None, [0] * 5, W), "inputs is of type NoneType"),
    (
        partial(compat.grouped_matmul, [X], [W[0].T]),
        r"others\[0\] has 4 rows but inputs\[0\].*columns.$",
    ),
    (partial(compat.grouped_matmul, [X], [W[0]], BIAS), "biases has 4 entries but inputs has 1"),
    (partial(compat.grouped_mm, X, W), "offs is None, but the ranks of mat_a and mat_b"),
    (partial(compat.grouped_mm, X, W, offs=[3, 3, 8, 13]), r"offs\[3\] is 13.* rows of mat_a"),
    (
        partial(compat.grouped_mm, W.swapaxes(1, 2), W, offs=SIZES),
        "offs was given, but mat_a and mat_b",
    ),
    (
        partial(compat.ragged_dot, X, W.swapaxes(1, 2), SIZES),
        "rhs has 4 rows but lhs has 6 columns",
    ),
    (partial(compat.ragged_dot, X, W, SIZES[:3]), r"group_sizes has shape \(3,\), but rhs has 4"),
    (partial(compat.ragged_dot, X.astype(int), W, SIZES), "lhs has type int64"),
    (partial(compat.ragged_dot, X, W, SIZES, "best"), "precision is 'best'"),
    (partial(compat.ragged_dot, X, W, SIZES, None, "int8"), "preferred_element_type is 'int8'"),
    (
        partial(compat.ragged_dot, X, W, SIZES, group_offset=[1, 2]),
        r"group_offset has shape \(2,\)",
    ),
    (partial(compat.ragged_dot, X, W, SIZES, out_sharding="x"), "out_sharding was given"),
    (
        partial(compat.ragged_dot_general, X, W, SIZES, ()),
        "ragged_dot_dimension_numbers is of type",
    ),
    (partial(compat.ragged_dot_general, X.T, W, SIZES, numbers()), "rhs has the contracting exte"),
    (partial(compat.ragged_dot_general, X, W, SIZES, numbers(group=())), "has the group axes"),
    (partial(compat.ragged_dot_general, X, W, SIZES, numbers(group=[1])), "must be different ones"),
    (
        partial(compat.ragged_dot_general, X, W, [SIZES] * 2, numbers()),
        r"group_sizes has shape \(2, 4",
    ),
]


@pytest.mark.parametrize(("call", "message"), BAD, ids=[message for _, message in BAD])
def test_errors_name_their_own_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
