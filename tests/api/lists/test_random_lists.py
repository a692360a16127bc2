"""Random lists, with every option in every spelling. Each is made often enough to become warm."""

import checker
import numpy as np
import pytest
from checker import BF16, C64, C128, F16, F32, F64
from harness import Runner, fetch, sample

import cublas_grouped as cg
from cublas_grouped._arguments import lists

pytestmark = pytest.mark.fakeable

# The types of A, of B and of the result.
TYPES = [(F16,) * 3, (F64,) * 3, (C64,) * 3, (BF16, BF16, F32), (F32, C128, C128), (F32, F16, F32)]
STORED = {False: lambda x: x, True: np.transpose, "C": lambda x: x.conj().T}


class RandomList:
    """A form of list, from which `call` draws new shapes and values."""

    def __init__(self, runner):
        self.runner, self.rng = runner, runner.rng
        self.types = TYPES[self.rng.integers(len(TYPES))]
        self.spellings = self.rng.choice(["list", "list", "list", "strided", "blocks", "gaps"], 3)
        names = "out", "sums", "bias", "alphas", "transposes", "empty"
        self.has = {name for name in names if self.rng.random() < 0.35}

    def put(self, matrices, role):
        spelling, dtype = self.spellings[role], self.types[role]
        if spelling in ("list", "strided"):
            return [
                self.runner.put(x, "plain" if spelling == "list" else spelling) for x in matrices
            ]
        gap = 3 * (spelling == "gaps")
        padded = cg.Blocks.pack([np.pad(x, [(0, 0), (0, gap)]).astype(dtype) for x in matrices])
        shapes = np.array([x.shape for x in matrices])
        return cg.Blocks(self.runner.put(padded.buffer), shapes, ld=shapes[:, 1] + gap)

    def call(self, count, function):
        rng, has, (left, right, result) = self.rng, self.has, self.types
        results = count // 3 + 1 if "sums" in has else count
        targets = (
            rng.permutation(np.resize(range(results), count)) if "sums" in has else range(count)
        )
        sides = rng.integers("empty" not in has, 7, (results + ({"sums", "out"} <= has), 2))
        shapes = [(*sides[j], rng.integers("empty" not in has, 7)) for j in targets]
        a = [sample(rng, (m, k), left, True) for m, _, k in shapes]
        b = [sample(rng, (k, n), right, True) for _, n, k in shapes]
        biases = [sample(rng, n, result, True) if "bias" in has else None for _, n, _ in shapes]
        alphas = rng.integers(-2, 3, count).tolist() if "alphas" in has else [1] * count
        flips = [list(STORED)[i * ("transposes" in has)] for i in rng.integers(0, 3, count)]
        olds = [sample(rng, tuple(side), result, True) for side in sides]
        betas = rng.integers(0, 3, len(olds)) * ("out" in has)

        options = {"out_dtype": result}
        options |= {"alpha": alphas} if "alphas" in has else {}
        options |= {"trans_a": flips} if "transposes" in has else {}
        options |= {"sum_into": tuple(targets.tolist())} if "sums" in has else {}
        options |= {"bias": list(map(self.runner.put, biases))} if "bias" in has else {}
        options |= {"out": self.put(olds, 2), "beta": tuple(betas.tolist())} if "out" in has else {}
        operands = (
            self.put([STORED[flip](x) for flip, x in zip(flips, a, strict=True)], 0),
            self.put(b, 1),
        )

        expected = olds
        for _ in range(3):
            expected = [beta * checker.wide(y) for beta, y in zip(betas, expected, strict=True)]
            for j, *pair, bias in zip(targets, a, b, alphas, biases, strict=True):
                expected[j] = expected[j] + checker.reference(*pair, bias=bias)[0]
            got = self.runner.grouped(*operands, function=function, **options)
            got = got.run() if function is cg.plan else got
            for y, right_result in zip(got, expected, strict=True):
                checker.assert_exact(fetch(y), right_result)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize(
    "backend",
    ["cpu", *(pytest.param(x, marks=pytest.mark.gpu("portable")) for x in ("auto", "cublas"))],
)
def test_any_options_in_any_spelling(backend, seed):
    runner = Runner(backend)
    runner.reseed(seed)
    form = RandomList(runner)
    for count, function in (
        (2, cg.grouped_gemm),
        (2, cg.grouped_gemm),
        (40, cg.grouped_gemm),
        (30, cg.plan),
    ):
        form.call(count, function)


