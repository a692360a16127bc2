"""A product whose rows pick their matrix. It is the ragged product with ids in place of sizes.

It has two of that one's forms. With a stack as `b` it is `gather_matmul`. With a matrix it adds up
the outer products of each group's rows, which is the stack's gradient. So its gradients, of any
order, are calls of itself.
"""

from typing import Any

from .._arguments import gather as arguments
from .._arguments.gather import GatherArrays
from .._arrays.namespaces import namespace_of
from .._core.spec import Spec
from .._runtime import gather as plans
from .._runtime.checked import CheckedCall
from . import vmap
from .operation import Arrays, Checked, Framework, Operand, Operation
from .planned import Planned
from .ragged import Ragged


class Gather(Ragged):
    """Multiplies rows by the matrices that they pick.

    With a matrix as `b`, its spec's `held` is the number of groups.
    """

    name, roles, integers = "gather_matmul", ("a", "b", "bias?", "ids"), 0
    has_arena = True
    copied_roles = uncast_roles = (roles.index("ids"),)

    def count_slots(self, arrays: Arrays) -> Any:
        return GatherArrays(*arrays).ids.shape[0]

    def names(self, arrays: Arrays, spec: Spec) -> list[str]:
        return [*super().names(arrays, spec), spec.names.split()[-1]]

    def count_groups(self, sizes: Any, spec: Spec) -> int:
        return spec.held

    def check(self, arrays: Arrays, spec: Spec) -> Checked:
        return Planned.check(self, arrays, spec)

    def parse(self, arrays: Arrays, spec: Spec, out: Any = None, beta: Any = 0.0) -> CheckedCall:
        call, gathering, views, target = arguments.parse(arrays, spec, out and out[0], beta)
        return plans.checked_call(call, gathering, views, target, spec)

    def is_gradient_transposed(self, operand: Operand, spec: Spec) -> bool:
        """Returns False for rows, which are sorted as rows whatever their layout."""
        return len(operand.shape) == 3 and operand.is_transposed

    def over_same_groups(
        self, framework: Framework, arrays: Arrays, groups: int, spec: Spec
    ) -> Any:
        held = groups if GatherArrays(*arrays).b.ndim == 2 else -1
        return framework.apply(self, arrays, spec._replace(held=held))[0]

    def batched(self, framework: Framework, arrays: Arrays, spec: Spec) -> list[Any]:
        """Returns the result of one call on all rows. Each batch may bring groups of its own."""
        a, b, bias, ids = arrays
        has_ragged_k = len(b.shape) == 2
        if has_ragged_k or b.is_mapped or (bias and bias.is_mapped):
            groups = spec.held if has_ragged_k else b.shape[0]
            others = b.folded(0), bias and bias.folded(0), _numbered_through(ids, groups)
            spec = spec._replace(held=groups * a.size) if has_ragged_k else spec
        else:
            others = b.value, bias and bias.value, ids.folded(0)
        (y,) = framework.apply(self, (a.folded(0), *others), spec)
        return [vmap.split(y, a, 0, groups if has_ragged_k else a.shape[0])]

    def axes(self, arrays: Arrays, spec: Spec) -> Any:
        return Operation.axes(self, arrays, spec)

    def row_major(self, arrays: Arrays, spec: Spec) -> tuple[Arrays, Spec]:
        return arrays, spec


def _numbered_through(ids: vmap.Batched, groups: int) -> Any:
    """Returns the ids of all batches in one vector, with each batch's groups after the last's."""
    ns = namespace_of(ids.value)
    own = ns.cast(ids.broadcast(), ns.index_type)
    shifted = own + ns.arange(ids.size, own)[:, None] * groups
    return ns.xp.where((own >= 0) & (own < groups), shifted, -1).reshape(ids.size * ids.shape[0])


GATHER = Gather()
