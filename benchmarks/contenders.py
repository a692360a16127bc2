"""Ourselves and the peers. Each prepares all that it can, and returns the call to be timed.

A call returns its result, or leaves it in `case.out`. A peer that lacks the case returns None.
"""

from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch

import cublas_grouped as cg
from cublas_grouped._core.dtypes import EXACT, Arithmetic, named
from cublas_grouped._cuda import cublas

from .case import Case, Product

Call = Callable[[], object]


class Entry(NamedTuple):
    call: Callable[[], object]
    result: Callable[[], torch.Tensor]  # makes one call, and gives its result


def _returning(call: Callable[[], torch.Tensor]) -> Entry:
    return Entry(call, call)


def _writing(case: Case, call: Callable[[], object]) -> Entry:
    def result() -> torch.Tensor:
        case.out.fill_(torch.nan)
        call()
        return case.out

    return Entry(call, result)


def ours(case: Case, sizes: np.ndarray) -> Entry:
    on_gpu = torch.tensor(sizes, dtype=torch.int32, device="cuda")
    return _returning(partial(cg.ragged_matmul, case.a, case.b, on_gpu))


def cublas_grouped(case: Case, sizes: np.ndarray) -> Entry:
    products, k, n = case.products(sizes), case.workload.k, case.workload.n
    k_major = case.workload.form == "nt"
    shapes = [
        cublas.Shape(k_major, case.is_gradient, n, *a.shape, k if k_major else n, k, n, 1, 0)
        for a, _, _ in products
    ]
    return _writing(case, grouped_call(products, shapes, case.tf32))


def grouped_call(products: list[Product], shapes: list[cublas.Shape], tf32: bool) -> Call:
    """The bare call, with every table built. `shapes` are transposed: cuBLAS is column-major."""
    pointers = [(b.data_ptr(), a.data_ptr(), out.data_ptr()) for a, b, out in products]
    table, first = torch.tensor(pointers).T.contiguous().cuda(), products[0][0]
    dtype = named(str(first.dtype).removeprefix("torch."), first.element_size())
    types = cublas.Types(Arithmetic.TF32 if tf32 else EXACT[dtype], dtype)
    grouped = cublas.GroupedCall(types, [(shape, 1) for shape in shapes], table.data_ptr())

    def call(keep: object = table) -> None:
        grouped.run(_handle())

    return call


@cache
def _handle() -> object:
    """Borrowed for good, on the default stream."""
    _handle.borrowed = cublas.borrow_handle(torch.cuda.current_device(), 0)
    return _handle.borrowed.__enter__()


def _calls(products: list[Product]) -> list[Call]:
    return [partial(torch.mm, a, b, out=out) for a, b, out in products]


def loop(case: Case, sizes: np.ndarray) -> Entry:
    return _writing(case, loop_call(case.products(sizes)))


def loop_call(products: list[Product]) -> Call:
    calls = _calls(products)
    return lambda: [call() for call in calls]


@cache
def _streams() -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream() for _ in range(4)]


def graph_loop(case: Case, sizes: np.ndarray, streams: int) -> Entry:
    return _writing(case, graph_call(case.products(sizes), streams))


def graph_call(products: list[Product], streams: int) -> Call:
    calls, (first, *others) = _calls(products), _streams()[:streams]

    def enqueue() -> None:
        for stream in others:
            stream.wait_stream(first)
        for turn, stream in enumerate([first, *others]):
            with torch.cuda.stream(stream):
                for call in calls[turn::streams]:
                    call()
        for stream in others:
            first.wait_stream(stream)

    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(first):
        enqueue()
        graph.capture_begin()
        enqueue()
        graph.capture_end()
    torch.cuda.synchronize()
    return graph.replay


def pytorch(case: Case, sizes: np.ndarray) -> Entry | None:
    ends = torch.tensor(np.cumsum(sizes), dtype=torch.int32, device="cuda")
    call = partial(torch._grouped_mm, case.a, case.b, ends)
    try:
        call()
    except RuntimeError:  # it refuses float64, unaligned rows and too many groups
        return None
    return _returning(call)


def padded_layout(sizes: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    """For DeepGEMM: each row's place among groups of whole 128 rows, and each place's group."""
    padded = -(-sizes // 128) * 128
    owners = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    rows = np.arange(len(owners)) + ((padded - sizes).cumsum() - (padded - sizes))[owners]
    layout = np.full(padded.sum(), -1, np.int32)
    layout[rows] = owners
    return torch.from_numpy(rows).cuda(), torch.from_numpy(layout).cuda()


def deep_gemm(case: Case, sizes: np.ndarray) -> Entry | None:
    """On rows that are already padded to 128 a group."""
    if case.a.dtype != torch.bfloat16 or case.is_gradient or not find_spec("deep_gemm"):
        return None
    import deep_gemm

    rows, layout = padded_layout(sizes)
    x, out = (case.a.new_zeros(len(layout), width) for width in case.b.shape[1:])
    x[rows] = case.a
    form = case.workload.form
    function = getattr(deep_gemm, f"m_grouped_bf16_gemm_{form}_contiguous")
    call = partial(function, x, case.b.mT if form == "nt" else case.b, out, layout)

    def result() -> torch.Tensor:
        call()
        return out[rows]

    return Entry(call, result)


PEERS = {
    "cuBLAS grouped": cublas_grouped,
    "loop": loop,
    "graph loop": partial(graph_loop, streams=1),
    "graph loop, 4 streams": partial(graph_loop, streams=4),
    "PyTorch": pytorch,
    "DeepGEMM": deep_gemm,
}


def checked_calls(case: Case, entrants: dict[str, Callable[..., Any]]) -> dict[str, list[Call]]:
    """Of each one that has the case: a call for each draw of sizes."""
    torch.set_float32_matmul_precision("high" if case.tf32 else "highest")
    calls, draws = {}, case.workload.draws()
    for name, prepare in entrants.items():
        entries = [prepare(case, sizes) for sizes in draws]
        if all(entries):
            case.check(name, entries[0].result(), draws[0], slack=0 if prepare is ours else 0.25)
            calls[name] = [entry.call for entry in entries]
    return calls


def best_peer(times: dict[str, float]) -> str:
    return min((name for name in times if name in PEERS), key=times.get)
