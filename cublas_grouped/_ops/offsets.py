"""The offsets of rows that are sorted by expert already, from their sizes in any form."""

from collections.abc import Sequence
from typing import Any

from .._arguments import operands, routed, sizes
from .._core.dtypes import EXACT, FLOAT32
from .._core.problem import Form, Product
from .._core.spec import Spec
from .._runtime import offsets as plans
from .._runtime.checked import CheckedCall
from .operation import Arrays, Checked, Framework, Result, Saved
from .planned import Planned


class Offsets(Planned):
    """Checks and clamps sizes as a ragged product would, once for all of a layer's products.

    The rows only lend their number and their device. Its spec's `held` is the number of groups.
    """

    name, spec, roles = "group_offsets", Spec, ("rows", "sizes")
    integers, is_promoted = 1, False

    def results(self, arrays: Arrays, spec: Spec) -> list[Result]:
        return [Result((spec.held + 1,), "int32")]

    def flops(self, arrays: Arrays, spec: Spec) -> int:
        return 0

    def _read(self, arrays: Arrays, spec: Spec) -> tuple[Any, Product]:
        """Checks the sizes, and returns the call and a product with them that has no columns."""
        rows, given = arrays
        call, view = operands.begin_with(rows, "rows")
        operands.check_rank(view, "rows", 2)
        axis = sizes.Axis(view.shape[0], "rows", "rows", spec.held, "w_in")
        groups, entries, encoding = sizes.read(call, given, spec.names.split()[-1], spec, axis)
        a, b = (routed.temporary(call, x, FLOAT32) for x in ((axis.length, 0), (groups, 0, 0)))
        product = Product(a, b, a, None, 1.0, 0.0, EXACT[FLOAT32], Form.ROWS, entries, encoding)
        product.reports_bad_sizes = product.has_sizes_on_gpu and not spec.clamps
        return call, product

    def parse(self, arrays: Arrays, spec: Spec, out: Any = None, beta: Any = 0.0) -> CheckedCall:
        return plans.checked_call(*self._read(arrays, spec), spec, arrays[-1]).writing_to(out)

    def check(self, arrays: Arrays, spec: Spec) -> Checked:
        (rows, given), (_, product) = arrays, self._read(arrays, spec)
        assert product.sizes is not None
        checked = rows, given if product.has_sizes_on_gpu else product.sizes.array
        return Checked(
            lambda _: set(), checked, spec._replace(encoding=product.encoding, clamps=True)
        )

    def dependencies(
        self, wanted: Sequence[bool], spec: Any
    ) -> tuple[Sequence[bool], Sequence[bool]]:
        return [False, False], [False]

    def gradients(self, dys: Arrays, saved: Saved) -> list[Any]:
        return [None, None]

    def tangents(self, *_: Any) -> list[list[Any]]:
        return [[]]

    def batched(self, framework: Framework, arrays: Arrays, spec: Spec) -> list[Any]:
        rows, given = arrays
        one = rows.value[0] if rows.is_mapped else rows.value
        batches = given.value if given.is_mapped else [given.value]
        offsets = framework.xp.stack([framework.apply(self, (one, x), spec)[0] for x in batches])
        return [framework.xp.broadcast_to(offsets, (given.size, spec.held + 1))]


OFFSETS = Offsets()
