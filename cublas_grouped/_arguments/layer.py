"""The arguments of a layer. All but `parse` read only shapes and types, so that tracers pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from .._arrays.library import Call
from .._arrays.namespaces import namespace_of
from .._core.activation import NAMED, Activation
from .._core.dtypes import BY_NAME, FLOAT32, REAL_NAMES, DType, accumulator, name_of, promote
from .._core.layer import (
    FACTORS,
    STACKS,
    AnyLayerSpec,
    LayerArrays,
    LayerSpec,
    activation_fields,
    activation_of,
    product_specs,
)
from .._core.problem import MAX_EXTENT, Product, View
from .._core.spec import Spec
from .._core.tracing import is_compiling, replaced
from .._quant.formats import Quantization
from . import companions, lora, operands, options, ragged, routed
from .routed import SortedProduct

_MOST_AXES = 4  # of an array that XLA hands to us


class LayerOptions(NamedTuple):
    """Holds all of a call of `moe` but its arrays, as the caller has spelled it."""

    trans_b: Any
    activation: Any
    first_expert: Any
    precision: Any
    backend: Any
    layout_in: Quantization | None  # of weights that are quantized
    layout_out: Quantization | None
    scale_in: float  # of adapters
    scale_out: float


class Layer(NamedTuple):
    """Holds a call whose options and shapes have been checked."""

    arrays: LayerArrays
    spec: LayerSpec
    function: Callable[[Any], Any] | None  # the caller's own activation, in place of the spec's
    first_expert: Any  # an array of one id, in place of the spec's, or None

    def beside_tokens(self) -> LayerArrays:
        """Returns the arrays with all but the experts' weights in the library of `x`, and with it.

        An array as `first_expert` has been taken off the ids.
        """
        arrays = self.with_usable_factors()
        x, ns = arrays.x, namespace_of(arrays.x)
        arrays = LayerArrays(
            *[
                array if array is None or name in STACKS else companions.beside(x, array, name)
                for array, name in zip(arrays, LayerArrays._fields, strict=True)
            ]
        )
        ids, weights = arrays.expert_ids, arrays.expert_weights
        if self.first_expert is not None:
            first = companions.beside(x, self.first_expert, "first_expert")
            ids = ns.cast(ids, ns.index_type) - ns.cast(first, ns.index_type)
        if not 2 <= x.ndim <= _MOST_AXES:
            x, ids, weights = by_token(x), by_token(ids), by_token(weights)
        return replaced(arrays, x=x, expert_ids=ids, expert_weights=weights)

    def with_usable_factors(self) -> LayerArrays:
        """Returns the arrays with any adapter's factors padded, and in a type that a plan takes."""
        arrays, spec = self.arrays, self.spec
        if arrays.a_in is None and arrays.a_out is None:
            return arrays
        dtype = operand_type(arrays, spec)
        if _has_wide_factors(arrays, dtype):
            dtype = "float32"
        if arrays.a_in is not None:
            a, b = lora.for_kernels(arrays.a_in, arrays.b_in, dtype, spec.trans_b)
            arrays = replaced(arrays, a_in=a, b_in=b)
        if arrays.a_out is not None:
            a, b = lora.for_kernels(arrays.a_out, arrays.b_out, dtype, spec.trans_b)
            arrays = replaced(arrays, a_out=a, b_out=b)
        return arrays


def _has_wide_factors(arrays: Any, operand: str) -> bool:
    """Returns whether a 16-bit layer has only float32 factors, as training usually keeps them."""
    factors = [getattr(arrays, name) for name in FACTORS]
    types = [name_of(x.dtype) for x in factors if x is not None]
    return BY_NAME[operand].size == 2 and bool(types) and all([x == "float32" for x in types])


def count_tokens(array: Any) -> Any:
    """Returns how many tokens an array has along all its axes but the last. It may be a symbol."""
    count = 1
    for extent in array.shape[:-1]:  # torch.compile cannot read `prod` in every release
        count *= extent
    return count


def by_token(array: Any) -> Any:
    """Returns the array as a matrix with a row for each token."""
    return array.reshape(count_tokens(array), array.shape[-1])