@pytest.mark.gpu("portable")
@pytest.mark.parametrize("options", [{}, {"alpha": 0.3}, {"trans_a": "C"}], ids=str)
@pytest.mark.parametrize(
    ("backend", "largest"), [("auto", 40), ("auto", 700), ("cublas", 40)], ids=str
)
def test_a_like_list_has_the_bits_of_a_first_one(options, backend, largest, monkeypatch, no_plans):
    runner = Runner(backend)

    def draw():
        sizes = runner.rng.integers(largest // 2, largest, (5, 3))
        stored = [(k, m) if "trans_a" in options else (m, k) for m, _, k in sizes]
        shapes = stored, [(k, n) for _, n, k in sizes]
        return [[sample(runner.rng, shape, C64) for shape in side] for side in shapes]

    def bits(values):
        results = runner.grouped(*(list(map(runner.put, side)) for side in values), **options)
        return [fetch(y).tobytes() for y in results]

    drawn, firsts = [draw() for _ in range(3)], []
    for values in drawn:
        no_plans.entries.clear()
        firsts.append(bits(values))
    monkeypatch.delattr(lists, "parse")
    monkeypatch.setattr(no_plans, "is_repeated", lambda key: False)
    assert list(map(bits, drawn)) == firsts


@pytest.mark.gpu("portable")
@pytest.mark.parametrize("is_repeated", [False, True])
def test_a_warm_list_is_checked_as_a_first_one_is(is_repeated, monkeypatch, no_plans):
    monkeypatch.setattr(no_plans, "is_repeated", lambda key: is_repeated)
    put = Runner("auto").put
    x, wide, out = (
        put(np.ones((4, 4), F32)),
        put(np.ones((4, 5), F32)),
        put(np.ones((2, 4, 4), F32)),
    )
    wrong = [
        ({"A_list": [x, wide]}, r"B_list\[1\] has 4 rows but A_list\[1\] has 5"),
        ({"B_list": [x]}, "B_list has 1 entries"),
        ({"out": [out[0], wide]}, r"out\[1\] has shape \(4, 5\)"),
        ({"out": [out[0], x]}, r"out\[1\] overlaps"),
        ({"bias": [x[0], wide[0]]}, r"bias\[1\] has shape \(5,\)"),
        ({"alpha": [1.0, 1e39]}, r"alpha\[1\] is 1e\+39"),
        ({"alpha": 1j}, "alpha is of type complex"),
        ({"trans_a": 0.0}, "trans_a is 0.0"),
        ({"beta": 1.0}, "so there must be an out"),
    ]
    for changes, message in wrong:
        good = {"A_list": [x, x[:]], "B_list": [x[:], x], "out": list(out), "bias": list(x[:2])}
        good = {name: good[name] for name in ("A_list", "B_list", *changes) if name in good}
        no_plans.entries.clear()
        cg.grouped_gemm(**good)
        assert no_plans.entries
        with pytest.raises((TypeError, ValueError), match=message):
            cg.grouped_gemm(**good | changes)
    odd = put(np.full((4, 4), 2, F32), "byte offset")
    assert [fetch(y)[0, 0] for y in cg.grouped_gemm([x, odd], [x, x[:]])] == [4, 8]


@pytest.mark.gpu("portable")
@pytest.mark.fakeable(False)
def test_a_sum_into_that_changes_in_place():
    torch = pytest.importorskip("torch")
    x, targets = list(torch.ones(3, 2, 2, device="cuda")), torch.tensor([0, 0, 1])
    for _ in range(4):
        assert cg.grouped_gemm(x, x, sum_into=targets)[1][0, 0] == 2
    targets[1] = 1
    assert cg.grouped_gemm(x, x, sum_into=targets)[1][0, 0] == 4
