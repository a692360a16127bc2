"""Plans: made once, and run on whatever the operands hold."""

import gc
import weakref

import checker
import numpy as np
import pytest
from arrays import Foreign, convert, to_numpy
from checker import BF16, F16, F32
from harness import fetch, sample

import cublas_grouped as cg
from cublas_grouped._cuda.stream import Stream

pytestmark = pytest.mark.fakeable(exhaustive=True)


@pytest.mark.parametrize("count", [3, 50])
@pytest.mark.parametrize("layout", ["padded", "byte offset"])
def test_each_run_reads_the_present_contents(runner, layout, count, monkeypatch):
    rng = runner.rng
    shapes = (rng.integers(0, 12, (count, 3)) * 8).tolist()
    placed = [runner.place(sample(rng, (m, k), BF16, True), layout) for m, _, k in shapes]
    rights = [sample(rng, (k, n), BF16, True) for _, n, k in shapes]
    lefts = [x.array for x in placed]
    plan = runner.grouped(lefts, list(map(runner.put, rights)), alpha=2, function=cg.plan)
    lefts.clear()
    monkeypatch.delattr(Stream, "upload")
    monkeypatch.delattr(Stream, "scratch")

    first = plan.run()
    for _ in range(2):
        values = [sample(rng, x.shape, BF16, True) for x in placed]
        for x, now in zip(placed, values, strict=True):
            x.set(now)
        for a, b, result, earlier in zip(values, rights, plan.run(), first, strict=True):
            assert result is earlier
            checker.assert_exact(fetch(result), checker.reference(a, b, 2)[0])


def test_nothing_is_written_until_it_runs(runner):
    x, out = runner.put(np.ones((2, 8, 8), F16)), runner.put(np.ones((2, 8, 8), F16))
    plan = runner.grouped(x, x, out=out, beta=1, function=cg.plan)
    for expected in 1, 9, 17:
        checker.assert_exact(fetch(out), np.full((2, 8, 8), expected))
        assert len(plan.run()) == 2


def test_an_empty_plan():
    assert cg.plan([], []).run() == []


@pytest.mark.parametrize("library", ["numpy or cupy", "torch", "foreign"])
def test_operands_live_as_long_as_the_plan(library, on_gpu):
    x = convert(np.ones((4, 4), F32), library, on_gpu)
    alive, plan = weakref.ref(x), cg.plan([x], [x])
    del x
    gc.collect()
    assert alive() is not None
    checker.assert_exact(to_numpy(plan.run()[0]), np.full((4, 4), 4))
    del plan
    gc.collect()
    assert alive() is None or (on_gpu and library == "foreign")  # held until the GPU is done


@pytest.mark.fakeable(False)
def test_jax_arrays_are_refused(on_gpu):
    x, theirs = (convert(np.ones((4, 4), F32), name, on_gpu) for name in ("numpy or cupy", "jax"))
    with pytest.raises(TypeError, match=r"B_list\[1\] is a JAX array"):
        cg.plan([x, x], [x, theirs])
    with pytest.raises(TypeError, match="A_list is a JAX array"):
        cg.plan(theirs[None], [Foreign(x)])


@pytest.mark.fakeable(False)
def test_gradients_are_never_dropped(on_gpu):
    torch = pytest.importorskip("torch")
    x = convert(np.ones((4, 4), F32), "torch", on_gpu)
    weights = torch.nn.Parameter(x.clone())
    with pytest.raises(TypeError, match=r"B_list\[0\] needs a gradient"):
        cg.plan([x], [weights])
    with torch.no_grad():
        plan = cg.plan([x], [weights])
        assert (plan.run()[0] == 4).all()
    with pytest.raises(TypeError, match="needs a gradient"):
        plan.run()

    for out in None, [x.clone()]:
        plan = cg.plan([x], [x], out=out)
        loss = (plan.run()[0] * weights).sum()
        plan.run()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
