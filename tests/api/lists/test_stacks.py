"""Two 3-D arrays in place of two lists give one 3-D array."""

import checker
import numpy as np
import pytest
from arrays import convert, to_numpy
from checker import BF16, C128, F16, F32, F64
from harness import fetch, integers, nans

import cublas_grouped as cg
from cublas_grouped import compat

pytestmark = pytest.mark.fakeable


def results_of(runner, function, *operands, **options):
    made = runner.grouped(*operands, function=function, **options)
    return made.run() if function is cg.plan else made


@pytest.mark.parametrize("function", [cg.grouped_gemm, cg.plan])
@pytest.mark.parametrize("dtype", [F16, C128], ids=str)
@pytest.mark.parametrize(
    ("count", "m", "k", "n"), [(5, 3, 7, 9), (0, 3, 7, 9), (2, 0, 4, 3), (2, 3, 0, 5)]
)
def test_the_result_is_that_of_matmul(general_runner, function, dtype, count, m, k, n):
    a, b, bias = integers([(count, m, k), (count, n, k), (count, n)], dtype)
    alphas, put = np.arange(count), general_runner.put
    options = {"trans_b": True, "alpha": alphas, "bias": put(bias)}
    y = results_of(general_runner, function, put(a), put(b), **options)
    assert y.shape == (count, m, n) and y.dtype == dtype and y.flags.c_contiguous
    checker.assert_exact(fetch(y), alphas[:, None, None] * (a @ b.swapaxes(1, 2)) + bias[:, None])


@pytest.mark.parametrize("function", [cg.grouped_gemm, cg.plan])
def test_out_is_returned_in_its_own_form(general_runner, function):
    a, b = integers([(3, 2, 4), (3, 4, 5)])
    operands = general_runner.put(a), general_runner.put(b)
    target = general_runner.place(nans((3, 2, 5), F32), "padded")
    assert results_of(general_runner, function, *operands, out=target.array) is target.array
    checker.assert_exact(target.result(), a @ b)
    assert type(results_of(general_runner, function, *operands, out=list(target.array))) is list


def test_lists_of_the_same_matrices_stay_lists(general_runner):
    """They have the layouts of the stacks, but may not get their plan."""
    a, b = map(general_runner.put, integers([(3, 4, 4), (3, 4, 4)]))
    for _ in range(2):
        assert general_runner.grouped(a, b).shape == (3, 4, 4)
        for listed in general_runner.grouped(list(a), b), compat.grouped_matmul(a, b):
            assert type(listed) is list and [y.shape for y in listed] == [(4, 4)] * 3


@pytest.mark.parametrize("count", [0, 2])
def test_types(general_runner, count):
    def result_type(left, right, **options):
        a, b = (general_runner.put(np.ones((count, 8, 8), dtype)) for dtype in (left, right))
        return general_runner.grouped(a, b, **options).dtype

    assert result_type(F16, F16) == F16 and result_type(F32, F64) == F64
    assert result_type(F16, BF16) == result_type(F16, F16, out_dtype="float32") == F32


def test_only_square_matrices_may_be_transposed_in_part():
    a, b, square = integers([(2, 2, 3), (2, 3, 2), (2, 3, 3)])
    flips = {"trans_a": [False, True], "trans_b": [False, True]}
    expected = [square[0] @ square[0], square[1].T @ square[1].T]
    checker.assert_exact(cg.grouped_gemm(square, square, **flips), np.stack(expected))
    with pytest.raises(ValueError, match=r"trans_a transposes only some .* Pass list\(A_list\)"):
        cg.grouped_gemm(a, b, **flips)
    assert [y.shape for y in cg.grouped_gemm(list(a), b, **flips)] == [(2, 2), (3, 3)]


@pytest.mark.fakeable(False)
@pytest.mark.parametrize("library", ["cupy", "torch", "jax"])
def test_in_each_library(library, on_gpu):
    a, b = integers([(3, 2, 4), (3, 4, 5)])
    left, right = convert(a, library, on_gpu), convert(b, library, on_gpu)
    y = cg.grouped_gemm(left, right)
    assert type(y) is type(left)
    checker.assert_exact(to_numpy(y), a @ b)


@pytest.mark.fakeable(False)
@pytest.mark.parametrize("count", [0, 3])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_gradients_in_pytorch(device, count, is_compiled):
    torch = pytest.importorskip("torch")
    shapes = [(count, 2, 4), (count, 5, 4), (count, 2, 5)]
    a, b, dy = (torch.from_numpy(x).to(device).requires_grad_() for x in integers(shapes))

    def multiply(a, b):
        return cg.grouped_gemm(a, b, trans_b="T")

    if is_compiled:
        multiply = torch.compile(multiply, backend="aot_eager", fullgraph=True)
    ours, theirs = ((y, *torch.autograd.grad(y, (a, b), dy)) for y in (multiply(a, b), a @ b.mT))
    assert all(map(torch.equal, ours, theirs))


def test_a_compiled_call_returns_its_out():
    torch = pytest.importorskip("torch")
    a, b, out = map(torch.from_numpy, integers([(3, 2, 4), (3, 4, 5), (3, 2, 5)]))
    multiply = torch.compile(
        lambda: cg.grouped_gemm(a, b, out=out), backend="aot_eager", fullgraph=True
    )
    assert multiply() is out and torch.equal(out, a @ b)


@pytest.mark.parametrize("count", [0, 3])
def test_gradients_in_jax(count):
    jax = pytest.importorskip("jax")
    a, b = integers([(count, 2, 4), (count, 4, 5)])

    def step(multiply):
        y, pull_back = jax.vjp(jax.jit(multiply), a, b)
        return y, *pull_back(y)

    for ours, theirs in zip(step(cg.grouped_gemm), step(jax.numpy.matmul), strict=True):
        assert ours.shape == theirs.shape and ours.tolist() == theirs.tolist()
