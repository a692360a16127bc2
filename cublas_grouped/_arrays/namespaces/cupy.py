"""CuPy's array functions. From release 14 on, its sort does not wait for the GPU."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import cupy
from numpy.typing import NDArray

from ..cupy import LIBRARY
from .numpy import Namespace


class CuPy(Namespace):
    xp = cupy

    def device(self, x: Any) -> int:
        return int(x.data.device_id)

    def working_on(self, x: Any) -> AbstractContextManager[object]:
        return x.device  # type: ignore[no-any-return]

    def plain(self, x: Any) -> Any:
        return x

    def suits_kernels(self, arrays: Sequence[Any]) -> bool:
        return True

    def from_host(self, values: NDArray[Any], like: Any) -> Any:
        data = LIBRARY.upload(values.tobytes(), self.device(like))
        return data.view(values.dtype).reshape(values.shape)

    def from_dlpack(self, x: Any) -> Any:
        return cupy.from_dlpack(x).copy()

    def erfc(self, x: Any) -> Any:
        from cupyx.scipy.special import erfc  # which is slow to import

        return erfc(x)


NAMESPACE = CuPy()
