"""The handler for XLA agrees with jaxlib's own header, and is safe to start."""

import re
import subprocess

import processes
import pytest

import cublas_grouped as cg

jax, llvm = pytest.importorskip("jax"), pytest.importorskip("llvmlite.binding")

from jax_programs import FUNCTIONS, arguments  # noqa: E402

from cublas_grouped._frameworks import xla_handler  # noqa: E402

# Each type of xla_handler.ll, a struct of c_api.h that it stands for, and its members in order.
# Most have the `START`.
START = "struct_size extension_start"
STRUCTS = [
    ("Api", "Api", f"{START} api_version internal_api XLA_FFI_Error_Create"),
    ("Version", "Api_Version", f"{START} major_version minor_version"),
    (
        "Extension",
        "Metadata_Extension",
        "extension_base extension_base.type extension_base.next metadata",
    ),
    ("Metadata", "Metadata", "struct_size api_version traits"),
    ("Frame", "CallFrame", f"{START} api ctx stage args rets attrs"),
    ("Buffers", "Args", f"{START} size types args"),
    ("Buffers", "Rets", f"{START} size types rets"),
    ("Attributes", "Attrs", f"{START} size types names attrs"),
    ("Buffer", "Buffer", f"{START} dtype data rank dims"),
    ("Text", "ByteSpan", "ptr len"),
    ("Request", "Stream_Get_Args", f"{START} ctx stream"),
    ("Request", "Error_Create_Args", f"{START} message errc"),
]

# What the header has to give for each number that stands in the handler's code.
NUMBERS = {
    "XLA_FFI_API_MAJOR": r"store %Version { i64 \d+, ptr null, i32 (\d+)",
    "XLA_FFI_Api_Version_STRUCT_SIZE": r"store %Version { i64 (\d+)",
    "XLA_FFI_Extension_Metadata": r"%wants_metadata = icmp eq i32 %kind, (\d+)",
    "XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE": r"store i32 (\d+), ptr %traits",
    "XLA_FFI_AttrType_STRING": r"%is_text = icmp eq i32 %its_kind, (\d+)",
    "XLA_FFI_ExecutionStage_INITIALIZE": r"%is_initializing = icmp eq i32 %stage, (\d+)",
    "XLA_FFI_Error_Code_FAILED_PRECONDITION": r"inttoptr \(i64 (\d+) to ptr\)",
    "XLA_FFI_Stream_Get_Args_STRUCT_SIZE": r"%Request { i64 (\d+), .*%context",
    "XLA_FFI_Error_Create_Args_STRUCT_SIZE": r"%Request { i64 (\d+), .*%message",
    "NUMBER(XLA_FFI_Stream_Get)": r"%error = call ptr @ask\(.*i64 (\d+),.*\n  %answer",
    "NUMBER(XLA_FFI_Error_Create)": r"%error = call ptr @ask\(.*i64 (\d+),.*\n  ret",
}
HEAD = """
#include <cstddef>
#include "xla/ffi/api/c_api.h"
#define NUMBER(f) (offsetof(XLA_FFI_Api, f) - offsetof(XLA_FFI_Api, XLA_FFI_Error_Create)) / 8
"""


def offsets_in_the_handler(source):
    """Returns the offsets of each type's members, as LLVM lays them out."""
    llvm.initialize_native_target()
    layout = llvm.Target.from_default_triple().create_target_machine().target_data
    names = sorted({name for name, *_ in STRUCTS})
    probes = "".join(f"@probe{name} = external global %{name}\n" for name in names)
    module, offsets = llvm.parse_assembly(source + probes, llvm.create_context()), {}
    for name in names:
        kind = module.get_global_variable(f"probe{name}").global_value_type
        offsets[name] = [layout.get_element_offset(kind, i) for i in range(len([*kind.elements]))]
    return offsets


def disagreements(source):
    """Returns the compiler's errors for claims about the header that follow from the source."""
    offsets, claims = offsets_in_the_handler(source), []
    for name, struct, members in STRUCTS:
        for member, offset in zip(members.split(), offsets[name], strict=True):
            claims.append(f"offsetof(XLA_FFI_{struct}, {member}) == {offset}")
    claims += (f"{name} == {re.search(where, source)[1]}" for name, where in NUMBERS.items())
    for number, dtype in xla_handler._TYPES.items():
        kind = {"i": "S", "b": "BF"}.get(dtype.name[0], dtype.name[0].upper())
        claims.append(f"XLA_FFI_DataType_{kind}{8 * dtype.size} == {number}")
    text = HEAD + "".join(f"static_assert({claim});\n" for claim in claims)
    command = "g++", "-std=c++17", "-fsyntax-only", f"-I{jax.ffi.include_dir()}", "-xc++", "-"
    compiled = subprocess.run(command, input=text, capture_output=True, text=True)
    return compiled.stderr if compiled.returncode else ""


def test_offsets_and_numbers_are_those_of_jaxlibs_header():
    assert not disagreements(xla_handler.SOURCE)


def test_an_offset_that_differs_is_noticed():
    packed = re.sub(r"%Buffer = type ({.*})", r"%Buffer = type <\1>", xla_handler.SOURCE)
    assert "static assertion failed" in disagreements(packed)


@pytest.mark.gpu("portable")
def test_kernels_are_loaded_before_any_of_a_runs_work(monkeypatch):
    """Work that comes earlier in the program could be a collective, which waits for other ranks."""
    events, plan = [], xla_handler._program
    monkeypatch.setattr(xla_handler, "_program", lambda key: events.append("plan") or plan(key))

    def earlier_work(sizes):
        events.append("work")
        return sizes

    @jax.jit
    def program(x, w, sizes):
        return cg.ragged_matmul(x, w, jax.pure_callback(earlier_work, sizes, sizes), alpha=5)

    program(*arguments("product", 41)).block_until_ready()
    assert events == ["plan", "work"]


@pytest.mark.fake_gpu
def test_no_kernel_overlaps_the_one_that_writes_its_table(fake):
    from fake_gpu.xla import through_the_handler

    fake.launches.clear()
    with through_the_handler():
        jax.block_until_ready(jax.jit(FUNCTIONS["list"])(*arguments("list")))
    *writers, product = fake.launches
    assert {launch.name for launch in writers} == {"write_table"}
    assert product.name == "portable_list" and not product.overlaps


FROM_THREADS = """
import threading, time, jax, numpy as np
from concurrent.futures import ThreadPoolExecutor
from cublas_grouped._cuda import install
if install.driver().error:
    import fake_gpu
    fake_gpu.install()
import cublas_grouped as cg

register, registered, start = jax.ffi.register_ffi_target, [], threading.Barrier(2)
def slowly(name, *rest):
    registered.append(name), time.sleep(0.5), register(name, *rest)
jax.ffi.register_ffi_target = slowly

def first_call(rows):
    given = np.ones((rows, 8), "float32"), np.ones((1, 8, 8), "float32"), np.array([rows], "int32")
    start.wait()
    function = jax.jit(lambda *arrays: cg.ragged_matmul(*arrays))
    function.trace(*given).lower(lowering_platforms=("cuda",))
    return float(function(*given).sum())

with ThreadPoolExecutor(2) as pool:
    print(*pool.map(first_call, (1, 2)), len(registered))
"""


def test_two_threads_compile_their_first_call_at_once():
    pytest.importorskip("cupy")
    assert processes.python(FROM_THREADS).split() == ["64.0", "128.0", "1"]
