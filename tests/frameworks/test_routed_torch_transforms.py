"""`moe` and `gather_matmul` under autocast, checkpoints, torch.compile, vmap and CUDA graphs."""

from functools import partial

import processes
import pytest
from arrays import to_numpy
from checker import BF16
from experts import ACTIVATIONS, FLOATS, error, inputs

import cublas_grouped as cg
from cublas_grouped import compat

torch = pytest.importorskip("torch")
assert_close = torch.testing.assert_close

from frameworks.test_routed_torch import compiles_whole, gathering, step, tensors  # noqa: E402


@pytest.mark.fakeable
def test_autocast(device):
    given = tensors(inputs(), device)
    with torch.autocast(device, torch.bfloat16):
        got = step(cg.moe, given)
        assert cg.explain(cg.moe, **given).backend
        a, b, ids = given["x"], given["w_in"], given["expert_ids"][:, 0]
        assert compat.gather_mm(a, b, idx_b=ids).dtype == torch.bfloat16
        assert compat.segment_mm(a, b, [1] * 5).dtype == torch.bfloat16

    def cast(**arrays):
        narrow = {k: arrays[k].bfloat16() for k in FLOATS if k != "expert_weights"}
        return cg.moe(**arrays | narrow)

    # The gradients differ from those through a cast only in that they have not been rounded.
    expected = step(cast, given)
    assert all(got[name].dtype == torch.float32 for name in FLOATS)
    assert_close(
        *({k: x.bfloat16() for k, x in each.items()} for each in (got, expected)), rtol=0, atol=0
    )


def in_a_selective_checkpoint(function, policy):
    from torch.utils import checkpoint

    contexts = partial(checkpoint.create_selective_checkpoint_contexts, policy)
    return partial(checkpoint.checkpoint, function, use_reentrant=False, context_fn=contexts)


WRAPPERS = {
    "eager": lambda function: function,
    "compiled": partial(torch.compile, fullgraph=True, backend="aot_eager"),
    "dynamic": partial(torch.compile, fullgraph=True, backend="aot_eager", dynamic=True),
    "checkpointed": partial(in_a_selective_checkpoint, policy=[]),
}


@pytest.mark.fakeable
@pytest.mark.parametrize("call", ["ragged_matmul", "gather_matmul", "moe"])
@pytest.mark.parametrize("route", WRAPPERS)
@pytest.mark.slow
def test_float32_weights_get_their_gradients_unrounded(device, call, route, fake):
    """257 ones add up to a number that bfloat16 lacks."""
    if route in ("compiled", "dynamic") and (fake or torch.__version__ < "2.11"):
        pytest.skip("the compiler cannot read it")
    x, ids = (
        torch.ones(257, 8, device=device),
        torch.zeros(257, 1, dtype=torch.int32, device=device),
    )
    w, bias = torch.eye(8, device=device)[None].requires_grad_(), torch.zeros(1, 8, device=device)
    sizes, w_out = ids.new_full((1,), 257), w.detach().clone()

    def layer(w, bias):
        with torch.autocast(device, torch.bfloat16):
            if call == "moe":
                return cg.moe(x, w, w_out, ids, x[:, :1], activation="identity", bias_in=bias)
            return getattr(cg, call)(
                x, w, ids[:, 0] if call == "gather_matmul" else sizes, bias=bias
            )

    torch.compiler.reset()
    y = WRAPPERS[route](layer)(w, bias.requires_grad_())
    gradients = torch.autograd.grad(y, (w, bias), torch.ones_like(y))
    assert y.dtype == torch.bfloat16 and all((each == 257).all() for each in gradients)


def test_a_gradient_of_a_gradient_under_autocast(device):
    def penalty(given):
        (dx,) = torch.autograd.grad(cg.moe(**given).sum(), given["x"], create_graph=True)
        return torch.autograd.grad(dx.square().sum(), given["w_in"])[0]

    given = tensors(inputs(), device)
    with torch.autocast(device, torch.bfloat16):
        got = penalty(given)
    assert error(to_numpy(got), to_numpy(penalty(given))) < 0.03


@pytest.mark.fakeable
@pytest.mark.parametrize("is_saved", [False, True])
def test_a_checkpoints_policy_sees_the_layer_as_one_operator(device, is_saved, products):
    given, seen = tensors(inputs(BF16), device), []
    expected = step(cg.moe, given)
    products.clear()

    def policy(context, operator, *args, **options):
        seen.append(operator)
        return is_saved

    assert_close(step(in_a_selective_checkpoint(cg.moe, policy), given), expected, rtol=0, atol=0)
    assert set(seen) == {torch.ops.cublas_grouped.moe.default}
    assert products.count("moe") == (1 if is_saved else 2)


