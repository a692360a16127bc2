"""Random calls on every backend. `--cases` says how many there are in all, and `--seed` which."""

import formats
import pytest
from checker import BF16, C64, C128, F16, F32, F64
from harness import FORMS, LAYOUTS
from hypothesis import HealthCheck, Phase, given, note, reject, seed, settings
from hypothesis import strategies as st

import cublas_grouped as cg

SHARDS = 4  # so that pytest-xdist can spread them

flags = st.booleans()
edges = st.sampled_from([0, 1, 2, 3, 5, 9, 15, 17, 31, 33, 63, 65, 127, 129, 255, 257, 513])
extents = st.one_of(edges, st.integers(0, 40), st.integers(0, 300))
aligned_extents = st.integers(0, 70).map(lambda steps: 8 * steps)
layouts = st.sampled_from(LAYOUTS)
group_sizes = st.one_of(
    st.lists(extents, max_size=9),
    st.lists(st.integers(0, 3), min_size=60, max_size=300),
    st.lists(st.sampled_from([0, 7, 1025, 3000]), min_size=1, max_size=3),
)


def widths(draw, backend):
    """hopper would refuse most others."""
    return aligned_extents if backend == "hopper" or draw(flags) else extents


def epilogue(draw, dtype):
    scalars = st.sampled_from([1, 0, -2, 0.5, *([2 - 1j] if dtype in (C64, C128) else [])])
    options = {"alpha": draw(scalars), "out": draw(st.none() | layouts)}
    options["beta"] = draw(scalars) if options["out"] else 0
    return options | {"result": F32 if dtype.itemsize == 2 and draw(flags) else None}


def arithmetic(draw, backend):
    dtype = draw(st.sampled_from([BF16, F16, F32] + [F64, C64, C128] * (backend != "hopper")))
    is_tf32 = dtype == F32 and (backend == "hopper" or draw(flags))
    readable = st.sampled_from(["plain", "padded", "column", "strided", "byte offset"])
    a, b = (draw(readable if backend == "hopper" else layouts) for _ in "ab")
    options = {"dtype": dtype, "precision": "tf32" if is_tf32 else "highest", "a": a, "b": b}
    return options | epilogue(draw, dtype) | {"bias": draw(st.none() | layouts)}


def affordable(sizes, k, n):
    """As many of the groups as the reference can multiply in a moment."""
    while len(sizes) > 1 and len(sizes) * k * n + sum(sizes) * (k + n) > 600_000:
        sizes = sizes[: len(sizes) // 2]
    return sizes


def margins(draw):
    some = st.sampled_from([0, 0, 1, 300])
    return {"first": draw(some), "after": draw(some), "host_sizes": draw(flags)}


@st.composite
def ragged_cases(draw, backend):
    width, form, sizes = widths(draw, backend), draw(st.sampled_from(FORMS)), draw(group_sizes)
    sizes, k, n = (
        sizes[:1] * len(sizes) or [2] if form == "batch" else sizes,
        draw(width),
        draw(width),
    )
    case = {"form": form, "sizes": affordable(sizes, k, n), "k": k, "n": n}
    case |= arithmetic(draw, backend) | margins(draw)
    if case["dtype"].itemsize > 2 and draw(st.integers(0, 7)) == 7:
        case["b_dtype"] = BF16
    return case


@st.composite
def list_cases(draw, backend):
    width, case = widths(draw, backend), arithmetic(draw, backend)
    count = draw(st.integers(0, 6) | st.integers(20, 30))
    rows = width if backend == "hopper" else extents
    most = 600 if count <= 6 else 72
    case["shapes"] = [tuple(draw(x) % most for x in (rows, width, width)) for _ in range(count)]
    flips = st.sampled_from([False, True, "H"])
    for name in "trans_a", "trans_b":
        case[name] = draw(flips | st.lists(flips, min_size=count, max_size=count))
    return case


@st.composite
def quantized_cases(draw, backend):
    dtype = draw(st.sampled_from([BF16, F16] + [F32] * (backend != "hopper")))
    k, n = (draw(extents | aligned_extents) for _ in "kn")
    case = {"format": draw(st.sampled_from(list(formats.ELEMENTS))), "k": k, "n": n}
    case["sizes"] = affordable(draw(group_sizes), k + 64, n + 64)
    case |= {"dtype": dtype, "a": draw(layouts), "bias": draw(flags)}
    return case | epilogue(draw, dtype) | margins(draw)


KINDS = {
    "ragged": (ragged_cases, 0.5),
    "list": (list_cases, 0.3),
    "quantized": (quantized_cases, 0.2),
}


@pytest.mark.fakeable
@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("kind", KINDS)
def test_random_calls(runner, kind, shard, request):
    (cases, share), option = KINDS[kind], request.config.getoption
    backends = 3 if runner.on_gpu else 1
    # On a GPU, each step of shrinking might build a kernel, or meet a context that has been killed.
    phases = [Phase.generate] + [Phase.shrink] * (not runner.on_gpu)
    count, ran = -(-int(option("--cases") * share) // (SHARDS * backends)), []

    @seed(option("--seed") * SHARDS + shard)
    @settings(
        max_examples=count,
        phases=phases,
        deadline=None,
        database=None,
        print_blob=True,
        suppress_health_check=list(HealthCheck),
    )
    @given(cases(runner.backend), st.integers(0, 2**32))
    def check(case, values):
        repeat = f"--cases {option('--cases')} --seed {option('--seed')}"
        note(f"To repeat it: pytest '{request.node.nodeid}' {repeat}")
        runner.reseed(values)
        method = getattr(runner, f"check_{kind}")
        try:
            method(**case)
        except cg.BackendError as error:
            if not str(error).startswith("backend='hopper' cannot run"):
                raise
            method(**case, refused=True)
            reject()  # another backend ran it, so it does not count
        ran.append(case)

    check()
    assert len(ran) >= count
