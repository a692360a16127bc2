"""Every option of the routed calls through every route, cold and warm, against the definition."""

from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import fp8
import numpy as np
import pytest
from arrays import convert, to_numpy
from checker import BF16, F16, F32, F64, roundoff, wide
from experts import ACTIVATIONS, SWIGLU, error, exact_gradients, inputs, reference

import cublas_grouped as cg

pytestmark = [pytest.mark.gpu("portable"), pytest.mark.fakeable]

WEIGHTS = "w_in", "w_out"
BIASES = "bias_in", "bias_out"


class Call(NamedTuple):
    """Holds one call, with its arrays on the host, and knows its exact result and gradients."""

    function: object
    arrays: dict
    options: dict
    formats: dict  # of the weights that are to be quantized
    definition: object  # takes the arrays and dy, and returns the result and the gradients
    of_w_in: object = None  # as `function`, but it leaves `w_in` without its adapter

    def floats(self):
        """Returns the names of the arrays that have gradients."""
        names = (name for name, x in self.arrays.items() if x.dtype.kind not in "iu")
        return [name for name in names if name not in self.formats]

    def placed(self, library, on_gpu=True):
        given = {name: convert(x, library, on_gpu) for name, x in self.arrays.items()}
        return given | {name: cg.quantize(given[name], x) for name, x in self.formats.items()}

    def exact(self, dy):
        packed = self.placed("numpy", on_gpu=False)
        values = {name: packed[name].dequantize("float32") for name in self.formats}
        return self.definition(self.arrays | values, dy)


