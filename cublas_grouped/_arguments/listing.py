"""A list of products, as `lists.parse` fills it in step by step."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._arrays.library import Call
from .._core.columns import Column
from .._core.dtypes import DType
from .._core.pairs import Matrices, Pairs, Values
from . import options
from .list_options import Settings

if TYPE_CHECKING:
    from .list_results import NewResults
    from .sums import Sums


class Listing:
    """Holds a checked call of `grouped_gemm`, as columns with an entry for each pair.

    An option that the call does not give keeps the default below.
    """

    out: Matrices | None = None
    bias: Matrices | None = None
    alpha: Column = 1.0
    beta: Column = 0.0
    heads: Column | None = None  # as in `Pairs`

    sums: "Sums | None" = None
    targets: Column | None = None  # each pair's result, with `sum_into`
    result_betas: Column = 0.0  # each result's, likewise

    new: "NewResults | None" = None  # if there is no `out`
    parts: Sequence[Pairs] = ()  # the pairs that have elements, by types, to be run in this order

    def __init__(
        self,
        call: Call,
        given: Sequence[Any],
        settings: Settings,
        count: int,
        a: Matrices,
        b: Matrices,
    ) -> None:
        self.call = call
        self.given = given
        self.settings = settings
        self.count = count
        self.a = a  # as it is multiplied
        self.b = b

    def wanted(self) -> DType | None:
        """Returns the type that `out_dtype` asks for."""
        return options.result_type(self.settings.out_dtype)

    def values(self, pointers: Sequence[int] = ()) -> Values:
        """Returns each pair's addresses and factors, given those of the new results' arrays."""
        out = self.new.addresses(pointers) if self.new else self.out and self.out.addresses
        bias = self.bias.addresses if self.bias else 0
        return Values(self.a.addresses, self.b.addresses, out, bias, self.alpha, self.beta)
