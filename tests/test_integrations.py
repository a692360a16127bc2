"""Real transformers and PyG modules, against their own eager code."""

import subprocess
import sys

import pytest

import cublas_grouped as cg
from cublas_grouped import _eager, integrations

torch = pytest.importorskip("torch")


@pytest.fixture
def products(monkeypatch):
    """The names of our functions that have run."""
    torch.manual_seed(0)
    calls = []
    for name in "ragged_product", "list_products":
        original = getattr(_eager, name)
        monkeypatch.setattr(
            _eager, name, lambda *args, f=original: calls.append(f.__name__) or f(*args)
        )
    return calls


def step(module, *inputs, **options):
    """The outputs, and the gradients of the parameters and inputs."""
    tree = torch.utils._pytree
    output = module(*inputs, **options)
    outputs = tree.tree_leaves(getattr(output, "logits", output))
    leaves = [
        *module.parameters(),
        *(x for x in tree.tree_leaves(inputs) if x is not None and x.requires_grad),
    ]
    loss = sum(
        (y * torch.arange(y.numel(), device=y.device).view(y.shape).cos()).sum() for y in outputs
    )
    gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
    return getattr(output, "logits", output), gradients


def assert_close(got, expected, tolerance=1e-9):
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)


SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL |= {"num_key_value_heads": 2, "intermediate_size": 24, "num_experts_per_tok": 2}
MODELS = {
    "Mixtral": {"num_local_experts": 6},
    "Qwen3Moe": {"num_experts": 40, "moe_intermediate_size": 20},
    "GptOss": {"num_local_experts": 6, "head_dim": 8},
}


def language_model(name, device):
    transformers = pytest.importorskip("transformers")
    integrations.register_transformers()
    config = getattr(transformers, f"{name}Config")(**SMALL, **MODELS[name])
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation="cublas_grouped"
    )
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)  # biases too
    return model.to(device)


@pytest.mark.parametrize("name", MODELS)
def test_language_models(device, name, products):
    model, tokens = language_model(name, device), torch.randint(50, (2, 9), device=device)
    ours = step(model, tokens)
    assert len(products) >= 2 * 2 * 3  # layers, projections and passes
    products.clear()
    model.set_experts_implementation("eager")
    assert_close(ours, step(model, tokens), 2e-4)
    assert not products


@pytest.mark.parametrize("name", MODELS)
def test_experts_of_another_rank(device, name, products):
    model = language_model(name, device).double()
    experts = model.model.layers[0].mlp.experts
    x, weights = (torch.randn(30, n, device=device).double().requires_grad_() for n in (32, 2))
    ids = torch.rand(30, experts.num_experts, device=device).topk(2).indices
    is_away = torch.rand(30, 2, device=device) < 0.4
    ours = step(experts, x, ids.masked_fill(is_away, experts.num_experts), weights)
    assert products

    def eager(x, weights):
        return experts(x, ids, weights * ~is_away)

    eager.parameters = experts.parameters
    model.set_experts_implementation("eager")
    assert_close(ours, step(eager, x, weights))


def test_experts_without_a_gate_under_autocast_and_compile(device, products):
    moe = pytest.importorskip("transformers.integrations.moe")
    integrations.register_transformers()

    @moe.use_experts_implementation(has_gate=False, has_bias=True)
    class Experts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 3, torch.nn.Sigmoid()
            for name, shape in ("up_proj", (3, 16, 8)), ("down_proj", (3, 8, 16)):
                setattr(self, name, torch.nn.Parameter(torch.randn(shape)))
                setattr(self, f"{name}_bias", torch.nn.Parameter(torch.randn(shape[:2])))

    class Config:
        _experts_implementation = "batched_mm"

    experts = Experts(Config).to(device)
    inputs = [torch.randn(10, 8).requires_grad_(), torch.randint(3, (10, 2)), torch.rand(10, 2)]
    inputs = [x.to(device) for x in inputs]
    expected = step(experts, *inputs)
    Config._experts_implementation = "cublas_grouped"
    assert_close(step(experts, *inputs), expected, 1e-4)
    assert products
    assert_close(
        step(torch.compile(experts, fullgraph=True, backend="aot_eager"), *inputs), expected, 1e-4
    )
    with torch.autocast(device, torch.bfloat16):
        assert_close(experts(*inputs), expected[0], 0.2)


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


RAGGED, LIST = {"ragged_product"}, {"list_products"}


@pytest.mark.parametrize(("is_sorted", "sort"), [(True, True), (False, True), (False, False)])
@pytest.mark.parametrize("bias", [False, True])
def test_hetero_linear(compare_pyg, is_sorted, sort, bias):
    types = torch.randint(4, (50,)) * 2
    layer = compare_pyg.nn.HeteroLinear(6, 5, 9, is_sorted, bias=bias)
    compare_pyg(layer, torch.randn(50, 6), types.sort()[0] if sort else types, ran=RAGGED)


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
def test_an_old_framework_names_the_versions_that_work(package, call, needs):
    pytest.importorskip(package)
    script = f"import {package}, cublas_grouped as cg; {package}.__version__ = '0.4.1'; "
    script += f"f = lambda x: cg.ragged_matmul(x, x); {call}"
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert f"needs {needs} or later" in error
