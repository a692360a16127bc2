"""Autograd and autocast, in eager mode."""

from functools import partial

import numpy as np
import pytest
from arrays import convert
from harness import FORMS
from loops import SIZES, flipped, ragged_loop, shapes

import cublas_grouped as cg

torch = pytest.importorskip("torch")
every_form = pytest.mark.parametrize("form", FORMS)
BF16 = torch.bfloat16


def leaves(shapes, device, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(s, dtype=dtype, generator=generator).to(device).requires_grad_() for s in shapes
    ]


def integers(shapes, device, dtypes):
    values = [x.detach().mul(1.2).round() for x in leaves(shapes, device)]
    return [x.to(dtype).requires_grad_() for x, dtype in zip(values, dtypes, strict=True)]


def sizes_of(form, device, sizes=SIZES):
    return None if form == "batch" else torch.tensor(sizes, device=device)


@every_form
@pytest.mark.parametrize(
    ("dtype", "trans_a", "trans_b", "alpha"),
    [
        (torch.float64, False, False, 1),
        (torch.float64, True, True, -0.5),
        (torch.complex128, "H", False, 1 + 2j),
        (torch.complex128, True, "H", 2j),
    ],
    ids=str,
)
def test_gradcheck_twice_over(device, form, dtype, trans_a, trans_b, alpha):
    a, b, bias = (x.detach() for x in leaves(shapes(form), device, dtype))
    a, b = flipped(a, trans_a).resolve_conj().contiguous(), flipped(b, trans_b).resolve_conj()
    inputs = [x.requires_grad_() for x in (a, b, bias)]  # b may be a transposed view
    options = {"alpha": alpha, "trans_a": trans_a, "trans_b": trans_b}

    def product(a, b, bias):
        return cg.ragged_matmul(a, b, sizes_of(form, device), bias=bias, **options)

    torch.testing.assert_close(product(*inputs), ragged_loop(torch, a, b, SIZES, bias, **options))
    assert torch.autograd.gradcheck(product, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(product, inputs, fast_mode=True)


def test_gradcheck_of_a_list(device):
    inputs = leaves([(3, 4), (4, 2), (2,), (4, 5), (4, 5), (2, 0), (0, 3)], device)
    inputs += leaves([(3, 4), (2, 4), (2,)], device, torch.complex128)

    def products(a, b, bias, c, d, e, f, g, h, shift):
        return tuple(cg.grouped_gemm(
            [a, c, e, g, a, a.detach()], [b, d, f, h, h.mT, b.detach()],
            bias=[bias, None, None, shift, bias, None], alpha=[1, -2, 3, 1j, 1, 1],
            trans_a=[False, True] + [False] * 4, trans_b=[False] * 3 + ["H", False, False],
        ))  # fmt: skip

    assert [y.requires_grad for y in products(*inputs)] == [True] * 5 + [False]
    assert torch.autograd.gradcheck(products, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda *x: products(*x)[:5], inputs, fast_mode=True)


@every_form
@pytest.mark.parametrize(
    ("dtypes", "out_dtype"),
    [
        ((BF16,) * 3, None),
        ((torch.float16,) * 3, torch.float32),
        ((BF16, BF16, torch.float32), torch.float32),
        ((torch.float32, BF16, BF16), None),
        ((torch.float32, torch.complex64, torch.float32), None),
    ],
    ids=str,
)
def test_each_gradient_has_its_leafs_type(device, form, dtypes, out_dtype):
    sizes = [70, 0, 1, 300]
    inputs = integers(shapes(form, 400, 136, 72), device, dtypes)
    y = cg.ragged_matmul(
        *inputs[:2], sizes_of(form, device, sizes), bias=inputs[2], out_dtype=out_dtype
    )
    (dy,) = integers([y.shape], device, [y.dtype])
    wide = torch.complex128 if y.is_complex() else torch.float64
    a, b, bias = (x.to(wide) for x in inputs)
    expected = torch.autograd.grad(ragged_loop(torch, a, b, sizes, bias), inputs, dy.to(wide))
    torch.testing.assert_close(torch.autograd.grad(y, inputs, dy), expected, rtol=0, atol=0)


def layer(device, sizes, rows=None):
    """Ones, with the weights of group g all g + 1."""
    x = torch.ones(sum(sizes) if rows is None else rows, 16, dtype=BF16, device=device)
    w = torch.arange(1, len(sizes) + 1, device=device).to(BF16)[:, None, None].repeat(1, 16, 8)
    return x.requires_grad_(), w.requires_grad_(), torch.tensor(sizes, device=device)


def test_a_gradient_with_zero_strides(device):
    x, w, sizes = layer(device, [3, 5])
    cg.ragged_matmul(x, w, sizes).sum().backward()
    assert x.grad[:, 0].tolist() == [8] * 3 + [16] * 5 and w.grad[:, 0, 0].tolist() == [3, 5]


def test_no_rows_at_all(device):
    x, w, sizes = layer(device, [0, 0, 0])
    bias = torch.ones(3, 8, dtype=BF16, device=device, requires_grad=True)
    cg.ragged_matmul(x, w, sizes, bias=bias).sum().backward()
    assert x.grad.shape == (0, 16) and not w.grad.any() and not bias.grad.any()


def test_nan_next_door(device):
    x, w, sizes = layer(device, [3, 0, 5], rows=12)
    dy, bias = (
        torch.ones(12, 8, dtype=BF16, device=device),
        w[:, 0].detach().clone().requires_grad_(),
    )
    with torch.no_grad():
        x[8:] = dy[8:] = w[1] = torch.nan
    cg.ragged_matmul(x, w, sizes, bias=bias).backward(dy)
    assert x.grad[:, 0].tolist() == [8] * 3 + [24] * 5 + [0] * 4
    assert w.grad[:, 0, 0].tolist() == bias.grad[:, 0].tolist() == [3, 0, 5]


@pytest.mark.parametrize("kind", ["list", "numpy or cupy"])
def test_sizes_may_change_before_the_backward_pass(device, kind):
    x, w, _ = layer(device, [3, 5])
    sizes = [3, 5] if kind == "list" else convert(np.array([3, 5]), kind, device == "cuda")
    y = cg.ragged_matmul(x, w, sizes)
    sizes[0] = 0
    y.sum().backward()
    assert w.grad[:, 0, 0].tolist() == [3, 5]


def test_results_may_be_changed_in_place(device):
    x, w, sizes = layer(device, [3, 5])
    results = [cg.ragged_matmul(x, w, sizes), *cg.grouped_gemm([x[:3], x[3:]], w)]
    assert len({y.untyped_storage().data_ptr() for y in results}) == 3
    sum(y.mul_(2).sum() for y in results[:2]).backward()
    assert w.grad[:, 0, 0].tolist() == [12, 10]


def test_only_what_a_gradient_needs_is_saved(device):
    x, w, sizes = layer(device, [3, 5])
    y = cg.ragged_matmul(x, w.detach(), sizes)
    x.detach().zero_()
    y.sum().backward()
    assert x.grad[:, 0].tolist() == [8] * 3 + [16] * 5


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_autocast(device, needs_gradient):
    x, w, sizes = layer(device, [3, 5])
    x, w = (
        x.detach().float().requires_grad_(needs_gradient),
        w.detach().requires_grad_(needs_gradient),
    )
    calls = partial(cg.ragged_matmul, x, w, sizes), lambda: cg.grouped_gemm([x], [w[0]])[0]
    for dtype in [None, None, None, BF16, BF16, BF16, torch.float16, None]:  # warm calls notice
        with torch.autocast(device, dtype, enabled=dtype is not None):
            assert [call().dtype for call in calls] == [dtype or torch.float32] * 2
            assert cg.ragged_matmul(w, w, trans_a=True).dtype == (dtype or BF16)
            assert cg.ragged_matmul(x.double(), w.double(), sizes).dtype == torch.float64
            if dtype:
                assert cg.explain(cg.ragged_matmul, x, w, sizes).copies == []
    if needs_gradient:
        with torch.autocast(device, BF16):
            calls[0]().sum().backward()
        assert (x.grad.dtype, w.grad.dtype, w.grad[:, 0, 0].tolist()) == (
            torch.float32,
            BF16,
            [3, 5],
        )


def test_torch_func_and_checkpoints(device):
    x, w, sizes = layer(device, [3, 5])

    def loss(w):
        return (
            cg.ragged_matmul(x.detach(), w, sizes).sum()
            + cg.grouped_gemm([x[:1].detach()], w[:1])[0].sum()
        )

    assert torch.func.grad(loss)(w.detach())[:, 0, 0].tolist() == [4, 5]
    torch.utils.checkpoint.checkpoint(loss, w, use_reentrant=False).backward()
    assert w.grad[:, 0, 0].tolist() == [4, 5]


@pytest.mark.gpu("hopper")
@pytest.mark.parametrize("is_view", [False, True])
def test_the_backward_pass_neither_copies_nor_waits(is_view):
    x, w, bias = leaves([(4096, 256), (32, 512, 256), (32, 512)], "cuda", BF16)
    sizes, dy = (
        torch.full((32,), 128, device="cuda"),
        torch.ones(4096, 512, dtype=BF16, device="cuda"),
    )

    def step():
        x.grad = w.grad = bias.grad = None
        cg.ragged_matmul(x, w.mT if is_view else w, sizes, bias=bias, trans_b=not is_view).backward(
            dy
        )

    step()
    x.grad = w.grad = None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda._sleep(1_000_000_000)
    step()
    assert not torch.cuda.current_stream().query()
    assert torch.cuda.max_memory_allocated() - before < x.nbytes + dy.nbytes + 1.9 * w.nbytes
    assert w.grad.is_contiguous() and (bias.grad == 128).all()


@pytest.mark.fakeable
def test_a_warm_layer_goes_straight_to_autograd_and_notices_every_change(device, fake, monkeypatch):
    from torch.fx.experimental.proxy_tensor import make_fx

    from cublas_grouped._arguments import ragged

    x, w = (torch.ones(shape, device=device, requires_grad=True) for shape in [(9, 4), (2, 4, 3)])

    def layer(x, w=w, sizes=(2, 3), **options):
        return cg.ragged_matmul(x, w, sizes, **options)

    layer(x)
    with torch.autocast(device, torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
    with torch.no_grad():
        assert layer(x).grad_fn is None
    assert "cublas_grouped" in make_fx(lambda x: layer(x))(x).code
    assert torch.vmap(layer)(torch.stack([x, x])).shape == (2, 9, 3)
    assert layer(x.to("meta"), w.to("meta")).is_meta
    with pytest.raises(TypeError, match="PyTorch tensor like the others"):
        layer(x, np.ones((2, 4, 3), np.float32))
    with pytest.raises(ValueError, match="group_sizes"):
        layer(x[:4])
    with pytest.raises(TypeError, match="beta"):
        layer(x, beta=None)
    if fake or device == "cuda":  # calls on the CPU are checked every time
        monkeypatch.delattr(ragged, "specify")
    (dw,) = torch.autograd.grad(layer(x[1:], sizes=(1, 4), alpha=3.0).sum(), w)
    assert dw[:, 0, 0].tolist() == [3, 12]
