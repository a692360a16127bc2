"""`Blocks` with `ld`, as the tiles of one matrix."""

import pickle
from itertools import pairwise, product

import checker
import numpy as np
import pytest
from arrays import convert, to_numpy
from checker import BF16, C128, F32
from harness import fetch, integers, sample

import cublas_grouped as cg

pytestmark = pytest.mark.fakeable

ROWS, COLUMNS = [0, 3, 3, 4, 21], [0, 1, 9, 14]  # where tiles begin and end
SHAPE = ROWS[-1], COLUMNS[-1]
TILES = [
    (slice(*down), slice(*across)) for down, across in product(pairwise(ROWS), pairwise(COLUMNS))
]


def tiles_of(buffer, transposed=False):
    """Returns the `TILES` of a matrix of `SHAPE`, which the buffer holds by rows or by columns."""
    shapes = [(down.stop - down.start, across.stop - across.start) for down, across in TILES]
    steps = (1, SHAPE[0]) if transposed else (SHAPE[1], 1)
    offsets = [np.dot((down.start, across.start), steps) for down, across in TILES]
    return cg.Blocks(buffer, shapes, offsets, transposed=transposed, ld=max(steps))


@pytest.mark.fakeable(False)
@pytest.mark.parametrize("library", ["cupy", "torch", "jax"])
@pytest.mark.parametrize("transposed", [False, True])
def test_its_members_are_the_tiles(library, transposed, on_gpu):
    (matrix,) = integers([SHAPE], BF16)
    buffer = convert(matrix.ravel("F" if transposed else "C"), library, on_gpu)
    tiles = tiles_of(buffer, transposed)
    for i, (tile, place) in enumerate(zip(tiles, TILES, strict=True)):
        for same in tile, tiles[i], tiles[[0, i]][1], tiles[i:][0], tiles.mT[i].T:
            checker.assert_exact(to_numpy(same).astype(BF16), matrix[place])


def test_each_block_may_have_its_own():
    buffer, ld = np.arange(13.0), np.array([4, 3])
    blocks = cg.Blocks(buffer, [(2, 3), (2, 2)], ld=ld)
    ld[:] = 99
    assert blocks.offsets.tolist() == [0, 8] and blocks[::-1].ld.tolist() == [3, 4]
    for same in blocks, pickle.loads(pickle.dumps(blocks)):
        assert [x.tolist() for x in same] == [[[0, 1, 2], [4, 5, 6]], [[8, 9], [11, 12]]]
    blocks[1][:] = -1
    assert buffer[7:].tolist() == [7, -1, -1, 10, -1, -1]
    assert cg.Blocks(buffer, [(2, 2)]).ld is None and len(cg.Blocks(buffer, [], ld=3)) == 0


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ld": 2}, ValueError, "Block 1 has an ld of 2, .* from 3, the length of its rows"),
        ({"ld": [2, 1], "transposed": True}, ValueError, "Block 1 .* length of its columns"),
        ({"ld": -4}, ValueError, "Block 0 has an ld of -4"),
        ({"ld": 2**31}, ValueError, "Block 0 has an ld"),
        ({"ld": 10**30}, ValueError, "Block 0 has an ld"),
        ({"ld": [2, 6]}, ValueError, "Block 1 spans 9 elements from offset 4"),
        ({"ld": [4]}, ValueError, r"ld has shape \(1,\), but there are 2 shapes"),
        ({"ld": 4.0}, TypeError, "ld has type float64"),
    ],
    ids=str,
)
def test_a_bad_ld(options, error, message):
    with pytest.raises(error, match=message):
        cg.Blocks(np.ones(12), [(2, 2), (2, 3)], **options)


@pytest.mark.parametrize("dtype", [F32, C128], ids=str)
@pytest.mark.parametrize("layout", ["plain", "reversed"])
@pytest.mark.parametrize("transposed", [False, True])
def test_tiles_as_operands(general_runner, dtype, layout, transposed):
    (matrix,) = integers([SHAPE], dtype)
    buffer = general_runner.put(matrix.ravel("F" if transposed else "C"), layout)
    tiles = tiles_of(buffer, transposed)
    got = general_runner.grouped(tiles, tiles.mT)
    assert got.ld is None
    for y, tile, place in zip(got, tiles, TILES, strict=True):
        checker.assert_exact(fetch(y), matrix[place] @ matrix[place].T)
        assert tile.shape == matrix[place].shape


@pytest.mark.parametrize("function", [cg.grouped_gemm, cg.plan])
def test_a_tiled_product_writes_its_tiles_alone(general_runner, function):
    a, b, old = integers([(SHAPE[0], 5), (5, SHAPE[1]), SHAPE])
    target = general_runner.place(old.ravel())
    out, left, right = tiles_of(target.array)[::2], general_runner.put(a), general_runner.put(b)
    lefts, rights = [left[down] for down, _ in TILES], [right[:, across] for _, across in TILES]
    made = general_runner.grouped(lefts[::2], rights[::2], out=out, beta=1, function=function)
    assert (made.run() if function is cg.plan else made) is out
    for place in TILES[::2]:
        old[place] += (a @ b)[place]
    checker.assert_exact(target.result(), old.ravel())


def test_tiles_that_overlap_cannot_be_out():
    out = cg.Blocks(np.zeros(16), [(2, 2)] * 2, [0, 5], ld=4)
    with pytest.raises(ValueError, match=r"out\[1\] overlaps out\[0\]"):
        cg.grouped_gemm(np.ones((2, 2, 2)), np.ones((2, 2)), out=out)


def sum_of_squared_grams(tiles, **options):
    return (cg.grouped_gemm(tiles, tiles.mT, **options).buffer ** 2).sum()


@pytest.mark.fakeable(False)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("alpha", [1, [1, -1] * (len(TILES) // 2)], ids=["at once", "one by one"])
def test_gradients_in_pytorch(device, transposed, alpha):
    torch = pytest.importorskip("torch")
    values = sample(np.random.default_rng(0), np.prod(SHAPE), checker.F64)
    buffer = torch.from_numpy(values).to(device).requires_grad_()
    matrix = buffer.view(SHAPE[::-1]).T if transposed else buffer.view(SHAPE)
    dense = sum(((matrix[place] @ matrix[place].T) ** 2).sum() for place in TILES)
    ours = sum_of_squared_grams(tiles_of(buffer, transposed), alpha=alpha)
    torch.testing.assert_close(*(torch.autograd.grad(y, buffer) for y in (ours, dense)))


@pytest.mark.slow
def test_gradients_in_jax():
    jax = pytest.importorskip("jax")

    def dense(buffer):
        matrix = buffer.reshape(SHAPE)
        return sum(((matrix[place] @ matrix[place].T) ** 2).sum() for place in TILES)

    (buffer,) = integers([np.prod(SHAPE)])
    got = jax.jit(jax.grad(lambda buffer: sum_of_squared_grams(tiles_of(buffer))))(buffer)
    assert got.tolist() == jax.grad(dense)(buffer).tolist()
