"""The two halves of a layer's backward pass. Each returns only the gradients that are wanted."""

from typing import Any

from .._arguments import layer_gradient as arguments
from .._arguments.layer import by_token, sum_type, weights_type
from .._arguments.routed import stack_shape
from .._arrays.namespaces import Namespace, namespace_of
from .._core.dtypes import name_of
from .._core.layer import (
    FirstGradientArrays,
    FirstGradientSpec,
    GradientArrays,
    Gradients,
    GradientSpec,
    activation_of,
    product_specs,
    sorted_spec,
)
from .._runtime import layer_gradient as plans
from .._runtime.checked import CheckedCall
from .layer_steps import Down, Up
from .operation import Arrays, Framework, Operand, Result, Saved
from .planned import Composite


def _operand(
    ns: Namespace, shape: Any, dtype: str, gradient_dtype: str | None, is_transposed: bool = False
) -> Operand:
    """Describes an array to a step that computes in `dtype`, and gives that `gradient_dtype`."""
    if gradient_dtype == "float32" and dtype in ("float16", "bfloat16"):
        return Operand(shape, ns.dtype(dtype), is_transposed, ns.dtype("float32"))
    return Operand(shape, ns.dtype(gradient_dtype or dtype), is_transposed)


def _as_stored(gradient: Any, operand: Operand) -> Any:
    """Undoes the view that a step takes of a gradient which it has made transposed."""
    return gradient.mT if gradient is not None and operand.is_transposed else gradient


def _weights_shape(groups: int, k: int, n: int, is_transposed: bool) -> tuple[int, int, int]:
    return (groups, n, k) if is_transposed else (groups, k, n)


class LayerGradient(Composite):
    """Goes from dy back to dh and dx. Its results are the `Gradients`."""

    name, spec, is_promoted = "moe_gradient", GradientSpec, False
    roles = tuple(name + "?" * (name == "bias_out") for name in GradientArrays._fields)

    def wanted(self, spec: GradientSpec) -> Gradients:
        """Returns whether each of the `Gradients` is among the results."""
        types = spec.dx_dtype, spec.dweights_dtype, spec.dw_dtype, spec.dbias_dtype
        return Gradients._make([*[name is not None for name in types], spec.wants_dh])

    def count_slots(self, arrays: Arrays) -> Any:
        return GradientArrays(*arrays).h.shape[0]

    def results(self, arrays: Arrays, spec: GradientSpec) -> list[Result]:
        given = GradientArrays(*arrays)
        groups, inner, hidden = stack_shape(given.w_out, "w_out", product_specs(spec)[1])
        results = Gradients(
            dx=(given.dy.shape, spec.dx_dtype),
            dweights=(given.expert_weights.shape, spec.dweights_dtype),
            dw_out=(_weights_shape(groups, inner, hidden, spec.is_dw_transposed), spec.dw_dtype),
            dbias_out=((groups, hidden), spec.dbias_dtype),
            dh=(given.h.shape, name_of(given.h.dtype) if spec.wants_dh else None),
        )
        return [Result(tuple(shape), dtype) for shape, dtype in results if dtype]

    def flops(self, arrays: Arrays, spec: GradientSpec) -> int:
        given, wanted = GradientArrays(*arrays), self.wanted(spec)
        (slots, h_columns), hidden = given.h.shape, given.dy.shape[-1]
        inner, needs_t = h_columns // (1 + spec.gated), wanted.dx or wanted.dweights or wanted.dh
        return 2 * slots * hidden * (inner * (needs_t + wanted.dw_out) + h_columns * wanted.dx)  # type: ignore[no-any-return]

    def parse(
        self, arrays: Arrays, spec: GradientSpec, out: Any = None, beta: Any = 0.0
    ) -> CheckedCall:
        return plans.checked_call(*arguments.parse(arrays, spec), spec).writing_to(out)

    def in_steps(self, framework: Framework, arrays: Arrays, spec: GradientSpec) -> list[Any]:
        dy, w_out, w_in, bias, weights, h, *routing = arrays
        ns, dtype, wanted = namespace_of(dy), name_of(h.dtype), self.wanted(spec)
        (spec_in, spec_out), rows = product_specs(spec), by_token(dy)
        factors = by_token(ns.cast(weights, weights_type(weights)))

        # Go back through the second product and the activation.
        is_transposed = spec.is_dw_transposed != spec.trans_b
        of_w_out = _operand(ns, w_out.shape, dtype, spec.dw_dtype, is_transposed)
        of_bias = None if bias is None else _operand(ns, bias.shape, dtype, spec.dbias_dtype)
        operands = Operand(h.shape, h.dtype), of_w_out, of_bias
        needed = wanted.dx or wanted.dh, wanted.dw_out, wanted.dbias_out, wanted.dweights
        saved = Saved(framework, (h, w_out, bias, factors, *routing), operands, needed, spec_out)
        down = Down(activation_of(spec), dtype, sum_type(dtype, name_of(factors.dtype)))
        dh, dw_out, dbias, dweights = down.gradients(rows, saved)

        # Go back through the first product. dy stands for x, whose values are not read.
        dx = None
        if wanted.dx:
            of_x, of_w_in = (
                _operand(ns, rows.shape, dtype, spec.dx_dtype),
                Operand(w_in.shape, h.dtype),
            )
            needed_of_up = True, False, False
            saved = Saved(
                framework, (rows, w_in, None, *routing), (of_x, of_w_in), needed_of_up, spec_in
            )
            dx = Up().gradients(dh, saved)[0].reshape(dy.shape)
        dweights = None if dweights is None else dweights.reshape(weights.shape)
        results = dx, dweights, _as_stored(dw_out, of_w_out), dbias, dh
        return [y for y, is_wanted in zip(results, wanted, strict=True) if is_wanted]


