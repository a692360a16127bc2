"""Real layers at every size, repeated back to back. Run it with `pytest --require-gpu --sweep`.

Small layers leave most of a GPU idle, so a race between a kernel's warps may show only here.
"""

import faulthandler
from functools import lru_cache
from itertools import combinations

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
    "float16": Setting(torch.float16),
    "biases": Setting(has_biases=True),
    "portable": Setting(backend="portable"),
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
    if setting.format:
        return GRADIENTS[:2]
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


def check_layer(case, setting, *subsets):
    """Checks the result, with each subset of the gradients."""
    experts = inputs.experts(case.layer, setting)._asdict()
    batches = [inputs.batch(case, setting.dtype, seed) for seed in (0, 1)]
    tolerance = 0.04 if setting.precision else 0.002 if setting.dtype is torch.float16 else 0.01

    for wanted in subsets:

        def step(batch, wanted=wanted):
            arrays = batch._asdict() | experts
            leaves = {name: arrays[name].detach().requires_grad_() for name in wanted}
            x, ids, gates, dy, w_in, w_out, bias_in, bias_out = (arrays | leaves).values()
            options = {"precision": setting.precision, "backend": setting.backend}
            y = cg.moe(x, w_in, w_out, ids, gates, bias_in=bias_in, bias_out=bias_out, **options)
            gradients = torch.autograd.grad(y, list(leaves.values()), dy) if wanted else ()
            return {"y": y.detach(), **dict(zip(wanted, gradients, strict=True))}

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
