"""Tensors that stand for others: mapped, meta, functional, collective and sharded ones."""

import itertools
import os
import sys
from functools import partial

import pytest
from harness import FORMS
from loops import SIZES, ragged_loop, shapes
from processes import output_of, start

import cublas_grouped as cg
from cublas_grouped import compat

torch = pytest.importorskip("torch")

ROWS, IDS = [16] * 3 + [32] * 5, [0] * 3 + [1] * 5


def layer(device):
    w = torch.tensor([1.0, 2.0], device=device)[:, None, None].repeat(1, 16, 8)
    return torch.ones(8, 16, device=device), w, torch.tensor([3, 5], device=device)


def integers(shape, device):
    return torch.randint(-3, 4, shape, device=device).float()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("axes", [(0, None, None), (None, 1, None), (1, 0, 0), (None, None, 0)])
def test_vmap_and_its_gradients(device, form, axes):
    inputs = [
        integers(shape if axis is None else (*shape[:axis], 3, *shape[axis:]), device)
        for shape, axis in zip(shapes(form), axes, strict=True)
    ]
    sizes = None if form == "batch" else SIZES

    def step(multiply):
        leaves = [x.clone().requires_grad_() for x in inputs]
        y = torch.vmap(multiply, axes)(*leaves)
        return y, torch.autograd.grad(y.square().sum(), leaves)

    ours = step(lambda a, b, bias: cg.ragged_matmul(a, b, sizes, bias=bias))
    torch.testing.assert_close(ours, step(lambda a, b, c: ragged_loop(torch, a, b, sizes, c)))


def test_vmap_of_sizes_lists_gradients_and_compiled_code(device):
    x, w, sizes = layer(device)
    xs, each = torch.stack([x, 2 * x]), torch.tensor([[3, 5], [7, 1]], device=device)
    assert torch.vmap(cg.ragged_matmul, (0, None, 0))(xs, w, each)[:, :, 0].tolist() == [
        ROWS,
        [32] * 7 + [64],
    ]
    dw = torch.vmap(torch.func.grad(lambda w, s: cg.ragged_matmul(x, w, s).sum()), (None, 0))
    assert dw(w, each)[:, :, 0, 0].equal(each.float())
    pairs = torch.vmap(lambda x: cg.grouped_gemm([x, w[0].T], [w[1], x.T]))(xs)
    assert [y[:, 0, 0].tolist() for y in pairs] == [[32, 64], [16, 32]]
    mapped = torch.vmap(lambda x: cg.ragged_matmul(x, w, sizes))
    assert torch.compile(mapped, backend="aot_eager")(xs)[0, :, 0].tolist() == ROWS
    assert mapped(xs[:0]).shape == (0, 8, 8)


def test_meta_tensors():
    x, w, sizes = layer("meta")
    for given in sizes, [3, 5]:
        y = cg.ragged_matmul(x.requires_grad_(), w, given)
        assert y.is_meta and y.shape == (8, 8) and torch.autograd.grad(y.sum(), x)[0].is_meta
    assert [y.shape for y in cg.grouped_gemm([x, x[:3]], w)] == [(8, 8), (3, 8)]
    with pytest.raises(ValueError, match="b has 8 rows but a has 16 columns"):
        cg.ragged_matmul(x, w.mT, sizes)
    with pytest.raises(ValueError, match=r"B_list\[0\] has 8 rows"):
        cg.grouped_gemm([x], [w[0].T])
    with pytest.raises(ValueError, match="b is on cpu"):
        cg.ragged_matmul(x, torch.ones(w.shape), sizes)
    with pytest.raises(ValueError, match="a is on cpu"):
        cg.ragged_matmul(*layer("cpu")[:2], sizes)


def test_a_slice_under_functionalize(device):
    x, w, _ = layer(device)
    y = torch.func.functionalize(lambda x: cg.ragged_matmul(x[1:], w, [2, 5]))(x)
    assert y[:, 0].tolist() == ROWS[1:]
    y = torch.func.functionalize(lambda x: cg.gather_matmul(x[1:], w, IDS[1:]))(x)
    assert y[:, 0].tolist() == ROWS[1:]


@pytest.mark.parametrize("role", ["a", "b", "sizes", "dy"])
def test_results_of_collectives_are_waited_for(device, role, monkeypatch):
    from torch.distributed import _functional_collectives as collectives

    def arrive(tensor):
        with torch.no_grad():
            return tensor.copy_(values[-len(tensor) :])

    x, w, sizes = layer(device)
    tensors = {"a": x, "b": w, "sizes": sizes, "dy": torch.ones(8, 8, device=device)}
    values = tensors[role]
    monkeypatch.setattr(collectives, "wait_tensor", arrive)
    for start_row in 0, 0, 1, 1:
        late = values.new_zeros(start_row + len(values), *values.shape[1:])
        tensors[role] = collectives.AsyncCollectiveTensor(late)[start_row:]
        a, b, given, dy = tensors.values()
        assert cg.ragged_matmul(a, b, given)[:, 0].tolist() == ROWS
        assert cg.grouped_gemm([a, a], b)[1][0, 0] == 32
        leaf = w.clone().requires_grad_()
        cg.ragged_matmul(a, leaf, given).backward(dy)
        assert leaf.grad[:, 0, 0].tolist() == [3, 5]


