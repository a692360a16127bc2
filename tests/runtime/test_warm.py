"""Calls that repeat an earlier one, and skip validation."""

import checker
import numpy as np
import pytest
import reports
from arrays import convert, to_numpy
from checker import BF16, F32, F64
from harness import sample

import cublas_grouped as cg
from cublas_grouped._arguments import lists, ragged
from cublas_grouped._runtime import list_parts
from cublas_grouped._runtime import ragged as plans

pytestmark = [pytest.mark.gpu("portable"), pytest.mark.fakeable]


@pytest.mark.fakeable(False)
def test_a_warm_call_allocates_only_its_output():
    torch = pytest.importorskip("torch")
    a, b, sizes = (
        convert(values, "torch", True)
        for values in (np.ones((12, 16), BF16), np.ones((2, 16, 128), BF16), np.array([3, 5]))
    )
    cg.ragged_matmul(a, b, sizes)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    cg.ragged_matmul(a[1:], b, sizes)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_warm_calls_notice_every_change(library):
    """Calls that look alike skip validation, so each here differs from another in one respect."""
    rng = np.random.default_rng(0)
    host = [sample(rng, s, BF16, exact=True) for s in [(40, 48), (3, 32, 32), (3, 32)]]
    host += [np.array([2, 1, 5, 7, 9, 11], np.int32), np.array([1, 4, 2], np.int64)]
    variations = [
        lambda x, w, bias, ints, longs: {},
        lambda x, w, bias, ints, longs: {"a": x[3:20, :32]},
        lambda x, w, bias, ints, longs: {"a": x[:1, :32]},
        lambda x, w, bias, ints, longs: {"a": x[:0, :32]},
        lambda x, w, bias, ints, longs: {"a": x[:, 8:40]},
        lambda x, w, bias, ints, longs: {"a": x[:, 1:33]},
        lambda x, w, bias, ints, longs: {"a": x.reshape(60, 32)},
        lambda x, w, bias, ints, longs: {"a": x.reshape(-1)[:36].reshape(1, 36)[:, :32]},
        lambda x, w, bias, ints, longs: {"a": x.reshape(-1)[:360].reshape(10, 36)[:, :32]},
        lambda x, w, bias, ints, longs: {"b": w.swapaxes(1, 2)},
        lambda x, w, bias, ints, longs: {"b": w[:, :, :16]},
        lambda x, w, bias, ints, longs: {"trans_b": True},
        lambda x, w, bias, ints, longs: {"group_sizes": ints[1:4]},
        lambda x, w, bias, ints, longs: {"group_sizes": ints[::2]},
        lambda x, w, bias, ints, longs: {"group_sizes": longs},
        lambda x, w, bias, ints, longs: {"group_sizes": None, "offsets": ints[1:5]},
        lambda x, w, bias, ints, longs: {"bias": bias},
        lambda x, w, bias, ints, longs: {"bias": x[:3, 1:33]},
        lambda x, w, bias, ints, longs: {"alpha": 2},
        lambda x, w, bias, ints, longs: {"out_dtype": "float32"},
    ]

    def arguments(arrays, variation):
        x, w, _, ints, _ = arrays
        return {"a": x[:, :32], "b": w, "group_sizes": ints[:3]} | variation(*arrays)

    on_gpu = [convert(array, library, True) for array in host]
    for variation in variations * 2:
        y = cg.ragged_matmul(**arguments(on_gpu, variation))
        expected = arguments(host, variation)
        rows = len(expected["a"])
        assert bool(reports.take()) == (rows < 8)
        expected["a"] = np.pad(expected["a"], ((0, 40), (0, 0)))  # the host does not clamp sizes
        expected = cg.ragged_matmul(**expected)[:rows]
        assert expected.dtype.name in str(y.dtype)
        checker.assert_exact(to_numpy(y), expected)

    good = arguments(on_gpu, variations[0])
    with pytest.raises(ValueError, match="beta"):
        cg.ragged_matmul(**good, beta=1)
    with pytest.raises(ValueError, match="group_sizes has shape"):
        cg.ragged_matmul(**good | {"group_sizes": on_gpu[3][:2]})
    with pytest.raises(ValueError, match="b has 32 rows but a has 40 columns"):
        cg.ragged_matmul(**good | {"a": on_gpu[0][:, :40]})
    if library == "torch":
        assert cg.ragged_matmul(**good | {"b": good["b"].detach().requires_grad_()}).requires_grad


