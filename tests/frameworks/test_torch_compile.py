"""The operators, under torch.compile and PyTorch's own checks."""

import pytest
from harness import FORMS
from loops import SIZES, shapes

import cublas_grouped as cg
from cublas_grouped import compat

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def leaves(shapes, device, dtype=torch.float32):
    return [torch.randint(-2, 3, s, device=device).to(dtype).requires_grad_() for s in shapes]


def operator_calls(function):
    from torch.utils._python_dispatch import TorchDispatchMode

    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args, kwargs=None):
            if operator.namespace == "cublas_grouped":
                calls.append((operator, args))
            return operator(*args, **kwargs or {})

    with Record():
        function()
    return calls


@pytest.mark.parametrize("form", [*FORMS, "list", "list with bias"])
def test_opcheck(device, form):
    a, b, bias = leaves(shapes(form if form in FORMS else "batch"), device)
    sizes = torch.tensor(SIZES, device=device) if form in FORMS[:3] else None
    if form in FORMS:
        ((operator, args),) = operator_calls(
            lambda: cg.ragged_matmul(a, b, sizes, bias=bias, alpha=2)
        )
    else:
        biases = None if form == "list" else [bias[0], None, None, bias[1]]
        ((operator, args),) = operator_calls(lambda: cg.grouped_gemm(a, b, bias=biases))
    args = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.is_floating_point()), args
    )
    assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


def assert_same_step(compiled, function, *inputs):
    def step(f):
        y = f(*inputs)
        wanted = [x for x in inputs if getattr(x, "requires_grad", False)]
        return [x.clone() for x in (y, *torch.autograd.grad(y.sum(), wanted))]

    torch.testing.assert_close(step(compiled), step(function), rtol=0, atol=0)


def model(x, w, bias, sizes):
    y = cg.ragged_matmul(x, w, sizes, bias=bias, trans_b=True, out_dtype=torch.float32).relu()
    first, second = cg.grouped_gemm([y, x], [w[0], w[1].mT], bias=[None, bias[0]], alpha=[1, 2.0])
    gram = compat.grouped_mm(x.mT, y, offs=sizes.cumsum(0))
    return torch.cat([first.flatten(), second.flatten(), gram.flatten()])


@pytest.mark.exhaustive
def test_one_graph_for_every_length(device):
    compiled = torch.compile(model, fullgraph=True)
    for step, rows in enumerate([12, 20, 33, 100]):
        x, w, bias = leaves([(rows, 8), (4, 16, 8), (4, 16)], device)
        sizes = torch.tensor([rows // 2, 0, 3, 1], device=device)
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            assert_same_step(compiled, model, x, w, bias, sizes)


CALLS = {
    "sizes in a list": lambda x, w, sizes: cg.ragged_matmul(x, w, SIZES, precision="highest"),
    "offsets": lambda x, w, sizes: cg.ragged_matmul(x, w, offsets=(1, 3, 3, 8, 9), alpha=2),
    "columns": lambda x, w, sizes: cg.ragged_matmul(w.mT, x.T, sizes, out_dtype="float32"),
    "stacks": lambda x, w, sizes: cg.grouped_gemm(w, w, trans_a=True)[1] + x.sum(),
    "gmm": lambda x, w, sizes: compat.gmm(x, w, sizes),
    "segment_matmul": lambda x, w, sizes: compat.segment_matmul(x, sizes.sort()[0], w[:3]),
    "grouped_matmul": lambda x, w, sizes: compat.grouped_matmul([x], [w[0]])[0],
    "ragged_dot": lambda x, w, sizes: compat.ragged_dot(x, w[:2], sizes, group_offset=2),
    "autocast": torch.autocast("cpu")(lambda x, w, sizes: cg.ragged_matmul(x, w, sizes)),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.slow
def test_every_spelling_is_one_graph(name, dynamic):
    compiled = torch.compile(CALLS[name], fullgraph=True, backend="aot_eager", dynamic=dynamic)
    assert_same_step(compiled, CALLS[name], *leaves(shapes("rows")[:2], "cpu"), torch.tensor(SIZES))


def test_out():
    def accumulate(x, w, out):
        cg.ragged_matmul(x, w, SIZES, out=out, beta=2)
        return cg.grouped_gemm([x, x], w[:2], out=[out, out], beta=1)[0]

    x, w, out = (x.detach() for x in leaves([(12, 6), (4, 6, 4), (12, 4)], "cpu", torch.bfloat16))
    expected = accumulate(x, w, out.clone())
    torch.compile(accumulate, fullgraph=True, backend="aot_eager")(x, w, out)
    assert torch.equal(out, expected)
    with pytest.raises(TypeError, match="a needs a gradient"):
        torch.compile(accumulate, backend="aot_eager")(x.requires_grad_(), w, out)


def test_a_bad_call_is_still_refused():
    x, w = torch.ones(4, 3), torch.ones(2, 3, 3)
    with pytest.raises(ValueError, match="group_sizes add up to 6"):
        torch.compile(lambda: cg.ragged_matmul(x, w, [3, 3]), backend="aot_eager")()


MISFITS = {
    "k": lambda x, w: cg.ragged_matmul(x, w, [2, 3]),
    "groups": lambda x, w: cg.ragged_matmul(x[:, :7], w, [2, 2, 1]),
    "bias": lambda x, w: cg.ragged_matmul(x[:, :7], w, [2, 3], bias=x[:2]),
    "list": lambda x, w: cg.grouped_gemm([x], [w[0]])[0],
    "gather": lambda x, w: cg.gather_matmul(x, w, torch.zeros(5).int()),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", MISFITS)
def test_a_bad_call_that_needs_gradients_names_the_cause(name, autocast):
    arrays = leaves([(5, 8), (2, 7, 4)], "cpu")
    with pytest.raises(ValueError) as eager:
        MISFITS[name](*arrays)
    with (
        torch.autocast("cpu", enabled=autocast),
        pytest.raises((ValueError, RuntimeError)) as error,
    ):
        torch.compile(MISFITS[name], backend="aot_eager")(*arrays)
    assert str(eager.value) in str(error.value)


@pytest.mark.gpu("portable")
def test_reduce_overhead():
    """A long ragged k and a long list take scratch memory, which the graph's pool has to own."""

    def step(x, w, sizes):
        pieces = cg.grouped_gemm(x[:60].unflatten(0, (30, 2)), [w[0]] * 30)
        return torch.cat([cg.ragged_matmul(x, w, sizes), *pieces])

    compiled = torch.compile(step, fullgraph=True, mode="reduce-overhead")
    for sizes in [[5000, 0, 3000], [1, 2, 3], [0, 8000, 0], [4000, 100, 7]]:
        torch.compiler.cudagraph_mark_step_begin()
        x, w = leaves([(8000, 16), (3, 16, 16)], "cuda")
        assert_same_step(compiled, step, x, w, torch.tensor(sizes, device="cuda"))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_an_integer_alpha_that_changes(device):
    x, w = torch.ones(4, 3, device=device), torch.ones(1, 3, 2, device=device)
    torch.compiler.reset()
    compiled = torch.compile(cg.ragged_matmul, fullgraph=True, backend="aot_eager")
    assert [compiled(x, w, [4], alpha=alpha)[0, 0] for alpha in (1, 2, 3)] == [3, 6, 9]