FLOPS = """
import torch, cublas_grouped as cg
from torch.utils.flop_counter import FlopCounterMode
x, w, sizes = torch.ones(6, 128), torch.ones(2, 128, 3), [2, 4]
packed, ids = cg.quantize(w, "fp8_e4m3"), torch.zeros(6, dtype=torch.int64)
for call, calls in [
    (lambda: cg.ragged_matmul(x, w, sizes), 1),
    (lambda: cg.ragged_matmul(x, w.clone().requires_grad_(), sizes).sum().backward(), 2),
    (lambda: cg.ragged_matmul(w.mT, x.T, sizes), 1),
    (lambda: cg.ragged_matmul(x.view(2, 3, 128), w), 1),
    (lambda: cg.ragged_matmul(cg.quantize_rows(x), packed, sizes), 1),
    (lambda: cg.gather_matmul(x.clone().requires_grad_(), packed, ids).sum().backward(), 2),
    (lambda: cg.grouped_gemm([x.T, x.T], list(w), trans_a=True), 2),
    (lambda: cg.grouped_gemm([x, x], list(w), sum_into=[0, 0]), 2),
    (lambda: cg.grouped_gemm(cg.Blocks.pack([x]), cg.Blocks.pack([w[0]])), 1),
    (lambda: cg.moe(x, w, w.mT, ids[:, None], x[:, :1], activation="relu"), 2),
    (lambda: cg.moe(x, w, w.mT, ids[:, None], x[:, :1], activation=torch.relu), 2),
    (lambda: cg.ragged_matmul(x, w, sizes, out=torch.empty(6, 3)), 1),
    (lambda: cg.gather_matmul(x, w, ids, out=torch.empty(6, 3)), 1),
    (lambda: cg.grouped_gemm([x], [w[0]], out=[torch.empty(6, 3)]), 1),
]:
    with FlopCounterMode(display=False) as counter:
        call()
    assert counter.get_total_flops() == calls * 2 * 6 * 128 * 3, call.__code__.co_firstlineno
"""


@pytest.mark.slow
def test_every_operation_counts_its_flops():
    """It runs in a new process, whose first counter is older than our operators."""
    processes.python(FLOPS)


@compiles_whole
@pytest.mark.parametrize("casts", [False, True])
@pytest.mark.slow
def test_compiled_with_other_widths(device, casts):
    def layer(**given):
        with torch.autocast(device, torch.bfloat16, enabled=casts):
            return cg.moe(**given, trans_b=True)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for hidden, inner, experts in (128, 48, 5), (64, 32, 4), (24, 8, 3):
        arrays = inputs(hidden=hidden, inner=inner, biases=False)
        arrays |= {k: arrays[k][:experts].swapaxes(1, 2).copy() for k in ("w_in", "w_out")}
        given = tensors(arrays, device)
        assert_close(step(compiled, given), step(layer, given), rtol=0, atol=0)


