"""Many matrices in one buffer."""

import copy
import pickle
import sys

import checker
import numpy as np
import pytest
from arrays import convert, to_numpy
from checker import BF16, C128, F16, F32, F64
from harness import fetch, integers, sample

import cublas_grouped as cg

pytestmark = pytest.mark.fakeable


def draw(rng, count, most=20):
    """The shapes of A and of B."""
    m, n, k = rng.integers(0, most, (3, count))
    return np.stack([m, k], 1), np.stack([k, n], 1)


def filled(rng, shapes, dtype=F32, **options):
    return cg.Blocks(sample(rng, shapes.prod(1).sum(), dtype, exact=True), shapes, **options)


def over(buffer, blocks):
    return cg.Blocks(buffer, blocks.shapes, blocks.offsets, transposed=blocks.transposed)


def test_it_is_a_sequence_of_views():
    buffer = np.arange(20.0)
    blocks = cg.Blocks(buffer, [(2, 3), (0, 5), (4, 1)])
    assert [x.tolist() for x in blocks] == [[[0, 1, 2], [3, 4, 5]], [], [[6], [7], [8], [9]]]
    assert blocks.offsets.tolist() == [0, 6, 6] and blocks.dtype == F64 and len(blocks) == 3
    assert np.shares_memory(blocks[-1], buffer) and blocks[np.uint8(0)].shape == (2, 3)
    assert blocks.mT[0].tolist() == [[0, 3], [1, 4], [2, 5]] and blocks.mT.mT[0].shape == (2, 3)
    for index in slice(None, None, -2), [2, 0], np.array([-1, 0], np.int8):
        assert blocks[index].buffer is buffer and blocks[index].offsets.tolist() == [6, 0]
    assert len(blocks[[]]) == 0
    with pytest.raises(IndexError):
        blocks[3]
    by_columns = cg.Blocks(buffer, [(2, 3)], [10], transposed=True)
    assert by_columns[0].tolist() == [[10, 12, 14], [11, 13, 15]]
    for some in by_columns[:], by_columns[[0]]:
        assert some.transposed and some[0].tolist() == by_columns[0].tolist()
    for again in pickle.loads(pickle.dumps(by_columns)), copy.deepcopy(by_columns):
        assert again[0].tolist() == by_columns[0].tolist() and again.buffer is not buffer


def test_its_description_cannot_be_changed():
    shapes, offsets = np.array([[2, 2]]), np.array([0])
    blocks = cg.Blocks(np.ones(4), shapes, offsets)
    shapes[:], offsets[:] = 99, 99
    for array in blocks.shapes, blocks.offsets:
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 99
        array.flags.writeable = True
        array[0] = 99
    assert cg.grouped_gemm(blocks, blocks)[0].tolist() == [[2, 2], [2, 2]]


@pytest.mark.parametrize(
    ("shapes", "offsets", "error", "message"),
    [
        ([(2, 2), (3, 3)], None, ValueError, "Block 1 spans 9 elements from offset 4"),
        ([(2, 2), (2, 2)], [0, 9], ValueError, "Block 1 spans 4 elements from offset 9"),
        ([(2, 2), (2, 2)], [0, -1], ValueError, "Block 1 .* offset -1"),
        ([(2, 2), (-2, -2)], None, ValueError, r"Block 1 has shape \(-2, -2\)"),
        ([(0, 2**31)], None, ValueError, "Block 0 has shape"),
        ([(2**31 - 1, 2**31 - 1)] * 5, None, ValueError, "Block 0 spans"),
        ([(1, 10**30)], None, ValueError, "Block 0 has shape"),
        ([(1, 1)], np.array([2**64 - 1], np.uint64), ValueError, "Block 0 spans"),
        ([(1, 1)], [2**63 - 1], ValueError, "Block 0 spans"),
        ([(1, 1)], [0, 1], ValueError, "offsets has shape"),
        ([1, 2], None, ValueError, "shapes has shape"),
        ([(1.0, 2.0)], None, TypeError, "shapes has type float64"),
    ],
    ids=str,
)
def test_a_bad_description(shapes, offsets, error, message):
    with pytest.raises(error, match=message):
        cg.Blocks(np.ones(12), shapes, offsets)


