"""Compiled JAX programs launch our kernels without Python, and can be stored."""

import json
import re
import sys
from contextlib import nullcontext

import numpy as np
import processes
import pytest

import cublas_grouped as cg
from cublas_grouped import integrations

jax = pytest.importorskip("jax")
pytest.importorskip("llvmlite")

from jax_programs import FUNCTIONS, arguments, assert_same, loss, on_the_cpu  # noqa: E402

from cublas_grouped._frameworks import xla_calls, xla_handler  # noqa: E402
from cublas_grouped._ops import OPERATIONS  # noqa: E402

STORED = {
    name: calls
    for path in sorted((processes.ROOT / "tests").glob("jax_calls_v1*.json"))
    for name, calls in json.loads(path.read_text()).items()
}
SPECS = {operation.name: operation.spec for operation in OPERATIONS}
each_function = pytest.mark.parametrize("name", FUNCTIONS)


@pytest.fixture(
    params=[
        pytest.param("cuda", marks=pytest.mark.gpu("hopper")),
        pytest.param("fake", marks=pytest.mark.fake_gpu),
    ]
)
def on_a_gpu(request, fake):
    """Gives the context in which compiled programs go through the handler."""
    if request.param == "cuda":
        integrations.register_jax()
        return nullcontext
    from fake_gpu.xla import through_the_handler

    return through_the_handler


def exported(function, *given):
    checks = integrations.register_jax()
    return jax.export.export(jax.jit(function), platforms=["cuda"], disabled_checks=checks)(*given)


def with_any_rows(given):
    rows = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("rows"), 72), given[0].dtype)
    return rows, *given[1:]


def calls_in(program):
    """Each one's description, and the types of its inputs and results."""
    pattern = rf'@{xla_handler.TARGET}\(.*description = "([^"]*)".* : \((.*)\) -> \(([^)]*)\)'
    found = re.findall(pattern, program.mlir_module())
    return [[json.loads(text.replace("\\22", '"')), *types] for text, *types in found]


@each_function
def test_values(name, on_a_gpu):
    expected, given = on_the_cpu(name), arguments(name)
    with on_a_gpu():
        assert_same(jax.jit(FUNCTIONS[name])(*given), expected)


def test_python_runs_only_for_new_shapes(on_a_gpu, monkeypatch):
    plans, plan = [], xla_handler._program
    monkeypatch.setattr(xla_handler, "_program", lambda key: plans.append(1) or plan(key))

    def chain(x, w, sizes, xp=jax.numpy):
        for _ in range(8):
            x = xp.sign(cg.ragged_matmul(x, w, sizes, alpha=3))
        return x

    for rows in 37, 38:
        x, w, sizes = arguments("product", rows)
        calls = [(sign * x, w, order) for sign in (1, -1) for order in (sizes, sizes[::-1])]
        expected = [chain(*map(np.asarray, call), np) for call in calls]
        with on_a_gpu():
            assert_same([jax.jit(chain)(*call) for call in calls], expected)
    assert len(plans) == 2


def test_counters_are_cleared(on_a_gpu, monkeypatch):
    monkeypatch.setattr(xla_calls, "_FEW_BYTES", 0)
    expected, given = on_the_cpu("product", 9000), arguments("product", 9000)
    with on_a_gpu():
        assert_same(jax.jit(FUNCTIONS["product"])(*given), expected)


@pytest.mark.gpu("hopper")
def test_large_products_clear_their_counters_in_a_command_buffer():
    x, w = jax.numpy.ones((70_000, 128), "bfloat16"), jax.numpy.eye(128, dtype="bfloat16")[None]

    @jax.jit
    def chain(x, sizes):
        for _ in range(8):
            x = cg.ragged_matmul(x, w.repeat(3, 0), sizes) * 2
        return x

    for rows in 69_000, 500, 70_000:
        y = np.asarray(chain(x, np.array([7, 0, rows - 7])), "float32")
        assert (y[:rows] == 256).all() and not y[rows:].any()


@each_function
def test_export_needs_no_gpu_and_no_callback(name):
    given = arguments(name)
    for some in [given] + [with_any_rows(given)] * (name != "list"):
        program = exported(FUNCTIONS[name], *some)
        assert calls_in(program) and "python_callback" not in program.mlir_module()
        assert len(program.mlir_module_serialized) < 50_000


