"""`moe` and `Activation`: values, types and arguments, in every array library."""

import dataclasses
import pickle

import numpy as np
import pytest
from arrays import Foreign, convert, to_numpy
from checker import BF16, F16, F32, F64, roundoff
from experts import ACTIVATIONS, error, inputs, reference

import cublas_grouped as cg
from cublas_grouped._arrays.namespaces import namespace_of
from cublas_grouped._backends.cublas import releases
from cublas_grouped._cuda.device import probe


@pytest.fixture
def moe(library, on_gpu):
    def call(arrays, **options):
        given = {name: convert(x, library, on_gpu) for name, x in arrays.items()}
        y = cg.moe(**given, precision="highest", **options)
        assert type(y) is type(given["x"])
        return to_numpy(y)

    return call


@pytest.mark.fakeable
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(moe, name):
    activation = ACTIVATIONS[name]
    arrays = inputs(gated=activation.gated)
    exact = reference(**arrays, activation=activation)
    assert error(moe(arrays, activation=activation), exact) < 1e-6


@pytest.mark.parametrize(
    ("name", "same"),
    [("swiglu", "gated-silu"), ("geglu", "gated-gelu"), ("reglu", "gated-relu"), ("gelu", "gelu")],
)
def test_names_of_activations(name, same):
    arrays = inputs(gated=name != same)
    exact = reference(**arrays, activation=ACTIVATIONS[same])
    assert error(cg.moe(**arrays, activation=name), exact) < 1e-6


def test_each_backend(runner):
    arrays = inputs(BF16, (300,), 128, 64)
    given = {name: convert(x, "numpy", runner.backend != "cpu") for name, x in arrays.items()}
    assert cg.explain(cg.moe, **given, backend=runner.backend).backend == runner.backend
    y = cg.moe(**given, backend=runner.backend)
    assert y.dtype == BF16 and error(to_numpy(y), reference(**arrays)) < 0.004


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_16_bits_are_rounded_three_times(moe, dtype):
    """The activation, each slot's product and the sum. To round `h` too gives 1.05."""
    arrays = inputs(dtype, (200,), 256, 128, top_k=8, biases=False)
    assert error(moe(arrays), reference(**arrays)) < 0.76 * roundoff(dtype)


def ones(dtype, weights):
    """Each slot adds its weight."""
    unit, ids = np.ones((1, 1, 1), dtype), np.zeros((1, len(weights)), int)
    return {"x": unit[0], "w_in": unit, "w_out": unit, "expert_ids": ids} | {
        "expert_weights": weights[None]
    }


def test_the_sum_is_rounded_once(moe):
    assert moe(ones(BF16, np.array([256, 1, 1, 1, 1], BF16)), activation="identity") == 260


def test_routing_weights_are_not_narrowed(moe, library):
    assert moe(ones(BF16, np.array([1 + 2**-20, -1], F32)), activation="identity") == 2**-20
    if library != "jax":
        assert moe(ones(F32, np.array([1 + 2**-40, -1])), activation="identity") == 2**-40


def test_a_float32_bias_is_not_narrowed(moe):
    for name in "bias_in", "bias_out":
        arrays = ones(BF16, np.ones(1, BF16)) | {name: np.array([[2**-20 - 1]], F32)}
        for activation in "identity", lambda h: h:
            assert moe(arrays, activation=activation) == 2**-20


@pytest.mark.parametrize(
    ("types", "result"),
    [((BF16, BF16, F32), F32), ((F16, BF16, F16), F32), ((F32, F64, F16), F64), ((F16,) * 3, F16)],
    ids=str,
)
def test_types_promote(types, result):
    arrays = inputs()
    for name, dtype in zip(("x", "w_in", "w_out"), types, strict=True):
        arrays[name] = arrays[name].astype(dtype)
    y = cg.moe(**arrays)
    assert y.dtype == result and error(y, reference(**arrays)) < 4 * roundoff(result)