@pytest.mark.parametrize("dtype", [F16, F64, C128], ids=str)
@pytest.mark.parametrize(("trans_a", "transposed"), [(False, False), (False, True), ("H", True)])
def test_products_of_blocks_are_blocks(general_runner, dtype, trans_a, transposed):
    rng, put = general_runner.rng, general_runner.put
    lefts, rights = draw(rng, 40)
    a = filled(rng, lefts[:, ::-1] if trans_a else lefts, dtype, transposed=transposed)
    b = filled(rng, rights, dtype)
    operands = over(put(a.buffer, "offset"), a), over(put(b.buffer, "strided"), b)
    got = general_runner.grouped(*operands, trans_a=trans_a, alpha=2)
    expected = [2 * (x.conj().T if trans_a else x) @ y for x, y in zip(a, b, strict=True)]
    assert got.shapes.tolist() == [list(y.shape) for y in expected] and not got.transposed
    checker.assert_exact(fetch(got.buffer), np.concatenate([y.ravel() for y in expected]))


@pytest.mark.parametrize("function", [cg.grouped_gemm, cg.plan])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_block_sparse_product(runner, function, transposed):
    rng, widths = runner.rng, np.array([8, 24, 0, 40, 16])
    shapes = np.stack(np.meshgrid(widths, widths, indexing="ij"), -1).reshape(-1, 2)
    a, b, c = (filled(rng, shapes, BF16, transposed=x) for x in (False, True, transposed))
    c = over(c.buffer.astype(F32), c)
    i, k, j = rng.integers(0, 5, (3, 60))
    target = runner.place(c.buffer)
    A, B, C = over(runner.put(a.buffer), a), over(runner.put(b.buffer), b), over(target.array, c)
    options = {"out": (out := C[5 * i + j]), "beta": 1, "function": function}
    got = runner.grouped(A[5 * i + k], B[5 * k + j], **options)
    assert (got.run() if function is cg.plan else got) is out
    for x, y, total in zip(a[5 * i + k], b[5 * k + j], c[5 * i + j], strict=True):
        total += x.astype(F32) @ y.astype(F32)
    checker.assert_exact(target.result(), c.buffer)


def test_bad_outputs_are_refused_before_anything_is_written(general_runner):
    target = general_runner.place(np.zeros(20, F32))
    a = cg.Blocks(general_runner.put(np.ones(12, F32)), [(2, 2)] * 3)
    for offsets, shapes, message in [
        ([0, 4, 7], [(2, 2)] * 3, r"out\[2\] overlaps out\[1\]"),
        ([0, 4, 0], [(2, 2)] * 3, r"out\[2\] overlaps out\[0\]"),
        (None, [(2, 2), (2, 2), (1, 4)], r"out\[2\] has shape \(1, 4\)"),
        (None, [(2, 2)], "out has 1 entr"),
    ]:
        with pytest.raises(ValueError, match=message):
            general_runner.grouped(a, a, out=cg.Blocks(target.array, shapes, offsets))
    inside = cg.Blocks(target.array, [(2, 2)] * 3, [12, 16, 11])
    with pytest.raises(ValueError, match=r"out\[2\] overlaps B_list\[2\]"):
        general_runner.grouped(a, inside, out=over(target.array, a))
    target.assert_unchanged()


def test_it_stands_wherever_a_list_does(general_runner):
    put, (x, w, bias) = general_runner.put, integers([(3, 4, 4), (4, 4), (3, 4)])
    blocks = cg.Blocks(put(x.ravel()), [(4, 4)] * 3)
    for others in put(w), [put(w)] * 3:
        got = general_runner.grouped(blocks, others, bias=put(bias), alpha=[1, 2, 3])
        expected = np.arange(1, 4)[:, None, None] * (x @ w) + bias[:, None]
        assert type(got) is list
        checker.assert_exact(np.stack(list(map(fetch, got))), expected)
    wider = general_runner.grouped(blocks, cg.Blocks(put(x.ravel().astype(F64)), blocks.shapes))
    assert wider.dtype == F64
    checker.assert_exact(fetch(wider.buffer), (x @ x).ravel())
    assert len(general_runner.grouped(blocks[:0], blocks[:0])) == 0


