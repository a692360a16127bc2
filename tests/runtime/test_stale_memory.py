"""What is remembered from one call must not spoil another."""

import gc
import io
import itertools
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
from arrays import Foreign, convert, to_numpy
from checker import BF16, F32
from harness import fetch

import cublas_grouped as cg
from cublas_grouped._backends.cpu import lists as cpu
from cublas_grouped._core import locks

MOVES = {
    "resized": lambda x: x.resize_(9999, 2).resize_(2, 2),
    "other data": lambda x: setattr(x, "data", 2 * x),
    "transposed": lambda x: x.t_(),
    "reshaped": lambda x: x.resize_(1, 2),
    "other type": lambda x: setattr(x, "data", x.view(sys.modules["torch"].complex64)),
    "freed": lambda x: x.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("role", ["operand", "bias", "out", "result"])
def test_a_plan_notices_that_a_tensor_has_moved(device, role, move):
    torch = pytest.importorskip("torch")
    a, bias, out = (torch.ones(2, 2, device=device) for _ in range(3))
    plan = cg.plan([a], [a.clone()], bias=[bias[0]], out=[out] if role == "out" else None)
    (result,) = plan.run()
    if role == "bias":
        plan = cg.plan([a] * 2, [a] * 2, bias=bias)
    MOVES[move]({"operand": a, "bias": bias}.get(role, result))
    with pytest.raises((TypeError, ValueError), match=r"(?i)plan again"):
        plan.run()


def test_a_plan_runs_again_once_its_tensors_are_as_they_were(device):
    torch = pytest.importorskip("torch")
    a = torch.ones(2, 2, device=device)
    plan = cg.plan([a], [a])
    a.requires_grad_()
    with pytest.raises(TypeError, match="needs a gradient"):
        plan.run()
    with torch.no_grad():
        assert (plan.run()[0] == 2).all()
    a.requires_grad_(False)
    with torch.inference_mode():
        assert (plan.run()[0] == 2).all()


class Copying(Foreign):
    def __dlpack__(self, **options):
        return self.array.copy().__dlpack__(**options)


def test_a_plan_notices_that_other_arrays_have_moved():
    a = np.ones((2, 2))
    plans = cg.plan([a], [a]), cg.plan([Copying(a)], [np.ones((2, 2))])
    a.resize((10**6, 2), refcheck=False)
    a.resize((2, 2), refcheck=False)
    for plan in plans:
        with pytest.raises(ValueError, match="Plan again"):
            plan.run()


def test_a_copy_cannot_be_out():
    a, out = np.ones((2, 2)), np.zeros((2, 2))
    with pytest.raises(ValueError, match=r"out is .* hands over a copy"):
        cg.ragged_matmul(a, a[None], [2], out=Copying(out))
    with pytest.raises(ValueError, match=r"out\[0\] is .* hands over a copy"):
        cg.grouped_gemm([a], [a], out=[Copying(out)])


@pytest.mark.parametrize("left", [0, 8, 380])
def test_a_view_into_freed_storage(device, left):
    """`left` is the bytes that remain. The last is one element too few."""
    torch = pytest.importorskip("torch")
    whole, w = torch.ones(12, 8, device=device), torch.ones(1, 8, 8, device=device)
    view, sizes = whole[4:], torch.tensor([8], device=device)
    calls = [lambda: cg.ragged_matmul(view, w, sizes), lambda: cg.quantize(view[None], "mxfp4")]
    routing = torch.zeros(8, 1, dtype=torch.int64, device=device), torch.ones(8, 1, device=device)
    calls += [
        lambda: cg.grouped_gemm([w[0], view], [w[0]] * 2),
        lambda: cg.gather_matmul(view, w, routing[0][:, 0]),
        lambda: cg.moe(view, w, w, *routing, activation="relu"),
    ]
    for call in calls * 3:  # so that they are warm
        call()
    whole.untyped_storage().resize_(left)
    for call in calls:
        with pytest.raises((TypeError, RuntimeError), match=r"freed|out of bounds"):
            call()


def test_a_warm_layer_follows_the_type_of_autocast(device):
    torch = pytest.importorskip("torch")
    for dtype in torch.float16, torch.bfloat16:  # which is cast under one, and not under the other
        x, w = (torch.ones(shape, dtype=dtype, device=device) for shape in [(8, 8), (1, 8, 8)])
        ids, sizes = torch.zeros(8, 1, dtype=torch.int64, device=device), x[0, :1].long() * 8
        for cast_to in [torch.float16] * 3 + [torch.bfloat16] * 3 + [torch.float16]:
            with torch.autocast(device, cast_to):
                assert cg.moe(x, w, w, ids, x[:, :1].clone(), activation="relu").dtype == cast_to
                assert cg.gather_matmul(x, w, ids[:, 0]).dtype == cast_to
                assert cg.ragged_matmul(x, w, sizes).dtype == cast_to
                assert cg.grouped_gemm([x], [x])[0].dtype == cast_to


def test_results_of_a_list_have_storages_of_their_own(device):
    torch = pytest.importorskip("torch")
    a = torch.ones(2, 2, device=device)
    first, second, third = cg.grouped_gemm([a, a, a.double()], [a, a, a.double()])
    torch.zeros(200, 2, out=first.resize_(0))
    assert (second == 2).all()
    torch.save([second, third], file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()))[1].equal(third)


