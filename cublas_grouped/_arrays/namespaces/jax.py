"""JAX's array functions."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
from numpy.typing import NDArray

from ..._core.problem import HOST
from ..jax import LIBRARY, put_beside
from .numpy import Namespace


class Jax(Namespace):
    """Has JAX's functions where they differ from NumPy's."""

    xp = jnp

    @property
    def index_type(self) -> str:  # type: ignore[override]
        return "int64" if jax.config.jax_enable_x64 else "int32"

    def device(self, x: Any) -> int | None:
        if LIBRARY.is_tracing([x], ()):
            return None
        return HOST if x.device.platform == "cpu" else int(x.device.local_hardware_id)

    def working_on(self, x: Any) -> AbstractContextManager[object]:
        return nullcontext()

    def plain(self, x: Any) -> Any:
        """Gathers the array if it is sharded, which neither a product nor a sort takes."""
        return jax.sharding.reshard(x, jax.P()) if any(jax.typeof(x).sharding.spec) else x

    def detached(self, x: Any) -> Any:
        return jax.lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x

    def from_host(self, values: NDArray[Any], like: Any) -> Any:
        return jax.device_put(values) if self.device(like) is None else put_beside(values, like)

    def as_result(self, x: Any) -> Any:
        return x

    def from_dlpack(self, x: Any) -> Any:
        """Copies another library's GPU array. JAX's own `copy` argument works only on the CPU."""
        return jnp.from_dlpack(x).copy()

    def cast(self, x: Any, name: str) -> Any:
        return x.astype(jax.dtypes.canonicalize_dtype(name))

    def spaced_rows(self, span: Any, count: int, length: int, pitch: int) -> Any:
        return jnp.pad(span, (0, pitch - length)).reshape(count, pitch)[:, :length]

    def starts(self, keys: Any, groups: int) -> Any:
        """Finds the groups without JAX's default searchsorted, which is a loop and takes no length
        that is a symbol.
        """
        firsts = self.arange(groups + 1, keys)
        if jax.export.is_symbolic_dim(keys.shape[0]):
            return (keys < firsts[:, None]).sum(1, dtype=keys.dtype)
        return jnp.searchsorted(keys, firsts, method="scan_unrolled")

    def sort(self, keys: Any) -> tuple[Any, Any]:
        order = jnp.argsort(keys, stable=True)
        return self.rows(keys, order), order

    def inverse(self, permutation: Any) -> Any:
        places = self.arange(permutation.shape[0], permutation)
        return permutation.at[permutation].set(places, unique_indices=True)

    def rows(self, x: Any, permutation: Any, repeats: int = 1) -> Any:
        """Permutes the rows by unique indices.

        With indices that repeat, the transpose would add with atomics.
        """
        repeated = jnp.repeat(x, repeats, 0) if repeats > 1 else x
        return repeated.at[permutation].get(unique_indices=True)

    def sigmoid(self, x: Any) -> Any:
        return jax.nn.sigmoid(x)

    def erfc(self, x: Any) -> Any:
        return jax.lax.erfc(x)


NAMESPACE = Jax()
