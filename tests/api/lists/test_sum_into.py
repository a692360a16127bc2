"""Products that are added into fewer results, by `sum_into` or by a repeated `out`."""

import checker
import numpy as np
import pytest
from arrays import convert, to_numpy
from checker import BF16, C64, F16, F32, F64
from harness import fetch, integers, nans, sample

import cublas_grouped as cg

pytestmark = pytest.mark.fakeable

TARGETS = [2, 0, 2, 1, 0, 2, 3]
RESULTS = [(5, 3), (0, 4), (40, 72), (1, 9)]
DEPTHS = [8, 3, 0, 5, 16, 24, 7]
functions = pytest.mark.parametrize("function", [cg.grouped_gemm, cg.plan])


def operands(dtype=F32, targets=TARGETS):
    shapes = [(RESULTS[j], k) for j, k in zip(targets, DEPTHS, strict=True)]
    lefts = integers([(m, k) for (m, _), k in shapes], dtype)
    return lefts, integers([(k, n) for (_, n), k in shapes], dtype)


def added(products, targets=TARGETS):
    pairs = list(zip(products, targets, strict=True))
    return [sum(y for y, target in pairs if target == j) for j in range(max(targets) + 1)]


def run(runner, function, *arguments, **options):
    made = runner.grouped(*arguments, function=function, **options)
    return made.run() if function is cg.plan else made


def as_blocks(runner, matrices):
    packed = cg.Blocks.pack(matrices)
    return cg.Blocks(runner.put(packed.buffer), packed.shapes)


@functions
@pytest.mark.parametrize("dtype", [BF16, F64, C64], ids=str)
@pytest.mark.parametrize("are_blocks", [False, True])
def test_new_results(general_runner, function, dtype, are_blocks):
    put, (a, b), alphas = general_runner.put, operands(dtype), [1, -1, 2, 1, 0.5, 1, 3]
    biases = [x[0] if len(x) else None for x in b]
    given = [as_blocks(general_runner, x) if are_blocks else list(map(put, x)) for x in (a, b)]
    options = {"alpha": alphas, "bias": [x if x is None else put(x) for x in biases]}
    got = run(general_runner, function, *given, sum_into=TARGETS, **options)
    assert isinstance(got, cg.Blocks) == are_blocks
    each = zip(a, b, alphas, biases, strict=True)
    products = [checker.reference(x, w, alpha, bias=bias)[0] for x, w, alpha, bias in each]
    for y, expected in zip(got, added(products), strict=True):
        assert y.dtype == dtype
        checker.assert_exact(fetch(y), expected)


@functions
@pytest.mark.parametrize("beta", [0, 1, -2, [0, 3, 1, 2, 0, 0.5]], ids=str)
@pytest.mark.parametrize("layout", ["padded", "column", "byte offset", "blocks"])
@pytest.mark.parametrize("dtype", [F16, F64], ids=str)
def test_into_out_with_results_that_have_no_pair(general_runner, function, beta, layout, dtype):
    (a, b), shapes, betas = operands(dtype), [*RESULTS, (3, 2), (33, 20)], np.resize(beta, 6)
    olds = integers(shapes, dtype)
    before = [x if scale else nans(x.shape, dtype) for x, scale in zip(olds, betas, strict=True)]
    if layout == "blocks":
        out = as_blocks(general_runner, before)
    else:
        placed = [general_runner.place(x, layout) for x in before]
        out = [x.array for x in placed]
    given = (list(map(general_runner.put, x)) for x in (a, b))
    got = run(general_runner, function, *given, out=out, beta=beta, sum_into=np.array(TARGETS))
    assert len(got) == 6
    results = map(fetch, out) if layout == "blocks" else (x.result() for x in placed)
    totals = [*added([checker.reference(x, w)[0] for x, w in zip(a, b, strict=True)]), 0, 0]
    for y, total, scale, old in zip(results, totals, betas, olds, strict=True):
        checker.assert_exact(y, total + scale * checker.wide(old))


def test_no_pairs_at_all(general_runner):
    out = general_runner.put(np.ones((2, 3, 3), F32))
    general_runner.grouped([], [], out=list(out), beta=[2, 0], sum_into=[])
    assert fetch(out)[:, 1, 1].tolist() == [2, 0]
    assert general_runner.grouped([], [], sum_into=[]) == []


def test_stacks_and_vectors(general_runner):
    put, (a, b, v), targets = (
        general_runner.put,
        integers([(5, 4, 3), (5, 3, 2), 3]),
        [1, 0, 1, 1, 0],
    )
    stack = general_runner.grouped(put(a), put(b), sum_into=targets)
    checker.assert_exact(fetch(stack), np.stack(added(a @ b, targets)))
    out = put(nans((3, 4), F32))
    general_runner.grouped(put(a), put(v), sum_into=targets, out=out)
    checker.assert_exact(fetch(out), np.stack([*added(a @ v, targets), np.zeros(4)]))
    vectors = general_runner.grouped(list(put(a)), put(v), sum_into=targets)
    checker.assert_exact(np.stack(list(map(fetch, vectors))), np.stack(added(a @ v, targets)))