@pytest.mark.parametrize("library", ["cupy", "torch"])
@pytest.mark.parametrize(
    "kind", [list, tuple, np.array, pytest.param("torch", marks=pytest.mark.fakeable(False))]
)
@pytest.mark.parametrize("name", ["group_sizes", "offsets"])
def test_sizes_on_the_host_are_still_checked(library, kind, name, monkeypatch):
    kind = pytest.importorskip("torch").tensor if kind == "torch" else kind
    x, w = (convert(np.ones(shape, F32), library, True) for shape in [(9, 4), (2, 4, 4)])
    good = {"group_sizes": [[3, 5], [0, 2]], "offsets": [[0, 3, 8], [0, 0, 2]]}[name]
    bad = {
        "group_sizes": [[5, 5], [-1, 3], [3], [1.0, 2.0], [2**40, 0]],
        "offsets": [[0, 3, 10], [-1, 3, 4], [0, 4, 3], [0, 3], [0.0, 1.0, 2.0]],
    }[name]

    def call(entries):
        return to_numpy(cg.ragged_matmul(x, w, **{name: kind(entries)}))[:, 0].tolist()

    assert call(good[0]) == [4] * 8 + [0]
    for entries in bad:
        with pytest.raises((ValueError, TypeError), match=name):
            call(entries)
    monkeypatch.delattr(ragged, "parse_rest")
    assert call(good[1]) == [4] * 2 + [0] * 7


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_weight_gradient_repeats(library, monkeypatch):
    x = convert(np.ones((9000, 8), F32), library, True)
    sizes = convert(np.array([5, 8000]), library, True)
    cg.ragged_matmul(x[:10].T, x[:10], sizes)
    assert reports.take()
    with pytest.raises(ValueError, match="b has 11 rows but a has 10 columns"):
        cg.ragged_matmul(x[:10].T, x[:11], sizes)
    monkeypatch.delattr(ragged, "parse_rest")
    for length, expected in (7, [5, 2]), (9000, [5, 8000]):
        dw = cg.ragged_matmul(x[-length:].T, x[-length:], sizes)
        assert to_numpy(dw)[:, 0, 0].tolist() == expected
        assert bool(reports.take()) == (length < 8005)


