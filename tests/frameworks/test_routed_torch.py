"""`moe` and `gather_matmul` in PyTorch: their gradients, and what those keep."""

import numpy as np
import processes
import pytest
from arrays import convert, to_numpy
from checker import BF16, F16, roundoff
from experts import ACTIVATIONS, FLOATS, error, inputs, slope

import cublas_grouped as cg

torch = pytest.importorskip("torch")
assert_close = torch.testing.assert_close
compiles_whole = pytest.mark.skipif(torch.__version__ < "2.11", reason="it breaks the graph")


def tensors(arrays, device, wanted=FLOATS):
    return {
        name: convert(x, "torch", device == "cuda").requires_grad_(name in wanted)
        for name, x in arrays.items()
    }


def step(function, given, **options):
    """The result, and each gradient by name."""
    y = function(**given, **options)
    leaves = {name: x for name, x in given.items() if getattr(x, "requires_grad", False)}
    gradients = torch.autograd.grad(y, list(leaves.values()), like(y))
    return {"y": y.detach(), **dict(zip(leaves, gradients, strict=True))}


def like(y):
    values = torch.arange(y.numel(), device=y.device).cos().bfloat16()
    return values.view(y.shape).to(y.dtype)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_gradients_are_the_definitions(device, name):
    activation, rng = ACTIVATIONS[name], np.random.default_rng(1)
    arrays = inputs("float64", gated=activation.gated)
    got = step(cg.moe, tensors(arrays, device), activation=activation)
    dy = to_numpy(like(got["y"]))
    for each in FLOATS:
        direction = rng.normal(size=arrays[each].shape)
        expected = slope(arrays, each, direction, dy, activation=activation)
        assert (got[each].cpu().numpy() * direction).sum() == pytest.approx(expected, 1e-6), each


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_gradients_in_float32(device, name):
    """On a GPU, kernels compute these and PyTorch those in float64."""
    options = {"activation": ACTIVATIONS[name]}
    given = tensors(inputs(inner=36, gated=ACTIVATIONS[name].gated), device)
    exact = step(cg.moe, {k: x.double() if k in FLOATS else x for k, x in given.items()}, **options)
    assert_close(step(cg.moe, given, **options), exact, rtol=1e-4, atol=1e-4, check_dtype=False)


def test_gradients_of_many_tokens_as_linear_stores_the_weights(device):
    given = tensors(inputs(BF16, (900,), 72, 296, biases=False), device)
    given |= {name: given[name].mT.contiguous() for name in ("w_in", "w_out")}
    got = step(cg.moe, given, trans_b=True)
    wide = {k: x.double() if k in FLOATS else x for k, x in given.items()}
    for name, exact in step(cg.moe, wide, trans_b=True).items():
        assert error(to_numpy(got[name]), to_numpy(exact)) < 1.5 * roundoff(BF16), name


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("wide", [(), ("expert_weights", "bias_in", "bias_out")], ids=str)
def test_gradients_in_16_bits(device, dtype, wide):
    arrays = inputs(dtype, (64,), 64, 32)
    arrays |= {name: arrays[name].astype("float32") for name in wide}
    given = tensors(arrays, device)
    got = step(cg.moe, given)
    exact = step(cg.moe, {k: x.double() if k in FLOATS else x for k, x in given.items()})
    for name in FLOATS:
        assert got[name].dtype == given[name].dtype
        assert error(to_numpy(got[name]), to_numpy(exact[name])) < 1.5 * roundoff(dtype), name


