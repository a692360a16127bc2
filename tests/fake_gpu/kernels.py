"""What each kernel's source needs of a launch, and what it promises to do. Written from the CUDA.

Structs are read through the package's own classes, which `test_struct_layouts` ties to the C ones.
"""

import ctypes
import re
from functools import cache

from cublas_grouped._backends.common import structs
from cublas_grouped._cuda import compiler

from .copies import Copies
from .lists import Lists
from .passes import Passes
from .ragged import Ragged
from .tensor_maps import TensorMap


@cache
def _declaration(name):
    parameters = re.search(rf"\b{name}\(([^)]*)\) {{", compiler.source(name))[1].split(",")
    return [text.split()[-2] for text in parameters]


def parameters_of(name, macros):
    """The types that the kernel declares."""
    kinds = {
        "TensorMap": TensorMap,
        "u32": ctypes.c_uint32,
        "u64": ctypes.c_uint64,
        "double": ctypes.c_double,
        "Repacked": structs.QuantizedWeights,
    }
    kinds["AlternatingMap"], kinds["Chunk"] = TensorMap, ctypes.c_ubyte * 3968
    kinds["Weights"], kinds["Right"] = TensorMap, structs.DenseWeights
    if "TWO_STACKS" in macros:
        kinds["Weights"] = TensorMap * 2
    if "FORMAT" in macros:
        kinds["Weights"] = kinds["Right"] = structs.QuantizedWeights
    names = (macros.get(text, text).partition("<")[0] for text in _declaration(name))
    return [
        ctypes.c_uint64 if text[-1] == "*" else kinds.get(text) or getattr(structs, text)
        for text in names
    ]


def run(launch):
    body = compiler.source(launch.name).partition('extern "C"')[2]
    waits = re.search(r"\b(wait_for_earlier_grids|begin_pass|run)\(", body)
    assert waits or not launch.overlaps, "it would run ahead of the work before it"
    if hasattr(Passes, launch.name):
        values = (getattr(each, "value", each) for each in launch.parameters)
        getattr(Passes(launch), launch.name)(*values)
    else:
        (family,) = (each for each in (Ragged, Lists, Copies) if hasattr(each, launch.name))
        getattr(family(launch), launch.name)(*launch.parameters)
