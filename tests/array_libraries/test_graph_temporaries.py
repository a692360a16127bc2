"""What CuPy allocates for a captured call stays the graph's, and never becomes the user's."""

import gc

import numpy as np
import pytest
from checker import F16, F32
from experts import inputs

import cublas_grouped as cg
from cublas_grouped import compat

pytestmark = pytest.mark.gpu("portable")
cupy = pytest.importorskip("cupy")


def layer(**changes):
    given = {name: cupy.asarray(x) for name, x in inputs(F16, (64,), 64, 32, top_k=4).items()}
    given |= {name: given[name][:, :2].copy() for name in ("expert_ids", "expert_weights")}
    for name, change in changes.items():
        given[name] = change(given.get(name))
    return lambda: cg.moe(**given)


def strided(x):
    return cupy.repeat(x, 2, axis=-1)[..., ::2]


def picked(change_rows=cupy.copy, change_ids=cupy.copy):
    a, b = change_rows(cupy.ones((64, 32), F16)), cupy.ones((3, 32, 16), F16)
    ids = change_ids(cupy.arange(64) % 3)
    return lambda: cg.gather_matmul(a, b, ids)


def drop_in():
    x, w, sizes = cupy.ones((64, 32), F32), cupy.ones((2, 32, 16), F32), cupy.asarray([30, 34])
    return lambda: compat.ragged_dot(x, w, sizes, preferred_element_type=F16)


def packed():
    matrices = [cupy.ones((16, 16), F32)[:, ::2].T, cupy.ones((8, 16), F32)]
    return lambda: cg.Blocks.pack(matrices).buffer


CALLS = {
    "strided ids": lambda: layer(expert_ids=strided),
    "ids on the host": lambda: layer(expert_ids=cupy.asnumpy),
    "strided weights": lambda: layer(expert_weights=strided),
    "strided tokens": lambda: layer(x=strided),
    "promoted tokens": lambda: layer(w_in=lambda w: w.astype(F32), bias_in=lambda _: None),
    "a function": lambda: layer(activation=lambda _: lambda h: (h[:, :32] + 1) * h[:, 32:]),
    "gather strided rows": lambda: picked(change_rows=strided),
    "gather ids on the host": lambda: picked(change_ids=cupy.asnumpy),
    "a drop-in that casts": drop_in,
    "packed blocks": packed,
}


@pytest.mark.parametrize("name", CALLS)
def test_a_replay_leaves_later_arrays_alone(name):
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(pool.malloc):
        expected = (call := CALLS[name]())().get()
        stream.begin_capture()
        try:
            result = call()
        finally:
            graph = stream.end_capture()
        gc.collect()
        others = [cupy.zeros(512, "uint8") for _ in range(pool.free_bytes() // 512)]
        result.fill(0)
        graph.launch()
        assert not any(other.get().any() for other in others)
        np.testing.assert_array_equal(result.get(), expected)
