"""Real PyG modules against their own eager code, and the versions that the hooks need."""

import subprocess
import sys

import pytest
from layers import assert_close, step

import cublas_grouped as cg
from cublas_grouped import integrations

torch = pytest.importorskip("torch")


@pytest.fixture
def compare_pyg(products, monkeypatch, device):
    pyg = pytest.importorskip("torch_geometric")
    integrations.patch_pyg()
    integrations.patch_pyg()

    def compare(module, *inputs, ran):
        module = module.to(device, torch.float64)
        inputs = torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda x: (
                x.to(device).double().requires_grad_() if x.is_floating_point() else x.to(device)
            ),
            inputs,
        )
        ours = step(module, *inputs)
        assert set(products) == ran
        products.clear()
        with monkeypatch.context() as patch:
            patch.setattr(pyg.backend, "use_segment_matmul", False)
            theirs = step(module, *inputs)
        assert not products
        assert_close(ours, theirs)
        assert not isinstance(ours[0], dict) or list(ours[0]) == list(theirs[0])

    compare.nn = pyg.nn
    return compare


RAGGED, LIST, GATHER = {"ragged_matmul"}, {"grouped_gemm"}, {"gather_matmul"}


@pytest.mark.parametrize(("is_sorted", "sort"), [(True, True), (False, True), (False, False)])
@pytest.mark.parametrize("bias", [False, True])
def test_hetero_linear(compare_pyg, is_sorted, sort, bias):
    types = torch.randint(4, (50,)) * 2
    layer = compare_pyg.nn.HeteroLinear(6, 5, 9, is_sorted, bias=bias)
    ran = RAGGED if sort else GATHER
    compare_pyg(layer, torch.randn(50, 6), types.sort()[0] if sort else types, ran=ran)


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("types", [[0, 1, 3], [3, 0, 1], [-1, 0, 2]], ids=str)
def test_hetero_linear_refuses_an_unknown_type(compare_pyg, is_sorted, types):
    with pytest.raises(IndexError, match="outside the layer's 3 types"):
        compare_pyg.nn.HeteroLinear(6, 5, 3, is_sorted)(torch.ones(3, 6), torch.tensor(types))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_result_types_under_autocast(compare_pyg, device, dtype, monkeypatch):
    nn, types = compare_pyg.nn, torch.tensor([2, 0, 1], device=device)
    x = torch.ones(3, 6, device=device, dtype=dtype)

    def results():
        with torch.autocast(device, torch.bfloat16):
            yield nn.HeteroLinear(6, 5, 3).to(device)(x, types).dtype
            yield nn.HeteroDictLinear(6, 5, ["a"]).to(device)({"a": x})["a"].dtype
            yield nn.RGCNConv(6, 5, 3).to(device)(x, types.expand(2, 3), types).dtype

    ours = list(results())
    monkeypatch.setattr("torch_geometric.backend.use_segment_matmul", False)
    assert ours == list(results())


def test_hetero_dict_linear_with_keys_in_another_order(compare_pyg):
    layer = compare_pyg.nn.HeteroDictLinear({f"type{i}": 3 + i for i in range(12)}, 5)
    x = {f"type{i}": torch.randn(i, 3 + i) for i in reversed(range(11))}
    compare_pyg(layer, x | {"type1": torch.randn(2, 3, 4), "unknown": torch.ones(1, 1)}, ran=LIST)


@pytest.mark.parametrize(
    ("options", "ran"),
    [
        ({"aggr": "mean"}, RAGGED),
        ({"aggr": "add", "root_weight": False, "bias": False}, RAGGED),
        ({"num_bases": 2}, RAGGED),
        ({"aggr": "max"}, set()),
        ({"num_blocks": 2}, set()),
    ],
    ids=str,
)
def test_rgcn(compare_pyg, options, ran):
    edges, types = torch.randint(7, (2, 90)), torch.randint(4, (90,))
    compare_pyg(
        compare_pyg.nn.RGCNConv(6, 4, 5, **options), torch.randn(9, 6), edges, types, ran=ran
    )
    bipartite = torch.randn(7, 6), torch.randn(11, 2)
    compare_pyg(compare_pyg.nn.RGCNConv((6, 2), 4, 5, **options), bipartite, edges, types, ran=ran)


@pytest.mark.parametrize("last", [5, 9])
def test_rgcn_refuses_an_unknown_edge_type(compare_pyg, device, last):
    layer, x = compare_pyg.nn.RGCNConv(6, 4, 5).to(device), torch.ones(3, 6, device=device)
    edges, types = (torch.tensor(each, device=device) for each in ([[0, 1], [1, 2]], [0, last]))
    with pytest.raises(IndexError, match="edge_type has an entry outside the layer's 5 types"):
        layer(x, edges, types)


def test_hgt(compare_pyg):
    relations = [("a", "to", "b"), ("b", "to", "a"), ("a", "self", "a")]
    layer = compare_pyg.nn.HGTConv({"a": 6, "b": 3}, 8, (["a", "b"], relations), heads=2)
    x = {"b": torch.randn(5, 3), "a": torch.randn(7, 6)}
    compare_pyg(
        layer, x, {each: torch.randint(5, (2, 20)) for each in relations}, ran=RAGGED | LIST
    )


def test_lazy_layers_and_torchscript_still_work(compare_pyg):
    x, types = torch.randn(9, 6), torch.randint(3, (9,))
    layer = compare_pyg.nn.HeteroLinear(-1, 5, 3)
    assert_close(layer(x, types), torch.jit.script(layer)(x, types), 1e-5)
    assert compare_pyg.nn.HeteroDictLinear(-1, 5, ["a"])({"a": x})["a"].shape == (9, 5)


@pytest.mark.parametrize(
    ("package", "hook", "oldest"),
    [
        ("transformers", integrations.register_transformers, "5.8"),
        ("torch_geometric", integrations.patch_pyg, "2.6"),
    ],
)
def test_an_old_or_missing_library_names_the_versions_that_work(package, hook, oldest, monkeypatch):
    monkeypatch.setattr(pytest.importorskip(package), "__version__", "2.3.1")
    with pytest.raises(
        cg.BackendError, match=f"is 2.3.1, but .* needs {package} {oldest} or later"
    ):
        hook()
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(cg.BackendError, match=f"Install {package} {oldest} or later"):
        hook()


@pytest.mark.parametrize(
    ("package", "call", "needs"),
    [
        ("torch", "f(torch.ones(1, 1, 1))", "PyTorch 2.4"),
        ("jax", "jax.jit(f)(jax.numpy.ones((1, 1, 1)))", "JAX 0.10"),
    ],
)
@pytest.mark.slow
def test_an_old_framework_names_the_versions_that_work(package, call, needs):
    pytest.importorskip(package)
    script = f"import {package}, cublas_grouped as cg; {package}.__version__ = '0.4.1'; "
    script += f"f = lambda x: cg.ragged_matmul(x, x); {call}"
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert f"needs {needs} or later" in error
