"""Says what each operation of a layer's backward pass is to make, given what is wanted of it."""

from typing import NamedTuple

from .._arguments.layer import LayerTypes
from .._core.dtypes import name_of
from .._core.layer import FirstGradientSpec, GradientSpec, LayerArrays, LayerSpec, activation_fields
from .._core.spec import backend_for_gradients, precision_for_gradients
from .operation import Arrays

_NO_SUMS = LayerArrays._make([None] * len(LayerArrays._fields))


def sums_for_products(sums: Arrays, operands: LayerArrays, types: LayerTypes) -> LayerArrays:
    """Returns the arrays that products add the weights' gradients to, each as its product sees it.

    A product in float64 cannot add to float32, so its gradient is returned like any other.
    """
    if not sums or types.operand == "float64":
        return _NO_SUMS
    pairs = zip(sums, operands, strict=True)
    return LayerArrays._make([x.mT if x is not None and of.is_transposed else x for x, of in pairs])


class GradientSpecs(NamedTuple):
    """Makes the specs of a backward pass from what it knows of each of the layer's arrays."""

    layer: LayerSpec
    operands: LayerArrays
    wanted: LayerArrays
    sums: LayerArrays
    types: LayerTypes

    def _from_product(self, name: str) -> str | None:
        """Returns the type in which a product leaves a gradient. It may be cast afterwards."""
        if not getattr(self.wanted, name) or getattr(self.sums, name) is not None:
            return None
        is_wide = getattr(self.operands, name).wide_dtype is not None
        return "float32" if is_wide else self.types.operand

    def _as_given(self, name: str) -> str | None:
        """Returns the type of a gradient that is made in that of the caller's own array."""
        is_wanted = getattr(self.wanted, name)
        return name_of(getattr(self.operands, name).gradient_dtype) if is_wanted else None

    def _is_transposed(self, name: str) -> bool:
        trans_b = self.layer.trans_b
        return not trans_b if getattr(self.operands, name).is_transposed else trans_b

    def of_second_product(self) -> GradientSpec:
        """Returns the spec of the half that goes from dy back to dh and dx."""
        layer, wanted = self.layer, self.wanted
        return GradientSpec(
            *activation_fields(layer),
            trans_b=layer.trans_b,
            precision=precision_for_gradients(layer.precision),
            backend=backend_for_gradients(layer.backend),
            format_in=layer.format_in,
            format_out=layer.format_out,
            extents=layer.extents,
            dx_dtype=self._from_product("x"),
            dweights_dtype=self.types.weights if wanted.expert_weights else None,
            dw_dtype=self._from_product("w_out"),
            dbias_dtype=self._as_given("bias_out"),
            wants_dh=wanted.w_in or wanted.w_up or wanted.bias_in,
            is_dw_transposed=self._is_transposed("w_out"),
            scale_in=layer.scale_in,
            scale_out=layer.scale_out,
            da_in_dtype=self._as_given("a_in"),
            db_in_dtype=self._as_given("b_in"),
            da_out_dtype=self._as_given("a_out"),
            db_out_dtype=self._as_given("b_out"),
        )  # type: ignore[misc]

    def of_first_product(self, name: str, has_two_stacks: bool) -> FirstGradientSpec:
        """Returns the spec for the stack "w_in", which also serves the bias, or for "w_up"."""
        return FirstGradientSpec(
            precision_for_gradients(self.layer.precision),
            backend_for_gradients(self.layer.backend),
            self._from_product(name),
            self._as_given("bias_in") if name == "w_in" else None,
            self._is_transposed(name),
            int(name == "w_up") if has_two_stacks else None,
        )
