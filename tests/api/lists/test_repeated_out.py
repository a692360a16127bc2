"""Outputs that are blocks of one matrix, or that stand in `out` several times."""

import re

import checker
import numpy as np
import pytest
from checker import BF16, C128, F16, F32
from harness import fetch, sample

import cublas_grouped as cg
from cublas_grouped._arguments import overlap

pytestmark = pytest.mark.fakeable(exhaustive=True)


@pytest.mark.parametrize("function", [cg.grouped_gemm, cg.plan])
@pytest.mark.parametrize("layout", ["padded", "column", "byte offset"])
@pytest.mark.parametrize("types", [[F16], [BF16, F16], [C128]], ids=str)
def test_products_add_up(runner, types, layout, function):
    rng, result = runner.rng, F32 if len(types) > 1 else types[0]
    shapes = [(8, 8), (300, 136), (5, 24), (0, 8), (40, 264), (16, 16)]
    totals = [sample(rng, shape, result, exact=True) for shape in shapes]
    targets = [runner.place(total, layout) for total in totals]
    picks, lefts, rights, biases = [*rng.integers(0, 5, 40), 5], [], [], []
    alphas = rng.choice([1, -1, 2], len(picks))
    for pick, alpha in zip(picks, alphas, strict=True):
        (m, n), k, dtype = shapes[pick], rng.integers(0, 9) * 8, types[rng.integers(len(types))]
        a, b, bias = (sample(rng, shape, dtype, True) for shape in [(m, k), (k, n), n])
        totals[pick] = checker.reference(a, b, alpha, 1, totals[pick], bias)[0]
        for arrays, values in (lefts, a), (rights, b), (biases, bias):
            arrays.append(runner.put(values))
    options = {"out": [targets[pick].array[:] for pick in picks], "alpha": alphas, "bias": biases}
    made = runner.grouped(
        lefts, rights, beta=1, refused=result == C128, function=function, **options
    )
    if function is cg.plan:
        made.run()
    for target, total in zip(targets, totals, strict=True):
        checker.assert_exact(target.result(), total)


@pytest.mark.parametrize("others", [BF16, F32], ids=str)
def test_the_order_is_the_lists(runner, others):
    """A 1 that is added to 2^30 is lost. Longest first, or in any other order, it would differ."""
    terms, lefts, rights = [2**30, 1, -(2**30), 2, 4], [], []
    for i, (term, k) in enumerate(zip(terms, [8, 8, 64, 128, 8], strict=True)):
        dtype = others if i % 2 else BF16
        lefts.append(runner.put(np.full((200, k), term / k, dtype)))
        rights.append(runner.put(np.ones((k, 200), dtype)))
    out = runner.put(np.zeros((200, 200), F32))
    runner.grouped(lefts, rights, out=[out] * 5, beta=1, refused=others == F32)
    checker.assert_exact(fetch(out), np.full((200, 200), 6))


def test_chains_of_two_types_side_by_side(general_runner):
    put = general_runner.put
    ones = [put(np.ones((8, 8), dtype)) for dtype in (F16, F32)] * 700
    outs = [put(np.zeros((8, 8), dtype)) for dtype in (F32, F32)]
    general_runner.grouped(ones, ones, out=outs * 700, beta=1)
    checker.assert_exact(np.stack(list(map(fetch, outs))), np.full((2, 8, 8), 5600))


def multiply_into(outs, lefts=None):
    lefts = lefts or [np.ones((len(out), 0), F32) for out in outs]
    rights = [np.ones((a.shape[1], out.shape[1]), F32) for a, out in zip(lefts, outs, strict=True)]
    return cg.explain(cg.grouped_gemm, lefts, rights, out=outs)


def grid(whole):
    return [whole[i : i + 3, j : j + 2] for i in range(0, 300, 3) for j in range(0, 200, 2)]


def bricks(whole):
    return [
        whole[i : i + 3, j + i % 2 : j + i % 2 + 4]
        for i in range(0, 300, 3)
        for j in range(0, 190, 4)
    ]


ARRANGEMENTS = {
    "grid": grid,
    "transposed grid": lambda whole: grid(whole.reshape(200, 300).T),
    "reversed grid": lambda whole: grid(whole[::-1, ::-1]),
    "grid without its corner": lambda whole: [whole[:3, 101:103], *grid(whole)[100:]],
    "bricks": bricks,
    "uneven columns": lambda whole: [
        part for j in range(0, 200, 2) for part in np.split(whole[:, j : j + 2], [1 + j, 250])
    ],
    "interleaved": lambda whole: list(whole.reshape(6, 10, 1000).transpose(2, 0, 1)),
    "single columns": lambda whole: [whole[:, j : j + 1] for j in range(200)],
}


@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_blocks_are_not_compared_with_each_other(name, monkeypatch):
    outs = ARRANGEMENTS[name](np.empty((300, 200), F32))
    with pytest.raises(ValueError, match=rf"out\[{len(outs)}\] overlaps out\[77\]|out\[77\] over"):
        multiply_into([*outs, outs[77][-1:, -1:]])
    monkeypatch.delattr(overlap, "_share_memory")
    assert multiply_into(outs).backend == "cpu"


def test_nested_blocks_are_not_compared_with_each_other(monkeypatch):
    """As in a blocked factorisation, where every operand's rows and columns meet many others'."""
    c = np.empty((802, 802), F32)
    spans = [slice(2 * i + 2, 2 * i + 4) for i in range(400)]
    lefts, rights = [c[s, : s.start] for s in spans], [c[: s.start, s] for s in spans]
    outs = [c[s, s] for s in spans]
    with pytest.raises(ValueError, match=r"out\[399\] overlaps A_list\[399\]"):
        cg.explain(cg.grouped_gemm, lefts, rights, out=[*outs[:-1], c[800:, 799:801]])
    monkeypatch.delattr(overlap, "_share_memory")
    assert cg.explain(cg.grouped_gemm, lefts, rights, out=outs).backend == "cpu"


@pytest.mark.parametrize("seed", range(10))
def test_overlap_agrees_with_numpy(seed):
    rng, whole = np.random.default_rng(seed), np.empty(1440, F32)

    def window():
        matrix = whole.reshape(-1, rng.choice([36, 36, 36, 40, 18]))
        matrix = matrix.T if rng.random() < 0.2 else matrix
        starts, steps = rng.integers(0, matrix.shape), rng.choice([1, 1, 1, 2, 3, -1], 2)
        rows, columns = rng.integers(1, 6, 2)
        return matrix[starts[0] :: steps[0], starts[1] :: steps[1]][:rows, :columns]

    verdicts = set()
    for _ in range(100):
        outs = [window() for _ in range(rng.integers(2, 9))]
        others = [window() for _ in outs]
        lefts = [
            np.broadcast_to(x[:1], (len(out), x.shape[1]))
            for x, out in zip(others, outs, strict=True)
        ]
        named = {f"out[{i}]": x for i, x in enumerate(outs)} | {
            f"A_list[{i}]": x for i, x in enumerate(lefts)
        }
        meets = any(np.shares_memory(x, y) for i, x in enumerate(outs) for y in outs[:i] + lefts)
        verdicts.add(meets)
        if not meets:
            multiply_into(outs, lefts)
            continue
        with pytest.raises(ValueError, match="overlaps") as error:
            multiply_into(outs, lefts)
        first, second = re.match(r"(\S+) overlaps (\S+)", str(error.value)).groups()
        assert np.shares_memory(named[first], named[second])
    assert verdicts == {False, True}
