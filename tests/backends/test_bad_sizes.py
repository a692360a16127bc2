"""Bad sizes on the GPU are clamped, and the library's next call on that GPU says so."""

import ctypes

import numpy as np
import pytest
import reports
from arrays import convert, to_numpy
from checker import BF16
from harness import fetch

import cublas_grouped as cg
from cublas_grouped import compat
from cublas_grouped._cuda import bad_sizes, compiler, install

each_library = pytest.mark.parametrize("library", ["cupy", "torch"])


def operands(library, groups=2, rows=8):
    shapes = (rows, 16), (groups, 16, 16)
    return [convert(np.ones(shape, BF16), library, True) for shape in shapes]


def on_gpu(entries, library="cupy"):
    return convert(np.asarray(entries), library, True)


@pytest.mark.fakeable
@pytest.mark.parametrize("form", ["rows", "k", "columns"])
@pytest.mark.parametrize(
    ("name", "entries", "text"),
    [
        ("group_sizes", [-1, 9], "entry 0 was -1, but none may be negative"),
        ("group_sizes", np.array([3, -7], "int8"), "entry 1 was -7"),
        ("group_sizes", [5, 4], "they added up to 9, but .* only 8"),
        ("group_sizes", [2**32 + 1, 1], "entry 0 was 4294967297, but .* only 8"),
        ("group_sizes", np.array([3, 2**64 - 1], "uint64"), f"entry 1 was {2**64 - 1}"),
        ("group_sizes", [0] * 700 + [-2, 0, -3], "entry 700 was -2"),
        ("group_sizes", [0, 1] * 300, "they added up to 300"),
        ("offsets", [0, 5, 3], "entry 2 was 3 after 5, but offsets may not fall"),
        ("offsets", [0] * 127 + [2] + [1] * 40, "entry 128 was 1 after 2"),
        ("offsets", [-1, 2, 8], "entry 0 was -1"),
        ("offsets", np.array([0, 2, 9], "int32"), "entry 2 was 9, but .* only 8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_next_call_says_what_was_wrong(gpu_runner, form, name, entries, text):
    x, w = operands("cupy", len(entries) - (name == "offsets"))
    a, b = {"rows": (x, w), "k": (x.T, x), "columns": (w.swapaxes(1, 2), x.T)}[form]
    for _ in range(2):  # the second is warm
        gpu_runner.ragged(a, b, **{name: on_gpu(entries)})
        reports.wait()
        with pytest.raises(ValueError, match=f"An earlier call on GPU 0 .*{text}"):
            gpu_runner.ragged(x, w[:1], [8])
        assert (fetch(gpu_runner.ragged(x, w[:1], [8])) == 16).all()


@pytest.mark.fakeable
@pytest.mark.parametrize(
    ("name", "entries"),
    [("group_sizes", [8, 0]), ("group_sizes", [0, 0]), ("offsets", [8, 8, 8])],
    ids=str,
)
def test_sizes_at_the_limits_are_good(gpu_runner, name, entries):
    gpu_runner.ragged(*operands("cupy"), **{name: on_gpu(entries)})
    assert not reports.take()


@each_library
@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize("name", ["ragged", "list", "blocks", "plan", "gather", "moe"])
@pytest.mark.gpu("portable")
@pytest.mark.fakeable
def test_any_call_raises_before_it_writes(library, name, is_warm, no_plans):
    (x, w), out = operands(library), convert(np.zeros((8, 16), BF16), library, True)
    ids, sizes = on_gpu([1] * 8, library), on_gpu([3, 5], library)
    routing = ids.reshape(8, 1), convert(np.ones((8, 1), BF16), library, True)
    blocks, plan = cg.Blocks(w.reshape(-1), [(16, 16)] * 2), cg.plan([x], [w[0]], out=[out])
    call = {
        "ragged": lambda: cg.ragged_matmul(x, w, sizes, out=out),
        "list": lambda: cg.grouped_gemm([x], [w[0]], out=[out])[0],
        "blocks": lambda: cg.grouped_gemm(blocks, blocks)[0],
        "plan": lambda: plan.run()[0],
        "gather": lambda: cg.gather_matmul(x, w, ids, out=out),
        "moe": lambda: cg.moe(x, w, w, *routing, activation="relu"),
    }[name]
    for _ in range(3 * is_warm):
        call()
    cg.ragged_matmul(x, w, on_gpu([0, 0], library), out=out)
    cg.ragged_matmul(x, w, on_gpu([-1, 9], library))
    reports.wait()
    with pytest.raises(ValueError, match="An earlier call"):
        call()
    assert not to_numpy(out).any()
    assert to_numpy(call()).all()


@pytest.mark.gpu("portable")
@pytest.mark.fakeable
def test_a_call_on_the_host_leaves_the_report():
    cg.ragged_matmul(*operands("cupy"), on_gpu([-1, 9]))
    reports.wait()
    assert cg.ragged_matmul(np.ones((1, 1)), np.ones((1, 1, 1)), [1]) == 1
    assert reports.take()


@pytest.mark.gpu("portable")
@pytest.mark.fakeable
def test_a_product_with_an_empty_result():
    cg.ragged_matmul(*operands("cupy", rows=0), on_gpu([0, 2]))
    assert "entry 1 was 2" in reports.take()


@pytest.mark.parametrize("backend", ["auto", "portable", "cublas"])
@pytest.mark.parametrize("precision", [None, "fp8"])
@pytest.mark.gpu("portable")
@pytest.mark.fakeable
def test_quantized_weights(backend, precision):
    x, w = operands("cupy")
    options = {"backend": backend, "precision": precision}
    cg.ragged_matmul(x, cg.quantize(w, "fp8_e4m3"), on_gpu([5, 4]), **options)
    assert "added up to 9" in reports.take()


@pytest.mark.gpu("portable")
@pytest.mark.fakeable
def test_the_drop_in_for_jax_is_silent():
    y = compat.ragged_dot(*operands("cupy"), on_gpu([-1, 9]))
    assert (to_numpy(y) == 16).all() and not reports.take()


@pytest.mark.gpu("portable")
def test_a_batch_of_sizes():
    torch = pytest.importorskip("torch")
    (x, w), sizes = operands("torch"), on_gpu([[3, 5], [4, 4], [2, -6]], "torch")
    torch.vmap(cg.ragged_matmul, (0, None, 0))(x.expand(3, 8, 16), w, sizes)
    assert "entry 1 was -6" in reports.take()


@pytest.mark.gpu("portable")
def test_the_backward_pass_does_not_report_again():
    x, w = operands("torch")
    y = cg.ragged_matmul(x.requires_grad_(), w.requires_grad_(), on_gpu([5, 4], "torch"))
    assert reports.take()
    y.sum().backward()
    assert w.grad[:, 0, 0].tolist() == [5, 3] and not reports.take()


@each_library
def test_each_replay_of_a_graph_reports(own_runner, library):
    from array_libraries.test_streams import capture, shared

    given = *operands("cupy"), on_gpu([3, 5])
    arrays = tuple(shared(library, *given))
    _, replay = capture(library, lambda: own_runner.ragged(*arrays))
    for entries, is_bad in ([4, 5], True), ([4, 4], False), ([-1, 0], True):
        given[2].set(np.array(entries))
        replay()
        assert bool(reports.take()) == is_bad


@pytest.mark.gpu("portable")
@pytest.mark.parametrize("backend", ["auto", "cublas"])
def test_what_jax_traces_is_silent_and_raises_nothing(backend):
    jax = pytest.importorskip("jax")
    product = jax.jit(lambda *arrays: cg.ragged_matmul(*arrays, backend=backend))
    given = *operands("jax"), on_gpu(np.array([-1, 9], "int32"), "jax")
    assert (to_numpy(product(*given)) == 16).all() and not reports.take()

    cg.ragged_matmul(*operands("cupy"), on_gpu([5, 4]))
    reports.wait()
    assert (to_numpy(product(*given)) == 16).all()
    assert "added up to 9" in reports.take()


@pytest.mark.skipif(bool(install.nvrtc().error), reason="needs NVRTC")
def test_the_record_has_the_layout_of_its_c_struct(monkeypatch):
    faults = (f"int(Fault::{each.name.lower()}) == {each.value}" for each in bad_sizes.Fault)
    record = bad_sizes.Record(1, 2, 3, 4)
    checks = "".join(f"static_assert({each});" for each in faults)
    constant = 'extern "C" { __device__ BadSizes record = {1, 2, 3, 4}; }'
    source = compiler.source("check_sizes") + checks + constant
    monkeypatch.setattr(compiler, "source", lambda name: source)
    assert ctypes.sizeof(record) == 16
    assert bytes(record) in compiler.build(compiler.Variant("check_sizes"), "sm_90a")[0]
