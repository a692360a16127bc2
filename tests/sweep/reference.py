"""Each operation by its definition, as a loop of PyTorch's products in float32."""

from contextlib import contextmanager

import torch

import cublas_grouped as cg

_SLOTS_AT_ONCE = 16384  # which bounds the memory


@contextmanager
def _with_tf32():
    """Lets PyTorch use TF32, which holds 16-bit inputs exactly and makes real sizes affordable."""
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def members(ids, groups):
    """Yields each group that has any slots, with their flat indices."""
    counts = torch.bincount(ids.flatten(), minlength=groups).tolist()
    for group, slots in enumerate(ids.flatten().argsort(stable=True).split(counts)):
        if len(slots):
            yield group, slots


@_with_tf32()
def gathered_product(a, b, ids):
    y = a.new_empty(len(a), b.shape[2])
    for group, rows in members(ids, len(b)):
        y[rows] = (a[rows].float() @ b[group].float()).to(a.dtype)
    return y


@_with_tf32()
def weight_gradient(x, dy, sizes):
    pairs = zip(x.split(sizes.tolist()), dy.split(sizes.tolist()), strict=True)
    return torch.stack([(a.T.float() @ b.float()).to(x.dtype) for a, b in pairs])


def _rounded(rows, precision):
    """Returns the rows as FP8 arithmetic rounds them, if `precision` asks for it.

    Gradients pass straight through the rounding, which test_fp8.py checks bit by bit.
    """
    if precision != "fp8":
        return rows
    return rows + (cg.quantize_rows(rows.detach()).dequantize("float32") - rows.detach())


def _expert(x, gates, w_in, w_out, bias_in=0, bias_out=0, precision=None, **factors):
    if factors:
        w_in = w_in + factors["a_in"] @ factors["b_in"]
        w_out = w_out + factors["a_out"] @ factors["b_out"]
    gate, up = (_rounded(x, precision) @ w_in + bias_in).chunk(2, 1)
    return gates * (_rounded(torch.nn.functional.silu(gate) * up, precision) @ w_out + bias_out)


@_with_tf32()
def layer(batch, dense_experts, wanted, precision):
    """Returns the result as "y", and the gradients of the arrays whose names are `wanted`."""
    arrays = {"x": batch.x, "gates": batch.gates.reshape(-1, 1)}
    arrays |= {name: w for name, w in dense_experts._asdict().items() if w is not None}
    totals = {name: torch.zeros_like(arrays[name], dtype=torch.float32) for name in wanted}
    y = torch.zeros_like(batch.x, dtype=torch.float32)

    for expert, all_slots in members(batch.ids, len(dense_experts.w_in)):
        for slots in all_slots.split(_SLOTS_AT_ONCE):
            tokens = slots // batch.ids.shape[1]
            rows = {"x": tokens, "gates": slots}
            own = {
                name: array[rows.get(name, expert)].float().requires_grad_(name in wanted)
                for name, array in arrays.items()
            }
            result = _expert(**own, precision=precision)
            y.index_add_(0, tokens, result.detach())
            if wanted:
                result.backward(batch.dy[tokens].float())
            for name in wanted:
                if name in rows:
                    totals[name].index_add_(0, rows[name], own[name].grad)
                else:
                    totals[name][expert] += own[name].grad

    if "gates" in totals:
        totals["gates"] = totals["gates"].reshape(batch.gates.shape)
    return {"y": y, **totals}
