"""What later releases have to keep, and where the names that they cannot count on may stand."""

import ast
import inspect
import re

import pytest
from processes import ROOT

import cublas_grouped as cg
from cublas_grouped import compat, integrations

OPTIONS = (
    "out=None, bias=None, alpha=1.0, beta=0.0, trans_a=False, trans_b=False, out_dtype=None, "
    "precision=None, backend='auto'"
)
GATHER_OPTIONS = (
    "alpha=1.0, beta=0.0, trans_b=False, out_dtype=None, precision=None, backend='auto'"
)
JAX_OPTIONS = "precision=None, preferred_element_type=None, group_offset=None, out_sharding=None"

# Lines may be added here, and keywords with defaults at the ends. Nothing else may change.
PUBLIC = {
    cg: {
        "grouped_gemm": f"(A_list, B_list, *, {OPTIONS}, sum_into=None)",
        "plan": f"(A_list, B_list, *, {OPTIONS}, sum_into=None)",
        "ragged_matmul": f"(a, b, group_sizes=None, *, offsets=None, {OPTIONS})",
        "gather_matmul": f"(a, b, ids, *, bias=None, out=None, {GATHER_OPTIONS})",
        "moe": (
            "(x, w_in, w_out, expert_ids, expert_weights, *, activation='swiglu', bias_in=None, "
            "bias_out=None, trans_b=False, first_expert=0, precision=None, backend='auto', "
            "accumulate_into=None)"
        ),
        "experts": (
            "(rows, w_in, w_out, group_sizes=None, *, offsets=None, activation='swiglu', "
            "bias_in=None, bias_out=None, trans_b=False, accumulate_into=None, precision=None, "
            "backend='auto')"
        ),
        "explain": "(function, /, *args, **kwargs)",
        "capabilities": "(device=None)",
        "quantize": "(b, format, *, block=None)",
        **dict.fromkeys(
            ["Activation", "BackendError", "Blocks", "LoRA", "Plan", "QuantizedWeights"]
        ),
        "quantize_rows": "(a)",
        **dict.fromkeys(["QuantizedRows", "compat", "integrations"]),
    },
    cg.Blocks: {
        "pack": "(arrays)",
        "count": "(self, value)",
        "index": "(self, value, start=0, stop=None)",
        **dict.fromkeys(["buffer", "shapes", "offsets", "transposed", "ld", "dtype", "mT"]),
    },
    cg.Activation: dict.fromkeys(
        ["function", "gated", "interleaved", "alpha", "limit", "limit_after", "shift"]
    ),
    cg.Plan: {"run": "(self, A=None, B=None, *, out=None)"},
    cg.QuantizedRows: {
        "dequantize": "(self, dtype=None)",
        **dict.fromkeys(["data", "scales", "shape"]),
    },
    cg.QuantizedWeights: {
        "dequantize": "(self, dtype=None)",
        "to_packed": "(self)",
        "from_packed": "(data, scales, format)",
        "from_checkpoint": "(tensors, layout)",
        "concatenate": "(weights)",
        **dict.fromkeys(["shape", "format", "block", "nbytes"]),
    },
    compat: {
        "gmm": "(a, b, batch_sizes, trans_b=False, *, trans_a=False, c=None)",
        "segment_matmul": "(inputs, ptr, other, bias=None)",
        "segment_mm": "(a, b, seglen_a)",
        "gather_mm": "(a, b, *, idx_b)",
        "grouped_matmul": "(inputs, others, biases=None)",
        "grouped_mm": "(mat_a, mat_b, *, offs=None, bias=None, out_dtype=None)",
        "ragged_dot": f"(lhs, rhs, group_sizes, {JAX_OPTIONS})",
        "ragged_dot_general": (
            f"(lhs, rhs, group_sizes, ragged_dot_dimension_numbers, {JAX_OPTIONS})"
        ),
    },
    integrations: {
        "as_parameter": "(weights, transposed=False)",
        "from_pretrained": "(name_or_folder, **options)",
        "quantize_experts": "(model, format, *, block=None)",
        "patch_pyg": "()",
        "register_jax": "()",
        "register_transformers": "(*, mxfp4=False)",
    },
}


def signature(value):
    if not inspect.isfunction(value):
        return None
    parameters = inspect.signature(value).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


@pytest.mark.parametrize("owner", PUBLIC, ids=lambda owner: owner.__name__)
def test_public_names_and_signatures(owner):
    names = [name for name in dir(owner) if name[0] != "_"]
    assert {name: signature(getattr(owner, name)) for name in names} == PUBLIC[owner]


