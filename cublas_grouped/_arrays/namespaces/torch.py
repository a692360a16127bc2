"""PyTorch's array functions."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from numpy.typing import NDArray

from ..._core.problem import HOST
from .. import torch_private as private
from ..library import UnusableArray
from ..torch import LIBRARY, is_eager
from .numpy import Namespace


class PyTorch(Namespace):
    """Has PyTorch's functions where they differ from NumPy's."""

    xp = torch

    def device(self, x: Any) -> int | None:
        return None if x.is_meta else x.get_device()

    def working_on(self, x: Any) -> AbstractContextManager[object]:
        return nullcontext()

    def plain(self, x: Any) -> Any:
        if type(x).__name__ == "DTensor":
            raise UnusableArray(
                "is a DTensor, but each rank has to pass its to_local(). For experts that are "
                "sharded over ranks, use cublas_grouped.distributed.moe."
            )
        if is_eager([x]):
            x = x.resolve_neg()
            with torch.no_grad():
                LIBRARY.view(x)  # which refuses what no kernel could read
        return x

    def detached(self, x: Any) -> Any:
        return x.detach() if x.requires_grad else x

    def suits_kernels(self, arrays: Sequence[Any]) -> bool:
        if not is_eager(arrays) or private.is_in_forward_mode():
            return False
        is_recording = torch.is_grad_enabled()
        return all(
            x.get_device() != HOST and not (x.is_neg() or (is_recording and x.requires_grad))
            for x in arrays
        )

    def from_host(self, values: NDArray[Any], like: Any) -> Any:
        dtype = getattr(torch, values.dtype.name)
        is_on_gpu = self.device(like) not in (None, HOST)
        if is_on_gpu and values.size and not private.is_recording_operators():
            data = LIBRARY.upload(values.tobytes(), like.get_device())
            return data.view(dtype).view(values.shape)
        bits = torch.from_numpy(values.view(f"int{8 * values.itemsize}"))  # it knows no bfloat16
        return bits.view(dtype).to(like.device)

    def dense_copy(self, x: Any) -> Any:
        return x.detach().resolve_conj().clone(memory_format=torch.contiguous_format)

    def as_result(self, x: Any) -> Any:
        return x.contiguous().detach()  # autograd forbids writing to a view that a node has made

    def from_dlpack(self, x: Any) -> Any:
        return torch.from_dlpack(x).clone()

    def dtype(self, name: str) -> Any:
        return getattr(torch, name)

    def ones(self, shape: tuple[int, ...], like: Any) -> Any:
        return like.new_ones(shape)

    def cast(self, x: Any, name: str) -> Any:
        """Casts only if the type differs.

        With a `to` that does nothing, PyTorch 2.11 compiles a step's gradient to zeros.
        """
        dtype = getattr(torch, name)
        return x if x.dtype == dtype else x.to(dtype)

    def empty_like(self, x: Any) -> Any:
        return x.new_empty(x.shape)

    def spaced_rows(self, span: Any, count: int, length: int, pitch: int) -> Any:
        return span.unfold(0, length, pitch)

    def arange(self, count: int, like: Any) -> Any:
        return torch.arange(count, dtype=like.dtype, device=like.device)

    def sort(self, keys: Any) -> tuple[Any, Any]:
        return keys.sort(stable=True)  # type: ignore[no-any-return]

    def inverse(self, permutation: Any) -> Any:
        return permutation.scatter(0, permutation, self.arange(permutation.shape[0], permutation))

    def take(self, x: Any, indices: Any) -> Any:
        """Picks rows.

        Under torch.func the indices are widened, since vmap takes no narrow ones in PyTorch 2.4.
        """
        return x.index_select(0, indices.long() if private.is_under_torch_func() else indices)

    def multiply(self, x: Any, wide: Any) -> Any:
        return x * wide

    def sigmoid(self, x: Any) -> Any:
        return x.sigmoid()

    def erfc(self, x: Any) -> Any:
        return x.erfc()


NAMESPACE = PyTorch()
