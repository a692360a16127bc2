"""What later releases have to keep: the public interface, and the order of the imports."""

import ast
import inspect
import re
from importlib.util import resolve_name

import pytest
from processes import ROOT

import cublas_grouped as cg
from cublas_grouped import compat, integrations

OPTIONS = (
    "out=None, bias=None, alpha=1.0, beta=0.0, trans_a=False, trans_b=False, out_dtype=None, "
    "precision=None, backend='auto'"
)
JAX_OPTIONS = "precision=None, preferred_element_type=None, group_offset=None, out_sharding=None"

# Lines may be added here, and keywords with defaults at the ends. Nothing else may change.
PUBLIC = {
    cg: {
        "grouped_gemm": f"(A_list, B_list, *, {OPTIONS})",
        "plan": f"(A_list, B_list, *, {OPTIONS})",
        "ragged_matmul": f"(a, b, group_sizes=None, *, offsets=None, {OPTIONS})",
        "explain": "(function, /, *args, **kwargs)",
        "capabilities": "(device=None)",
        "quantize": "(b, format)",
        **dict.fromkeys(["BackendError", "Plan", "QuantizedWeights", "compat", "integrations"]),
    },
    cg.Plan: {"run": "(self)"},
    cg.QuantizedWeights: {
        "dequantize": "(self, dtype=None)",
        "to_packed": "(self)",
        "from_packed": "(data, scales, format)",
        **dict.fromkeys(["shape", "format", "nbytes"]),
    },
    compat: {
        "gmm": "(a, b, batch_sizes, trans_b=False, *, trans_a=False, c=None)",
        "segment_matmul": "(inputs, ptr, other, bias=None)",
        "grouped_matmul": "(inputs, others, biases=None)",
        "grouped_mm": "(mat_a, mat_b, *, offs=None, bias=None, out_dtype=None)",
        "ragged_dot": f"(lhs, rhs, group_sizes, {JAX_OPTIONS})",
        "ragged_dot_general": (
            f"(lhs, rhs, group_sizes, ragged_dot_dimension_numbers, {JAX_OPTIONS})"
        ),
    },
    integrations: {"patch_pyg": "()", "register_transformers": "()"},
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


def test_all_and_what_results_have():
    assert set(cg.__all__) == set(PUBLIC[cg]) - {"compat", "integrations"}
    assert issubclass(cg.BackendError, RuntimeError)
    assert {"backend", "refused", "copies", "syncs"} <= set(vars(cg.explain(cg.plan, [], [])))
    assert set(vars(cg.capabilities("cpu"))) == {"compute_capability", "cublas_version", "backends"}


def imports():
    """Pairs of an importer and what it imports, as paths from the package. Lazy ones count too."""
    package = ROOT / "cublas_grouped"
    for path in package.rglob("*.py"):
        parts = path.relative_to(package).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                home = ".".join(["cublas_grouped", *parts[:-1]])
                base = resolve_name("." * node.level + (node.module or ""), home).split(".")[1:]
                yield from ((parts, (*base, alias.name)) for alias in node.names)


def test_imports_point_down_the_table_in_the_manual():
    table = (ROOT / "docs/architecture.md").read_text().partition("## The source")[2]
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    layers = [name for cell in cells for name in re.findall(r"`(\w+)", cell)]
    edges = {(source[0], target[0]) for source, target in imports() if target != ("__version__",)}
    assert len(edges) > 100
    assert [edge for edge in edges if layers.index(edge[0]) > layers.index(edge[1])] == []


def test_no_backend_imports_another():
    def backend(path):
        stem = path[1].partition("_")[0] if path[0] == "_backends" and len(path) > 1 else None
        return stem if stem in ("cpu", "cublas", "hopper", "portable") else None

    edges = {(backend(source), backend(target)) for source, target in imports()}
    assert ("hopper", "hopper") in edges
    assert [edge for edge in edges if all(edge) and edge[0] != edge[1]] == []
