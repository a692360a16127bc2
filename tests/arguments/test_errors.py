"""Each bad call blames the right argument, and writes nothing."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import cublas_grouped as cg


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def stretched(*shape):
    return np.broadcast_to(np.float32(1), shape)


def offsets(*values):
    return {"group_sizes": None, "offsets": values}


SHARED = ones(8, 16)

RAGGED = [
    ({"a": [[1.0]]}, TypeError, "a is of type list"),
    ({"b": None}, TypeError, "b is of type NoneType"),
    ({"a": ones(16)}, ValueError, r"a has shape \(16,\)"),
    ({"b": ones(1, 2, 16, 4)}, ValueError, r"b has shape \(1, 2, 16, 4\)"),
    ({"b": ones(2, 4, 16)}, ValueError, "b has 4 rows but a has 16 columns.*trans_b=True"),
    ({"a": ones(8, 16, dtype="int8")}, TypeError, "a has type int8.*Cast it to float32"),
    (
        {"b": ones(2, 16, 4, dtype="complex64")},
        TypeError,
        "out is float32, but the result of compl",
    ),
    ({"b": ones(2, 16, 4, dtype="clongdouble")}, TypeError, "b has type complex.*to complex128"),
    ({"a": ones(8, 16, dtype=">f4")}, TypeError, "a has type byte-swapped float32"),
    ({"a": np.ma.masked_all((8, 16), "float32")}, TypeError, "a is a masked array"),
    ({"a": stretched(2**31, 16)}, ValueError, r"a has shape .* below 2\^31"),
    ({"b": stretched(2**20 + 1, 16, 4)}, ValueError, "b has 1048577 groups"),
    ({"group_sizes": None}, TypeError, "neither"),
    ({"offsets": [0, 3, 8]}, TypeError, "both"),
    ({"group_sizes": [8]}, ValueError, r"group_sizes has shape \(1,\), but b has 2 groups"),
    ({"group_sizes": ones(2, 1, dtype="int32")}, ValueError, r"group_sizes has shape \(2, 1\)"),
    ({"group_sizes": [3, 5.0]}, TypeError, r"group_sizes\[1\] is 5.0"),
    ({"group_sizes": ones(2)}, TypeError, "group_sizes has type float32"),
    ({"group_sizes": ones(2, dtype="bool")}, TypeError, "group_sizes has type bool"),
    ({"group_sizes": 8}, TypeError, "group_sizes is of type int"),
    ({"group_sizes": [3, -1]}, ValueError, r"group_sizes\[1\] is -1"),
    ({"group_sizes": [2**70, 0]}, ValueError, r"group_sizes\[0\]"),
    ({"group_sizes": np.array([5, 7], "int8")}, ValueError, "add up to 12, but a has only 8"),
    (offsets(0, 8), ValueError, r"offsets has shape \(2,\).*\(3,\)"),
    (offsets(0, 5, 3), ValueError, r"offsets\[2\] is 3 after 5"),
    (offsets(0, 5, 9), ValueError, r"offsets\[2\] is 9"),
    ({"out": None, "beta": 1}, ValueError, "beta is 1.0, so there must be an out"),
    ({"out": ones(8, 5)}, ValueError, r"out has shape \(8, 5\)"),
    ({"out": ones(8, 4, dtype="float64")}, TypeError, "out is float64"),
    ({"out": stretched(8, 4)}, ValueError, "out is a read-only"),
    ({"out": as_strided(ones(99), (8, 4), (0, 4))}, ValueError, "out .* share memory"),
    ({"out": as_strided(ones(99), (8, 4), (12, 4))}, ValueError, "out .* share memory"),
    ({"out": as_strided(ones(99), (8, 4), (16, 2))}, ValueError, "out .* share memory"),
    ({"a": SHARED, "out": SHARED[:, 12:]}, ValueError, "out overlaps a"),
    ({"bias": SHARED[6:, :4], "out": SHARED[:, :4]}, ValueError, "out overlaps bias"),
    ({"bias": ones(4)}, ValueError, r"bias has shape \(4,\) but must have shape \(2, 4\)"),
    ({"bias": ones(2, 4, dtype="float16")}, TypeError, "bias has type float16.*to float32"),
    ({"group_sizes": range(2**70)}, ValueError, "group_sizes has too many entries"),
    ({"group_sizes": range(2**40)}, ValueError, "group_sizes has too many"),
    ({"alpha": 10**400}, ValueError, "alpha is too large"),
    ({"beta": -(10**400)}, ValueError, "beta is too large"),
    ({"alpha": 1j}, TypeError, "alpha is of type complex"),
    ({"alpha": "2"}, TypeError, "alpha is of type str"),
    ({"alpha": 1e39}, ValueError, "alpha is 1e\\+39"),
    ({"beta": ones(2)}, TypeError, "beta is of type ndarray"),
    ({"trans_a": "X"}, ValueError, "trans_a is 'X'"),
    ({"trans_b": None}, ValueError, "trans_b is None"),
    ({"out_dtype": "float16"}, TypeError, "out_dtype is float16, but the result of float32"),
    ({"out_dtype": "text"}, TypeError, "out_dtype is 'text'"),
    ({"precision": "high"}, ValueError, "precision is 'high'"),
    ({"backend": "cuda"}, ValueError, "backend is 'cuda'"),
    ({"backend": ["cpu"]}, ValueError, r"backend is \['cpu'\]"),
    ({"backend": "hopper"}, cg.BackendError, "hopper: the arrays are on the host"),
]

K = {"b": ones(16, 4), "out": ones(2, 8, 4)}
COLUMNS = {"a": ones(2, 8, 16), "b": ones(16, 4), "group_sizes": [1, 3]}
BATCH = {"a": ones(2, 8, 16), "group_sizes": None, "out": ones(2, 8, 4)}
RAGGED += [
    (K | {"group_sizes": None}, TypeError, "but neither"),
    (K | {"group_sizes": [9, 8]}, ValueError, "add up to 17, but b has only 16 rows"),
    (K | offsets(), ValueError, r"offsets has shape \(0,\), but G groups need shape \(G \+ 1,\)"),
    (
        K | {"group_sizes": np.zeros(2**20 + 1, "int8")},
        ValueError,
        "group_sizes has 1048577 groups",
    ),
    (K | {"b": ones(15, 4)}, ValueError, "b has 15 rows but a has 16 columns"),
    (K | {"out": ones(8, 4)}, ValueError, r"the result has shape \(2, 8, 4\)"),
    (
        K | {"out": as_strided(ones(99), (2, 8, 4), (16, 16, 4))},
        ValueError,
        "elements share memory",
    ),
    (COLUMNS | {"group_sizes": [1, 4]}, ValueError, "but b has only 4 columns"),
    (COLUMNS | {"group_sizes": [4]}, ValueError, "but a has 2 groups"),
    (COLUMNS | {"bias": ones(2, 4)}, ValueError, r"must have shape \(2, 8\)"),
    (BATCH | {"group_sizes": [4, 4]}, ValueError, "group_sizes was given, but a and b both"),
    (BATCH | {"a": ones(3, 8, 16)}, ValueError, "b has 2 groups but a has 3"),
]

LISTS = [
    ({"A_list": 3}, TypeError, "A_list is of type int"),
    ({"A_list": ones(1, 1, 1, 1)}, ValueError, "A_list is one array of shape"),
    ({"B_list": [ones(3, 4)]}, ValueError, "B_list has 1 entries but A_list has 2"),
    ({"A_list": [ones(2, 3), None]}, TypeError, r"A_list\[1\] is of type NoneType"),
    ({"B_list": [ones(3, 4), ones(1, 3, 4)]}, ValueError, r"B_list\[1\] has shape \(1, 3"),
    ({"B_list": [ones(3, 4), ones(4, 3)]}, ValueError, r"B_list\[1\] has 4 rows but A_list\[1\]"),
    ({"A_list": [ones(2, 3)] * (2**20 + 1)}, ValueError, "the limit is 2"),
    ({"out": [ones(2, 4), ones(4, 2)]}, ValueError, r"out\[1\] has shape \(4, 2\)"),
    ({"out": [SHARED[:2, :4], SHARED[1:3, 3:7]]}, ValueError, r"out\[1\] overlaps out\[0\]"),
    ({"out": [SHARED[:2, :4]] * 2}, ValueError, r"out\[1\] overlaps out\[0\]"),
    (
        {"A_list": [ones(2, 3), SHARED[:2, :3]], "out": [SHARED[1:3, :4], ones(2, 4)]},
        ValueError,
        r"out\[0\] overlaps A_list\[1\]",
    ),
    ({"bias": [None, ones(3)]}, ValueError, r"bias\[1\] has shape \(3,\)"),
    ({"alpha": range(2**70)}, ValueError, "alpha has too many entries"),
    ({"B_list": range(2**70)}, ValueError, "B_list has too many entries"),
    ({"alpha": [1, 10**400]}, ValueError, r"alpha\[1\] is too large"),
    ({"alpha": [1, 2, 3]}, ValueError, "alpha has 3 entries"),
    ({"beta": [0, None]}, TypeError, r"beta\[1\] is of type NoneType"),
    ({"trans_b": [False, "X"]}, ValueError, r"trans_b\[1\] is 'X'"),
    ({"alpha": [1, 2j]}, TypeError, r"alpha\[1\] is of type complex, but must be a real"),
    ({"beta": np.array([0, 1e39])}, ValueError, r"beta\[1\] is 1e\+39"),
    ({"alpha": 1e39}, ValueError, r"alpha is 1e\+39"),
    ({"out": None, "beta": [0, 1]}, ValueError, r"beta\[1\] is 1.0, so there must be an out"),
    ({"B_list": [ones(3, 4), ones(3, 4, dtype="int8")]}, TypeError, r"B_list\[1\] has type int8"),
    ({"B_list": [ones(3, 4), ones(3, 4, dtype="float64")]}, TypeError, r"out\[1\] is float32"),
    ({"bias": [ones(4), ones(4, dtype="float16")]}, TypeError, r"bias\[1\] has type float16"),
    ({"bias": [None, ones(1, 4)]}, ValueError, r"bias\[1\] has shape \(1, 4\), but must be a vec"),
    ({"A_list": [ones(2, 3), stretched(2**31, 3)]}, ValueError, r"A_list\[1\] .* below 2\^31"),
    ({"out": [ones(2, 4), stretched(2, 4)]}, ValueError, r"out\[1\] is a read-only"),
    ({"out": [ones(2, 4), as_strided(ones(9), (2, 4), (8, 4))]}, ValueError, r"out\[1\] .* share"),
    ({"out": [SHARED[:2, :4]] * 2, "beta": [1, 0]}, ValueError, "overlaps .* with beta=1"),
    ({"out": [SHARED[:2, :4]] * 2, "beta": 2}, ValueError, r"out\[1\] overlaps out\[0\]"),
    ({"out": [SHARED[:2, :4], SHARED[:4, :2].T], "beta": 1}, ValueError, r"out\[1\] overlaps"),
    ({"bias": [None, SHARED[1, :4]], "out": [SHARED[:2, :4], ones(2, 4)]}, ValueError, r"bias\[1"),
    ({"backend": "cublas"}, cg.BackendError, "cublas: the arrays are on the host"),
]


def assert_refused(function, arguments, error, message):
    outs = [] if arguments["out"] is None else list(arguments["out"])
    before = [out.tobytes() for out in outs]
    with pytest.raises(error, match=message):
        function(**arguments)
    with pytest.raises(error, match=message):
        cg.explain(function, **arguments)
    assert [out.tobytes() for out in outs] == before


@pytest.mark.parametrize(("changes", "error", "message"), RAGGED, ids=[row[2] for row in RAGGED])
def test_ragged_matmul(changes, error, message):
    good = {"a": ones(8, 16), "b": ones(2, 16, 4), "group_sizes": [3, 5], "out": ones(8, 4)}
    assert_refused(cg.ragged_matmul, good | changes, error, message)


@pytest.mark.parametrize("function", [cg.grouped_gemm, cg.plan])
@pytest.mark.parametrize(("changes", "error", "message"), LISTS, ids=[row[2] for row in LISTS])
def test_lists(changes, error, message, function):
    good = {"A_list": [ones(2, 3)] * 2, "B_list": [ones(3, 4)] * 2, "out": list(ones(2, 2, 4))}
    cg.grouped_gemm(**good)  # which is remembered, and must not let the bad call through
    assert_refused(function, good | changes, error, message)


def test_out_dtype_must_match_out():
    a, b = ones(8, 16, dtype="float16"), ones(1, 16, 4, dtype="float16")
    with pytest.raises(TypeError, match="out_dtype is float16 but out is float32"):
        cg.ragged_matmul(a, b, [8], out=ones(8, 4), out_dtype=np.float16)


def test_interleaved_arrays_do_not_overlap():
    memory = ones(4, 8)
    cg.ragged_matmul(memory[:, ::2], ones(1, 4, 4), [4], out=memory[:, 1::2])
    assert memory[0].tolist() == [1, 4] * 4


@pytest.mark.gpu
def test_devices_must_agree_and_the_context_survives():
    import cupy

    a, b = cupy.asarray(ones(8, 16)), cupy.asarray(ones(2, 16, 4))
    with pytest.raises(ValueError, match="b is on the host but the first operand is on GPU"):
        cg.ragged_matmul(a, b.get(), [3, 5])
    with pytest.raises(ValueError, match="group_sizes is on GPU"):
        cg.ragged_matmul(a.get(), b.get(), cupy.asarray([3, 5]))
    with pytest.raises(ValueError, match=r"B_list\[1\] is on the host but the first operand is on"):
        cg.grouped_gemm([a, a], [b[0], b[1].get()])
    with pytest.raises(cg.BackendError, match="cpu: the arrays are on a GPU"):
        cg.ragged_matmul(a, b, [3, 5], backend="cpu")
    assert (cg.ragged_matmul(a, b, [3, 5]).get() == 16).all()