def check_slots(x: Any, ids: Any) -> None:
    """Refuses too many tokens or slots, before autocast or a reshape can copy a broadcast view."""
    if is_compiling() or not (operands.has_shape(x) and operands.has_shape(ids)):
        return
    for count, what in (prod(x.shape[:-1]), "tokens"), (prod(ids.shape), "slots"):
        if type(count) is int and count > MAX_EXTENT:
            raise ValueError(
                f"x has shape {tuple(x.shape)} and expert_ids has shape {tuple(ids.shape)}, which "
                f"makes {count} {what}, but there must be fewer than 2^31. Split the call."
            )


def normalized(given: LayerArrays, chosen: LayerOptions, is_sorted: bool = False) -> Layer:
    """Checks the options and the shapes. Rows that are sorted do not have their offsets yet.

    The types wait for autocast, and `types_of` checks them.
    """
    check_slots(given.x, given.expert_ids)
    x = companions.computable(given.x, "rows" if is_sorted else "x")

    def factor(array: Any, name: str) -> Any:
        return None if array is None else lora.factor(array, name, x)

    ids = weights = None
    if not is_sorted:
        ids = companions.integers(given.expert_ids, "expert_ids", x)
        weights = companions.on_same_device(given.expert_weights, "expert_weights", x)
    arrays = LayerArrays(
        x,
        companions.on_same_device(given.w_in, "w_in", x),
        companions.on_same_device(given.w_out, "w_out", x),
        routed.on_same_device_if_given(given.bias_in, "bias_in", x),
        routed.on_same_device_if_given(given.bias_out, "bias_out", x),
        factor(given.a_in, "w_in.a"),
        factor(given.b_in, "w_in.b"),
        factor(given.a_out, "w_out.a"),
        factor(given.b_out, "w_out.b"),
        ids,
        weights,
        routed.on_same_device_if_given(given.w_up, "w_in[1]", x),
    )
    activation, first = _activation(chosen.activation), companions.first_id(chosen.first_expert, x)
    is_named, is_first_an_array = isinstance(activation, Activation), operands.has_shape(first)
    layout_in, layout_out = chosen.layout_in, chosen.layout_out
    spec = LayerSpec(
        0 if is_first_an_array else first,
        *activation_fields(activation if is_named else NAMED["identity"]),
        trans_b=bool(options.matrix_op(chosen.trans_b, "trans_b")),
        precision=chosen.precision,
        backend=chosen.backend,
        format_in=layout_in.name if layout_in else None,
        format_out=layout_out.name if layout_out else None,
        extents=(*_extents(layout_in), *_extents(layout_out)),
        scale_in=chosen.scale_in,
        scale_out=chosen.scale_out,
    )  # type: ignore[misc]
    _check_shapes(arrays, spec, has_function=not is_named)
    return Layer(
        arrays, spec, None if is_named else activation, first if is_first_an_array else None
    )


def _extents(layout: Quantization | None) -> tuple[int, int]:
    return (layout.k, layout.n) if layout else (0, 0)


def _activation(value: Any) -> Any:
    """Returns the `Activation` or the function that the caller's value stands for."""
    if isinstance(value, str):
        if value not in NAMED:
            raise ValueError(f"activation is {value!r}, but the names are {tuple(NAMED)}.")
        return NAMED[value]
    if isinstance(value, type) or not (isinstance(value, Activation) or callable(value)):
        raise TypeError(
            f"activation is {value!r}, but must be a name, an Activation or a function."
        )
    return value


