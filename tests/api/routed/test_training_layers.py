"""Gate and up apart, rows that are sorted already, and gradients that are added to float32 sums.

test_routes.py holds the results of each to the definition, through every route.
"""

from functools import partial

import numpy as np
import pytest
from arrays import convert, to_numpy
from checker import BF16
from experts import inputs

import cublas_grouped as cg
from cublas_grouped._arguments import layer as layer_arguments

ARRAYS = inputs(biases=False)
W_IN, W_OUT, ROWS = ARRAYS["w_in"], ARRAYS["w_out"], ARRAYS["x"]
GATE, UP = np.split(W_IN, 2, 2)
SIZES = [3, 0, 2, 4, 1]


# ---- Gate and up apart


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"w_in": (GATE,)}, ValueError, "must hold two stacks"),
        ({"w_in": (GATE, None)}, ValueError, "must hold two stacks"),
        ({"w_in": (GATE, UP[..., 1:])}, ValueError, r"w_in\[1\]"),
        ({"w_in": (GATE, UP[1:])}, ValueError, r"w_in\[1\]"),
        ({"w_in": (GATE, "up")}, TypeError, r"w_in\[1\]"),
        ({"w_in": (GATE, cg.quantize(UP, "int8"))}, ValueError, "must be alike"),
        ({"w_in": (GATE, UP), "activation": "relu"}, ValueError, "gated"),
        ({"w_in": (GATE, UP), "activation": cg.Activation(interleaved=True)}, ValueError, "interl"),
    ],
)
def test_two_stacks_that_do_not_fit(change, error, words):
    with pytest.raises(error, match=words):
        cg.moe(**ARRAYS | change)


def test_a_function_sees_gate_and_up_side_by_side(library):
    given = {name: convert(x, library, False) for name, x in ARRAYS.items()}
    layer = partial(cg.moe, activation=lambda h: h[:, :8] * h[:, 8:] ** 2)
    apart = tuple(convert(x, library, False) for x in (GATE, UP))
    got, expected = layer(**given | {"w_in": apart}), layer(**given)
    np.testing.assert_allclose(to_numpy(got), to_numpy(expected), atol=1e-4)


@pytest.mark.gpu("hopper")
@pytest.mark.fakeable
@pytest.mark.parametrize("trans_b", [False, True])
def test_two_stacks_are_neither_copied_nor_multiplied_apart(trans_b):
    arrays = inputs(BF16, (700,), 64, 64, biases=False)
    stacks = *np.split(arrays.pop("w_in"), 2, 2), arrays.pop("w_out")
    gate, up, w_out = (convert((x.mT if trans_b else x).copy(), "numpy", True) for x in stacks)
    given = {name: convert(x, "numpy", True) for name, x in arrays.items()}
    found = cg.explain(cg.moe, **given, w_in=(gate, up), w_out=w_out, trans_b=trans_b)
    assert found.backend == "hopper"
    assert list(found.copies) == ["each slot's result is stored for the weighted sum"]


# ---- Sorted rows


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ({}, TypeError, "neither was given"),
        ({"group_sizes": SIZES, "offsets": [0, *SIZES]}, TypeError, "both were given"),
        ({"group_sizes": SIZES[1:]}, ValueError, "group_sizes"),
        ({"group_sizes": [3, 0, 2, 4, 3]}, ValueError, "group_sizes"),
        ({"group_sizes": [3, -1, 2, 4, 1]}, ValueError, "group_sizes"),
        ({"group_sizes": np.ones(5)}, TypeError, "group_sizes"),
        ({"offsets": [0, 3, 2, 4, 5, 6]}, ValueError, "offsets"),
        ({"group_sizes": SIZES, "rows": ROWS[None]}, ValueError, "rows"),
        ({"group_sizes": SIZES, "rows": ROWS[:, 1:]}, ValueError, "rows"),
    ],
)
def test_sorted_rows_that_do_not_fit(given, error, words):
    with pytest.raises(error, match=words):
        cg.experts(**{"rows": ROWS, "w_in": W_IN, "w_out": W_OUT} | given)


