"""Builds xla_handler.ll, and makes the programs that it asks for."""

import ctypes
import math
import struct
import threading
from ctypes import CFUNCTYPE, Structure, c_char_p, c_int64, c_void_p
from pathlib import Path
from typing import Any

import jax

from .._arrays.borrowed import LIBRARY
from .._core.dtypes import named
from .._core.errors import BackendError
from .._core.locks import once
from .._core.problem import View
from .._cuda import driver, install
from .._cuda.device import current_device, probe
from .._cuda.program import Program
from .._cuda.tape import Tape
from . import xla_calls

# XLA names it when a program is loaded without it, which tells the user what to call.
TARGET = "cublas_grouped.integrations.register_jax"
SOURCE = Path(__file__).with_suffix(".ll").read_text()

_HEAD, _SHAPE = struct.Struct("8x2q"), struct.Struct("6q")
_TYPES = {  # XLA_FFI_DataType
    **{2 + i: named(f"int{8 << i}", 1 << i) for i in range(4)},
    **{6 + i: named(f"uint{8 << i}", 1 << i) for i in range(4)},
    **{10 + i: named(f"float{16 << i}", 2 << i) for i in range(3)},
    **{15: named("complex64", 8), 16: named("bfloat16", 2), 18: named("complex128", 16)},
}


class _Text(Structure):
    """Mirrors `%Text` in xla_handler.ll."""

    _fields_ = (("data", c_char_p), ("nbytes", c_int64))


class _Entry(Structure):
    """Mirrors `%Entry` in xla_handler.ll, which holds one program or one error."""

    _fields_ = (
        ("next", c_void_p),
        ("message", c_char_p),  # of an error, in place of all that follows
        ("key", _Text),
        ("image", _Text),
        ("relocations", _Text),
        ("first_call", c_int64),
        ("calls", c_int64),
    )


_entries: list[tuple[_Entry, Program]] = []  # nothing tells when XLA is done with one
_errors: dict[int, _Entry] = {}  # the latest of each thread


def _program(key: bytes) -> Program:
    """Returns the program for a key, which has the buffers' types and shapes and then the
    description.
    """
    inputs, results = _HEAD.unpack_from(key)
    count, index = inputs + results, current_device()
    end, views = _HEAD.size + count * _SHAPE.size, []
    for kind, rank, *extents in _SHAPE.iter_unpack(key[_HEAD.size : end]):
        if kind not in _TYPES or rank > len(extents):
            raise BackendError("A buffer has a type or a rank that no operation takes.")
        views.append(View.contiguous(True, 0, tuple(extents[:rank]), _TYPES[kind], index))
    call = xla_calls.read(key[end:].decode(), views[:inputs], views[inputs:-1])

    def record(pointers: list[int], tape: Tape) -> None:
        for view, pointer in zip(views, pointers, strict=True):
            view.pointer = 0 if 0 in view.shape else pointer
        LIBRARY.lent.stream = tape
        call.run()

    nbytes = [math.prod(view.shape) * view.dtype.size for view in views]
    return Program(record, nbytes, probe(index), call.has_counters(sum(nbytes[:-1])))


def _plan(address: int, nbytes: int) -> int:
    """Makes the entry for a key that the handler has not met, and returns its address."""
    try:
        program = _program(key := ctypes.string_at(address, nbytes))
        texts = (_Text(x, len(x)) for x in (key, program.image, program.relocations))
        entry = _Entry(None, None, *texts, program.first_call, program.calls)
        _entries.append((entry, program))
    except BaseException as error:  # none can pass through XLA
        message = f"cublas_grouped: {type(error).__name__}: {error}".encode(errors="replace")
        entry = _errors[threading.get_ident()] = _Entry(None, message)
    return ctypes.addressof(entry)


_PLAN = CFUNCTYPE(c_void_p, c_void_p, c_int64)(_plan)


@once
def _engine(source: str) -> Any:
    """Compiles the handler, and returns the engine that owns its machine code."""
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    (module := llvm.parse_assembly(source)).verify()
    machine = llvm.Target.from_default_triple().create_target_machine(jit=True)
    (engine := llvm.create_mcjit_compiler(module, machine)).finalize_object()
    values = ctypes.cast(_PLAN, c_void_p).value, driver.address_of("cuCtxGetCurrent")
    for name, value in zip(("plan", "get_context"), values, strict=True):
        c_void_p.from_address(engine.get_global_value_address(name)).value = value
    return engine


@once
def register(platform: str = "CUDA", source: str = SOURCE) -> None:
    """Registers the handler with XLA.

    Without a driver it does nothing, so that programs can still be exported.
    """
    if install.driver().error:
        return
    capsule = jax.ffi.pycapsule(_engine(source).get_function_address("handle"))
    jax.ffi.register_ffi_target(TARGET, {"initialize": capsule, "execute": capsule}, platform)