def test_python_does_no_work_for_each_block(on_gpu):
    def calls(count):
        rng, events = np.random.default_rng(0), []
        a = filled(rng, np.full((count, 2), 4))
        a, c = (over(convert(a.buffer.copy(), "cupy", on_gpu), a) for _ in range(2))
        picks = rng.integers(0, count // 4, count)
        function = cg.grouped_gemm if on_gpu else lambda *x, **y: cg.explain(cg.plan, *x, **y)
        for profiler in None, lambda *_: events.append(1):
            sys.setprofile(profiler)
            function(a, a), function(a[picks], a.mT, out=c[picks], beta=1)
            sys.setprofile(None)
        return len(events)

    assert calls(1000) < 1.2 * calls(100)


@pytest.mark.fakeable(False)
@pytest.mark.parametrize("library", ["cupy", "torch", "jax"])
def test_pack(library, on_gpu):
    matrices = integers([(2, 3), (3, 0), (5, 4)])
    given = [convert(x.T.copy(), library, on_gpu).T for x in matrices]
    packed = cg.Blocks.pack(iter(given))
    got = cg.grouped_gemm(packed, packed.mT)
    assert type(got.buffer) is type(packed.buffer) is type(given[0])
    for x, y in zip(matrices, got, strict=True):
        checker.assert_exact(to_numpy(y), x @ x.T)
    with pytest.raises(ValueError, match=r"arrays\[1\] has shape \(3,\)"):
        cg.Blocks.pack([given[0], given[0][0]])


@pytest.mark.fakeable(False)
@pytest.mark.parametrize("dtype", [F64, C128], ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"trans_b": "H", "alpha": -2}, {"alpha": [1, 2, 3, 4]}], ids=str
)
def test_buffers_get_gradients(device, dtype, options):
    """The blocks of A repeat and overlap, and leave a gap."""
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(0)
    x, w = (torch.from_numpy(sample(rng, 30, dtype)).to(device).requires_grad_() for _ in range(2))
    shapes = np.array([(3, 2), (3, 2), (2, 4), (0, 3)])

    def multiply(x, w):
        a = cg.Blocks(x, shapes, [0, 0, 4, 20], transposed=True)
        b = cg.Blocks(w, shapes if "trans_b" in options else shapes[:, ::-1])
        return cg.grouped_gemm(a, b, **options).buffer

    assert torch.autograd.gradcheck(multiply, (x, w), fast_mode=True)
    assert torch.autograd.gradgradcheck(multiply, (x, w), fast_mode=True)
    with torch.no_grad():
        expected = multiply(x, w)
    assert torch.equal(multiply(x, w), expected)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("offsets", [[0, 6], [6, 0], [0, 0]], ids=str)
def test_gradients_of_blocks_that_have_as_many_elements_as_their_buffer(offsets, transposed):
    torch = pytest.importorskip("torch")
    x, w = (torch.arange(12.0, dtype=torch.float64, requires_grad=True) for _ in range(2))

    def multiply(x, w):
        a = cg.Blocks(x, [(2, 3)] * 2, offsets, transposed=transposed)
        return cg.grouped_gemm(a, cg.Blocks(w, [(3, 2)] * 2)).buffer

    assert torch.autograd.gradcheck(multiply, (x, w))


@pytest.mark.filterwarnings("error:Dynamo")
def test_under_pytorchs_transforms():
    torch = pytest.importorskip("torch")

    def total(x):
        blocks = cg.Blocks(x, [(2, 2), (2, 2)])
        return cg.grouped_gemm(blocks, blocks).buffer.sum()

    def dense(x):
        return (x.view(2, 2, 2) @ x.view(2, 2, 2)).sum()

    x = torch.arange(8.0)
    assert torch.equal(torch.func.grad(total)(x), torch.func.grad(dense)(x))
    assert torch.equal(torch.vmap(total)(torch.stack([x, 2 * x])), dense(x) * torch.tensor([1, 4]))
    assert torch.compile(total, backend="eager")(x) == dense(x)
    assert total(x.to("meta")).is_meta
    with torch.autocast("cpu", torch.bfloat16):
        assert total(x).dtype == total(x.clone().requires_grad_()).dtype == torch.bfloat16


def test_under_jax():
    jax = pytest.importorskip("jax")

    def total(x):
        blocks = cg.Blocks(x, [(2, 2), (2, 2)])
        return cg.grouped_gemm(blocks, blocks).buffer.sum()

    x = jax.numpy.arange(8.0)
    expected = jax.grad(lambda x: (x.reshape(2, 2, 2) @ x.reshape(2, 2, 2)).sum())(x)
    assert jax.jit(jax.grad(total))(x).tolist() == expected.tolist()


def test_a_buffer_that_has_shrunk():
    torch = pytest.importorskip("torch")
    blocks = cg.Blocks(torch.ones(8), [(2, 2), (2, 2)])
    blocks.buffer.resize_(6)
    with pytest.raises(ValueError, match="Block 1 of A_list spans 4 elements from offset 4"):
        cg.grouped_gemm(blocks, blocks)
