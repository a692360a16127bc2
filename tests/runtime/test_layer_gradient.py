"""The launches of a layer's backward pass, against its steps, which other tests check."""

import weakref

import numpy as np
import pytest
from arrays import convert, to_numpy
from checker import BF16, F16
from experts import ACTIVATIONS, inputs

import cublas_grouped as cg
from cublas_grouped._arguments import layer as layer_arguments
from cublas_grouped._arrays.namespaces import namespace_of
from cublas_grouped._backends.common.ragged_launch import RaggedLaunch
from cublas_grouped._cuda.stream import Stream
from cublas_grouped._ops import FIRST_GRADIENT
from cublas_grouped._ops.planned import Composite
from cublas_grouped._ops.step import Untraced
from cublas_grouped._runtime import layer_gradient
from cublas_grouped._runtime.arena import Arena

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu("portable"), pytest.mark.fakeable, pytest.mark.pytorch]
NAMES = "x", "expert_weights", "w_in", "w_out"


def given_for(layout, dtype=BF16, tokens=(9,), hidden=72, inner=40, groups=5, **more):
    """A token that names no expert has NaN."""
    arrays = inputs(dtype, tokens, hidden, inner, biases=False, **more)
    ids = np.random.default_rng(1).integers(-1, groups + 1, arrays["expert_ids"].shape)
    arrays["expert_ids"] = np.sign(ids) * (ids**2 // groups)
    arrays["x"][2], arrays["expert_ids"][2] = np.nan, -1
    given = {name: convert(x, "torch", True) for name, x in arrays.items()}
    for name in NAMES[2:]:
        w = arrays[name][np.arange(groups) % 5]
        w = convert(w if layout == "rows" else w.swapaxes(1, 2).copy(), "torch", True)
        given[name] = w.mT if layout == "columns" else w
    return given | {"trans_b": layout == "linear"}


def backward_of(given):
    """Runs the forward pass, and returns what runs the backward pass."""
    leaves = [given[name].requires_grad_() for name in NAMES]
    y = cg.moe(**given)
    return lambda: torch.autograd.grad(y, leaves, y.detach(), retain_graph=True)


@pytest.mark.parametrize("layout", ["linear", "columns"])
def test_every_layout_gets_the_same_gradients(layout):
    expected = map(to_numpy, backward_of(given_for("rows"))())
    for x, y in zip(map(to_numpy, backward_of(given_for(layout))()), expected, strict=True):
        x = x.swapaxes(1, 2) if layout == "linear" and x.ndim == 3 else x
        np.testing.assert_allclose(x, y, atol=0.02 * abs(y).max())


@pytest.mark.parametrize("layout", ["rows", "linear", "columns"])
@pytest.mark.parametrize(
    ("tokens", "hidden", "inner", "groups"),
    [
        (9, 72, 40, 5),
        (700, 100, 12, 5),
        (1100, 328, 136, 1),
        (1100, 328, 136, 40),
        (800, 136, 72, 200),
    ],
)
def test_gathering_changes_no_bit(layout, tokens, hidden, inner, groups, monkeypatch, no_plans):
    """One group is split along k, and rows of 100 cannot be gathered."""
    given = given_for(layout, BF16, (tokens,), hidden, inner, groups)
    gradients = backward_of(given)
    fused, launches = RaggedLaunch.fused, []
    monkeypatch.setattr(RaggedLaunch, "fused", lambda *x: launches.append(1) or fused(*x))
    got = list(map(to_numpy, gradients()))
    assert len(launches) == 3 * (tokens > 700 and "hopper" in cg.capabilities().backends)
    monkeypatch.setattr(layer_gradient, "FEW_SLOTS", 10**9)
    for name, x, y in zip(NAMES, got, gradients(), strict=True):
        assert (y.shape, y.stride()) == (given[name].shape, given[name].stride())
        assert x.tobytes() == to_numpy(y).tobytes() and np.isfinite(x.astype("f")).all() and x.any()


def assert_as_in_steps(given, names, monkeypatch):
    leaves = [given[name].requires_grad_() for name in names]
    y, stepped = cg.moe(**given), []
    dy = torch.randn(y.shape[-1], generator=torch.Generator().manual_seed(0)).to(y).expand_as(y)
    got = torch.autograd.grad(y, leaves, dy, retain_graph=True)

    def in_steps(operation, arrays, spec):
        stepped.append(operation)
        return operation.in_steps(Untraced(namespace_of(dy)), arrays, spec)

    with monkeypatch.context() as patch:
        patch.setattr(Composite, "run", in_steps)
        expected = torch.autograd.grad(y, leaves, dy)
    assert stepped and (FIRST_GRADIENT in stepped) == ("w_in" in names)
    for name, x, y in zip(names, got, expected, strict=True):
        if name == "expert_weights":  # whose dot products are added in another order
            torch.testing.assert_close(x, y)
        else:
            assert torch.equal(x, y), name
    assert [x.stride() for x in got] == [x.stride() for x in leaves]


@pytest.mark.parametrize("layout", ["rows", "linear", "columns"])
@pytest.mark.parametrize("tokens", [9, 900])
def test_whichever_gradients_are_wanted(layout, tokens, monkeypatch):
    for names in NAMES, *([name] for name in NAMES), NAMES[:2]:
        given = given_for(layout, BF16, (tokens,), 200, 72)
        assert_as_in_steps(given, names, monkeypatch)


def test_other_types_activations_and_quantized_weights(monkeypatch):
    given = given_for("rows", F16, gated=False) | {"activation": ACTIVATIONS["gelu"]}
    given["expert_weights"] = given["expert_weights"].float()
    assert_as_in_steps(given, NAMES, monkeypatch)
    given = given_for("rows", tokens=(900,), hidden=128, inner=64)
    given["w_out"] = cg.quantize(given["w_out"], "mxfp4")
    assert_as_in_steps(given, NAMES[:3], monkeypatch)


def test_h_is_freed_before_the_largest_gradient(monkeypatch):
    given, last, saved, alive = given_for("linear"), FIRST_GRADIENT.run, [], []
    w_in = given["w_in"].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.append(weakref.ref(x)) or x, lambda x: x
    ):
        y = cg.moe(**given).sum()
    monkeypatch.setitem(
        vars(FIRST_GRADIENT), "run", lambda *x: alive.append(saved[-4]() is not None) or last(*x)
    )
    first, second = (torch.autograd.grad(y, w_in, retain_graph=x)[0] for x in (True, False))
    assert alive == [True, False] and torch.equal(first, second)