@pytest.mark.parametrize("role", ["a", "ids", "dy"])
def test_gather_matmul_waits_for_them_too(device, role, monkeypatch):
    from torch.distributed import _functional_collectives as collectives

    x, w, _ = layer(device)
    tensors = {"a": x, "ids": torch.tensor(IDS, device=device), "dy": x[:, :8]}
    values = tensors[role]
    monkeypatch.setattr(collectives, "wait_tensor", lambda x: x.copy_(values.reshape(x.shape)))
    tensors[role] = collectives.AsyncCollectiveTensor(torch.zeros_like(values))
    y = cg.gather_matmul(tensors["a"], w.requires_grad_(), tensors["ids"])
    y.backward(tensors["dy"])
    assert y[:, 0].tolist() == ROWS and w.grad[:, 0, 0].tolist() == [3, 5]


def check_dtensors(device, rank, ranks, store):
    """Every way to shard each operand, against the whole tensors."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    backend = "nccl" if device == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, f"file://{store}", rank=rank, world_size=ranks)
    torch.manual_seed(0)
    mesh = init_device_mesh(device, (ranks,))

    def place(x, axis=None):
        return distribute_tensor(x, mesh, [Replicate() if axis is None else Shard(axis)])

    x, w, sizes = layer(device)
    y = compat.grouped_mm(place(x), place(w, 2), offs=place(sizes.cumsum(0)))
    assert y.placements == (Shard(1),) and y.full_tensor()[:, 0].tolist() == ROWS
    assert cg.ragged_matmul(place(x)[1:], place(w), [2, 5]).full_tensor()[:, 0].tolist() == ROWS[1:]
    assert cg.grouped_gemm([place(x, 0)], [place(w[1])])[0].full_tensor().eq(32).all()
    with pytest.raises(TypeError, match="b is a DTensor"):
        cg.gather_matmul(x, place(w), IDS)
    try:
        cg.plan([place(x)[1:]], [w[0]])
    except TypeError as error:
        print(error)

    for form in FORMS:
        whole, sizes = [integers(s, device) for s in shapes(form)], SIZES * (form != "batch")

        def step(multiply, inputs):
            y = multiply(*(x.requires_grad_() for x in inputs))
            return y, *torch.autograd.grad(y.square().sum(), inputs)

        for axes in itertools.product(*([None, *range(x.ndim)] for x in whole[:2])):
            count = 2 + (axes[0] == axes[1])  # with a bias
            expected = step(
                lambda a, b, *c, s=sizes: ragged_loop(torch, a, b, s, *c), whole[:count]
            )
            multiply = partial(cg.ragged_matmul, group_sizes=sizes or None)
            inputs = [place(x.detach(), axis) for x, axis in zip(whole, (*axes, None), strict=True)]
            ndims = [x.ndim for x in whole[:2]]
            if ranks > 1 and sum(ndims) == 5 and axes[ndims.index(3)] == 0:
                with pytest.raises(ValueError, match=r"sharded by expert.*distributed\.moe"):
                    multiply(*inputs[:2])
                continue
            got = step(lambda a, b, c=None, f=multiply: f(a, b, bias=c), inputs[:count])
            torch.testing.assert_close([x.full_tensor() for x in got], list(expected))
    torch.distributed.destroy_process_group()
    sys.stdout.flush()
    os._exit(0)  # gloo's threads may abort an interpreter that shuts down


@pytest.mark.skipif(torch.__version__ < "2.11", reason="DTensor lacks operators")
@pytest.mark.slow
def test_dtensors(device, tmp_path):
    """Two gloo ranks on loopback, or NCCL with the one GPU that there is sure to be."""
    ranks, local = 2 if device == "cpu" else 1, {"GLOO_SOCKET_IFNAME": "lo"}
    script = "import frameworks.test_torch_wrappers as t; t.check_dtensors({!r}, {}, {}, {!r})"
    scripts = (script.format(device, i, ranks, str(tmp_path / "store")) for i in range(ranks))
    processes = [start("-c", each, NCCL_SOCKET_IFNAME="lo", **local) for each in scripts]
    assert all("A_list[0] is a DTensor with no memory" in output_of(each) for each in processes)