def test_a_program_that_kept_nothing_can_still_be_differentiated(device):
    """torch.export stores such a call when no argument needs a gradient."""
    given = tensors(inputs(), device)
    activation, settings = ("silu", True, False, 1.0, None, False, 0.0), (False, None, "auto")

    def stored(x, w_in, w_out, expert_weights, bias_in, bias_out, expert_ids):
        arrays = x, w_in, w_out, bias_in, bias_out, expert_ids, expert_weights
        formats = None, None, [0] * 4
        return torch.ops.cublas_grouped.moe(*arrays, 0, *activation, *settings, *formats, False)[0]

    expected = step(cg.moe, given)
    assert_close(step(stored, given), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
@pytest.mark.parametrize(
    ("dtype", "activation"),
    [("float16", ACTIVATIONS["gpt-oss"]), ("float32", "swiglu"), ("float32", lambda h: h[:, :8])],
    ids=["gpt-oss", "swiglu", "function"],
)
@compiles_whole
@pytest.mark.slow
def test_compiled_whole_and_once_for_any_tokens(device, backend, dtype, activation):
    def layer(**given):
        return cg.moe(**given, activation=activation, first_expert=1)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for tokens in 11, 13, 17:
        given = tensors(inputs(dtype, (tokens,)), device)
        with torch.compiler.set_stance("fail_on_recompile" if tokens == 17 else "default"):
            assert_close(step(compiled, given), step(layer, given), rtol=4e-3, atol=4e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dynamic", [None, True])
def test_compiled_with_numbers_that_change(device, dynamic):
    torch.compiler.reset()
    given = tensors(inputs(), device)
    is_whole = torch.__version__ >= "2.11"
    compiled = torch.compile(cg.moe, fullgraph=is_whole, backend="aot_eager", dynamic=dynamic)
    for n in 1, 2, 3:
        options = {"activation": cg.Activation(alpha=n, limit=n / 4, shift=n), "first_expert": n}
        assert_close(step(compiled, given, **options), step(cg.moe, given, **options))


@compiles_whole
def test_compiled_with_other_spellings(device):
    def layer(x, ids, weights, w_in, w_out):
        return cg.moe(x, w_in, w_out, ids, weights, activation=cg.Activation("gelu", limit=1))

    given = tensors(inputs(hidden=64, inner=32, biases=False), device)
    x, w_in, w_out, weights, ids = given.values()
    torch.compiler.reset()
    arguments = x, ids.cpu(), weights, cg.quantize(w_in, "mxfp4"), w_out
    whole = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_close(whole(*arguments), layer(*arguments))
    arguments = x, ids.tolist(), weights, w_in, w_out
    assert_close(torch.compile(layer, backend="aot_eager")(*arguments), layer(*arguments))


def test_vmap_of_grad(device):
    given = tensors(inputs(tokens=(3, 4)), device)
    per_token = {name: given.pop(name).detach() for name in ("x", "expert_ids", "expert_weights")}

    def loss(parameters, tokens):
        return cg.moe(**parameters, **tokens).square().sum()

    got = torch.vmap(torch.func.grad(loss), (None, 0))(given, per_token)
    for i in range(3):
        one = loss(given, {name: x[i] for name, x in per_token.items()})
        assert_close(
            [x[i] for x in got.values()], list(torch.autograd.grad(one, [*given.values()]))
        )


@pytest.mark.parametrize("axes", [(0, None, None, 0), (None, 0, 0, None), (0, 0, None, 0)], ids=str)
def test_vmap_of_the_gradients_of_gather_matmul(device, axes):
    *floats, ids = (x.detach() for x in gathering(device).values())
    pairs = [(x, x.flip(0)) for x in (*floats, ids)]
    batch = [
        x if axis is None else torch.stack([x, y]) for (x, y), axis in zip(pairs, axes, strict=True)
    ]

    def loss(a, b, bias, ids):
        return cg.gather_matmul(a, b, ids, bias=bias).square().sum()

    gradients = torch.func.grad(loss, (0, 1, 2))
    got = torch.vmap(gradients, axes)(*batch)
    for i in range(2):
        one = (x if axis is None else x[i] for x, axis in zip(batch, axes, strict=True))
        assert_close([x[i] for x in got], list(gradients(*one)))


def test_checkpoints_meta_tensors_and_results_changed_in_place(device):
    given = tensors(inputs(), device)
    expected = step(cg.moe, given)
    again = partial(torch.utils.checkpoint.checkpoint, cg.moe, use_reentrant=False)
    assert_close(step(again, given), expected)
    assert_close(step(lambda **arrays: cg.moe(**arrays).add_(0), given), expected)
    meta = step(cg.moe, {name: x.to("meta") for name, x in given.items()})
    assert [x.shape for x in meta.values()] == [x.shape for x in expected.values()]


@compiles_whole
def test_gather_matmul_compiled(device):
    torch.compiler.reset()
    given = gathering(device)
    compiled = torch.compile(cg.gather_matmul, fullgraph=True, backend="aot_eager")
    assert_close(step(compiled, given), expected := step(cg.gather_matmul, given))
    out = torch.ones_like(expected["y"])
    with pytest.raises(TypeError, match="a needs a gradient"):
        cg.gather_matmul(**given, out=out)
    with torch.no_grad():
        compiled(**given, out=out, beta=2)
    assert_close(out, expected["y"] + 2)


@pytest.mark.gpu("portable")
def test_a_graph_follows_the_routing_and_bits_repeat():
    given = tensors(inputs(BF16, (512,), 128, 64), "cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(cg.moe, given)
    with torch.cuda.graph(graph, stream=stream):
        got = step(cg.moe, given)
    for _ in range(3):
        given["expert_ids"].random_(-1, 6)
        graph.replay()
        assert_close(got, step(cg.moe, given), rtol=0, atol=0)