@functions
@pytest.mark.parametrize("side", [1, 24])
@pytest.mark.parametrize(("dtype", "count"), [(F16, 3000), (BF16, 300)], ids=str)
@pytest.mark.slow
def test_a_sum_is_rounded_once(runner, function, side, dtype, count):
    """Rounded after each product, it would stop growing at 2,048 or at 256."""
    a, b = np.zeros((side, 8), dtype), np.ones((8, side), dtype)
    a[:, 0] = 1
    lefts, rights = [runner.put(a)] * count, [runner.put(b, "padded")] * count
    out = runner.put(np.full((side, side), 4, dtype))
    (new,) = run(runner, function, lefts, rights, sum_into=[0] * count)
    run(runner, function, lefts, rights, out=[out] * count, beta=1)
    checker.assert_exact(fetch(new), np.full((side, side), count))
    checker.assert_exact(fetch(out), np.full((side, side), count + 4))


X, WIDE = np.ones((2, 2), F32), np.ones((2, 3), F32)
WRONG = [
    ({"sum_into": [0, 1]}, r"sum_into has shape \(2,\), but A_list has 3"),
    ({"sum_into": 0}, r"sum_into has shape \(\)"),
    ({"sum_into": range(2**70)}, "sum_into has too many entries"),
    ({"sum_into": [0, 1.0, 1]}, "sum_into has type float64, but must be integers"),
    ({"sum_into": [True, False, True]}, "sum_into has type bool"),
    ({"sum_into": [0, -1, 1]}, r"sum_into\[1\] is -1, but results are numbered from 0"),
    ({"sum_into": [0, 2, 1]}, r"sum_into\[1\] is 2, but out has 2 entries"),
    ({"sum_into": [0, 2, 0], "out": None}, r"sum_into\[1\] is 2, but no pair has 1"),
    ({"sum_into": [0, 1, 2**70], "out": None}, r"sum_into\[2\] is .* no pair has 2"),
    ({"B_list": [X, X, WIDE], "out": None}, "sum_into adds pairs 0 and 2 .* differ in shape"),
    ({"B_list": [X, X, X.astype(F64)], "out": None}, "sum_into adds pairs 0 and 2 .* in type"),
    ({"B_list": [X, X, WIDE]}, r"out\[0\], which sum_into gives pair 2, has shape \(2, 2\)"),
    ({"beta": [1, 1, 1]}, "beta has 3 entries, but sum_into gives 2 results"),
    ({"beta": [0, 1], "out": None}, r"beta\[1\] is 1.0, so there must be an out"),
    ({"out": [np.zeros((2, 2), F32)] * 2, "beta": 1}, r"out\[1\] overlaps out\[0\].*sum_into"),
]


@functions
@pytest.mark.parametrize(("changes", "message"), WRONG, ids=[message for _, message in WRONG])
def test_errors_come_before_anything_is_written(function, changes, message):
    out = np.zeros((2, 2, 2), F32)
    good = {"A_list": [X] * 3, "B_list": [X] * 3, "out": list(out), "sum_into": [0, 1, 0]}
    with pytest.raises(ValueError, match=message):
        function(**good | changes)
    assert not out.any()


@pytest.mark.fakeable(False)
@pytest.mark.parametrize("how", ["eager", "compiled", "func", "blocks"])
def test_gradients_in_pytorch(device, how):
    torch = pytest.importorskip("torch")
    alphas = [1j, -1, 2, 1, 0.5, 1, 3]
    arrays = [
        torch.from_numpy(x).to(device).requires_grad_() for side in operands(C64) for x in side
    ]

    def ours(*arrays):
        given = arrays[:7], arrays[7:]
        given = map(cg.Blocks.pack, given) if how == "blocks" else given
        return list(cg.grouped_gemm(*given, alpha=alphas, sum_into=TARGETS))

    def loop(*arrays):
        return added([s * (a @ b) for s, a, b in zip(alphas, arrays, arrays[7:], strict=False)])

    def loss(multiply):
        return lambda *arrays: sum((y * y).real.sum() for y in multiply(*arrays))

    if how == "func":
        got = torch.func.grad(loss(ours), tuple(range(14)))(*arrays)
    else:
        multiply = (
            torch.compile(ours, fullgraph=True, backend="aot_eager") if how == "compiled" else ours
        )
        got = torch.autograd.grad(loss(multiply)(*arrays), arrays)
    assert all(map(torch.equal, got, torch.autograd.grad(loss(loop)(*arrays), arrays)))


