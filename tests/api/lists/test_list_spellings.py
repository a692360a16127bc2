"""What NumPy's users expect a list to take."""

import checker
import numpy as np
import pytest
from arrays import convert, to_numpy
from checker import C128, F32
from harness import fetch, integers, nans

import cublas_grouped as cg
from cublas_grouped import compat

pytestmark = pytest.mark.fakeable

SHAPES = [((3, 4), (4,)), ((4,), (4, 5)), ((4,), (4,)), ((2, 4), (4, 6)), ((0,), (0,))]


@pytest.mark.parametrize("function", [cg.grouped_gemm, cg.plan])
@pytest.mark.parametrize("trans", [False, True, "H"])
@pytest.mark.parametrize("has_out", [False, True])
def test_vectors(general_runner, function, trans, has_out):
    lefts, rights = (integers(shapes, C128) for shapes in zip(*SHAPES, strict=True))
    expected = [np.asarray(a @ b) for a, b in zip(lefts, rights, strict=True)]
    stored = {False: lambda x: x, True: np.transpose, "H": lambda x: x.conj().T}[trans]
    operands = (
        [general_runner.put(stored(x), "strided") for x in side] for side in (lefts, rights)
    )
    outs = [general_runner.put(nans(y.size, C128)).reshape(y.shape) for y in expected]
    got = general_runner.grouped(
        *operands, trans_a=trans, trans_b=trans, out=outs if has_out else None, function=function
    )
    for y, out, right in zip(
        got.run() if function is cg.plan else got, outs, expected, strict=True
    ):
        assert y.shape == right.shape and (y is out) == has_out
        checker.assert_exact(fetch(y), right)


def test_errors_about_vectors():
    matrix, vector = np.ones((3, 3)), np.ones(3)
    assert cg.grouped_gemm([vector], [matrix], bias=[vector])[0].tolist() == [4] * 3
    with pytest.raises(ValueError, match=r"bias\[0\] was given, but B_list\[0\] is a vector"):
        cg.grouped_gemm([matrix], [vector], bias=[np.ones(1)])
    with pytest.raises(ValueError, match=r"out\[0\] has shape \(3, 1\)"):
        cg.grouped_gemm([matrix], [vector], out=[np.ones((3, 1))])
    with pytest.raises(ValueError, match=r"B_list\[0\] has 2 rows"):
        cg.grouped_gemm([matrix], [vector[:2]])
    with pytest.raises(ValueError, match=r"A_list\[0\] has shape \(\)"):
        cg.grouped_gemm([np.ones(())], [vector])


def test_vectors_have_gradients():
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")

    def total(v, w):
        return cg.grouped_gemm([v, w], [v, v])[0] + cg.grouped_gemm([v], w)[0].sum()

    v, w = integers([3, (3, 3)])
    expected = (2 * v + w.sum(1)).tolist()
    assert torch.func.grad(total)(*map(torch.from_numpy, (v, w))).tolist() == expected
    assert jax.jit(jax.grad(total))(v, w).tolist() == expected


def test_one_matrix_is_shared_by_all_pairs(general_runner):
    w, *others = integers([(3, 3)] + [(3, 3)] * 3)  # it could be taken for three vectors
    shared, listed = general_runner.put(w), list(map(general_runner.put, others))
    got = [*general_runner.grouped(listed, shared), *general_runner.grouped(shared, iter(listed))]
    checker.assert_exact(np.stack(list(map(fetch, got))), np.concatenate([others @ w, w @ others]))
    assert general_runner.grouped([], shared) == []
    with pytest.raises(ValueError, match="use matmul"):
        general_runner.grouped(shared, shared)


@pytest.mark.parametrize("function", [cg.grouped_gemm, cg.plan])
def test_one_vector_is_shared_by_all_pairs(general_runner, function):
    """It has as many elements as there are pairs, so it could be taken for one number each."""
    put, (v, matrices) = general_runner.put, integers([3, (3, 3, 3)])
    shared, listed = put(v, "strided"), list(put(matrices))
    for operands, bias, expected in [
        ((listed, shared), None, matrices @ v),
        ((shared, put(matrices)), None, v @ matrices),
        ((cg.Blocks(put(matrices.ravel()), [(3, 3)] * 3), shared), None, matrices @ v),
        ((listed, listed), shared, matrices @ matrices + v),
    ]:
        got = general_runner.grouped(*operands, bias=bias, function=function)
        got = got.run() if function is cg.plan else got
        checker.assert_exact(np.stack(list(map(fetch, got))), expected)
    for other in shared, listed[0]:
        with pytest.raises(ValueError, match="use matmul"):
            general_runner.grouped(other, shared, function=function)


def test_a_shared_vector_has_the_gradient_of_all_pairs():
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")

    def total(v, w):
        results = cg.grouped_gemm([w, w[:2]], v) + cg.grouped_gemm([w, w[:2]], w, bias=v)
        return sum(y.sum() for y in results)

    v, w = integers([3, (3, 3)])
    expected = (w.sum(0) + w[:2].sum(0) + 5).tolist()
    assert torch.func.grad(total)(*map(torch.from_numpy, (v, w))).tolist() == expected
    assert jax.jit(jax.grad(total))(v, w).tolist() == expected


def dict_values(entries):
    return dict(enumerate(entries)).values()


