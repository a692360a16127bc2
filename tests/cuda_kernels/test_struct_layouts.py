"""Each class that stands for a kernel's parameter has the layout of its C struct."""

import ctypes

import pytest

import cublas_grouped as cg
from cublas_grouped._backends.common import (
    convert_gpu,
    ragged_launch,
    structs,
)
from cublas_grouped._backends.cublas import fill, group_pointers
from cublas_grouped._backends.hopper import lists as hopper_list
from cublas_grouped._core.dtypes import (
    FLOAT16,
    FLOAT32,
)
from cublas_grouped._cuda import compiler, install
from cublas_grouped._quant.formats import FORMATS

pytestmark = pytest.mark.skipif(bool(install.nvrtc().error), reason="needs NVRTC")


def assertions(name, struct, path="", start=0):
    """That each field of a class, and of those within it, lies in the C struct as in Python."""
    if not path:
        yield f"sizeof({name}) == {ctypes.sizeof(struct)}"
    for field, kind in (each for each in struct._fields_ if each[0] != "_padding"):
        member, offset = f"{path}{field}", start + getattr(struct, field).offset
        yield f"OFFSET({name}, {member}) == {offset}"
        yield f"sizeof((({name}*)0)->{member}) == {ctypes.sizeof(kind)}"
        yield f"kSame<decltype((({name}*)0)->{member}), double> == {int(kind is ctypes.c_double)}"
        if issubclass(kind, ctypes.Array):
            member, kind = f"{member}[0]", kind._type_
        if issubclass(kind, ctypes.Structure):
            yield from assertions(name, kind, f"{member}.", offset)


PARAMETERS = [
    (ragged_launch.sum_variant(FLOAT32, FLOAT32), ["Problem", "DenseWeights", "Matrices"]),
    (hopper_list.variant(FLOAT16, FLOAT16, {1}), ["Pair", "List"]),
    (fill.variant(FLOAT32, FLOAT32), ["BlendJob", "FillJob"]),
    (compiler.Variant.of("convert_rows", SOURCE="u8", TARGET="u8"), ["Rows"]),
    (group_pointers.VARIANT, ["PointerJob"]),
    (
        convert_gpu.variant(FORMATS["mxfp4"], "Plain<float32>", "Repacked"),
        ["ConvertJob", "Coded", "Plain<float>", "Checkpoint<float>", "QuantizedWeights<mxfp4>"],
    ),
]


@pytest.mark.parametrize(("variant", "names"), PARAMETERS, ids=[x.name for x, _ in PARAMETERS])
def test_each_class_has_the_layout_of_its_c_struct(variant, names, monkeypatch):
    lines = [compiler.source(variant.name).partition('extern "C"')[0]]  # without the kernel
    lines.append("#define OFFSET(T, member) u64(__INTADDR__(&((T*)0)->member))")
    for name in names:
        struct = getattr(structs, name.partition("<")[0])
        lines += (f"static_assert({each});" for each in assertions(name, struct))
    monkeypatch.setattr(compiler, "source", lambda name: "\n".join(lines))
    assert compiler.build(variant, "sm_90a")[0]
    lines.append(f"static_assert(OFFSET({name}, {struct._fields_[1][0]}) == 0);")
    with pytest.raises(cg.BackendError, match="static assertion failed"):
        compiler.build(variant, "sm_90a")


def test_no_class_is_left_out_of_that():
    def within(kind):
        if issubclass(kind, ctypes.Array):
            return within(kind._type_)
        return {kind}.union(*(within(each) for _, each in getattr(kind, "_fields_", ())))

    roots = (getattr(structs, x.partition("<")[0]) for _, names in PARAMETERS for x in names)
    ours = {x for x in vars(structs).values() if getattr(x, "_fields_", None)}
    assert ours <= set().union(*map(within, roots))
