"""The kernel's own tile scheduler, built for the CPU, has to cover the output exactly once."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import cublas_grouped

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("scheduler") / "scheduler"
    kernels = Path(cublas_grouped.__file__).parent / "_kernels"
    source = Path(__file__).with_name("scheduler_on_cpu.cpp")
    subprocess.run(["g++", "-std=c++17", "-O1", f"-I{kernels}", source, "-o", path], check=True)
    return path


def assert_covered(program, entries, length, are_offsets=False, clusters=6, box_rows=16):
    columns, tile_columns = 600, 256
    groups = len(entries) - are_offsets
    header = clusters, columns, tile_columns, 3, box_rows, int(are_offsets)
    text = " ".join(map(str, [*header, length, groups, *entries]))
    output = subprocess.run([program], input=text, capture_output=True, text=True, check=True)
    *tiles, counters = [list(map(int, line.split())) for line in output.stdout.splitlines()]
    assert counters == [0, 0, 0]

    held = np.clip(entries, 0, length).astype(int)
    bounds = (
        np.maximum.accumulate(held) if are_offsets else np.minimum(np.cumsum([0, *held]), length)
    )
    owners = np.full(length, -1)
    owners[bounds[0] : bounds[-1]] = np.repeat(np.arange(groups), np.diff(bounds))
    visits = np.zeros((length, 3), int)
    for group, row, rows, column in tiles:
        assert 0 < rows <= 256 and row + rows <= length and column % tile_columns == 0
        assert (owners[row : row + rows] == group).all()
        visits[row : row + rows, column // tile_columns] += 1
    assert (visits == 1).all()
    return tiles


@pytest.mark.parametrize("box_rows", [8, 16, 32, 64])
@pytest.mark.parametrize("clusters", [1, 2, 7, 66, 200])
def test_skewed_groups(program, clusters, box_rows):
    sizes = [3000, 0, 1, 256, 257, 513, 769, 40, 0]
    assert_covered(program, sizes, 5200, clusters=clusters, box_rows=box_rows)


@pytest.mark.parametrize("length", [256, 257])
@pytest.mark.parametrize("clusters", [1, 8, 9, 10])
def test_about_one_tile_for_each_cluster(program, clusters, length):
    assert_covered(program, [length], length, clusters=clusters)
    assert_covered(program, [1, 0, 9], length, clusters=clusters)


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
    assert {(row, rows) for _, row, rows, _ in tiles} == {(0, 208), (208, 208), (416, 184)}