def _check_shapes(arrays: LayerArrays, spec: LayerSpec, has_function: bool) -> None:
    """Raises unless the settings are known and the arrays' shapes fit one another."""
    options.check_settings(spec.precision, spec.backend, has_fp8=True)
    x, ids, (spec_in, spec_out) = arrays.x, arrays.expert_ids, product_specs(spec)
    ragged.check_fp8(spec_in, "w_in")
    ragged.check_fp8(spec_out, "w_out")
    name = "rows" if ids is None else "x"
    if ids is None and len(x.shape) != 2:
        raise ValueError(f"rows has shape {tuple(x.shape)}, but must have shape (M, H).")
    if len(x.shape) < 1:
        raise ValueError("x has no axes, but must have shape (..., H).")
    groups, hidden, columns = first_shape(arrays, spec)
    if arrays.w_up is not None and not has_function and (spec.interleaved or not spec.gated):
        raise ValueError(
            "w_in is a gate and its up, which need a gated activation that is not interleaved."
        )
    experts, inner, width = routed.stack_shape(arrays.w_out, "w_out", spec_out)
    if experts != groups:
        raise ValueError(f"w_out has {experts} experts but w_in has {groups}.")
    check_adapters(arrays, spec)
    hint = " Dense weights stored as nn.Linear does need trans_b=True, and others must not have it."
    if hidden != x.shape[-1]:
        raise ValueError(f"w_in has {hidden} rows but {name} has {x.shape[-1]} columns.{hint}")
    if width != hidden:
        raise ValueError(f"w_out has {width} columns but {name} has {hidden}.{hint}")
    if not has_function and columns != inner * (2 if spec.gated else 1):
        needs = "a gated activation needs twice" if spec.gated else "this activation needs"
        owner = "w_in has" if arrays.w_up is None else "The two stacks of w_in together have"
        raise ValueError(
            f"{owner} {columns} columns, but {needs} as many as the {inner} rows of w_out."
        )
    routed.require_shape(arrays.bias_in, "bias_in", (groups, columns), "each expert has a row")
    routed.require_shape(arrays.bias_out, "bias_out", (groups, width), "each expert has a row")
    if ids is None:
        return
    if len(ids.shape) != len(x.shape) or tuple(ids.shape[:-1]) != tuple(x.shape[:-1]):
        raise ValueError(
            f"expert_ids has shape {tuple(ids.shape)} and x has shape {tuple(x.shape)}, but they "
            "must be (..., top_k) and (..., H)."
        )
    reason = "each of expert_ids has one"
    routed.require_shape(arrays.expert_weights, "expert_weights", ids.shape, reason)


def first_shape(arrays: Any, spec: AnyLayerSpec) -> tuple[int, int, int]:
    """Returns (G, H, the columns of h), whether `w_in` is one stack or two."""
    groups, hidden, columns = routed.stack_shape(arrays.w_in, "w_in", product_specs(spec)[0])
    if arrays.w_up is None:
        return groups, hidden, columns
    routed.require_shape(arrays.w_up, "w_in[1]", arrays.w_in.shape, "w_in[0] has it")
    return groups, hidden, 2 * columns


def check_adapters(arrays: Any, spec: AnyLayerSpec) -> None:
    """Raises unless each projection has either no factors, or two that fit it."""
    spec_in, spec_out = product_specs(spec)
    first = "w_in", arrays.w_in, spec_in, arrays.a_in, arrays.b_in
    for name, base, own, a, b in (
        first,
        ("w_out", arrays.w_out, spec_out, arrays.a_out, arrays.b_out),
    ):
        if (a is None) != (b is None):
            raise TypeError(f"The adapter of {name} has only one of its two factors.")
        if a is not None:
            is_first = name == "w_in"
            shape = first_shape(arrays, spec) if is_first else routed.stack_shape(base, name, own)
            lora.check_shapes(name, shape if own.format else base.shape, shape, a, b, spec.trans_b)