@pytest.mark.parametrize("kind", [iter, dict_values, reversed])
def test_any_iterable(general_runner, kind):
    a, b, bias = integers([(3, 2, 4), (3, 4, 5), (3, 5)])
    out = general_runner.put(nans((3, 2, 5), F32))
    lists = [kind(list(x)) for x in (*map(general_runner.put, (a, b, bias)), out)]
    assert len(general_runner.grouped(*lists[:2], bias=lists[2], out=lists[3])) == 3
    checker.assert_exact(fetch(out), a @ b + bias[:, None])


@pytest.mark.parametrize("first", [0, -2])
@pytest.mark.parametrize("count", [3, 300])
def test_the_first_product_into_an_output_has_any_beta(general_runner, first, count):
    a, b, old = integers([(count, 8, 8), (count, 8, 8), (8, 8)])
    out = general_runner.place(old if first else nans((8, 8), F32))
    operands, outs = list(map(general_runner.put, (a, b))), [out.array] * count
    with pytest.raises(ValueError, match=r"out\[1\] overlaps out\[0\].*beta=1 after its first"):
        general_runner.grouped(*operands, out=outs, beta=[1, first] + [1] * (count - 2))
    general_runner.grouped(*operands, out=outs, beta=[first] + [1] * (count - 1))
    checker.assert_exact(out.result(), (a @ b).sum(0) + first * old)


class Interface:
    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = {
            "shape": array.shape, "strides": array.strides, "typestr": array.dtype.str,
            "data": (array.data.ptr, False), "version": 3, **changes,
        }  # fmt: skip


@pytest.mark.gpu("portable")
def test_the_cuda_array_interface():
    a, b = integers([(3, 4), (5, 4)])
    x, w, y = (convert(values, "cupy", True) for values in (a, b, nans((3, 5), F32)))
    out = Interface(y)
    assert cg.grouped_gemm([Interface(x, strides=None)], [Interface(w.T)], out=[out]) == [out]
    checker.assert_exact(y.get(), a @ b.T)
    checker.assert_exact(cg.grouped_gemm([x], Interface(w.T))[0].get(), a @ b.T)
    with pytest.raises((TypeError, ValueError), match="read-only"):
        cg.grouped_gemm([x], [w.T], out=[Interface(y, data=(y.data.ptr, True))])
    with pytest.raises(TypeError, match="mask"):
        cg.grouped_gemm([x], [Interface(w.T, mask=w)])


@pytest.mark.gpu("portable")
@pytest.mark.fakeable(False)
def test_numba_on_a_stream_of_its_own():
    cuda, cupy = pytest.importorskip("numba.cuda"), pytest.importorskip("cupy")
    stream, values = cuda.stream(), np.ones((512, 512), F32)
    x = cuda.to_device(values, stream)
    cg.grouped_gemm([x], [x])
    stream.synchronize()
    with cupy.cuda.ExternalStream(int(stream.handle)):
        busy = cupy.ones((8192, 8192))
        busy @ busy
        cupy.asarray(x).fill(2)
    (y,) = cg.grouped_gemm([x], [x])
    checker.assert_exact(to_numpy(y), 2048 * values)


BLAS_LETTERS = {
    "N": lambda x: x,
    "T": lambda x: x.swapaxes(-1, -2),
    "C": lambda x: x.conj().swapaxes(-1, -2),
}


@pytest.mark.parametrize("letter", "NTCntc")
def test_blas_spelling_of_transposes(general_runner, letter):
    """The matrices are square, so a letter that was misread would raise no error."""
    put, applied = general_runner.put, BLAS_LETTERS[letter.upper()]
    x, w = integers([(8, 8), (1, 8, 8)], C128)
    a, b, both = put(x), put(w), {"trans_a": letter, "trans_b": letter}
    each = {"trans_a": [letter], "trans_b": np.array([letter])}
    for _ in range(3):  # cold and warm
        for y in (
            general_runner.grouped([a], [b[0]], **both)[0],
            general_runner.grouped([a], [b[0]], **each)[0],
            general_runner.ragged(a, b, [8], **both),
            general_runner.ragged(a, b[0], [8], **both)[0],
        ):
            checker.assert_exact(fetch(y), applied(x) @ applied(w[0]))


@pytest.mark.fakeable(False)
@pytest.mark.parametrize("letter", "NTCntc")
def test_blas_spelling_in_routed_calls(device, letter):
    torch = pytest.importorskip("torch")
    x, w = (torch.from_numpy(x).to(device).requires_grad_() for x in integers([(8, 8), (2, 8, 8)]))
    ids, sizes = torch.arange(8, device=device) % 2, torch.tensor([3, 5])

    def results(trans_b):
        ys = [
            cg.gather_matmul(x, w, ids, trans_b=trans_b),
            cg.moe(x, w, w, ids[:, None], x[:, :1], activation="relu", trans_b=trans_b),
            compat.gmm(x, w, sizes, trans_b),
        ]
        return [*ys, *torch.autograd.grad(sum(ys).sum(), (x, w))]

    expected = results(letter.upper() != "N")
    for _ in range(3):
        assert all(map(torch.equal, results(letter), expected))


@pytest.mark.parametrize("spelling", ["", "NT", "no", "True", b"N", 1.0, None])
def test_other_spellings_of_transposes_are_refused(spelling):
    x = np.ones((2, 2))
    with pytest.raises(ValueError, match=r'trans_b is .* but must be False or "N", True or "T"'):
        cg.ragged_matmul(x, x, [2], trans_b=spelling)
