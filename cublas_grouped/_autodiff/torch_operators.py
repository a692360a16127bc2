"""The products as PyTorch operators, for torch.compile and whatever else records operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _eager
from .._arguments import lists, ragged
from .._arrays.torch import LIBRARY
from .._dtypes import named
from .._problem import Cuts, View, contiguous_strides
from .._spec import TRANSPOSE, ListSpec, Spec
from . import list_matrices, ragged_matrices, torch_backward, vmap

_SETTINGS = "str? out_dtype, str? precision, str backend"
_RAGGED_SCHEMA = (
    "(Tensor a, Tensor b, Tensor? bias, Tensor? sizes, Tensor? first, str names, int cuts, "
    f"int flip_a, int flip_b, Scalar alpha, {_SETTINGS}, bool clamps, SymInt batches, "
    "SymInt share, bool is_group_major, SymInt held, str? format, SymInt k, SymInt n) -> Tensor"
)
_LIST_SCHEMA = (
    "(Tensor[] lefts, Tensor[] rights, Tensor[] biases, int[] biased, int[] flips_a, "
    f"int[] flips_b, Scalar[] alphas, {_SETTINGS}) -> Tensor[]"
)


def ragged_product(a: Any, b: Any, bias: Any, sizes: Any, first: Any, spec: Spec) -> Any:
    arrays = [a, b, bias, _tensor(sizes), _tensor(first)]
    if _has_dtensors(arrays):
        from .torch_sharding import replicated

        arrays = [replicated(x, arrays) for x in arrays]
    elif _are_meta(ragged_matrices(spec.names, a, b, bias), arrays[3:]):
        *matrices, sizes, first = arrays
        integers = (_described(x) if x is not None and x.is_meta else x for x in (sizes, first))
        ragged.parse(*map(_described, matrices), *integers, spec)  # type: ignore[call-arg, arg-type]
    return torch.ops.cublas_grouped.ragged_matmul(*arrays, *spec)


def _has_dtensors(arrays: Sequence[Any]) -> bool:
    return any(hasattr(x, "device_mesh") for x in arrays)


def _are_meta(matrices: Sequence[tuple[str, Any]], integers: Sequence[Any] = ()) -> bool:
    """Then no real operator comes to check them, and one of them is enough to keep it away."""
    arrays = [x for _, x in matrices] + [x for x in integers if x is not None]
    if torch.compiler.is_dynamo_compiling() or not any(x.is_meta for x in arrays):
        return False
    for name, x in matrices:
        if not x.is_meta:
            raise ValueError(f"{name} is on {x.device}, but another argument is a meta tensor.")
    return True


def _described(x: Any) -> View | None:
    if x is None:
        return None
    dtype = named(str(x.dtype).removeprefix("torch."), x.itemsize)
    return View(True, 0, tuple(x.shape), contiguous_strides(x.shape, dtype.size), dtype, 0)


def batched(info: Any, axes: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
    return [
        None if x is None else vmap.Batched.of(x, axis, info.batch_size, torch)
        for x, axis in zip(arrays, axes, strict=False)
    ]


def mapped_ragged(multiply: Any, info: Any, axes: Any, arrays: Any, spec: Spec) -> tuple[Any, int]:
    arrays = *arrays[:3], *map(_tensor, arrays[3:])
    axes = [axis if isinstance(axis, int) else None for axis in axes]  # a list has one an entry
    return vmap.ragged(multiply, batched(info, axes, arrays), spec)[0], 0


def list_products(lefts: Any, rights: Any, biases: Any, spec: ListSpec) -> list[Any]:
    if _has_dtensors([*lefts, *rights, *biases]):  # each pair is sharded in its own way
        return [
            ragged_product(a[None], b[None], c if c is None else c[None], None, None, spec.of(i))[0]
            for i, (a, b, c) in enumerate(zip(lefts, rights, biases, strict=True))
        ]
    if _are_meta(list(list_matrices(lefts, rights, biases))):
        lefts_, rights_, biases_ = (list(map(_described, x)) for x in (lefts, rights, biases))
        lists.check(_eager.listing(lefts_, rights_, biases_, spec))
    biased = [i for i, bias in enumerate(biases) if bias is not None]
    operator = torch.ops.cublas_grouped.grouped_gemm
    return operator(lefts, rights, [biases[i] for i in biased], biased, *spec) if lefts else []


def _tensor(integers: Any) -> Any:
    if integers is None or isinstance(integers, torch.Tensor):
        return integers
    if isinstance(integers, (list, tuple)) and not integers:
        return torch.zeros(0, dtype=torch.int64, device="cpu")
    is_python = isinstance(integers, (list, tuple, int))
    return torch.tensor(integers, device="cpu") if is_python else torch.as_tensor(integers)


def _run(function: Callable[..., Any], *arguments: Any) -> Any:
    LIBRARY.compiled.is_running = True
    try:
        return function(*arguments)
    finally:
        LIBRARY.compiled.is_running = False


def _fake_result(
    a: Any, b: Any, flips: Sequence[int], stack: Sequence[int], name: str | None
) -> Any:
    """The real operator checks the arguments."""
    rows, columns = (
        a.shape[-1 if flips[0] & TRANSPOSE else -2],
        b.shape[-2 if flips[1] & TRANSPOSE else -1],
    )
    dtype = getattr(torch, name) if name else torch.promote_types(a.dtype, b.dtype)
    return a.new_empty((*stack, rows, columns), dtype=dtype)


def _ragged(a: Any, b: Any, bias: Any, sizes: Any, first: Any, *settings: Any) -> Any:
    return _run(_eager.ragged_product, a, b, bias, sizes, first, Spec(*settings))


def _fake_ragged(a: Any, b: Any, bias: Any, sizes: Any, first: Any, *settings: Any) -> Any:
    spec, stack = Spec(*settings), a.shape[:1] if a.ndim == b.ndim == 3 else ()
    if a.ndim == b.ndim == 2 and sizes is not None:
        held = sizes.shape[-1] - int(spec.cuts == Cuts.OFFSETS) if spec.held < 0 else spec.held
        stack = (spec.batches * held,)
    if spec.format:
        b = a.new_empty(spec.k, spec.n)
    return _fake_result(a, b, (spec.flip_a, spec.flip_b), stack, spec.out_dtype)


def _save_ragged(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    a, b, bias, sizes, first, *settings = inputs
    torch_backward.save_ragged(ctx, a, b, bias, sizes, first, Spec(*settings))


def _ragged_backward(ctx: Any, dy: Any) -> tuple[Any, ...]:
    gradients = torch_backward.ragged_backward(ctx, dy, ragged_product)
    return *gradients, *[None] * (2 + len(Spec._fields))


def _arguments(lefts: Any, rights: Any, biases: Any, biased: Any, *settings: Any) -> Any:
    by_pair = dict(zip(biased, biases, strict=True))
    return lefts, rights, list(map(by_pair.get, range(len(lefts)))), ListSpec(*settings)


def _list(*inputs: Any) -> Any:
    return _run(_eager.list_products, *_arguments(*inputs))


def _fake_list(*inputs: Any) -> list[Any]:
    lefts, rights, _, spec = _arguments(*inputs)
    pairs = zip(lefts, rights, spec.flips_a, spec.flips_b, strict=True)
    return [_fake_result(a, b, flips, (), spec.out_dtype) for a, b, *flips in pairs]


def _save_list(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    lefts, rights, biases, spec = _arguments(*inputs)
    ctx.biased = inputs[3]
    torch_backward.save_list(ctx, lefts, rights, biases, output, spec)


def _list_backward(ctx: Any, dys: Sequence[Any]) -> tuple[Any, ...]:
    lefts, rights, biases = torch_backward.list_backward(ctx, dys, list_products)
    no_positions: Any = None if ctx.biased else []  # PyTorch takes an empty list for one of tensors
    return (
        lefts,
        rights,
        [biases[i] for i in ctx.biased],
        no_positions,
        *[None] * len(ListSpec._fields),
    )


for _name, _schema, _real, _fake, _save, _backward in (
    ("ragged_matmul", _RAGGED_SCHEMA, _ragged, _fake_ragged, _save_ragged, _ragged_backward),
    ("grouped_gemm", _LIST_SCHEMA, _list, _fake_list, _save_list, _list_backward),
):
    _operator = torch.library.custom_op(
        f"cublas_grouped::{_name}", _real, mutates_args=(), schema=_schema
    )
    _operator.register_fake(_fake)
    _operator.register_autograd(_backward, setup_context=_save)

if hasattr(torch.library, "register_vmap"):  # from PyTorch 2.5 on
    torch.library.register_vmap(
        "cublas_grouped::ragged_matmul",
        lambda info, axes, *x: mapped_ragged(ragged_product, info, axes, x[:5], Spec(*x[5:])),
    )