def layer(
    dtype=BF16, tokens=(9,), inner=64, biases=(), types=None, formats=None, experts=5, **options
):
    activation, first = options.get("activation", SWIGLU), options.get("first_expert", 0)
    arrays = inputs(dtype, tokens, 64, inner, gated=activation.gated)
    arrays = {name: x for name, x in arrays.items() if name in biases or name not in BIASES}
    arrays |= {name: arrays[name].astype(own) for name, own in (types or {}).items()}
    for name in {*WEIGHTS, *biases}:
        arrays[name] = arrays[name][np.arange(experts) % 5]
    arrays["expert_ids"] = arrays["expert_ids"] * (experts // 5) + first
    swapped = [x for x in WEIGHTS if options.get("trans_b") and x not in (formats or {})]

    def swap(arrays):
        return arrays | {name: arrays[name].swapaxes(1, 2).copy() for name in swapped}

    def definition(arrays, dy):
        plain = swap(arrays) | {"expert_ids": arrays["expert_ids"] - first}
        forward = fp8.layer if options.get("precision") == "fp8" else reference
        gradients = exact_gradients(plain, dy, activation)
        return swap(gradients) | {"y": forward(**plain, activation=activation)}

    options = {"precision": "highest"} | options
    return Call(cg.moe, swap(arrays), options, formats or {}, definition)


def gather(dtype=BF16, rows=9, width=72, has_bias=False, format=None, groups=5, **options):
    rng, alpha = np.random.default_rng(0), options.get("alpha", 1)
    shapes = {"a": (rows, width), "b": (groups, width, 72), "bias": (groups, 72)}
    arrays = {name: rng.normal(size=shape).astype(dtype) for name, shape in shapes.items()}
    arrays["ids"] = rng.integers(-1, groups + 1, rows)
    if not has_bias:
        del arrays["bias"]
    swap = partial(np.swapaxes, axis1=1, axis2=2) if options.get("trans_b") else np.asarray

    def definition(arrays, dy):
        a, b, ids = wide(arrays["a"]), swap(wide(arrays["b"])), arrays["ids"]
        bias = wide(arrays["bias"]) if has_bias else np.zeros((groups, 72))
        y, da, db, dbias = map(np.zeros_like, (dy, a, b, bias))
        for group in set(ids) & set(range(groups)):
            own = ids == group
            y[own], da[own] = alpha * a[own] @ b[group] + bias[group], alpha * dy[own] @ b[group].T
            db[group], dbias[group] = alpha * a[own].T @ dy[own], dy[own].sum(0)
        return {"y": y, "a": da, "b": swap(db), "bias": dbias}

    arrays["b"] = swap(arrays["b"]).copy()
    formats = {"b": format} if format else {}
    return Call(cg.gather_matmul, arrays, {"precision": "highest"} | options, formats, definition)


def adapted(make, ranks, dtype=None, **options):
    """Gives each of the weights that has one of the `ranks` an adapter, with a scale of 0.5."""
    call, rng, factors = make(**options), np.random.default_rng(1), {}
    swap = partial(np.swapaxes, axis1=1, axis2=2) if options.get("trans_b") else np.asarray
    dtype = dtype or call.arrays["x" if "x" in call.arrays else "a"].dtype

    def as_multiplied(name, x):
        return x if name in call.formats else swap(x)

    for name, rank in ranks.items():
        groups, k, n = as_multiplied(name, call.arrays[name]).shape
        size = wide(call.arrays[name]).std()
        a, b = rng.normal(size=(groups, k, rank)), rng.normal(size=(groups, rank, n))
        factors[f"{name}.a"] = swap(a * size).astype(dtype).copy()
        factors[f"{name}.b"] = swap(b / rank**0.5).astype(dtype).copy()

    def function(names=ranks, **given):
        for name in names:
            given[name] = cg.LoRA(given[name], given.pop(f"{name}.a"), given.pop(f"{name}.b"), 0.5)
        return call.function(**given)

    def definition(arrays, dy):
        merged = {name: x for name, x in arrays.items() if name not in factors}
        own = {name: [swap(wide(arrays[f"{name}.{x}"])) for x in "ab"] for name in ranks}
        for name, (a, b) in own.items():
            merged[name] = wide(to_numpy(merged[name])) + as_multiplied(name, a @ b / 2)
        results = call.definition(merged, dy)
        for name, (a, b) in own.items():
            dw = as_multiplied(name, results[name]) / 2
            results[f"{name}.a"] = swap(dw @ b.swapaxes(1, 2))
            results[f"{name}.b"] = swap(a.swapaxes(1, 2) @ dw)
        return results

    of_w_in, arrays = partial(function, [x for x in ranks if x != "w_in"]), call.arrays | factors
    return call._replace(function=function, arrays=arrays, definition=definition, of_w_in=of_w_in)


def apart(make, **options):
    """Parts `w_in` into its gate and its up. Any adapter on it becomes one on each."""
    call = make(**options)
    axis = 1 if options.get("trans_b") and "w_in" not in call.formats else 2
    axis_of_b = 1 if options.get("trans_b") else 2
    arrays, formats = dict(call.arrays), dict(call.formats)
    arrays["gate"], arrays["up"] = (x.copy() for x in np.split(arrays.pop("w_in"), 2, axis))
    if format := formats.pop("w_in", None):
        formats |= {"gate": format, "up": format}
    if is_adapted := "w_in.a" in arrays:
        arrays["b0"], arrays["b1"] = (
            x.copy() for x in np.split(arrays.pop("w_in.b"), 2, axis_of_b)
        )

    def function(gate, up, **given):
        if is_adapted:
            a = given.pop("w_in.a")
            gate, up = (cg.LoRA(x, a, given.pop(b), 0.5) for x, b in ((gate, "b0"), (up, "b1")))
        return (call.of_w_in or call.function)(w_in=(gate, up), **given)

    def definition(arrays, dy):
        whole = dict(arrays)
        whole["w_in"] = np.concatenate([whole.pop("gate"), whole.pop("up")], axis)
        if is_adapted:
            whole["w_in.b"] = np.concatenate([whole.pop("b0"), whole.pop("b1")], axis_of_b)
        results = call.definition(whole, dy)
        results["gate"], results["up"] = np.split(results["w_in"], 2, axis)
        if is_adapted:
            results["b0"], results["b1"] = np.split(results["w_in.b"], 2, axis_of_b)
        return results

    return call._replace(function=function, arrays=arrays, formats=formats, definition=definition)


def presorted(spelling="group_sizes", on_host=False, **options):
    """Gives each token one expert, in their order. The last rows have none, and with `offsets`
    nor have the first.
    """
    call = layer(**options)
    arrays, groups = dict(call.arrays), len(call.arrays["w_out"])
    ids = np.sort(arrays.pop("expert_ids")[:, 0].clip(-(spelling == "offsets"), groups))
    ids[-1], routing = groups, {"expert_weights": np.ones_like(arrays.pop("expert_weights")[:, :1])}
    offsets = np.searchsorted(ids, np.arange(groups + 1))
    sizes = {spelling: offsets if spelling == "offsets" else np.diff(offsets).astype(np.int32)}
    listed = {spelling: sizes[spelling].tolist()} if on_host else {}

    def function(x, **given):
        return cg.experts(x, **given, **listed)

    def definition(arrays, dy):
        own = {name: x for name, x in arrays.items() if name != spelling}
        return call.definition(own | routing | {"expert_ids": ids[:, None]}, dy)

    arrays |= {} if on_host else sizes
    return call._replace(function=function, arrays=arrays, definition=definition)


BOTH, INT4 = {"w_in": 16, "w_out": 8}, {"formats": dict.fromkeys(WEIGHTS, "int4")}
FP8 = {"formats": dict.fromkeys(WEIGHTS, "fp8_e4m3"), "precision": "fp8"}
CALLS = {
    "plain": layer,
    "first_expert": partial(layer, first_expert=2),
    "trans_b": partial(layer, trans_b=True),
    "biases": partial(layer, biases=BIASES),
    "float32 biases": partial(layer, biases=BIASES, types=dict.fromkeys(BIASES, F32)),
    "bias_out alone": partial(layer, biases=["bias_out"], trans_b=True),
    "float16": partial(layer, F16, biases=BIASES, types={"expert_weights": F32}),
    "float32": partial(layer, F32, biases=BIASES),
    "float64": partial(layer, F64, biases=BIASES, activation=ACTIVATIONS["gpt-oss"]),
    "float64 routing weights": partial(layer, types={"expert_weights": F64}),
    "two types": partial(layer, F32, types={"x": BF16, "w_out": F16}),
    "gpt-oss": partial(layer, activation=ACTIVATIONS["gpt-oss"], biases=BIASES),
    "no gate": partial(layer, activation=ACTIVATIONS["gelu"]),
    "an odd width": partial(layer, inner=7, biases=BIASES),
    "two axes of tokens": partial(layer, tokens=(3, 2)),
    "one token": partial(layer, tokens=(1,)),
    "many slots": partial(layer, tokens=(700,), trans_b=True, biases=BIASES),
    "many experts": partial(layer, inner=8, experts=1030),
    "many experts and slots": partial(layer, tokens=(700,), inner=8, experts=1030),
    "mxfp4": partial(layer, formats=dict.fromkeys(WEIGHTS, "mxfp4")),
    "quantized w_out": partial(layer, formats={"w_out": "nvfp4"}, biases=BIASES),
    "fp8": partial(layer, **FP8),
    "fp8 with first_expert": partial(layer, **FP8, first_expert=2, biases=BIASES),
    "portable": partial(layer, backend="portable"),
    "cublas": partial(layer, backend="cublas", biases=BIASES),
    "lora": partial(adapted, layer, BOTH),
    "lora in float32": partial(adapted, layer, BOTH, F32, trans_b=True, biases=BIASES),
    "lora of odd ranks": partial(adapted, partial(layer, F16), {"w_in": 1, "w_out": 19}),
    "lora on w_in alone": partial(adapted, layer, {"w_in": 40}, activation=ACTIVATIONS["gpt-oss"]),
    "lora on w_out alone": partial(adapted, partial(layer, F32), {"w_out": 3}, inner=7),
    "lora on int4": partial(adapted, layer, BOTH, F32, **INT4, trans_b=True),
    "lora in float32 on w_out": partial(adapted, partial(layer, F16), {"w_out": 8}, F32),
    "lora on fp8": partial(adapted, layer, BOTH, **FP8),
    "lora on portable": partial(adapted, layer, BOTH, **INT4, backend="portable"),
    "lora with many slots": partial(adapted, layer, BOTH, tokens=(700,), trans_b=True, inner=136),
    "lora on int4 with many slots": partial(adapted, layer, BOTH, F32, tokens=(700,), **INT4),
    "lora with many empty experts": partial(adapted, layer, BOTH, experts=40),
    "apart": partial(apart, layer, biases=BIASES),
    "apart with many slots": partial(apart, layer, tokens=(700,), trans_b=True),
    "apart in float32": partial(apart, partial(layer, F32), biases=BIASES, trans_b=True),
    "apart at a width of 24": partial(apart, layer, inner=24),
    "apart at an odd width": partial(apart, partial(layer, F16), inner=7, biases=BIASES),
    "apart on portable": partial(apart, layer, backend="portable", trans_b=True),
    "apart on cublas": partial(apart, layer, backend="cublas", biases=BIASES),
    "apart in nvfp4": partial(apart, layer, formats=dict.fromkeys(WEIGHTS, "nvfp4")),
    "apart in int4 on portable": partial(apart, layer, **INT4, backend="portable"),
    "apart in int4 at a width of 32": partial(apart, layer, **INT4, inner=32),
    "apart in fp8": partial(apart, layer, **FP8, inner=128),
    "apart with lora": partial(apart, partial(adapted, layer, BOTH, F32), trans_b=True),
    "apart with lora on int4": partial(apart, partial(adapted, layer, BOTH), **INT4),
    "sorted": presorted,
    "sorted by offsets": partial(presorted, "offsets", biases=BIASES, trans_b=True),
    "sorted by a list": partial(presorted, on_host=True, dtype=F16, biases=BIASES),
    "sorted with float32 biases": partial(
        presorted, biases=BIASES, types=dict.fromkeys(BIASES, F32)
    ),
    "sorted in float64": partial(presorted, "offsets", True, dtype=F64, inner=7),
    "sorted among many experts": partial(presorted, tokens=(2100,), inner=8, experts=1030),
    "sorted in fp8": partial(presorted, **FP8),
    "sorted with lora": partial(adapted, presorted, BOTH, F32, **INT4),
    "sorted and apart": partial(apart, presorted, trans_b=True),
    "sorted and apart with many rows": partial(
        apart, partial(adapted, presorted, BOTH), tokens=(2100,)
    ),
    "gather with lora": partial(adapted, gather, {"b": 5}, F32, has_bias=True, trans_b=True),
    "gather quantized with lora": partial(adapted, gather, {"b": 8}, format="nvfp4", alpha=0.5),
    "gather": gather,
    "gather with a bias": partial(gather, has_bias=True, alpha=0.5, trans_b=True),
    "gather in float32": partial(gather, F32, 2100, 24, has_bias=True),
    "gather many rows": partial(gather, rows=2100),
    "gather many groups": partial(gather, F32, 2100, 2, groups=1030),
    "gather quantized": partial(gather, format="mxfp4"),
}
CAST_BY_THE_LIBRARY = "two types", "lora of odd ranks", "lora on w_out alone", "gather with lora"
JOINED_BY_THE_LIBRARY = (
    "apart with lora",
    "apart with lora on int4",
    "sorted and apart with many rows",
)
CAST_BY_THE_LIBRARY += JOINED_BY_THE_LIBRARY
MAIN_CALLS = (
    "plain",
    "first_expert",
    "biases",
    "fp8 with first_expert",
    "gather with a bias",
    "lora",
    "sorted and apart",
)


# ---- The routes. Each returns a function from the arrays and dy to the result and its gradients.


def without_gradients(library, call):
    return lambda arrays, dy: {"y": call.function(**arrays.placed(library), **call.options)}


def in_pytorch(wrap, call):
    """`wrap` takes a function of tensors, and returns what runs in its place."""
    torch = pytest.importorskip("torch")
    function = wrap(lambda given: call.function(**given, **call.options))

    def step(arrays, dy):
        given = arrays.placed("torch")
        leaves = {name: given[name].requires_grad_() for name in call.floats()}
        y = function(given)
        gradients = torch.autograd.grad(y, list(leaves.values()), torch.from_numpy(dy).to(y))
        return {"y": y.detach(), **dict(zip(leaves, gradients, strict=True))}

    return step


def accumulating(wrap, call):
    """Has two backward passes add the gradients of the dense weights to tensors of ones."""
    torch = pytest.importorskip("torch")
    stacks = [name for name in ("w_in", "gate", "up", "w_out") if name in call.arrays]
    function = wrap(
        lambda given, sums: call.function(**given, **call.options, accumulate_into=sums)
    )

    def step(arrays, dy):
        given = arrays.placed("torch")
        leaves = {name: given[name].requires_grad_() for name in call.floats()}
        sums = {x: torch.ones_like(given[x], dtype=torch.float32) for x in stacks if x in leaves}
        for _ in range(2):
            y = function(given, tuple(map(sums.get, stacks)))
            y.backward(torch.from_numpy(dy).to(y))
        assert all(given[name].grad is None for name in sums)
        gradients = {name: x.grad / 2 for name, x in leaves.items() if name not in sums}
        return {"y": y.detach(), **gradients, **{name: (x - 1) / 2 for name, x in sums.items()}}

    return step


def compiled(backend, function, **options):
    torch = pytest.importorskip("torch")
    torch.compiler.reset()
    is_whole = torch.__version__ >= "2.11"
    return torch.compile(function, fullgraph=is_whole, backend=backend, **options)


def selectively_checkpointed(function):
    from torch.utils import checkpoint

    contexts = partial(checkpoint.create_selective_checkpoint_contexts, [])
    return partial(checkpoint.checkpoint, function, use_reentrant=False, context_fn=contexts)


def in_a_cuda_graph(call):
    """The first run captures a step. Each run copies its arrays in and replays that."""
    torch, captured = pytest.importorskip("torch"), {}

    def step():
        y = call.function(**captured["given"], **call.options)
        leaves = {name: captured["given"][name] for name in call.floats()}
        gradients = torch.autograd.grad(y, list(leaves.values()), captured["dy"].to(y.dtype))
        return {"y": y.detach(), **dict(zip(leaves, gradients, strict=True))}

    def replay(arrays, dy):
        given = arrays.placed("torch")
        if not captured:
            captured.update(given=given, dy=torch.from_numpy(dy).cuda())
            for name in call.floats():
                given[name].requires_grad_()
            torch.cuda.synchronize()
            # A thread of JAX's polls its streams, which would spoil a capture that bound them all.
            graph = torch.cuda.CUDAGraph()
            capture = torch.cuda.graph(graph, capture_error_mode="thread_local")
            with capture, torch.autograd.set_multithreading_enabled(False):
                captured.update(graph=graph, results=step())
        for name in given.keys() - call.formats.keys():
            captured["given"][name].detach().copy_(given[name])
        captured["graph"].replay()
        return captured["results"]

    return replay


def in_jax(is_faked, call):
    jax = pytest.importorskip("jax")
    pytest.importorskip("llvmlite")

    @jax.jit
    def program(given, dy):
        floats = {name: given[name] for name in call.floats()}
        y, pullback = jax.vjp(lambda own: call.function(**given | own, **call.options), floats)
        return {"y": y, **pullback(dy.astype(y.dtype))[0]}

    def step(arrays, dy):
        with jax.enable_x64(any(x.dtype == F64 for x in call.arrays.values())):
            return jax.device_get(program(arrays.placed("jax", not is_faked), dy))

    return step


ROUTES = {
    "cupy": partial(without_gradients, "numpy"),
    "inference": partial(without_gradients, "torch"),
    "eager": partial(in_pytorch, lambda function: function),
    "checkpointed": partial(in_pytorch, selectively_checkpointed),
    "compiled": partial(in_pytorch, partial(compiled, "aot_eager")),
    "dynamic": partial(in_pytorch, partial(compiled, "aot_eager", dynamic=True)),
    "inductor": partial(in_pytorch, partial(compiled, "inductor")),
    "accumulating": partial(accumulating, lambda function: function),
    "accumulating compiled": partial(accumulating, partial(compiled, "aot_eager")),
    "graph": in_a_cuda_graph,
    "jitted": in_jax,
}


def marks_of(route, name):
    """Those that need a compiler are slow, so most are left to `--exhaustive` or to a GPU."""
    if route == "cupy" and name in CAST_BY_THE_LIBRARY:  # CuPy's own functions need a real GPU
        return [pytest.mark.fakeable(False)]
    if route.endswith(("compiled", "dynamic")) and name in JOINED_BY_THE_LIBRARY:
        return [pytest.mark.fakeable(False)]  # the compiler knows that those are on the host
    if route in ("inductor", "graph"):
        return [pytest.mark.fakeable(False), *[pytest.mark.exhaustive] * (route == "inductor")]
    is_slow = (route in ("compiled", "jitted") or "many" in name) and name not in MAIN_CALLS
    is_slow |= route in ("dynamic", "accumulating compiled")
    return [pytest.mark.fakeable(exhaustive=is_slow), pytest.mark.pytorch]


def is_possible(route, name, is_faked):
    """cuBLAS may have to read sizes back, and under JAX it needs a callback with a real stream."""
    return not name.endswith("cublas") or not (route == "graph" or (route == "jitted" and is_faked))


@pytest.mark.parametrize(
    ("route", "name"),
    [
        pytest.param(route, name, marks=marks_of(route, name))
        for route in ROUTES
        for name in CALLS
        if not (route.startswith("accumulating") and name.startswith("gather"))
    ],
)
def test_every_option_through_every_route(route, name, fake, no_plans):
    if not is_possible(route, name, bool(fake)):
        pytest.skip("cuBLAS cannot run there")
    call, context = CALLS[name](), nullcontext()
    run = ROUTES[route](bool(fake), call) if route == "jitted" else ROUTES[route](call)
    if route == "jitted" and fake:
        from fake_gpu.xla import through_the_handler

        context = through_the_handler()

    # The warm call has other tokens at other addresses, so that nothing of the cold one will do.
    tokens = {x: call.arrays[x][::-1].copy() for x in ("x", "a") if x in call.arrays}
    with context:
        for arrays in call, call._replace(arrays=call.arrays | tokens):
            check(run, arrays)


def check(run, call):
    """Runs the call, and holds its result and each gradient to the rounding of its arrays."""
    rows = call.arrays["x" if "x" in call.arrays else "a"]
    shape = rows.shape if "x" in call.arrays else (len(rows), 72)
    dy = wide(np.cos(np.arange(np.prod(shape))).reshape(shape).astype(BF16))
    got, exact = run(call, dy), call.exact(dy)
    rounding = max(roundoff(call.arrays[name].dtype) for name in call.floats())
    for name, values in got.items():
        bound = max(4 * rounding, 1e-8 if rounding < roundoff(F32) else 1e-6)
        if values.dtype != got["y"].dtype and str(values.dtype).endswith("float32"):
            bound = max(bound, 1e-6)  # a sum in float32
        if call.options["precision"] == "fp8":  # whose gradients pass straight through the rounding
            bound = 0.02 if name == "y" and "w_in.a" not in call.arrays else 0.1
        assert error(to_numpy(values, F64), exact[name]) < bound, name


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("name", ["plain", "fp8"])
def test_a_warm_call_follows_first_expert(name, library, no_plans):
    """The calls differ in nothing else, so any of them could be taken for a repeat of another."""
    for first in 0, 2, 1, 2, 0:
        call = CALLS[name](first_expert=first)
        check(without_gradients(library, call), call)