class FirstGradient(Composite):
    """Makes the gradients of `w_in` and of `bias_in` from dh."""

    name, spec, is_promoted = "moe_first_gradient", FirstGradientSpec, False
    roles = FirstGradientArrays._fields

    def count_slots(self, arrays: Arrays) -> Any:
        return FirstGradientArrays(*arrays).dh.shape[0]

    def _extents(self, arrays: Arrays) -> tuple[int, int, int]:
        """Returns (G, H, 2I), which is the shape of `w_in` as it is multiplied."""
        given = FirstGradientArrays(*arrays)
        return given.offsets.shape[0] - 1, given.x.shape[-1], given.dh.shape[1]

    def results(self, arrays: Arrays, spec: FirstGradientSpec) -> list[Result]:
        groups, hidden, h_columns = self._extents(arrays)
        dw = _weights_shape(groups, hidden, h_columns, spec.is_dw_transposed), spec.dw_dtype
        dbias = (groups, h_columns), spec.dbias_dtype
        return [Result(shape, dtype) for shape, dtype in (dw, dbias) if dtype]

    def flops(self, arrays: Arrays, spec: FirstGradientSpec) -> int:
        _, hidden, h_columns = self._extents(arrays)
        return 2 * self.count_slots(arrays) * hidden * h_columns if spec.dw_dtype else 0

    def parse(
        self, arrays: Arrays, spec: FirstGradientSpec, out: Any = None, beta: Any = 0.0
    ) -> CheckedCall:
        return plans.checked_first_call(*arguments.parse_first(arrays, spec), spec).writing_to(out)

    def in_steps(self, framework: Framework, arrays: Arrays, spec: FirstGradientSpec) -> list[Any]:
        x, dh, *routing = arrays
        ns, dtype, shape = namespace_of(x), name_of(dh.dtype), self._extents(arrays)
        rows, (groups, _, h_columns) = by_token(ns.cast(x, dtype)), shape
        of_w_in = _operand(ns, shape, dtype, spec.dw_dtype, spec.is_dw_transposed)
        of_bias = _operand(ns, (groups, h_columns), dtype, spec.dbias_dtype)
        saved = Saved(
            framework,
            (rows, None, None, *routing),
            (Operand(rows.shape, rows.dtype), of_w_in, of_bias),
            (False, spec.dw_dtype is not None, spec.dbias_dtype is not None),
            sorted_spec("x w_in out bias_in expert_ids", spec.precision, spec.backend),
        )
        _, dw, dbias = Up().gradients(dh, saved)
        return [y for y in (_as_stored(dw, of_w_in), dbias) if y is not None]


LAYER_GRADIENT, FIRST_GRADIENT = LayerGradient(), FirstGradient()
