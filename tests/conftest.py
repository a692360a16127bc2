import os
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec

import emulation
import fake_gpu
import formats
import pytest
import reports
from harness import Runner

import cublas_grouped as cg
from cublas_grouped._arrays import library
from cublas_grouped._cuda import install
from cublas_grouped._ops import OPERATIONS
from cublas_grouped._runtime import cache

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")  # for shard_map
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX shares the GPU here


for _variable in "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS":  # the tests fill the cores already
    os.environ.setdefault(_variable, "1")

HAS_GPU = not install.driver().error


def pytest_addoption(parser):
    add = parser.addoption
    add("--require-gpu", action="store_true", help="fail GPU tests that would be left out")
    add("--exhaustive", action="store_true", help="add the compile matrix and the long runs")
    add("--sweep", action="store_true", help="run only the sweep over real sizes, on the GPU")
    add("--cases", type=int, help="random calls on the CPU, and on the GPU")
    add("--as-card", choices=emulation.CARDS, help="run the GPU as one of this compute capability")
    add("--seed", type=int, default=0, help="for those calls")


def has_time(config):
    """A plain `pytest` has to end within a few minutes on two cores."""
    return config.getoption("--exhaustive") or config.getoption("--require-gpu")


def pytest_configure(config):
    config.option.cases = config.option.cases or (600 if has_time(config) else 100)
    if card := config.getoption("--as-card"):
        emulation.pretend(emulation.CARDS[card])


@pytest.hookimpl(tryfirst=True)
def pytest_xdist_auto_num_workers(config):
    """Runs the sweep in one worker, which has the GPU to itself and which a watchdog can end."""
    return 1 if config.getoption("--sweep") else None


def is_faked(item):
    """Without a GPU, a `fakeable` test runs on the fake if its arrays are CuPy's or PyTorch's."""
    if item.get_closest_marker("fake_gpu"):
        return True
    marker, option = item.get_closest_marker("fakeable"), item.config.getoption
    if HAS_GPU or option("--require-gpu") or not (marker and item.get_closest_marker("gpu")):
        return False
    if marker.args == (False,) or (marker.kwargs.get("exhaustive") and not option("--exhaustive")):
        return False
    return not names_in(item) & {"jax", "foreign"}


def names_in(item):
    """Returns the strings among a test's parameters."""
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return {value for value in values if type(value) is str}


def uses_pytorch(item):
    return bool(names_in(item) & {"torch", "cuda"} or item.get_closest_marker("pytorch"))


def can_run(item):
    option = item.config.getoption
    if bool(item.get_closest_marker("sweep")) != option("--sweep"):
        return False
    if item.get_closest_marker("exhaustive") and not option("--exhaustive"):
        return False
    if item.get_closest_marker("slow") and not has_time(item.config):
        return False
    if is_faked(item):
        return not HAS_GPU and find_spec("cupy") is not None
    return HAS_GPU or option("--require-gpu") or not item.get_closest_marker("gpu")


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not can_run(item)])
    items[:] = filter(can_run, items)


@pytest.fixture(autouse=True)
def fake(request):
    """The stand-in's driver, in a test that runs on it. Queued work is checked at the end."""
    if not is_faked(request.node):
        yield None
        return
    gpu = fake_gpu.install()
    with ExitStack() as stack:
        if uses_pytorch(request.node):
            pytest.importorskip("torch")
            from fake_gpu.pytorch import tensors_on

            stack.enter_context(tensors_on(gpu))
        yield gpu
    gpu.synchronize()


@pytest.fixture(autouse=True)
def no_bad_sizes_are_left(fake):
    """A report that a test has not taken fails that test, and not the next."""
    yield
    assert not reports.take()


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_card") and item.config.getoption("--as-card"):
        pytest.skip("it compares us with one that sees the real card")
    for marker in item.iter_markers("gpu"):
        backend = marker.args[0] if marker.args else "cublas"
        if backend == "hopper" and item.config.getoption("--as-card"):
            pytest.skip("that card has no hopper backend")
        if is_faked(item) or backend in (found := cg.capabilities()).backends:
            continue
        reason = f"no GPU for the {backend} backend; see python -m cublas_grouped doctor"
        other_gpu = backend == "hopper" and found.compute_capability not in (None, (9, 0))
        if item.config.getoption("--require-gpu") and not other_gpu:
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)


CPU = "cpu"
CUBLAS = pytest.param("cublas", marks=pytest.mark.gpu)
HOPPER = pytest.param("hopper", marks=pytest.mark.gpu("hopper"))
PORTABLE = pytest.param("portable", marks=pytest.mark.gpu("portable"))


@pytest.fixture(params=[CPU, CUBLAS, HOPPER, PORTABLE])
def runner(request):
    """Each backend, by name."""
    return Runner(request.param)


@pytest.fixture(params=[CPU, CUBLAS, PORTABLE])
def general_runner(request):
    """Each backend that takes every type and layout."""
    return Runner(request.param)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu("portable"))])
def device(request, fake):
    """As PyTorch and JAX name it. On the fake GPU, PyTorch's tensors are really the host's."""
    return "cpu" if fake else request.param


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.gpu)])
def on_gpu(request):
    return request.param


@pytest.fixture(params=["numpy", "torch", "jax"], name="library")
def each_library(request):
    """On a GPU, "numpy" is CuPy."""
    return request.param


@pytest.fixture(params=formats.ELEMENTS)
def format(request):
    return request.param


@pytest.fixture(params=[CUBLAS, HOPPER, PORTABLE])
def gpu_runner(request):
    return Runner(request.param)


@pytest.fixture(params=[HOPPER, PORTABLE])
def own_runner(request):
    """Each backend that leaves sizes on the GPU."""
    return Runner(request.param)


@pytest.fixture
def products(monkeypatch, no_plans):
    """The names of our operations that have run, but for repeats that a public call recognises."""
    pytest.importorskip("torch").manual_seed(0)
    calls = []
    for operation in OPERATIONS:

        def run(*args, name=operation.name, original=operation.run, **options):
            calls.append(name)
            return original(*args, **options)

        # pytest 8 undoes a `setattr` with the bound method, which then hides its class's.
        monkeypatch.setitem(vars(operation), "run", run)
    return calls


@pytest.fixture
def no_plans(monkeypatch):
    """An empty cache, whose plans no later test gets."""
    monkeypatch.setattr(cache, "entries", {})
    monkeypatch.setattr(cache, "recent", [0] * len(cache.recent))
    return cache


@pytest.fixture
def another_gpu(monkeypatch, no_plans):
    """An H100 would otherwise never run the tiles of the float32 units."""
    other = replace(library.probe(0), name="another card")
    assert not other.is_like_h100
    monkeypatch.setattr(library, "probe", lambda index: other)