@pytest.mark.parametrize(
    "shape",
    [
        {"tokens": ()},
        {"tokens": (2, 3, 2)},
        {"tokens": (0,)},
        {"tokens": (3, 0)},
        {"top_k": 0},
        {"top_k": 1},
        {"hidden": 0},
        {"inner": 0},
        {"hidden": 7, "inner": 3},
    ],
    ids=str,
)
def test_shapes(moe, shape):
    arrays = inputs(**shape)
    assert error(moe(arrays), reference(**arrays)) < 1e-6


def test_no_experts(moe):
    arrays = inputs()
    arrays |= {name: x[:0] for name, x in arrays.items() if name.startswith(("w_", "bias"))}
    assert not moe(arrays).any()


@pytest.mark.fakeable
def test_padding_adds_nothing_and_nan_stays_in_its_token(moe):
    arrays = inputs()
    exact, ids = reference(**arrays), arrays["expert_ids"]
    ids[0], exact[0], ids[1, 0] = -1, 0, 0
    arrays["expert_weights"][(ids < 0) | (ids > 4)] = np.nan
    arrays["x"][:2] = arrays["w_in"][2] = arrays["w_out"][2] = arrays["bias_out"][2] = np.nan
    y = moe(arrays)
    assert np.isnan(y[1]).all() and error(np.delete(y, 1, 0), np.delete(exact, 1, 0)) < 1e-6


def test_a_function_may_give_nan_for_padding(moe):
    arrays = inputs(gated=False)
    exact = reference(**arrays, activation=ACTIVATIONS["identity"])
    assert error(moe(arrays, activation=lambda h: h * h / h), exact) < 1e-6


def test_a_function_gets_rows_of_the_operands_type():
    seen = []
    cg.moe(**inputs(BF16), activation=lambda h: seen.append(h) or h[:, :8].astype(F64))
    assert [(h.shape, h.dtype) for h in seen] == [((33, 16), BF16)]


@pytest.mark.parametrize("first", [2, np.uint8(2), np.array(2)], ids=repr)
def test_ranks_add_up(moe, first):
    arrays = inputs()
    own = {name: x for name, x in arrays.items() if name.startswith(("w_", "bias"))}
    low = moe(arrays | {name: x[:2] for name, x in own.items()})
    high = moe(arrays | {name: x[2:] for name, x in own.items()}, first_expert=first)
    assert error(low + high, reference(**arrays)) < 1e-6


def test_narrow_ids_do_not_wrap_around_first_expert(moe):
    arrays = inputs()
    arrays["expert_ids"] = np.full((11, 3), 44, np.uint8)
    assert not moe(arrays, first_expert=300).any()


@pytest.mark.fakeable
def test_weights_as_linear_stores_them_and_quantized(library, on_gpu):
    arrays = inputs(BF16, hidden=64, inner=32)
    given = {name: convert(x, library, on_gpu) for name, x in arrays.items()}
    stored = {name: given[name].swapaxes(1, 2) for name in ("w_in", "w_out")}
    assert error(to_numpy(cg.moe(**given | stored, trans_b=True)), reference(**arrays)) < 0.004
    for names in ["w_in"], ["w_out"], ["w_in", "w_out"]:
        packed = {name: cg.quantize(given[name], "mxfp4") for name in names}
        exact = reference(**arrays | {k: to_numpy(v.dequantize()) for k, v in packed.items()})
        y = cg.moe(**given | stored | packed, trans_b=True)
        assert y.dtype == given["x"].dtype and error(to_numpy(y), exact) < 0.004


def test_views_give_a_contiguous_result_and_stay_as_they_were():
    arrays = inputs(tokens=(3, 4))
    views = {name: np.asfortranarray(x[::-1])[::-1] for name, x in arrays.items()}
    for view in views.values():
        view.flags.writeable = False
    y = cg.moe(**views)
    assert y.flags.c_contiguous and error(y, reference(**arrays)) < 1e-6