@pytest.mark.parametrize(
    ("dtype", "long"),
    [pytest.param(BF16, 33, marks=pytest.mark.gpu("hopper")), (F64, 60_000)],
    ids=str,
)
def test_a_layer_changes_backend_with_its_length(dtype, long, monkeypatch):
    x, w = (convert(np.ones(s, dtype), "cupy", True) for s in [(long, 512), (2, 512, 512)])
    cg.ragged_matmul(x[:4], w, [1, 2])
    assert cg.explain(cg.ragged_matmul, x[:4], w, [1, 2]).backend == "portable"
    assert cg.explain(cg.ragged_matmul, x, w, [1, 2]).backend != "portable"
    monkeypatch.delattr(plans.RaggedPlan, "prepare")
    for rows in [long, 32, 3] * 2:
        y = cg.ragged_matmul(x[:rows], w, [1, rows - 2])
        assert to_numpy(y[-3:])[:, 0].tolist() == [512, 512, 0]


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_warm_lists_notice_every_change(library, monkeypatch):
    rng = np.random.default_rng(0)
    host = [sample(rng, s, BF16, exact=True) for s in [(40, 48), (3, 32, 32), (3, 32), (3, 8, 32)]]

    def middle(x, array):
        return {"A_list": [x[:8, :32], array, x[16:24, :32]]}

    variations = [
        lambda x, w, bias, out: {},
        lambda x, w, bias, out: middle(x, x[30:38, 8:40]),
        lambda x, w, bias, out: middle(x, x[30:38, 1:33]),
        lambda x, w, bias, out: middle(x, x[30:37, :32]),
        lambda x, w, bias, out: middle(x, x[:32, :8].T),
        lambda x, w, bias, out: middle(x, x[:0, :32]),
        lambda x, w, bias, out: {"alpha": 2.0},
        lambda x, w, bias, out: {"alpha": (1.0, 2.0, 3.0)},
        lambda x, w, bias, out: {"trans_b": True},
        lambda x, w, bias, out: {"trans_b": (True, False, True)},
        lambda x, w, bias, out: {"bias": list(bias)},
        lambda x, w, bias, out: {"bias": list(bias)[::-1]},
        lambda x, w, bias, out: {"bias": [bias[0], None, bias[2]]},
        lambda x, w, bias, out: {"out_dtype": "float32"},
        lambda x, w, bias, out: {"out": list(out)},
        lambda x, w, bias, out: {"out": list(out), "beta": 1.0},
        lambda x, w, bias, out: {"out": [out[0], out[1], out[0]], "beta": 1.0},
    ]

    def arguments(arrays, variation):
        x, w, _, _ = arrays
        return middle(x, x[8:16, :32]) | {"B_list": list(w)} | variation(*arrays)

    on_gpu = [convert(array, library, True) for array in host]
    for variation in [each for each in variations for _ in range(4)] + variations:
        results = cg.grouped_gemm(**arguments(on_gpu, variation))
        for y, expected in zip(results, cg.grouped_gemm(**arguments(host, variation)), strict=True):
            assert expected.dtype.name in str(y.dtype)
            checker.assert_exact(to_numpy(y), expected)

    good, (x, w, _, out) = arguments(on_gpu, variations[0]), on_gpu
    bad = [
        ({"out": [out[0], out[1], out[0]]}, r"out\[2\] overlaps out\[0\]"),
        ({"alpha": 1e39}, "alpha is 1e"),
        ({"B_list": [w[0], w[2]]}, "B_list has 2 entries"),
        ({"B_list": None}, "B_list is of type NoneType"),
        (middle(x, None), r"A_list\[1\] is of type NoneType"),
        (middle(x, host[0][8:16, :32]), r"A_list\[1\] is on the host"),
    ]
    if library == "torch":
        assert cg.grouped_gemm(**good | middle(x, x[8:16, :32].detach().requires_grad_()))[
            1
        ].grad_fn
    for changes, message in bad:
        with pytest.raises((ValueError, TypeError), match=message):
            cg.grouped_gemm(**good | changes)
    for _ in range(3):
        expected = cg.grouped_gemm(**good)
    monkeypatch.delattr(lists, "parse")
    checker.assert_exact(to_numpy(cg.grouped_gemm(**good)[2]), to_numpy(expected[2]))


