"""GPU arrays that offer only `__cuda_array_interface__`, as Numba's do."""

from typing import Any

import numpy as np

from .._core.dtypes import from_numpy
from .._core.problem import View, contiguous_strides
from .._cuda import driver
from .._cuda.device import current_device
from .dlpack import DLPack, Export
from .library import UnusableArray


class CudaInterface(DLPack):
    """Adapts arrays that offer `__cuda_array_interface__` and nothing else that we know."""

    name = "__cuda_array_interface__"

    def view(self, array: Any) -> View:
        interface = array.__cuda_array_interface__
        if interface.get("mask") is not None:
            raise UnusableArray("is a masked array, whose mask would be lost.")
        (pointer, is_read_only), shape = interface["data"], tuple(interface["shape"])
        dtype = from_numpy(np.dtype(interface["typestr"]))
        strides = tuple(interface.get("strides") or contiguous_strides(shape, dtype.size))
        device = current_device()  # an empty array has no address to ask about
        if pointer:
            ordinal = driver.bindings().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
            device = int(driver.call("cuPointerGetAttribute", ordinal, pointer))
        export = Export(array, interface, not is_read_only)
        return View(export, pointer or 0, shape, strides, dtype, device)

    def stream_of(self, view: View) -> int | None:
        """Returns the stream that the interface names.

        Its numbers for the default streams are the driver's.
        """
        return view.array.capsule.get("stream")  # type: ignore[no-any-return]


LIBRARY = CudaInterface()
