"""Plans that run on other buffers than their own."""

import checker
import numpy as np
import pytest
from arrays import convert, to_numpy
from checker import BF16, C128, F32, F64
from harness import Runner, fetch, nans, sample

import cublas_grouped as cg
from cublas_grouped._arguments import lists
from cublas_grouped._cuda.stream import Stream

pytestmark = pytest.mark.fakeable

COUNT, LEFT, RIGHT = 240, (16, 8), (8, 24)
OFFSETS = np.random.default_rng(0).integers(0, 60, COUNT) * 8
LENGTH, RESULTS = int(OFFSETS.max()) + 8 * 24, COUNT * 16 * 24


def described(a, b):
    return cg.Blocks(a, [LEFT] * COUNT, OFFSETS), cg.Blocks(b, [RIGHT] * COUNT, OFFSETS[::-1])


def products(a, b):
    pairs = zip(*described(a, b), strict=True)
    return np.concatenate([checker.reference(x, w)[0].ravel() for x, w in pairs])


def draw(runner, dtype, length=LENGTH):
    return sample(runner.rng, length, dtype, exact=True)


@pytest.mark.parametrize("layout", ["plain", "offset", "byte offset"])
def test_operands_are_replaced_for_one_run(runner, layout):
    a, b, other_a, other_b = (draw(runner, BF16) for _ in range(4))
    plan = runner.grouped(*described(runner.put(a), runner.put(b)), function=cg.plan)
    new_a, new_b = runner.put(other_a, layout), runner.put(other_b, layout)
    if runner.backend == "hopper" and layout == "offset":
        with pytest.raises(cg.BackendError, match="TMA"):
            plan.run(new_a)
        return
    own = plan.run()
    results = plan.run(new_a), plan.run(B=new_b), plan.run(new_a, new_b), own, plan.run()
    expected = (other_a, b), (a, other_b), (other_a, other_b), (a, b), (a, b)
    for y, operands in zip(results, expected, strict=True):
        assert y.shapes.tolist() == [[16, 24]] * COUNT
        checker.assert_exact(fetch(y.buffer), products(*operands))
    assert results[-1] is own


@pytest.mark.parametrize("layout", ["plain", "byte offset"])
@pytest.mark.parametrize("types", [(BF16, BF16), (F64, C128)], ids=str)
def test_out_is_replaced_in_a_sum(general_runner, layout, types):
    runner, (left, right), targets = general_runner, types, np.arange(COUNT) % 30
    a, b, other_b, old = (
        draw(runner, left),
        *(draw(runner, right, n) for n in [LENGTH] * 2 + [31 * 384]),
    )
    own, other = runner.place(old), runner.place(old, layout)
    options = {"out": cg.Blocks(own.array, [(16, 24)] * 31), "beta": 2, "sum_into": targets}
    plan = runner.grouped(*described(runner.put(a), runner.put(b)), function=cg.plan, **options)
    targets[:] = 0

    def expected(b):
        sums = products(a, b).reshape(-1, 30 * 384).sum(0)
        return np.append(sums, np.zeros(384)) + 2 * checker.wide(old)

    assert plan.run(out=other.array).buffer is other.array
    own.assert_unchanged()
    checker.assert_exact(other.result(), expected(b))
    assert plan.run(B=runner.put(other_b, layout)) is options["out"]
    checker.assert_exact(own.result(), expected(other_b))


def test_a_buffer_may_take_the_place_of_the_plans_own_results(general_runner):
    a, b, out = draw(general_runner, F32), draw(general_runner, F32), nans(RESULTS + 5, F32)
    plan = general_runner.grouped(*described(*map(general_runner.put, (a, b))), function=cg.plan)
    got = plan.run(out=general_runner.put(out))
    checker.assert_exact(fetch(got.buffer)[:-5], products(a, b))
    assert np.isnan(fetch(got.buffer)[-5:]).all()


def test_blocks_beside_a_list(general_runner):
    put, (a, b, other) = general_runner.put, (draw(general_runner, F32) for _ in range(3))
    lefts, rights = described(put(a), put(b))
    got = general_runner.grouped(list(lefts), rights, function=cg.plan).run(B=put(other))
    checker.assert_exact(np.concatenate([fetch(y).ravel() for y in got]), products(a, other))
    out = put(nans((COUNT, 16, 24), F32))
    general_runner.grouped(list(lefts), rights, out=list(out), function=cg.plan).run(B=put(other))
    checker.assert_exact(fetch(out).ravel(), products(a, other))


@pytest.mark.gpu("portable")
def test_no_work_is_done_for_each_block(monkeypatch):
    runner = Runner("auto")
    a, b, other = (draw(runner, F64) for _ in range(3))
    plan = cg.plan(*described(runner.put(a), runner.put(b)))
    monkeypatch.delattr(lists, "parse")
    monkeypatch.delattr(Stream, "upload")
    for out in None, runner.put(nans(RESULTS, F64)):
        got = plan.run(B=runner.put(other, "offset"), out=out)
        checker.assert_exact(fetch(got.buffer), products(a, other))


