"""All of a call but its arrays, checked. It holds only plain values, which frameworks can trace."""

from typing import NamedTuple

from .problem import Encoding

TRANSPOSE, CONJUGATE = 1, 2  # the bits of `op_a` and `op_b`
BACKENDS = ("hopper", "portable", "cublas", "cpu")  # as "auto" prefers them


def backend_for_gradients(backend: str) -> str:
    """Returns the backend for a call's gradients.

    hopper does not support those of some products that it takes.
    """
    return "auto" if backend == "hopper" else backend


def precision_for_gradients(precision: str | None) -> str | None:
    """Returns the precision for a call's gradients, which pass straight through the rounding to
    FP8.
    """
    return None if precision == "fp8" else precision


class Spec(NamedTuple):
    """Holds all of a ragged product but its arrays."""

    names: str  # what errors call a, b, out, bias and the sizes, with spaces between
    encoding: int = Encoding.SIZES
    op_a: int = 0
    op_b: int = 0
    alpha: complex = 1.0
    out_dtype: str | None = None
    precision: str | None = None
    backend: str = "auto"
    clamps: bool = False  # bad sizes silently, where they would otherwise be an error

    # The ragged axis may be cut into equal batches, each with a row of sizes or all with the same.
    # An axis of groups then has the matrices of all batches.
    batches: int = 1
    share: int = 1  # how many batches in a row have the same matrices; 1 if the result has them
    is_group_major: bool = False  # that axis runs over groups and then batches
    held: int = -1  # the matrices of a batch, if the result has them and not one for each size

    # With a format, `b` is the memory of quantized weights.
    format: str | None = None
    k: int = 0
    n: int = 0


class ListSpec(NamedTuple):
    """Holds all of a list but its arrays, with an entry for each pair."""

    ops_a: tuple[int, ...]
    ops_b: tuple[int, ...]
    alphas: tuple[complex, ...]
    out_dtype: str | None = None
    precision: str | None = None
    backend: str = "auto"

    def of(self, pair: int) -> Spec:
        """Returns the spec of one pair as a plain batch."""
        own = self.ops_a[pair], self.ops_b[pair], self.alphas[pair]
        return Spec(
            NAMES[Encoding.SIZES],
            Encoding.SIZES,
            *own,
            self.out_dtype,
            self.precision,
            self.backend,
        )


class SumSpec(NamedTuple):
    """Holds all of a `grouped_gemm` call with `sum_into` but its arrays.

    Its fields are those of `ListSpec`, and then the number of each pair's result.
    """

    ops_a: tuple[int, ...]
    ops_b: tuple[int, ...]
    alphas: tuple[complex, ...]
    out_dtype: str | None
    precision: str | None
    backend: str
    sum_into: tuple[int, ...]

    @classmethod
    def summing(cls, products: ListSpec, sum_into: tuple[int, ...]) -> "SumSpec":
        return cls(*products, sum_into)

    def unsummed(self) -> ListSpec:
        """Returns the spec of the same products, each with a result of its own."""
        return ListSpec._make(self[: len(ListSpec._fields)])


NAMES = {Encoding.SIZES: "a b out bias group_sizes", Encoding.OFFSETS: "a b out bias offsets"}
