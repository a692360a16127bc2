"""Real layers at every size, repeated back to back. Run it with `pytest --require-gpu --sweep`.

Small layers leave most of a GPU idle, so a race between a kernel's warps may show only here.
"""

import faulthandler
from functools import lru_cache
from itertools import combinations

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from sweep import cases, checks, inputs, reference  # noqa: E402
from sweep.inputs import Setting  # noqa: E402

import cublas_grouped as cg  # noqa: E402
from cublas_grouped._quant.formats import BLOCKS  # noqa: E402

pytestmark = [pytest.mark.sweep, pytest.mark.gpu("portable")]

GRADIENTS = "x", "gates", "w_in", "w_out"
SUBSETS = [subset for count in (1, 2, 3) for subset in combinations(GRADIENTS, count)]
SETTINGS = {
    **{format: Setting(format=format) for format in BLOCKS},
    "fp8_arithmetic": Setting(format="fp8_e4m3", precision="fp8"),
    "fp8_rows_on_mxfp4": Setting(format="mxfp4", precision="fp8"),
    "float16": Setting(torch.float16),
    "biases": Setting(has_biases=True),
    "lora": Setting(rank=16, has_float32_factors=True),
    "lora_of_rank_5_on_int4": Setting(format="int4", rank=5),
    "apart": Setting(is_apart=True),
    "sorted_apart_int4": Setting(format="int4", is_apart=True, is_sorted=True),
    "sorted_with_biases": Setting(is_sorted=True, has_biases=True),
    "accumulating": Setting(accumulates=True),
    "portable": Setting(backend="portable"),
    "portable_nvfp4": Setting(format="nvfp4", backend="portable"),
    "cublas": Setting(backend="cublas"),
}
LAYERS_FOR_SETTINGS = cases.LAYERS[0], cases.NARROW, cases.UNEVEN
RAGGED_FORMS = "rows", "transposed_weights", "ragged_k", "ragged_n"


@pytest.fixture(autouse=True)
def watchdog():
    checks.watch(checks.SECONDS_TO_BUILD)
    yield
    faulthandler.cancel_dump_traceback_later()


# ---- Whole layers


def differentiable(setting):
    if setting.format or setting.rank:
        return GRADIENTS[:2] + ("a_in", "b_in", "a_out", "b_out") * bool(setting.rank)
    return GRADIENTS + ("bias_in", "bias_out") * setting.has_biases


@lru_cache(1)
def dense_experts(layer, setting):
    experts = inputs.experts(layer, setting)
    if setting.format:
        return experts._replace(w_in=experts.w_in.dequantize(), w_out=experts.w_out.dequantize())
    return experts


@lru_cache(1)
def exact_layer(case, setting, has_gradients):
    batch, wanted = inputs.batch(case, setting.dtype, 0), differentiable(setting) * has_gradients
    return reference.layer(batch, dense_experts(case.layer, setting), wanted, setting.precision)


def sorted_layer(x, w_in, w_out, ids, gates, **options):
    """Does what `cg.moe` does, around `cg.experts`."""
    order, sizes = (
        ids.flatten().argsort(stable=True),
        ids.flatten().bincount(minlength=w_out.shape[0]),
    )
    rows = x.float()[:, None].expand(-1, ids.shape[1], -1).flatten(0, 1)[order].to(x.dtype)
    results = cg.experts(rows, w_in, w_out, sizes, **options)[order.argsort()]
    return (results.view(*ids.shape, -1) * gates[..., None]).sum(1).to(x.dtype)


def check_layer(case, setting, *subsets):
    """Checks the result, with each subset of the gradients."""
    experts = inputs.experts(case.layer, setting)._asdict()
    batches = [inputs.batch(case, setting.dtype, seed) for seed in (0, 1)]
    tolerance = 0.04 if setting.precision else 0.002 if setting.dtype is torch.float16 else 0.01

    for wanted in subsets:

        def step(batch, wanted=wanted):
            arrays = batch._asdict() | experts
            leaves = {name: arrays[name].detach().requires_grad_() for name in wanted}
            x, ids, gates, dy, w_in, w_out, bias_in, bias_out, *factors = (arrays | leaves).values()
            if setting.rank:
                w_in, w_out = cg.LoRA(w_in, *factors[:2]), cg.LoRA(w_out, *factors[2:])
            options = {"precision": setting.precision, "backend": setting.backend}
            options |= {"bias_in": bias_in, "bias_out": bias_out}
            sums = {}
            if setting.accumulates:
                sums = {x: torch.ones_like(arrays[x], dtype=torch.float32) for x in GRADIENTS[2:]}
                options["accumulate_into"] = tuple(sums.values())
            if setting.is_apart:
                w_in = inputs.halves(case.layer, setting) if setting.format else w_in.chunk(2, 2)
            y = (sorted_layer if setting.is_sorted else cg.moe)(
                x, w_in, w_out, ids, gates, **options
            )
            own = {name: x for name, x in leaves.items() if name not in sums}
            gradients = torch.autograd.grad(y, list(own.values()), dy) if wanted else ()
            added = {name: x.sub_(1) for name, x in sums.items() if name in wanted}
            return {"y": y.detach(), **dict(zip(own, gradients, strict=True)), **added}

        for name, got in checks.repeated(step, batches).items():
            checks.assert_close(
                got, exact_layer(case, setting, any(subsets))[name], name, tolerance
            )