@pytest.mark.gpu("hopper")
def test_a_plan_that_auto_gave_to_hopper():
    runner, shapes = Runner("auto"), [(512, 512)] * 40
    x = cg.Blocks(runner.put(np.ones(512 * 512, BF16)), shapes, [0] * 40)
    assert cg.explain(cg.plan, x, x).backend == "hopper"
    plan = cg.plan(x, x)
    squares = plan.run()
    for other, expected in (
        (runner.put(np.full(512 * 512, 2, BF16), "offset"), 2),
        (squares.buffer, 512),
    ):
        assert (fetch(plan.run(other).buffer) == 512 * expected).all()


def test_buffers_that_do_not_fit(general_runner):
    put, out = general_runner.put, general_runner.place(np.zeros(RESULTS, F32))
    good, planned = put(np.ones(LENGTH, F32)), cg.Blocks(out.array, [(16, 24)] * COUNT)
    plan = general_runner.grouped(*described(good, good), out=planned, function=cg.plan)
    big = put(np.ones(LENGTH + RESULTS, F32))
    wrong = [
        ({"B": good[:-1]}, f"B has {LENGTH - 1} elements, but the plan's blocks need {LENGTH}"),
        ({"out": big[: RESULTS - 1]}, "out has .* elements, but the plan's blocks need"),
        ({"A": put(np.ones(LENGTH))}, "A has type float64, but the plan is for float32"),
        ({"A": good[None]}, r"A has shape \(1, \d+\), but must be a buffer with one axis"),
        ({"A": big[::2]}, "A has a stride of 8 bytes, but must be contiguous"),
        ({"A": planned}, "A is Blocks, but must be a buffer"),
        ({"A": out.array}, r"out\[\d+\] overlaps A_list"),
        ({"B": big, "out": big[LENGTH - 1 :]}, r"out\[0\] overlaps B_list"),
    ]
    if general_runner.on_gpu:
        wrong.append(({"B": fetch(good)}, "B is on the host, but the plan is for GPU 0"))
    for buffers, message in wrong:
        with pytest.raises(ValueError, match=message):
            plan.run(**buffers)
    out.assert_unchanged()
    assert (fetch(plan.run(big, big, out=big[LENGTH:]).buffer) == 8).all()

    with pytest.raises(ValueError, match=r"out\[0\] overlaps [AB]_list"):
        general_runner.grouped(*described(big, big), function=cg.plan).run(out=big[LENGTH - 1 :])
    listed = general_runner.grouped([good[None]], [good[:, None]], function=cg.plan)
    for name, argument in ("A", "A_list"), ("out", "out"):
        with pytest.raises(
            ValueError, match=f"{name} cannot be replaced, since {argument} was not"
        ):
            listed.run(**{name: good})


@pytest.mark.fakeable(False)
def test_pytorch_differentiates_new_results(device):
    torch = pytest.importorskip("torch")
    runner, targets = Runner("cpu"), np.arange(COUNT) % 30
    a, b, x = (convert(draw(runner, F32), "torch", device == "cuda") for _ in range(3))
    plan = cg.plan(*described(a, b), sum_into=targets)
    x.requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        y = plan.run(B=x).buffer
    loop = torch.stack([p @ q for p, q in zip(*described(a, x), strict=True)])
    expected = loop.reshape(-1, 30 * 384).sum(0)
    assert torch.equal(y, expected)
    assert torch.equal(*(torch.autograd.grad((z * z).sum(), x)[0] for z in (y, expected)))
    with pytest.raises(ValueError, match="B has 9 elements"):
        plan.run(B=x[:9])
    with pytest.raises(TypeError, match="B needs a gradient"):
        plan.run(B=x, out=torch.empty_like(y))


@pytest.mark.fakeable(False)
def test_a_lazily_conjugated_buffer(on_gpu):
    runner = Runner("cpu")
    a, b, other = (draw(runner, C128) for _ in range(3))
    tensors = [convert(x, "torch", on_gpu) for x in (a, b, other)]
    plan = cg.plan(*described(*tensors[:2]))
    for x, values in (tensors[2].conj(), other.conj()), (tensors[2], other):
        checker.assert_exact(to_numpy(plan.run(B=x).buffer), products(a, values))


@pytest.mark.gpu("portable")
@pytest.mark.fakeable(False)
def test_a_graph_keeps_the_buffers_of_each_run():
    import cupy

    runner = Runner("auto")
    a, *rights = (draw(runner, F32) for _ in range(3))
    buffers, outs = list(map(runner.put, rights)), cupy.zeros((2, RESULTS), F32)
    plan = cg.plan(*described(runner.put(a), buffers[0]))
    plan.run(B=buffers[1])
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for b, out in zip(buffers, outs, strict=True):
            plan.run(B=b, out=out)
        stream.end_capture().launch()
        stream.synchronize()
    checker.assert_exact(outs.get(), np.stack([products(a, b) for b in rights]))


def test_a_plan_without_blocks(general_runner):
    buffer = general_runner.put(np.ones(4, F32))
    empty = cg.Blocks(buffer, [])
    plan = general_runner.grouped(empty, empty, function=cg.plan)
    assert len(plan.run(buffer)) == len(plan.run(out=buffer)) == 0