@pytest.mark.fakeable
@pytest.mark.parametrize(
    ("wanted", "products"),
    [
        (("x",), 1 + 2),
        (("w_in",), 1 + 2),
        (("w_out",), 1),
        (("bias_out",), 0),
        (("bias_in",), 1),
        (("expert_weights",), 1),
        (FLOATS, 1 + 1 + 2 + 2),
    ],
    ids=str,
)
def test_only_gradients_that_are_needed_are_computed(device, wanted, products):
    """`products` counts those of the backward pass in units of w_out, which is half of w_in."""
    from torch.utils.flop_counter import FlopCounterMode

    whole = step(cg.moe, tensors(inputs(), device))
    with FlopCounterMode(display=False) as counter:
        got = step(cg.moe, tensors(inputs(), device, wanted))
    assert counter.get_total_flops() == 2 * 33 * 16 * 8 * (3 + products)
    assert_close(got, {name: whole[name] for name in got}, rtol=0, atol=0)


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_what_is_kept_for_the_backward_pass(device, is_compiled):
    tokens, hidden, inner, top_k = 50, 64, 8, 4
    given, kept = tensors(inputs(BF16, (tokens,), hidden, inner, top_k), device), {}

    def pack(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        (torch.compile(cg.moe, dynamic=False) if is_compiled else cg.moe)(**given)
    for x in given.values():
        kept.pop(x.untyped_storage().data_ptr(), None)
    h, routing = tokens * top_k * 2 * inner * 2, tokens * top_k * 8 + 6 * 4
    assert 0 <= sum(kept.values()) - h - routing <= is_compiled * routing


def test_padding_gets_zeros_whatever_it_holds(device):
    arrays = inputs()
    ids = arrays["expert_ids"]
    ids[0] = -1
    clean, is_padding = step(cg.moe, tensors(arrays, device)), (ids < 0) | (ids > 4)
    arrays["expert_weights"][is_padding] = arrays["x"][0] = arrays["w_out"][2] = np.nan
    assert_close(step(cg.moe, tensors(arrays, device)), clean, rtol=0, atol=0)
    assert not clean["expert_weights"].cpu()[is_padding].any() and not clean["x"][0].any()


@pytest.mark.parametrize("shape", [{"tokens": (0,)}, {"top_k": 0}, {"inner": 0}], ids=str)
def test_nothing_to_do_still_gives_gradients(device, shape):
    got = step(cg.moe, given := tensors(inputs(**shape), device))
    assert all(got[name].shape == given[name].shape for name in FLOATS)
    assert not got["x"].any() and not got["w_in"].any()


def test_a_function_with_parameters(device):
    given = tensors(inputs(gated=False), device)
    prelu = torch.nn.PReLU(init=0.0).to(device)
    assert_close(step(cg.moe, given, activation=prelu), step(cg.moe, given, activation="relu"))
    frozen = {name: x.detach() for name, x in given.items()}

    def loss():
        return cg.moe(**frozen, activation=prelu).sum()

    (gradient,), low = torch.autograd.grad(loss(), prelu.weight), loss()
    prelu.weight.data += 1
    assert_close(gradient[0], loss() - low, rtol=1e-4, atol=1e-4)


def test_a_function_that_gives_nan_for_padding_spoils_no_gradient(device):
    given = tensors(inputs("float64", gated=False), device)
    got = step(cg.moe, given, activation=lambda h: h * h / h)
    assert_close(got, step(cg.moe, given, activation="identity"))


def test_gradients_of_gradients(device):
    given = tensors(inputs("float64", (3,), 2, 1, 2), device)
    ids = given.pop("expert_ids")

    def layer(*arrays):
        return cg.moe(expert_ids=ids, **dict(zip(given, arrays, strict=True)))

    assert torch.autograd.gradgradcheck(layer, list(given.values()), nondet_tol=1e-12)


def test_gradients_of_gradients_pass_the_rounded_h(device):
    def penalty(given):
        (dx,) = torch.autograd.grad(cg.moe(**given).sum(), given["x"], create_graph=True)
        return torch.autograd.grad(dx.square().sum(), given["bias_in"])[0]

    given = tensors(inputs(F16), device)
    exact = penalty({k: x.double() if k in FLOATS else x for k, x in given.items()})
    assert error(to_numpy(penalty(given)), to_numpy(exact)) < 0.01


def test_a_weights_gradient_has_its_layout(device):
    given = tensors(inputs(), device)
    expected = step(cg.moe, given)
    stored = {name: given[name].mT.contiguous() for name in ("w_in", "w_out")}
    linear = step(cg.moe, given | stored, trans_b=True)
    views = step(cg.moe, given | {name: w.mT for name, w in stored.items()})
    for name in stored:
        assert linear[name].is_contiguous() and views[name].mT.is_contiguous()
        assert_close((linear[name].mT, views[name]), (expected[name],) * 2)


def test_frozen_quantized_experts(device, format):
    given = tensors(inputs(hidden=64, inner=32), device)
    packed = {name: cg.quantize(given[name], format) for name in ("w_in", "w_out")}
    dense = {name: w.dequantize() for name, w in packed.items()}
    assert_close(step(cg.moe, given | packed), step(cg.moe, given | dense), rtol=1e-4, atol=1e-4)


def test_the_ids_may_be_reused_before_the_backward_pass(device):
    for function, given in (
        (cg.moe, tensors(inputs(), device)),
        (cg.gather_matmul, gathering(device)),
    ):

        def overwriting(function=function, **arrays):
            y = function(**arrays)
            arrays.get("ids", arrays.get("expert_ids")).zero_()
            return y

        expected = step(function, given)
        assert_close(step(overwriting, given), expected, rtol=0, atol=0)


def test_a_gradient_cannot_pass_another_library():
    arrays = inputs()
    given = tensors(arrays, "cpu")
    with pytest.raises(TypeError, match="w_out is of type ndarray"):
        cg.moe(**given | {"w_out": arrays["w_out"]})
    with pytest.raises(TypeError, match="x is of type ndarray"):
        cg.moe(**arrays | {"w_in": given["w_in"]})
    with pytest.raises(TypeError, match="expert_weights needs a gradient"):
        cg.moe(**arrays | {"expert_weights": given["expert_weights"]})


def test_a_view_into_freed_storage(device):
    given = tensors(inputs(), device, ())
    for name in "x", "expert_ids", "expert_weights":
        whole = given[name].repeat(2, 1)
        view = whole[11:]
        whole.untyped_storage().resize_(0)
        with pytest.raises(TypeError, match=f"{name} is a Tensor with no memory"):
            cg.moe(**given | {name: view})


def gathering(device, dtype=torch.float64):
    torch.manual_seed(0)
    shapes = {"a": (7, 3), "b": (3, 3, 2), "bias": (3, 2)}
    given = {k: torch.randn(shape, dtype=dtype).to(device) for k, shape in shapes.items()}
    ids = torch.tensor([2, 0, -1, 2, 3, 0, 2], device=device)
    return {name: x.requires_grad_() for name, x in given.items()} | {"ids": ids}


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_gradients_of_gather_matmul(device, dtype):
    *leaves, ids = gathering(device, dtype).values()

    def product(a, b, bias):
        return cg.gather_matmul(a, b.mT, ids, bias=bias, alpha=0.5, trans_b="H").mul_(2)

    assert torch.autograd.gradcheck(product, leaves)
    assert torch.autograd.gradgradcheck(product, leaves)


@pytest.mark.parametrize("dtype", [BF16, "float32"], ids=str)
@pytest.mark.parametrize("biases", [False, True])
def test_an_incoming_gradient_that_takes_no_memory(device, dtype, biases):
    """That of `sgn` is zeros with no storage."""
    given = tensors(inputs(dtype, biases=biases), device)
    x, w, ids = given["x"], given["w_in"], given["expert_ids"]
    blocks = cg.Blocks(w.flatten(), [(16, 16)] * 5)
    for y in (
        cg.moe(**given),
        cg.gather_matmul(x, w, ids[:, 0]),
        cg.ragged_matmul(x, w, [2] * 5),
        cg.grouped_gemm([x], [w[0]])[0],
        cg.grouped_gemm(blocks, blocks).buffer,
    ):
        (gradient,) = torch.autograd.grad(y.sgn().sum(), w, retain_graph=True)
        assert gradient.shape == w.shape and not gradient.any()


@pytest.mark.parametrize("ids", [[0, -1], [-1, 0], [-1, -1]], ids=str)
def test_padding_does_not_reach_the_parameter_of_an_activation(device, ids):
    given = tensors(inputs(tokens=(1,), top_k=2, gated=False, biases=False), device)
    gain = torch.ones(8, device=device, requires_grad=True)

    def gradient(ids, weights):
        given.update(expert_ids=ids[None], expert_weights=weights[None])
        y = cg.moe(**given, activation=lambda h: gain * h / h.norm(dim=1, keepdim=True))
        return torch.autograd.grad(y.sum(), gain, materialize_grads=True)[0]

    ids, weights = torch.tensor(ids, device=device), given["expert_weights"][0].detach()
    assert_close(gradient(ids, weights), gradient(ids[ids >= 0], weights[ids >= 0]))


PAST_THE_LIMITS = """
import resource, numpy as np, pytest, torch, cublas_grouped as cg
from cublas_grouped import compat
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, resource.RLIM_INFINITY))

for xp in np, torch:
    def stretched(*shape, dtype="float32"):
        return xp.broadcast_to(xp.zeros((), dtype=getattr(xp, dtype)), shape)

    def layer(*slots):
        routing = stretched(*slots, dtype="int64"), stretched(*slots)
        return cg.moe(stretched(*slots[:-1], 4), w, w, *routing, activation="relu")

    w, rows = stretched(1, 4, 4), stretched(2**31, 4)
    for call in (
        lambda: layer(2**31, 1),
        lambda: layer(2**16, 2**15, 1),
        lambda: layer(2**28, 8),
        lambda: cg.gather_matmul(rows, w, stretched(2**31, dtype="int64")),
        lambda: cg.ragged_matmul(rows, w, [1]),
        lambda: compat.ragged_dot(rows, w, [1], preferred_element_type="float64"),
    ):
        for casts in False, True:
            with torch.autocast("cpu", enabled=casts), pytest.raises(ValueError, match="2.31"):
                call()
"""


@pytest.mark.slow
def test_too_many_tokens_are_refused_before_anything_is_copied():
    processes.python(PAST_THE_LIMITS)