@pytest.mark.fakeable(False)
def test_warm_lists_follow_the_precision_setting_and_bump_versions():
    torch = pytest.importorskip("torch")
    x, w = torch.full((8, 64), 1 + 2.0**-12, device="cuda"), torch.ones(64, 8, device="cuda")
    out = torch.empty(8, 8, device="cuda")
    for setting, value in ("high", 64), ("highest", 64.015625):
        torch.set_float32_matmul_precision(setting)
        for _ in range(5):
            version = out._version
            cg.grouped_gemm([x], [w], out=[out])
            assert out._version > version and (out == value).all()


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_an_array_may_stand_twice(library, monkeypatch):
    x, y = (convert(np.full((8, 8), value, F32), library, True) for value in (1, 2))
    sizes = convert(np.array([8]), library, True)

    def calls(a, b):
        (_, pair), gram = (
            cg.grouped_gemm([a, a], [a, b]),
            cg.ragged_matmul(a, b, sizes, trans_a=True),
        )
        return to_numpy(pair)[0, 0], to_numpy(gram)[0, 0, 0]

    assert calls(x, x) == calls(x, x) == (8, 8) and calls(x, y) == (16, 16)
    monkeypatch.delattr(list_parts, "prepare")
    monkeypatch.delattr(ragged, "parse_rest")
    assert calls(y, y) == (32, 32)


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_out_and_scalars_stay_warm_and_checked(library, monkeypatch, no_plans):
    x, w, memory = (convert(np.ones(s, F32), library, True) for s in [(9, 8), (2, 8, 8), (40, 8)])
    cg.ragged_matmul(x, w, [3, 5], out=memory[:9], beta=1.0)
    with pytest.raises(ValueError, match="out overlaps a"):
        cg.ragged_matmul(memory[8:17], w, [3, 5], out=memory[:9], beta=1.0)
    with pytest.raises(ValueError, match=r"out has shape \(10, 8\)"):
        cg.ragged_matmul(x, w, [3, 5], out=memory[:10], beta=1.0)
    with pytest.raises(ValueError, match="alpha is 1e"):
        cg.ragged_matmul(x, w, [3, 5], out=memory[:9], alpha=1e39, beta=1.0)
    monkeypatch.delattr(ragged, "parse_rest")
    entries, out = len(no_plans.entries), memory[20:24]
    for alpha in 2, np.float32(0.5), -1.0:
        assert cg.ragged_matmul(memory[24:28], w, [1, 2], out=out, alpha=alpha, beta=2) is out
    assert to_numpy(memory)[19:25, 0].tolist() == [1, 72, 72, 72, 8, 1]
    assert len(no_plans.entries) == entries


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_operands_of_two_types_stay_warm(library, monkeypatch):
    host = sample(rng := np.random.default_rng(0), (700, 24), BF16, True)
    weights = sample(rng, (2, 24, 8), F32, True)
    x, w = convert(host, library, True), convert(weights, library, True)
    cg.ragged_matmul(x[:5], w, [1, 2])
    monkeypatch.delattr(ragged, "parse_rest")
    for rows in 2, 699:
        y = cg.ragged_matmul(x[-rows:], w, [0, rows])
        checker.assert_exact(to_numpy(y), host[-rows:].astype(F32) @ weights[1])


def test_the_least_recently_used_plans_go(monkeypatch, no_plans):
    monkeypatch.setattr(no_plans, "CAPACITY", 1000)
    x, w = (convert(np.ones(shape, F32), "cupy", True) for shape in [(8, 8), (40, 8, 8)])
    planned = cg.plan([x], [x])
    cg.ragged_matmul(x, w[:1], [8])
    for groups in range(2, 40):
        cg.ragged_matmul(x, w[:groups], [0] * groups)
        with monkeypatch.context() as patch:
            patch.delattr(ragged, "parse_rest")
            assert to_numpy(cg.ragged_matmul(x, w[:1], [8]))[7, 7] == 8
    assert len(no_plans.entries) < 16 and to_numpy(planned.run()[0])[7, 7] == 8
    no_plans.add("a long list", None, pairs=2000)
    assert list(no_plans.entries) == ["a long list"]


@pytest.mark.pytorch
def test_a_warm_call_is_still_traced():
    pytest.importorskip("torch")
    from torch.fx.experimental.proxy_tensor import make_fx

    x, w = (convert(np.ones(shape, F32), "torch", True) for shape in [(9, 4), (2, 4, 4)])
    for call in lambda x: cg.ragged_matmul(x, w, [3, 5]), lambda x: cg.grouped_gemm([x], [w[0]])[0]:
        call(x), call(x)
        assert make_fx(call)(x)(2 * x)[0, 0] == 8


@pytest.mark.parametrize("trans_b", [False, "N", "n", True, "T"])
def test_a_weight_gradient_repeats_in_any_spelling(trans_b, monkeypatch):
    x = convert(np.ones((16, 8), F32), "cupy", True)

    def gradient(length):
        dy = x[:length].T if trans_b in (True, "T") else x[:length]
        return cg.ragged_matmul(x[:length].T, dy, [2, 3], trans_b=trans_b)

    gradient(10)
    monkeypatch.delattr(ragged, "parse_rest")
    assert to_numpy(gradient(12))[:, 0, 0].tolist() == [2, 3]
