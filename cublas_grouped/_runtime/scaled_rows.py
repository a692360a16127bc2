"""The plans of calls on rows in e4m3: converting them, and multiplying by them.

The strides of their scales follow from their number, so only a call with as many is a repeat.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from .._arrays.library import Call
from .._backends.common import Launch
from .._backends.common.rows import Rows, convert
from .._core.problem import Product, ScaledRows, View
from .._core.spec import Spec
from .._cuda.device import Device
from . import ragged
from .checked import CheckedCall, Input, Output
from .planning import Launches, LaunchPlan


def _views(rows: Rows) -> Sequence[View]:
    return [rows] if isinstance(rows, View) else rows


def _moved(layouts: Sequence[View], addresses: Sequence[int]) -> Rows:
    """Returns rows at these addresses, which are those of plain values or of codes and scales."""
    views = [view.at(at, view.device) for view, at in zip(layouts, addresses, strict=True)]
    return views[0] if len(views) == 1 else ScaledRows(*views)


def _layouts(rows: Rows) -> list[View]:
    """Returns the rows' views without their arrays, which a launch must not keep alive."""
    return [view.at(0, view.device) for view in _views(rows)]


class _ConversionPlan(LaunchPlan):
    """Converts rows with one pass, and so has no backend."""

    def __init__(self, source: Rows, target: Rows, device: Device | None) -> None:
        self._source, self._target = _layouts(source), _layouts(target)

    def backends(self, length: int) -> set[str]:
        return set()

    def prepare(self) -> Launches:
        def launch(length: int, *arguments: Any) -> None:
            (*addresses, stream), count = arguments, len(self._source)
            source = _moved(self._source, addresses[:count])
            convert(source, _moved(self._target, addresses[count:]), stream)

        return Launches.always(launch)


def checked_conversion(call: Call, source: Rows, outputs: Sequence[Output]) -> CheckedCall:
    """Describes a conversion. Its `outputs` are plain rows, or codes and then scales by block."""
    first, *scales = (View.contiguous(True, 0, x.shape, x.dtype, call.device) for x in outputs)
    target = ScaledRows(first, scales[0].transposed()) if scales else first
    inputs = [Input(view.pointer) for view in _views(source)]
    make_plan = partial(_ConversionPlan, source, target)
    return CheckedCall(call, None, make_plan, source.shape[0], inputs, outputs)


class _ScaledPlan(ragged.RaggedPlan):
    """Holds the backends of a product of scaled rows.

    Its launches take the address of the codes as `a`, and that of the scales as the group offset.
    """

    def prepare(self) -> Launches:
        assert self.product.scaled is not None
        layouts = _layouts(self.product.scaled)
        plain = ragged.RaggedPlan(self.product, self._backend, self._device).shared_launches()

        def with_scales(multiply: Launch) -> Launch:
            def launch(
                length: int, codes: int, b: int, out: int, bias: int, sizes: Any, scales: int,
                *rest: Any,
            ) -> None:  # fmt: skip
                multiply(length, _moved(layouts, (codes, scales)), b, out, bias, sizes, 0, *rest)

            return launch

        return Launches(plain.short_length, with_scales(plain.short), with_scales(plain.long))


def checked_product(call: Call, product: Product, spec: Spec, given_sizes: Any) -> CheckedCall:
    """Describes a product whose inputs are the codes, b, the bias, the sizes and the scales."""
    assert product.scaled is not None
    checked, (codes, scales) = ragged.checked_call(call, product, spec, given_sizes), product.scaled
    (_, b, bias, sizes, _), (result,) = checked.inputs, filter(None, checked.outputs)
    return replace(
        checked,
        key=None,
        make_plan=partial(_ScaledPlan, product, spec.backend),
        inputs=[Input(codes.pointer), b, bias, sizes, Input(scales.pointer, alignment=4)],
        outputs=[result._replace(is_ragged=False)],
    )
