"""Has JAX's CPU backend run our handler for XLA, with the fake driver in the real one's place."""

import ctypes
import math
from contextlib import contextmanager
from ctypes import CFUNCTYPE, c_uint64

import jax
import pytest

from cublas_grouped._frameworks import xla, xla_handler

from . import memory
from .native import failures


@CFUNCTYPE(c_uint64, c_uint64, c_uint64)
def _lend(key, bases):
    """Where the handler would ask for a stream. Only this call's buffers may then be touched."""
    count = sum((c_uint64 * 2).from_address(key + 8))
    shapes = (c_uint64 * 6 * count).from_address(key + 24)
    sizes = [xla_handler._TYPES[x[0]].size * math.prod(x[2 : 2 + x[1]]) for x in shapes]
    pointers = (c_uint64 * count).from_address(bases + 16)
    ctypes.memset(pointers[-1], 0xFF, sizes[-1])  # the scratch
    memory.lend(zip(pointers, sizes, strict=True), 0)
    return 0


@contextmanager
def through_the_handler():
    lend = ctypes.cast(_lend, ctypes.c_void_p).value
    ask, lower = "@get_stream(%Frame %f, ptr %bases)\n", xla.call
    source = xla_handler.SOURCE.replace(
        ask,
        f"inttoptr (i64 {lend} to ptr)(ptr %key, ptr %bases)\n",
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(xla, "call", lambda *x, on_host, **rest: lower(*x, on_host=False, **rest))
        patch.setattr(xla, "can_launch", lambda *x, ask=xla.can_launch: ask(*x[:2], False))
        xla_handler.register("cpu", source)
        jax.clear_caches()
        try:
            yield
        finally:
            jax.clear_caches()
            memory.lend([], 0)
            if failures:
                raise failures.pop()
