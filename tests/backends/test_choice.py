"""Which backend takes a problem, decided for made-up devices from the layouts of host arrays."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from checker import BF16, F16, F32, F64
from devices import H20, H100, OTHERS
from harness import Runner

import cublas_grouped as cg
from cublas_grouped._arguments import lists, ragged
from cublas_grouped._arguments.list_options import Settings
from cublas_grouped._backends import rates, select
from cublas_grouped._backends.cublas import releases
from cublas_grouped._backends.portable import lists as portable_lists
from cublas_grouped._backends.portable import tiles
from cublas_grouped._core.dtypes import BFLOAT16, EXACT, FLOAT32, FLOAT64
from cublas_grouped._core.spec import NAMES, Spec
from cublas_grouped._cuda.device import probe
from cublas_grouped._cuda.install import Component

pytestmark = pytest.mark.fakeable(exhaustive=True)

SPEC = Spec(NAMES[0])


def arguments(runner, dtype=BF16, a="plain", b="plain", k=64, n=128):
    return runner.put(np.ones((8, k), dtype), a), runner.put(np.ones((2, k, n), dtype), b)


def choose(device=H100, backend="auto", precision=None, **layouts):
    spec = SPEC._replace(precision=precision)
    _, product = ragged.parse((*arguments(Runner("cpu"), **layouts), None, [3, 5], None), spec)
    name = select.for_ragged(product, device, backend).backend
    copies = select.method(name, product).copies(product)
    return name, select.refused([product], device), [copy.role for copy in copies]


def test_an_nvrtc_that_would_hang_on_hopper():
    name, refused, _ = choose(replace(H100, nvrtc=Component((12, 5))))
    assert name == "portable" and "12.6 or later" in refused["hopper"]
    assert not choose(replace(H100, nvrtc=Component((12, 6))))[1].get("hopper")


def choose_for_large(rows, groups, dtype, device=H100, sizes_on_gpu=False, width=2048, bias=False):
    """The arrays are never touched, so they take no memory."""
    a, b = np.empty((rows, width), dtype), np.empty((groups, width, width), dtype)
    biases = np.empty((groups, width), dtype) if bias else None
    _, product = ragged.parse((a, b, biases, [rows // groups] * groups, None), SPEC)
    if sizes_on_gpu:
        product.sizes.device = 0
    return select.for_ragged(product, device, "auto").at(rows)


@pytest.mark.parametrize(
    ("problem", "copied"),
    [
        ({}, []),
        ({"dtype": F16, "a": "padded", "b": "column"}, []),
        ({"dtype": F32, "precision": "tf32"}, []),
        ({"k": 0}, []),
        ({"k": 3, "a": "padded"}, []),
        ({"a": "strided", "b": "reversed"}, ["a", "b"]),
    ],
    ids=str,
)
def test_hopper_takes_experts(problem, copied):
    name, refused, copies = choose(**problem)
    assert (name, copies) == ("hopper", copied)
    assert set(refused) == {"cpu"}


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        ({"dtype": F32}, "not float32"),
        ({"a": "column"}, "a is contiguous along the ragged axis"),
        ({"b": "offset"}, "b starts 2 bytes past"),
        ({"k": 3}, "strides (6, 2)"),
        ({"device": replace(H100, compute_capability=(8, 0))}, "not 8.0"),
        ({"device": replace(H100, compute_capability=(10, 0))}, "not 10.0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_portable_takes_the_rest_in_place(problem, reason):
    name, refused, copies = choose(**problem)
    assert (name, copies) == ("portable", [])
    assert reason in refused["hopper"]
    with pytest.raises(cg.BackendError, match="backend='hopper' cannot"):
        choose(backend="hopper", **problem)


def test_narrow_layers_go_to_portable():
    name, refused, _ = choose(n=16, k=32)
    assert name == "portable" and "hopper" not in refused


@pytest.mark.parametrize(
    ("rows", "groups", "width", "expected"),
    [
        (400_000, 9, 48, "hopper"),
        (200_000, 9, 48, "portable"),
        (400_000, 500, 48, "portable"),
        (400_000, 9, 32, "portable"),
    ],
)
def test_a_narrow_gradient_goes_to_hopper_if_it_is_long(rows, groups, width, expected):
    x, dy = np.empty((rows, width), BF16), np.empty((rows, 64), BF16)
    _, product = ragged.parse((x.T, dy, None, [rows // groups] * groups, None), SPEC)
    assert select.for_ragged(product, H100, "auto").at(rows) == expected


def test_old_gpus_get_cublas():
    name, refused, _ = choose(replace(H100, compute_capability=(7, 5)), dtype=F16)
    assert name == "cublas" and "8.0 or later" in refused["portable"]


@pytest.mark.parametrize("device", OTHERS, ids=lambda device: device.name)
def test_large_groups_on_other_gpus(device):
    assert choose_for_large(32768, 8, BF16, device) == "cublas"
    assert choose_for_large(32768, 8, BF16, device, sizes_on_gpu=True) == "portable"
    assert choose_for_large(64, 8, BF16, device) == "portable"
    assert choose_for_large(32768, 1000, BF16, device, width=64) == "portable"


def test_blackwell_gives_cublas_more_than_a_card_of_its_size_would():
    b200 = OTHERS[3]
    plain = replace(b200, compute_capability=(12, 0))
    assert choose_for_large(65536, 2, BF16, b200, width=2048) == "cublas"
    assert choose_for_large(65536, 2, BF16, b200, width=2048, sizes_on_gpu=True) == "portable"
    # Here the H100's memory would be the limit for both.
    assert choose_for_large(1 << 22, 2, BF16, b200, width=192) == "cublas"
    assert choose_for_large(1 << 22, 2, BF16, plain, width=192) == "portable"
    half = rates.of(EXACT[BFLOAT16], True, b200)
    assert half.portable == pytest.approx(4 * half.cublas)


@pytest.mark.parametrize("capability", [(10, 0), (10, 3), (11, 0)], ids=str)
def test_blackwell_gives_large_groups_with_sizes_on_the_gpu_to_cublas(capability):
    newest = Component((13, 11, 0))
    device = replace(OTHERS[3], compute_capability=capability, cublas=lambda: newest)
    chosen = partial(choose_for_large, dtype=BF16, device=device, sizes_on_gpu=True)
    assert chosen(65536, 128) == chosen(8192, 8, dtype=F16) == "cublas"
    assert chosen(4096, 128) == "portable"  # reading the weights takes longest
    assert chosen(512, 2) == "portable"  # the call takes longest
    assert chosen(1 << 20, 8, width=32) == "portable"  # reading the rows takes longest
    assert chosen(1 << 20, 8, width=512) == chosen(65536, 8, bias=True) == "cublas"
    assert chosen(1 << 20, 8, width=512, bias=True) == "portable"  # the sum in float32 does
    assert chosen(65536, 8, dtype=F32) == chosen(65536, 8, width=2044) == "portable"
    assert chosen(65536, 8, device=replace(device, compute_capability=(12, 0))) == "portable"


@pytest.mark.parametrize("device", [H100, H20, *OTHERS], ids=lambda device: device.name)
def test_float64_is_taken_to_be_fast_only_where_it_is(device):
    rate = rates.of(EXACT[FLOAT64], True, device)
    is_fast = 2 / rate.cublas > 10e12
    assert is_fast == any(name in device.name for name in ("H100", "A100", "B200"))


def test_slow_float64_has_a_shorter_k_split():
    """On an L40S one tile would take most of a millisecond over it."""
    a, b = np.empty((16, 2000)), np.empty((2000, 16))
    listing = lists.parse([[a], [b], None, None], Settings())
    (pairs,) = listing.parts
    assert portable_lists.quick_tile(pairs, H100, False)
    assert not portable_lists.quick_tile(pairs, OTHERS[2], False)


def test_large_groups_on_hopper():
    assert choose_for_large(32768, 8, BF16) == "hopper"
    assert choose_for_large(32768, 8, BF16, width=2047) == "portable"
    assert choose_for_large(32768, 8, F32) == "portable"
    assert choose_for_large(32768, 8, F32, H20) == "cublas"
    assert choose_for_large(32768, 8, F64) == "cublas"
    assert choose_for_large(512, 8, F64) == "portable"


def test_a_few_small_experts_go_to_portable():
    assert choose_for_large(64, 4, BF16, width=1024) == "portable"
    assert choose_for_large(68, 4, BF16, width=1024) == "hopper"
    assert choose_for_large(64, 8, BF16, width=1024) == "hopper"


def test_float32_is_summed_in_float64_only_where_that_is_fast():
    def math(device):
        return tiles.choose(EXACT[FLOAT32], None, 128, 128, device).math

    assert math(H100) == "Float64Cores"
    assert {math(device) for device in [H20, *OTHERS]} == {"FloatUnits"}


def choose_for_list(shapes, dtype=BF16, device=H100, is_plan=True, backend="auto"):
    """How many pairs each launch gets."""
    axes = (0, 2), (2, 1), (0, 1)  # only with an `out` are addresses on the host read
    given = [[np.empty((s[i], s[j]), dtype) for s in shapes] for i, j in axes]
    listing = lists.parse([*given, None], Settings(backend=backend))
    parts = select.for_list(listing.parts, device, backend, is_plan)
    return [(name, pairs.length) for name, pairs in parts]


MEDIUM, ODD, HUGE = [(512, 512, 512)] * 100, [(33, 17, 65)], [(8192, 8192, 8192)] * 2


def test_a_list_is_one_launch_unless_parting_it_pays():
    assert choose_for_list([(64, 64, 64)] * 100 + ODD) == [("portable", 101)]
    assert choose_for_list(MEDIUM + ODD, F32) == [("portable", 101)]
    assert choose_for_list([*MEDIUM, (8, 8, 8)]) == [("hopper", 101)]
    assert choose_for_list(MEDIUM + ODD) == [("hopper", 100), ("portable", 1)]
    assert choose_for_list(MEDIUM + ODD, is_plan=False) == [("portable", 101)]


def test_cublas_gets_the_pairs_that_it_wins():
    assert choose_for_list(HUGE + ODD, device=OTHERS[0]) == [("cublas", 2), ("portable", 1)]
    assert choose_for_list([(16, 16, 10**6), *ODD], F32) == [("portable", 2)]
    assert choose_for_list([(16, 16, 10**4)] * 500, F32) == [("portable", 500)]
    assert choose_for_list(ODD, F16, replace(H100, compute_capability=(7, 5))) == [("cublas", 1)]


def test_hopper_leaves_only_a_very_long_k_to_be_split():
    adapters = [(7, 16, 4096), (200, 64, 4096), (33, 4096, 16)] * 20
    assert choose_for_list(adapters) == [("hopper", 60)]
    assert choose_for_list([(64, 64, 50_000)] * 4) == [("portable", 4)]


def test_hopper_names_the_pair_that_it_refuses():
    with pytest.raises(cg.BackendError, match=r"hopper: A_list\[100\] .* strides \(130, 2\)"):
        choose_for_list(MEDIUM + ODD, backend="hopper")


def test_a_missing_library_is_named():
    device = replace(H100, cublas=lambda: Component(error="cuBLAS could not be loaded"))
    assert choose(device)[0] == "hopper"
    assert choose_for_large(32768, 2, F64, device) == "portable"
    with pytest.raises(cg.BackendError, match="cublas: cuBLAS could not be loaded"):
        choose(device, "cublas")


def test_explain_computes_nothing(runner):
    out = runner.place(np.zeros((8, 128), BF16))
    options = {"out": out.array, "backend": runner.backend}
    found = cg.explain(cg.ragged_matmul, *arguments(runner), runner.put([3, 5]), **options)
    assert (found.backend, found.copies) == (runner.backend, [])
    is_read_back = runner.backend == "cublas" and releases.grouped_gemm_refusal(probe(0))
    assert found.syncs == bool(is_read_back)
    refusal = "cpu: the arrays are on a GPU" if runner.on_gpu else "cublas: the arrays are on the"
    assert f"backend: {runner.backend}" in str(found) and f"refused: {refusal}" in str(found)
    out.assert_unchanged()


def test_explain_names_each_copy(gpu_runner):
    a, b = arguments(gpu_runner, a="byte offset")
    found = cg.explain(cg.ragged_matmul, a, b, [3, 5], backend=gpu_runner.backend)
    assert [copy.split()[0] for copy in found.copies] == ["a"] and not found.syncs
    found = cg.explain(cg.ragged_matmul, b.swapaxes(1, 2), a.T, [3, 5], backend=gpu_runner.backend)
    assert [copy.split()[0] for copy in found.copies] == ["b"]
    found = cg.explain(cg.grouped_gemm, [gpu_runner.put(np.ones((8, 64), F32))], [b[0]])
    assert found.copies == ["B_list[0] is cast from bfloat16 to float32"]


def test_explain_takes_only_our_functions():
    with pytest.raises(TypeError, match="must be one of grouped_gemm, plan, "):
        cg.explain(np.matmul)


def test_capabilities():
    assert cg.capabilities() is cg.capabilities()
    assert cg.capabilities("cpu").backends == ("cpu",)
    with pytest.raises(ValueError, match="device is 'tpu'"):
        cg.capabilities("tpu")


@pytest.mark.gpu
@pytest.mark.real_card
@pytest.mark.fakeable(False)
def test_capabilities_of_a_gpu():
    import cupy

    device = cupy.cuda.Device(0)
    found = cg.capabilities(device)
    assert found is cg.capabilities(0) is cg.capabilities("cuda:0")
    assert "{}{}".format(*found.compute_capability) == device.compute_capability
    assert found.cublas_version >= (12, 5)
    with pytest.raises(ValueError, match="GPU 99"):
        cg.capabilities(99)


@pytest.mark.parametrize(("width", "expected"), [(256, "portable"), (1024, "cublas")])
def test_blackwell_keeps_a_gradient_of_few_tiles_where_k_is_split(width, expected):
    x = np.empty((1 << 16, width), BF16)
    _, product = ragged.parse((x.T, x, None, [1 << 13] * 8, None), SPEC)
    product.sizes.device = 0
    device = replace(OTHERS[3], cublas=lambda: Component((13, 11, 0)))
    assert select.for_ragged(product, device, "auto").at(len(x)) == expected