def test_the_distributed_layers_signature():
    pytest.importorskip("torch", "2.11")
    from cublas_grouped import distributed

    assert {name: signature(getattr(distributed, name)) for name in distributed.__all__} == {
        "moe": "(x, w_in, w_out, expert_ids, expert_weights, *, group=None, **options)"
    }


def test_all_and_what_results_have():
    assert set(cg.__all__) == set(PUBLIC[cg]) - {"compat", "integrations"}
    assert issubclass(cg.BackendError, RuntimeError)
    assert {"backend", "refused", "copies", "syncs"} <= set(vars(cg.explain(cg.plan, [], [])))
    assert set(vars(cg.capabilities("cpu"))) == {"compute_capability", "cublas_version", "backends"}


# As programs that torch.export has stored call them.
PRODUCT = "Tensor a, Tensor b, Tensor? bias, Tensor? sizes"
SPEC = (
    "str names, int cuts, int flip_a, int flip_b, Scalar alpha, str? out_dtype, str? precision, "
    "str backend, bool clamps, SymInt batches, SymInt share, bool is_group_major, SymInt held, "
    "str? format, SymInt k, SymInt n"
)
SCHEMAS = {
    "ragged_matmul": f"({PRODUCT}, Tensor? first, {SPEC}) -> Tensor",
    "scaled_ragged_matmul": f"({PRODUCT}, Tensor scales, {SPEC}) -> Tensor",
    "quantize_rows": f"(Tensor a, {SPEC}) -> Tensor[]",
    "dequantize_rows": f"(Tensor data, Tensor scales, {SPEC}) -> Tensor",
    "grouped_gemm": (
        "(Tensor[] lefts, Tensor[] rights, Tensor[] biases, int[] biased, int[] flips_a, int[] "
        "flips_b, Scalar[] alphas, str? out_dtype, str? precision, str backend) -> Tensor[]"
    ),
    "summed_gemm": (
        "(Tensor[] lefts, Tensor[] rights, Tensor[] biases, int[] biased, int[] flips_a, int[] "
        "flips_b, Scalar[] alphas, str? out_dtype, str? precision, str backend, int[] sum_into) -> "
        "Tensor[]"
    ),
    "gather_matmul": f"(Tensor a, Tensor b, Tensor? bias, Tensor ids, {SPEC}) -> Tensor",
    "group_offsets": f"(Tensor rows, Tensor sizes, {SPEC}) -> Tensor",
    "moe": (
        "(Tensor x, Tensor w_in, Tensor w_out, Tensor? bias_in, Tensor? bias_out, Tensor? "
        "expert_ids, Tensor? expert_weights, SymInt first_expert, str function, bool gated, bool "
        "interleaved, Scalar alpha, Scalar? limit, bool limit_after, Scalar shift, bool trans_b, "
        "str? precision, str backend, str? format_in, str? format_out, SymInt[] extents, bool "
        "keeps, Tensor? a_in=None, Tensor? b_in=None, Tensor? a_out=None, Tensor? b_out=None, "
        "Scalar scale_in=1., Scalar scale_out=1., Tensor? w_up=None, Tensor? offsets=None) "
        "-> Tensor[]"
    ),
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_pytorch_operators_keep_their_schemas(name):
    """Programs that torch.export has stored call them. A new argument goes last, with a default."""
    torch = pytest.importorskip("torch")
    cg.grouped_gemm([x := torch.ones(1, 1, requires_grad=True)], [x])
    cg.moe(x, x[None], x[None], [[0]], x, activation="relu")
    schema = getattr(torch.ops.cublas_grouped, name).default._schema
    assert str(schema) == f"cublas_grouped::{name}{SCHEMAS[name]}"


@pytest.mark.parametrize(
    ("library", "home"), [("torch", "torch_private"), ("cupy", "cupy"), ("jax", "jax")]
)
def test_private_names_of_a_library_stand_in_one_module(library, home):
    package, users = ROOT / "cublas_grouped", set()
    for path in package.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, (ast.Attribute, ast.Import, ast.ImportFrom)):
                text = re.sub(r"^(from|import) | import(?= )", "", ast.unparse(node))
                if re.match(rf"{library}(\.\w+)*[. ]_[^_]", text):
                    users.add(path.relative_to(package).as_posix())
    assert users <= {f"_arrays/{home}.py"} and (users or library != "torch")