def as_multiplied(call: Call, views: Any, operand: str) -> tuple[Any, tuple[int, ...]]:
    """Checks the factors' types, and returns the views with the factors that the products read.

    Those are temporaries if the plan rounds them. It then also returns the elements of each.
    """
    factors = {name: x for name in FACTORS if (x := getattr(views, name))}
    if not _has_wide_factors(views, operand):
        for name, x in factors.items():
            operands.check_type_among(x.dtype.name, name, (operand,))
        return views, ()
    sizes = tuple(prod(factors[name].shape) if name in factors else 0 for name in FACTORS)
    if any(size % lora.RANK_STEP for size in sizes):
        raise ValueError(f"Factors in float32 must have been padded, but have {sizes} elements.")
    rounded = {  # A tensor map is made with some real address, which each launch then replaces.
        name: View.contiguous(True, x.pointer // 16 * 16, x.shape, BY_NAME[operand], call.device)
        for name, x in factors.items()
    }
    return views._replace(**rounded), sizes


# ---- Types


class LayerTypes(NamedTuple):
    """Names the types that a layer computes in."""

    operand: str  # of both products, and of the result
    bias_in: str
    bias_out: str  # and of each slot's result
    weights: str  # of the slots

    @property
    def sum(self) -> str:
        """The type in which a token's slots are added up."""
        return sum_type(self.operand, self.weights)


def sum_type(operand: str, weights: str) -> str:
    """Returns the narrowest type that holds both the operands' sums and the slots' weights."""
    return "float64" if weights == "float64" else accumulator(BY_NAME[operand]).name


def _factors(arrays: LayerArrays, spec: LayerSpec) -> list[tuple[str, Any]]:
    """Returns the arrays that decide the operands' type, each with its name."""
    first = [] if spec.format_in else [("w_in", arrays.w_in)]
    if first and arrays.w_up is not None:
        first.append(("w_in[1]", arrays.w_up))
    return [("x", arrays.x), *first, *([] if spec.format_out else [("w_out", arrays.w_out)])]


def operand_type(arrays: LayerArrays, spec: LayerSpec) -> str:
    """Returns what `x` and the dense weights promote to. It checks nothing."""
    dtype, *others = [BY_NAME.get(name_of(x.dtype), FLOAT32) for _, x in _factors(arrays, spec)]
    for other in others:
        dtype = promote(dtype, other)
    return dtype.name


def weights_type(weights: Any) -> str:
    """Checks the slots' weights, and returns their type, or float32 for none or one of 8 bits."""
    name = "float32" if weights is None else name_of(weights.dtype)
    if not name.startswith(("float", "bfloat")) or name in ("float96", "float128"):
        raise TypeError(
            f"expert_weights has type {name}, but must have a real floating type of up to 64 bits. "
            "Cast it to float32."
        )
    return name if name in REAL_NAMES else "float32"


def types_of(arrays: LayerArrays, spec: LayerSpec) -> LayerTypes:
    """Checks the arrays' types, and returns those that the layer computes in."""
    given = [real_type(x, name) for name, x in _factors(arrays, spec)]
    operand = operand_type(arrays, spec)

    def of_bias(bias: Any, name: str) -> str:
        """Returns the narrowest type that the product takes, and that holds the bias."""
        own = operand if bias is None else name_of(bias.dtype)
        if own not in (*given, operand, "float32"):
            raise TypeError(
                f"{name} has type {own}, but must have the operands' or float32. "
                f"Cast it to {operand}."
            )
        return "float32" if own == "float32" and operand != "float64" else operand

    biases = of_bias(arrays.bias_in, "bias_in"), of_bias(arrays.bias_out, "bias_out")
    return LayerTypes(operand, *biases, weights_type(arrays.expert_weights))


def real_type(x: Any, name: str) -> str:
    """Checks that an array has one of the four real types, and returns its name."""
    operands.check_type_among(dtype := name_of(x.dtype), name, REAL_NAMES)
    return dtype


def typed_specs(spec: LayerSpec, types: LayerTypes, has_function: bool) -> tuple[Spec, Spec]:
    """Returns the specs of the two products. An activation of ours gets its sums unrounded."""
    spec_in, spec_out = product_specs(spec)
    is_wide = not has_function or types.bias_in != types.operand
    sums = accumulator(BY_NAME[types.operand]).name if is_wide else None
    return replaced(spec_in, out_dtype=sums), replaced(spec_out, out_dtype=types.bias_out)


def checked_activation(function: Callable[[Any], Any], h: Any, inner: int) -> Any:
    """Returns what the caller's own function makes of h, in the type and the library of h."""
    name = "What activation returned"
    a = companions.on_same_device(function(h), name, h)
    real_type(a, name)
    routed.require_shape(a, name, (h.shape[0], inner), "w_out has as many rows as that has columns")
    return namespace_of(h).cast(companions.beside(h, a, name), name_of(h.dtype))


# ---- A call on arrays that have memory


@dataclass(frozen=True)
class LayerProblem:
    """Describes a checked forward pass to its plan, and keeps no array alive."""

    first: SortedProduct  # from each slot's row of x to h
    second: SortedProduct  # from the activated rows to each slot's result
    narrow_in: SortedProduct | None  # from the same rows to those of an adapter's rank
    narrow_out: SortedProduct | None
    activation: Activation | None  # None for a function of the caller's
    top_k: int
    first_expert: int
    ids_type: DType | None  # None for rows that are sorted already
    weights_type: DType
    wide_factors: tuple[int, ...]  # the elements of each factor, if the plan rounds them first

    @property
    def up(self) -> Product:
        return self.first.with_term

    @property
    def down(self) -> Product:
        return self.second.with_term

    @property
    def products(self) -> list[SortedProduct]:
        return [x for x in (self.first, self.second, self.narrow_in, self.narrow_out) if x]

    @property
    def hidden(self) -> int:
        return self.down.b.shape[2]

    @property
    def inner(self) -> int:
        return self.down.b.shape[1]

    @property
    def h_columns(self) -> int:
        return self.up.b.shape[2]

    @property
    def has_work(self) -> bool:
        return self.up.has_sums and self.down.has_sums


def read_all(arrays: Sequence[Any], names: Sequence[str]) -> tuple[Call, list[Any]]:
    """Begins a call with the first array, and returns a view of each that is present."""
    call, first = operands.begin_with(arrays[0], names[0])
    others = zip(arrays[1:], names[1:], strict=True)
    return call, [first, *(x if x is None else operands.read(call, x, name) for x, name in others)]


def first_stacks(arrays: Any) -> list[Any]:
    """Returns the one or two stacks of the first product's weights."""
    return [arrays.w_in] if arrays.w_up is None else [arrays.w_in, arrays.w_up]


def check_offsets(offsets: View | None, groups: int) -> None:
    """Raises unless these are offsets of that many groups, in the form that a layer makes them."""
    if offsets is None:
        raise TypeError("A layer needs either expert_ids or offsets.")
    routed.require_shape(
        offsets, "offsets", (groups + 1,), "each expert has one, and so has the end"
    )
    operands.check_type_among(offsets.dtype.name, "offsets", ("int32",))


def parse(
    arrays: Sequence[Any], spec: LayerSpec, has_function: bool = False
) -> tuple[Call, LayerProblem, LayerArrays]:
    """Checks all of a forward pass, and returns it with the views of its arrays."""
    call, found = read_all(arrays, LayerArrays._fields)
    views = LayerArrays(*found)
    _check_shapes(views, spec, has_function)
    ids = views.expert_ids
    if ids is None:
        check_offsets(views.offsets, views.w_in.shape[0])
    else:
        routed.require_integers(ids, "expert_ids")
    if (ids is None) != (views.expert_weights is None):
        raise TypeError("A layer has both expert_ids and expert_weights, or neither.")
    types, slots = types_of(views, spec), views.x.shape[0] if ids is None else prod(ids.shape)
    read, wide_factors = as_multiplied(call, views, types.operand)

    def product(own: Spec, stacks: list[View], bias: View | None, bias_type: str) -> SortedProduct:
        groups, k, n = routed.stack_shape(stacks[0], "", own)
        if bias and bias.dtype.name != bias_type:
            bias = routed.temporary(call, bias.shape, BY_NAME[bias_type])
        rows = routed.sorted_rows(call, slots, k, BY_NAME[types.operand])
        if len(stacks) == 1:
            return SortedProduct(routed.sorted_product(call, groups, own, rows, stacks[0], bias))
        of_each = [routed.sorted_product(call, groups, own, rows, each) for each in stacks]
        h = routed.sorted_rows(call, slots, 2 * n, of_each[0].out.dtype)
        return routed.on_two_stacks(of_each, rows, h, bias and bias.at(bias.pointer, bias.device))

    spec_in, spec_out = typed_specs(spec, types, has_function)
    first = product(spec_in, first_stacks(views), views.bias_in, types.bias_in)
    second = product(spec_out, [views.w_out], views.bias_out, types.bias_out)
    second.product.has_settled_sizes = True
    narrow_in = narrow_out = None
    if views.a_in:
        adapter = (read.a_in, read.b_in), spec.trans_b, spec.scale_in
        narrow, term = routed.adapter_products(call, first.product, spec_in, *adapter)
        narrow_in, first = SortedProduct(narrow, "a"), first._replace(term=term)
    if views.a_out:
        adapter = (read.a_out, read.b_out), spec.trans_b, spec.scale_out
        narrow, term = routed.adapter_products(call, second.product, spec_out, *adapter)
        narrow_out, second = SortedProduct(narrow), second._replace(term=term)
    problem = LayerProblem(
        first,
        second,
        narrow_in,
        narrow_out,
        None if has_function else activation_of(spec),
        ids.shape[-1] if ids else 1,
        companions.first_id(spec.first_expert, None),
        ids and ids.dtype,
        BY_NAME[types.weights],
        wide_factors,
    )
    return call, problem, views
