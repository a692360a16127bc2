"""Times new lists with each option, heavy ones, and others of PyTorch and NumPy, against a loop.

Run `python -m benchmarks.list_options`. Needs PyTorch, CuPy and a GPU.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import cupy
import numpy as np
import torch

import cublas_grouped as cg

from . import report, timing
from .random_lists import loop, pool, random_arrays, random_outputs, random_shapes, rng
from .report import Job, Row


class Calls(NamedTuple):
    """One new list, as our call and as the loop that a user would write. Each gives its results."""

    ours: Callable[[], Any]
    theirs: Callable[[], Any]


def _operands(count: int, dtypes: tuple[str, str] = ("f64", "f64")) -> list[list[Any]]:
    return list(map(random_arrays, random_shapes(count, 8, 120), dtypes))


def _pairs(a: list[Any], b: list[Any]) -> Calls:
    return Calls(lambda: cg.grouped_gemm(a, b), lambda: loop(a, b))


def _result_shapes(a: list[Any], b: list[Any]) -> Any:
    return np.array([(x.shape[0], w.shape[1]) for x, w in zip(a, b, strict=True)])


def _alphas(count: int) -> Calls:
    (a, b), alphas = _operands(count), rng.random(count).tolist()
    return Calls(
        lambda: cg.grouped_gemm(a, b, alpha=alphas),
        lambda: [s * (x @ w) for s, x, w in zip(alphas, a, b, strict=True)],
    )


def _transposes(count: int) -> Calls:
    (lefts, rights), flags = random_shapes(count, 8, 120), rng.random(count) < 0.5
    lefts[flags] = lefts[flags, ::-1]
    a, b, flags = random_arrays(lefts, "f64"), random_arrays(rights, "f64"), flags.tolist()
    return Calls(
        lambda: cg.grouped_gemm(a, b, trans_a=flags),
        lambda: [(x.T if flag else x) @ w for flag, x, w in zip(flags, a, b, strict=True)],
    )


def _biases(count: int) -> Calls:
    a, b = _operands(count)
    biases = random_arrays(_result_shapes(a, b)[:, 1:], "f64")
    return Calls(
        lambda: cg.grouped_gemm(a, b, bias=biases),
        lambda: [x @ w + bias for x, w, bias in zip(a, b, biases, strict=True)],
    )


def _loop_into(a: list[Any], b: list[Any], outs: list[Any]) -> list[Any]:
    return [cupy.matmul(x, w, out=y) for x, w, y in zip(a, b, outs, strict=True)]


def _outs(count: int) -> Calls:
    a, b = _operands(count)
    outs = random_outputs(_result_shapes(a, b), "f64")
    return Calls(
        lambda: cg.grouped_gemm(a, b, out=outs),
        lambda: _loop_into(a, b, outs),
    )


def _in_fours(count: int) -> list[list[Any]]:
    """Returns operands of which each four pairs in a row have one shape of result."""
    lefts, rights = random_shapes(count, 8, 120)
    lefts[:, 0], rights[:, 1] = lefts[::4, 0].repeat(4), rights[::4, 1].repeat(4)
    return [random_arrays(lefts, "f64"), random_arrays(rights, "f64")]


def _repeated_outs(count: int) -> Calls:
    a, b = _in_fours(count)
    outs = [y for y in random_outputs(_result_shapes(a, b)[::4], "f64") for _ in range(4)]

    def theirs() -> list[Any]:
        for x, w, y in zip(a, b, outs, strict=True):
            y += x @ w
        return outs

    return Calls(lambda: cg.grouped_gemm(a, b, out=outs, beta=1), theirs)


def _sums(count: int) -> Calls:
    (a, b), targets = _in_fours(count), [i // 4 for i in range(count)]

    def theirs() -> list[Any]:
        totals = loop(a[::4], b[::4])
        for i in range(count):
            if i % 4:
                totals[i // 4] += a[i] @ b[i]
        return totals

    return Calls(lambda: cg.grouped_gemm(a, b, sum_into=targets), theirs)


def _strided(count: int) -> Calls:
    lefts, rights = random_shapes(count, 8, 120)
    a = [x[:, ::2] for x in random_arrays(lefts * (1, 2), "f64")]
    return _pairs(a, random_arrays(rights, "f64"))


def _vectors(count: int) -> Calls:
    lefts, rights = random_shapes(count, 8, 120)
    return _pairs(random_arrays(lefts, "f64"), random_arrays(rights[:, :1], "f64"))


def _shared(count: int) -> Calls:
    lefts, rights = random_shapes(count, 8, 120)
    lefts[:, 1] = rights[0, 0]
    a, (w,) = random_arrays(lefts, "f64"), random_arrays(rights[:1], "f64")
    return Calls(lambda: cg.grouped_gemm(a, w), lambda: [x @ w for x in a])


def _two_types(count: int) -> Calls:
    halves = _operands(count // 2, ("f32", "f32")), _operands(count // 2)
    a, b = (
        [x for both in zip(*sides, strict=True) for x in both]
        for sides in zip(*halves, strict=True)
    )
    return _pairs(a, b)


def _two_libraries(count: int) -> Calls:
    a, b = _operands(count)
    tensors = list(map(torch.from_dlpack, b))
    return Calls(
        lambda: cg.grouped_gemm(a, tensors), lambda: loop(a, map(cupy.from_dlpack, tensors))
    )


def _blocks(count: int, has_out: bool = False) -> Calls:
    """Our time includes making the `Blocks`. The loop is given its views."""
    lefts, rights = random_shapes(count, 8, 120)
    memory, start = pool("f64"), int(rng.integers(1 << 20)) * 2
    described = [(memory[start:], lefts), (memory[1 << 24 :], rights)]
    described += [(pool("f64", "outputs"), np.stack([lefts[:, 0], rights[:, 1]], 1))] * has_out
    a, b, *outs = (list(cg.Blocks(*each)) for each in described)

    def ours() -> Any:
        a, b, *out = [cg.Blocks(buffer, shapes) for buffer, shapes in described]
        return cg.grouped_gemm(a, b, out=out[0] if out else None)

    if has_out:
        return Calls(ours, lambda: _loop_into(a, b, *outs))
    return Calls(ours, lambda: loop(a, b))


_OPTIONS: dict[str, Callable[[int], Calls]] = {
    "an alpha for each": _alphas,
    "a transpose for each": _transposes,
    "a bias": _biases,
    "out": _outs,
    "an out that repeats": _repeated_outs,
    "sum_into": _sums,
    "strided views": _strided,
    "vectors": _vectors,
    "a shared B": _shared,
    "float32 and float64 pairs": _two_types,
    "real times complex": lambda count: _pairs(*_operands(count, ("f64", "c128"))),
    "CuPy times PyTorch": _two_libraries,
    "Blocks": _blocks,
    "Blocks with out": partial(_blocks, has_out=True),
}


def _check(calls: Calls, to_numpy: Callable[[Any], Any]) -> None:
    def results(call: Callable[[], Any]) -> list[Any]:
        pool("f64", "outputs").fill(1)
        return list(map(to_numpy, call()))

    for y, expected in zip(results(calls.ours), results(calls.theirs), strict=True):
        tolerance = 1000 * np.finfo(expected.dtype).eps * abs(expected).max()
        assert y.shape == expected.shape and (abs(y - expected) <= tolerance).all(), "we are wrong"


def _on_new_lists(draw: Callable[[], Calls], to_numpy: Callable[[Any], Any] = cupy.asnumpy) -> Row:
    _check(draw(), to_numpy)
    contenders = {
        name: (lambda call: call(), lambda name=name: [getattr(draw(), name)])
        for name in Calls._fields
    }
    return report.against(timing.on_new_inputs(contenders))


def few_pairs() -> Iterator[Job]:
    for count in 2, 3, 4:
        yield f"{count} pairs", partial(_on_new_lists, lambda n=count: _pairs(*_operands(n)))


def options() -> Iterator[Job]:
    for count, (name, draw) in product([4, 64], _OPTIONS.items()):
        yield f"{count} pairs/{name}", partial(_on_new_lists, partial(draw, count))


def _heavy(count: int, dtype: str, waits: bool) -> Row:
    """Each call takes the next of a few draws of sizes, each time with one more row and column."""
    draws = [random_shapes(count, 200, 1960) for _ in range(4)]

    def lists(call: Callable[..., Any]) -> Any:
        turns = iter(range(1 << 30))

        def draw() -> list[Any]:
            turn = next(turns)
            return [[list(random_arrays(x + turn % 40, dtype) for x in both) for both in draws]]

        def run(all_operands: list[Any]) -> None:
            for a, b in all_operands:
                call(a, b)
                if waits:
                    cupy.cuda.runtime.deviceSynchronize()

        return run, draw

    _check(_pairs(*(random_arrays(x, dtype) for x in draws[0])), cupy.asnumpy)
    times = timing.on_new_inputs({"ours": lists(cg.grouped_gemm), "theirs": lists(loop)})
    return report.against({name: time / len(draws) for name, time in times.items()})


def heavy() -> Iterator[Job]:
    for dtype, count, waits in product(["f32", "f64", "c128"], [2, 16], [False, True]):
        label = f"{count} pairs, {dtype}, {'one call at a time' if waits else 'back to back'}"
        yield label, partial(_heavy, count, dtype, waits)


def _with_backward(count: int) -> Calls:
    a, b = ([torch.from_dlpack(x).requires_grad_() for x in side] for side in _operands(count))
    dys = list(map(torch.from_dlpack, random_arrays(_result_shapes(a, b), "f64")))
    return Calls(
        lambda: torch.autograd.grad(cg.grouped_gemm(a, b), a + b, dys),
        lambda: torch.autograd.grad(loop(a, b), a + b, dys),
    )


def _on_the_host(count: int, smallest: int, largest: int) -> Calls:
    memory = _HOST[rng.integers(1 << 16) :]
    a, b = (
        [memory[: rows * columns].reshape(rows, columns) for rows, columns in shapes.tolist()]
        for shapes in random_shapes(count, smallest, largest)
    )
    return _pairs(a, b)


_HOST = rng.standard_normal(1 << 17)


def other_libraries() -> Iterator[Job]:
    for count in 8, 64:
        draw = partial(_with_backward, count)
        yield (
            f"PyTorch with backward, {count} pairs",
            partial(_on_new_lists, draw, lambda x: x.cpu().numpy()),
        )
    for count, *sizes in (64, 8, 120), (1000, 2, 8):
        label = "NumPy, {:,} pairs of {} to {}".format(count, *sizes)
        yield label, partial(_on_new_lists, partial(_on_the_host, count, *sizes), np.asarray)


if __name__ == "__main__":
    report.main("list_options", __doc__, few_pairs, options, heavy, other_libraries)