@pytest.mark.parametrize(("shapes", "is_fused"), [("b, t + 1, 16", True), ("3, 2 * t, h", False)])
def test_a_layer_is_exported_with_any_symbols(shapes, is_fused):
    """With a width that is a symbol it is made of products, whose scratch needs no size."""
    *tokens, hidden = jax.export.symbolic_shape(shapes)
    shapes = (*tokens, hidden), (4, hidden, 16), (4, 8, hidden), (*tokens, 2)
    x, w_in, w_out, gates = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes)
    step = jax.grad(lambda *given: cg.moe(*given).astype("float32").sum(), (0, 1, 2))
    program = exported(step, x, w_in, w_out, jax.ShapeDtypeStruct(gates.shape, "int32"), gates)
    assert ("moe_gradient" in program.mlir_module()) == is_fused


def test_export_under_shard_map():
    mesh, part = jax.sharding.AbstractMesh((2,), ("i",), (jax.sharding.AxisType.Auto,)), jax.P("i")
    product = jax.shard_map(
        jax.grad(loss), mesh=mesh, in_specs=(part, jax.P(), jax.P()), out_specs=part
    )
    assert calls_in(exported(product, *arguments("product")))


def test_cublas_cannot_be_exported():
    with pytest.raises(cg.BackendError, match="cuBLAS runs it"):
        exported(lambda *x: cg.ragged_matmul(*x, backend="cublas"), *arguments("product"))


@pytest.mark.parametrize("name", STORED)
def test_format_1_is_still_what_is_written(name):
    """A later release may add absent arrays, and fields that have their defaults."""
    written = calls_in(exported(FUNCTIONS[name], *arguments(name)))
    for (now, *types), (stored, *stored_types) in zip(written, STORED[name], strict=True):
        absent = [False] * (len(now["arrays"]) - len(stored["arrays"]))
        added = {
            field: SPECS[now["operation"]]._field_defaults[field]
            for field in now["spec"].keys() - stored["spec"].keys()
        }
        assert now == stored | {"arrays": stored["arrays"] + absent, "spec": stored["spec"] | added}
        assert types == stored_types


def shapes_in(types):
    names = {"bf16": "bfloat16", "f32": "float32", "i32": "int32", "ui8": "uint8"}
    found = re.findall(r"tensor<([\dx]+)x(complex|\w+)", types)
    return [
        jax.ShapeDtypeStruct(tuple(map(int, shape.split("x"))), names.get(kind, "complex64"))
        for shape, kind in found
    ]


def run_stored(description, inputs, results, **changes):
    """Returns what it made of ones, with groups of 700, or with every row in group 1."""
    integer = 1 if description["operation"].startswith(("moe", "gather")) else 700
    given = [
        np.full(x.shape, integer if x.dtype == "int32" else x.dtype != "uint8", x.dtype)
        for x in shapes_in(inputs)
    ]
    function = jax.ffi.ffi_call(xla_handler.TARGET, shapes_in(results))
    text = json.dumps(description | changes)
    return jax.block_until_ready(jax.jit(lambda *x: function(*x, description=text))(*given))[:-1]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("product", [-143]),
        ("gradient", [700, 72]),
        ("complex", [72j]),
        ("vmap", [72]),
        ("hopper list", [72]),
        ("sums", [144]),
        ("quantized", [0, 0, 0]),
        ("fp8", [0x7E, 0, 0, 0]),
        ("layer", [372736]),  # 2 × 36 × 72², rounded
        ("layer step", [385024, 0, 0]),  # whose offsets of ones leave every group empty
    ],
)
def test_format_1_still_runs(name, values, on_a_gpu):
    with on_a_gpu():
        results = [np.asarray(run_stored(*call)[0]).astype(complex) for call in STORED[name]]
    assert [{*y.flat} for y in results] == [{value} for value in values]


def test_a_stored_step_on_sorted_rows_still_runs(on_a_gpu):
    with on_a_gpu():
        offsets, *rest = (np.asarray(run_stored(*call)[0], "f4") for call in STORED["sorted step"])
    assert offsets.tolist() == [0, 700, 1400, 2100]
    assert [{*each.flat} for each in rest] == [{0}] * 4  # offsets of ones leave every group empty


def test_stored_gathers_still_run(on_a_gpu):
    with on_a_gpu():
        y, dx, _, dw = (np.asarray(run_stored(*call)[0], "f4") for call in STORED["gather step"])
    assert (y == 73).all() and (dx == 72).all() and dw[:, 0, 0].tolist() == [0, 2096, 0]