@pytest.mark.parametrize("other", ["numpy", "torch", "jax", "foreign"])
def test_libraries_mix(library, other, on_gpu):
    arrays = inputs(BF16 if other != "foreign" else F16)
    if other != "jax":  # which would narrow it
        arrays["expert_ids"][0, 0] = 2**32 + 1
    given = {name: convert(x, other, on_gpu) for name, x in arrays.items()}
    x = convert(arrays["x"], library, on_gpu)
    y = cg.moe(**given | {"x": x})
    assert type(y) is type(x) and error(to_numpy(y), reference(**arrays)) < 0.004


def test_an_unknown_library_leads():
    arrays = inputs()
    y = cg.moe(**{name: Foreign(x) for name, x in arrays.items()})
    assert type(y) is np.ndarray and error(y, reference(**arrays)) < 1e-6


def changed(name, change):
    return lambda arrays: {name: change(arrays[name])}


@pytest.mark.parametrize(
    ("change", "kind", "text"),
    [
        (changed("x", lambda x: x[:, 1:]), ValueError, "w_in has 16 rows but x has 15"),
        (changed("x", lambda x: x[0, 0, ...]), ValueError, "x has no axes"),
        (changed("x", lambda x: x[1:]), ValueError, r"expert_ids has shape \(11, 3\) and x"),
        (changed("x", lambda x: x + 1j), TypeError, "x has type complex64"),
        (changed("x", np.ma.masked_invalid), TypeError, "x is a masked array"),
        (changed("x", np.ndarray.tolist), TypeError, "x is of type list"),
        (changed("w_in", lambda w: None), TypeError, "w_in is of type NoneType"),
        (changed("w_in", lambda w: w[0]), ValueError, "w_in has shape .* 3 axes"),
        (changed("w_in", lambda w: w[..., :8]), ValueError, "gated activation needs twice"),
        (changed("w_in", lambda w: w.astype("int8")), TypeError, "w_in has type int8"),
        (changed("w_out", lambda w: w[1:]), ValueError, "w_out has 4 experts"),
        (changed("w_out", lambda w: w.swapaxes(1, 2)), ValueError, "w_out has 8 col.*trans_b"),
        (changed("bias_in", lambda b: b[0]), ValueError, "bias_in has shape"),
        (changed("bias_out", lambda b: b[:, 1:]), ValueError, "bias_out has shape"),
        (changed("bias_out", lambda b: b.astype(F64)), TypeError, "bias_out has type float64"),
        (changed("expert_ids", lambda i: i > 0), TypeError, "expert_ids has type bool"),
        (changed("expert_ids", lambda i: i * 1.0), TypeError, "expert_ids has type float64"),
        (changed("expert_weights", lambda w: w[:, :1]), ValueError, "expert_weights has shape"),
        (changed("expert_weights", lambda w: w * 1j), TypeError, "expert_weights has type comp"),
        (changed("expert_weights", lambda w: w.astype(int)), TypeError, "expert_weights has type"),
        (lambda _: {"activation": "silu_glu"}, ValueError, "the names are"),
        (lambda _: {"activation": None}, TypeError, "activation is None"),
        (lambda _: {"activation": cg.Activation}, TypeError, "activation is <class"),
        (lambda _: {"activation": "relu"}, ValueError, "w_in has 16 columns"),
        (lambda _: {"first_expert": -1}, ValueError, "first_expert is -1"),
        (lambda _: {"first_expert": 2**64}, ValueError, "first_expert is 1844"),
        (lambda _: {"first_expert": 1.0}, TypeError, "first_expert is 1.0"),
        (lambda _: {"first_expert": np.ones(2, int)}, ValueError, "first_expert has shape"),
        (lambda _: {"trans_b": "X"}, ValueError, "trans_b is 'X'"),
        (lambda _: {"precision": "high"}, ValueError, "precision is 'high'"),
        (lambda _: {"backend": "hopper"}, cg.BackendError, "the arrays are on the host"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_and_that_explain_raises_them_too(change, kind, text):
    arrays = inputs()
    arrays |= change(arrays)
    with pytest.raises(kind, match=text):
        cg.moe(**arrays)
    with pytest.raises(kind, match=text):
        cg.explain(cg.moe, **arrays)


@pytest.mark.parametrize(
    ("function", "kind"), [(lambda h: h, ValueError), (lambda h: None, TypeError)]
)
def test_a_function_that_gives_something_else(function, kind):
    with pytest.raises(kind, match="What activation returned"):
        cg.moe(**inputs(), activation=function)


def test_explain_says_that_a_function_is_unfused():
    assert "unfused" in repr(cg.explain(cg.moe, **inputs(), activation=lambda h: 1 / 0))
    assert "function" not in repr(cg.explain(cg.moe, **inputs()))


@pytest.mark.gpu("hopper")
@pytest.mark.fakeable
def test_explain_on_a_gpu():
    arrays = inputs(BF16, (4096,), 256, 128)
    given = {name: convert(x, "numpy", True) for name, x in arrays.items()}
    how = cg.explain(cg.moe, **given)
    assert (how.backend, how.syncs, len(how.copies)) == ("hopper", False, 1)
    by_cublas = cg.explain(cg.moe, **given, backend="cublas")
    assert by_cublas.syncs == (releases.grouped_gemm_refusal(probe(0)) is not None)
    assert "cuBLAS:  w_out: " in repr(by_cublas)
    assert not cg.explain(cg.moe, **given | {"expert_ids": arrays["expert_ids"]}).syncs
    packed = {"w_out": cg.quantize(given["w_out"], "mxfp4")}
    assert len(cg.explain(cg.moe, **given | packed).copies) == 1
    assert len(cg.explain(cg.moe, **given | packed, backend="portable").copies) == 1
    assert "w_out is" in cg.explain(cg.moe, **given | packed, backend="cublas").copies[2]
    with pytest.raises(ValueError, match="expert_weights is on the host"):
        cg.moe(**given | {"expert_weights": arrays["expert_weights"]})


def test_an_activation_is_a_value():
    first = cg.Activation(gated=np.True_, alpha=np.float32(2), limit=7, shift=1)
    same = cg.Activation("silu", True, False, 2.0, 7.0, False, 1.0)
    assert repr(first) == repr(same) and {first, same, pickle.loads(pickle.dumps(first))} == {same}
    assert b"_core" not in pickle.dumps(first)
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.limit = 1.0


@pytest.mark.parametrize(
    ("fields", "kind", "text"),
    [
        ({"function": "swiglu"}, ValueError, "function is 'swiglu'"),
        ({"function": "gelu", "alpha": 2}, ValueError, "alpha has no effect"),
        ({"gated": False, "interleaved": True}, ValueError, "interleaved has no effect"),
        ({"gated": False, "limit": 1}, ValueError, "limit has no effect"),
        ({"gated": False, "shift": 1}, ValueError, "shift has no effect"),
        ({"limit_after": True}, ValueError, "limit_after has no effect"),
        ({"limit": 0}, ValueError, "limit is 0"),
        ({"limit": np.inf}, ValueError, "limit is inf"),
        ({"shift": np.nan}, ValueError, "shift is nan"),
        ({"alpha": 10**400}, ValueError, "alpha is 1000"),
        ({"alpha": "2"}, TypeError, "alpha is of type str"),
        ({"gated": "no"}, TypeError, "gated is 'no'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_fields_that_are_refused(fields, kind, text):
    with pytest.raises(kind, match=text):
        cg.Activation(**fields)


@pytest.mark.parametrize(("source", "target"), [("torch", "jax"), ("jax", "torch")])
def test_how_gpu_arrays_change_library_also_works_on_the_cpu(source, target):
    values = inputs(BF16)["expert_weights"]
    array, first = convert(values, source, False)[::2, 1:], convert(values, target, False)
    array = array.requires_grad_() if source == "torch" else array
    copy = namespace_of(first).from_dlpack(namespace_of(array).dense_copy(array))
    assert type(copy) is type(first) and (to_numpy(copy) == values[::2, 1:]).all()