def interrupted(call, line):
    """Raises KeyboardInterrupt at the package's `line`-th line, if it gets that far."""
    lines, package = itertools.count(), os.path.dirname(cg.__file__)

    def trace(frame, event, _):
        code = frame.f_code
        if not code.co_filename.startswith(package) or code.co_name == "__del__":
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
    return False


@pytest.fixture
def locks_freed_afterwards():
    """Frees the package's locks after a test, or a later one would wait for them on another thread.

    A tracer can raise just before a `with` block lets go of its lock, which this thread then keeps.
    """
    yield
    locks._free_all()


@pytest.mark.fake_gpu
@pytest.mark.usefixtures("locks_freed_afterwards")
@pytest.mark.parametrize("backend", ["hopper", "portable"])
@pytest.mark.parametrize("kind", ["list", "ragged"])
@pytest.mark.slow
def test_an_interrupt_at_any_line_spoils_no_later_call(fake, backend, kind, monkeypatch):
    """The stand-in lets the interrupted call's work wait until the next call's is queued too."""
    monkeypatch.setattr(fake, "contexts", [4096])
    ones, twos = (convert(np.full((24, 8, 8), i, BF16), "cupy", True) for i in (1, 2))
    outs = [convert(np.zeros((24, 8, 8), BF16), "cupy", True) for _ in range(2)]

    def call(x, out, alpha):
        if kind == "list":
            cg.grouped_gemm(list(x), list(x), out=list(out), alpha=alpha, backend=backend)
        else:
            rows = x.reshape(-1, 8), x, [8] * 24
            cg.ragged_matmul(*rows, out=out.reshape(-1, 8), alpha=alpha, backend=backend)

    for x, out in [(twos, outs[1]), (ones, outs[0])] * 3:
        call(x, out, 1.0)
    for line in itertools.count():
        was_interrupted = interrupted(lambda: call(twos, outs[1], 1.0), line)
        call(ones, outs[0], 2.0 + line % 2)
        assert (fetch(outs[0]) == 16 + 8 * (line % 2)).all() and (fetch(outs[1]) == 32).all()
        if not was_interrupted:
            break
    assert line > 20


@pytest.mark.fake_gpu
def test_an_interrupt_does_not_free_a_table_whose_copy_is_queued(fake, monkeypatch):
    from cublas_grouped._cuda import lifetime

    def interrupt(*_):
        raise KeyboardInterrupt

    x = list(convert(np.ones((90, 8, 8), F32), "cupy", True))  # a stack would need no table
    outs = [convert(np.zeros((90, 8, 8), F32), "cupy", True) for _ in range(2)]
    cg.grouped_gemm(x, x)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(lifetime, "hold_for_stream", interrupt)
        cg.grouped_gemm(x, x, out=outs[0])
    gc.collect()
    cg.grouped_gemm(x, x, out=outs[1], beta=1)
    assert [to_numpy(out).max() for out in outs] == [8, 8]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_beside_a_running_plan(monkeypatch):
    a, is_running, may_end = np.ones((2, 2)), threading.Event(), threading.Event()
    plan, read, parent = cg.plan([a], [a]), cpu._arrays, os.getpid()

    def slowly(*arguments):
        is_running.set()
        assert os.getpid() != parent or may_end.wait()
        return read(*arguments)

    monkeypatch.setattr(cpu, "_arrays", slowly)
    (thread := threading.Thread(target=plan.run)).start()
    is_running.wait()
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(10)
        os._exit(int(plan.run()[0][0, 0]))
    may_end.set()
    thread.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2


@pytest.mark.gpu("portable")
def test_eager_calls_give_back_the_memory_of_a_destroyed_graph():
    import cupy

    x, sizes = cupy.ones((20_000, 128), F32), cupy.asarray([15_000, 5000])
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.cuda.Device().synchronize()
        cg.ragged_matmul(x.T, x, sizes)
        gc.collect()
        before = cupy.get_default_memory_pool().used_bytes()
        stream.begin_capture()
        cg.ragged_matmul(x.T, x, sizes)
        graph = stream.end_capture()
        assert cupy.get_default_memory_pool().used_bytes() > before
        del graph
        for _ in range(3):
            time.sleep(0.05)  # CUDA tells from a thread of its own
            cg.ragged_matmul(x.T, x, sizes)
        assert cupy.get_default_memory_pool().used_bytes() <= before


@pytest.mark.parametrize("shrunk", range(3))
def test_the_guard_of_a_warm_call_needs_each_tensors_last_element(shrunk):
    torch = pytest.importorskip("torch")
    from cublas_grouped._arrays.torch import LIBRARY

    def tensors(rows):
        """Each ends with its storage. The first has a free axis, and gaps between its rows."""
        return [torch.ones(rows, 8)[:, 2:], torch.ones(3, 6, 5)[1:].mT, torch.arange(2)]

    match, longer = LIBRARY.matcher(tensors(4), [0, None, None]), tensors(9)
    assert match(longer) == [x.data_ptr() for x in longer]
    storage = longer[shrunk].untyped_storage()
    storage.resize_(len(storage) - 1)
    assert match(longer) is None
