"""The kernel's own tile scheduler, built for the CPU, has to cover the output exactly once."""

import shutil
import subprocess
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest

import cublas_grouped

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """Gives the path of the program for a form."""
    kernels = Path(cublas_grouped.__file__).parent / "_kernels"
    source = Path(__file__).with_name("scheduler_on_cpu.cpp")

    @cache
    def build(form, nested=False, few=False):
        path = tmp_path_factory.mktemp("scheduler") / form
        options = "-std=c++17", "-O1", f"-I{kernels}", f"-DFORM={form}", f"-DNESTED={int(nested)}"
        subprocess.run(
            ["g++", *options, f"-DFEW_GROUPS={int(few)}", source, "-o", path], check=True
        )
        return path

    return build


def schedule(
    path,
    entries,
    length,
    are_offsets=False,
    workers=6,
    row_step=16,
    piece=2**31,
    heavy_share=0.5,
    layout=None,
):
    """The tiles for 600 columns, and for 300 rows or a k of 40 where those are not ragged."""
    tiling = 256, 3, row_step, piece, 300, 600, 40, 256, int(workers * heavy_share)
    flag, count = int(are_offsets), len(entries)
    sizes = length, *(layout or (count - flag, count, flag, flag, 0, 1, 1, 0, 0, 0)), *entries
    text = " ".join(map(str, [workers, *tiling, *sizes]))
    output = subprocess.run([path], input=text, capture_output=True, text=True, check=True)
    *tiles, counters = [list(map(int, line.split())) for line in output.stdout.splitlines()]
    assert counters == [0, 0, 0]
    return tiles