@pytest.mark.gpu("portable")
@pytest.mark.fakeable
@pytest.mark.pytorch
@pytest.mark.parametrize("are_sizes_on_gpu", [False, True])
@pytest.mark.parametrize("trains", [False, True])
def test_sorted_rows_that_repeat_are_not_checked_again(
    are_sizes_on_gpu, trains, monkeypatch, no_plans
):
    """The first call teaches the guard its sizes, and the second the layer."""
    torch = pytest.importorskip("torch")
    checks, check = [], layer_arguments.normalized
    monkeypatch.setattr(
        layer_arguments, "normalized", lambda *x, **more: checks.append(1) or check(*x, **more)
    )

    def results(on_gpu, sizes):
        leaves = [convert(x, "torch", True) for x in (ROWS[: sum(sizes) + 1], W_IN, W_OUT)]
        given = convert(np.int32(sizes), "torch", True) if on_gpu else sizes
        y = cg.experts(*(x.requires_grad_(trains) for x in leaves), given)
        gradients = torch.autograd.grad(y, leaves, y.detach()) if trains else ()
        return [to_numpy(x) for x in (y.detach(), *gradients)]

    draws = [SIZES, SIZES[::-1], [0, 1, 5, 0, 0], [2, 2, 0, 1, 3]]
    got = [results(are_sizes_on_gpu, sizes) for sizes in draws]
    assert len(checks) == 2
    for sizes, warm in zip(draws, got, strict=True):
        no_plans.entries.clear()
        for x, y in zip(warm, results(are_sizes_on_gpu, sizes), strict=True):
            np.testing.assert_array_equal(x, y)


def test_sorted_rows_may_be_none(library, on_gpu):
    given = (convert(x, library, on_gpu) for x in (ROWS[:0], W_IN, W_OUT))
    assert cg.experts(*given, [0] * 5).shape == (0, 16)


def test_rows_in_no_group_give_zeros_whatever_they_hold(library, on_gpu):
    rows = np.concatenate([ROWS[:10], ROWS[10:] * np.nan])
    given = (convert(x, library, on_gpu) for x in (rows, W_IN, W_OUT, np.int32(SIZES)))
    y = to_numpy(cg.experts(*given, activation=lambda h: h[:, ::2] + 1))
    assert np.isfinite(y).all() and y[:10].all() and not y[10:].any()


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_sorted_rows_under_vmap(library):
    vmap = pytest.importorskip(library).vmap
    rows, sizes = np.stack([ROWS, -ROWS]), np.int32([SIZES, SIZES[::-1]])
    given = [convert(x, library, False) for x in (rows, W_IN, W_OUT, sizes)]
    expected = [cg.experts(x, W_IN, W_OUT, own) for x, own in zip(rows, sizes, strict=True)]
    np.testing.assert_allclose(vmap(cg.experts, (0, None, None, 0))(*given), expected, atol=1e-5)


def test_the_flops_of_sorted_rows_are_counted():
    torch = pytest.importorskip("torch")
    from torch.utils.flop_counter import FlopCounterMode

    given = [torch.tensor(x, requires_grad=True) for x in (ROWS, GATE, UP, W_OUT)]
    with FlopCounterMode(display=False) as counter:
        cg.experts(given[0], given[1:3], given[3], SIZES).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 11 * 3 * 16 * 8


# ---- Sums in float32


def tensors(device, dtype="bfloat16", trained=("x", "w_in", "w_out")):
    """Returns a layer's arguments, and zeros to add its weights' gradients to."""
    torch = pytest.importorskip("torch")
    given = {name: torch.tensor(x, device=device) for name, x in ARRAYS.items()}
    for name in "x", "w_in", "w_out":
        given[name] = given[name].to(getattr(torch, dtype)).requires_grad_(name in trained)
    return given, [torch.zeros(x.shape, device=device) for x in (W_IN, W_OUT)]


