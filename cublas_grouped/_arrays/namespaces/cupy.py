"""CuPy's array functions. From release 14 on, its sort does not wait for the GPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cupy
from numpy.typing import NDArray

from ..._cuda import lifetime
from ..._cuda.stream import identity
from ..cupy import LIBRARY
from .numpy import Namespace


class CuPy(Namespace):
    """Has CuPy's functions where they differ from NumPy's."""

    xp = cupy

    def device(self, x: Any) -> int:
        return int(x.data.device_id)

    @contextmanager
    def working_on(self, x: Any) -> Iterator[None]:
        """Makes the array's device current. A graph that is being captured keeps all new arrays.

        CuPy's pool knows nothing of graphs. It would hand a temporary's memory to the user's next
        array, which every replay would then overwrite.
        """
        with x.device:
            stream = LIBRARY.current_stream(self.device(x))
            if identity(stream) is not None:  # it is not capturing
                yield
                return
            allocate, kept = cupy.cuda.get_allocator(), list[object]()
            lifetime.hold_for_graph(stream, kept)

            def allocate_and_keep(nbytes: int) -> object:
                kept.append(memory := allocate(nbytes))
                return memory

            with cupy.cuda.using_allocator(allocate_and_keep):
                yield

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