def assert_covered(program, entries, length, are_offsets=False, **options):
    tile_columns, groups = 256, len(entries) - are_offsets
    tiles = schedule(program("RaggedRows"), entries, length, are_offsets, **options)
    held = np.clip(entries, 0, length).astype(int)
    bounds = (
        np.maximum.accumulate(held) if are_offsets else np.minimum(np.cumsum([0, *held]), length)
    )
    owners = np.full(length, -1)
    owners[bounds[0] : bounds[-1]] = np.repeat(np.arange(groups), np.diff(bounds))
    visits = np.zeros((length, 3), int)
    for group, row, rows, column, *rest in tiles:
        assert rest == [0, 40 * (group >= 0), -1]
        assert 0 < rows <= 256 and row + rows <= length and column % tile_columns == 0
        assert (owners[row : row + rows] == group).all()
        visits[row : row + rows, column // tile_columns] += 1
    assert (visits == 1).all()
    return tiles


@pytest.mark.parametrize("groups", [1, 30, 70])
def test_with_one_group_for_each_lane(program, groups):
    sizes = np.random.default_rng(0).integers(0, 600, groups).tolist()
    assert_covered(partial(program, few=True), sizes, sum(sizes) + 5)


@pytest.mark.parametrize("workers", [1, 7, 200])
def test_without_counters(program, workers, monkeypatch):
    monkeypatch.setenv("NO_COUNTERS", "1")
    assert_covered(program, [3, 0, 900, 17] * 80, 75_000, workers=workers)


@pytest.mark.parametrize("row_step", [8, 16, 32, 64])
@pytest.mark.parametrize("workers", [1, 2, 7, 66, 200])
def test_skewed_groups(program, workers, row_step):
    sizes = [3000, 0, 1, 256, 257, 513, 769, 40, 0]
    assert_covered(program, sizes, 5200, workers=workers, row_step=row_step)


@pytest.mark.parametrize("length", [256, 257])
@pytest.mark.parametrize("workers", [1, 8, 9, 10])
def test_about_one_tile_for_each_worker(program, workers, length):
    assert_covered(program, [length], length, workers=workers)
    assert_covered(program, [1, 0, 9], length, workers=workers)


@pytest.mark.parametrize("groups", [0, 1, 253, 254, 255, 256, 700])
@pytest.mark.parametrize("are_offsets", [False, True])
def test_windows_of_groups(program, groups, are_offsets):
    sizes = np.random.default_rng(groups).choice([0, 0, 0, 0, 5, 300], groups)
    entries = np.cumsum([7, *sizes]) if are_offsets else sizes
    assert_covered(program, entries.tolist(), sizes.sum() + 20, are_offsets)


@pytest.mark.parametrize("are_offsets", [False, True])
def test_wrong_entries_are_clamped(program, are_offsets):
    assert_covered(program, [40, -2, 300, 10, -(2**63), 2**63 - 1, 2**40, 5], 900, are_offsets)


def test_a_group_is_cut_into_nearly_equal_parts(program):
    tiles = assert_covered(program, [600], 600)
    assert {(row, rows) for _, row, rows, *_ in tiles} == {(0, 208), (208, 208), (416, 184)}


@pytest.mark.parametrize("heavy_share", [0, 0.5, 1])
@pytest.mark.parametrize("piece", [128, 384, 2**31])
def test_pieces_of_k_have_slots_of_their_own(program, piece, heavy_share):
    sizes = [129, 129, 0, 385, 3000, 128, 1, 257, 384, 385, 385]
    bounds = np.cumsum([0, *sizes])
    tiles = schedule(program("RaggedK"), sizes, bounds[-1], piece=piece, heavy_share=heavy_share)

    corners, pieces = {(row, column) for row in (0, 160) for column in (0, 256, 512)}, {}
    for group, row, _, column, start, length, slot in tiles:
        pieces.setdefault((group, start, length, slot), []).append((row, column))
    assert all(sorted(found) == sorted(corners) for found in pieces.values())
    for group, size in enumerate(sizes):
        _, starts, lengths, slots = zip(*sorted(p for p in pieces if p[0] == group), strict=True)
        assert [*starts, bounds[group + 1]] == list(np.cumsum([bounds[group], *lengths]))
        assert max(lengths) <= piece
        assert list(slots) == ([-1] if size <= piece else list(range(slots[0], slots[-1] + 1)))
    slots = [slot for *_, slot in pieces if slot >= 0]
    assert len(set(slots)) == len(slots) and all(s <= 2 * bounds[-1] // piece for s in slots)


def test_a_batch(program):
    tiles = schedule(program("Batch"), [0] * 300, 0)
    parts = (0, 160), (160, 140)
    assert sorted(tiles) == [
        [group, *part, column, 0, 40, -1]
        for group in range(300)
        for part in parts
        for column in (0, 256, 512)
    ]


@pytest.mark.parametrize(("batches", "groups"), [(1, 5), (4, 0), (130, 1), (64, 2), (6, 300)])
@pytest.mark.parametrize("are_ends", [False, True])
def test_batches_with_sizes_of_their_own(program, batches, groups, are_ends):
    rng, length = np.random.default_rng(0), 90
    sizes = rng.choice([0, -3, 1, 2**40, 31], (batches, groups), p=[0.6, 0.1, 0.2, 0.002, 0.098])
    held_sizes = np.clip(sizes, 0, length)
    ends = (
        np.maximum.accumulate(held_sizes, 1) if are_ends else held_sizes.cumsum(1).clip(0, length)
    )
    first, held, share = groups // 3, groups // 2 + 1, 2 - batches % 2
    layout = (
        groups + held,
        groups,
        int(are_ends),
        0,
        first,
        batches,
        share,
        held,
        1,
        batches // share,
    )
    tiles = schedule(
        program("RaggedRows", True), sizes.ravel().tolist(), batches * length, layout=layout
    )

    owners, visits = np.full((batches, length), -1), np.zeros(batches * length, int)
    for batch, bounds in enumerate(np.insert(ends, 0, 0, axis=1)):
        for group in range(first, min(first + held, groups)):
            matrix = batch // share + (group - first) * (batches // share)
            owners[batch, bounds[group] : bounds[group + 1]] = matrix
    for group, row, rows, *_ in tiles:
        assert (owners.ravel()[row : row + rows] == group).all()
        visits[row : row + rows] += 1
    assert (visits == 3).all()
