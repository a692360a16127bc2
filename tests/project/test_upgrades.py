"""What users stored with earlier commits opens, by the changelog's own code where it needs any.

Each sample was written by the commit in its name, or by 296675f, and must never be written again.
"""

import inspect
import pickle
import re
import shutil
from functools import partial

import numpy as np
import pytest
from arrays import convert, to_numpy
from checker import BF16
from experts import error
from processes import ROOT

import cublas_grouped as cg
from cublas_grouped import compat, integrations

CHANGELOG = (ROOT / "CHANGELOG.md").read_text()


def from_the_changelog(name):
    snippets = re.findall("```python\n(.*?)```", CHANGELOG, re.DOTALL)
    (snippet,) = (text for text in snippets if f"def {name}(" in text)
    exec(snippet, names := {})
    return names[name]


def same(first, second):
    return np.array_equal(to_numpy(first), to_numpy(second))


def test_the_changelog_starts_with_this_version():
    assert re.search("^## (.*)", CHANGELOG, re.MULTILINE)[1] == cg.__version__


# ---- Pickles


def public_callables():
    for module in cg, compat, integrations:
        for value in map(partial(getattr, module), module.__all__):
            yield value
            names = vars(value) if isinstance(value, type) else ()
            members = (getattr(value, name) for name in names if name[0] != "_")
            yield from filter(inspect.isroutine, members)


@pytest.mark.parametrize("value", [*public_callables()], ids=lambda value: value.__qualname__)
def test_public_names_are_pickled_as_such(value):
    stored = pickle.dumps(value)
    assert pickle.loads(stored) == value and b"._" not in stored


def test_public_objects_are_pickled_under_public_names():
    x = np.ones((2, 4), "float32")
    values = cg.Activation(), cg.Blocks.pack([x]), cg.quantize_rows(x), cg.BackendError("reason")
    for value in *values, cg.quantize(x[None], "int4"):
        stored = pickle.dumps(value)
        assert type(pickle.loads(stored)) is type(value) and b"cublas_grouped._" not in stored


@pytest.mark.parametrize("commit", ["296675f", "3b0bc7b"])
def test_a_module_that_holds_our_functions(commit, tmp_path):
    torch = pytest.importorskip("torch")
    from_the_changelog("upgrade")(ROOT / f"tests/module_{commit}.pt", new := tmp_path / "new.pt")
    module = torch.load(new, weights_only=False)
    assert b"cublas_grouped._" not in new.read_bytes()
    assert module.multiply is cg.ragged_matmul
    functions = cg.grouped_gemm, cg.plan, cg.quantize, cg.explain, cg.QuantizedWeights.dequantize
    assert module.others == list(functions)
    assert module.weight.flatten().tolist() == list(range(24))
    assert module.frozen.dequantize().equal(torch.full((2, 3, 4), 7.0))


# ---- The first leaf of FP8 weights in JAX


@pytest.fixture
def first_leaf():
    """The memory of FP8 weights as commit 296675f laid it out, and their values."""
    with np.load(ROOT / "tests/fp8_leaf_v1.npz") as stored:
        return stored["leaf"], stored["values"]


@pytest.mark.parametrize("units", [*range(1, 9), 255, 256, 257, 448])
def test_a_new_leaf_never_has_the_length_of_a_first_one(units):
    """Which is all that tells them apart, and from which the changelog finds the old length."""
    weights = cg.quantize(np.ones((1, 64 * units, 64), BF16), "fp8_e4m3")
    assert 0 < weights.nbytes - 4112 * units < 4112


def test_the_first_leaf_is_converted(device, first_leaf):
    jax, (leaf, values) = pytest.importorskip("jax"), first_leaf
    put = partial(convert, library="jax", on_gpu=device == "cuda")
    (new_leaf,), tree = jax.tree.flatten(cg.quantize(put(values), "fp8_e4m3"))
    weights, x = tree.unflatten([put(leaf)]), put(np.eye(136, dtype=BF16))
    assert jax.tree.leaves(weights)[0].shape == new_leaf.shape
    assert same(weights.dequantize(), values)
    assert same(pickle.loads(pickle.dumps(weights)).dequantize(), values)
    assert same(cg.QuantizedWeights.concatenate([weights] * 2).dequantize()[..., 8:], values)
    assert same(cg.ragged_matmul(x, weights, [0, 136]), values[1].astype(BF16))
    in_fp8 = cg.ragged_matmul(x, weights, [0, 136], precision="fp8")
    assert error(to_numpy(in_fp8), values[1]) < 0.003


@pytest.mark.parametrize("is_abstract", [False, True])
def test_a_checkpoint_of_orbax(device, is_abstract, tmp_path):
    jax, orbax = pytest.importorskip("jax"), pytest.importorskip("orbax.checkpoint")
    shutil.unpack_archive(ROOT / "tests/orbax_296675f.zip", tmp_path)
    ones = convert(np.ones((2, 136, 72), "float32"), "jax", device == "cuda")
    target = {"fp8": cg.quantize(ones, "fp8_e4m3"), "mxfp4": cg.quantize(ones, "mxfp4")}
    target["layers"] = jax.tree.map(lambda x: jax.numpy.stack([x, x]), target["fp8"])
    target |= {"values": ones, "values_of_mxfp4": ones}
    if is_abstract:
        target = jax.tree.map(orbax.utils.to_shape_dtype_struct, target)

    with orbax.StandardCheckpointer() as checkpointer:
        old = checkpointer.restore(tmp_path / "checkpoint", from_the_changelog("as_stored")(target))
        checkpointer.save(tmp_path / "again", old)
        checkpointer.wait_until_finished()
        for tree in old, checkpointer.restore(tmp_path / "again", target):
            assert np.asarray(tree["values"]).std() > 0.5
            assert same(tree["fp8"].dequantize(), tree["values"])
            assert same(jax.tree.map(lambda x: x[1], tree["layers"]).dequantize(), tree["values"])
            assert same(tree["mxfp4"].dequantize(), tree["values_of_mxfp4"])


def test_a_program_that_was_traced_with_the_first_leaf_says_what_to_do(first_leaf):
    torch = pytest.importorskip("torch")
    cg.grouped_gemm([x := torch.ones(1, 1, requires_grad=True)], [x])  # which defines the operators
    arrays = np.eye(136, dtype=BF16), first_leaf[0], np.array([0, 136])
    x, memory, sizes = (convert(each, "torch", False) for each in arrays)
    settings = "a b out bias group_sizes", 0, 0, 0, 1.0, None, None, "auto", False, 1, 1, False, -1
    with pytest.raises(ValueError, match="export the program again"):
        torch.ops.cublas_grouped.ragged_matmul(
            x, memory, None, sizes, None, *settings, "fp8_e4m3", 136, 8
        )