@pytest.mark.parametrize("axes", [(), (2,)], ids=str)
def test_a_repeated_step_is_not_checked_again(axes, monkeypatch, no_plans):
    checks, check = [], layer_arguments.normalized
    monkeypatch.setattr(
        layer_arguments, "normalized", lambda *args: checks.append(1) or check(*args)
    )
    for tokens in 5, 800, 3:
        given = given_for("linear", tokens=(tokens, *axes))
        assert_as_in_steps(given, NAMES, monkeypatch)
    assert len(checks) == 1
    y, leaves = cg.moe(**given).mul_(2), [given[name] for name in NAMES]
    no_plans.entries.clear()
    again = cg.moe(**given) * 2
    assert torch.equal(y, again)
    first, second = (torch.autograd.grad(x.sum(), leaves, create_graph=True) for x in (y, again))
    assert all(map(torch.equal, first, second)) and first[0].requires_grad
    with torch.no_grad():
        assert not cg.moe(**given).requires_grad


@pytest.mark.gpu("hopper")
def test_a_step_that_gathers_keeps_one_row_for_each_slot(monkeypatch, no_plans):
    """The activated rows and the partial sums of a split k lie where dx's parts will."""
    slots, hidden, inner = 3 * 1500, 328, 40
    gradients = backward_of(given_for("linear", BF16, (slots // 3,), hidden, inner, 2))
    borrow, brief, arenas, inside = Arena.borrow, Stream.brief_scratch, [], []

    def noted_borrow(arena, stream, count):
        arenas.append(arena.most_bytes(count))
        return borrow(arena, stream, count)

    def noted_brief(stream, nbytes):
        inside.append((pointer := brief(stream, nbytes)) in stream.idle)
        return pointer

    monkeypatch.setattr(Arena, "borrow", noted_borrow)
    monkeypatch.setattr(Stream, "brief_scratch", noted_brief)
    gradients()
    assert inside[0] and sum(arenas) < slots * (hidden + inner) * 2