@pytest.mark.fakeable(False)
def test_stacks_are_differentiated_as_wholes(device):
    torch = pytest.importorskip("torch")
    a, b = (torch.from_numpy(x).to(device).requires_grad_() for x in integers([(7, 3, 4)] * 2, C64))
    alphas = torch.tensor([1j, -1, 2, 1, 0.5, 1, 3], device=device)
    ours = cg.grouped_gemm(a.mT.conj(), b, alpha=alphas.tolist(), sum_into=TARGETS)
    loop = torch.stack(added(a.mH @ b * alphas[:, None, None]))
    assert torch.equal(ours, loop)
    got, expected = (torch.autograd.grad((y * y).real.sum(), (a, b)) for y in (ours, loop))
    assert all(map(torch.equal, got, expected))
    assert len(ours.grad_fn.next_functions) == 1, "and no node for each matrix"
    with pytest.raises(ValueError, match=r"B_list is one array of shape \(1, 7, 3, 4\)"):
        cg.grouped_gemm(a.mT, b[None], sum_into=TARGETS)


@pytest.mark.fakeable(False)
@pytest.mark.slow
def test_transformations_of_jax(device):
    jax = pytest.importorskip("jax")
    a, b = ([convert(x, "jax", device == "cuda") for x in side] for side in operands())

    def results(multiply):
        def loss(a, b):
            return sum((y * y).sum() for y in multiply(a, b))

        twice = [jax.numpy.stack([x, 2 * x]) for x in a]
        tangents = jax.jvp(multiply, (a, b), (a, b))[1]
        return (
            jax.jit(jax.grad(loss, (0, 1)))(a, b),
            jax.vmap(multiply, (0, None))(twice, b),
            tangents,
        )

    with jax.default_matmul_precision("highest"):
        ours = results(lambda a, b: cg.grouped_gemm(a, b, sum_into=TARGETS))
        theirs = results(lambda a, b: added([x @ w for x, w in zip(a, b, strict=True)]))
    for y, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        checker.assert_exact(to_numpy(y), to_numpy(expected))


def large_and_ones(library, on_gpu):
    """256 and four ones, which add up to 256 if the sum is rounded to bfloat16 after each."""
    lefts = [convert(np.full((24, 1), value, BF16), library, on_gpu) for value in (256, 1, 1, 1, 1)]
    return lefts, [convert(np.ones((1, 24), BF16), library, on_gpu)] * 5


@pytest.mark.fakeable(False)
def test_jax_rounds_once(device):
    jax = pytest.importorskip("jax")
    lefts, rights = large_and_ones("jax", device == "cuda")

    def total(lefts):
        return cg.grouped_gemm(lefts, rights, sum_into=[0] * 5)[0]

    for y in total(lefts), jax.jit(total)(lefts), jax.vmap(total)([x[None] for x in lefts]):
        assert y.dtype == BF16 and (y == 260).all()


@pytest.mark.fakeable(False)
@pytest.mark.parametrize("how", ["one tensor", "views", "sum_into"])
def test_torch_compile_rounds_an_out_once(device, how):
    torch = pytest.importorskip("torch")
    lefts, rights = large_and_ones("torch", device == "cuda")

    def add_into(lefts, out):
        if how == "sum_into":
            return cg.grouped_gemm(lefts, rights, out=list(out), beta=[3, 0], sum_into=[1] * 5)
        outs = [out[1]] * 5 if how == "one tensor" else [out[1] for _ in lefts]
        return cg.grouped_gemm(lefts, rights, out=outs, beta=[0, 1, 1, 1, 1])

    out = torch.ones(2, 24, 24, dtype=torch.bfloat16, device=device)
    returned = torch.compile(add_into, fullgraph=True, backend="aot_eager")(lefts, out)
    assert len(returned) == (2 if how == "sum_into" else 5)
    assert out[:, 0, 0].tolist() == [3 if how == "sum_into" else 1, 260]


@pytest.mark.gpu("portable")
def test_a_random_sum_repeats_its_bits():
    rng, count = np.random.default_rng(0), 4000
    for side in 3, 32:
        a, b = (convert(sample(rng, (count, side, side), F32), "cupy", True) for _ in range(2))
        targets = np.append(np.arange(7), rng.integers(0, 7, count - 7))
        first, second = (fetch(cg.grouped_gemm(a, b, sum_into=targets)) for _ in range(2))
        assert first.tobytes() == second.tobytes()
        expected = np.stack(added(checker.wide(a.get()) @ b.get(), targets))
        np.testing.assert_allclose(first, expected, atol=5e-3)