@pytest.mark.parametrize(
    ("place", "change", "text"),
    [
        (0, {"function": "tanh"}, "function is 'tanh'"),
        (0, {"first_expert": -1}, "first_expert is -1"),
        (0, {"keeps": False}, "results must have"),
        (0, {"gated": False}, "w_in has 72 columns"),
        (1, {"gated": False}, "h has shape"),
        (1, {"dw_dtype": "float32"}, "results must have"),
        (2, {"backend": "other"}, "backend is 'other'"),
    ],
)
def test_a_damaged_layer_is_an_error(place, change, text, on_a_gpu):
    call = STORED["layer step"][place]
    with on_a_gpu(), pytest.raises(Exception, match=f"cublas_grouped: .*{text}"):
        run_stored(*call, spec=call[0]["spec"] | change)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda spec: {"format": 2}, "format 2.*Upgrade"),
        (lambda spec: {"operation": "other"}, "damaged.*other"),
        (lambda spec: {"arrays": [True] * 5}, "damaged.*4 arrays"),
        (lambda spec: {"spec": spec | {"stride": 9}}, "damaged.*stride"),
        (lambda spec: {"spec": spec | {"share": 0}}, "damaged.*no call has"),
        (lambda spec: {"spec": spec | {"op_a": 1}}, "ValueError"),
        (lambda spec: {"spec": spec | {"format": "mxfp4", "k": 72, "n": 72}}, "Error"),
    ],
)
def test_a_damaged_description_is_an_error(change, text, on_a_gpu):
    (call,) = STORED["product"]
    with on_a_gpu(), pytest.raises(Exception, match=f"cublas_grouped: .*{text}"):
        run_stored(*call, **change(call[0]["spec"]))


def test_too_little_scratch(on_a_gpu):
    """A long k is then not split, and what cannot do without says so."""
    less = [
        [*call[:2], re.sub(r"\d+xui8>$", "1024xui8>", call[2])]
        for call in (STORED["gradient"][0], STORED["layer"][0])
    ]
    with on_a_gpu():
        assert (np.asarray(run_stored(*less[0])[0]) == 700).all()
        with pytest.raises(Exception, match="bytes of scratch memory"):
            run_stored(*less[1])


def test_without_llvmlite_it_is_a_callback(monkeypatch):
    def lowered():
        function = jax.jit(lambda *x: cg.ragged_matmul(*x))
        return function.trace(*arguments("product")).lower(lowering_platforms=("cuda",)).as_text()

    assert xla_handler.TARGET in lowered()
    monkeypatch.setitem(sys.modules, "llvmlite", None)
    jax.clear_caches()
    assert xla_handler.TARGET not in lowered()
    with pytest.raises(cg.BackendError, match="Install llvmlite"):
        integrations.register_jax()
    jax.clear_caches()


@pytest.mark.gpu("hopper")
def test_explain_says_who_launches():
    x, w, sizes = map(jax.numpy.asarray, arguments("product"))
    assert "jit:     launched without Python" in repr(cg.explain(cg.ragged_matmul, x, w, sizes))
    assert "as cuBLAS runs it" in repr(cg.explain(cg.grouped_gemm, [x], [w[0]], backend="cublas"))


LOAD = """
import pickle, jax, pytest
from jax.experimental import serialize_executable
from jax_programs import arguments, assert_same, on_the_cpu
from cublas_grouped import integrations
exported, executable = pickle.load(open({path!r}, "rb"))
exported = jax.export.deserialize(exported)
with pytest.raises(Exception, match="cublas_grouped.integrations.register_jax"):
    exported.call(*arguments("gradient", 9))
integrations.register_jax()
for rows in 20, 2100:
    assert_same(exported.call(*arguments("gradient", rows)), on_the_cpu("gradient", rows))
loaded = serialize_executable.deserialize_and_load(*executable)
assert_same(loaded(*arguments("gradient")), on_the_cpu("gradient"))
"""


@pytest.mark.gpu("portable")
def test_a_new_process_loads_a_program(tmp_path):
    import pickle

    from jax.experimental import serialize_executable

    function, given = FUNCTIONS["gradient"], arguments("gradient")
    executable = serialize_executable.serialize(jax.jit(function).lower(*given).compile())
    stored = exported(function, *with_any_rows(given)).serialize(), executable
    (tmp_path / "programs").write_bytes(pickle.dumps(stored))
    processes.python(LOAD.format(path=str(tmp_path / "programs")))


CACHED = """
import jax
from jax_programs import FUNCTIONS, arguments
given, events = arguments("gradient"), []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
print(float(jax.jit(FUNCTIONS["gradient"])(*given)[1].sum()), events[:2])
"""


@pytest.mark.gpu("portable")
def test_a_new_process_hits_the_persistent_cache(tmp_path):
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    settings["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    first, second = (processes.python(CACHED, **settings) for _ in range(2))
    assert "cache_hits" not in first and "cache_hits" in second
    assert first.split()[0] == second.split()[0]