def breaking_the_graph(h):
    pytest.importorskip("torch")._dynamo.graph_break()
    return h[:, ::2].sin()


@pytest.mark.parametrize(
    "wrapper", ["eager", "autocast", "checkpoint", pytest.param("compiled", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("activation", ["swiglu", breaking_the_graph])
@pytest.mark.parametrize("trained", [("x", "w_in", "w_out"), ("x",), ()])
def test_the_sums_get_the_gradients_once_for_each_pass(trained, activation, wrapper, device):
    torch = pytest.importorskip("torch")
    from torch.utils.checkpoint import checkpoint

    torch.compiler.reset()
    layer = {
        "eager": cg.moe,
        "autocast": torch.autocast(device, torch.bfloat16)(cg.moe),
        "checkpoint": partial(checkpoint, cg.moe, use_reentrant=False),
        "compiled": torch.compile(cg.moe, backend="aot_eager"),
    }[wrapper]
    plain, _ = tensors(device, "float32")
    layer(**plain, activation=activation).sum().backward()

    given, sums = tensors(device, "float32", trained)
    with torch.no_grad():
        layer(**given, activation=activation, accumulate_into=sums)
    for _ in range(3):
        layer(**given, activation=activation, accumulate_into=sums).sum().backward()
    assert given["w_in"].grad is None and given["w_out"].grad is None
    expected = [3 * plain[name].grad for name in ("w_in", "w_out")]
    rounding = 2**-8 if wrapper == "autocast" else 1e-5  # of the plain gradient
    torch.testing.assert_close(sums, expected, rtol=rounding, atol=1e-5)


@pytest.mark.fakeable
def test_the_sums_are_not_rounded_and_may_be_views(device):
    torch = pytest.importorskip("torch")
    given, (sum_in, _) = tensors(device)
    flat = torch.zeros(1 + W_IN.size, device=device)
    view = flat[1:].view(5, 16, 16).mT  # as a bucket of gradients may hold it
    for total in sum_in, view:
        cg.moe(**given, accumulate_into=(total, None)).sum().backward()
    torch.testing.assert_close(view, sum_in)
    assert flat[0] == 0 and not torch.equal(sum_in, sum_in.bfloat16().float())
    assert given["w_in"].grad is None and given["w_out"].grad is not None


@pytest.mark.fakeable
def test_autograd_learns_that_a_sum_has_changed(device):
    torch = pytest.importorskip("torch")
    given, sums = tensors(device)
    earlier = (sums[0] * torch.ones((), device=device, requires_grad=True)).sum()
    cg.moe(**given, accumulate_into=sums).sum().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        earlier.backward()


def test_sums_that_do_not_fit():
    given, (first, second) = tensors("cpu")
    for sums, error, words in [
        (first, TypeError, "must be a tuple"),
        ((first,), ValueError, "has 1 entries, but there are 2 stacks"),
        ((second, first), ValueError, r"accumulate_into\[0\] has shape"),
        ((first, second.bfloat16()), TypeError, r"accumulate_into\[1\] has type"),
        ((first.numpy(), second), TypeError, "must be a plain tensor"),
        ((first[:1].expand_as(first), second), ValueError, "is broadcast"),
        ((first.clone().requires_grad_(), second), ValueError, "has a history"),
    ]:
        with pytest.raises(error, match=words):
            cg.moe(**given, accumulate_into=sums)
    packed = given | {"w_in": cg.quantize(given["w_in"].detach(), "int8")}
    with pytest.raises(TypeError, match="its weights are quantized"):
        cg.moe(**packed, accumulate_into=(first, second))
    with pytest.raises(TypeError, match="needs PyTorch's tensors"):
        cg.moe(**ARRAYS, accumulate_into=(first, second))
