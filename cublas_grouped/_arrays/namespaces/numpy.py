"""NumPy's array functions. The other libraries override those that they spell otherwise."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._core.dtypes import BY_NAME
from ..._core.problem import HOST


class Namespace:
    """Has the array functions that steps are written in."""

    xp: Any = np  # for what all spell alike
    index_type = "int64"  # the widest that there is

    def device(self, x: Any) -> int | None:
        """Returns the array's device, or None if it has no one device, or none yet."""
        return HOST

    def working_on(self, x: Any) -> AbstractContextManager[object]:
        """Returns the context that any use of the library's own functions on `x` has to be in."""
        return np.errstate(all="ignore")  # Inf and NaN are values, as they are on a GPU

    def plain(self, x: Any) -> Any:
        """Returns one of the library's own arrays in the form that the other methods need."""
        return np.asarray(x)

    def detached(self, x: Any) -> Any:
        """Returns the array such that no gradient reaches it."""
        return x

    def suits_kernels(self, arrays: Sequence[Any]) -> bool:
        """Returns whether a kernel of ours may stand in for its functions on these arrays."""
        return False

    def from_host(self, values: NDArray[Any], like: Any) -> Any:
        """Returns NumPy's values on the device of `like`.

        They have to be C-contiguous, and nobody else's.
        """
        return values

    def dense_copy(self, x: Any) -> Any:
        """Returns a C-contiguous copy with no history, which any kernel or library can take."""
        return x.copy()

    def as_result(self, x: Any) -> Any:
        """Returns the array as an operation's result has to be, which is C-contiguous."""
        return self.xp.ascontiguousarray(x)

    def from_dlpack(self, x: Any) -> Any:
        """Returns a copy of another library's GPU array."""
        raise NotImplementedError

    def dtype(self, name: str) -> Any:
        """Returns the library's own type of that name."""
        return BY_NAME[name].numpy if name in BY_NAME else np.dtype(name)

    def cast(self, x: Any, name: str) -> Any:
        """Returns the array in the type of that name. It is copied only if it has another."""
        return x.astype(self.dtype(name), copy=False)

    def ones(self, shape: tuple[int, ...], like: Any) -> Any:
        """Returns ones with the type of `like`, and on its device."""
        return self.xp.ones(shape, like.dtype)

    def empty_like(self, x: Any) -> Any:
        """Returns a new C-contiguous array with the shape and the type of `x`."""
        return self.xp.empty(x.shape, x.dtype)

    def spaced_rows(self, span: Any, count: int, length: int, pitch: int) -> Any:
        """Returns a view of `count` rows that start `pitch` elements apart, and fill the `span`."""
        (step,) = span.strides
        return self.xp.lib.stride_tricks.as_strided(span, (count, length), (pitch * step, step))

    def arange(self, count: int, like: Any) -> Any:
        return self.xp.arange(count, dtype=like.dtype)

    def starts(self, keys: Any, groups: int) -> Any:
        """Returns where each group starts, and where the last ends, among sorted keys from -1 to
        `groups`.
        """
        return self.xp.searchsorted(keys, self.arange(groups + 1, keys))

    def sort(self, keys: Any) -> tuple[Any, Any]:
        """Returns the sorted keys, and where each came from. Equal ones keep their order."""
        order = self.xp.argsort(keys, kind="stable")
        return self.rows(keys, order), order

    def inverse(self, permutation: Any) -> Any:
        result = self.xp.empty_like(permutation)
        result[permutation] = self.arange(len(permutation), permutation)
        return result

    def rows(self, x: Any, permutation: Any, repeats: int = 1) -> Any:
        """Permutes them into a C-contiguous array, as if each stood there `repeats` times."""
        return self.take(x, permutation // repeats if repeats > 1 else permutation)

    def take(self, x: Any, indices: Any) -> Any:
        return x.take(indices, 0)

    def multiply(self, x: Any, wide: Any) -> Any:
        """Returns the product of two arrays, in the type of `wide`."""
        return x.astype(wide.dtype, copy=False) * wide

    def sigmoid(self, x: Any) -> Any:
        return 1 / (1 + self.xp.exp(-x))

    def erfc(self, x: Any) -> Any:
        return np.vectorize(math.erfc, [x.dtype])(x)


NAMESPACE = Namespace()
