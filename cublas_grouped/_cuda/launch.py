"""Loads kernels and launches them. Arguments stay packed between launches, to save host time."""

import ctypes
from collections.abc import Sequence
from ctypes import c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

from . import driver, install
from .compiler import Variant, cubin
from .device import Device
from .stream import Stream
from .tape import Tape


class _Attribute(ctypes.Structure):
    """Mirrors the driver's `CUlaunchAttribute`."""

    _fields_ = (("id", c_uint32), ("value", c_uint64 * 8))


class Configuration(ctypes.Structure):
    """Mirrors the driver's `CUlaunchConfig`."""

    _fields_ = (
        ("blocks", c_uint32),
        ("grid_y_and_z", c_uint32 * 2),
        ("block", c_uint32 * 3),
        ("shared_bytes", c_uint32),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", c_uint32),
    )


@cache
def _load(variant: Variant, device: Device, shared_bytes: int) -> c_void_p:
    binary = cubin(variant, install.architecture(device.compute_capability))
    limit = driver.bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    with driver.outside_capture():
        module = driver.call("cuModuleLoadData", binary)
        function = driver.call("cuModuleGetFunction", module, variant.name.encode())
        driver.call("cuFuncSetAttribute", function, limit, shared_bytes)
    return c_void_p(int(function))


class Launcher:
    """Launches a kernel with whatever its ctypes `parameters` hold by then. Not thread-safe.

    With `use_pdl`, programmatic dependent launch, it may overlap the kernel before it, and has to
    wait for that by itself.
    """

    def __init__(
        self,
        variant: Variant,
        device: Device,
        parameters: Sequence[Any],
        blocks: int,
        threads: int,
        shared_bytes: int = 0,
        use_pdl: bool = False,
    ) -> None:
        names = driver.bindings().CUlaunchAttributeID
        overlap = _Attribute(names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, (1,))
        self.configuration = Configuration(
            blocks,
            (1, 1),
            (threads, 1, 1),
            shared_bytes,
            None,
            ctypes.pointer(overlap),
            use_pdl and device.compute_capability >= (9, 0),
        )
        self._parameters, self.function = parameters, _load(variant, device, shared_bytes)
        self._arguments = (
            ctypes.byref(self.configuration),
            self.function,
            (c_void_p * len(parameters))(*map(ctypes.addressof, parameters)),
            None,
        )
        self._launch = driver.entry_point("cuLaunchKernelEx", may_block=True)

    def step(self, stream: Stream) -> None:
        self.launch(stream.handle)

    def launch(self, stream: int) -> None:
        if type(stream) is Tape:
            return stream.launch(self, self.configuration, self._parameters)
        self.configuration.stream = stream
        if status := self._launch(*self._arguments):
            raise driver.failure("cuLaunchKernelEx", status)