@pytest.mark.parametrize(
    "case", [case for layer in cases.LAYERS for case in cases.with_every_routing(layer)], ids=str
)
def test_forward_and_step(case):
    check_layer(case, Setting(), (), GRADIENTS)


@pytest.mark.parametrize(
    ("case", "wanted"),
    [
        pytest.param(case, wanted, id=f"{case}-{'+'.join(wanted)}")
        for turn, layer in enumerate(cases.LAYERS)
        for case in cases.with_routings_in_turn(layer, layer.main_token_counts(), turn - 1)
        for wanted in SUBSETS
    ],
)
def test_some_gradients(case, wanted):
    check_layer(case, Setting(), wanted)


@pytest.mark.parametrize(
    ("setting", "case"),
    [
        pytest.param(setting, case, id=f"{name}-{case}")
        for turn, (name, setting) in enumerate(SETTINGS.items())
        for layer in LAYERS_FOR_SETTINGS
        for case in cases.with_routings_in_turn(layer, layer.token_counts(), turn)
    ],
)
def test_formats_and_options(setting, case):
    has_step = case.tokens in case.layer.main_token_counts()
    check_layer(case, setting, (), *[differentiable(setting)] * has_step)


# ---- Single products, of integers that make them exact


@pytest.mark.parametrize(
    "case", [case for layer in cases.LAYERS for case in cases.with_every_routing(layer)], ids=str
)
def test_gather_matmul(case):
    w, shape = inputs.integer_weights(case.layer), (case.tokens, case.layer.hidden)
    batches = [
        (inputs.small_integers(seed, *shape), inputs.expert_ids(case, seed)[:, 0].contiguous())
        for seed in (0, 1)
    ]
    got = checks.repeated(lambda batch: {"y": cg.gather_matmul(batch[0], w, batch[1])}, batches)
    x, ids = batches[0]
    assert torch.equal(got["y"], reference.gathered_product(x, w, ids))


@pytest.mark.parametrize(
    ("form", "case"),
    [
        pytest.param(form, case, id=f"{form}-{case}")
        for layer in cases.LAYERS
        for turn, form in enumerate(RAGGED_FORMS)
        for case in cases.with_routings_in_turn(layer, layer.token_counts(), turn)
    ],
)
def test_ragged_matmul(form, case):
    w = inputs.integer_weights(case.layer)
    w = w.mT if form == "transposed_weights" else w
    (groups, k, n), slots = w.shape, case.tokens * case.layer.top_k

    def batch(seed):
        sizes = torch.bincount(inputs.expert_ids(case, seed).flatten(), minlength=groups)
        dy = inputs.small_integers(seed + 3, slots, n) if form == "ragged_k" else None
        return inputs.small_integers(seed, slots, k), dy, sizes

    def product(batch):
        x, dy, sizes = batch
        a, b = {"ragged_k": (x.T, dy), "ragged_n": (w.mT, x.T)}.get(form, (x, w))
        return {"y": cg.ragged_matmul(a, b, sizes)}

    batches = [batch(0), batch(1)]
    got, (x, dy, sizes) = checks.repeated(product, batches)["y"], batches[0]
    if form == "ragged_k":
        assert torch.equal(got, reference.weight_gradient(x, dy, sizes))
    else:
        exact = reference.gathered_product(x, w, torch.repeat_interleave(sizes))
        assert torch.equal(got.T if form == "ragged_n" else got, exact)


# ---- Lists

LISTS = [(3000, 8), (20_000, 8), (600, 40), (4000, 40), (40, 300), (300, 300), (12, 1400)]


@pytest.mark.parametrize(("count", "largest"), LISTS)
@pytest.mark.parametrize("links", [1, 5, 1000])
@pytest.mark.parametrize("has_vectors", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_blocks_and_their_sums(count, largest, links, has_vectors, dtype):
    """A call and a plan, on each kernel of lists. Sizes in bfloat16 are those that TMA can read."""
    rng, step = np.random.default_rng(count), 8 if dtype == "bfloat16" else 1
    m, n, k = rng.integers(1, largest // step + 1, (3, count)) * step
    targets = rng.permutation(count) // links
    m, n = m[targets], np.ones_like(n) if has_vectors else n[targets]
    shapes = np.stack([m, k], 1), np.stack([k, n], 1)

    def batch(seed):
        values = (
            inputs.small_integers(seed + i, int(x.prod(1).sum())) for i, x in enumerate(shapes)
        )
        return [
            cg.Blocks(x.to(getattr(torch, dtype)), y) for x, y in zip(values, shapes, strict=True)
        ]

    def products(batch):
        called = cg.grouped_gemm(*batch, sum_into=targets)
        return {"call": called.buffer, "plan": plan.run(batch[0].buffer, batch[1].buffer).buffer}

    batches = [batch(0), batch(2)]
    plan = cg.plan(*batches[0], sum_into=targets)
    got, own = checks.repeated(products, batches), plan.run()
    assert torch.equal(got["call"], own.buffer) and torch.equal(got["plan"], own.buffer)
    for j in rng.integers(0, len(own), 4):
        a, b = (side[(targets == j).nonzero()[0]] for side in batches[0])
        exact = torch.cat(list(a), 1).double() @ torch.cat(list(b)).double()
        assert torch.equal(own[j], exact.to(own.dtype))
